"""Where a search begins: the first point with a finite value, and the best of several.

It takes an objective and a starting point, and gives searches that have made a rough ascent.
"""

import numpy as np
from scipy.optimize import minimize

from remarg.fitting.ascent import ROUGH_GAIN
from remarg.fitting.curvature import Curvature, measure
from remarg.fitting.objective import Objective
from remarg.fitting.search import FAR_STEPS, NotFinite, Search
from remarg.likelihood.parameters import Space

_MOST_CENTRED = 30  # parameters; the prior's mode is found by differences, one at a time
_PRIOR_TOL, _IMPROPER = 1e-2, 1e6  # a start needs no precision, and past this it is no mode
_SAME_START = 0.5  # in every coordinate; so near a start is not worth another search
# Moves off a start that is not finite. The tiny ones suit a coefficient of a huge covariate.
_JITTERS = [0.1] * 3 + [1.0] * 8 + [1e-4, 1e-8, 1e-12]
_HIGHER = 0.05  # by which a later search must beat an earlier one: more than a rough ascent leaves
_SAME_MAXIMUM = 0.5  # in log likelihood: two rough ascents that end closer have met one maximum
_DOUBT = 4.0  # standard errors of a difference between two maxima, from the choice of subjects
# The inflation of a coefficient's standard error from which moves along the axes lead nowhere, as
# when a covariate is far from 0.
_ENTANGLED = 30.0


def _first_search(objective: Objective, start: np.ndarray, rng: np.random.Generator) -> Search:
    """Begin at or near `start`, on the cheapest rule or else the verified one."""
    # Most moves are upwards, since a sum of coefficients often has to be positive.
    nearby = [
        start + size * np.abs(rng.normal(size=len(start))) * (-1) ** (i % 4 == 3)
        for i, size in enumerate(_JITTERS)
    ]
    for rule in dict.fromkeys([objective.rules[0], objective.rules[-1]]):
        for z in [start, *nearby]:
            if np.isfinite((point := objective(z, rule)).value):
                return Search(objective, point, rule)
    raise NotFinite(objective(start, objective.rules[-1]))


def prior_centre(space: Space) -> np.ndarray | None:
    """Return the prior's mode on the unconstrained scale, which often suits a nonlinear mean."""
    size = len(space.sites)
    if not 0 < size <= _MOST_CENTRED:
        return None
    with np.errstate(all="ignore"):
        found = minimize(lambda z: -space.log_density(z), np.zeros(size), tol=_PRIOR_TOL)
    return found.x if np.all(np.abs(found.x) < _IMPROPER) else None


def rough_searches(
    objective: Objective, start: np.ndarray, tries: int, centre: np.ndarray | None = None
) -> list[Search]:
    """Return searches from `start`, from `centre` and from random points, with the best first."""
    rng = np.random.default_rng(0)
    best = _first_search(objective, start, rng)
    if tries == 1:
        best.ascend(gain=1)  # there is nothing to rank, and Newton's method does the rest
        return [best]
    best.ascend(ROUGH_GAIN)
    local = measure(objective, best.rule, best.point, objective.axes, rescale=True)
    if entangled := local.inflation[~objective.bounded].max(initial=0) > _ENTANGLED:
        best.curvature = Curvature(local.root)
        best.ascend(ROUGH_GAIN)
    first, searches = best.point, [best]
    # A parameter's natural size: its estimate, or what one subject alone would say of it.
    alone = np.minimum(local.conditional_errors * np.sqrt(objective.size), 1)
    scale = np.where(objective.bounded, 1.0, np.maximum(np.abs(first.z - start), alone))
    moves = np.diag(scale)
    if entangled:
        real = ~objective.bounded
        moves[np.ix_(real, real)] = local.given(~real).root[real] * np.sqrt(objective.size)
    for attempt in range(1, tries):
        z = (first.z if attempt % 2 else start) + moves @ rng.normal(size=len(start))
        if attempt == 1 and centre is not None and not np.allclose(centre, start, atol=_SAME_START):
            z = centre
        if other := best.branch(z):
            other.curvature = Curvature(objective.axes @ moves)
            other.ascend(ROUGH_GAIN, FAR_STEPS)
            best = other if other.point.value > best.point.value + _HIGHER else best
            searches.append(other)
    return sorted(searches, key=lambda search: search is not best)


def rivals(searches: list[Search]) -> list[Search]:
    """Return the best of a subsample's searches, and others that all the subjects might favour."""
    found = searches[:1]
    for search in searches[1:]:
        gap = found[0].point.value - search.point.value
        differences = found[0].point.details[0].value - search.point.details[0].value
        noise = np.sqrt(np.nanmean(differences**2) * search.objective.size)
        is_new = all(abs(search.point.value - kept.point.value) > _SAME_MAXIMUM for kept in found)
        if is_new and gap < _DOUBT * noise:
            found.append(search)
    return found
