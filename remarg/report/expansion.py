"""An outcome's rows as they would stand in the data that `counts` abbreviate."""

from dataclasses import dataclass
from math import prod

import numpy as np

from remarg.likelihood.bound import BoundModel
from remarg.proof.unreached_rows import by_line


@dataclass(frozen=True)
class Expansion:
    """Where each row of the expanded data comes from. They are in order of subject, then person.

    Attributes
    ----------
    axis, merged
        The axis of the rows, once the first `merged` axes have been made one.
    source, copy
        For each expanded row: the row that it repeats, and which of its subject's people has it.
    """

    axis: int
    merged: int
    source: np.ndarray
    copy: np.ndarray

    @classmethod
    def of(cls, part: BoundModel, name: str) -> "Expansion | None":
        """Return None for a site whose rows stand as they are."""
        site, counts = part.traced.sites[name], part.subjects.counts
        owner = part.rows.of_site(name, site.shape[: site.free], masked=True)
        if counts is None or owner is None or owner.max() < 0:
            return None
        lines = {axis: by_line(owner, axis) for axis in range(site.batch)}
        axis = next((axis for axis, found in lines.items() if found is not None), None)
        subject = owner.ravel() if axis is None else lines[axis]
        assert subject is not None
        times = np.append(counts, 1).astype(int)[subject]
        source = np.repeat(np.arange(len(subject)), times)
        copy = np.arange(len(source)) - np.repeat(np.cumsum(times) - times, times)
        order = np.lexsort((source, copy, subject[source] % (len(counts) + 1)))
        return cls(axis or 0, site.free if axis is None else 1, source[order], copy[order])

    def _lines(self, values: np.ndarray, leading: int) -> np.ndarray:
        """Put the rows on the first axis after the `leading` ones."""
        front, rest = values.shape[:leading], values.shape[leading:]
        values = values.reshape(*front, prod(rest[: self.merged]), *rest[self.merged :])
        return np.moveaxis(values, leading + self.axis, leading)

    def repeated(self, values: np.ndarray, leading: int) -> np.ndarray:
        """Expand an array that is the same for all of a subject's people."""
        rows = np.take(self._lines(values, leading), self.source, axis=leading)
        return np.moveaxis(rows, leading, leading + self.axis)

    def picked(self, values: np.ndarray) -> np.ndarray:
        """Expand an array by draw and copy, which gives each person a copy of their own."""
        return np.moveaxis(self._lines(values, 2)[:, self.copy, self.source], 1, 1 + self.axis)
