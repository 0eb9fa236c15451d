"""Tables that print with their footnotes."""

from html import escape
from typing import Any, ClassVar

import pandas as pd


class NotedTable(pd.DataFrame):
    """A DataFrame with `notes`, which are shown below it."""

    _metadata: ClassVar[list[str]] = ["notes"]
    notes: tuple[str, ...] = ()

    def noted(self, notes: Any) -> "NotedTable":
        self.notes = tuple(notes)
        return self

    def __repr__(self) -> str:
        shown = self.to_string(max_rows=60, min_rows=12, na_rep="-", float_format=_number)
        return "\n".join([shown, *self.notes])

    def _repr_html_(self) -> str:
        shown = self.to_html(max_rows=60, na_rep="-", float_format=_number, notebook=True)
        return shown + "".join(f"<p>{escape(note)}</p>" for note in self.notes)


def _number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e9 else f"{value:.3e}"
