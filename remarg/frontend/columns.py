"""Columns and tables that JAX can compute with, and that keep their own methods.

JAX takes no pandas or polars object, so `beta * column` fails in numpyro. A plain array would not
do in its place: its `std` divides by n, and its `mean` does not skip gaps. A `Column` is an array
to JAX, and hands every other operation to the object that it stands for.
"""

import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np
import pandas as pd

from remarg.frontend.arguments import as_array, is_column, is_table, numbers_in

_OF_THE_ARRAY = frozenset(["base", "dtype", "flags", "ndim", "shape", "size", "strides", "view"])
# The kinds of object that lead from a column to another, as in `x.groupby(g).transform("mean")`.
_ACCESSORS = ("Accessor", "Expanding", "GroupBy", "Indexer", "Properties", "Rolling")


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_each(item, change) for item in value)
    if type(value) is dict:
        return {key: _each(item, change) for key, item in value.items()}
    return change(value)


def _original(value: Any) -> Any:
    return value._source if isinstance(value, Column) and value._source is not None else value


def bare(value: Any) -> Any:
    """Return a `Column` as a plain array, and anything else as it is."""
    return value.view(np.ndarray) if isinstance(value, Column) else value


def _apply(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Apply a function to the original objects or, if they cannot take it, to their arrays."""

    def on(form: Callable[[Any], Any]) -> Any:
        return function(*_each(tuple(args), form), **_each(dict(kwargs), form))

    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(list(args))):
        return on(bare)
    try:
        result = for_jax(on(lambda value: bare(_original(value))), tables=True)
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
    __array_priority__ = 101  # it takes on a pandas Timestamp, which has 100, but not a JAX tracer

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") or name in _OF_THE_ARRAY:
            return super().__getattribute__(name)
        if not hasattr(self._source, name):
            return getattr(bare(self), name)
        if not inspect.ismethod(found := getattr(self._source, name)):
            return for_jax(found, tables=True)
        return lambda *args, **kwargs: _apply(
            lambda owner, *a, **k: getattr(owner, name)(*a, **k), (self, *args), kwargs
        )

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(target, Column) for target in kwargs.get("out", ())):
            del kwargs["out"]  # `x -= 1` then rebinds x
        return _apply(ufunc if method == "__call__" else getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _apply(function, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return _apply(operator.getitem, (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._source is not None:
            self._source[_each(key, _original)] = _original(value)
        if not is_table(self._source):
            bare(self)[_each(key, bare)] = bare(value)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._source if is_table(self._source) else bare(self))

    def __contains__(self, item: Any) -> bool:
        return item in bare(_original(self))


class _Accessor:
    """Passes everything to a helper object of pandas, and adapts the columns that it returns."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        if not inspect.ismethod(found := getattr(self._source, name)):
            return for_jax(found, tables=True)
        return lambda *args, **kwargs: _apply(found, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return _apply(self._source.__getitem__, (key,), {})

    def __iter__(self) -> Iterator[Any]:
        return iter(self._source)


def for_jax(value: Any, *, columns: bool = True, tables: bool = False) -> Any:
    """Put a `Column` in place of each masked array, at any depth.

    Parameters
    ----------
    columns, tables
        Whether to replace numeric columns too, and tables and the columns of text or dates.
    """

    def adapt(item: Any) -> Any:
        if type(item).__module__.startswith("pandas") and type(item).__name__.endswith(_ACCESSORS):
            return _Accessor(item)
        array = None
        # pandas would not find the order of a factor's levels in an array.
        levelled = isinstance(getattr(item, "dtype", None), pd.CategoricalDtype)
        if tables and (is_table(item) or (is_column(item) and not levelled)):
            array = as_array(item)
        elif np.ma.isMaskedArray(item) or (columns and is_column(item)):
            array = numbers_in(item)
        if array is None:
            return item
        column = np.array(array).view(Column)
        column._source = item
        return column

    return _each(value, adapt)
