"""Predictions for fitted subjects, new subjects and the population."""

from typing import Any

import numpy as np
import pandas as pd

from remarg.errors import StructureError
from remarg.fitting.result import Fit, quantile
from remarg.frontend.sites import Aspect
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.effect_sampler import EffectSampler
from remarg.likelihood.likelihood import Likelihood
from remarg.newdata.arguments import Changes, changed
from remarg.newdata.estimand import Estimand
from remarg.newdata.scenarios import NAME
from remarg.prediction.sources import Source, spread, tabulate

# While it costs less than compiling, draw the effects again for the same parameters.
_SPARE_WORK, _MOST_REPEATS = 30_000_000, 20


def _index(fitted: BoundModel, target: Estimand, labelled: bool) -> pd.Index:
    site, shape = fitted.traced.sites[target.site], target.shape or (1,)
    axes = [np.arange(size) for size in shape]
    names = ["row", *(f"axis {axis}" for axis in range(1, len(shape)))]
    for axis, dim in enumerate(fitted.naming.dims[site.name][: len(shape)]):
        names[axis] = dim or names[axis]
        # Other subjects or rows may be as many as the fitted ones by chance.
        if site.shape[axis] == shape[axis] and (labelled or (axis and dim != fitted.subjects.dim)):
            axes[axis] = fitted.naming.labels(site.name, axis)
    if target.times is not None:
        axes[-1], names[-1] = target.times, "time"
    elif target.classes:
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
    times: Any = None,
    params: Any = None,
    level: float = 0.95,
    draws: int = 500,
    seed: int = 0,
) -> pd.DataFrame:
    """Predict an outcome's mean, or any deterministic site, averaged over the effects.

    By default the rows belong to the fitted subjects, and their effects are conditioned on the
    fitted data. A categorical outcome gives the probability of each class.

    Parameters
    ----------
    source, params
        A fit; or a likelihood, with `params` an arviz container, a dict of draws or plain values.
    data
        The model's arguments for the rows to predict, by name, in a dict or a table. Those left out
        stay as they were, and a number stands for a column of it. Outcomes are not needed.
    history
        The model's arguments for new subjects, outcomes included. Their effects are conditioned on
        these rows. Effects that they share with the fitted subjects, such as those of crossed
        items, are conditioned on the fitted data too.
    population
        Average over the effects' own distribution. This is not the value at an effect of zero.
    times
        For an `EventTime`, give the probability of surviving to each of these times, given what
        was observed of the row: 1 up to a censored time, and 0 from an event on. Where other
        causes compete for the same time, it is one less this cause's cumulative incidence.
    draws
        How many draws of the parameters the intervals rest on, each with some of the effects.

    Returns
    -------
    A table of estimates, standard errors and limits. For a subject, these include the uncertainty
    about its effects; for the population, only that about the parameters. A row that the fit
    masked is NaN if it lacks a covariate.
    """
    known = Source.of(source, params)
    quantile(level)
    if population and history is not None:
        raise StructureError("Give either a `history` or population=True, not both.")
    own_rows = history is not None or (population and data is not None)
    fitted = known.lik.parts[0] if own_rows else known.lik.parts.only("Predicting the fitted rows")
    given = changed(fitted.traced, fitted.traced.call, history, history=True)
    new = changed(fitted.traced, given, data)
    target = Estimand(fitted, site, new, None if population else given, times)
    if shared := sorted(target.scenario.shared):
        known.lik.parts.only(f"Keeping the fitted effects {shared}")
    if population:
        columns = known.summarise(target.mean, level, draws, seed)
    else:
        values, count = known.draws(draws, seed)
        if known.point is None:
            estimate = known.evaluate(target.mean, draws, seed).mean(axis=0)
        else:
            estimate = target.mean(known.point)(known.point)
        arrays = {NAME: target.part.traced.vars[Aspect.VALUE, NAME]}
        recovery = EffectSampler(target.part, arrays, likelihood=False)
        repeats = int(np.clip(_SPARE_WORK // (count * recovery.work), 1, _MOST_REPEATS))
        inputs = {k: np.repeat(v, repeats, axis=0) for k, v in target.inputs(values, 1).items()}
        columns = spread(target.gapped(recovery(inputs, count * repeats, seed)[2][NAME]), level)
        columns["estimate"] = estimate
    whom = "the fitted subjects" if history is None else "new subjects"
    whom += f", given the fitted {', '.join(shared)}" * bool(shared)
    whom = "the population" if population else whom
    same_rows = data is None or (isinstance(data, dict) and all(map(np.isscalar, data.values())))
    index = _index(fitted, target, history is None and same_rows)
    return tabulate(columns, index, f"{site} for {whom}, with {100 * level:g}% intervals.")
