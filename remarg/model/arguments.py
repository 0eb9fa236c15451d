"""Data as users hold them, turned into the arrays that a model computes on exactly."""

from typing import Any

import jax
import numpy as np

from remarg.program.function import on_device
from remarg.program.pytree import is_traced

_WIDE = {"f": np.float64, "i": np.int64, "u": np.int64}


def is_narrow(value: Any) -> bool:
    """Tell whether JAX would do an array's arithmetic in float32, or let it wrap round."""
    dtype = getattr(value, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype != _WIDE.get(dtype.kind, dtype)


def widen(value: Any) -> Any:
    """Give an array the 64-bit dtype of its kind, and leave anything else as it is."""
    if not is_narrow(value):
        return value
    dtype = _WIDE[value.dtype.kind]
    if isinstance(value, jax.Array) and not is_traced(value):
        return on_device(np.asarray(value, dtype))
    return value.astype(dtype)


def as_array(value: Any) -> Any:
    """Return a column or a list as a wide array, with NaN for a missing entry."""
    if isinstance(value, jax.Array):
        return widen(value)
    if np.ma.isMaskedArray(value):
        return np.ma.filled(value.astype(float), np.nan)
    array = np.asarray(value)
    if array.dtype == object:
        gaps = [not isinstance(entry, int | float | np.number | np.bool_) for entry in array.flat]
        if not any(isinstance(entry, str) for entry in array.flat):
            array = np.where(np.reshape(gaps, array.shape), np.nan, array).astype(float)
    return widen(array)


def is_table(value: Any) -> bool:
    return hasattr(value, "to_numpy") and hasattr(value, "columns")


def plain(value: Any, matrices: bool = False) -> Any:
    """Replace the numeric columns in a model's arguments, at any depth, by wide arrays.

    With `matrices`, replace the numeric tables too.
    """
    if type(value) in (list, tuple):
        return type(value)(plain(item, matrices) for item in value)
    if type(value) is dict:
        return {key: plain(item, matrices) for key, item in value.items()}
    if isinstance(value, np.ndarray | jax.Array):
        return as_array(value) if np.ma.isMaskedArray(value) else widen(value)
    is_column = hasattr(value, "to_numpy") and hasattr(value, "dtype")
    wanted = is_column or (matrices and is_table(value))
    if wanted and (array := as_array(value)).dtype.kind in "bif":
        return array
    return value


def has_empty(value: Any) -> bool:
    """Tell whether some array or table among the arguments has no rows."""
    return any(0 in getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(value))
