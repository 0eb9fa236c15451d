"""A model on its data, with the factorisation proved and every term given to a subject."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from remarg.model import checks
from remarg.model.naming import Naming
from remarg.model.tracing import Traced
from remarg.program.graph import Var
from remarg.structure import faults
from remarg.structure.bystanders import nominal_owners
from remarg.structure.grouping import Grouping, follow, group
from remarg.structure.units import Claim, Proof, Term, Units


@dataclass(frozen=True)
class Proved:
    """The terms of a model, and how they fall into subjects.

    A term's role is "data" for the likelihood, "prior" for the density of an effect's
    coordinates, "peak" for the density whose maximum is its mode, "density" for the density of its
    value, and "value", "code" or "target" for an array that is no density at all.

    Attributes
    ----------
    owners
        For each term, the subject of each element, or -1.
    """

    traced: Traced
    units: Mapping[str, Units]
    terms: Sequence[Term]
    grouping: Grouping
    owners: Sequence[np.ndarray]

    @property
    def inputs(self) -> dict[str, Var]:
        """The variables that `params` supplies."""
        names = self.traced.named("parameter", "param")
        given = {f"given {name}": var for name, var in self.traced.select("given", names).items()}
        return self.traced.select("value", names) | given

    def numbers(self, roles: Collection[str]) -> list[int]:
        return [i for i, term in enumerate(self.terms) if term.role in roles]


def _sums(traced: Traced, targets: Collection[str]) -> list[tuple[str, str, Var]]:
    effects = traced.named("effect")
    dependent = [name for name in traced.named("parameter") if traced.varies("prior", name)]
    sums = {
        "data": traced.select("data", traced.sites) | traced.select("prior", dependent),
        "prior": traced.select("prior", effects),
        "peak": traced.select("prior", effects) | traced.select("peak", effects),
        "density": traced.select("density", effects),
        "value": traced.select("value", [*effects, *traced.choices.aliases]),
        "code": traced.select("code", effects),
        "target": traced.select("value", targets),
    }
    return [(name, role, var) for role, found in sums.items() for name, var in found.items()]


def _claims(traced: Traced, naming: Naming) -> dict[str, Claim]:
    def label(name: str, axis: int, index: int) -> str:
        return str(naming.labels(name, axis)[index])

    return {
        name: Claim(
            traced.sources(name),
            traced.vars["value", name],
            site.shape,
            site.plates,
            site.batch,
            site.free,
            partial(label, name),
        )
        for name, site in traced.sites.items()
        if site.kind == "effect"
    }


def _attempt(traced: Traced, naming: Naming, targets: Collection[str]) -> Proof:
    sums = _sums(traced, targets)
    checked = {name: var for name, role, var in sums if role in ("data", "prior", "target")}
    faults.repair(traced.graph, checked)
    return Proof(traced.graph, _claims(traced, naming), sums)


def _is_indexed(traced: Traced, name: str) -> bool:
    value = traced.vars["value", name]
    return any(op.name == "gather" and op.inputs[0] == value for op in traced.graph.ops)


def _owners(
    traced: Traced, units: Mapping[str, Units], terms: Sequence[Term], grouping: Grouping
) -> list[np.ndarray]:
    graph, owners, gapped = traced.graph, [], {}
    for number, term in enumerate(terms):
        owner = np.broadcast_to(np.int32(-1), graph.shapes[term.var])
        for factor in grouping.factors if grouping.crossed else grouping.factors[:1]:
            if (unit := factor.owners[number]) is not None:
                owner = (
                    np.maximum(owner, follow(unit, factor.subject)) if grouping.crossed else unit
                )
        owners.append(owner)
        if term.role == "data" and term.units and (traced.counted(term) & (owner < 0)).any():
            gapped[number] = term.var
    if gapped:
        subjects = {
            var: units[name].spread(factor.subject[index].astype(np.int32), graph.shapes[var])
            for factor in grouping.factors
            for name, index in factor.sites.items()
            for var in traced.sources(name)
        }
        nominal = nominal_owners(graph, subjects, list(gapped.values()))
        for number, owner in zip(gapped, nominal, strict=True):
            owners[number] = np.where(owners[number] < 0, owner, owners[number])
    return owners


def prove(traced: Traced, naming: Naming, targets: Collection[str] = ()) -> Proved:
    """Find the subjects, or raise `StructureError`.

    Parameters
    ----------
    targets
        Deterministic sites to be averaged, which must also keep to one subject per element.
    """
    checks.check_sites(traced)
    indexed = {name for name in traced.named("effect") if _is_indexed(traced, name)}
    proof: Any = None
    # A bad index or a coupling may turn out to be multiplied by a known zero.
    with suppress(faults.BadIndex):
        proof = _attempt(traced, naming, targets)
    if proof is None or not proof.is_settled():
        traced = traced.sparse()
        proof = _attempt(traced, naming, targets)
    units = {name: proof.units(name, flat=name not in indexed) for name in traced.named("effect")}
    terms = proof.terms(units)
    checks.check_vectorised(units, terms)

    def label(name: str, unit: int) -> str:
        axes = units[name].axes
        return str(naming.labels(name, axes[0])[unit] if len(axes) == 1 else unit)

    grouping = group(units, terms, label)
    return Proved(traced, units, terms, grouping, _owners(traced, units, terms, grouping))
