"""The curvature of an objective, by differences of its gradient along a whitening basis.

Differences along the axes are useless when covariates have wild units. Along the basis from an
earlier, rough estimate they are accurate, so each estimate sharpens the next.
"""

from dataclasses import dataclass

import numpy as np

from remarg.fitting.objective import Objective
from remarg.integrate.rule import Rule
from remarg.likelihood.total import Point

LARGE = 500  # from this size, an objective is close enough to quadratic for one-sided steps
_BOUNDED_STEP = 0.02  # on the log or logit scale
_FLOOR = 1e-6


@dataclass(frozen=True)
class Metric:
    """An estimate of the inverse of the negative Hessian, as `basis @ basis.T`.

    Attributes
    ----------
    basis
        One column for each free coordinate, a standard error long, the least curved first.
    bends
        The curvature along each column, relative to what the basis before it predicted.
    """

    basis: np.ndarray
    bends: np.ndarray

    @property
    def definite(self) -> bool:
        return bool(np.all(self.bends > _FLOOR))

    def agrees(self, factor: float) -> bool:
        """Tell whether the basis before this one was right to within a factor."""
        return bool(np.all((self.bends > 1 / factor) & (self.bends < factor)))

    def length(self, gradient: np.ndarray) -> float:
        """Return the length of a Newton step, in standard errors."""
        return float(np.linalg.norm(self.basis.T @ gradient))

    def step(self, gradient: np.ndarray) -> np.ndarray:
        return self.basis @ (self.basis.T @ gradient)

    @property
    def errors(self) -> np.ndarray:
        return np.linalg.norm(self.basis, axis=1)

    @property
    def conditional_errors(self) -> np.ndarray:
        """Each standard error if all other parameters were known."""
        return self.errors / np.maximum(self.inflation, 1)

    @property
    def inflation(self) -> np.ndarray:
        """How many times each standard error would shrink if all other parameters were known."""
        errors = self.errors
        free = errors > 0
        values, vectors = np.linalg.svd(self.basis[free] / errors[free, None])[1::-1]
        inflation = np.zeros(len(errors))
        inflation[free] = np.linalg.norm(vectors / np.maximum(values, 1e-16), axis=1)
        return inflation


def shortened(direction: np.ndarray, bounded: np.ndarray, most: float) -> np.ndarray:
    """Shorten a step so that no bounded parameter's coordinate moves by more than `most`."""
    return direction / np.maximum(1, np.abs(direction[bounded]).max(axis=0, initial=0) / most)


def measure(
    objective: Objective,
    rule: Rule,
    point: Point,
    basis: np.ndarray,
    bounded: np.ndarray,
    rescale: bool = False,
    fineness: float = 1.0,
) -> Metric:
    """Difference the gradient along each column of a basis.

    Parameters
    ----------
    rescale
        Whether the columns are mere axes, which may be far too short.
    """
    central = objective.size < LARGE and not rescale
    base = point if central else objective(point.z, rule, point)
    fraction = fineness * (0.01 if central else 0.003)

    def along(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        change = np.zeros_like(column)
        for _ in range(12):
            step = shortened(fraction * column, bounded, fineness * _BOUNDED_STEP)
            ahead = objective(point.z + step, rule, point)
            behind = objective(point.z - step, rule, point) if central else base
            if not np.isfinite(ahead.value + behind.value):
                column = column / 1000
                continue
            length = np.linalg.norm(column) / np.linalg.norm(step)
            change = (behind.gradient - ahead.gradient) * length / (1 + central)
            bend = abs(change @ column)
            if bend > 1e-2 * length**2:
                factor = bend**-0.5
            elif rescale and bend < 1e-4 and not column[bounded].any():
                factor = min(1e3, (bend + 1e-30) ** -0.5)
            else:
                break
            column, change = column * factor, change * factor
        return column, change

    if not basis.shape[1]:
        return Metric(basis, np.zeros(0))
    columns, changes = (np.array(a).T for a in zip(*map(along, basis.T), strict=True))
    curvature = columns.T @ changes
    if rescale:
        scale = np.maximum(np.abs(np.diag(curvature)), _FLOOR) ** -0.5
        columns, curvature = columns * scale, curvature * scale * scale[:, None]
    bends, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
    return Metric(columns @ vectors / np.sqrt(np.maximum(np.abs(bends), _FLOOR)), bends)
