"""The model's arguments for rows other than the fitted ones."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from remarg.errors import StructureError
from remarg.model.arguments import plain
from remarg.model.tracing import Call, Traced

Changes: TypeAlias = Mapping[str, Any] | pd.DataFrame | None


def _by_name(call: Call) -> dict[str, Any]:
    names = inspect.signature(call.model).parameters
    return {**dict(zip(names, call.args, strict=False)), **call.kwargs}


def _rows(value: Any) -> int | None:
    return next(iter(getattr(value, "shape", ())), None)


def _same(a: Any, b: Any) -> bool:
    if a is b or np.shape(a) != np.shape(b):
        return a is b
    a, b = np.asarray(a), np.asarray(b)
    return np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f")


def _outcomes(traced: Traced) -> list[str]:
    """Return the arguments that are an observed site's values."""
    observed = [traced.known("value", name) for name in traced.named("observed")]
    return [
        name
        for name, value in _by_name(traced.call).items()
        if _rows(value) and any(_same(value, known) for known in observed)
    ]


def _columns(changes: Any, old: Mapping[str, Any], call: Call) -> dict[str, Any]:
    if hasattr(changes, "columns"):
        names = inspect.signature(call.model).parameters.keys() | old.keys()
        changes = {name: changes[name] for name in changes.columns if name in names} or None
    if not isinstance(changes, Mapping):
        raise StructureError(
            f"Give the model's new arguments by name, as a dict or as a table's columns. Its "
            f"arguments are {list(old)}."
        )
    columns = plain(dict(changes))
    for name, value in columns.items():
        if getattr(old.get(name), "ndim", 0) and isinstance(value, list | tuple | range):
            columns[name] = np.asarray(value)
    return columns


def _lengths(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[Any, Any]:
    """Map the lengths of some old arguments to those of the new, where they differ."""
    pairs = [(_rows(old.get(name)), _rows(value)) for name, value in new.items()]
    return {was: now for was, now in pairs if was and now is not None and was != now}


def left_behind(base: Call, new: Call) -> str:
    """Name the arguments that kept their length when others of that length did not."""
    old, now = _by_name(base), _by_name(new)
    lengths = _lengths(old, now)
    names = [name for name in old if _rows(old[name]) == _rows(now[name]) in lengths]
    return f"Give {names} for the new rows too; a number stands for a column." if names else ""


def changed(traced: Traced, call: Call, changes: Changes, history: bool = False) -> Call:
    """Return a call with some arguments replaced, and numbers spread over the new rows.

    A `history` must bring its own outcomes. Otherwise those of new rows are left missing.
    """
    if changes is None:
        return call
    old, outcomes = _by_name(call), _outcomes(traced)
    columns = _columns(changes, old, call)
    lengths = _lengths(old, columns)
    for name, was in old.items():
        if _rows(was) in lengths:
            value = columns.get(name, np.nan if name in outcomes and not history else None)
            if np.isscalar(value):
                columns[name] = np.full((lengths[len(was)], *was.shape[1:]), value)
    new = call.changed(columns)
    if history and (missing := [name for name in outcomes if name not in columns]):
        raise StructureError(f"The `history` has no outcomes for {missing}. Give them by name.")
    if history and (advice := left_behind(call, new)):
        raise StructureError(f"The `history` is incomplete. {advice}")
    return new


def appended(base: Call, new: Call) -> tuple[Call, int] | None:
    """Return a call on the rows of both and the length of the first, if only one table changed."""
    old, now = _by_name(base), _by_name(new)
    lengths = {
        _rows(old[name])
        for name in old
        if _rows(old[name]) and _rows(now[name]) and not _same(old[name], now[name])
    }
    if len(lengths) != 1:
        return None
    (length,), both = lengths, {}
    for name, was in old.items():
        if _rows(was) == length and np.shape(was)[1:] == np.shape(now[name])[1:]:
            pair = [was, now[name]]
            if all(isinstance(piece, pd.DataFrame | pd.Series) for piece in pair):
                both[name] = pd.concat(pair, ignore_index=True)
            elif _rows(now[name]):
                both[name] = np.concatenate(pair)
    return new.changed(both), int(length or 0)
