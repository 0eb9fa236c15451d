"""Predictions for fitted subjects, new subjects and the population.

`predict` takes a fit or draws, a site and new arguments, and returns a labelled table.
"""

from collections.abc import Callable, Collection

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from remarg.backend.progress import progress
from remarg.errors import StructureError
from remarg.fitting.result import Fit, quantile
from remarg.frontend.arguments import is_table
from remarg.frontend.sites import Kind
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.likelihood import Likelihood
from remarg.newdata.arguments import Changes, changed
from remarg.newdata.estimand import Estimand
from remarg.prediction.pooling import By, Pooling, Weights
from remarg.prediction.sources import Function, Params, Source, Summary, axis_name, position

# Each kind of interval, and what the table's note says of it.
_INTERVALS = {"mean": "", "subject": " for a subject's own mean", "outcome": " for a new outcome"}


def _axes(fitted: BoundModel, estimand: Estimand, labelled: bool) -> list[pd.Index]:
    """Return each axis's labels. Rows have the fitted ones if `labelled`, or else numbers."""
    site, shape = fitted.sites[estimand.site], estimand.shape or (1,)
    axes = [np.arange(size) for size in shape]
    names = [axis_name(axis) for axis in range(len(shape))]
    for axis, dim in enumerate(fitted.naming.dims[site.name][: len(shape)]):
        names[axis] = axis_name(axis, dim)
        # Other subjects or rows may be as many as the fitted ones by chance.
        if site.shape[axis] == shape[axis] and (labelled or (axis and dim != fitted.subjects.dim)):
            axes[axis] = fitted.naming.labels(site.name, axis)
    if estimand.times is not None:
        axes[-1], names[-1] = estimand.times, "time"
    elif estimand.classes:
        names[-1] = "class"
    return [pd.Index(labels, name=name) for labels, name in zip(axes, names, strict=True)]


def _named_effects(population: object) -> list[str] | None:
    """Return the effects that `population` names, or None if it is true or false."""
    names = [population] if isinstance(population, str) else population
    if isinstance(names, Collection) and all(isinstance(name, str) for name in names):
        return list(names)
    if not isinstance(population, int | np.bool_ | None):
        raise StructureError(
            f"`population` must be True, False or a list of effects' names, not {population!r}."
        )
    return None


def _is_average(estimand: Estimand, interval: str) -> bool:
    """Tell whether the interval is that of a function of the parameters alone."""
    return estimand.is_population and interval == "mean"


def _whom(fitted: BoundModel, estimand: Estimand, has_history: bool) -> str:
    if estimand.is_population:
        return "the population"
    whom, kept = "new subjects" if has_history else "the fitted subjects", estimand.shared
    if estimand.averaged:
        shown = {site: name for name, site in fitted.aliases.items()}
        whom = f"the population of {', '.join(sorted(shown.get(n, n) for n in estimand.averaged))}"
        kept = frozenset(shown.get(n, n) for n in fitted.effects if n not in estimand.averaged)
    return whom + f", given the fitted {', '.join(sorted(kept))}" * bool(kept)


def _summary(
    known: Source,
    estimand: Estimand,
    pooled: Callable[[np.ndarray], np.ndarray],
    interval: str,
    level: float,
    draws: int,
    seed: int,
    progress_bar: bool | None,
) -> Summary:
    """Return the mean over the effects, which is an integral, with the spread of some draws."""

    def prepare(*points: Params) -> Function:
        mean = estimand.mean(*points)
        return lambda values: pooled(mean(values))

    if _is_average(estimand, interval):
        return known.summarise(prepare, level, draws, seed, progress_bar)
    values, count = known.draws(draws, seed)
    if known.point is None:
        estimate = known.evaluate(prepare, draws, seed, progress_bar).mean(axis=0)
    else:
        estimate = prepare(known.point)(known.point)
    outcome, has_new = interval == "outcome", estimand.is_population or estimand.averaged
    with progress("effects", progress_bar) as bar:
        if outcome or (has_new and interval == "subject"):
            drawn = estimand.draw_new(values, count, seed, bar, outcome)
        else:
            drawn = estimand.draw_means(values, count, seed, bar)
    return Summary.of(pooled(drawn), level, outcome)._replace(estimate=estimate)


