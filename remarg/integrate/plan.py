"""The choice of integrators for a table of terms, and the integrand that they see.

Each factor's coordinates fall into blocks by their domain: counts, finite codes and reals. The
blocks get one integrator each, nested in order, unless one joint integrator can take them all.
This module and `chain_plan.py` are the only ones that name the integrators' classes.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from remarg.backend import function
from remarg.backend.devices import on_device
from remarg.errors import AccuracyError, StructureError
from remarg.frontend.sites import Aspect
from remarg.integrate.bordered import Design
from remarg.integrate.chain_plan import ChainPlan, chain_of
from remarg.integrate.discrete import FIRST_COUNTS, Count, Finite
from remarg.integrate.fixed_rules import GaussHermite
from remarg.integrate.gaussian import ExactGaussian
from remarg.integrate.hermite import FixedHermite
from remarg.integrate.integrand import (
    AbsentCoordinates,
    Contribution,
    Integrand,
    Placed,
    Readout,
    Slot,
)
from remarg.integrate.integrator import Integrator
from remarg.integrate.laplace import LaplaceMethod, normal_points
from remarg.integrate.quadrature import Quadrature
from remarg.integrate.several_factors import SeveralFactors
from remarg.integrate.sobol import Sobol
from remarg.integrate.steps import ChainIntegrand
from remarg.ir.graph import Var
from remarg.proof.concavity import is_concave
from remarg.proof.degree import degrees
from remarg.proof.grouping import Factor
from remarg.proof.units import Role
from remarg.terms.chain import Chain
from remarg.terms.summation import Summation
from remarg.terms.summing_ahead import sum_ahead
from remarg.terms.table import TermTable

MOST_STATES = 2**16  # of one unit's discrete effects together
MOST_EFFECTS = 16  # per unit, unless the integrand is Gaussian
# Budgets of nodes for one unit. A nested integrator's nodes multiply, so each gets a fraction.
_MOST_NODES, _MOST_NODES_BY_DIM, _NESTED_CUT = 2**20, {1: 2**15, 2: 2**17}, 16
_MOST_COUNTS, _MOST_NESTED_POINTS = 2**17, 2**14
# A product rule suits up to three effects, and up to five under a tolerance too tight for Sobol's.
_FEW_EFFECTS, _MOST_PRODUCT_EFFECTS, _LEAST_SOBOL_TOL = 3, 5, 1e-4


class _Domain(Enum):
    COUNT = auto()  # the whole numbers from 0
    FINITE = auto()
    REAL = auto()
    CHAIN = auto()  # the states of a chain, of either kind


@dataclass(frozen=True)
class _Block:
    """One factor's coordinates that have one domain."""

    factor: Factor
    domain: _Domain
    slots: tuple[Slot, ...]
    sites: tuple[str, ...]
    states: tuple[int, ...]

    @property
    def dim(self) -> int:
        return self.slots[-1].rows[1]


