"""Weighted means of the rows of a prediction, overall or by group.

`Pooling.of` checks the `weights` and `by` arguments of `predict`. The `Pooling` then takes the
rows' predictions, or draws of them, to the groups' means.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from remarg.errors import StructureError
from remarg.frontend.arguments import is_table, numbers_in
from remarg.newdata.estimand import Estimand
from remarg.prediction.sources import position

type Columns = Mapping[str, ArrayLike]
type Weights = ArrayLike | str | None
type By = ArrayLike | str | Sequence[str] | pd.DataFrame | None


def _labels(by: By, columns: Columns) -> Columns:
    """Return the columns of labels that `by` holds or names."""
    if isinstance(by, str):
        position("by", by, columns)
        return {by: columns[by]}
    if isinstance(by, list | tuple) and by and all(isinstance(n, str) and n in columns for n in by):
        return {str(name): columns[str(name)] for name in by}
    if is_table(by):
        return {name: by[name] for name in by.columns}
    return {} if by is None else {getattr(by, "name", None) or "group": by}


def _axes(given: Columns, estimand: Estimand) -> int:
    """Return how many of the site's leading axes the weights and the labels run over."""
    shape, found = estimand.row_shape, set()
    for what, column in given.items():
        fitting = [k for k in range(1, len(shape) + 1) if np.shape(column) == shape[:k]]
        if not fitting and np.shape(column) != (prod(shape),):
            raise StructureError(
                f"{what} has shape {np.shape(column)}, but the rows of {estimand.site!r} have "
                f"shape {shape}. Give one entry for each row."
            )
        found.add(fitting[0] if fitting else len(shape))
    if len(found) != 1:
        raise StructureError("`weights` and `by` must have one shape, with an entry for each row.")
    return found.pop()


def _groups(labels: Columns, size: int) -> tuple[np.ndarray, pd.Index]:
    """Return each row's group, and the groups' labels in order."""
    if not labels:
        return np.zeros(size, int), pd.Index(["mean"])
    table = pd.DataFrame(
        {
            name: pd.Series(c).array if isinstance(c, pd.Series | pd.Categorical) else np.ravel(c)
            for name, c in labels.items()
        }
    )
    if (gaps := table.isna().any(axis=1)).any():
        raise StructureError(f"`by` has no label in row {gaps.argmax()}. Give every row one.")
    grouped = table.groupby(list(labels), observed=True)
    return grouped.ngroup().to_numpy(), grouped.size().index


def _checked(weights: object) -> np.ndarray:
    numbers = numbers_in(weights)
    if numbers is None or not np.all((numbers >= 0) & (numbers < np.inf)):
        raise StructureError("`weights` must be finite numbers from 0 on, with none missing.")
    return numbers.astype(float).ravel()


@dataclass(frozen=True)
class Pooling:
    """Each row's share of each group's mean.

    Attributes
    ----------
    axes
        How many leading axes of the site are rows. The others, such as times, are kept.
    """

    shares: sparse.csr_array
    labels: pd.Index
    shape: tuple[int, ...]
    axes: int

    @classmethod
    def of(
        cls,
        estimand: Estimand,
        weights: Weights,
        by: By,
        columns: Columns,
        people: np.ndarray,
    ) -> Pooling:
        """Check the user's arguments.

        Parameters
        ----------
        columns
            What the arguments may name.
        people
            How many people each row stands for, which are the weights by default.
        """
        labels, given = _labels(by, columns), weights
        if isinstance(weights, str):
            position("weights", weights, columns)
            given = columns[weights]
        named = {f"The column {name!r} of `by`": column for name, column in labels.items()}
        axes = _axes(named | ({} if given is None else {"`weights`": given}), estimand)
        size = prod(estimand.shape[:axes])
        gaps = np.broadcast_to(estimand.gaps, estimand.shape).reshape(size, -1).any(axis=1)
        amounts = people.reshape(size, -1)[:, 0] * ~gaps if given is None else _checked(given)
        if (lacking := gaps & (amounts > 0)).any():
            raise StructureError(
                f"Row {lacking.argmax()} of {estimand.site!r} lacks a covariate, so it has no "
                "prediction. Give it a weight of 0."
            )
        group, index = _groups(labels, size)
        if not (totals := np.bincount(group, amounts)).all():
            whose = f" of the group {index.tolist()[totals.argmin()]!r}" if labels else ""
            raise StructureError(f"The weights{whose} are all 0, so there is no mean. Drop it.")
        rows = np.flatnonzero(amounts)  # a row that is left out may be NaN
        shares = amounts[rows] / totals[group[rows]], (group[rows], rows)
        return cls(sparse.csr_array(shares, shape=(len(index), size)), index, estimand.shape, axes)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Return the groups' means, after any leading axis of draws."""
        lead = values.shape[: values.ndim - len(self.shape)]
        count, (groups, rows) = prod(lead), self.shares.shape
        by_row = values.reshape(count, rows, -1).swapaxes(0, 1).reshape(rows, -1)
        return (self.shares @ by_row).reshape(groups, count, -1).swapaxes(0, 1).reshape(*lead, -1)

    def index(self, kept: Sequence[pd.Index]) -> pd.Index:
        """Return the table's index, given the labels along each of the site's other axes."""
        table = self.labels.to_frame(index=False)
        for axis in kept:
            table = table.merge(axis.to_frame(index=False), how="cross")
        names = [*self.labels.names, *(axis.name for axis in kept)]
        return pd.MultiIndex.from_frame(table, names=names) if kept else self.labels
