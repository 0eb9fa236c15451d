"""The proof that a likelihood factorises, run on a traced model.

`prove` checks the data, finds the units and how they group, and gives every term an owner. It
returns the `TermTable`, or says what couples the subjects.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from remarg.frontend import checks
from remarg.frontend.naming import Naming
from remarg.frontend.sites import Aspect, Kind
from remarg.frontend.traced import Traced
from remarg.ir.graph import Var
from remarg.proof import gaps, indices
from remarg.proof.grouping import Grouping, follow, group, renumbered
from remarg.proof.units import Claim, Proof, Role, Term
from remarg.proof.unreached_rows import along, by_line, imputes, nominal_owners
from remarg.terms.find_chain import with_chain
from remarg.terms.table import Fillers, TermTable


def _sums(traced: Traced, targets: Collection[str]) -> list[tuple[str, Role, Var]]:
    """Return the arrays that the proof splits into terms, each with its site and its role."""
    effects, latent = traced.named(Kind.EFFECT), traced.named(Kind.PARAMETER, Kind.FIXED)
    # A prior that depends on an effect stays inside the integral, as the data do.
    inside = traced.select(Aspect.PRIOR, (n for n in latent if traced.varies(Aspect.PRIOR, n)))
    sums = {
        Role.DATA: traced.select(Aspect.DATA, traced.sites) | inside,
        Role.PRIOR: traced.select(Aspect.PRIOR, effects),
        Role.PEAK: traced.select(Aspect.PRIOR, effects) | traced.select(Aspect.PEAK, effects),
        Role.DENSITY: traced.select(Aspect.DENSITY, effects),
        Role.VALUE: traced.select(Aspect.VALUE, [*effects, *traced.choices.aliases]),
        Role.CODE: traced.select(Aspect.CODE, effects),
        Role.TARGET: traced.select(Aspect.VALUE, targets),
    }
    return [(name, role, var) for role, found in sums.items() for name, var in found.items()]


def _claims(traced: Traced, naming: Naming) -> dict[str, Claim]:
    """Return what the declaration of each effect says about its units."""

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
            site.scan is not None,
            site.is_discrete,
        )
        for name, site in traced.sites.items()
        if site.kind == Kind.EFFECT
    }


def _densities(traced: Traced, targets: Collection[str]) -> list[tuple[str, Var]]:
    """Return by site the arrays that no fault in the data may reach."""
    data, priors = (traced.select(what, traced.sites) for what in (Aspect.DATA, Aspect.PRIOR))
    priors |= traced.select(Aspect.NEEDED_PRIOR, traced.sites)
    return [*data.items(), *priors.items(), *traced.select(Aspect.VALUE, targets).items()]


def _attempt(traced: Traced, naming: Naming, targets: Collection[str]) -> tuple[Proof, Fillers]:
    """Keep the gaps in the data from reaching any density, and follow the effects to the terms."""
    densities = _densities(traced, targets)
    fillers = gaps.repair(traced.graph, densities, traced.values_of(Kind.DETERMINISTIC))
    indices.trust(traced.graph, [var for _, var in densities])
    return Proof(traced.graph, _claims(traced, naming), _sums(traced, targets)), fillers


def _check_indices(traced: Traced, targets: Collection[str]) -> Fillers:
    """Refuse an index out of range that reaches a density, and return where else one reaches."""
    last_codes = {}
    for name, var in traced.select(Aspect.CODE, traced.sites).items():
        if (states := traced.known(Aspect.STATES, name)) is not None:
            last_codes[var] = int(states) - 1
    derived = traced.values_of(Kind.DETERMINISTIC)
    return indices.check(traced.graph, _densities(traced, targets), derived, last_codes)


def _reached_owners(traced: Traced, terms: Sequence[Term], grouping: Grouping) -> list[np.ndarray]:
    """Return the subject whose effects reach each element of each term, or -1."""
    owners = []
    for number, term in enumerate(terms):
        owner = np.broadcast_to(np.int32(-1), traced.graph.shapes[term.var])
        for factor in grouping.factors if grouping.crossed else grouping.factors[:1]:
            unit = factor.owners[number]
            if unit is not None and grouping.crossed:
                owner = np.maximum(owner, follow(unit, factor.subject))
            elif unit is not None:  # the outermost units are the subjects
                owner = unit
        owners.append(owner)
    return owners


def _gapped(table: TermTable) -> Iterator[int]:
    """Yield the observed terms in which effects reach some rows, and miss others that count."""
    for i in table.numbers([Role.DATA]):
        term = table.terms[i]
        if term.units and (table.traced.counted(term) & (table.owners[i] < 0)).any():
            yield i


def _imputed_rows(table: TermTable, term: int) -> tuple[int, np.ndarray] | None:
    """Return a term's axis of rows and their subjects, if each subject fills a gap in one row."""
    owner, count = table.owners[term], table.subjects
    for axis, size in enumerate(owner.shape):
        lines = by_line(owner, axis) if size > count else None
        if lines is not None and np.array_equal(np.sort(lines[lines >= 0]), np.arange(count)):
            return (axis, lines) if imputes(table.graph, table.terms[term].var) else None
    return None


