"""Predictions for fitted subjects, new subjects and the population.

`predict` takes a fit or draws, a site and new arguments, and returns a labelled table.
"""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from remarg.errors import StructureError
from remarg.fitting.result import Fit, quantile
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.likelihood import Likelihood
from remarg.newdata.arguments import Changes, changed
from remarg.newdata.estimand import Estimand
from remarg.prediction.sources import Source, Summary


def _index(fitted: BoundModel, estimand: Estimand, labelled: bool) -> pd.Index:
    """Return the table's index. Rows have the fitted labels if `labelled`, or else numbers."""
    site, shape = fitted.sites[estimand.site], estimand.shape or (1,)
    axes = [np.arange(size) for size in shape]
    names = ["row", *(f"axis {axis}" for axis in range(1, len(shape)))]
    for axis, dim in enumerate(fitted.naming.dims[site.name][: len(shape)]):
        names[axis] = dim or names[axis]
        # Other subjects or rows may be as many as the fitted ones by chance.
        if site.shape[axis] == shape[axis] and (labelled or (axis and dim != fitted.subjects.dim)):
            axes[axis] = fitted.naming.labels(site.name, axis)
    if estimand.times is not None:
        axes[-1], names[-1] = estimand.times, "time"
    elif estimand.classes:
        names[-1] = "class"
    if len(axes) == 1:
        return pd.Index(axes[0], name=names[0])
    return pd.MultiIndex.from_product(axes, names=names)


def predict(
    source: Fit | Likelihood,
    site: str,
    data: Changes = None,
    *,
    history: Changes = None,
    population: bool = False,
    times: ArrayLike | None = None,
    params: object = None,
    level: float = 0.95,
    draws: int = 500,
    seed: int = 0,
) -> pd.DataFrame:
    """Predict an outcome's mean, or any deterministic site, averaged over the effects.

    By default the rows belong to the fitted subjects, and their effects are conditioned on the
    fitted data. A categorical outcome gives the probability of each class.

    Parameters
    ----------
    source : Fit or Likelihood
        The result of `fit_ml` or `fit_map`; or a likelihood, with `params`.
    site : str
        An observed or a deterministic site, or an effect.
    data : dict or DataFrame, optional
        The model's arguments for the rows to predict, by name. Those left out stay as they were,
        and a number stands for a column of it. Outcomes are not needed.
    history : dict or DataFrame, optional
        The model's arguments for new subjects, outcomes included. Their effects are conditioned on
        these rows. Effects that they share with the fitted subjects, such as those of crossed
        items, are conditioned on the fitted data too.
    population : bool, default False
        Average over the effects' own distribution. This is not the value at an effect of zero.
    times : array_like, optional
        For an `EventTime`, give the probability of surviving to each of these times, given what
        was observed of the row: 1 up to a censored time, and 0 from an event on. Where other
        causes compete for the same time, it is one less this cause's cumulative incidence.
    params : dict or arviz container, optional
        For a likelihood: the parameters' values by site, or posterior draws of them, either in a
        container or in a dict with the draws on each first axis.
    level : float, default 0.95
        The coverage of the intervals.
    draws : int, default 500
        How many draws of the parameters the intervals rest on, each with some of the effects.
    seed : int, default 0
        The seed of those draws.

    Returns
    -------
    pandas.DataFrame
        The columns "estimate", "se", "lower" and "upper", with a row for each element of the site.
        For a subject, these include the uncertainty about its effects; for the population, only
        that about the parameters. A row that the fit masked is NaN if it lacks a covariate.

    Raises
    ------
    StructureError
        If an argument is invalid, or the model does not say what the site is on these rows, as
        when it centres a column itself or lags an outcome.
    AccuracyError
        If the mean over the effects does not settle as the rule is refined.

    Examples
    --------
    The share of all people who would say yes to each of two questions:

    >>> import remarg
    >>> from remarg_models import environment
    >>> fit = remarg.fit_ml(environment.likelihood())
    >>> rows = {"person": [0, 0], "taxes": [1, 0]}
    >>> table = remarg.predict(fit, "y", rows, population=True)
    >>> table["estimate"].round(2).tolist()
    [0.31, 0.29]
    """
    known = Source.of(source, params)
    quantile(level)
    if population and history is not None:
        raise StructureError("Give either a `history` or population=True, not both.")
    own_rows = history is not None or (population and data is not None)
    fitted = known.lik.parts[0] if own_rows else known.lik.parts.only("Predicting the fitted rows")
    given = changed(fitted, fitted.working_call, history, history=True)
    new = changed(fitted, given, data)
    estimand = Estimand(fitted, site, new, None if population else given, times)
    if shared := sorted(estimand.shared):
        known.lik.parts.only(f"Keeping the fitted effects {shared}")
    if population:
        summary = known.summarise(estimand.mean, level, draws, seed)
    else:
        values, count = known.draws(draws, seed)
        if known.point is None:
            estimate = known.evaluate(estimand.mean, draws, seed).mean(axis=0)
        else:
            estimate = estimand.mean(known.point)(known.point)
        summary = Summary.of(estimand.draw(values, count, seed), level)._replace(estimate=estimate)
    whom = "the fitted subjects" if history is None else "new subjects"
    whom += f", given the fitted {', '.join(shared)}" * bool(shared)
    whom = "the population" if population else whom
    same_rows = data is None or (isinstance(data, dict) and all(map(np.isscalar, data.values())))
    index = _index(fitted, estimand, history is None and same_rows)
    return summary.tabulate(index, f"{site} for {whom}, with {100 * level:g}% intervals.")
