"""Satterthwaite's degrees of freedom for a REML fit, as in lmerTest.

A combination of the coefficients has a variance v that is itself estimated, through the variance
parameters. The multiple of a chi-squared law that matches its first two moments has 2 v**2 / var(v)
degrees of freedom, with var(v) by the delta method. A variance at a boundary is held there.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from remarg.fitting.estimates import Estimates, jacobian
from remarg.fitting.restricted import Restricted
from remarg.likelihood.total import Total


class Satterthwaite(NamedTuple):
    """How the coefficients' information depends on the variance parameters.

    Attributes
    ----------
    changes
        Its derivatives along a root of their covariance, on the last axis. The coefficients are
        whitened, so the information is the identity, and their covariance changes by minus these.
    """

    changes: np.ndarray

    @classmethod
    def of(cls, total: Total, estimates: Estimates, reml: Iterable[str]) -> Satterthwaite:
        """Differentiate at estimates whose root is from `Restricted.decoupled`."""
        restricted = Restricted.of_mean(total, reml, estimates.z, estimates.at_boundary == 0)
        fixed, rule = restricted.fixed, total.rules[-1]
        own, rest = np.hsplit(estimates.root, [fixed.sum()])
        # Each column costs evaluations, so take a root with one for each free variance parameter.
        free = np.flatnonzero(rest.any(axis=1))
        variances = np.zeros((len(rest), len(free)))
        variances[free] = np.linalg.qr(rest[free].T).R.T
        if not len(free):
            return cls(np.zeros((fixed.sum(), fixed.sum(), 0)))
        top = total(estimates.z, rule)

        def information(z: np.ndarray) -> np.ndarray:
            return restricted.information(total(z, rule, top), rule, own[fixed])

        return cls(jacobian(information, estimates.z, variances))

    def __call__(self, slopes: np.ndarray) -> np.ndarray:
        """Return the degrees of freedom of combinations, from their slopes along the root.

        The share of v that comes from slopes by the variance parameters is taken as known.
        """
        own = slopes[..., : len(self.changes)]
        gradient = np.einsum("...i,ijk,...j->...k", own, self.changes, own, optimize=True)
        variance, spread = np.sum(slopes**2, axis=-1), np.linalg.norm(gradient, axis=-1)
        with np.errstate(all="ignore"):
            return np.where(spread == 0, np.inf, 2 * (variance / spread) ** 2)
