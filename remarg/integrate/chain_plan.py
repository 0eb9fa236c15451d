"""The choice of an integrator for a table's chain, and the terms by step that it evaluates.

`Plan` asks `chain_of` whether a recursion over the steps is to be used. If so, it gives the chain's
coordinates a block of their own, after all others, and leaves that block to a `ChainPlan`.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from math import log
from typing import Any

import numpy as np

from remarg.backend import function
from remarg.errors import StructureError
from remarg.frontend.sites import Aspect, Key
from remarg.integrate import scalar_chain
from remarg.integrate.discrete_chain import DiscreteChain, Numbering, PatternTerms, StepTables
from remarg.integrate.fixed_rules import GaussHermite
from remarg.integrate.integrand import Placed, Slot
from remarg.integrate.kalman import Kalman
from remarg.integrate.laplace import normal_points
from remarg.integrate.state_space import Coordinate, Part, StateSpace
from remarg.integrate.steps import ChainIntegrator, StepSums, cells
from remarg.ir import zero_weights
from remarg.ir.graph import Var
from remarg.proof.concavity import is_concave
from remarg.proof.degree import degrees
from remarg.proof.units import JOINT
from remarg.terms.chain import Chain, is_own_density
from remarg.terms.find_chain import MOST_CELLS
from remarg.terms.narrowing import narrowed, uniform
from remarg.terms.table import TermTable

_FEW = 3  # continuous effects of a unit; so many are one product rule
MOST_DENSE = 1000  # states of a unit that are taken as one vector, at a cost of their cube


def _degree(table: TermTable, sources: Sequence[Var], arrays: Sequence[Var]) -> float:
    found = degrees(table.graph, sources)
    return max((found.get(var, 0) for var in arrays), default=0)


def _joint(table: TermTable) -> list[Var]:
    return [table.terms[i].var for i in table.numbers(JOINT)]


def _per_unit(table: TermTable, aspect: Aspect, names: Sequence[str]) -> dict[str, int]:
    found = table.traced.select(aspect, names).items()
    return {name: table.graph.size(var) // table.units[name].count for name, var in found}


def _states(chain: Chain) -> list[Var]:
    return [var for law in chain.transitions.values() for var in (law.state, law.value)]


def _data(table: TermTable, chain: Chain, terms: Sequence[int]) -> list[Var]:
    return [table.terms[i].var for i in terms if i in chain.steps]


def _is_linear(table: TermTable, chain: Chain) -> bool:
    return _degree(table, _states(chain), [law.location for law in chain.transitions.values()]) <= 1


def _is_gaussian(table: TermTable, chain: Chain, terms: Sequence[int]) -> bool:
    quadratic = _degree(table, _states(chain), _data(table, chain, terms)) <= 2
    return quadratic and _is_linear(table, chain)


def _require_small(table: TermTable, rule: GaussHermite | None, reason: str) -> None:
    """Refuse the states of a scan, unless they are few enough to be taken as one effect."""
    traced = table.traced
    names = [name for name in table.units if traced.sites[name].scan is not None]
    codes, reals = (_per_unit(table, what, names) for what in (Aspect.CODE, Aspect.REAL))
    states = sum(n * log(traced.known(Aspect.STATES, name) or 1) for name, n in codes.items())
    sources = list(traced.select(Aspect.REAL, table.units).values())
    dense = rule.n == 1 if rule else _degree(table, sources, _joint(table)) <= 2
    if not names or (
        states <= log(MOST_CELLS) and sum(reals.values()) <= (MOST_DENSE if dense else _FEW)
    ):
        return
    remedy = "Leave some effects to the sampler."
    if table.chain and not _obstacle(table, table.chain, None):
        remedy = "Leave `rule` out."
    elif not reals:
        remedy = (
            "Carry all that later steps read in one state, or leave some effects to the sampler."
        )
    elif not (codes or dense) and sum(reals.values()) <= MOST_DENSE:
        remedy = "Accept the approximation of rule=remarg.Laplace(), or leave them to the sampler."
    raise StructureError(
        f"The states {names} cannot be integrated step by step: {reason}. {remedy}"
    )


def _obstacle(table: TermTable, chain: Chain, rule: GaussHermite | None) -> str | None:
    """Say why no recursion can integrate a chain under a rule, if none can."""
    others = [name for name in table.units if name not in chain.sites]
    outer = sum(_per_unit(table, Aspect.REAL, others).values())
    if rule and outer:
        return f"rule={rule} cannot be used for {others}, which lie outside them"
    if not chain.transitions or _is_gaussian(table, chain, table.numbers(JOINT)):
        return None
    if rule:
        suits = rule.n == 1 and _is_linear(table, chain)
        return None if suits else f"rule={rule} has no recursion for this chain"
    if chain.width > 1:
        return f"a step has {chain.width} continuous states, and the model is not linear Gaussian"
    return None


def chain_of(table: TermTable, rule: GaussHermite | None) -> Chain | None:
    """Return the chain that is to be integrated step by step, or raise `StructureError`."""
    chain, reason = table.chain, table.unchained
    if chain and not (reason := _obstacle(table, chain, rule)):
        return chain
    if reason:
        _require_small(table, rule, reason)
    return None


class ChainPlan:
    """A table's chain, for one choice of terms, of rule and of arrays to be averaged."""

    def __init__(
        self,
        table: TermTable,
        chain: Chain,
        slots: Sequence[Slot],
        terms: Sequence[int],
        rule: GaussHermite | None,
        averaged: Sequence[Var],
    ) -> None:
        self._table, self._chain, self._vars = table, chain, table.traced.vars
        self._terms, self._fixed, self._averaged = terms, rule, averaged
        self._own = tuple(slot for slot in slots if slot.key[1] in chain.sites)
        self._outer = tuple(slot for slot in slots if slot.key[1] not in chain.sites)
        self._rows = [slot.rows[1] - slot.rows[0] for slot in self._own]
        # A site's coordinates are in order of step, since time is its first axis.
        steps = zip((chain.sites[slot.key[1]] for slot in self._own), self._rows, strict=True)
        self._steps = np.concatenate([np.repeat(own, rows // len(own)) for own, rows in steps])

    def owners(self, term: int) -> np.ndarray | None:
        """Return the unit of each of a term's elements that the chain adds up, or -1."""
        unit, steps = self._table.innermost_owners(term), self._chain.steps.get(term)
        if is_own_density(self._table.terms[term], self._chain.sites):
            return unit
        return None if steps is None else np.where(steps < 0, -1, unit)

    def cells(self, term: int) -> np.ndarray:
        """Return the owners of a term that is to be averaged."""
        unit, chain = self._table.innermost_owners(term), self._chain
        return cells(chain.steps.get(term, 0 * unit - 1), unit, chain.length, len(chain.last))

    def _sums(self, terms: Sequence[int]) -> StepSums:
        chain = self._chain
        found = {i: (chain.steps[i], self._table.innermost_owners(i)) for i in terms}
        return StepSums.of(found, chain.last, chain.length)

    @cached_property
    def _has_linear_means(self) -> bool:
        return _degree(self._table, _states(self._chain), self._averaged) <= 1

    @cached_property
    def is_refined(self) -> bool:
        """Whether the chain is summed on lattices, and so needs its share of the tolerance."""
        if not self._chain.transitions or self._chain.width > 1 or self._fixed:
            return False
        return not (self._has_linear_means and _is_gaussian(self._table, self._chain, self._terms))

    def integrator(self, fields: Mapping[str, Any]) -> ChainIntegrator:
        table, chain = self._table, self._chain
        lagged = any(lag and table.terms[i].var in self._averaged for i, lag in chain.lags.items())
        fields = {**fields, "length": chain.length, "lagged": lagged, "last": chain.last}
        if not chain.transitions:
            numbering, forgetful = self._numbering, chain.forgetful
            return DiscreteChain(budget=1, numbering=numbering, forgetful=forgetful, **fields)
        if self.is_refined:
            data = _data(table, chain, self._terms)
            concave = _is_linear(table, chain) and is_concave(table.graph, _states(chain), data)
            budget = scalar_chain.budget(chain.length, len(chain.last))
            return scalar_chain.ScalarChain(budget=budget, concave=concave, **fields)
        points = normal_points(2 * chain.width, self._has_linear_means) if self._averaged else None
        exact = _is_gaussian(table, chain, self._terms)
        return Kalman(budget=1, width=chain.width, quadratic=exact, points=points, **fields)

    def by_step(self, terms: Sequence[int]) -> StepTables | StateSpace:
        """Return what the integrator evaluates, for an integrand that is made of these terms."""
        lags = self._chain.lags
        if self._chain.transitions:
            return self._state_space([i for i in terms if i in lags])
        single, joint = ([i for i in terms if i in lags and (lags[i] > 0) == k] for k in (0, 1))
        period = self._chain.order + 1
        return StepTables(self._pattern_terms(single, 1), self._pattern_terms(joint, period))

    @cached_property
    def _numbering(self) -> Numbering:
        states = [self._table.traced.known(Aspect.STATES, slot.key[1]) for slot in self._own]
        sizes = np.repeat(np.array(states, int), self._rows)
        return Numbering.of(self._steps, sizes, self._chain.order)

    def _pattern_terms(self, terms: Sequence[int], period: int) -> PatternTerms:
        patterns = self._numbering.codes(self._numbering.patterns(period)).T
        codes: dict[Key, np.ndarray] = {}
        for slot in self._own:
            shape = [1 if axis in slot.units.axes else n for axis, n in enumerate(slot.shape)]
            codes[slot.key] = uniform(patterns[:, slice(*slot.rows)].reshape(-1, *shape), first=1)
        table, outputs = self._table, {i: self._table.terms[i].var for i in terms}
        effects = {slot.key: self._vars[slot.key] for slot in (*self._outer, *self._own)}
        shapes = {effects[key]: array.shape[1:] for key, array in codes.items()}
        whole = [*table.inputs.values(), *(effects[slot.key] for slot in self._outer)]
        graph = narrowed(table.graph, shapes, whole, list(outputs.values()))
        zero_weights.guard(graph)
        placed = Placed(function.hoist(graph, table.inputs, effects, outputs), self._outer)
        return PatternTerms(placed, codes, self._sums(terms), len(patterns))

    def _state_space(self, terms: Sequence[int]) -> StateSpace:
        table, chain = self._table, self._chain
        inputs: dict[Any, Var] = {slot.key: self._vars[slot.key] for slot in self._outer}
        outputs: dict[Any, Var] = {i: table.terms[i].var for i in terms}
        coordinates, vectors = [], []
        for name in (slot.key[1] for slot in self._own):
            law, site = chain.transitions[name], table.traced.sites[name]
            inputs[Part.STATE, name] = law.state
            outputs |= {(Part.LOCATION, name): law.location, (Part.SCALE, name): law.scale}
            kind = Coordinate.NORMAL if site.scan is None else Coordinate.STATE
            if law.recursion:
                inputs[Part.VALUE, name], outputs[Part.RECURSION, name] = law.value, law.recursion
                kind = Coordinate.INNOVATION
            coordinates.append(kind)
            vectors.append(site.family == "MultivariateNormal")
        graph = table.graph.without_steps()
        for op in table.graph.needed(outputs.values(), inputs.values()):
            graph.append(op)
        taken: Counter[int] = Counter()
        places = np.zeros_like(self._steps)
        for row, step in enumerate(self._steps.tolist()):
            places[row], taken[step] = step * chain.width + taken[step], taken[step] + 1
        rows = np.full(chain.length * chain.width, len(places))
        rows[places] = np.arange(len(places))
        return StateSpace(
            Placed(function.hoist(graph, table.inputs, inputs, outputs), self._outer),
            self._sums(terms),
            self._own,
            tuple(coordinates),
            tuple(vectors),
            places,
            rows,
            np.arange(chain.length)[:, None] <= chain.last,
            chain.forgetful,
        )
