"""JAX primitives evaluated in numpy, which compiles nothing and cannot be traced.

`evaluate` takes a primitive's name, its parameters and numpy arrays, and returns its results. Each
function here follows the specification in the docstring of the `jax.lax` function of its name.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.lax import GatherScatterMode
from numpy.typing import NDArray
from scipy import special

from remarg.ir.types import Params, Shape


def compact(array: NDArray) -> NDArray:
    """Undo a broadcast: keep one entry along each axis whose entries share their memory."""
    return array[(*(slice(None) if step else slice(1) for step in array.strides), ...)]


def _divide(x: NDArray, y: NDArray) -> NDArray:
    """Divide. As in XLA, a quotient of integers is rounded towards zero."""
    return x / y if x.dtype.kind in "fc" else (x - np.fmod(x, y)) // y


def _select(which: NDArray, *cases: NDArray) -> NDArray:
    return np.where(which, cases[1], cases[0]) if len(cases) == 2 else np.choose(which, cases)


_SAME_NAME = """abs acos acosh add asin asinh atan atan2 atanh cbrt ceil cos cosh exp exp2 expm1
    floor log log1p logaddexp nextafter pow sign sin sinh sqrt square tan tanh"""
_IDENTITIES = "copy mark name stop_gradient"
ELEMENTWISE: dict[str, Callable[..., NDArray]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{name: getattr(special, name) for name in ("digamma", "erf", "erfc", "xlog1py", "xlogy")},
    **dict.fromkeys(_IDENTITIES.split(), np.asarray),
    "add_any": np.add,
    "and": np.bitwise_and,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "div": _divide,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "lgamma": special.gammaln,
    "log1p_exp": partial(np.logaddexp, 0),
    "logistic": special.expit,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "or": np.bitwise_or,
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": _select,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}
REDUCTIONS: dict[str, np.ufunc] = {
    "reduce_and": np.bitwise_and,
    "reduce_max": np.maximum,
    "reduce_min": np.minimum,
    "reduce_or": np.bitwise_or,
    "reduce_prod": np.multiply,
    "reduce_sum": np.add,
}


def _broadcast(x: NDArray, *, shape: Shape, broadcast_dimensions: Shape, **_: object) -> NDArray:
    sizes = [1] * len(shape)
    for axis, size in zip(broadcast_dimensions, x.shape, strict=True):
        sizes[axis] = size
    x = np.asarray(x).reshape(sizes)
    if x.shape == shape or not (x.size and x.flags.c_contiguous):
        return x if x.shape == shape else np.broadcast_to(x, shape)
    # The same view as np.broadcast_to gives, in a fifth of the time.
    strides = [step * (size > 1) for step, size in zip(x.strides, sizes, strict=True)]
    return np.ndarray(shape, x.dtype, x, 0, strides)


def _slice(x: NDArray, **params: Any) -> NDArray:
    strides = params["strides"] or [1] * x.ndim
    return x[
        tuple(map(slice, params["start_indices"], params["limit_indices"], strides, strict=True))
    ]


def _window(shape: Shape, starts: Sequence[NDArray], sizes: Shape) -> tuple[slice, ...]:
    """Return the slices of a dynamic window, which is shifted if need be to lie inside."""
    axes = zip(shape, starts, sizes, strict=True)
    first = [min(max(int(at), 0), n - size) for n, at, size in axes]
    return tuple(slice(at, at + size) for at, size in zip(first, sizes, strict=True))


def _dynamic_update(x: NDArray, update: NDArray, *starts: NDArray, **_: object) -> NDArray:
    result = np.array(x)
    result[_window(x.shape, starts, update.shape)] = update
    return result


def _pad(x: NDArray, filler: NDArray, *, padding_config: Sequence[Shape], **_: object) -> NDArray:
    """Pad between the entries and at the ends; a negative width crops instead."""
    inner, outer, shape = [], [], []
    for size, (low, high, gap) in zip(x.shape, padding_config, strict=True):
        span = max(size + (size - 1) * gap, 0)
        shape.append(max(low, 0) + span + max(high, 0))
        inner.append(slice(max(low, 0), max(low, 0) + span, gap + 1))
        outer.append(slice(max(-low, 0), shape[-1] + min(high, 0)))
    result = np.full(shape, filler)
    result[tuple(inner)] = x
    return result[tuple(outer)]


def gather_limits(shape: Sequence[int], params: Params) -> NDArray:
    """Return the largest valid value of each component of a gather's index."""
    axes = params["dimension_numbers"].start_index_map
    return np.array([shape[axis] - params["slice_sizes"][axis] for axis in axes], dtype=int)


