"""Arrange a proved model's effects into stages, and choose a rule for each."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from remarg.errors import AccuracyError, StructureError
from remarg.model.folding import fold
from remarg.model.integrand import Filler, Integrand, Placed, Readout, Share, Slot
from remarg.model.proved import Proved
from remarg.model.summation import Summation
from remarg.program import function
from remarg.program.graph import Var
from remarg.quadrature.bordered import Design
from remarg.quadrature.continuous import Quadrature
from remarg.quadrature.discrete import FIRST_COUNTS, Count, Finite
from remarg.quadrature.laplace import Joint, normal_points
from remarg.quadrature.rules import GaussHermite
from remarg.quadrature.sobol import Sobol
from remarg.quadrature.task import Stage
from remarg.structure.concavity import is_concave
from remarg.structure.degree import degrees
from remarg.structure.grouping import Factor

MOST_STATES = 2**16
MOST_EFFECTS = 16  # per unit, unless the integrand is Gaussian
_MOST_NODES = {1: 2**15, 2: 2**17}


@dataclass(frozen=True)
class _Block:
    """One factor's coordinates of one kind: "count", "finite" or "real"."""

    factor: Factor
    kind: str
    slots: tuple[Slot, ...]
    sites: tuple[str, ...]
    states: tuple[int, ...]

    @property
    def dim(self) -> int:
        return self.slots[-1].rows[1]


