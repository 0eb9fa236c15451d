"""Where a search begins: the first point with a finite value, and the best of several."""

from collections.abc import Sequence

import numpy as np

from remarg.inference.metric import Metric, measure
from remarg.inference.objective import Objective, Point
from remarg.inference.search import Failed, Problem, Search


def _first_point(objective: Objective, starts: Sequence[np.ndarray]) -> tuple[Point, int]:
    for rung in sorted({0, len(objective.efforts) - 1}):
        for z in starts:
            if np.isfinite((point := objective(z, objective.efforts[rung])).value):
                return point, rung
    raise Failed(objective(starts[0], objective.efforts[-1]))


def climbs(problem: Problem, start: np.ndarray, tries: int) -> list[Search]:
    """Return several rough searches, one of them from `start`, with the best first."""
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
    local = measure(objective, best.effort, first, axes, problem.bounded, rescale=True)
    # A parameter's natural size: its estimate, or what one subject alone would say of it.
    alone = local.errors / np.maximum(local.inflation, 1) * np.sqrt(objective.size)
    scale = np.where(
        problem.bounded, 1.0, np.maximum(np.abs(first.z - start), np.minimum(alone, 1))
    )
    for attempt in range(1, tries):
        z = (first.z if attempt % 2 else start) + scale * rng.normal(size=len(start))
        point = objective(z, best.effort)
        if np.isfinite(point.value):
            other = Search(problem, point, best.rung)
            other.metric = Metric(axes * scale, np.zeros(0))
            other.ascend(1e-2, most=60)
            best = other if other.point.value > best.point.value + 0.05 else best
            searches.append(other)
    return sorted(searches, key=lambda search: search is not best)
