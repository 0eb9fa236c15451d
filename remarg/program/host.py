"""JAX primitives evaluated in numpy, which compiles nothing and cannot be traced."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode
from scipy import special

Array = np.ndarray


def compact(array: Array) -> Array:
    """Undo a broadcast: keep one entry along each axis whose entries share their memory."""
    return array[tuple(slice(None) if step else slice(1) for step in array.strides) + (...,)]


def _divide(x: Array, y: Array) -> Array:
    return x / y if x.dtype.kind in "fc" else (x - np.fmod(x, y)) // y


def _select(which: Array, *cases: Array) -> Array:
    return np.where(which, cases[1], cases[0]) if len(cases) == 2 else np.choose(which, cases)


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "ceil": np.ceil,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "convert_element_type": np.asarray,
    "copy": np.asarray,
    "cos": np.cos,
    "div": _divide,
    "eq": np.equal,
    "erf": special.erf,
    "erfc": special.erfc,
    "exp": np.exp,
    "expm1": np.expm1,
    "floor": np.floor,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "lgamma": special.gammaln,
    "log": np.log,
    "log1p": np.log1p,
    "logaddexp": np.logaddexp,
    "logistic": special.expit,
    "lt": np.less,
    "mark": np.asarray,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "pow": np.power,
    "rem": np.fmod,
    "select_n": _select,
    "sign": np.sign,
    "sin": np.sin,
    "sqrt": np.sqrt,
    "square": np.square,
    "stop_gradient": np.asarray,
    "sub": np.subtract,
    "tanh": np.tanh,
    "xlog1py": special.xlog1py,
    "xlogy": special.xlogy,
    "xor": np.bitwise_xor,
}
REDUCTIONS: dict[str, Callable[..., Any]] = {
    "reduce_and": np.all,
    "reduce_max": np.max,
    "reduce_min": np.min,
    "reduce_or": np.any,
    "reduce_prod": np.prod,
    "reduce_sum": np.sum,
}


def _broadcast(x: Array, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Array:
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new), shape)


def _slice(x: Array, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Array:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _dynamic_slice(x: Array, *starts: Array, slice_sizes: Any, **_: Any) -> Array:
    first = np.clip(starts, 0, np.subtract(x.shape, slice_sizes))
    return x[tuple(map(slice, first, first + slice_sizes))]


def gather_limits(shape: Sequence[int], params: dict[str, Any]) -> Array:
    """Return the largest valid value of each component of a gather's index."""
    axes = params["dimension_numbers"].start_index_map
    return np.array([shape[axis] - params["slice_sizes"][axis] for axis in axes], dtype=int)


def along_batch(per_index: Array, params: dict[str, Any]) -> Array:
    """Shape one value per index of a gather so that it broadcasts against the result."""
    return np.expand_dims(per_index, params["dimension_numbers"].offset_dims)


def _gather(x: Array, index: Array, **params: Any) -> Array:
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    inside = np.clip(index, 0, gather_limits(x.shape, params))
    dropped = numbers.collapsed_slice_dims + numbers.operand_batching_dims
    kept = [axis for axis in range(x.ndim) if axis not in dropped]
    rank = index.ndim - 1 + len(kept)
    batch = [axis for axis in range(rank) if axis not in numbers.offset_dims]

    def count(size: int, axis: int) -> Array:
        return np.arange(size).reshape([size if a == axis else 1 for a in range(rank)])

    offsets: list[list[Array]] = [[] for _ in x.shape]
    for component, axis in enumerate(numbers.start_index_map):
        offsets[axis].append(along_batch(inside[..., component], params))
    for axis, source in zip(
        numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
    ):
        offsets[axis].append(count(x.shape[axis], batch[source]))
    for axis, target in zip(kept, numbers.offset_dims, strict=True):
        offsets[axis].append(count(sizes[axis], target))
    result = x[tuple(reduce(np.add, offset) if offset else 0 for offset in offsets)]
    if params["mode"] == GatherScatterMode.FILL_OR_DROP:
        valid = along_batch((inside == index).all(axis=-1), params)
        return np.where(valid, result, params["fill_value"])
    return result


MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension, **_: np.concatenate(xs, dimension),
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "reshape": lambda x, new_sizes, dimensions, **_: np.transpose(
        x, dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "rev": lambda x, dimensions, **_: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, sizes, axis, **_: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions, **_: np.squeeze(x, tuple(dimensions)),
    "stack": lambda *xs, axis, **_: np.stack(xs, axis),
    "tile": lambda x, reps, **_: np.tile(x, reps),
    "transpose": lambda x, permutation, **_: np.transpose(x, permutation),
    "unstack": lambda x, axis, **_: list(np.moveaxis(x, axis, 0)),
}


def _dot(x: Array, y: Array, *, dimension_numbers: Any, **_: Any) -> Array:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    left, right = list(range(x.ndim)), list(range(x.ndim, x.ndim + y.ndim))
    for i, j in zip([*x_summed, *x_batch], [*y_summed, *y_batch], strict=True):
        right[j] = i
    free = [axis for axis in left + right if (axis in left) != (axis in right)]
    return np.einsum(x, left, y, right, [*x_batch, *free])


_OTHERS: dict[str, Callable[..., Any]] = {
    "cumsum": lambda x, axis, reverse, **_: (
        np.flip(np.cumsum(np.flip(x, axis), axis), axis) if reverse else np.cumsum(x, axis)
    ),
    "dot_general": _dot,
    "integer_pow": lambda x, y, **_: x**y,
    "iota": lambda shape, dimension, **_: _broadcast(
        np.arange(shape[dimension]), shape=shape, broadcast_dimensions=(dimension,)
    ),
}


def evaluate(name: str, params: dict[str, Any], values: Sequence[Array]) -> list[Array] | None:
    """Apply a primitive, or return None if numpy has no version of it.

    The results broadcast against the primitive's shapes, and may have other dtypes.
    """
    with np.errstate(all="ignore"):
        if name in ELEMENTWISE:
            result = ELEMENTWISE[name](*map(compact, values))
        elif name in REDUCTIONS and values[0].size:
            result = REDUCTIONS[name](values[0], axis=tuple(params["axes"]))
        elif name in MOVES or name in _OTHERS:
            result = (MOVES.get(name) or _OTHERS[name])(*values, **params)
        else:
            return None
    return [np.asarray(part) for part in (result if isinstance(result, list) else [result])]


def conform(value: Array, shape: Sequence[int], dtype: Any) -> Array:
    """Give a result its primitive's shape and dtype, without copying broadcast axes."""
    with np.errstate(all="ignore"):
        return np.broadcast_to(compact(np.asarray(value)).astype(dtype, copy=False), shape)
