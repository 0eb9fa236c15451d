"""A model run again on edited data, which shows what it does with them outside JAX.

The graph holds only the results of a model's numpy and pandas steps. Whether one of those centres
a column, or lags an outcome, is seen by changing the column and comparing. `variables` lists a
call's data, `edited` returns the call with some of them changed, and `tried` traces that.
"""

import warnings
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from remarg.errors import StructureError
from remarg.frontend import arguments
from remarg.frontend.call import Call
from remarg.frontend.traced import Traced
from remarg.frontend.tracing import trace

# Differences below these are rounding, as when a sum is taken in another order.
_RTOL, _ATOL = 1e-9, 1e-12


@dataclass(frozen=True, eq=False)
class Variable:
    """An array or a column among a call's data.

    Attributes
    ----------
    number
        Its place in the order in which `Call.mapped` visits the data.
    key
        Its name, if it is one column of a table.
    """

    number: int
    key: Hashable
    values: np.ndarray

    @property
    def is_numeric(self) -> bool:
        return self.values.dtype.kind in "bif"


def variables(call: Call) -> list[Variable]:
    """Return all the data of a call whose values are known."""
    found: list[object] = []

    def note(data: object) -> object:
        found.append(data)
        return data

    call.mapped(note)
    return [
        Variable(number, key, np.asarray(arguments.as_array(column)))
        for number, data in enumerate(found)
        for key, column in _known_columns(data).items()
    ]


def _known_columns(data: object) -> dict[Hashable, object]:
    """Return a table's columns by name, or else the data under None if they make a known array."""
    if arguments.is_table(data):
        return {key: data[key] for key in data.columns}
    unknown = isinstance(data, jax.Array) and arguments.numbers_in(data) is None
    ragged = isinstance(data, list) and not all(map(np.isscalar, data))
    return {} if unknown or ragged else {None: data}


def _with_values(old: Any, key: Hashable, values: np.ndarray) -> object:
    """Return data of the same kind with other values, in one column if they are a table."""
    if key is not None:
        column = _with_values(old[key], None, values)
        if hasattr(old, "with_columns"):  # polars
            return old.with_columns(column)
        table = old.copy()
        table[key] = column
        return table
    if isinstance(old, list):
        return values.tolist()
    if isinstance(old, jax.Array):
        return jnp.asarray(values)
    if np.ma.isMaskedArray(old):
        return np.ma.masked_invalid(values)
    return arguments.held_like(old, values)


def edited(call: Call, changes: Mapping[Variable, np.ndarray]) -> Call:
    """Return a call with other values for some of its variables."""
    numbers = count()

    def edit(data: object) -> object:
        number = next(numbers)
        for variable in (variable for variable in changes if variable.number == number):
            data = _with_values(data, variable.key, changes[variable])
        return data

    return call.mapped(edit)


def try_trace(call: Call, effects: Iterable[str]) -> Traced | None:
    """Trace a model on data that it may well not take, and return None if it does not."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            return trace(call, effects)
        except StructureError:
            return None


def differ(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Tell where two arrays of one shape differ by more than rounding would make them."""
    return ~np.isclose(old, new, rtol=_RTOL, atol=_ATOL, equal_nan=True)
