"""Tables that print with their footnotes.

A `NotedTable` takes what a DataFrame does and some sentences, and shows both as text or as HTML.
"""

from collections.abc import Iterable
from html import escape
from typing import ClassVar

import pandas as pd

_LONG, _ENDS = 60, 12  # rows: a table longer than pandas' own limit shows only its ends
_SMALL, _LARGE = 1e-3, 1e9  # beyond these, four decimals say too little or too much


class NotedTable(pd.DataFrame):
    """A DataFrame with `notes`, which are shown below it."""

    _metadata: ClassVar[list[str]] = ["notes"]
    notes: tuple[str, ...] = ()

    def noted(self, notes: Iterable[str]) -> NotedTable:
        self.notes = tuple(notes)
        return self

    def __repr__(self) -> str:
        shown = self.to_string(max_rows=_LONG, min_rows=_ENDS, na_rep="-", float_format=_number)
        return "\n".join([shown, *self.notes])

    def _repr_html_(self) -> str:
        shown = self.to_html(max_rows=_LONG, na_rep="-", float_format=_number, notebook=True)
        return shown + "".join(f"<p>{escape(note)}</p>" for note in self.notes)


def _number(value: float) -> str:
    return format(value, ".4f" if value == 0 or _SMALL <= abs(value) < _LARGE else ".3e")
