"""Predictions for fitted subjects, new subjects and the population."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from remarg.analysis.recovery import Recovery, one
from remarg.analysis.sources import Params, Source, spread, tabulate
from remarg.analysis.targets import NAME, Target
from remarg.errors import StructureError
from remarg.inference.fit import Fit
from remarg.likelihood.likelihood import Likelihood
from remarg.likelihood.part import Part

Changes = Mapping[str, Any] | None


def typical(source: Source) -> Params:
    """Return parameters at which to choose a rule."""
    return source.point if source.point is not None else one(source.samples or {}, 0)


def _index(fitted: Part, target: Target, labelled: bool, times: Any) -> pd.Index:
    site, shape = fitted.traced.sites[target.site], target.shape or (1,)
    axes, names = (
        [np.arange(size) for size in shape],
        ["row", *(f"axis {a}" for a in range(1, len(shape)))],
    )
    for axis, dim in enumerate(fitted.naming.dims[site.name][: len(shape)]):
        names[axis] = dim or names[axis]
        if labelled and site.shape[axis] == shape[axis]:
            axes[axis] = fitted.naming.labels(site.name, axis)
    if times is not None:
        axes[-1], names[-1] = np.asarray(times), "time"
    elif target.classes:
        names[-1] = "class"
    return (
        pd.MultiIndex.from_product(axes, names=names)
        if len(axes) > 1
        else pd.Index(axes[0], name=names[0])
    )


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
        The model's arguments for the rows to predict, by name. Those left out stay as they were.
    history
        The model's arguments for new subjects, outcomes included. Their effects are conditioned on
        these rows alone.
    population
        Average over the effects' own distribution. This is not the value at an effect of zero.
    times
        For an `EventTime`, give the probability of surviving to each of these times, given survival
        to the subject's last observed time.
    draws
        How many draws of the parameters, and of the effects, the intervals rest on.

    Returns
    -------
    A table of estimates, standard errors and limits. For a subject, these include the uncertainty
    about its effects; for the population, only that about the parameters.
    """
    known = Source.of(source, params)
    if population and history is not None:
        raise StructureError("Give either a `history` or population=True, not both.")
    own_rows = history is not None or (population and data is not None)
    fitted = known.lik.parts[0] if own_rows else known.lik.parts.only("Predicting the fitted rows")
    given = fitted.traced.call.changed(history)
    target = Target(fitted, site, given.changed(data), None if population else given, times)
    mean = target.mean(typical(known))
    if population:
        columns = known.summarise(mean, level, draws, seed)
    else:
        values, count = known.draws(draws, seed)
        recovery = Recovery(target.part, {NAME: target.part.traced.vars["value", NAME]})
        columns = spread(recovery(target.inputs(values, 1), count, seed)[2][NAME], level)
        points = [one(values, i) for i in range(count)] if known.point is None else [known.point]
        columns["estimate"] = sum(map(mean, points)) / len(points)
    whom = "the population" if population else "new subjects" if history else "the fitted subjects"
    index = _index(fitted, target, data is None and history is None, times)
    return tabulate(columns, index, f"{site} for {whom}, with {100 * level:g}% intervals.")
