"""The restricted likelihood of a Gaussian model."""

from dataclasses import replace

import numpy as np

from remarg.integrate.rule import Rule
from remarg.likelihood.total import Point, Total


class Restricted:
    """A likelihood that is quadratic in its coefficients, times the volume that they span.

    Its maximum over the coefficients is their integral under a flat prior, which is the REML
    criterion.
    """

    def __init__(self, total: Total, fixed: np.ndarray) -> None:
        self._total, self._fixed = total, fixed
        self.rules, self.size = total.rules, total.size
        self._root = np.eye(fixed.sum())

    def _gradients(self, point: Point, rule: Rule, steps: np.ndarray) -> np.ndarray:
        moves = np.zeros((steps.shape[1], len(point.z)))
        moves[:, self._fixed] = steps.T
        return np.array([self._total(point.z + move, rule, point).gradient for move in moves])

    def root(self, point: Point, rule: Rule) -> np.ndarray | None:
        """Return a root of the coefficients' covariance given the variances."""
        root = self._root
        for _ in range(6):
            change = (point.gradient - self._gradients(point, rule, root))[:, self._fixed] @ root
            if not np.isfinite(change).all():
                break
            scale = np.maximum(np.abs(np.diag(change)), 1e-20) ** -0.5
            bends, vectors = np.linalg.eigh((change + change.T) / 2 * scale * scale[:, None])
            root = (root * scale) @ vectors / np.sqrt(np.maximum(bends, 1e-12))
            if bends[0] > 1e-3 and scale.max() < 1e3:
                self._root = root
                return root
        return None

    def __call__(
        self, z: np.ndarray, rule: Rule, near: Point | None = None, gradient: bool = True
    ) -> Point:
        point = self._total(z, rule, near)
        root = self.root(point, rule) if np.isfinite(point.value) else None
        if root is None:
            return replace(point, value=-np.inf)
        count, slope = len(root), point.gradient
        if gradient:
            # The mean of a quadratic over these points is its mean over the coefficients' law.
            steps = np.sqrt(count) * np.hstack([root, -root])
            slope = np.where(self._fixed, slope, self._gradients(point, rule, steps).mean(axis=0))
        value = point.value + np.linalg.slogdet(root)[1] + count / 2 * np.log(2 * np.pi)
        return replace(point, value=value, gradient=slope, log_likelihood=value)

    def decoupled(self, point: Point, basis: np.ndarray) -> np.ndarray:
        """Return a root of the covariance in which the coefficients take the variances as known."""
        own = np.zeros((len(basis), self._fixed.sum()))
        own[self._fixed] = self.root(point, self.rules[-1])
        return np.hstack([own, np.where(self._fixed[:, None], 0, basis)])
