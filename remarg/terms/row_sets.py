"""The axes along which a table of terms can be cut by subject.

Axes that pass into one another through the program's steps are one *row set*: the rows of the data,
say, or the subjects' effects. A constant with such an axis is a column of the table. A gather by
known codes, as in `u[subject]`, is a *link* from one row set to another. If every position of each
row set belongs to one subject, and every link stays within a subject, then taking some subjects
only indexes the columns and renumbers the links (`subsets.take`).
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from remarg.ir.graph import Graph, Op, Var
from remarg.proof.unreached_rows import along, by_line
from remarg.proof.walk import index_components
from remarg.terms.axes import passage
from remarg.terms.table import TermTable

type Axis = tuple[Var, int]  # a row set is named by one of its axes
_FIXED: Axis = (-1, 0)  # joined with every axis whose length cannot change


class Link(NamedTuple):
    """One known component of a gather's index, and the axis of the source that it picks along."""

    op: Op
    component: int
    codes: np.ndarray
    target: Axis


@dataclass(frozen=True)
class RowSets:
    """The row sets of some of a table's terms.

    Attributes
    ----------
    terms, ops
        The numbers of those terms, and the steps that compute them.
    subjects
        For each row set, the subject at each position, or -1.
    axes
        For each variable that has any, its axes that belong to a row set.
    links
        Those that lead into a row set.
    """

    table: TermTable
    terms: Sequence[int]
    ops: Sequence[Op]
    subjects: Mapping[Axis, np.ndarray]
    axes: Mapping[Var, Mapping[int, Axis]]
    links: Sequence[Link]

    def of_axis(self, axis: Axis) -> Axis:
        """Return the row set to which an axis belongs."""
        return self.axes[axis[0]][axis[1]]


def _links(graph: Graph, op: Op) -> Iterator[Link]:
    if op.name == "gather":
        source, index = op.inputs
        components = index_components(graph, op, graph.values.get(index), {})
        for k, axis in enumerate(op.params["dimension_numbers"].start_index_map):
            if (codes := components[k]) is not None and op.params["slice_sizes"][axis] == 1:
                length = graph.shapes[source][axis]
                if codes.size and codes.min() >= 0 and codes.max() < length:
                    yield Link(op, k, codes, (source, axis))


class _Joined:
    """The axes of a graph, joined wherever a step passes one into another."""

    def __init__(self, graph: Graph, ops: Sequence[Op], ends: Collection[Var]) -> None:
        self._graph = graph
        variables = {*ends, *(var for op in ops for var in op.inputs + op.outputs)}
        self.all = [(var, axis) for var in variables for axis in range(len(graph.shapes[var]))]
        self._sets = DisjointSet([_FIXED, *self.all])
        self.links: list[Link] = []
        for op in ops:
            self._add(op)

    def _add(self, op: Op) -> None:
        shapes, links, passed = self._graph.shapes, list(_links(self._graph, op)), set()
        self.links += links
        for var, targets in zip(op.inputs, passage(self._graph, op), strict=True):
            for axis, (length, target) in enumerate(zip(shapes[var], targets, strict=True)):
                if target is not None and all(shapes[v][target] == length for v in op.outputs):
                    passed.add(target)
                    for result in op.outputs:
                        self._sets.merge((var, axis), (result, target))
                elif not any(link.target == (var, axis) for link in links):
                    self.fix(var, [axis])
        for result in op.outputs if op.name != "broadcast_in_dim" else ():
            self.fix(result, set(range(len(shapes[result]))) - passed)

    def fix(self, var: Var, axes: Collection[int]) -> None:
        for axis in axes:
            self._sets.merge((var, axis), _FIXED)

    def row_set(self, var: Var, axis: int) -> Axis | None:
        """Return the set that an axis is in, or None if it is fixed or may be broadcast."""
        fixed = self._sets.connected((var, axis), _FIXED) or self._graph.shapes[var][axis] == 1
        return None if fixed else self._sets[var, axis]


