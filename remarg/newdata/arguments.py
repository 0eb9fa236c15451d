"""The model's arguments for rows other than the fitted ones.

`changed` takes the arguments that a user replaces and returns a complete `Call`. The other
functions compare, join and reorder calls. Arguments of one length count as columns of one table.
An argument may be any object, so they are typed `Any`.
"""

from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from remarg.errors import StructureError
from remarg.frontend.arguments import as_array, held_like, is_column, is_table
from remarg.frontend.call import Call, parameters_of
from remarg.frontend.sites import Kind
from remarg.likelihood.bound import BoundModel

type Changes = Mapping[str, Any] | pd.DataFrame | None


def _length(value: object) -> int | None:
    """Return the number of rows of an array or a table, and None for anything else."""
    return next(iter(getattr(value, "shape", ())), None)


def _same(a: Any, b: Any) -> bool:
    """Tell whether two arguments have equal values, and their gaps in the same places."""
    if a is b or np.shape(a) != np.shape(b):
        return a is b
    a, b = np.asarray(as_array(a)), np.asarray(as_array(b))
    gaps = pd.isna(a)
    return np.array_equal(gaps, pd.isna(b)) and np.array_equal(a[~gaps], b[~gaps])


def _outcomes(fitted: BoundModel) -> list[str]:
    """Return the arguments that are an observed site's values."""

    def holds(value: Any, site: str) -> bool:
        known, counted = fitted.observations(site), ~fitted.masked(site)
        if known is None or np.shape(value) != known.shape:
            return False
        counted = counted if counted.shape == known.shape else np.ones(known.shape, bool)
        return bool(counted.any()) and _same(np.asarray(as_array(value))[counted], known[counted])

    return [
        name
        for name, value in fitted.working_call.by_name().items()
        if _length(value) and any(holds(value, site) for site in fitted.named(Kind.OBSERVED))
    ]


def _columns(changes: Any, old: Mapping[str, Any], call: Call) -> dict[str, Any]:
    """Return the new arguments by name. A table's columns that name no argument are dropped."""
    if hasattr(changes, "columns"):
        names = parameters_of(call.model).keys() | old.keys()
        changes = {name: changes[name] for name in changes.columns if name in names} or None
    if not isinstance(changes, Mapping):
        raise StructureError(
            f"Give the model's new arguments by name, as a dict or as a table's columns. Its "
            f"arguments are {list(old)}."
        )
    listed = [name for name, value in changes.items() if isinstance(value, list | tuple | range)]
    arrays = {name: as_array(changes[name]) for name in listed if _length(old.get(name))}
    return {**changes, **arrays}


def _as_fitted(old: Mapping[str, Any], columns: Mapping[str, Any]) -> dict[str, Any]:
    """Give the model each new column as the kind of object that it was fitted with."""
    given = {len(c): c.index for c in columns.values() if isinstance(c, pd.Series)}
    found = dict(columns)
    for name, value in columns.items():
        was = old.get(name)
        listed = is_column(value) or isinstance(value, np.ndarray)
        if _length(was) and listed and not is_table(was) and type(value) is not type(was):
            if np.ndim(value) == 1:
                found[name] = held_like(was, value, given.get(len(value)))
            else:
                found[name] = as_array(value)
    return found


def _lengths(old: Mapping[str, object], new: Mapping[str, object]) -> dict[int, int]:
    """Map the lengths of some old arguments to those of the new, where they differ."""
    pairs = [(_length(old.get(name)), _length(value)) for name, value in new.items()]
    return {was: now for was, now in pairs if was and now is not None and was != now}


def left_behind(base: Call, new: Call) -> str:
    """Name the arguments that kept their length when others of that length did not."""
    old, now = base.by_name(), new.by_name()
    lengths = _lengths(old, now)
    names = [name for name in old if _length(old[name]) == _length(now[name]) in lengths]
    return f"Give {names} for the new rows too; a number stands for a column." if names else ""


def changed(fitted: BoundModel, call: Call, changes: Changes, history: bool = False) -> Call:
    """Return a call with some arguments replaced, and numbers spread over the new rows.

    A `history` must bring its own outcomes. Otherwise those of new rows are left missing.
    """
    if changes is None:
        return call
    old, outcomes = call.by_name(), _outcomes(fitted)
    columns = _columns(changes, old, call)
    lengths = _lengths(old, columns)
    for name, was in old.items():
        if _length(was) in lengths:
            value = columns.get(name, np.nan if name in outcomes and not history else None)
            if np.isscalar(value):
                columns[name] = np.full((lengths[len(was)], *was.shape[1:]), value)
    new = call.changed(_as_fitted(old, columns))
    if history and (missing := [name for name in outcomes if name not in columns]):
        raise StructureError(f"The `history` has no outcomes for {missing}. Give them by name.")
    if history and (advice := left_behind(call, new)):
        raise StructureError(f"The `history` is incomplete. {advice}")
    return new


def _changed_lengths(base: Call, new: Call) -> set[int]:
    """Return the old lengths of the arguments that have other values."""
    old, now = base.by_name(), new.by_name()
    sized = [name for name in old if _length(old[name]) and _length(now[name])]
    return {old[name].shape[0] for name in sized if not _same(old[name], now[name])}


def has_other_rows(base: Call, new: Call) -> bool:
    """Tell whether some argument has another length."""
    return bool(_lengths(base.by_name(), new.by_name()))


def _stacked(pieces: list[Any]) -> Any:
    if all(isinstance(piece, pd.DataFrame | pd.Series) for piece in pieces):
        return pd.concat(pieces, ignore_index=True)
    if all(hasattr(piece, "vstack") for piece in pieces):  # polars tables
        return reduce(lambda a, b: a.vstack(b.select(a.columns).cast(a.schema)), pieces)
    return held_like(pieces[0], np.concatenate(list(map(as_array, pieces))))


class Appended(NamedTuple):
    """A call on some old rows and then new ones, and how many the old are."""

    call: Call
    old_rows: int


def appended(base: Call, new: Call, times: int = 1) -> Appended | None:
    """Put the new rows, so many times over, after the old.

    That takes the changed arguments to be the columns of one table. If they cannot be, it is None.
    """
    old, now = base.by_name(), new.by_name()
    if len(lengths := _changed_lengths(base, new)) != 1:
        return None
    (length,), both = lengths, {}
    for name, was in old.items():
        is_in_table = _length(was) == length and _length(now[name])
        if is_in_table and (is_table(was) or np.shape(now[name])[1:] == np.shape(was)[1:]):
            both[name] = _stacked([was] + [now[name]] * times)
    return Appended(new.changed(both), length)


def reordered(base: Call, new: Call) -> Call:
    """Return the old call with the rows in another order, in each table that the new changes."""
    lengths, moved = _changed_lengths(base, new), {}
    for name, was in base.by_name().items():
        if (length := _length(was)) in lengths:
            order = np.random.default_rng(0).permutation(length)
            order = np.roll(order, 1) if np.all(np.diff(order) > 0) else order  # not the identity
            is_pandas = hasattr(was, "iloc")
            moved[name] = was.take(order).reset_index(drop=True) if is_pandas else was[order]
    return base.changed(moved)
