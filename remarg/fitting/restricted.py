"""The restricted likelihood of a Gaussian model (Patterson and Thompson, 1971).

It takes the `Total` of a likelihood and its fixed coefficients, and is evaluated like a `Total`.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Self

import numpy as np

from remarg.integrate.rule import Rule
from remarg.likelihood import form
from remarg.likelihood.total import Point, Total
from remarg.newdata.locations import moves_location

_PASSES = 6  # each whitens the coefficients better; the first call needs several, later ones one
# A pass is accurate if its steps were at least this many standard errors long, and if their
# correlation matrix had no eigenvalue below this.
_RESOLVED = 1e-3
_LEAST_DIAGONAL, _LEAST_EIGENVALUE = 1e-20, 1e-12  # bound how far one pass can lengthen a step
_NONLINEAR_STEP = 1e-3  # standard errors, for a difference where the likelihood is not quadratic


def _linear(total: Total, named: Iterable[str]) -> np.ndarray:
    """Tell which coordinates are coefficients: those `named`, and others that could have been."""
    part, space, names = total.parts[0], total.space, list(dict.fromkeys(named))
    for name in dict.fromkeys(space.sites[~space.bounded(part)]):
        if name not in names and form.is_gaussian_in(part, [*names, name]):
            names.append(name)
    return np.isin(space.sites, names)


class Restricted:
    """A likelihood that is quadratic in its `fixed` coefficients, integrated over them.

    If their covariance given the variances is R R', with p rows, then the log of the integral under
    a flat prior is the maximum over them of the log likelihood, plus log |R| + p log(2 pi) / 2.
    Adding those two terms gives a function whose joint maximum is the REML estimate.

    Parameters
    ----------
    step
        The length of a difference, in standard errors.
    """

    def __init__(self, total: Total, fixed: np.ndarray, step: float = 1.0) -> None:
        self._total, self.fixed, self._step = total, fixed, step
        self._root = np.eye(fixed.sum())

    @classmethod
    def of_mean(cls, total: Total, named: Iterable[str], z: np.ndarray, free: np.ndarray) -> Self:
        """Return one whose `fixed` coordinates are all the `free` ones that make up the mean.

        An intercept that `reml` leaves out is no variance, and nor is a rate of decay. To take
        either as known would shrink the standard errors of the `named` coefficients.
        """
        part, linear = total.parts[0], _linear(total, named)
        others = part.cached(
            ("moves the mean", z.tobytes(), linear.tobytes()),
            lambda: moves_location(part, total.space, z, free & ~linear),
        )
        return cls(total, linear | others, _NONLINEAR_STEP if others.any() else 1.0)

    def _gradients(self, point: Point, rule: Rule, steps: np.ndarray) -> np.ndarray:
        """Return the gradient after each column of `steps` is added to the coefficients."""
        moves = np.zeros((steps.shape[1], len(point.z)))
        moves[:, self.fixed] = steps.T
        return np.array([self._total(point.z + move, rule, point).gradient for move in moves])

    def information(self, point: Point, rule: Rule, steps: np.ndarray) -> np.ndarray:
        """Return the coefficients' information along some steps, from differences."""
        change = point.gradient - self._gradients(point, rule, self._step * steps)
        return change[:, self.fixed] @ steps / self._step

    def root(self, point: Point, rule: Rule) -> np.ndarray | None:
        """Return R, from the information along the last R."""
        root = self._root
        for _ in range(_PASSES):
            change = self.information(point, rule, root)
            if not np.isfinite(change).all():
                break
            scale = np.maximum(np.abs(np.diag(change)), _LEAST_DIAGONAL) ** -0.5
            values, vectors = np.linalg.eigh((change + change.T) / 2 * scale * scale[:, None])
            root = (root * scale) @ vectors / np.sqrt(np.maximum(values, _LEAST_EIGENVALUE))
            if values[0] > _RESOLVED and scale.max() < 1 / _RESOLVED:
                self._root = root
                return root
        return None

    def __call__(self, z: np.ndarray, rule: Rule, near: Point | None, gradient: bool) -> Point:
        point = self._total(z, rule, near)
        root = self.root(point, rule) if np.isfinite(point.value) else None
        if root is None:
            return replace(point, value=-np.inf)
        count, slope = len(root), point.gradient
        if gradient:
            # By Fisher's identity, the variances' gradient is a mean over the coefficients' law.
            # It is quadratic in them, so its mean over these 2p points is exact.
            steps = np.sqrt(count) * np.hstack([root, -root])
            slope = np.where(self.fixed, slope, self._gradients(point, rule, steps).mean(axis=0))
        value = point.value + np.linalg.slogdet(root)[1] + count / 2 * np.log(2 * np.pi)
        return replace(point, value=value, gradient=slope, log_likelihood=value)

    def decoupled(self, point: Point, root: np.ndarray) -> np.ndarray:
        """Return a root of the covariance in which the coefficients take the variances as known.

        Its first columns move the coefficients alone, and the rest move the variances alone.
        """
        total, own = self._total, np.zeros((len(root), self.fixed.sum()))
        own[self.fixed] = self.root(total(point.z, total.rules[-1]), total.rules[-1])
        # Rounding decides how that root is rotated. Cholesky's is unique, so seeded draws repeat.
        triangle = np.linalg.qr(own[self.fixed].T).R.T
        own[self.fixed] = triangle * np.sign(np.diag(triangle))
        return np.hstack([own, np.where(self.fixed[:, None], 0, root)])
