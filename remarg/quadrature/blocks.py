"""A grid's nodes, taken a block at a time.

A block's points and weights are worked out together, which leaves nothing in the loop over its
nodes but the integrand. Memory holds one node's rows at a time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.program.steered import kernel
from remarg.quadrature.task import Task

# In coordinates of all units at all nodes of a block.
_CHEAP_CELLS, _COMPILED_CELLS, _MOST_CELLS = 2**15, 2**18, 2**23


class Grid(Protocol):
    """A rule's nodes, numbered from zero."""

    @property
    def count(self) -> Any: ...

    def node(self, k: Array) -> tuple[Any, Array]:
        """Return the k-th point and its weight, for each unit or once for all."""

    def signature(self, k: Array) -> Array:
        """Return numbers whose weighted means over the nodes tell the rule's error."""


def width(task: Task, grid: Grid) -> int:
    """Return the nodes in a block: all, if that can be known, and else enough for a usual rule."""
    dim, cells, wanted = task.stage.dim, task.stage.dim * task.stage.size, grid.count
    if not isinstance(wanted, int):
        wanted = np.clip(_CHEAP_CELLS // cells, 8 if dim == 1 else 32, 64 if dim < 3 else 256)
    return int(np.clip(_MOST_CELLS // cells, 1, wanted))


def blank(task: Task, grid: Grid) -> Array:
    return jnp.full((width(task, grid), task.stage.size), -jnp.inf)


def bookkeeping(task: Task, grid: Grid, function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function of a whole block for compiling, where blocks are large or many."""
    cells = width(task, grid) * task.stage.dim * task.stage.size
    return kernel(function) if cells > _COMPILED_CELLS or task.stage.dim > 2 else function


def fold(total: Any, size: int, step: Callable[[Array, Array, Any], Any], state: Any) -> Any:
    """Apply `step(numbers, count, state)` to each block. A short one repeats its last number."""

    def each(j: Any, state: Any) -> Any:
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


def walk(count: Array, tables: Any, visit: Callable[[Array, Any, Any], Any], state: Any) -> Any:
    """Apply `visit(i, rows, state)` to the first `count` rows of some tables.

    Each row is read a step ahead, or XLA would look it up again for every element that uses it.
    """

    def rows(i: Any) -> Any:
        read = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
        return jax.tree.map(lambda table: read(table, i), tables)

    def step(i: Array, carried: tuple[Any, Any]) -> tuple[Any, Any]:
        return rows(i + 1), visit(i, *carried)

    return lax.fori_loop(0, count, step, (rows(0), state))[1]


@jax.jit
def evaluate(task: Task, points: Array, count: Array) -> tuple[Array, Array | None]:
    """Return the log integrand at the first `count` points, then -inf, and any inner errors."""

    def write(i: Array, tables: Any, rows: Any) -> Any:
        put = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
        return jax.tree.map(lambda table, row: put(table, row, i), tables, rows)

    def visit(i: Array, x: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        value, error, _ = task(task.stage.for_all(x))
        # Written a step late, or XLA would fuse the integrand with the write, and not vectorise it.
        return write(i - 1, *state), (value, None if task.innermost else error)

    def loop(count: Array) -> tuple[Array, Any]:
        zeros = jnp.zeros((len(points), task.stage.size))
        tables = (zeros - jnp.inf, None if task.innermost else zeros)
        state = walk(count, points, visit, (tables, jax.tree.map(lambda table: table[0], tables)))
        return write(count - 1, *state)

    return task.heavy(loop)(count)
