"""Merge the sites' units into grouping factors, and find how the factors nest or cross."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from remarg.errors import StructureError
from remarg.proof.gaps import position
from remarg.proof.units import OUTCOME_ROLES, Term, Units

Array = np.ndarray


@dataclass
class Factor:
    """A set of units, each holding at most one unit of each of its sites.

    Attributes
    ----------
    sites
        For each site, the factor's unit that holds each unit of the site.
    owners
        For each term, the unit behind each element, or -1; None if it has none at all.
    parent
        In a nested design, the enclosing unit of the factor before this one.
    subject
        The subject that holds each unit.
    idle
        How many units at the end are padding.
    """

    size: int
    sites: dict[str, Array]
    owners: list[Array | None]
    plates: tuple[str, ...]
    parent: Array | None = None
    subject: Array = field(default_factory=lambda: np.zeros(0, int))
    idle: int = 0

    def used(self, terms: Sequence[int]) -> Array:
        """Tell which units are behind some element of these terms."""
        found = np.zeros(self.size + 1, bool)
        for owner in (self.owners[i] for i in terms if self.owners[i] is not None):
            found[owner] = True
        return found[:-1]


@dataclass(frozen=True)
class Grouping:
    """The factors, outermost first if they nest, and the number of subjects."""

    factors: list[Factor]
    crossed: bool
    subjects: int


def follow(index: Array, table: Array) -> Array:
    """Look up each entry in a table, keeping -1 for none."""
    return np.concatenate([table, [-1]]).astype(np.int32)[index]


def _either(a: Array | None, b: Array | None) -> Array | None:
    return a if b is None else b if a is None else np.where(a < 0, b, a)


def _links(a: Sequence[Array | None], b: Sequence[Array | None]) -> tuple[Array, Array]:
    """Return the pairs of units that meet in a term."""
    pairs = [(x, y) for x, y in zip(a, b, strict=True) if x is not None and y is not None]
    left, right = [np.zeros(0, np.int32)], [np.zeros(0, np.int32)]
    for x, y in pairs:
        both = (x >= 0) & (y >= 0)
        left.append(x[both])
        right.append(y[both])
    return np.concatenate(left), np.concatenate(right)


def _function(keys: Array, values: Array, size: int) -> Array | None:
    """Return each key's value, or -1, or None if some key has two."""
    table = np.full(size, -1, np.int32)
    table[keys] = values
    return table if np.array_equal(table[keys], values) else None


def is_within(inner: Factor, outer: Factor) -> bool:
    """Tell whether each unit of one factor meets at most one unit of another."""
    return _function(*_links(inner.owners, outer.owners), inner.size) is not None


def _adopt(host: Factor, table: Array, lonely: Array) -> Array:
    """Give the host a new unit for each lonely entry of a table into it."""
    table[lonely] = host.size + np.arange(lonely.sum())
    host.size += int(lonely.sum())
    return table


def _try_merge(host: Factor, guest: Factor, linked: bool, data: Sequence[int]) -> bool:
    """Merge two factors whose units pair off, or that no term joins if not `linked`.

    Parameters
    ----------
    data
        The numbers of the observed terms.
    """
    ours, theirs = _links(host.owners, guest.owners)
    table = _function(theirs, ours, guest.size)
    alike = host.size == guest.size and (
        host.plates == guest.plates or not (host.plates and guest.plates)
    )
    if table is None or _function(ours, theirs, host.size) is None:
        return False
    if alike and np.array_equal(ours, theirs):
        table = np.arange(guest.size, dtype=np.int32)
    elif linked and not len(ours):
        return False
    elif len(ours) and host.size > guest.size and host.used(data).sum() <= guest.used(data).sum():
        return False  # the host is mostly idle, as imputations are, and belongs inside the guest
    table = _adopt(host, table, table < 0)
    host.sites.update({name: table[index] for name, index in guest.sites.items()})
    moved = [None if owner is None else follow(owner, table) for owner in guest.owners]
    host.owners = list(map(_either, host.owners, moved))
    host.plates = host.plates or guest.plates
    return True


def _check_plates(
    units: Mapping[str, Units], terms: Sequence[Term], label: Callable[[str, int], str]
) -> None:
    """Refuse a term that takes two sites of one plate from different subjects."""
    for term in terms:
        first: dict[tuple[str, ...], str] = {}
        for name, unit in term.units.items():
            other = first.setdefault(units[name].plates, name) if units[name].plates else name
            clash = (unit != term.units[other]) & (unit >= 0) & (term.units[other] >= 0)
            if clash.any():
                at = int(np.flatnonzero(clash)[0])
                raise StructureError(
                    f"The likelihood does not factorise over subjects: site {term.site!r}, "
                    f"{position(at, unit.shape)}, depends on {other!r} of subject "
                    f"{label(other, term.units[other].flat[at])} and on {name!r} of subject "
                    f"{label(name, unit.flat[at])}. If the two sites are crossed factors, give "
                    "each its own plate; otherwise leave one of them to the sampler."
                )


