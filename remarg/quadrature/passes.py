"""Passes of the integrand over a table of nodes, with as many at once as is quickest.

A large integrand takes one node at a time, so that memory holds one node's rows. One that fits in
the cache takes a vector's worth, and a tiny one takes the whole table.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.program.lanes import side_by_side
from remarg.quadrature.task import Task

LANES = 8  # the float64s in the widest vector
_CACHED = 2**18  # elements of one array, in all lanes
_TINY = 128  # units
_Visit = Callable[[Array, Any, Any], Any]


def is_tiny(task: Task) -> bool:
    """Tell whether there are few units, with one element each."""
    return task.innermost and task.integrand.bulk <= task.stage.size <= _TINY


def _lanes(task: Task, nodes: int) -> int:
    # With one element for each unit, the units themselves fill the vectors.
    fits = task.innermost and task.stage.size < task.integrand.bulk <= _CACHED // LANES
    return LANES if fits and 2 * nodes > LANES else 1


def _walk(lanes: int, count: Array, tables: Sequence[Array], visit: _Visit, state: Any) -> Any:
    """Apply `visit(i, rows, state)` to groups of rows, side by side. The last row fills a group.

    Each is read a step ahead, or XLA would look it up again for every element that uses it.
    """

    def rows(i: Any) -> list[Array]:
        numbers = i * lanes + np.arange(lanes)
        read = [table.at[numbers].get(mode="clip", wrap_negative_indices=False) for table in tables]
        return [jnp.moveaxis(group, 0, -1) for group in read]

    def step(i: Array, carried: tuple[Any, Any]) -> tuple[Any, Any]:
        return rows(i + 1), visit(i, *carried)

    return lax.fori_loop(0, lax.div(count + (lanes - 1), lanes), step, (rows(0), state))[1]


def add_up(
    task: Task, function: Callable[..., Any], tables: Sequence[Array], count: Array, total: Any
) -> Any:
    """Add to a total the function of each row of some tables. It must be 0 from row `count` on."""
    lanes = _lanes(task, len(tables[0]))

    def whole(total: Any) -> Any:
        return jax.tree.map(lambda a, b: a + b.sum(0), total, jax.vmap(function)(*tables))

    def visit(i: Array, rows: Sequence[Array], total: Any) -> Any:
        parts = side_by_side(function, *rows)
        if len(tables[0]) % lanes:
            new = i * lanes + np.arange(lanes) < count
            parts = jax.tree.map(lambda part: jnp.where(new, part, 0), parts)
        return jax.tree.map(lambda a, b: a + b.sum(-1), total, parts)

    return task.heavy(whole if is_tiny(task) else partial(_walk, lanes, count, tables, visit))(
        total
    )


@jax.jit
def evaluate(task: Task, points: Array, count: Array) -> tuple[Array, Array | None]:
    """Return the log integrand at the first `count` points, then -inf, and any inner errors."""
    lanes, size = _lanes(task, len(points)), task.stage.size

    def at(x: Array) -> tuple[Array, Array | None]:
        value, error, _ = task(task.stage.for_all(x))
        return value, None if task.innermost else error

    def write(i: Array, tables: Any, rows: Any) -> Any:
        put = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
        return jax.tree.map(lambda table, row: put(table, row.T, i), tables, rows)

    def visit(i: Array, rows: Sequence[Array], state: tuple[Any, ...]) -> tuple[Any, ...]:
        # Written a step late, or XLA would fuse the integrand with the write, and not vectorise it.
        return i, write(*state), side_by_side(at, *rows)

    def in_groups(count: Array) -> Any:
        shapes = [(-(-len(points) // lanes), lanes, size), (size, lanes)]
        blanks = [(a, None if task.innermost else a) for a in map(jnp.zeros, shapes)]
        tables = write(*_walk(lanes, count, [points], visit, (0 * count, *blanks)))
        return jax.tree.map(lambda table: table.reshape(-1, size)[: len(points)], tables)

    def tabulate(count: Array) -> tuple[Array, Any]:
        heights, errors = jax.vmap(at)(points) if is_tiny(task) else in_groups(count)
        return jnp.where(np.arange(len(points))[:, None] < count, heights, -jnp.inf), errors

    return task.heavy(tabulate)(count)
