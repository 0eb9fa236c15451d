"""A model on its data, with the factorisation proved and every term given to a subject."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any

import numpy as np

from remarg.backend.function import Function, extract
from remarg.frontend import checks
from remarg.frontend.naming import Naming
from remarg.frontend.sites import FITTED, Aspect, Kind
from remarg.frontend.tracing import Traced
from remarg.ir.graph import Graph, Var
from remarg.proof import gaps, indices
from remarg.proof.grouping import Grouping, follow, group, renumbered
from remarg.proof.units import Claim, Proof, Role, Term, Units
from remarg.proof.unreached_rows import along, by_line, imputes, nominal_owners


def flag(name: str) -> str:
    """Return the key of a site's flag, which a null character keeps apart from sites' names."""
    return f"\0given {name}"


@dataclass(frozen=True)
class TermTable:
    """The terms of a model, and how they fall into subjects.

    Attributes
    ----------
    owners
        For each term, the subject whose effects reach each element, or -1.
    attached
        For the observed terms that have any, the subjects of the elements that no effect reaches.
    fillers
        For a deterministic site, the elements that come from masked gaps and so mean nothing.
    by_row
        The site and the axis whose rows are the subjects, if the effects only fill some gaps.
    """

    traced: Traced
    units: Mapping[str, Units]
    terms: Sequence[Term]
    grouping: Grouping
    owners: Sequence[np.ndarray]
    fillers: Mapping[str, np.ndarray] = field(default_factory=dict)
    by_row: tuple[str, int] | None = None
    attached: Mapping[int, np.ndarray] = field(default_factory=dict)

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

    def source_subjects(self) -> dict[Var, np.ndarray]:
        """Return the subject of each element of each variable that is integrated over."""
        return _source_subjects(self.traced, self.units, self.grouping)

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
        return self.traced.select(Aspect.VALUE, self.traced.named(*FITTED)) | self.flags

    def unit_steps(self, names: Iterable[str]) -> Iterator[dict[tuple[Aspect, str], np.ndarray]]:
        """Yield some effects' real coordinates, with each in turn at 1 in every unit."""
        sources = self.traced.select(Aspect.REAL, names)
        shapes = {name: self.traced.graph.shapes[var] for name, var in sources.items()}
        zeros = {(Aspect.REAL, name): np.zeros(shape) for name, shape in shapes.items()}
        for name, shape in shapes.items():
            seen = self.units[name].seen(shape)
            within = [1 if axis in self.units[name].axes else n for axis, n in enumerate(seen)]
            for k in range(prod(within)):
                step = np.reshape(np.arange(prod(within)) == k, within).astype(float)
                yield zeros | {(Aspect.REAL, name): np.broadcast_to(step, seen).reshape(shape)}

    def numbers(self, roles: Collection[Role]) -> list[int]:
        return [i for i, term in enumerate(self.terms) if term.role in roles]


def _sums(traced: Traced, targets: Collection[str]) -> list[tuple[str, Role, Var]]:
    effects = traced.named(Kind.EFFECT)
    dependent = [
        name
        for name in traced.named(Kind.PARAMETER, Kind.FIXED)
        if traced.varies(Aspect.PRIOR, name)
    ]
    sums = {
        Role.DATA: traced.select(Aspect.DATA, traced.sites)
        | traced.select(Aspect.PRIOR, dependent),
        Role.PRIOR: traced.select(Aspect.PRIOR, effects),
        Role.PEAK: traced.select(Aspect.PRIOR, effects) | traced.select(Aspect.PEAK, effects),
        Role.DENSITY: traced.select(Aspect.DENSITY, effects),
        Role.VALUE: traced.select(Aspect.VALUE, [*effects, *traced.choices.aliases]),
        Role.CODE: traced.select(Aspect.CODE, effects),
        Role.TARGET: traced.select(Aspect.VALUE, targets),
    }
    return [(name, role, var) for role, found in sums.items() for name, var in found.items()]


def _claims(traced: Traced, naming: Naming) -> dict[str, Claim]:
    def label(name: str, axis: int, index: int) -> str:
        return str(naming.labels(name, axis)[index])

    return {
        name: Claim(
            traced.sources(name),
            traced.vars[Aspect.VALUE, name],
            site.shape,
            site.plates,
            site.batch,
            site.free,
            partial(label, name),
        )
        for name, site in traced.sites.items()
        if site.kind == Kind.EFFECT
    }


def _densities(traced: Traced, targets: Collection[str]) -> list[tuple[str, Var]]:
    """Return by site the arrays that no fault in the data may reach."""
    found = [traced.select(what, traced.sites) for what in (Aspect.DATA, Aspect.PRIOR)]
    return [
        pair for some in (*found, traced.select(Aspect.VALUE, targets)) for pair in some.items()
    ]


def _attempt(
    traced: Traced, naming: Naming, targets: Collection[str]
) -> tuple[Proof, dict[str, np.ndarray]]:
    densities, derived = (
        _densities(traced, targets),
        traced.select(Aspect.VALUE, traced.named(Kind.DETERMINISTIC)),
    )
    fillers = gaps.repair(traced.graph, densities, derived)
    indices.trust(traced.graph, [var for _, var in densities])
    return Proof(traced.graph, _claims(traced, naming), _sums(traced, targets)), fillers