def _blocks(proved: Proved) -> list[_Block]:
    traced, blocks = proved.traced, []
    for factor in proved.grouping.factors:
        codes = traced.select("code", factor.sites)
        bounds = {name: traced.known("states", name) for name in codes}
        for kind, what, sources in [
            ("count", "code", {name: codes[name] for name in codes if bounds[name] is None}),
            ("finite", "code", {name: codes[name] for name in codes if bounds[name] is not None}),
            ("real", "real", traced.select("real", factor.sites)),
        ]:
            slots = []
            states: list[int] = []
            for name, var in sources.items():
                units, index = proved.units[name], factor.sites[name]
                rows = (len(states), len(states) + traced.graph.size(var) // units.count)
                same = np.array_equal(index, np.arange(factor.size))
                shape = traced.graph.shapes[var]
                slots.append(
                    Slot(f"{what} {name}", 0, None, rows, shape, units, None if same else index)
                )
                states += [int(bounds.get(name) or FIRST_COUNTS)] * (rows[1] - rows[0])
            if slots:
                blocks.append(_Block(factor, kind, tuple(slots), tuple(sources), tuple(states)))
    return blocks


class Layout:
    """The stages for one choice of terms and of rule.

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
        proved: Proved,
        roles: Collection[str],
        rule: GaussHermite | None,
        tol: float | None,
        averaged: Sequence[Var] = (),
    ) -> None:
        self._proved, self._rule, self._tol, self._averaged = proved, rule, tol, averaged
        self._graph, self._blocks = proved.traced.graph.copy(), _blocks(proved)
        self._terms = proved.numbers(roles)
        self._density = [proved.terms[i].var for i in self._terms]
        self._joint = self._is_joint("data" in roles)
        self._slots = tuple(
            replace(slot, depth=0 if self._joint else i, part=i if self._joint else None)
            for i, block in enumerate(self._blocks)
            for slot in block.slots
        )
        self.stages = (self._joint_stage(),) if self._joint else self._chain()

    def _degree(self, blocks: Sequence[_Block], arrays: Sequence[Var]) -> float:
        marks = self._graph.marks
        found = degrees(self._graph, [marks[slot.key] for block in blocks for slot in block.slots])
        return max((found.get(var, 0) for var in arrays), default=0)

    @property
    def is_gaussian(self) -> bool:
        """Whether the effects' law is Gaussian, or is taken to be by Laplace's method."""
        laplace = self._rule is not None and self._rule.n == 1
        real = all(block.kind == "real" for block in self._blocks)
        return real and (laplace or self._degree(self._blocks, self._density) <= 2)

    def _is_joint(self, with_data: bool) -> bool:
        """Decide whether several factors are taken together, rather than one inside another."""
        blocks, grouping = self._blocks, self._proved.grouping
        if len(grouping.factors) == 1 or (grouping.crossed and not with_data):
            return False
        continuous = all(block.kind == "real" for block in blocks)
        if continuous and self._degree(blocks, self._density) <= 2:
            few = all(block.dim <= 3 for block in blocks)
            return grouping.crossed or not few or self._degree(blocks, self._averaged) <= 1
        if continuous and self._rule is not None and self._rule.n == 1:
            return True
        if grouping.crossed:
            largest = max(grouping.factors, key=lambda factor: factor.size)
            raise AccuracyError(
                f"The effects {list(self._proved.units)} are crossed and the model is not "
                "Gaussian, so no rule reaches a tolerance. Either name one factor alone, best "
                f"{list(largest.sites)}, and sample the rest with remarg.nuts, or, for continuous "
                "effects, accept the approximation of rule=remarg.Laplace()."
            )
        return False

    def _laplace(self, blocks: Sequence[_Block], nodes: int, **fields: Any) -> Joint:
        gaussian = self._degree(blocks, self._density) <= 2
        stage = Joint(
            budget=1,
            gaussian=gaussian,
            reverse_only=self._placed(self._terms).function.late.reverse_only,
            nodes=1 if gaussian else nodes,
            **fields,
        )
        if not self._averaged:
            return stage
        linear = self._degree(blocks, self._averaged) <= 1
        return replace(stage, points=normal_points(stage.normals, linear))

    def _joint_stage(self) -> Joint:
        size, dims = self._proved.grouping.subjects, [block.dim for block in self._blocks]
        design = Design.of(dims, [block.factor.subject for block in self._blocks], size)
        fields = {"size": size, "dim": sum(dims), "parent": None, "share": 1.0, "design": design}
        return self._laplace(self._blocks, 1, **fields)

    def _chain(self) -> tuple[Stage, ...]:
        stages: list[Stage] = []
        share: Any = 1.0
        refined = sum(block.kind != "finite" for block in self._blocks)
        for depth, block in enumerate(self._blocks):
            factor, parent = block.factor, None
            if depth and factor is not self._blocks[depth - 1].factor:
                # Crossed factors are independent under the prior, so any parent will do.
                parent = np.zeros(factor.size, np.int32) if factor.parent is None else factor.parent
                share = (share / np.maximum(np.bincount(parent, minlength=stages[-1].size), 1))[
                    parent
                ]
            fields = {"size": factor.size, "dim": block.dim, "parent": parent}
            stages.append(
                self._stage(block, refined > 1, {**fields, "share": share / max(refined, 1)})
            )
        return tuple(stages)

    def _stage(self, block: _Block, nested: bool, fields: dict[str, Any]) -> Stage:
        last, dim = block is self._blocks[-1], block.dim
        if block.kind != "real":
            if prod(block.states) > MOST_STATES:
                raise StructureError(
                    f"The discrete effects {list(block.sites)} have {prod(block.states):,} joint "
                    f"states per subject, and the limit is {MOST_STATES:,}. If they are "
                    "independent given the subject, declare them in a plate of their own; "
                    "otherwise use fewer."
                )
            kind = Count if block.kind == "count" else Finite
            return kind(budget=2**17 if not nested else 2**13, states=block.states, **fields)
        if self._rule is not None and not last:
            raise StructureError(
                f"rule={self._rule} cannot be used for {list(block.sites)}, because other effects "
                "are nested in them. Leave `rule` out, or use remarg.Laplace() if all are "
                "continuous."
            )
        simple = dim > 3 or self._degree([block], self._averaged) <= 1
        if last and (self._rule or (simple and self._degree([block], self._density) <= 2)):
            return self._laplace([block], self._rule.n if self._rule else 1, **fields)
        if dim > MOST_EFFECTS:
            raise AccuracyError(
                f"Each subject has {dim} continuous effects in {list(block.sites)} and the model "
                f"is not Gaussian; the limit is {MOST_EFFECTS}. Use fewer, or accept "
                "rule=remarg.Laplace()."
            )
        fields["reverse_only"] = self._placed(self._terms).function.late.reverse_only
        sources = [self._graph.marks[slot.key] for slot in block.slots]
        fields["concave"] = last and is_concave(self._graph, sources, self._density)
        if dim > 5 or (dim > 3 and (self._tol is None or self._tol >= 1e-4)):
            return Sobol(budget=2**14 if nested else 2**20, **fields)
        return Quadrature(budget=_MOST_NODES.get(dim, 2**20) // (16 if nested else 1), **fields)

    def placed(self, outputs: Mapping[Any, Var]) -> Placed:
        """Return any of the model's arrays as a function of these stages' points."""
        late = {slot.key: self._graph.marks[slot.key] for slot in self._slots}
        return Placed(function.stage(self._graph, self._proved.inputs, late, outputs), self._slots)

    def _placed(self, terms: Sequence[int]) -> Placed:
        return self.placed({i: self._proved.terms[i].var for i in terms})

    def _shares(self, term: int) -> list[tuple[Share, Var]]:
        """Give each element to the last stage of the innermost factor that it touches."""
        owners = [block.factor.owners[term] for block in self._blocks]
        var = self._proved.terms[term].var
        if self._joint:
            flat = tuple(None if owner is None else owner.ravel() for owner in owners)
            summation = Summation.of(self._proved.owners[term], self.stages[0].size)
            return (
                [(Share(term, 0, summation, flat), var)] if self._proved.terms[term].units else []
            )
        outermost = self._blocks[0].factor
        if not self._proved.grouping.crossed and self._proved.terms[term].units:
            pairs = zip(self._blocks, owners, strict=True)
            owners = [self._proved.owners[term] if b.factor is outermost else o for b, o in pairs]
        shares, taken = [], np.False_
        for depth, owner in reversed(list(enumerate(owners))):
            if owner is not None and ((owner >= 0) & ~taken).any():
                own, size = np.where(taken, -1, owner), self.stages[depth].size
                folded = fold(self._graph, var, own, size)
                summation = Summation.of(own if folded is None else np.arange(size), size)
                shares.append((Share(term, depth, summation), var if folded is None else folded))
                taken = taken | (owner >= 0)
        return shares

    def _fillers(self) -> list[Filler]:
        fillers = []
        for i, block in enumerate(self._blocks):
            absent = np.ones((block.dim, block.factor.size), bool)
            for slot in block.slots:
                absent[slice(*slot.rows), slice(None) if slot.index is None else slot.index] = False
            if absent.any():
                depth, part = (0, i) if self._joint else (i, None)
                owner = block.factor.subject if self._joint else np.arange(block.factor.size)
                fillers.append(
                    Filler(depth, part, absent, Summation.of(owner, self.stages[depth].size))
                )
        return fillers

    def integrand(self, terms: Sequence[int] | None = None) -> Integrand:
        """Return the sum of the layout's own terms, or of others, over these stages."""
        terms = self._terms if terms is None else terms
        found = [pair for term in terms for pair in self._shares(term)]
        shares = tuple(share for share, _ in found)
        placed = self.placed({share.key: var for share, var in found})
        return function.on_device(Integrand(placed, self.stages, shares, tuple(self._fillers())))

    def readout(self, terms: Sequence[int]) -> Readout:
        """Return some of the model's arrays as functions of these stages' points."""

        def units(block: _Block) -> Mapping[int, np.ndarray]:
            shapes = {i: self._graph.shapes[self._proved.terms[i].var] for i in terms}
            owners = {i: block.factor.owners[i] for i in terms}
            # An element with no unit here is constant, so any unit's weights average it rightly.
            return {
                i: np.zeros(shapes[i], np.int32) if owner is None else np.maximum(owner, 0)
                for i, owner in owners.items()
            }

        owners = tuple(dict(units(block)) for block in self._blocks[: len(self.stages)])
        return function.on_device(Readout(self._placed(terms), owners))
