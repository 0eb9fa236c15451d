"""Subjects whose data are the same, and whose integral is therefore taken once.

Given the row sets of a table, this hashes each row's columns and adds up each subject's hashes, so
the order of its rows plays no part. Two different subjects have one hash with probability 2⁻⁶⁴.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from remarg.ir import host
from remarg.ir.graph import Var
from remarg.terms.row_sets import Axis, RowSets

_SAMPLE = 2048  # rows that are hashed first; a continuous covariate shows in so few
_MOST_DISTINCT = 0.9  # the share of them that may differ, if the rest are to be hashed


def _columns(sets: RowSets) -> Iterator[tuple[Var, np.ndarray]]:
    """Yield each array of data and each mask of owned rows, with a variable that tells its axes."""
    table, values = sets.table, sets.table.graph.values
    linked = {link.op: set[int]() for link in sets.links if link.op.inputs[1] in values}
    for link in sets.links:
        linked.get(link.op, set()).add(link.component)
    plain = {var for op in sets.ops for var in (op.inputs[:1] if op in linked else op.inputs)}
    for var in values.keys() & {*plain, *(table.terms[i].var for i in sets.terms)}:
        yield var, values[var]
    # A link leads to the subject's only position, so its codes tell no two subjects apart.
    # `kinds` checks that there is only one.
    for op, components in linked.items():
        yield op.inputs[1], np.delete(values[op.inputs[1]], list(components), axis=-1)
    for i in sets.terms:
        yield table.terms[i].var, table.owners[i] >= 0
        yield table.terms[i].var, table.all_owners(i) >= 0


def _mixed(values: np.ndarray) -> np.ndarray:
    return pd.util.hash_array(values.ravel()).reshape(values.shape)


def _row_hashes(
    columns: list[np.ndarray], rows: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Hash some rows, with a random number that stands for each cell's place in the row."""
    total = np.full(len(rows), rng.integers(2**63), np.uint64)
    for column in columns:
        cells = _mixed(column[rows].reshape(len(rows), -1))
        total += _mixed(cells + rng.integers(2**63, size=cells.shape[1], dtype=np.uint64)).sum(1)
    return _mixed(total)


def kinds(sets: RowSets) -> np.ndarray | None:
    """Return a code for each subject, numbered by first appearance, that identical ones share.

    Return None if the rows plainly differ, if an array varies along two axes of rows, or if a
    subject has inner units, whose arrangement a sum of hashes would not see.
    """
    table, rng = sets.table, np.random.default_rng(0)
    columns: dict[Axis, list[np.ndarray]] = {row_set: [] for row_set in sets.subjects}
    for var, array in _columns(sets):
        array = host.compact(array)
        axes = [(axis, s) for axis, s in sets.axes.get(var, {}).items() if array.shape[axis] > 1]
        if len(axes) > 1:
            return None
        for axis, row_set in axes if array.size else ():
            columns[row_set].append(np.moveaxis(array, axis, 0))
    for row_set, subject in sets.subjects.items():
        sample = np.arange(0, len(subject), max(len(subject) // _SAMPLE, 1))
        distinct = np.unique(_row_hashes(columns[row_set], sample, rng))
        if len(distinct) > _MOST_DISTINCT * len(sample):
            return None
    targets = (sets.subjects[sets.of_axis(link.target)] for link in sets.links)
    several_positions = any((np.bincount(s[s >= 0]) > 1).any() for s in targets)
    if len(table.grouping.factors) > 1 or several_positions:
        return None
    hashes = np.zeros(table.subjects + 1, np.uint64)
    for row_set, subject in sets.subjects.items():
        np.add.at(hashes, subject, _row_hashes(columns[row_set], np.arange(len(subject)), rng))
    return pd.factorize(hashes[:-1])[0]
