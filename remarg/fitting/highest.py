"""The search for the highest maximum: which starts, coordinates and subjects it takes, in order.

`maximise` takes an `Objective`, and gives a finished `Search` or raises an error that says why
there is none. Large data are first searched on a subsample. A covariance that is ill-scaled or
nearly singular is searched through its square root.
"""

from typing import NamedTuple

import numpy as np

from remarg.backend.progress import progress
from remarg.errors import FitError
from remarg.fitting.ascent import ROUGH_GAIN
from remarg.fitting.convergence import NEAR, approach, finish
from remarg.fitting.curvature import Curvature
from remarg.fitting.objective import Objective
from remarg.fitting.restarts import Restarts
from remarg.fitting.scaling_up import scaled_up
from remarg.fitting.search import CLOSE, NotFinite, Search
from remarg.fitting.spikes import highest_proper
from remarg.fitting.starts import prior_centre, rivals, rough_searches
from remarg.fitting.whitened import whitened_search
from remarg.likelihood import form
from remarg.likelihood.parameters import starting_point

_NEAR_IF_LARGE = 2.0  # standard errors; a large objective is still quadratic that far out
_NEGLIGIBLE_STEP = CLOSE / 10  # standard errors; a shorter last step is not worth taking
_CEILING = 8.0  # above the start, on a log scale: sums over some thousands of counts are quick
_MAY_BE_ALIASED = 1e6  # the inflation of a standard error, which rounding keeps finite
_PROBES = (1e-9, 0.1)  # moves off the start, where a gradient may vanish by symmetry alone


class _Starts(NamedTuple):
    """The first start, whether the user gave it, how many to try, and the prior's mode."""

    z: np.ndarray
    is_given: bool
    tries: int
    centre: np.ndarray | None


def _require_influence(objective: Objective, z: np.ndarray) -> None:
    """Refuse the parameters that change nothing, such as the coefficient of a column of zeros."""
    way = np.cos(np.arange(len(z)))
    points = [objective.total(z + size * way, objective.rules[0]) for size in _PROBES]
    slopes = [point.gradient for point in points if np.isfinite(point.value)]
    if slopes and (idle := ~np.any(slopes, axis=0)).any():
        raise FitError(
            f"The data do not identify {objective.describe(idle)}: nothing in the likelihood "
            "depends on it, as when its column is all zeros or no row has its level. Drop it."
        )


def _converged(
    search: Search, restarts: Restarts, starts: _Starts, sample: Search | None = None
) -> Search:
    """Take a rough search to the highest maximum near it."""
    close = _NEAR_IF_LARGE if search.objective.is_large else NEAR
    awkward = restarts.awkward(starts.z) or restarts.awkward(search.point.z)
    if not awkward:
        search = search if starts.is_given else restarts.whitened(search)
        approach(search, close)
    if awkward := awkward or restarts.awkward(search.point.z):
        search, finished = whitened_search(search, awkward, sample)
        if finished:
            return search
        approach(search, close)
    search = restarts.highest(search, close)
    finish(search)
    return search


def _from_subsample(objective: Objective, restarts: Restarts, starts: _Starts) -> Search | None:
    """Return a finished search by way of a subsample, if there is one and it is a fair guide."""
    if (total := objective.total.subsample()) is None:
        return None
    try:
        of_sample = Objective(total, objective.reml)
        best, *others = rivals(rough_searches(of_sample, starts.z, starts.tries, starts.centre))
        sample = None if others else _converged(best, restarts, starts)
    except FitError:  # a sample may lack a rare level, or be separated where the whole is not
        return None
    if sample is None:  # too few subjects to rank these maxima
        whole = [Search(objective, objective(s.point.z, s.rule), s.rule) for s in (best, *others)]
        for search in whole:
            search.ascend(ROUGH_GAIN)
        return _converged(max(whole, key=lambda search: search.point.value), restarts, starts)
    if sample.limits:
        return None
    if restarts.awkward(starts.z) or restarts.awkward(sample.point.z):
        z, rule = sample.point.z, sample.working_rule
        return _converged(Search(objective, objective(z, rule), rule), restarts, starts, sample)
    if not sample.free.all():
        return None
    search, finished = scaled_up(sample, objective)
    return search if finished else _converged(search, restarts, starts)


def _require_estimable(objective: Objective, starts: _Starts) -> None:
    """Refuse aliased coefficients, over which REML would integrate a constant."""
    total, rule = objective.total, objective.rules[-1]
    if objective.restricted and np.isfinite((point := total(starts.z, rule)).value):
        root = objective.restricted.root(point, rule)
        if root is None or Curvature(root).inflation.max() > _MAY_BE_ALIASED:
            _searched(Objective(total), starts)  # which names them, if they are


def _searched(objective: Objective, starts: _Starts) -> Search:
    _require_estimable(objective, starts)
    restarts = Restarts(objective.total, starts.z)
    if search := _from_subsample(objective, restarts, starts):
        return search
    searches = rough_searches(objective, starts.z, starts.tries, starts.centre)
    if not searches[0].point.gradient.all():
        _require_influence(objective, starts.z)
    return highest_proper(searches, lambda search: _converged(search, restarts, starts))


def maximise(
    objective: Objective, start: object = None, progress_bar: bool | None = False
) -> Search:
    """Return a finished search, or raise `FitError` or `AccuracyError`."""
    total, space = objective.total, objective.space
    z, tries = starting_point(objective.part, space, start), form.starts(objective.part)
    starts = _Starts(z, bool(start), tries, prior_centre(space) if tries > 1 else None)
    objective.ceiling = _CEILING + z[objective.costly].max(initial=0)
    objective.bar = progress("fitting", progress_bar)
    try:
        search = _searched(objective, starts)
    except NotFinite as failure:
        _require_influence(objective, z)
        total.require(failure.point)
        raise FitError(
            "The log likelihood or its gradient is not finite at any starting point that was "
            f"tried for {space.names}. Give starting values with `start=`."
        ) from None
    finally:
        objective.bar.close()
    total.require(search.point)
    if search.distance > _NEGLIGIBLE_STEP:
        search.point = total.extrapolated(search.point, search.step, search.distance**2 / 2)
    return search
