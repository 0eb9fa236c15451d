"""A covariance's coordinates as a function of its symmetric square root, on a whitened design.

In the model's own coordinates a singular covariance is infinitely far away, some of them lose their
gradient on the way, and a covariate far from 0 makes a narrow, curved ridge. With the whitened
covariance written as T T, for any symmetric T, there is none of this: a singular maximum is an
inner one, and a point that the likelihood could leave by adding variance is a saddle.

A `SquareRoot` is made from a `Covariance` that the parameters leave unrestricted. It takes the
lower triangle of T, and solves for the model's coordinates.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from remarg.backend.hybrid_jit import hybrid_jit
from remarg.likelihood.covariance import Covariance, sds_and_correlations

_STEP = 1e-3  # of a difference, in log sds; a correlation near 1 has too few digits for less
_RESCALINGS = 4  # each finds a coordinate's scale to within a factor of 1,000 more
# Misfits in the log sds and the correlations: one that is rounding, and one that is a failure.
_SOLVED, _FAILED = 1e-12, 0.05
_MOST_STEPS, _REACH = 80, 2.0  # of Newton's method, and the misfit that its first step may remove
# The share of a step by which it may miss: and still be taken, and need no new slopes.
_USABLE, _CONTRACTION = 0.7, 0.1
# T T gets a ridge, since the model cannot state a singular matrix. Its root is the larger of these,
# over the root of the units and times the design's condition number. The first costs about 1e-6 in
# log likelihood, and the second leaves five digits in one less a squared correlation.
_RIDGE_BY_UNITS, _RIDGE_BY_CONDITION = 1e-3, 3e-6


class _Linearised(NamedTuple):
    """Some coordinates, their log sds and correlations, and the former's slopes by the latter."""

    coordinates: np.ndarray
    own: np.ndarray
    slopes: np.ndarray


class SquareRoot:
    """The map from T to the coordinates `columns`, with the other parameters as they are at `z`.

    Attributes
    ----------
    ridge
        The covariance is T T plus the square of this, on the diagonal.
    """

    def __init__(self, covariance: Covariance, z: np.ndarray) -> None:
        self.columns, self._z = covariance.columns, z
        # It is evaluated a thousand times, so that it pays to trace it.
        self.covariance = replace(covariance, loadings=hybrid_jit(covariance.loadings))
        self.dim = len(covariance.r)
        condition = np.linalg.cond(covariance.r / np.linalg.norm(covariance.r, axis=0))
        self.ridge = max(_RIDGE_BY_UNITS / covariance.units**0.5, _RIDGE_BY_CONDITION * condition)
        start = covariance.solved(z, np.zeros((self.dim, self.dim)))[self.columns]
        self._steps = np.full(len(start), _STEP)
        self._last = _Linearised(start, self._own(start), self._inverse_slopes(start))

    def matrix(self, triangle: np.ndarray) -> np.ndarray:
        lower = np.zeros((self.dim, self.dim))
        lower[np.tril_indices(self.dim)] = triangle
        return lower + np.tril(lower, -1).T

    def triangle(self, matrix: np.ndarray) -> np.ndarray:
        return matrix[np.tril_indices(self.dim)]

    def _own(self, coordinates: np.ndarray) -> np.ndarray:
        z = self._z.copy()
        z[self.columns] = coordinates
        return sds_and_correlations(self.covariance.own_root(z))

    def _wanted(self, matrix: np.ndarray, ridge: np.ndarray) -> np.ndarray:
        root = np.hstack([matrix, ridge])
        return sds_and_correlations(np.linalg.solve(self.covariance.r, root))

    def _inverse_slopes(self, coordinates: np.ndarray) -> np.ndarray:
        """Invert the derivative of `_own`, taken with a step that suits each coordinate's units."""
        for _ in range(_RESCALINGS):
            moves, steps = np.diag(self._steps), self._steps
            changes = np.transpose(
                [self._own(coordinates + move) - self._own(coordinates - move) for move in moves]
            )
            ratio = np.nan_to_num(np.linalg.norm(changes, axis=0) / (2 * _STEP), nan=np.inf)
            self._steps = steps / np.clip(ratio, _STEP, 1 / _STEP)
            if np.all((ratio > 1 / 10) & (ratio < 10)):
                break
        return 2 * steps[:, None] * np.linalg.pinv(np.nan_to_num(changes, posinf=0, neginf=0))

    def _newton(self, at: _Linearised, wanted: np.ndarray) -> _Linearised | None:
        """Solve from a point, keeping its slopes while they serve. Return the solution's own."""
        (here, own, slopes), is_fresh, reach = at, True, _REACH
        for _ in range(_MOST_STEPS):
            if (misfit := np.linalg.norm(wanted - own)) < _SOLVED:
                break
            change = (wanted - own) * min(1, reach / misfit)
            trial = here + slopes @ change
            surprise = np.linalg.norm((found := self._own(trial)) - own - change)
            surprise /= np.linalg.norm(change)
            if surprise < _USABLE:
                here, own, is_fresh, reach = trial, found, False, 2 * reach
            elif is_fresh:
                reach = min(reach, misfit) / 4
            if not surprise < _CONTRACTION:
                if misfit < _STEP:  # so near the solution, that is the model's own rounding
                    break
                slopes, is_fresh = slopes if is_fresh else self._inverse_slopes(here), True
        if not np.linalg.norm(wanted - own) < _FAILED:
            return None
        return _Linearised(here, own, slopes if is_fresh else self._inverse_slopes(here))

    def solved(self, matrix: np.ndarray, ridge: np.ndarray | None = None) -> np.ndarray:
        """Return the coordinates of T T + ridge ridge', or NaN if the model cannot state it."""
        ridge = self.ridge * np.eye(self.dim) if ridge is None else ridge
        wanted = self._wanted(matrix, ridge)

        with np.errstate(all="ignore"):
            found = self._newton(self._last, wanted)
        self._last = found or self._last
        return found.coordinates if found else np.full(len(wanted), np.nan)

    def slopes(self, matrix: np.ndarray) -> np.ndarray:
        """Return the derivative of `solved` by T's triangle."""
        ridge, step = self.ridge * np.eye(self.dim), _STEP * self.ridge
        moves = [self.matrix(move) for move in step * np.eye(self.columns.sum())]
        changes = [self._wanted(matrix + m, ridge) - self._wanted(matrix - m, ridge) for m in moves]
        self.solved(matrix)
        return self._last.slopes @ np.transpose(changes) / (2 * step)
