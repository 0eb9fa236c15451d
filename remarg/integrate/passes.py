"""Passes of the integrand over an array of nodes, with as many at once as is quickest.

A large integrand takes one node at a time, so that memory holds one node's rows. One that fits in
the cache takes a vector's worth, and a tiny one takes all. `evaluate` returns the heights at the
nodes, and `add_up` sums any function of them, such as a gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.backend.hybrid_jit import early_kernel
from remarg.backend.lanes import side_by_side
from remarg.integrate.integrator import Task
from remarg.ir.types import AnyArray

LANES = 8  # the float64s in the widest vector
_CACHED = 2**18  # elements of one array, in all lanes
_TINY = 128  # units; all their nodes then fit in the first-level cache


def is_tiny(task: Task) -> bool:
    """Tell whether there are few units, with one element each."""
    return task.innermost and task.integrand.longest_vector <= task.integrator.size <= _TINY


def lanes(task: Task) -> int:
    """Return how many nodes go side by side. With one element each, the units fill the vectors."""
    fits = (
        task.innermost and task.integrator.size < task.integrand.longest_vector <= _CACHED // LANES
    )
    return LANES if fits else 1


def _ungrouped(groups: Array) -> Array:
    return jnp.moveaxis(groups, -1, 1).reshape(-1, *groups.shape[1:-1])


def _pass[T](
    task: Task, function: Callable[..., Any], arrays: Sequence[Array], count: Array, total: T
) -> tuple[T, Any]:
    """Apply a function, which gives an addend and a result, to the first `count` rows of arrays.

    Return the total and the array of results. A later row is either taken too, or gives zeros.
    """
    size = 1 if len(arrays[0]) % LANES else lanes(task)

    def whole(total: T) -> tuple[T, Any]:
        parts, results = jax.vmap(function)(*arrays)
        return jax.tree.map(lambda a, b: a + b.sum(0), total, parts), results

    def group(total: T, rows: Sequence[Array]) -> tuple[T, Any]:
        parts, results = side_by_side(function, *rows)
        return jax.tree.map(lambda a, b: a + b @ np.ones(size, b.dtype), total, parts), results

    work = jax.jit(group)

    def step(total: T, item: tuple[AnyArray, Sequence[Array]]) -> tuple[T, Any]:
        # A branch also keeps XLA from fusing the integrand with the arrays, which it does badly.
        kinds = work.eval_shape(total, item[1])[1]
        skip = lambda total, _: (total, jax.tree.map(jnp.zeros_like, kinds))  # noqa: E731
        return lax.cond(item[0] < count, work, skip, total, item[1])

    def in_groups(total: T) -> tuple[T, Any]:
        groups = [jnp.moveaxis(a.reshape(-1, size, *a.shape[1:]), 1, -1) for a in arrays]
        total, results = lax.scan(step, total, (np.arange(0, len(arrays[0]), size), groups))
        return total, jax.tree.map(_ungrouped, results)

    if not task.innermost:
        return in_groups(total)
    return early_kernel(whole if is_tiny(task) else in_groups)(total)


def add_up[T](
    task: Task, function: Callable[..., T], arrays: Sequence[Array], count: Array, total: T
) -> T:
    """Add to a total the function of each row of some arrays. It must be 0 from row `count` on."""
    return _pass(task, lambda *rows: (function(*rows), None), arrays, count, total)[0]


@jax.jit
def evaluate(task: Task, points: Array, count: Array) -> tuple[Array, Array | None]:
    """Return the log integrand at the first `count` points, then -inf, and any inner errors."""

    def at(x: Array) -> tuple[None, tuple[Array, Array | None]]:
        value, error, _ = task(task.integrator.for_all(x))
        return None, (value, None if task.innermost else error)

    heights, errors = _pass(task, at, [points], count, None)[1]
    return jnp.where(np.arange(len(points))[:, None] < count, heights, -jnp.inf), errors