def _blocks(table: TermTable, chain: Chain | None) -> list[_Block]:
    traced, blocks = table.traced, []
    for factor in table.grouping.factors:
        chained = [name for name in factor.sites if chain and name in chain.sites]
        others = [name for name in factor.sites if name not in chained]
        kind = Aspect.REAL if chain and chain.transitions else Aspect.CODE
        codes = traced.select(Aspect.CODE, others)
        bounds = {name: traced.known(Aspect.STATES, name) for name in codes}
        for domain, aspect, sources in [
            (_Domain.COUNT, Aspect.CODE, {n: codes[n] for n in codes if bounds[n] is None}),
            (_Domain.FINITE, Aspect.CODE, {n: codes[n] for n in codes if bounds[n] is not None}),
            (_Domain.REAL, Aspect.REAL, traced.select(Aspect.REAL, others)),
            (_Domain.CHAIN, kind, traced.select(kind, chained)),
        ]:
            slots = []
            states: list[int] = []
            for name, var in sources.items():
                units, index = table.units[name], factor.sites[name]
                rows = (len(states), len(states) + traced.graph.size(var) // units.count)
                same = np.array_equal(index, np.arange(factor.size))
                shape = traced.graph.shapes[var]
                slots.append(
                    Slot((aspect, name), 0, None, rows, shape, units, None if same else index)
                )
                states += [int(bounds.get(name) or FIRST_COUNTS)] * (rows[1] - rows[0])
            if slots:
                blocks.append(_Block(factor, domain, tuple(slots), tuple(sources), tuple(states)))
    return blocks


class Plan:
    """The integrators for one choice of terms and of rule.

    Parameters
    ----------
    roles
        Which terms make up the integrand.
    tol
        Decides only which kind of rule is used; None for the default.
    averaged
        The arrays whose means will be wanted.
    """

    def __init__(
        self,
        table: TermTable,
        roles: Collection[Role],
        rule: GaussHermite | None,
        tol: float | None,
        averaged: Sequence[Var] = (),
    ) -> None:
        self._table, self._fixed, self._tol, self._averaged = table, rule, tol, averaged
        chain = chain_of(table, rule)
        self._graph, self._blocks = table.graph.copy(), _blocks(table, chain)
        self._terms = table.numbers(roles)
        self._density = [table.terms[i].var for i in self._terms]
        self._joint = not chain and self._is_joint(Role.DATA in roles)
        self.slots = tuple(
            replace(slot, depth=0 if self._joint else i, factor=i if self._joint else None)
            for i, block in enumerate(self._blocks)
            for slot in block.slots
        )
        self._states = chain and ChainPlan(table, chain, self.slots, self._terms, rule, averaged)
        self.integrators = (self._joint_integrator(),) if self._joint else self._chain()

    @cached_property
    def _reverse_only(self) -> bool:
        return self._placed(self._terms).function.inner.reverse_only

    def _degree(self, blocks: Sequence[_Block], arrays: Sequence[Var]) -> float:
        marks = self._table.traced.vars
        found = degrees(self._graph, [marks[slot.key] for block in blocks for slot in block.slots])
        return max((found.get(var, 0) for var in arrays), default=0)

    @property
    def is_gaussian(self) -> bool:
        """Whether the effects' law is Gaussian, or is taken to be by Laplace's method."""
        laplace = self._fixed is not None and self._fixed.n == 1
        real = all(block.domain is _Domain.REAL for block in self._blocks)
        return real and (laplace or self._degree(self._blocks, self._density) <= 2)

    def _is_joint(self, with_data: bool) -> bool:
        """Decide whether several factors are taken together, rather than one inside another."""
        blocks, grouping = self._blocks, self._table.grouping
        if len(grouping.factors) == 1 or (grouping.crossed and not with_data):
            return False
        continuous = all(block.domain is _Domain.REAL for block in blocks)
        if continuous and self._degree(blocks, self._density) <= 2:
            few = all(block.dim <= _FEW_EFFECTS for block in blocks)
            return grouping.crossed or not few or self._degree(blocks, self._averaged) <= 1
        if continuous and self._fixed is not None and self._fixed.n == 1:
            return True
        if grouping.crossed:
            largest = max(grouping.factors, key=lambda factor: factor.size)
            raise AccuracyError(
                f"The effects {list(self._table.units)} are crossed and the model is not "
                "Gaussian, so no rule reaches a tolerance. Either name one factor alone, best "
                f"{list(largest.sites)}, and sample the rest with remarg.nuts, or, for continuous "
                "effects, accept the approximation of rule=remarg.Laplace()."
            )
        return False

    def _laplace(self, blocks: Sequence[_Block], nodes: int, **fields: Any) -> LaplaceMethod:
        quadratic = self._degree(blocks, self._density) <= 2
        one_factor = ExactGaussian if quadratic else FixedHermite if nodes > 1 else LaplaceMethod
        fields |= {"budget": 1 if quadratic else nodes, "reverse_only": self._reverse_only}
        method = SeveralFactors if self._joint else one_factor
        integrator = method(quadratic=quadratic, points=None, **fields)
        if not self._averaged:
            return integrator
        linear = self._degree(blocks, self._averaged) <= 1
        return replace(integrator, points=normal_points(integrator.normals, linear))

    def _joint_integrator(self) -> LaplaceMethod:
        size, dims = self._table.subjects, [block.dim for block in self._blocks]
        design = Design.of(dims, [block.factor.subject for block in self._blocks], size)
        fields = {"size": size, "dim": sum(dims), "parent": None, "share": 1.0, "design": design}
        return self._laplace(self._blocks, 1, **fields)

    def _chain(self) -> tuple[Integrator, ...]:
        integrators: list[Integrator] = []
        share: Any = 1.0
        refined = sum(block.domain in (_Domain.COUNT, _Domain.REAL) for block in self._blocks)
        refined += bool(self._states and self._states.is_refined)
        for depth, block in enumerate(self._blocks):
            factor, parent = block.factor, None
            if depth and factor is not self._blocks[depth - 1].factor:
                # Crossed factors are independent under the prior, so any parent will do.
                parent = np.zeros(factor.size, np.int32) if factor.parent is None else factor.parent
                share = (
                    share / np.maximum(np.bincount(parent, minlength=integrators[-1].size), 1)
                )[parent]
            fields = {"size": factor.size, "dim": block.dim, "parent": parent}
            integrators.append(
                self._integrator(block, refined > 1, {**fields, "share": share / max(refined, 1)})
            )
        return tuple(integrators)

    def _integrator(self, block: _Block, nested: bool, fields: dict[str, Any]) -> Integrator:
        last, dim, cut = block is self._blocks[-1], block.dim, _NESTED_CUT if nested else 1
        if self._states and last:
            return self._states.integrator(fields)
        if block.domain is not _Domain.REAL:
            if prod(block.states) > MOST_STATES:
                raise StructureError(
                    f"The discrete effects {list(block.sites)} have {prod(block.states):,} joint "
                    f"states per subject, and the limit is {MOST_STATES:,}. If they are "
                    "independent given the subject, declare them in a plate of their own; "
                    "otherwise use fewer."
                )
            kind = Count if block.domain is _Domain.COUNT else Finite
            return kind(budget=_MOST_COUNTS // cut, states=block.states, **fields)
        if self._fixed is not None and not last:
            raise StructureError(
                f"rule={self._fixed} cannot be used for {list(block.sites)}, because other effects "
                "are nested in them. Leave `rule` out, or use remarg.Laplace() if all are "
                "continuous."
            )
        simple = dim > _FEW_EFFECTS or self._degree([block], self._averaged) <= 1
        if last and (self._fixed or (simple and self._degree([block], self._density) <= 2)):
            return self._laplace([block], self._fixed.n if self._fixed else 1, **fields)
        if dim > MOST_EFFECTS:
            raise AccuracyError(
                f"Each subject has {dim} continuous effects in {list(block.sites)} and the model "
                f"is not Gaussian; the limit is {MOST_EFFECTS}. Use fewer, or accept "
                "rule=remarg.Laplace()."
            )
        fields["reverse_only"] = self._reverse_only
        fields["joint_dim"] = sum(b.dim for b in self._blocks if b.domain is _Domain.REAL)
        sources = [self._table.traced.vars[slot.key] for slot in block.slots]
        fields["concave"] = last and is_concave(self._graph, sources, self._density)
        loose = self._tol is None or self._tol >= _LEAST_SOBOL_TOL
        if dim > (_FEW_EFFECTS if loose else _MOST_PRODUCT_EFFECTS):
            return Sobol(budget=_MOST_NESTED_POINTS if nested else _MOST_NODES, **fields)
        return Quadrature(budget=_MOST_NODES_BY_DIM.get(dim, _MOST_NODES) // cut, **fields)

    def placed(self, outputs: Mapping[Any, Var]) -> Placed:
        """Return any of the model's arrays as a function of these integrators' points."""
        late = {slot.key: self._table.traced.vars[slot.key] for slot in self.slots}
        return Placed(function.hoist(self._graph, self._table.inputs, late, outputs), self.slots)

    def _placed(self, terms: Sequence[int]) -> Placed:
        return self.placed({i: self._table.terms[i].var for i in terms})

    def _contributions(self, term: int) -> list[tuple[Contribution, Var]]:
        """Give each element to the last integrator of the innermost factor that it touches."""
        owners = [block.factor.owners[term] for block in self._blocks]
        var = self._table.terms[term].var
        if self._joint:
            flat = tuple(None if owner is None else owner.ravel() for owner in owners)
            summation = Summation.of(self._table.owners[term], self.integrators[0].size)
            return (
                [(Contribution(term, 0, summation, flat), var)]
                if self._table.terms[term].units
                else []
            )
        outermost = self._blocks[0].factor
        if not self._table.grouping.crossed and self._table.terms[term].units:
            pairs = zip(self._blocks, owners, strict=True)
            owners = [self._table.owners[term] if b.factor is outermost else o for b, o in pairs]
        if self._states:
            owners[-1] = self._states.owners(term)
        contributions, taken = [], np.False_
        for depth, owner in reversed(list(enumerate(owners))):
            if owner is not None and ((owner >= 0) & ~taken).any():
                own, size = np.where(taken, -1, owner), self.integrators[depth].size
                by_step = self._blocks[depth].domain is _Domain.CHAIN
                folded = None if by_step else sum_ahead(self._graph, var, own, size)
                summation = Summation.of(own if folded is None else np.arange(size), size)
                contributions.append(
                    (Contribution(term, depth, summation), var if folded is None else folded)
                )
                taken = taken | (owner >= 0)
        return contributions

    def _absent(self) -> list[AbsentCoordinates]:
        found = []
        for i, block in enumerate(self._blocks):
            absent = np.ones((block.dim, block.factor.size), bool)
            for slot in block.slots:
                absent[slice(*slot.rows), slice(None) if slot.index is None else slot.index] = False
            absent[:, block.factor.size - block.factor.idle :] = True
            if absent.any():
                depth, factor = (0, i) if self._joint else (i, None)
                owner = block.factor.subject if self._joint else np.arange(block.factor.size)
                found.append(
                    AbsentCoordinates(
                        depth, factor, absent, Summation.of(owner, self.integrators[depth].size)
                    )
                )
        return found

    def integrand(self, terms: Sequence[int] | None = None) -> Integrand:
        """Return the sum of the plan's own terms, or of others, over these integrators."""
        terms = self._terms if terms is None else terms
        found = [pair for term in terms for pair in self._contributions(term)]
        contributions = tuple(each for each, _ in found)
        placed = self.placed({each.key: var for each, var in found})
        fields = (placed, self.integrators, contributions, tuple(self._absent()))
        if self._states:
            return on_device(ChainIntegrand(*fields, self._states.by_step(terms)))
        return on_device(Integrand(*fields))

    def readout(self, terms: Sequence[int]) -> Readout:
        """Return some of the model's arrays as functions of these integrators' points."""

        def units(block: _Block) -> Mapping[int, np.ndarray]:
            if self._states and block.domain is _Domain.CHAIN:
                return {i: self._states.cells(i) for i in terms}
            shapes = {i: self._graph.shapes[self._table.terms[i].var] for i in terms}
            owners = {i: block.factor.owners[i] for i in terms}
            # An element with no unit here is constant, so any unit's weights average it rightly.
            return {
                i: np.zeros(shapes[i], np.int32) if owner is None else np.maximum(owner, 0)
                for i, owner in owners.items()
            }

        owners = tuple(dict(units(block)) for block in self._blocks[: len(self.integrators)])
        return on_device(Readout(self._placed(terms), owners))
