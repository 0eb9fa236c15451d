"""Value, gradient and curvature of every unit's log density at once.

The Hessian is block diagonal, so moving one coordinate of all units together gives a column of
every block.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from remarg.backend import unrolled
from remarg.backend.hybrid_jit import early_kernel, kernel
from remarg.ir.pytree import record

LogDensity = Callable[[Array], Array]

_STEP = 1e-2  # sds; an inner integral's error would swamp a shorter difference


@record
class Curvature:
    """The Gaussian that matches each unit's log density at a point, as a root of its covariance."""

    root: Array
    log_volume: Array
    definite: Array

    def colour(self, z: Array) -> Array:
        """Map standard normal coordinates to a displacement."""
        return unrolled.times(self.root, z)

    def newton(self, gradient: Array) -> tuple[Array, Array, Array]:
        """Return the Newton step, its squared length in sds, and its longest component."""
        z = unrolled.transposed_times(self.root, gradient)
        step = self.colour(z)
        return step, unrolled.total(z * z), unrolled.largest(jnp.abs(step))


def _slope(f: LogDensity) -> Callable[[Array], tuple[Array, Array]]:
    def slope(x: Array) -> tuple[Array, Array]:
        value, pull = jax.vjp(f, x)
        return pull(jnp.ones_like(value))[0], value

    return slope


def _matched(hessian: Array) -> Curvature:
    return Curvature(*unrolled.inverse_root(-hessian))


def exact(
    f: LogDensity, x: Array, reverse_only: bool, frozen: bool = False
) -> tuple[Array, Array, Curvature]:
    """Return the value, the gradient and the curvature. `frozen` ones are not differentiated."""

    def derivatives(x: Array) -> tuple[Array, Array, Array]:
        column: Callable[[Array], Any]
        if reverse_only:
            gradient, pull, value = jax.vjp(_slope(f), x, has_aux=True)
            column = lambda direction: pull(direction)[0]  # noqa: E731
        else:
            gradient, column, value = jax.linearize(_slope(f), x, has_aux=True)
        directions = jnp.broadcast_to(jnp.eye(len(x))[..., None], (len(x), *x.shape))
        if len(x) <= 2:
            return value, gradient, jnp.stack([column(d) for d in directions])
        return value, gradient, lax.map(jax.checkpoint(column), directions)

    value, gradient, hessian = (early_kernel if frozen else kernel)(derivatives)(x)
    return value, gradient, _matched(hessian)


def differenced(f: LogDensity, x: Array, width: Array) -> tuple[Array, Array, Curvature]:
    """Difference the gradient over a small part of `width`, for a density that has only one."""
    steps = _STEP * jnp.minimum(width, 1 + jnp.abs(x))
    moves = jnp.eye(len(x) + 1, len(x), -1)[..., None] * steps
    gradients, values = lax.map(_slope(f), x + moves)
    hessian = (gradients[1:] - gradients[0]) / steps[:, None]
    return values[0], gradients[0], _matched((hessian + jnp.swapaxes(hessian, 0, 1)) / 2)
