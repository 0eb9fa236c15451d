"""The exact integrator for a Gaussian integrand of one factor.

Its value is Laplace's. Its gradient is Fisher's identity on the q + 1 corners of a regular simplex,
which is exact because the complete-data score is quadratic in the effects. That costs less than
differentiating the Hessian's determinant.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.linalg import helmert

from remarg.backend import unrolled
from remarg.integrate.blocks import Block
from remarg.integrate.curvature import Curvature
from remarg.integrate.fisher import with_gradient
from remarg.integrate.integrator import Integral, Task
from remarg.integrate.laplace import LaplaceMethod
from remarg.ir.pytree import record

# Rounding leaves an error of about 1e-16 / sd² in the gradient, which is 1e-8 at this sd.
_NARROW = 1e-4


@record
class _Simplex:
    """Equally weighted points with the mean and the covariance of a Gaussian."""

    centre: Array
    root: Array

    @property
    def count(self) -> int:
        return len(self.centre) + 1

    @property
    def corners(self) -> Array:
        """The points for a standard normal, by row."""
        return jnp.asarray(np.sqrt(self.count) * helmert(self.count).T)

    def node(self, k: Array) -> tuple[Array, Array]:
        weight = jnp.full(self.centre.shape[1], 1 / self.count)
        return self.centre + unrolled.times(self.root, self.corners[k][:, None]), weight


class _Placed(NamedTuple):
    """A simplex, and the integrand's true mean less that of its corners, in sds."""

    visited: Array
    mode: Array
    gaussian: Curvature
    offset: Array


@record
class ExactGaussian(LaplaceMethod):
    """Laplace's method, where the log integrand is proved to be quadratic."""

    def _placed(self, task: Task) -> _Placed:
        """Find the mode by one Newton step from 0 and, if some integrand is narrow, the offset.

        The offset is only rounding, but a residual sd near 0 magnifies it in the gradient. It is
        the Newton step for the mean slope at the corners. One loop visits 0 and then the corners,
        so that the derivatives are traced and compiled once.
        """

        def visit(state: _Placed) -> _Placed:
            simplex, first = _Simplex(state.mode, state.gaussian.root), state.visited == 0
            x, _ = simplex.node(jnp.maximum(state.visited - 1, 0))
            _, slope, gaussian = self.examine(task, x)
            mode = jnp.where(first, gaussian.newton(slope)[0], state.mode)
            step = jnp.where(first, 0, unrolled.transposed_times(gaussian.root, slope))
            return _Placed(state.visited + 1, mode, gaussian, state.offset + step / simplex.count)

        def unfinished(state: _Placed) -> Array:
            narrow = unrolled.diagonal(state.gaussian.root) < _NARROW * (1 + jnp.abs(state.mode))
            return (state.visited == 0) | (jnp.any(narrow) & (state.visited <= self.dim + 1))

        zeros = jnp.zeros((self.dim, self.size))
        point_mass = Curvature(jnp.zeros((self.dim, *zeros.shape)), zeros[0], zeros[0] > 0)
        return lax.while_loop(unfinished, visit, _Placed(jnp.array(0), zeros, point_mass, zeros))

    def integrate(self, task: Task) -> Integral:
        frozen = lax.stop_gradient(task)
        _, mode, gaussian, offset = self._placed(frozen)
        result = self.integral(frozen, mode, gaussian, gaussian.definite)
        grid = _Simplex(mode, gaussian.root)
        points, weights = jax.vmap(grid.node)(jnp.arange(grid.count))
        # The corners have the identity as their covariance, so this moves their mean by the offset.
        block = Block(points, weights * (1 + grid.corners @ offset))
        return result._replace(value=with_gradient(task, grid, result.value, mode, block))
