"""The table of some of a table's subjects, with its rows in order of subject and padded.

This one pass serves every saving that needs other rows: merging identical subjects keeps one of
each kind, the hard subjects get a table of their own, and padding lets data of unequal size share
compiled code. It takes the row sets of a table, and returns a table with the same variables.

A padded row repeats the last real one, so that it is finite wherever that is. It has no subject,
and so counts for nothing. A padded unit is idle: it has no terms, and integrates to one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from remarg.ir import host
from remarg.ir.graph import Graph, Var
from remarg.proof.grouping import Factor, follow
from remarg.terms.axes import resized
from remarg.terms.chain import Chain
from remarg.terms.row_sets import Axis, RowSets
from remarg.terms.table import TermTable


@dataclass(frozen=True)
class _Selection:
    """The old positions that are kept along an axis of `length`, and the axis's new `size`."""

    kept: np.ndarray
    length: int
    size: int

    @classmethod
    def of(
        cls, subject: np.ndarray, chosen: np.ndarray | None, size: Callable[[int], int]
    ) -> _Selection:
        """Select by each position's subject. `chosen` has each subject's new number, or -1."""
        kept = np.arange(len(subject))
        if chosen is not None:
            kept = np.flatnonzero(chosen[subject] >= 0)
            kept = kept[np.argsort(subject[kept], kind="stable")]
        return cls(kept, len(subject), max(size(len(kept)), 1))

    @property
    def numbers(self) -> np.ndarray:
        """The new position of each old one, or -1."""
        numbers = np.full(self.length, -1, np.int32)
        numbers[self.kept] = np.arange(len(self.kept))
        return numbers

    def __call__(self, array: np.ndarray, axis: int = 0, filler: int | None = None) -> np.ndarray:
        """Index an array, and pad it with a filler or else with its last line."""
        shape = (*array.shape[:axis], self.size, *array.shape[axis + 1 :])
        if filler is None:
            array = host.compact(array)
        if array.shape[axis] == self.length:
            last = self.kept[-1] if len(self.kept) else 0
            array = array.take(
                np.append(self.kept, [last] * (self.size - len(self.kept))).astype(int), axis
            )
        if filler is not None:
            np.moveaxis(array, axis, 0)[len(self.kept) :] = filler
        return np.broadcast_to(array, shape)


