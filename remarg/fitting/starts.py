"""Where a search begins: the first point with a finite value, and the best of several."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize

from remarg.fitting.metric import Metric, measure
from remarg.fitting.objective import Objective
from remarg.fitting.search import Failed, Problem, Search
from remarg.likelihood.parameters import Space
from remarg.likelihood.total import Point

_MOST_CENTRED = 30  # parameters; the prior's mode is found by differences, one at a time


def _first_point(objective: Objective, starts: Sequence[np.ndarray]) -> tuple[Point, int]:
    for rung in sorted({0, len(objective.rules) - 1}):
        for z in starts:
            if np.isfinite((point := objective(z, objective.rules[rung])).value):
                return point, rung
    raise Failed(objective(starts[0], objective.rules[-1]))


def prior_centre(space: Space) -> np.ndarray | None:
    """Return the prior's mode on the unconstrained scale, which often suits a nonlinear mean."""
    size = len(space.sites)
    if not 0 < size <= _MOST_CENTRED:
        return None
    with np.errstate(all="ignore"):
        found = minimize(
            lambda z: -space.log_prior(z) - space.log_jacobian(z), np.zeros(size), tol=1e-2
        )
    return found.x if np.all(np.abs(found.x) < 1e6) else None


def climbs(
    problem: Problem, start: np.ndarray, tries: int, centre: np.ndarray | None = None
) -> list[Search]:
    """Return several rough searches, one of them from `start`, with the best first.

    Parameters
    ----------
    centre
        Another start that is worth a climb.
    """
    objective, rng = problem.objective, np.random.default_rng(0)
    sizes = [0.1] * 3 + [1.0] * 8 + [1e-4, 1e-8, 1e-12]
    nearby = [
        start + size * np.abs(rng.normal(size=len(start))) * (-1) ** (i % 4 == 3)
        for i, size in enumerate(sizes)
    ]
    best = Search(problem, *_first_point(objective, [start, *nearby]))
    best.ascend(1.0 if tries == 1 else 1e-2)
    if tries == 1:
        return [best]
    first, searches = best.point, [best]
    axes = np.eye(len(start)) / np.sqrt(objective.size)
    local = measure(objective, best.rule, first, axes, problem.bounded, rescale=True)
    # A parameter's natural size: its estimate, or what one subject alone would say of it.
    alone = local.conditional_errors * np.sqrt(objective.size)
    scale = np.where(
        problem.bounded, 1.0, np.maximum(np.abs(first.z - start), np.minimum(alone, 1))
    )
    for attempt in range(1, tries):
        z = (first.z if attempt % 2 else start) + scale * rng.normal(size=len(start))
        if attempt == 1 and centre is not None and not np.allclose(centre, start, atol=0.5):
            z = centre
        point = objective(z, best.rule)
        if np.isfinite(point.value):
            other = Search(problem, point, best.rung)
            other.metric = Metric(axes * scale, np.zeros(0))
            other.ascend(1e-2, most=60)
            best = other if other.point.value > best.point.value + 0.05 else best
            searches.append(other)
    return sorted(searches, key=lambda search: search is not best)
