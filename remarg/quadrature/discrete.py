"""Sums over integer codes: all of a finite set, or counts until their tail is spent."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.program.pytree import record, static
from remarg.quadrature import blocks, small
from remarg.quadrature.sweep import Summed, SumStage, sweep
from remarg.quadrature.task import Integrand, Task


def digits(k: Array, sizes: Any) -> Array:
    """Write a node's number in a mixed radix."""
    places = []
    for j in range(len(sizes) - 1):
        places.append(lax.rem(k, sizes[j]))
        k = lax.div(k, sizes[j])
    return jnp.stack([*places, k])


@record
class Box:
    """Every combination of codes below `sizes`."""

    sizes: Any

    @property
    def count(self) -> Any:
        fixed = isinstance(self.sizes, np.ndarray)
        return int(self.sizes.prod()) if fixed else small.fold(jnp.multiply, self.sizes)

    def node(self, k: Array) -> tuple[Array, Array]:
        return digits(k, self.sizes)[:, None], jnp.ones(())

    def signature(self, k: Array) -> Array:
        quarter = 4 * digits(k, self.sizes) // self.sizes
        return jnp.concatenate([quarter == 2, quarter == 3]).astype(float)


@record
class Finite(SumStage):
    """Enumerates coordinates that each take `states` values."""

    states: tuple[int, ...] = static()

    def adapt(self, task: Task) -> Summed:
        grid = Box(np.array(self.states))
        result = sweep(task, grid, keep=True)
        error = jnp.where(result.broken, jnp.inf, result.error)
        return Summed(grid, result.value, error, result.kept, result.last)

    def mode(self, task: Task, peaked: Integrand) -> Array:
        return self.adapt(task).anchor


@record
class Count(Finite):
    """Sums unbounded counts, doubling each range until its last quarter is falling and spent."""

    def adapt(self, task: Task) -> Summed:
        def double(state: tuple[Array, Array, Summed]) -> tuple[Array, Array, Summed]:
            grid = Box(state[1])
            result = sweep(task, grid, keep=True)
            third, last = result.signature.reshape(2, self.dim, self.size)
            tail = jnp.where((last <= third) & (result.value > -jnp.inf), 30 * last, jnp.inf)
            short = jnp.any((tail > task.tol / self.dim) & ~result.broken, axis=1)
            sizes = jnp.where(short, 2 * grid.sizes, grid.sizes)
            error = jnp.where(result.broken, jnp.inf, result.error + small.total(tail))
            going = jnp.any(short) & (jnp.prod(sizes) <= self.budget)
            return going, sizes, Summed(grid, result.value, error, result.kept, result.last)

        sizes, zeros = jnp.array(self.states), jnp.zeros(self.size)
        anchor = jnp.zeros((self.dim, self.size), int)
        box = Box(sizes)
        blank = Summed(box, zeros, zeros, anchor, blocks.blank(task, box))
        return lax.while_loop(lambda state: state[0], double, (jnp.array(True), sizes, blank))[2]
