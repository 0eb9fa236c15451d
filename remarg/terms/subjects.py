"""Who the subjects are: their number, labels and weights."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from remarg.errors import StructureError
from remarg.frontend.arguments import as_array
from remarg.frontend.naming import Naming
from remarg.ir.pytree import is_traced
from remarg.terms.table import TermTable


@dataclass(frozen=True)
class Subjects:
    """The independent units of the likelihood.

    Attributes
    ----------
    present
        Which have an observation.
    counts, weights
        As the user gave them, or None.
    """

    dim: str
    labels: np.ndarray
    present: np.ndarray
    counts: Any = None
    weights: Any = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def multipliers(self) -> Any:
        """What each subject's log likelihood is multiplied by in the total."""
        result = np.ones(len(self))
        for factor in (self.counts, self.weights):
            result = result if factor is None else result * factor
        return result

    @property
    def people(self) -> int:
        """The number of subjects in the expanded data who have an observation."""
        return int(np.sum(self.present * (1 if self.counts is None else self.counts)))

    def describe(self, which: np.ndarray) -> str:
        """Name the first few of the flagged subjects."""
        labels = self.labels[np.flatnonzero(which)]
        more = f" and {len(labels) - 5:,} more" if len(labels) > 5 else ""
        return f"subject{'s' * (len(labels) > 1)} {', '.join(map(str, labels[:5]))}{more}"


def identify(table: TermTable, naming: Naming, count: int) -> tuple[str, np.ndarray]:
    """Return the subject dimension's name and labels, and give that name to the effects' axes."""
    units, grouping = table.units, table.grouping
    dim, labels = "block" if grouping.crossed else "subject", np.arange(count)
    if table.by_row is not None:
        site, axis = table.by_row
        dim = next(filter(None, naming.dims[site][axis : axis + 1]), dim)
    elif grouping.factors and not grouping.crossed:
        sites = grouping.factors[0].sites
        whole = [name for name, index in sites.items() if np.array_equal(index, labels)]
        shaped = [name for name in whole if not units[name].flat]
        single = [(name, units[name].axes[0]) for name in shaped if len(units[name].axes) == 1]
        dim = next(filter(None, (naming.dims[name][axis] for name, axis in single)), dim)
        for name, axis in single:
            naming.dims[name][axis] = naming.dims[name][axis] or dim
        if shaped and not single and units[shaped[0]].axes:
            cells = product(*(naming.labels(shaped[0], axis) for axis in units[shaped[0]].axes))
            labels = np.array([", ".join(map(str, cell)) for cell in cells])
    naming.check(dim, count, "the likelihood")
    return dim, naming.coords.get(dim, labels)


def per_subject(argument: str, values: Any, count: int) -> Any:
    """Check `counts` or `weights`."""
    if values is None:
        return None
    values = as_array(values)
    if values.shape != (count,) or values.dtype.kind not in "bif":
        raise StructureError(
            f"`{argument}` must hold one number for each of the {count} subjects, but has shape "
            f"{values.shape} and dtype {values.dtype}. To weight rows, use numpyro's `scale`."
        )
    if is_traced(values):
        return values
    values = np.asarray(values, float)
    bad = ~(np.isfinite(values) & (values >= 0))
    if argument == "counts":
        bad |= values != np.round(values)
    if bad.any() or not values.any():
        kind = "whole numbers (use `weights` for others)" if argument == "counts" else "finite"
        raise StructureError(
            f"`{argument}` must be {kind}, not negative and not all zero, but entry "
            f"{bad.argmax()} is {values[bad.argmax()]}."
        )
    return values
