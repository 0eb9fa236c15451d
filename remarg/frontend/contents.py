"""Copies of a model and its arguments, with the data that they hold kept or changed.

A model finds its data in its arguments, and also in the variables that it closes over, in its
module's variables, in `self`, and in handlers such as `condition`. All of these are followed,
but never into an installed library. `Copier` takes any object, and returns its copy.
"""

import copy
import dis
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import jax
import numpy as np
from numpyro.primitives import Messenger

from remarg.frontend.arguments import is_column, is_table


def _is_library(namespace: Mapping[str, object]) -> bool:
    """Tell from its variables whether a module is installed, and so not the user's own code."""
    package = str(namespace.get("__name__")).partition(".")[0]
    installed = "-packages" in str(namespace.get("__file__"))
    return package != "__main__" and (installed or package in {"remarg", *sys.stdlib_module_names})


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of a function, and of the functions defined inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_data(value: object) -> bool:
    if type(value) is list:
        return len(value) > 0 and np.isscalar(value[0])
    return isinstance(value, np.ndarray | jax.Array) or is_column(value) or is_table(value)


class Copier:
    """Copies an object, with `change` applied to each array, column, table and list of numbers.

    They are visited once each, always in the same order. What was shared stays shared, and cycles
    end.
    """

    def __init__(self, change: Callable[[Any], object]) -> None:
        self._change = change
        # By id: the copy, beside the original, which must live so that its id is not used again.
        self._copies: dict[int, tuple[object, Any]] = {}

    def _note(self, value: object, other: Any) -> Any:
        self._copies[id(value)] = (value, other)
        return other

    def __call__(self, value: object) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if _is_data(value):
            return self._note(value, self._change(value))
        if type(value) is list and value:
            items = self._note(value, [])
            items.extend(map(self, value))
            return items
        if isinstance(value, tuple) and (type(value) is tuple or hasattr(value, "_make")):
            return getattr(value, "_make", tuple)(map(self, value))
        if isinstance(value, dict) and value:
            entries = self._note(value, copy.copy(value))
            entries.update({key: self(item) for key, item in value.items()})
            return entries
        if isinstance(value, partial):
            return partial(self(value.func), *self(value.args), **self(value.keywords))
        if isinstance(value, MethodType):
            return MethodType(self(value.__func__), self(value.__self__))
        if isinstance(value, FunctionType):
            return value if _is_library(value.__globals__) else self._function(value)
        return self._instance(value)

    def _instance(self, value: object) -> object:
        module = getattr(sys.modules.get(type(value).__module__), "__dict__", {})
        own = isinstance(value, Messenger | SimpleNamespace) or not _is_library(module)
        if not own or isinstance(value, type) or not getattr(value, "__dict__", None):
            return value
        other = self._note(value, copy.copy(value))
        if other is not value:  # as the member of an enumeration would be
            vars(other).update({name: self(item) for name, item in vars(value).items()})
        return other

    def _function(self, function: FunctionType) -> FunctionType:
        """Copy a function, with the variables that it closes over and the globals that it reads."""
        code, old = function.__code__, function.__globals__
        steps = list(_instructions(code))
        # A variable that the function assigns to, by `nonlocal`, stays shared with the original.
        assigned = {step.argval for step in steps if step.opname == "STORE_DEREF"}
        pairs = list(zip(code.co_freevars, function.__closure__ or (), strict=True))
        cells = tuple(cell if name in assigned else CellType() for name, cell in pairs)
        names = self._copies[id(old)][1] if id(old) in self._copies else self._note(old, dict(old))
        other = self._note(function, FunctionType(code, names, function.__name__, None, cells))
        other.__defaults__ = self(function.__defaults__)
        other.__kwdefaults__ = self(function.__kwdefaults__)
        vars(other).update(vars(function))
        for (_, cell), new in zip(pairs, cells, strict=True):
            if new is not cell:
                with suppress(ValueError):  # an empty cell
                    new.cell_contents = self(cell.cell_contents)
        used = (step.argval for step in steps if step.opname == "LOAD_GLOBAL")
        names.update({name: self(old[name]) for name in used if name in old})
        return other


def snapshot(data: Any) -> object:
    """Return an array, a column or a table that no later edit of the original can change."""
    if hasattr(data.__class__, "iloc"):  # pandas 2 shares the values of a shallow copy
        return data.copy()
    return data if isinstance(data, jax.Array) else copy.copy(data)
