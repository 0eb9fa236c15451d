"""Data as users hold them, turned into the arrays that a model computes on exactly.

Takes numpy, JAX, pandas and polars objects, and returns 64-bit arrays with NaN for a missing
number. polars is not a dependency, so its objects are recognised by their methods, and are typed
as the pandas objects that they resemble.
"""

from collections.abc import Callable
from decimal import Decimal
from numbers import Real
from typing import Any, TypeGuard

import jax
import numpy as np
import pandas as pd

from remarg.backend.devices import on_device
from remarg.ir.pytree import is_traced
from remarg.ir.types import AnyArray

_WIDE = {"f": np.float64, "i": np.int64, "u": np.int64}


def is_narrow(value: object) -> bool:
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


def as_array(value: object) -> AnyArray:
    """Return a column or a list as a wide array, with NaN for a missing number."""
    if isinstance(value, jax.Array):
        return widen(value)
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(float), np.nan)
    array = np.asarray(value)
    if array.dtype == object:
        gaps = pd.isna(array)
        if all(isinstance(entry, Real | Decimal | np.bool_) for entry in array[~gaps]):
            array = np.where(gaps, np.nan, array).astype(float)
    return widen(array)


def is_table(value: object) -> TypeGuard[pd.DataFrame]:
    """Tell whether a value is a data frame of pandas or polars."""
    kind = value.__class__  # which sees through a proxy, such as formulaic's model matrix
    return hasattr(kind, "to_numpy") and hasattr(kind, "columns")


def is_column(value: object) -> TypeGuard[pd.Series]:
    """Tell whether a value is a column of pandas or polars, or a masked array."""
    kind = value.__class__
    listed = hasattr(kind, "to_numpy") and hasattr(kind, "dtype") and hasattr(kind, "__len__")
    return listed or np.ma.isMaskedArray(value)


def numbers_in(value: object) -> np.ndarray | None:
    """Return data as a numpy array if they are numbers whose values are known."""
    is_key = isinstance(value, jax.Array) and not isinstance(value.dtype, np.dtype)
    if is_key or is_traced([value]):
        return None
    array = np.asarray(as_array(value))
    return array if array.dtype.kind in "bif" else None


def map_nested(change: Callable[[Any], object], value: Any) -> Any:
    """Apply `change` to all that plain lists, tuples and dicts hold, at any depth.

    Unlike `jax.tree.map`, it keeps the order of a dict and does not open other objects.
    """
    if type(value) in (list, tuple):
        return type(value)(map_nested(change, item) for item in value)
    if type(value) is dict:
        return {key: map_nested(change, item) for key, item in value.items()}
    return change(value)


def widened(value: object) -> object:
    """Widen one of a model's arguments if it is an array or a column."""
    if is_column(value) and hasattr(value, "cast"):  # polars
        kind = float if value.dtype.is_float() else int if value.dtype.is_integer() else None
        return value.cast(kind) if kind else value
    return value if is_table(value) else widen(value)


def held_like(old: object, values: AnyArray, index: pd.Index | None = None) -> Any:
    """Return new values as the kind of column or array that the old ones were."""
    if isinstance(old, pd.Series):
        same_rows = index is None and len(values) == len(old)
        column = pd.Series(np.asarray(values), old.index if same_rows else index, name=old.name)
        if isinstance(old.dtype, pd.CategoricalDtype) and column.isin(old.dtype.categories).all():
            return column.astype(old.dtype)
        return column
    if is_column(old) and hasattr(old, "cast"):  # polars
        return type(old)(old.name, np.asarray(values), nan_to_null=True)
    return as_array(values)
