"""An outcome's rows as they would stand in the data that `counts` abbreviate.

`in_rows` takes an array with an entry for each bound row of an outcome, and returns one with an
entry for each row of each person. `Expansion` holds the map between the two.
"""

from dataclasses import dataclass
from math import prod

import numpy as np

from remarg.errors import StructureError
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
    def of(cls, part: BoundModel, name: str) -> Expansion | None:
        """Return None for a site whose rows stand as they are."""
        site, counts = part.sites[name], part.subjects.counts
        owner = part.rows.of_site(name, site.shape[: site.free], masked=True)
        if counts is None or owner is None or owner.max() < 0:
            return None
        # Keep the site's shape if each index of some axis has one subject. If not, flatten it.
        axis, merged, subject = 0, site.free, owner.ravel()
        for candidate in range(site.batch):
            if (lines := by_line(owner, candidate)) is not None:
                axis, merged, subject = candidate, 1, lines
                break
        times = np.append(counts, 1).astype(int)[subject]  # a row of no subject occurs once
        source = np.repeat(np.arange(len(subject)), times)
        copy = np.arange(len(source)) - np.repeat(np.cumsum(times) - times, times)
        order = np.lexsort((source, copy, subject[source] % (len(counts) + 1)))  # and goes last
        return cls(axis, merged, source[order], copy[order])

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


def blanked(values: np.ndarray, where: np.ndarray | np.bool_) -> np.ndarray:
    """Put NaN in some places. If there are none, integers stay integers."""
    return np.where(where, np.nan, values) if np.any(where) else values


def in_rows(part: BoundModel, name: str, values: np.ndarray, leading: int) -> np.ndarray:
    """Return an array by an outcome's rows with NaN where masked, and `counts` expanded.

    The array has so many `leading` axes of draws.
    """
    site, masked = part.sites[name], part.masked(name)
    own = values.ndim - leading  # a log density lacks the axes of an event
    if values.shape[leading:] != site.shape[:own]:
        return values
    if masked.size:
        values = blanked(values, masked.all(axis=tuple(range(own, masked.ndim))))
    expansion = Expansion.of(part, name)
    if expansion is not None and own < expansion.axis + expansion.merged:
        raise StructureError(
            f"Site {name!r} has one log likelihood for several subjects, so `counts` cannot be "
            "expanded in it. Declare its rows without `to_event`, or leave `rows` out."
        )
    return values if expansion is None else expansion.repeated(values, leading)
