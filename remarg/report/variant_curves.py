"""Curves that are costly to evaluate: where they peak, and at which points to draw them.

`Curves` takes a function from a number to the heights of some named curves, and remembers each one.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from remarg.errors import RemargError

_LEAST_RISE = 1e-6  # a smaller difference of heights may be the integrals' error
_FINE = 1e-4  # of the gap between two points: how closely a peak is placed
_INSIDE = 1e-2  # of the last gap: a step back from an end, to see which way the curve slopes there
_SMOOTH, _FEW = 25, 15  # points in view: enough to draw a curve without corners, and too few


class Peak(NamedTuple):
    """The highest point of a curve in a range.

    Attributes
    ----------
    side
        -1 or 1 if the curve is still rising at the lower or upper end, and 0 if it peaks inside.
        None if it is level.
    """

    at: float
    height: float
    side: int | None


class Curves:
    """Named functions of one number, which `evaluate` gives together more cheaply than apart."""

    def __init__(self, evaluate: Callable[[float, Sequence[str]], Iterable[float]]) -> None:
        self._evaluate = evaluate
        self._known: dict[tuple[str, float], float] = {}

    def __call__(self, names: Sequence[str], points: Iterable[float]) -> np.ndarray:
        """Return a row of heights for each curve, with NaN where it has no finite one."""
        rows = []
        for x in points:
            if new := [name for name in names if (name, x) not in self._known]:
                self._known.update(zip([(n, x) for n in new], self._evaluate(x, new), strict=True))
            rows.append([self._known[name, x] for name in names])
        return np.where(np.isfinite(rows), rows, np.nan).T

    def _depth(self, name: str, x: float) -> float:
        """Return what a search for a peak minimises."""
        return -np.nan_to_num(self([name], [x]).item(), nan=-np.inf, neginf=-np.inf)

    def peak(self, name: str, points: np.ndarray) -> Peak:
        """Find a curve's maximum between the neighbours of the highest of some sorted points."""
        (heights,), depth = self([name], points), partial(self._depth, name)
        best, last = int(np.nanargmax(heights)), len(points) - 1
        at, height = points[best], heights[best]
        low, high = points[max(best - 1, 0)], points[min(best + 1, last)]
        if np.ptp(np.append(heights, -depth(low + _INSIDE * (high - low)))) < _LEAST_RISE:
            return Peak(at, height, None)
        side = (best == last) - (best == 0)
        if side and -depth(at - side * _INSIDE * (high - low)) <= height + _LEAST_RISE:
            return Peak(at, height, side)
        options = {"xatol": _FINE * (high - low)}
        found = minimize_scalar(depth, bounds=(low, high), method="bounded", options=options)
        return Peak(found.x, -found.fun, 0) if -found.fun > height else Peak(at, height, side)

    def past_peak(self, name: str, outwards: np.ndarray) -> np.ndarray:
        """Return the points as far as the first at which a curve falls; none if it never does."""
        with suppress(RemargError):  # far out, an integral may fail
            for k in range(1, len(outwards)):
                before, here = self([name], outwards[k - 1 : k + 1])[0]
                if not abs(here - before) > _LEAST_RISE:
                    break
                if here < before:
                    return outwards[1 : k + 1]
        return outwards[:0]

    def visible(self, name: str, points: np.ndarray, floor: float) -> np.ndarray:
        """Return some sorted points, with more if the curve is above `floor` at just a few."""
        above = np.flatnonzero(self([name], points)[0] >= floor).tolist()
        low, high = points[max(above[0] - 1, 0)], points[min(above[-1] + 1, len(points) - 1)]
        if len(above) >= _FEW:
            return points
        return np.union1d(points, np.linspace(low, high, _SMOOTH))
