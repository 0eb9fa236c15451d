"""Who the subjects are: their number, labels and weights.

Takes the table of terms, the names of the axes and the user's `counts` and `weights`, and gives
what goes into a `Subjects`.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from remarg.errors import StructureError
from remarg.frontend.arguments import as_array
from remarg.frontend.naming import Naming
from remarg.ir.pytree import is_traced
from remarg.ir.types import AnyArray
from remarg.terms.table import TermTable

_MOST_NAMED = 5  # subjects in a message: enough to look up, and still one line


@dataclass(frozen=True)
class Subjects:
    """The subjects, over which the likelihood is a product.

    Attributes
    ----------
    dim
        The name of the axis along which they lie.
    present
        Which have an observation.
    counts, weights
        As the user gave them, or None.
    """

    dim: str
    labels: np.ndarray
    present: np.ndarray
    counts: AnyArray | None = None
    weights: AnyArray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def multipliers(self) -> Any:
        """What each subject's log likelihood is multiplied by in the total."""
        counts, weights = (1 if a is None else a for a in (self.counts, self.weights))
        return np.ones(len(self)) * counts * weights

    @property
    def people(self) -> int:
        """The number of subjects in the expanded data who have an observation."""
        return int(np.sum(self.present * (1 if self.counts is None else self.counts)))

    def describe(self, which: np.ndarray) -> str:
        """Name the first few of the flagged subjects."""
        labels = self.labels[np.flatnonzero(which)]
        more = f" and {len(labels) - _MOST_NAMED:,} more" if len(labels) > _MOST_NAMED else ""
        return f"subject{'s' * (len(labels) > 1)} {', '.join(map(str, labels[:_MOST_NAMED]))}{more}"


def identify(table: TermTable, naming: Naming, count: int) -> tuple[str, np.ndarray]:
    """Return the subject dimension's name and labels, and give that name to the effects' axes."""
    units, grouping = table.units, table.grouping
    dim, labels = "block" if grouping.crossed else "subject", np.arange(count)
    if table.by_row is not None:
        site, axis = table.by_row
        dim = next(filter(None, naming.dims[site][axis : axis + 1]), dim)
    elif grouping.factors and not grouping.crossed:
        # An effect with one unit for each subject, on axes of its own, can lend them its names.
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


def per_subject(argument: str, given: object, count: int) -> AnyArray | None:
    """Check `counts` or `weights`."""
    if given is None:
        return None
    values = as_array(given)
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