def _claim(subjects: dict[Axis, np.ndarray], row_set: Axis, claimed: np.ndarray) -> bool:
    """Give subjects to some positions of a row set, unless one of them has another already."""
    known = subjects.setdefault(row_set, claimed)
    if known is not claimed and not np.array_equal(known, claimed):
        if np.any((known != claimed) & (known >= 0) & (claimed >= 0)):
            return False
        subjects[row_set] = np.maximum(known, claimed)
    return True


def _claim_by_owner(
    joined: _Joined, subjects: dict[Axis, np.ndarray], var: Var, owner: np.ndarray
) -> bool:
    """Claim the axis of an array along which each line has one subject."""
    for axis in np.argsort(owner.shape, kind="stable")[::-1].tolist():
        if (row_set := joined.row_set(var, axis)) and (lines := by_line(owner, axis)) is not None:
            return _claim(subjects, row_set, lines)
    return False


def _linked_subjects(
    joined: _Joined, subjects: Mapping[Axis, np.ndarray], link: Link
) -> np.ndarray | None:
    """Return the subject on whose behalf each of a link's codes is looked up."""
    for axis in range(link.codes.ndim):
        if (row_set := joined.row_set(link.op.inputs[1], axis)) and row_set in subjects:
            lines = along(subjects[row_set], axis, link.codes.ndim)
            return np.broadcast_to(lines, link.codes.shape)
    return None


def _follow_links(graph: Graph, joined: _Joined, subjects: dict[Axis, np.ndarray]) -> bool:
    """Give subjects to the row sets between terms and effects. Tell if no link leaves a subject."""
    claimed = set(subjects)
    for link in reversed(joined.links):
        target, who = joined.row_set(*link.target), _linked_subjects(joined, subjects, link)
        if target and target not in claimed and who is not None and link.target[0] in graph.varying:
            found = np.full(graph.shapes[target[0]][target[1]], -1, np.int32)
            found[link.codes[who >= 0]] = who[who >= 0]
            _claim(subjects, target, found)
    for link in joined.links:
        if (target := joined.row_set(*link.target)) in subjects:
            who = _linked_subjects(joined, subjects, link)
            if who is None or np.any((subjects[target][link.codes] != who) & (who >= 0)):
                return False
    return True


def row_sets(
    table: TermTable, terms: Sequence[int], arrays: Collection[Var] = ()
) -> RowSets | None:
    """Find the row sets of some terms and other arrays, or return None if they cannot be cut.

    That is so if a step works along the subjects' axes, as a scan, a sum over rows or a merging
    reshape may, if a parameter has such an axis, or if the data are traced. The laws of a
    continuous chain are no terms, so its table is not cut either.
    """
    if table.chain and table.chain.transitions:
        return None
    graph, inputs, sources = table.graph, table.inputs.values(), table.source_subjects()
    ends = [*(table.terms[i].var for i in terms), *arrays, *sources]
    ops = graph.needed(ends, inputs)
    joined, subjects = _Joined(graph, ops, [*ends, *inputs]), dict[Axis, np.ndarray]()
    for var in inputs:
        joined.fix(var, range(len(graph.shapes[var])))
    for name, units in table.units.items():
        for var in table.traced.sources(name):
            cut = [a for a in units.axes if not units.flat and by_line(sources[var], a) is not None]
            joined.fix(var, set(range(len(graph.shapes[var]))) - set(cut[:1]))
    owners = [*sources.items(), *((table.terms[i].var, table.all_owners(i)) for i in terms)]
    claims = (_claim_by_owner(joined, subjects, *pair) for pair in owners if pair[1].max() >= 0)
    if graph.opaque or not all(claims) or not _follow_links(graph, joined, subjects):
        return None
    axes: dict[Var, dict[int, Axis]] = {}
    for var, axis in joined.all:
        if (row_set := joined.row_set(var, axis)) in subjects:
            axes.setdefault(var, {})[axis] = row_set
    links = [link for link in joined.links if joined.row_set(*link.target) in subjects]
    return RowSets(table, terms, ops, subjects, axes, links)
