"""Parameters at the edge of their support, which is infinitely far on the unconstrained scale."""

from dataclasses import dataclass

import numpy as np

from remarg.fitting.ascent import ascend
from remarg.fitting.metric import measure
from remarg.fitting.objective import Objective
from remarg.integrate.rule import Rule
from remarg.likelihood.total import Point

_STRIDE = 1.5
_FARTHEST = 60.0
_LEVEL = 1e-7  # a change in the objective below this is none
_RISE = 1e-3  # a change in the objective that is no rounding, and no remnant of a search
LOSS = 1e-5  # may be given up to put an estimate on its boundary: under 1% of a standard error


@dataclass(frozen=True)
class Scan:
    """What lies along one coordinate in one direction.

    Attributes
    ----------
    best
        The highest point met, the first included.
    edge
        Where the objective levelled off, if it did. Farther out, gradients lose their digits.
    """

    best: Point
    edge: Point | None


def scan(objective: Objective, rule: Rule, point: Point, j: int, sign: int, inward: bool) -> Scan:
    """Stride along a coordinate until the objective has fallen away or has levelled off.

    Going `inward` from an edge, a level stretch at the start is passed over.
    """
    best = last = point
    edge: Point | None = None
    level, noise = 0, _LEVEL + 1e-13 * abs(point.value)
    for distance in np.arange(_STRIDE, _FARTHEST, _STRIDE):
        z = point.z.copy()
        z[j] += sign * distance
        new = objective(z, rule, last, gradient=False)
        best = new if new.value > best.value + noise else best
        if not new.value > best.value - (0.5 if inward else 10 * LOSS):
            return Scan(best, None if inward else edge)
        flat = abs(new.value - last.value) < noise
        if level and not flat and not inward:
            return Scan(best, edge)
        level, last, edge = level + 1 if flat else 0, new, (edge or new) if flat else None
        if level > 3 and not inward:
            return Scan(best, edge)
    return Scan(best, edge)


def limit(
    objective: Objective,
    rule: Rule,
    point: Point,
    j: int,
    free: np.ndarray,
    bounded: np.ndarray,
) -> tuple[Point, np.ndarray] | None:
    """Follow the profile of a coordinate that may be on its way to infinity with others.

    Return a point farther along that way, and a short move back from it. Return None if the profile
    falls farther out, or is as high at 0: then the data do not identify the coordinate.
    """
    others = free & (np.arange(len(point.z)) != j)
    axes = np.eye(len(others))[:, others] / np.sqrt(objective.size)

    def profiled(multiple: float) -> Point:
        z = point.z.copy()
        z[j] *= multiple
        start = objective(z, rule, point)
        if not np.isfinite(start.value):
            return start
        basis = measure(objective, rule, start, axes, bounded, rescale=True).basis
        # A direction that is flat here would send the others astray.
        basis = basis / np.maximum(1, np.abs(basis / (1 + np.abs(point.z))[:, None]).max(axis=0))
        return ascend(objective, rule, start, basis, 1e-7)

    if not profiled(0).value < point.value - _RISE:
        return None
    for back in 0.1 / 3.0 ** np.arange(8):
        if (inner := profiled(1 - back)).value > point.value - _RISE:
            break
    outer = profiled(1 + back)
    return (outer, inner.z - outer.z) if outer.value > point.value - LOSS else None
