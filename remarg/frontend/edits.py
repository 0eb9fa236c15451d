"""A model run again on edited data, which shows what it does with them outside JAX.

The graph holds only the results of a model's numpy and pandas steps. Whether one of those centres
a column, or lags an outcome, is seen by changing the column and comparing.
"""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from remarg.errors import StructureError
from remarg.frontend import arguments
from remarg.frontend.call import Call
from remarg.frontend.tracing import Traced, trace


@dataclass(frozen=True, eq=False)
class Variable:
    """An array or a column among a call's data.

    Attributes
    ----------
    number
        Its place in `Call.data`.
    key
        Its name, if it is one column of a table.
    """

    number: int
    key: Any
    values: np.ndarray

    @property
    def is_numeric(self) -> bool:
        return self.values.dtype.kind in "bif"


def variables(call: Call) -> list[Variable]:
    """Return all the data of a call whose values are known."""
    found = []
    for number, data in enumerate(call.data()):
        if arguments.is_table(data):
            columns = {key: data[key] for key in data.columns}
            found += [Variable(number, key, arguments.as_array(c)) for key, c in columns.items()]
        elif not isinstance(data, jax.Array) or arguments.numbers_in(data) is not None:
            listed = isinstance(data, list) and not all(map(np.isscalar, data))
            found += (
                [] if listed else [Variable(number, None, np.asarray(arguments.as_array(data)))]
            )
    return found


def _held_like(old: Any, values: np.ndarray) -> Any:
    if isinstance(old, list):
        return values.tolist()
    if isinstance(old, jax.Array):
        return jnp.asarray(values)
    if np.ma.isMaskedArray(old):
        return np.ma.masked_invalid(values)
    return arguments.held_like(old, values)


def edited(call: Call, changes: Mapping[Variable, np.ndarray]) -> Call:
    """Return a call with other values for some of its variables."""
    data, new = call.data(), dict[int, Any]()
    for variable, values in changes.items():
        old, key = new.get(variable.number, data[variable.number]), variable.key
        if key is None:
            new[variable.number] = _held_like(old, values)
        elif hasattr(old, "with_columns"):  # polars
            new[variable.number] = old.with_columns(_held_like(old[key], values))
        else:
            new[variable.number] = old.copy()
            new[variable.number][key] = _held_like(old[key], values)
    return call.with_data(new)


def tried(call: Call, effects: Iterable[str]) -> Traced | None:
    """Trace a model on data that it may well not take, and return None if it does not."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            return trace(call, effects)
        except StructureError:
            return None


def differ(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Tell where two arrays of one shape differ by more than rounding would make them."""
    return ~np.isclose(old, new, rtol=1e-9, atol=1e-12, equal_nan=True)
