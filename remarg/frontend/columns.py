"""Columns and tables that JAX can compute with, and that keep their own methods.

JAX takes no pandas or polars object, so `beta * column` fails in numpyro. A plain array would not
do in its place: its `std` divides by n, and its `mean` does not skip gaps. A `Column` is an array
to JAX, and hands every other operation to the object that it stands for. `for_jax` takes a
model's arguments, and returns them with a `Column` in place of such objects.
"""

import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import Any

import jax
import numpy as np
import pandas as pd

from remarg.frontend.arguments import as_array, is_column, is_table, map_nested, numbers_in

# The attributes that JAX reads, which must be those of the array and not of its source.
_OF_THE_ARRAY = frozenset(["base", "dtype", "flags", "ndim", "shape", "size", "strides", "view"])
# The kinds of object that lead from a column to another, as in `x.groupby(g).transform("mean")`.
_ACCESSORS = ("Accessor", "Expanding", "GroupBy", "Indexer", "Properties", "Rolling")


class Wrap(IntEnum):
    """Which objects become a `Column`. Each level includes those before it."""

    MASKED_ARRAYS = 0
    NUMERIC_COLUMNS = 1  # for `beta * column`
    TABLES = 2  # for `table @ beta`; and the columns of text or dates


def _original(value: object) -> object:
    return value._source if isinstance(value, Column) and value._source is not None else value


def bare(value: Any) -> Any:
    """Return a `Column` as a plain array, and anything else as it is."""
    return value.view(np.ndarray) if isinstance(value, Column) else value


def _apply(function: Callable, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    """Apply a function to the original objects or, if they cannot take it, to their arrays."""

    def on(form: Callable[[object], object]) -> Any:
        return function(*map_nested(form, tuple(args)), **map_nested(form, dict(kwargs)))

    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(list(args))):
        return on(bare)
    try:
        result = for_jax(on(lambda value: bare(_original(value))))
    except Exception:
        return on(bare)
    # A test of a missing entry, such as isnan, has no answer in polars or in a nullable column.
    if isinstance(function, np.ufunc) and isinstance(result, Column) and result.dtype.kind == "f":
        with suppress(TypeError, ValueError), np.errstate(all="ignore"):
            if np.isnan(bare(result)).any() and (answers := on(bare)).dtype == bool:
                return answers
    return result


class Column(np.ndarray):
    """The values of a column or a table, with the object that they came from."""

    _source: Any = None
    # In a mixed operation this goes before a pandas Timestamp (100), and after a JAX tracer.
    __array_priority__ = 101

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") or name in _OF_THE_ARRAY:
            return super().__getattribute__(name)
        if not hasattr(self._source, name):
            return getattr(bare(self), name)
        if not inspect.ismethod(found := getattr(self._source, name)):
            return for_jax(found)
        return lambda *args, **kwargs: _apply(
            lambda owner, *a, **k: getattr(owner, name)(*a, **k), (self, *args), kwargs
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(target, Column) for target in kwargs.get("out", ())):
            del kwargs["out"]  # `x -= 1` then rebinds x
        return _apply(ufunc if method == "__call__" else getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function: Callable, types: object, args: Any, kwargs: Any) -> Any:
        return _apply(function, args, kwargs)

    def __getitem__(self, key: object) -> Any:
        return _apply(operator.getitem, (self, key), {})

    def __setitem__(self, key: object, value: object) -> None:
        if self._source is not None:
            self._source[map_nested(_original, key)] = _original(value)
        if not is_table(self._source):
            bare(self)[map_nested(bare, key)] = bare(value)

    def __iter__(self) -> Iterator:
        return iter(self._source if is_table(self._source) else bare(self))

    def __contains__(self, item: object) -> bool:
        return item in bare(_original(self))


class _Accessor:
    """Passes everything to a helper object of pandas, and adapts the columns that it returns."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        if not inspect.ismethod(found := getattr(self._source, name)):
            return for_jax(found)
        return lambda *args, **kwargs: _apply(found, args, kwargs)

    def __getitem__(self, key: object) -> Any:
        return _apply(self._source.__getitem__, (key,), {})

    def __iter__(self) -> Iterator:
        return iter(self._source)


def for_jax(value: object, wrap: Wrap = Wrap.TABLES) -> Any:
    """Put a `Column` in place of each object that `wrap` covers, at any depth."""

    def adapt(item: object) -> object:
        if type(item).__module__.startswith("pandas") and type(item).__name__.endswith(_ACCESSORS):
            return _Accessor(item)
        array = None
        # pandas would not find the order of a categorical column's levels in an array.
        categorical = isinstance(getattr(item, "dtype", None), pd.CategoricalDtype)
        if wrap >= Wrap.TABLES and (is_table(item) or (is_column(item) and not categorical)):
            array = as_array(item)
        elif np.ma.isMaskedArray(item) or (wrap >= Wrap.NUMERIC_COLUMNS and is_column(item)):
            array = numbers_in(item)
        if array is None:
            return item
        column = np.array(array).view(Column)
        column._source = item
        return column

    return map_nested(adapt, value)