def _with_rows_as_subjects(table: TermTable) -> TermTable:
    """Where the effects only impute, make a row with nothing to impute a subject like the rest."""
    imputed = {i: found for i in _gapped(table) if (found := _imputed_rows(table, i))}
    if not imputed:
        return table
    first, (first_axis, pattern) = next(iter(imputed.items()))
    rows = np.arange(len(pattern), dtype=np.int32)
    row_of_subject = rows[np.argsort(pattern)[len(rows) - table.subjects :]]
    grouping = renumbered(table.grouping, row_of_subject, len(rows))
    owners = _reached_owners(table.traced, table.terms, grouping)
    for i, (axis, lines) in imputed.items():
        if np.array_equal(lines, pattern):
            counted = table.traced.counted(table.terms[i])
            owners[i] = np.where(counted, along(rows, axis, counted.ndim), -1)
    by_row = (table.terms[first].site, first_axis)
    return replace(table, grouping=grouping, owners=owners, by_row=by_row)


def _with_nominal_owners(table: TermTable, declared: Collection[str]) -> TermTable:
    """Give a row that no effect reaches to the subject in whose terms it is written."""
    gapped = [i for i in _gapped(table) if table.terms[i].site not in declared]
    sources, owners = table.source_subjects() if gapped else {}, list(table.owners)
    written = nominal_owners(table.graph, sources, [table.terms[i].var for i in gapped])
    for i, owner in zip(gapped, written, strict=True):
        owners[i] = np.where(owners[i] < 0, owner, owners[i])
    return replace(table, owners=owners)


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
    gathered = {op.inputs[0] for op in traced.graph.ops if op.name == "gather"}
    # An effect that is never indexed may hold several entries for each subject in a flat vector.
    flat = {name: var not in gathered for name, var in traced.values_of(Kind.EFFECT).items()}
    proof, fillers = _attempt(traced, naming, targets)
    if not proof.is_separable():  # a coupling may turn out to be multiplied by a known zero
        traced = traced.sparse()
        proof, fillers = _attempt(traced, naming, targets)
    fillers |= {name: where | fillers.get(name, False) for name, where in spoilt.items()}
    units = {name: proof.units(name, flat=flat[name]) for name in flat}
    terms = proof.terms(units)
    checks.check_vectorised(traced, units, terms)

    def label(name: str, unit: int) -> str:
        axes = units[name].axes
        return str(naming.labels(name, axes[0])[unit] if len(axes) == 1 else unit)

    grouping = group(units, terms, label)
    owners = _reached_owners(traced, terms, grouping)
    table = TermTable(traced, units, terms, grouping, owners, fillers)
    table = table if grouping.crossed else _with_rows_as_subjects(table)
    return with_chain(_with_nominal_owners(table, declared))