class _Subset:
    """The selection along each row set, and the parts of the new table."""

    def __init__(
        self, sets: RowSets, chosen: np.ndarray | None, size: Callable[[int], int]
    ) -> None:
        self._sets, self._table, self._chosen = sets, sets.table, chosen
        # In a crossed design an idle unit would widen the dense border of the Hessian.
        crossed = self._table.grouping.crossed
        effects = [sets.axes[var] for name in self._table.units for var in self._sources(name)]
        exact = {row_set for axes in effects for row_set in axes.values() if crossed}
        self._unit_size = int if crossed else size
        self.selections: dict[Axis, _Selection] = {
            row_set: _Selection.of(subject, chosen, int if row_set in exact else size)
            for row_set, subject in sets.subjects.items()
        }
        self.subjects = self._units(np.arange(self._table.subjects))

    def _sources(self, name: str) -> tuple[Var, ...]:
        return self._table.traced.sources(name)

    def _units(self, subject: np.ndarray) -> _Selection:
        return _Selection.of(subject, self._chosen, self._unit_size)

    def column(self, var: Var, array: np.ndarray, filler: int | None = None) -> np.ndarray:
        """Select from an array whose leading axes are those of a variable."""
        for axis, row_set in self._sets.axes.get(var, {}).items():
            array = self.selections[row_set](array, axis, filler)
        return array

    def owners(self, term: int, owner: np.ndarray, units: _Selection) -> np.ndarray:
        """Select and renumber the owners of a term, if the new table has that term."""
        if term not in self._sets.terms:
            return owner
        owner = self.column(self._table.terms[term].var, owner, -1)
        return owner if self._chosen is None else follow(owner, units.numbers)

    def graph(self) -> Graph:
        old, sets = self._table.graph, self._sets
        new = old.without_steps()
        for var, axes in sets.axes.items():
            sizes = {axis: self.selections[row_set].size for axis, row_set in axes.items()}
            new.shapes[var] = tuple(sizes.get(*pair) for pair in enumerate(old.shapes[var]))
            if var in old.values:
                new.values[var] = self.column(var, old.values[var])
        for op in sets.ops:
            inputs = list(op.inputs)
            for link in sets.links if self._chosen is not None else ():
                if link.op is op:  # add to each code its change of position
                    codes = self.column(op.inputs[1], link.codes)
                    moved = np.maximum(self.selections[sets.of_axis(link.target)].numbers[codes], 0)
                    shift = np.zeros(new.shapes[inputs[1]], new.dtypes[inputs[1]])
                    shift[..., link.component] = moved - codes
                    inputs[1] = new.elementwise("add", jnp.add, inputs[1], new.constant(shift))
            shapes = (old.shapes[op.inputs[0]], new.shapes[op.inputs[0]], new.shapes[op.outputs[0]])
            new.append(replace(resized(op, *shapes), inputs=tuple(inputs)))
        return new

    def _site(self, name: str, index: np.ndarray, units: _Selection) -> np.ndarray:
        """Return the factor's unit for each unit of a site. An unused one reads an idle unit."""
        found = self._table.units[name]
        cells = index.reshape([n if a in found.axes else 1 for a, n in enumerate(found.view)])
        index = follow(self.column(self._sources(name)[0], cells, -1).ravel(), units.numbers)
        idle = len(units.kept) + np.arange(np.sum(index < 0))
        index[index < 0] = np.minimum(idle, units.size - 1)
        return index

    def chain(self) -> Chain | None:
        if (chain := self._table.chain) is None:
            return None
        terms, units = self._table.terms, self._units(self._table.grouping.factors[-1].subject)
        steps = {i: self.column(terms[i].var, chain.steps[i], -1) for i in chain.steps}
        return replace(chain, steps=steps, last=units(chain.last, filler=-1))

    def factors(self) -> list[Factor]:
        found: list[Factor] = []
        outer = self.subjects
        for factor in self._table.grouping.factors:
            units = self._units(factor.subject)
            idle, parent = units.size - len(units.kept), None
            subject = self.subjects.numbers[factor.subject[units.kept]]
            subject = np.append(subject, len(subject) + np.arange(idle))
            if factor.parent is not None:  # idle units are dealt out, so that no parent has many
                parent = outer.numbers[factor.parent[units.kept]]
                parent = np.append(parent, (-1 - np.arange(idle)) % outer.size)
                subject = found[-1].subject[parent]
            sites = {name: self._site(name, index, units) for name, index in factor.sites.items()}
            owners = [
                o if o is None else self.owners(i, o, units) for i, o in enumerate(factor.owners)
            ]
            found.append(Factor(units.size, sites, owners, factor.plates, parent, subject, idle))
            outer = units
        return found


def take(sets: RowSets, subjects: np.ndarray | None, size: Callable[[int], int]) -> TermTable:
    """Return the table of some subjects. It can compute only the terms and arrays of `sets`.

    Parameters
    ----------
    subjects
        Their numbers, in increasing order. With None, every row stays in its place, even one of no
        subject, so that the start of each padded array is the original one.
    size
        Gives the padded length of an axis from its own.
    """
    table, chosen = sets.table, None
    if subjects is not None:
        chosen = np.full(table.subjects + 1, -1)  # the last entry is for the rows of no subject
        chosen[subjects] = np.arange(len(subjects))
    subset = _Subset(sets, chosen, size)
    if subjects is None and all(s.size == s.length for s in subset.selections.values()):
        return table
    graph, every = subset.graph(), subset.subjects
    units = {}
    for name, found in table.units.items():
        shape = graph.shapes[table.traced.sources(name)[0]]
        view = tuple(shape[a] if a in found.axes else n for a, n in enumerate(found.view))
        units[name] = replace(found, view=view)
    return replace(
        table,
        traced=replace(table.traced, graph=graph),
        units=units,
        chain=subset.chain(),
        grouping=replace(table.grouping, factors=subset.factors(), subjects=every.size),
        owners=[subset.owners(i, owner, every) for i, owner in enumerate(table.owners)],
        attached={i: subset.owners(i, owner, every) for i, owner in table.attached.items()},
    )
