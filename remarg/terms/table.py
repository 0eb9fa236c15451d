"""The table of terms: a model on its data, with every term given to a subject.

`prove.py` makes it, and the other modules of this folder take it as their input.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from remarg.backend.function import Function, extract
from remarg.frontend.sites import FITTED, Aspect, Key
from remarg.frontend.traced import Traced
from remarg.ir.graph import Graph, Var
from remarg.proof.grouping import Grouping
from remarg.proof.units import Role, Term, Units
from remarg.terms.chain import Chain

Fillers = dict[str, np.ndarray]  # by deterministic site, the elements that mean nothing


def flag(name: str) -> str:
    """Return the key of a site's flag, which a null character keeps apart from sites' names."""
    return f"\0given {name}"


@dataclass(frozen=True)
class TermTable:
    """The terms of a model, and how they fall into subjects.

    Attributes
    ----------
    units
        For each effect, how its elements fall into units.
    owners
        For each term, the subject whose effects reach each element, or -1.
    attached
        For the observed terms that have any, the subjects of the elements that no effect reaches.
    fillers
        For a deterministic site, the elements that come from masked gaps and so mean nothing.
    by_row
        The site and the axis whose rows are the subjects, if the effects only fill some gaps.
    chain, unchained
        The effects that form a chain, if any do; or else why the states of a scan do not.
    """

    traced: Traced
    units: Mapping[str, Units]
    terms: Sequence[Term]
    grouping: Grouping
    owners: Sequence[np.ndarray]
    fillers: Mapping[str, np.ndarray] = field(default_factory=dict)
    by_row: tuple[str, int] | None = None
    attached: Mapping[int, np.ndarray] = field(default_factory=dict)
    chain: Chain | None = None
    unchained: str | None = None

    @property
    def graph(self) -> Graph:
        return self.traced.graph

    @property
    def subjects(self) -> int:
        return self.grouping.subjects

    def all_owners(self, term: int) -> np.ndarray:
        """Return the subject of each element of a term, whether or not an effect reaches it."""
        owner = self.owners[term]
        return np.maximum(owner, self.attached[term]) if term in self.attached else owner

    def innermost_owners(self, term: int) -> np.ndarray:
        """Return the unit of the last factor behind each element of a term, or -1."""
        *outer, last = self.grouping.factors
        owner = last.owners[term] if outer else self.owners[term]
        return np.full(self.owners[term].shape, -1) if owner is None else owner

    def source_subjects(self) -> dict[Var, np.ndarray]:
        """Return the subject of each element of each variable that is integrated over."""
        shapes = self.graph.shapes
        return {
            var: self.units[name].spread(factor.subject[index].astype(np.int32), shapes[var])
            for factor in self.grouping.factors
            for name, index in factor.sites.items()
            for var in self.traced.sources(name)
        }

    def function(self, inputs: Mapping[Any, Var], outputs: Mapping[Any, Var]) -> Function:
        """Return some variables as a function of the parameters, and of others that are given."""
        inputs = {**self.inputs, **inputs}
        return extract(self.graph, inputs, outputs, inputs.values())

    @property
    def flags(self) -> dict[str, Var]:
        """The variables that tell whether `params` gave a value to a site that may go without."""
        given = self.traced.select(Aspect.GIVEN, self.traced.named(*FITTED))
        return {flag(name): var for name, var in given.items()}

    @property
    def inputs(self) -> dict[str, Var]:
        """The variables that `params` supplies."""
        return self.traced.values_of(*FITTED) | self.flags

    def unit_steps(self, names: Iterable[str]) -> Iterator[dict[Key, np.ndarray]]:
        """Yield some effects' real coordinates, with each in turn at 1 in every unit."""
        sources = self.traced.select(Aspect.REAL, names)
        shapes = {name: self.graph.shapes[var] for name, var in sources.items()}
        zeros = {(Aspect.REAL, name): np.zeros(shape) for name, shape in shapes.items()}
        for name, shape in shapes.items():
            seen = self.units[name].seen(shape)
            within = [1 if axis in self.units[name].axes else n for axis, n in enumerate(seen)]
            for k in range(prod(within)):
                step = np.reshape(np.arange(prod(within)) == k, within).astype(float)
                yield zeros | {(Aspect.REAL, name): np.broadcast_to(step, seen).reshape(shape)}

    def numbers(self, roles: Collection[Role]) -> list[int]:
        """Return the places in `terms` of those with some roles."""
        return [i for i, term in enumerate(self.terms) if term.role in roles]
