"""Sums over long runs of rows that share a unit.

Each addition to a sum waits for the one before it. Dealt in turn among a few copies of the sums,
the rows of a run go four times as fast. A gather's gradient is such a sum too. Given each row's
unit, `dealt` returns its place among the copies, and `deal_gather` rewrites a gather to use them.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.ir.graph import Graph, Op

_COPIES = 4  # additions that a core can have under way at once
_LONG_RUN = 32  # rows for each unit; with fewer, adding up the copies would undo the gain
_MANY_ROWS = 10_000  # on fewer, the sum takes too little time to matter


def copies(rows: int, size: int) -> int:
    """Return among how many copies of `size` sums to deal this many rows."""
    return _COPIES if rows >= max(_LONG_RUN * size, _MANY_ROWS) else 1


def dealt(index: np.ndarray, size: int) -> np.ndarray:
    """Return for each row a place among the copies of `size` units, laid end to end."""
    places, count = np.clip(index, 0, size - 1).astype(np.int32).ravel(), copies(index.size, size)
    for turn in range(1, count):
        places[turn::count] += turn * size
    return places.reshape(index.shape)


def _from_copies(source: Array, index: Array) -> Array:
    numbers = lax.GatherDimensionNumbers((), (0,), (0,))
    return lax.gather(jnp.tile(source, _COPIES), index, numbers, (1,), mode="promise_in_bounds")


def deal_gather(graph: Graph, op: Op) -> Op:
    """Return a step as it is, unless it gathers long runs from a vector."""
    if op.name != "gather" or op.inputs[1] not in graph.values:
        return op
    (source, index), shape = op.inputs, graph.shapes[op.inputs[0]]
    plain = len(shape) == 1 == len(op.params["dimension_numbers"].collapsed_slice_dims)
    fills = op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    if not plain or fills or copies(graph.size(index), shape[0]) == 1:
        return op
    inputs = (source, graph.constant(dealt(graph.values[index], shape[0])))
    return replace(op, name="gather_copies", how=_from_copies, params={}, inputs=inputs)
