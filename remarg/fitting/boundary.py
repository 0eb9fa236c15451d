"""Estimates at a boundary, which is infinitely far on the unconstrained scale.

A variance of 0 is an example. These functions take a `Search`, move such a coordinate to where the
objective has levelled off, and hold it there, so that the others can converge.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from remarg.fitting.ascent import FINE_GAIN, ascend
from remarg.fitting.curvature import measure
from remarg.fitting.search import LEVEL, Search
from remarg.likelihood.total import Point

WEAK = 1.0  # a bounded coordinate with a larger standard error may be at a boundary
_DISTANCES = np.arange(1.5, 60, 1.5)  # on a log or logit scale; exp(-60) is far below rounding
_ROUNDING = 1e-13  # relative to the value of the objective, which is a long sum
_LEVEL_STRIDES = 3  # more than these in a row show a limit, and not the top of a peak
_LOSS = 1e-5  # may be given up to put an estimate on its boundary: under 1% of a standard error
_RELEASE = 3 * _LOSS  # the gain that frees it again; it is larger, so that the two cannot cycle
_INWARD_FALL, _OUTWARD_FALL = 0.5, 10 * _LOSS  # end a scan; going in, a peak may lie past a dip
_RISE = 1e-3  # a change in the objective that is no rounding, and no remnant of a search
_BACK = 0.1 / 3.0 ** np.arange(8)  # ever smaller fractions of a coordinate, to find a level move
# The gains of a profile are a geometric series if their ratio is below the first of these, and
# changes by less than the second. The sum is then right to 1e-3 if it is below the third.
_MOST_RATIO, _SAME_RATIO, _MOST_REMAINING = 0.7, 0.02, 0.05
_CEILING_GROWTH = 1.3


class _Scan(NamedTuple):
    """What lies along one coordinate in one direction.

    Attributes
    ----------
    best
        The highest point met, the first included.
    plateau
        Where the objective levelled off, if it did. Farther out, gradients lose their digits.
    """

    best: Point
    plateau: Point | None


def _scan(search: Search, j: int, sign: int, inward: bool = False) -> _Scan:
    """Stride along a coordinate until the objective has fallen away or has levelled off.

    Going `inward` from a boundary, level stretches are passed over.
    """
    best = last = search.point
    plateau: Point | None = None
    level, noise = 0, LEVEL + _ROUNDING * abs(best.value)
    for distance in _DISTANCES:
        z = search.point.z.copy()
        z[j] += sign * distance
        new = search.objective(z, search.rule, last, gradient=False)
        best = new if new.value > best.value + noise else best
        if not new.value > best.value - (_INWARD_FALL if inward else _OUTWARD_FALL):
            break
        flat, last = abs(new.value - last.value) < noise, new
        if inward:
            continue
        if flat:
            level, plateau = level + 1, plateau or new
        if level > _LEVEL_STRIDES or (level and not flat):
            break
    return _Scan(best, plateau)


def update_boundaries(search: Search) -> bool:
    """Hold the coordinates whose best value is a boundary, and free those whose best is not.

    Tell whether anything changed.
    """
    changed = False
    for j in sorted(set(np.flatnonzero(search.at_boundary).tolist()) - search.limits.keys()):
        best = _scan(search, j, -search.at_boundary[j], inward=True).best
        if best.value > search.point.value + _RELEASE:
            search.point, search.at_boundary[j], changed = search.at(best.z), 0, True
    weak = search.bounded & search.free & (search.curvature.errors > WEAK)
    for j in np.flatnonzero(weak).tolist():
        scans = {sign: _scan(search, j, sign) for sign in (-1, 1)}
        best = max((scan.best for scan in scans.values()), key=lambda point: point.value)
        lowest = best.value - _LOSS
        plateaus = {sign: p for sign, (_, p) in scans.items() if p and p.value > lowest}
        if len(plateaus) == 1:
            search.at_boundary[j], best = plateaus.popitem()
        elif plateaus:
            # Level both ways, like a correlation beside an sd of 0. Hold it where it is, as if at
            # the nearer boundary, so that the next inward scan crosses the middle of its range.
            search.at_boundary[j], best = 1 if search.point.z[j] > 0 else -1, search.point
        if search.at_boundary[j] or best.value > search.point.value + _LOSS:
            new = search.at(best.z)
            search.point, changed = new if np.isfinite(new.value) else search.point, True
    if changed:
        search.forget_curvature(search.curvature.conditional_errors)
    return changed


def hold_at_limit(search: Search, flat: np.ndarray) -> bool:
    """Hold the farthest of some `flat` coordinates, if its profile rises to a limit at infinity.

    Others may go to infinity with it, as an intercept does with a coefficient, and then no scan of
    one coordinate finds the limit. Tell whether it is held. It is not if the profile is as high at
    0, or falls farther out: then the data do not identify the coordinate.
    """
    point, free = search.point, search.free
    if not (flat & free).any():
        return False
    j = int(np.argmax(np.where(flat & free, np.abs(point.z), -1)))

    def profiled(multiple: float) -> Point:
        return _profiled(search, j, multiple * point.z[j], point.z)

    if not profiled(0).value < point.value - _RISE:
        return False
    for back in _BACK:
        if (inner := profiled(1 - back)).value > point.value - _RISE:
            break
    if not (outer := profiled(1 + back)).value > point.value - _LOSS:
        return False
    _hold(search, j, inner, outer)
    return True


def hold_at_ceiling(search: Search) -> bool:
    """Deal with a costly coordinate that has come near its ceiling; tell whether one had.

    If its profile rises by ever smaller steps in a constant ratio, the rest of the rise is a
    geometric series, and it is held. Otherwise the ceiling is raised.
    """
    objective, z = search.objective, search.point.z
    pressing = objective.costly & search.free & (z > objective.ceiling - 1)
    if not pressing.any():
        return False
    j, points = int(np.argmax(np.where(pressing, z, -np.inf))), [search.point]
    for back in range(4):
        points.append(_profiled(search, j, z[j] - back, points[-1].z))
    gains = -np.diff([point.value for point in points[1:]])
    ratio, earlier = gains[:2] / np.maximum(gains[1:], LEVEL)
    geometric = np.all(gains > 0) and ratio < _MOST_RATIO and abs(ratio - earlier) < _SAME_RATIO
    if geometric and (remaining := gains[0] * ratio / (1 - ratio)) < _MOST_REMAINING:
        _hold(search, j, points[2], points[1])
        search.remaining += remaining
    else:
        objective.ceiling *= _CEILING_GROWTH
    return True


def _profiled(search: Search, j: int, value: float, z: np.ndarray) -> Point:
    """Maximise from `z` over the other free coordinates, with one fixed at a value."""
    # A coordinate can be fixed exactly, so this needs none of the penalty in `profile`.
    objective, is_fixed = search.objective, np.arange(len(z)) == j
    if not np.isfinite((start := search.at(np.where(is_fixed, value, z))).value):
        return start
    others = objective.axes[:, search.free & ~is_fixed]
    root = measure(objective, search.rule, start, others, rescale=True).root
    # A flat direction has a huge column, so keep each step within the coordinates' own sizes.
    root = root / np.maximum(1, np.abs(root / (1 + np.abs(z))[:, None]).max(axis=0))
    return ascend(partial(objective, rule=search.rule), objective.size, start, root, FINE_GAIN)


def _hold(search: Search, j: int, inner: Point, outer: Point) -> None:
    """Hold a coordinate at the outer of two points of its profile, on the way to infinity."""
    sizes = 1 + np.abs(search.point.z)
    search.point, search.limits[j] = outer, inner.z - outer.z
    search.at_boundary[j] = np.sign(outer.z[j])
    search.forget_curvature(np.minimum(search.curvature.conditional_errors, sizes))
