"""A grid's nodes, taken a block at a time.

A block's points and weights are worked out together, which leaves nothing in the loop over its
nodes but the integrand. `width` chooses the nodes in a block, and `over_blocks` loops over them.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.backend.hybrid_jit import kernel
from remarg.integrate.integrator import Task
from remarg.integrate.passes import LANES, is_tiny, lanes

# In coordinates of all units at all nodes of a block: so few that idle nodes cost nothing, so many
# that numpy is slower than compiling, and as many as memory should hold.
_CHEAP_CELLS, _COMPILED_CELLS, _MOST_CELLS = 2**15, 2**18, 2**23
# The most nodes in a block: for a tiny integrand, for one or two coordinates, and for more.
_TINY_BLOCK, _USUAL_BLOCK, _WIDE_BLOCK = 32, 64, 256


class Grid(Protocol):
    """A rule's nodes, numbered from zero."""

    @property
    def count(self) -> int | Array: ...

    def node(self, k: Array) -> tuple[Array, Array]:
        """Return the k-th point and its weight, for each unit or once for all."""

    def statistics(self, k: Array) -> Array:
        """Return numbers whose weighted means over the nodes tell the rule's error."""


class Block(NamedTuple):
    """Points by node, coordinate and unit, and each node's share of its unit's whole sum."""

    points: Array
    shares: Array


def width(task: Task, wanted: int | Array | None = None) -> int:
    """Return the nodes in a block: all, if that can be known, and else enough for a usual rule."""
    dim, cells = task.integrator.dim, task.integrator.dim * task.integrator.size
    if not isinstance(wanted, int):
        # A tiny integrand costs less than the bookkeeping of idle nodes would.
        most = _WIDE_BLOCK if dim > 2 else _TINY_BLOCK if is_tiny(task) else _USUAL_BLOCK
        wanted = np.clip(
            _CHEAP_CELLS // cells // LANES * LANES, LANES if dim == 1 else _TINY_BLOCK, most
        )
    elif 2 * wanted > lanes(task):
        wanted += -wanted % lanes(task)
    return int(np.clip(_MOST_CELLS // cells, 1, wanted))


def blank(task: Task, grid: Grid) -> Block:
    """Return a block of zeros, with which a loop can start."""
    size = width(task, grid.count)
    points = _nodes.eval_shape(grid, jax.ShapeDtypeStruct((size,), int))[0]
    return Block(jnp.zeros(points.shape, points.dtype), jnp.zeros((size, task.integrator.size)))


def bookkeeping[T](task: Task, grid: Grid, function: Callable[..., T]) -> Callable[..., T]:
    """Mark a function of a whole block for compiling, where blocks are large or many."""
    cells = width(task, grid.count) * task.integrator.dim * task.integrator.size
    return kernel(function) if cells > _COMPILED_CELLS or task.integrator.dim > 2 else function


def over_blocks[T](
    total: int | Array, size: int, step: Callable[[Array, Array, T], T], state: T
) -> T:
    """Apply `step(numbers, count, state)` to each block. A short one repeats its last number."""

    def each(j: int | Array, state: T) -> T:
        count = jnp.minimum(size, total - j * size).astype(int)
        return step(j * size + jnp.minimum(np.arange(size), count - 1), count, state)

    if isinstance(total, int) and total <= size:
        return each(0, state)
    return lax.fori_loop(0, (total + size - 1) // size, each, state)


@jax.jit
def _nodes(grid: Grid, numbers: Array) -> tuple[Array, Array]:
    points, weights = jax.vmap(grid.node)(numbers)
    return points, weights.reshape(len(numbers), -1)


def place(task: Task, grid: Grid, numbers: Array) -> tuple[Array, Array]:
    """Return points by node, coordinate and unit, and weights by node and unit."""
    return bookkeeping(task, grid, _nodes)(grid, numbers)