def predict(
    source: Fit | Likelihood,
    site: str,
    data: Changes = None,
    *,
    history: Changes = None,
    population: bool | str | Collection[str] = False,
    interval: str = "mean",
    weights: Weights = None,
    by: By = None,
    times: ArrayLike | None = None,
    params: object = None,
    level: float = 0.95,
    draws: int = 500,
    seed: int = 0,
    progress_bar: bool | None = None,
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
    population : bool or list of str, default False
        Average over the effects' own distribution. This is not the value at an effect of zero. A
        list names the effects to average over, and the others keep their law given the fitted data.
    interval : {"mean", "subject", "outcome"}, default "mean"
        What "se", "lower" and "upper" describe: the estimated mean; the own mean of a new subject,
        who is from the whole population unless there is a `history` or a list in `population`; or
        a new observation of the row's subject. Each allows for the parameters' uncertainty.
    weights : array_like or str, optional
        Give the weighted mean of the rows' predictions. Its interval allows for the effects and
        the parameters that they share. A string names a column of `data`, or an argument.
    by : array_like, str, list of str or DataFrame, optional
        Give a mean for each of these labels of the rows, or for each combination of them. Without
        `weights` the rows count equally, but fitted ones have their `counts` and `weights`.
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
    progress_bar : bool, optional
        Whether to show a progress bar. By default only on a terminal or in a notebook.

    Returns
    -------
    pandas.DataFrame
        The columns "estimate", "se", "lower" and "upper", with a row for each element of the site,
        or for each group. A subject's mean includes the uncertainty about its effects, and the
        population's only that about the parameters. A row that the fit masked is NaN if it lacks a
        covariate.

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

    The people themselves differ widely. Half of them have a chance in this range:

    >>> table = remarg.predict(fit, "y", rows, interval="subject", level=0.5)
    >>> table[["lower", "upper"]].iloc[0].round(1).tolist()
    [0.0, 0.6]
    """
    known = Source.of(source, params)
    quantile(level)
    position("interval", interval, _INTERVALS)
    named = _named_effects(population)
    everyone = bool(population) if named is None else False
    if (everyone or named) and history is not None:
        raise StructureError("Give either a `history` or `population`, not both.")
    everyone |= interval == "subject" and not named and history is None
    own_rows = history is not None or (everyone and data is not None)
    fitted = known.lik.parts[0] if own_rows else known.lik.parts.only("Predicting the fitted rows")
    given = changed(fitted, fitted.working_call, history, history=True)
    new = changed(fitted, given, data)
    estimand = Estimand(fitted, site, new, None if everyone else given, times, named or ())
    if shared := sorted(estimand.shared):
        known.lik.parts.only(f"Keeping the fitted effects {shared}")
    if interval == "outcome" and fitted.sites[estimand.site].kind != Kind.OBSERVED:
        raise StructureError(
            f"Site {site!r} is not an outcome, so it has no new observations. Predict one of "
            f'{fitted.named(Kind.OBSERVED)}, or use interval="subject".'
        )
    same_rows = data is None or (isinstance(data, dict) and all(map(np.isscalar, data.values())))
    same_rows &= history is None
    axes, pooling = _axes(fitted, estimand, same_rows), None
    index = pd.MultiIndex.from_product(axes) if len(axes) > 1 else axes[0]
    if weights is not None or by is not None:
        people = estimand.people() if same_rows else np.ones(estimand.row_shape)
        if weights is None and np.any(people != 1) and not _is_average(estimand, interval):
            raise StructureError(
                f"Under `counts` or `weights` a row of {site!r} stands for several people, whose "
                "effects differ, so one draw cannot stand for their mean. Use population=True, or "
                "bind one subject per person, or give `weights` to take each row as one person."
            )
        table = {name: data[name] for name in data.columns} if is_table(data) else {}
        pooling = Pooling.of(estimand, weights, by, new.by_name() | table, people)
        index = pooling.index(axes[pooling.axes :])
    options = (level, draws, seed, progress_bar)
    summary = _summary(known, estimand, pooling or np.asarray, interval, *options)
    what = site if pooling is None else f"The mean of {site}"
    whom = _whom(fitted, estimand, history is not None)
    note = f"{what} for {whom}, with {100 * level:g}% intervals{_INTERVALS[interval]}."
    if interval != "mean" and known.fit is not None and known.fit.boundary:
        note += f" They take {', '.join(known.fit.boundary)} as known where it is on its boundary."
    return summary.tabulate(index, note)
