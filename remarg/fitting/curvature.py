"""The curvature of an objective at a point, by differences of its gradient.

It takes a rough root of the covariance and gives a better one. Differences along the axes are
useless when covariates have wild units. Along the columns of an earlier root they are accurate, so
each estimate sharpens the next.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space

from remarg.fitting.objective import Objective
from remarg.integrate.rule import Rule
from remarg.likelihood.total import Point

TINY = 1e-300  # stands for 0 in a denominator
_ROUNDING = 1e-16  # a smaller singular value of a correlation's root cannot be told from 0
_FLAT = 1e-6  # a relative curvature below this is lost in the error of the differences
# Steps in standard errors. A one-sided difference has the larger truncation error.
_CENTRAL_STEP, _FORWARD_STEP = 0.01, 0.003
# A column is rescaled if the step along it proves over 0.1 standard errors long, or if the column
# is an axis that proves under 0.01 long. These are the squares.
_TOO_LONG, _TOO_SHORT = 1e-2, 1e-4
_RESCALINGS, _MOST_FACTOR = 12, 1000  # between them they cover any units that data come in


class Curvature(NamedTuple):
    """An estimate of the inverse of the negative Hessian, as `root @ root.T`.

    Attributes
    ----------
    root
        One column for each free coordinate, a standard error long, the least curved first.
    eigenvalues
        Of the negative Hessian along the columns of the root before this one: all are 1 if that
        was right. There are none if this root is only a guess.
    """

    root: np.ndarray
    eigenvalues: np.ndarray = np.zeros(0)

    @classmethod
    def of(cls, columns: np.ndarray, information: np.ndarray) -> Curvature:
        """Return the curvature that a negative Hessian along some columns implies."""
        values, vectors = np.linalg.eigh((information + information.T) / 2)
        return cls(columns @ vectors / np.sqrt(np.maximum(np.abs(values), _FLAT)), values)

    @property
    def definite(self) -> bool:
        return bool(np.all(self.eigenvalues > _FLAT))

    def agrees(self, factor: float) -> bool:
        """Tell whether the curvature before this one was right to within a factor."""
        return bool(np.all((self.eigenvalues > 1 / factor) & (self.eigenvalues < factor)))

    def given(self, held: np.ndarray) -> Curvature:
        """Return the curvature along the other coordinates, with some held."""
        return Curvature(self.root @ null_space(_unit_rows(self.root[held])) * ~held[:, None])

    def length(self, gradient: np.ndarray) -> float:
        """Return the length of a Newton step, in standard errors."""
        return float(np.linalg.norm(self.root.T @ gradient))

    @property
    def errors(self) -> np.ndarray:
        """Each coordinate's standard error, which is 0 if the coordinate is held."""
        return np.linalg.norm(self.root, axis=1)

    @property
    def conditional_errors(self) -> np.ndarray:
        """Each standard error if all other parameters were known."""
        return self.errors / np.maximum(self.inflation, 1)

    @property
    def inflation(self) -> np.ndarray:
        """Each standard error over its conditional one: the root of the variance inflation factor.

        That factor is the diagonal of the inverse of the correlation matrix.
        """
        errors = self.errors
        free = errors > 0
        vectors, values, _ = np.linalg.svd(self.root[free] / errors[free, None])
        inflation = np.zeros(len(errors))
        inflation[free] = np.linalg.norm(vectors / np.maximum(values, _ROUNDING), axis=1)
        return inflation


def _unit_rows(matrix: np.ndarray) -> np.ndarray:
    return matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), TINY)


def shortened(direction: np.ndarray, bounded: np.ndarray, most: float) -> np.ndarray:
    """Shorten a step, or each column, so that no bounded coordinate moves by more than `most`."""
    return direction / np.maximum(1, np.abs(direction[bounded]).max(axis=0, initial=0) / most)


def measure(
    objective: Objective,
    rule: Rule,
    point: Point,
    root: np.ndarray,
    rescale: bool = False,
    fineness: float = 1.0,
) -> Curvature:
    """Difference the gradient along each column of a root.

    Parameters
    ----------
    rescale
        Whether the columns are mere axes, which may be far too short.
    fineness
        Multiplies the length of every step.
    """
    bounded, central = objective.bounded, not objective.is_large and not rescale
    base = point if central else objective(point.z, rule, point)
    fraction = fineness * (_CENTRAL_STEP if central else _FORWARD_STEP)

    def along(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the column, perhaps rescaled, and the negative Hessian times it."""
        change = np.zeros_like(column)
        for _ in range(_RESCALINGS):
            excess = np.abs(fraction * column / (fineness * objective.longest_steps)).max()
            step = fraction * column / max(1, excess)
            ahead = objective(point.z + step, rule, point)
            behind = objective(point.z - step, rule, point) if central else base
            if not np.isfinite(ahead.value + behind.value):
                column = column / _MOST_FACTOR
                continue
            steps = np.linalg.norm(column) / np.linalg.norm(step)
            change = (behind.gradient - ahead.gradient) * steps / (1 + central)
            square = abs(change @ column)  # of the column's length in standard errors
            if square > _TOO_LONG * steps**2:
                factor = square**-0.5
            elif rescale and square < _TOO_SHORT and not column[bounded].any():
                factor = min(_MOST_FACTOR, (square + TINY) ** -0.5)
            else:
                break
            column, change = column * factor, change * factor
        return column, change

    if not root.shape[1]:
        return Curvature(root)
    columns, changes = (np.array(a).T for a in zip(*map(along, root.T), strict=True))
    hessian = columns.T @ changes
    if rescale:
        scale = np.maximum(np.abs(np.diag(hessian)), _FLAT) ** -0.5
        columns, hessian = columns * scale, hessian * scale * scale[:, None]
    return Curvature.of(columns, hessian)
