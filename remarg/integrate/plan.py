"""The choice of integrators for a table of terms, and the integrand that they see.

Each factor's coordinates fall into blocks by their domain: counts, finite codes and reals. The
blocks get one integrator each, nested in order, unless one joint integrator can take them all.
In a crossed design one integrator takes the smaller factors, and the largest is nested in it.
Only this module and `chain_plan.py` name the integrators' classes.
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
from remarg.integrate.crossed import INNER_SHARE, Crossed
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
from remarg.integrate.small_rules import AboutCount, AboutMode, AllStates, SmallRule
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


def largest_factor(table: TermTable) -> Factor:
    """Return the factor with the most coordinates, among those with discrete ones if any has."""
    blocks = _blocks(table, None)

    def rank(factor: Factor) -> tuple[bool, int]:
        own = [block for block in blocks if block.factor is factor]
        discrete = any(block.domain is not _Domain.REAL for block in own)
        return discrete, factor.size * sum(block.dim for block in own)

    return max(table.grouping.factors, key=rank)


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
        self._crossed = table.grouping.crossed and Role.DATA in roles and not self._joint
        # How many blocks, from the first, are the factors of one integrator.
        self._together = len(self._blocks) if self._joint else 0
        if self._crossed:
            inner = largest_factor(table)
            self._blocks.sort(key=lambda block: block.factor is inner)
            self._together = sum(block.factor is not inner for block in self._blocks)
        self.slots = tuple(
            replace(slot, depth=self._depth(i), factor=i if i < self._together else None)
            for i, block in enumerate(self._blocks)
            for slot in block.slots
        )
        self._states = chain and ChainPlan(table, chain, self.slots, self._terms, rule, averaged)
        if self._crossed:
            self.integrators = self._crossed_chain()
        else:
            self.integrators = (self._joint_integrator(),) if self._joint else self._chain()

    def _depth(self, block: int) -> int:
        """Return the place in the chain of a block's integrator."""
        return max(block - max(self._together - 1, 0), 0)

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
        return continuous and self._fixed is not None and self._fixed.n == 1

    def _check_crossed(self) -> None:
        """Refuse the crossed models for which there is no integrator."""
        sites, inner = list(self._table.units), self._blocks[-1].factor
        alone = (
            f"name one factor alone, best {list(inner.sites)}, and sample the rest with remarg.nuts"
        )
        if self._fixed is not None:
            raise StructureError(
                f"rule={self._fixed} cannot be used for the crossed effects {sites}. Leave `rule` "
                "out, or use remarg.Laplace() if all are continuous."
            )
        if self._reverse_only:
            raise StructureError(
                f"The effects {sites} are crossed, which needs forward-mode derivatives, and a "
                f"step of the model, such as an ODE solver, has none. Instead, {alone}."
            )
        for block in self._blocks:
            if block.factor is not inner and block.domain is not _Domain.REAL:
                raise StructureError(
                    f"The effects {list(block.sites)} and {list(inner.sites)} are crossed, and "
                    "both are discrete or have a prior with a kink or several components. Only one "
                    "factor may: give the others smooth, continuous priors."
                )
            if block.factor is inner and block.dim > _MOST_PRODUCT_EFFECTS:
                raise AccuracyError(
                    f"The largest of the crossed factors has {block.dim} effects per level in "
                    f"{list(block.sites)}, and the limit is {_MOST_PRODUCT_EFFECTS}. Either "
                    f"{alone}, or accept the approximation of rule=remarg.Laplace()."
                )

    def _crossed_chain(self) -> tuple[Integrator, ...]:
        self._check_crossed()
        outer, inner = self._blocks[: self._together], self._blocks[self._together :]
        factor, size = inner[0].factor, self._table.subjects
        rows = sum(map(self._graph.size, self._density))
        small = SmallRule.of(list(map(self._small_rule, inner)), list(factor.sites), rows)
        dims = [*(block.dim for block in outer), small.features.shape[1]]
        subjects = [*(block.factor.subject for block in outer), factor.subject]
        sources = [self._table.traced.vars[slot.key] for slot in self.slots]
        real = all(block.domain is _Domain.REAL for block in inner)
        terms = [self._table.terms[i] for i in self._table.numbers([Role.PRIOR])]
        priors = [term.var for term in terms if term.site not in factor.sites]
        first = Crossed.of(
            Design.of(dims, subjects, size, len(outer)),
            small,
            rows,
            default_tol=self._tol is None,
            concave=real and is_concave(self._graph, sources, self._density),
            heavy_tails=not is_concave(self._graph, sources, priors),
        )
        share = (first.share / np.maximum(np.bincount(factor.subject, minlength=size), 1))[
            factor.subject
        ]
        fields = {"size": factor.size, "share": INNER_SHARE * share / len(inner)}
        parents = [factor.subject, *[None] * (len(inner) - 1)]
        integrators: list[Integrator] = [first]
        for block, parent in zip(inner, parents, strict=True):
            own = {"dim": block.dim, "parent": parent}
            integrators.append(self._integrator(block, True, fields | own))
        return tuple(integrators)

    def _small_rule(self, block: _Block) -> AllStates | AboutCount | AboutMode:
        if block.domain is _Domain.REAL:
            return AboutMode(block.dim)
        return AllStates(block.states) if block.domain is _Domain.FINITE else AboutCount(block.dim)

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
        main = int(np.argmax([block.dim * block.factor.size for block in self._blocks]))
        design = Design.of(dims, [block.factor.subject for block in self._blocks], size, main)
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
        if self._crossed:  # the importance points multiply its nodes as several coordinates would
            fields["joint_dim"] += _FEW_EFFECTS
        sources = [self._table.traced.vars[slot.key] for slot in block.slots]
        fields["concave"] = last and is_concave(self._graph, sources, self._density)
        # The units of a crossed block share one tolerance, which leaves each a tight one.
        loose = not self._crossed and (self._tol is None or self._tol >= _LEAST_SOBOL_TOL)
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
        flat: tuple[np.ndarray | None, ...] = ()
        if self._together:
            flat = tuple(None if o is None else o.ravel() for o in owners[: self._together + 1])
        if self._crossed:
            owners = [self._table.owners[term], *owners[self._together :]]
        if self._joint:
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
                as_it_is = self._crossed or self._blocks[depth].domain is _Domain.CHAIN
                folded = None if as_it_is else sum_ahead(self._graph, var, own, size)
                summation = Summation.of(own if folded is None else np.arange(size), size)
                contributions.append(
                    (Contribution(term, depth, summation, flat), var if folded is None else folded)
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
                depth, factor = self._depth(i), i if i < self._together else None
                owner = np.arange(block.factor.size) if factor is None else block.factor.subject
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
        if self._crossed:
            subjects = {i: np.maximum(self._table.owners[i], 0) for i in terms}
            owners = (subjects, *(dict(units(block)) for block in self._blocks[self._together :]))
        return on_device(Readout(self._placed(terms), owners))