def _check_indices(traced: Traced, targets: Collection[str]) -> dict[str, np.ndarray]:
    codes, last = traced.select(Aspect.CODE, traced.named(Kind.EFFECT)), {}
    for name, var in codes.items():
        if (states := traced.known(Aspect.STATES, name)) is not None:
            last[var] = int(states) - 1
    derived = traced.select(Aspect.VALUE, traced.named(Kind.DETERMINISTIC))
    return indices.check(traced.graph, _densities(traced, targets), derived, last)


def _is_indexed(traced: Traced, name: str) -> bool:
    value = traced.vars[Aspect.VALUE, name]
    return any(op.name == "gather" and op.inputs[0] == value for op in traced.graph.ops)


def _source_subjects(
    traced: Traced, units: Mapping[str, Units], grouping: Grouping
) -> dict[Var, np.ndarray]:
    return {
        var: units[name].spread(factor.subject[index].astype(np.int32), traced.graph.shapes[var])
        for factor in grouping.factors
        for name, index in factor.sites.items()
        for var in traced.sources(name)
    }


def _reached_owners(traced: Traced, terms: Sequence[Term], grouping: Grouping) -> list[np.ndarray]:
    """Return the subject whose effects reach each element of each term, or -1."""
    owners = []
    for number, term in enumerate(terms):
        owner = np.broadcast_to(np.int32(-1), traced.graph.shapes[term.var])
        for factor in grouping.factors if grouping.crossed else grouping.factors[:1]:
            if (unit := factor.owners[number]) is not None:
                owner = (
                    np.maximum(owner, follow(unit, factor.subject)) if grouping.crossed else unit
                )
        owners.append(owner)
    return owners


def _imputed_axis(traced: Traced, term: Term, owner: np.ndarray, count: int) -> int | None:
    """Return the axis of a term's rows, if each subject is one row with a gap that it fills."""
    for axis, size in enumerate(owner.shape):
        lines = by_line(owner, axis) if size > count else None
        if lines is not None and np.array_equal(np.sort(lines[lines >= 0]), np.arange(count)):
            return axis if imputes(traced.graph, term.var) else None
    return None


def _with_owners(
    traced: Traced,
    units: Mapping[str, Units],
    terms: Sequence[Term],
    grouping: Grouping,
    declared: Collection[str],
) -> tuple[Grouping, list[np.ndarray], tuple[str, int] | None]:
    """Give a subject to the rows that no effect reaches, in the sites where some do."""
    owners = _reached_owners(traced, terms, grouping)
    gapped = [
        i
        for i, term in enumerate(terms)
        if term.role == Role.DATA and term.units and (traced.counted(term) & (owners[i] < 0)).any()
    ]
    count = grouping.subjects
    axes = {
        i: _imputed_axis(traced, terms[i], owners[i], count) for i in gapped if not grouping.crossed
    }
    lines = {i: by_line(owners[i], axis) for i, axis in axes.items() if axis is not None}
    by_row = None
    if lines:  # a row with nothing to impute is a subject like the others
        first, *_ = lines
        pattern = lines[first]
        assert pattern is not None
        numbering = np.argsort(pattern)[len(pattern) - count :].astype(np.int32)
        grouping, by_row = (
            renumbered(grouping, numbering, len(pattern)),
            (terms[first].site, axes[first] or 0),
        )
        owners = _reached_owners(traced, terms, grouping)
        for i in [i for i in lines if np.array_equal(lines[i], pattern)]:  # type: ignore[arg-type]
            rows = along(np.arange(len(pattern), dtype=np.int32), axes[i] or 0, owners[i].ndim)
            owners[i] = np.where(traced.counted(terms[i]), rows, -1)
            gapped.remove(i)
    gapped = [i for i in gapped if terms[i].site not in declared]
    sources = _source_subjects(traced, units, grouping) if gapped else {}
    written = nominal_owners(traced.graph, sources, [terms[i].var for i in gapped])
    for i, owner in zip(gapped, written, strict=True):
        owners[i] = np.where(owners[i] < 0, owner, owners[i])
    return grouping, owners, by_row


def prove(
    traced: Traced, naming: Naming, targets: Collection[str] = (), declared: Collection[str] = ()
) -> TermTable:
    """Find the subjects, or raise `StructureError`.

    Parameters
    ----------
    targets
        Deterministic sites to be averaged, which must also keep to one subject per element.
    declared
        The sites whose rows have subjects from the user.
    """
    checks.check_sites(traced)
    spoilt = _check_indices(traced, targets)
    indexed = {name for name in traced.named(Kind.EFFECT) if _is_indexed(traced, name)}
    proof, fillers = _attempt(traced, naming, targets)
    if not proof.is_settled():  # a coupling may turn out to be multiplied by a known zero
        traced = traced.sparse()
        proof, fillers = _attempt(traced, naming, targets)
    fillers |= {name: where | fillers.get(name, False) for name, where in spoilt.items()}
    units = {
        name: proof.units(name, flat=name not in indexed) for name in traced.named(Kind.EFFECT)
    }
    terms = proof.terms(units)
    checks.check_vectorised(traced, units, terms)

    def label(name: str, unit: int) -> str:
        axes = units[name].axes
        return str(naming.labels(name, axes[0])[unit] if len(axes) == 1 else unit)

    grouping, owners, by_row = _with_owners(
        traced, units, terms, group(units, terms, label), declared
    )
    return TermTable(traced, units, terms, grouping, owners, fillers, by_row)