def _nest(factors: list[Factor], terms: Sequence[Term], units: Mapping[str, Units]) -> bool:
    """Give each factor its parents, if the factors form a chain."""
    chain = [Factor(f.size, f.sites, list(f.owners), f.plates) for f in factors]
    for outer, inner in reversed(list(pairwise(chain))):
        parent = _function(*_links(inner.owners, outer.owners), inner.size)
        if parent is None:
            return False
        for name, index in inner.sites.items():
            if len(outer.plates) == 1 and outer.plates[0] in units[name].plates:
                cells = np.indices([units[name].view[axis] for axis in units[name].axes])
                by_plate = cells[units[name].plates.index(outer.plates[0])].ravel()
                parent[index] = np.where(parent[index] < 0, by_plate, parent[index])
        observed = inner.used([i for i, term in enumerate(terms) if term.role in OUTCOME_ROLES])
        # A unit with neither rows nor a parent integrates to one, wherever it is put.
        inner.parent = np.maximum(_adopt(outer, parent, (parent < 0) & observed), 0)
        inherited = [None if o is None else follow(o, inner.parent) for o in inner.owners]
        outer.owners = list(map(_either, outer.owners, inherited))
    factors[:] = chain
    for depth, factor in enumerate(factors):
        parent = factor.parent
        factor.subject = (
            np.arange(factor.size) if parent is None else chain[depth - 1].subject[parent]
        )
    return True


def _blocks(factors: list[Factor]) -> int:
    """Make the subjects the connected blocks of a crossed design, and count them."""
    starts = np.cumsum([0] + [factor.size for factor in factors])
    edges = [
        (x + starts[i], y + starts[j])
        for i, a in enumerate(factors)
        for j, b in enumerate(factors[:i])
        for x, y in [_links(a.owners, b.owners)]
    ]
    rows, columns = map(np.concatenate, zip(*edges, strict=True))
    design = coo_array((np.ones(len(rows), bool), (rows, columns)), shape=(starts[-1],) * 2)
    count, block = connected_components(design, directed=False)
    for factor, start in zip(factors, starts, strict=False):
        factor.subject = block[start : start + factor.size]
    return int(count)


def group(
    units: Mapping[str, Units], terms: Sequence[Term], label: Callable[[str, int], str]
) -> Grouping:
    """Group the units of the effect sites, using the terms that join them."""
    _check_plates(units, terms, label)
    factors = [
        Factor(
            found.count,
            {name: np.arange(found.count, dtype=np.int32)},
            [term.units.get(name) for term in terms],
            found.plates,
        )
        for name, found in sorted(units.items(), key=lambda item: -item[1].count)
    ]
    data = [i for i, term in enumerate(terms) if term.role in OUTCOME_ROLES]
    for linked in (True, False):
        merged: list[Factor] = []
        for factor in factors:
            if not any(_try_merge(host, factor, linked, data) for host in merged):
                merged.append(factor)
        factors = merged
    in_use = _units_in_use(terms)
    factors.sort(key=lambda factor: (in_use(factor), factor.size))
    if not factors:
        return Grouping([], False, 0)
    if _nest(factors, terms, units):
        return Grouping(factors, False, factors[0].size)
    return Grouping(factors, True, _blocks(factors))


def renumbered(grouping: Grouping, table: Array, size: int) -> Grouping:
    """Return a nested design whose subject i is now `table[i]` of `size`; the rest are empty."""
    outer, *inner = grouping.factors
    sites = {name: table[index] for name, index in outer.sites.items()}
    owners = [None if owner is None else follow(owner, table) for owner in outer.owners]
    factors = [Factor(size, sites, owners, outer.plates, None, np.arange(size))]
    for depth, factor in enumerate(inner):
        parent = factor.parent if depth else table[factor.parent]
        factors.append(replace(factor, parent=parent, subject=table[factor.subject]))
    return Grouping(factors, False, size)


def _units_in_use(terms: Sequence[Term]) -> Callable[[Factor], int]:
    """Count a factor's units that meet another factor's: an outer one has fewer."""

    def count(factor: Factor) -> int:
        used = np.zeros(factor.size + 1, bool)
        for term, owner in zip(terms, factor.owners, strict=True):
            for name, unit in term.units.items():
                if owner is not None and name not in factor.sites:
                    used[owner[unit >= 0]] = True
        return int(used[:-1].sum())

    return count