def along_batch(per_index: NDArray, params: Params) -> NDArray:
    """Shape one value per index of a gather so that it broadcasts against the result."""
    return np.expand_dims(per_index, tuple(params["dimension_numbers"].offset_dims))


def _gather(x: NDArray, index: NDArray, **params: Any) -> NDArray:
    """Read, along each axis, at an index's start plus the place in its batch or its window."""
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    simple = len(numbers.start_index_map) == 1 == x.ndim == len(numbers.collapsed_slice_dims)
    if simple and params["mode"] != GatherScatterMode.FILL_OR_DROP:
        return x.take(index[..., 0], mode="clip")
    inside = np.minimum(np.maximum(index, 0), gather_limits(x.shape, params))
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(x.ndim) if axis not in dropped]
    rank = index.ndim - 1 + len(kept)
    batch = [axis for axis in range(rank) if axis not in numbers.offset_dims]

    def count(size: int, axis: int) -> NDArray:
        return np.arange(size).reshape([size if a == axis else 1 for a in range(rank)])

    offsets: list[list[NDArray]] = [[] for _ in x.shape]
    for component, axis in enumerate(numbers.start_index_map):
        offsets[axis].append(along_batch(inside[..., component], params))
    batching = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    for axis, source in batching:
        offsets[axis].append(count(x.shape[axis], batch[source]))
    for axis, target in zip(kept, numbers.offset_dims, strict=True):
        offsets[axis].append(count(sizes[axis], target))
    result = x[tuple(reduce(np.add, offset) if offset else 0 for offset in offsets)]
    if params["mode"] == GatherScatterMode.FILL_OR_DROP:
        valid = along_batch((inside == index).all(axis=-1), params)
        return np.where(valid, result, x.dtype.type(params["fill_value"]))
    return result


def as_gather(rank: int, updates: Sequence[int], params: Params) -> Params:
    """Return the parameters of the gather that reads where a scatter writes these updates."""
    numbers = params["dimension_numbers"]
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = iter(numbers.update_window_dims)
    sizes = [1 if axis in single else updates[next(windows)] for axis in range(rank)]
    reading = lax.GatherDimensionNumbers(*map(tuple, numbers))
    return {"dimension_numbers": reading, "slice_sizes": sizes}


def scatter(
    how: np.ufunc | None, x: NDArray, index: NDArray, updates: NDArray, **params: Any
) -> NDArray:
    """Combine updates into an array, or overwrite it, at the places that a gather would read."""
    reading = as_gather(x.ndim, updates.shape, params)
    positions = np.arange(x.size).reshape(x.shape)
    places = _gather(positions, index, **reading, mode=params["mode"], fill_value=x.size)
    result = np.append(x, x.dtype.type(0))  # a spare entry takes the updates that are dropped
    if how is None:
        result[places] = updates
    else:
        how.at(result, np.broadcast_to(places, updates.shape).ravel(), updates.ravel())
    return result[:-1].reshape(x.shape)


# The primitives that only rearrange or repeat elements.
MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension, **_: np.concatenate(xs, dimension),
    "dynamic_slice": lambda x, *at, slice_sizes, **_: x[_window(x.shape, at, slice_sizes)],
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "pad": _pad,
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "rev": lambda x, dimensions, **_: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, sizes, axis, **_: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions, **_: x.squeeze(tuple(dimensions)),
    "stack": lambda *xs, axis, **_: np.stack(xs, axis),
    "tile": lambda x, reps, **_: np.tile(x, reps),
    "transpose": lambda x, permutation, **_: x.transpose(permutation),
    "unstack": lambda x, axis, **_: list(np.moveaxis(x, axis, 0)),
}


def _dot(x: NDArray, y: NDArray, **params: Any) -> NDArray:
    (x_summed, y_summed), (x_batch, y_batch) = params["dimension_numbers"]
    left, right = list(range(x.ndim)), list(range(x.ndim, x.ndim + y.ndim))
    for i, j in zip([*x_summed, *x_batch], [*y_summed, *y_batch], strict=True):
        right[j] = i
    free = [axis for axis in left + right if (axis in left) != (axis in right)]
    return np.einsum(x, left, y, right, [*x_batch, *free])


def accumulate(how: np.ufunc, x: NDArray, *, axis: int, reverse: bool, **_: object) -> NDArray:
    flip = (axis,) if reverse else ()
    return np.flip(how.accumulate(np.flip(x, flip), axis), flip)


def _convert(x: NDArray, *, new_dtype: np.dtype, **_: object) -> NDArray:
    """Change type. As in XLA, a real that an integer cannot hold saturates, and NaN gives 0."""
    if x.dtype.kind == "f" and np.dtype(new_dtype).kind in "iu":
        limits = np.iinfo(new_dtype)
        inside = np.asarray(np.where((x > limits.min) & (x < limits.max), x, 0), new_dtype)
        return np.where(x <= limits.min, limits.min, np.where(x >= limits.max, limits.max, inside))
    return np.asarray(x, new_dtype)


_OTHERS: dict[str, Callable[..., Any]] = {
    "bitcast_convert_type": lambda x, new_dtype, **_: np.array(x).view(new_dtype),
    "convert_element_type": _convert,
    "cumprod": partial(accumulate, np.multiply),
    "cumsum": partial(accumulate, np.add),
    "dot_general": _dot,
    "integer_pow": lambda x, y, **_: x**y,
    "iota": lambda shape, dimension, dtype, **_: _broadcast(
        np.arange(shape[dimension], dtype=dtype), shape=shape, broadcast_dimensions=(dimension,)
    ),
    "platform_index": lambda platforms, **_: np.int32(
        next(i for i, some in enumerate(platforms) if not some or jax.default_backend() in some)
    ),
    "scatter": partial(scatter, None),
    "scatter-add": partial(scatter, np.add),
    "scatter-max": partial(scatter, np.maximum),
}


def version(name: str, params: Params) -> Callable[..., Any] | None:
    """Return a primitive as a numpy function, or None if there is none."""
    if name in REDUCTIONS:
        return partial(REDUCTIONS[name].reduce, axis=tuple(params["axes"]))
    function = MOVES.get(name) or _OTHERS.get(name)
    return partial(function, **params) if function else ELEMENTWISE.get(name)


def evaluate(name: str, params: Params, values: Sequence[NDArray]) -> list[NDArray] | None:
    """Apply a primitive, or return None if numpy has no version of it.

    The results broadcast against the primitive's shapes, and may have other dtypes.
    """
    function = version(name, params)
    if function is None or (name in REDUCTIONS and not values[0].size):
        return None
    if not all(isinstance(value.dtype, np.dtype) for value in values):
        return None
    with np.errstate(all="ignore"):
        elementwise = name in ELEMENTWISE or name == "convert_element_type"
        result = function(*map(compact, values) if elementwise else values)
    return [np.asarray(each) for each in (result if isinstance(result, list) else [result])]


def conform(value: Any, shape: Shape, dtype: np.dtype) -> NDArray:
    """Give a result its primitive's shape and dtype, without copying broadcast axes.

    Random keys, which numpy cannot hold, are returned as they are.
    """
    if not isinstance(dtype, np.dtype):
        return value
    value = np.asarray(value)
    if value.dtype != dtype:
        with np.errstate(all="ignore"):
            value = compact(value).astype(dtype)
    return value if value.shape == shape else np.broadcast_to(value, shape)
