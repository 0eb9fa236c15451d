"""Merge the sites' units into grouping factors, and find how the factors nest or cross.

`group` takes each site's units and the terms that read them. It returns a `Grouping`: the factors,
the unit behind each element of each term, and the subject that holds each unit.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from remarg.errors import StructureError
from remarg.proof.gaps import first_of
from remarg.proof.units import OUTCOME_ROLES, Term, Units


@dataclass
class Factor:
    """A set of units, each holding at most one unit of each of its sites.

    Attributes
    ----------
    sites
        For each site, the factor's unit that holds each unit of the site.
    owners
        For each term, the unit behind each element, or -1; None if it has none at all.
    plates
        The names of the plates that declare the units.
    parent
        In a nested design, the enclosing unit of the factor before this one.
    subject
        The subject that holds each unit.
    idle
        How many units at the end are padding.
    """

    size: int
    sites: dict[str, NDArray]
    owners: list[NDArray | None]
    plates: tuple[str, ...]
    parent: NDArray | None = None
    subject: NDArray = field(default_factory=lambda: np.zeros(0, int))
    idle: int = 0

    def used(self, terms: Sequence[int]) -> NDArray:
        """Tell which units are behind some element of these terms."""
        found = np.zeros(self.size + 1, bool)
        for owner in (self.owners[i] for i in terms if self.owners[i] is not None):
            found[owner] = True
        return found[:-1]

    def owners_in(self, table: NDArray) -> list[NDArray | None]:
        """Return `owners` with each unit replaced by its entry in a table."""
        return [None if owner is None else follow(owner, table) for owner in self.owners]


@dataclass(frozen=True)
class Grouping:
    """The factors, outermost first if they nest, and the number of subjects."""

    factors: list[Factor]
    crossed: bool
    subjects: int


def follow(index: NDArray, table: NDArray) -> NDArray:
    """Look up each entry in a table, keeping -1 for none."""
    return np.concatenate([table, [-1]]).astype(np.int32)[index]


def _either(a: NDArray | None, b: NDArray | None) -> NDArray | None:
    return a if b is None else b if a is None else np.where(a < 0, b, a)


def _links(a: Factor, b: Factor) -> tuple[NDArray, NDArray]:
    """Return the pairs of units that meet in an element of a term."""
    left, right = [np.zeros(0, np.int32)], [np.zeros(0, np.int32)]
    for x, y in zip(a.owners, b.owners, strict=True):
        if x is not None and y is not None:
            both = (x >= 0) & (y >= 0)
            left.append(x[both])
            right.append(y[both])
    return np.concatenate(left), np.concatenate(right)


def _as_mapping(keys: NDArray, values: NDArray, size: int) -> NDArray | None:
    """Return each key's value, or -1, or None if some key has two."""
    table = np.full(size, -1, np.int32)
    table[keys] = values
    return table if np.array_equal(table[keys], values) else None


def is_within(inner: Factor, outer: Factor) -> bool:
    """Tell whether each unit of one factor meets at most one unit of another."""
    return _as_mapping(*_links(inner, outer), inner.size) is not None


def _add_units(factor: Factor, table: NDArray, unmatched: NDArray) -> NDArray:
    """Give a factor a new unit for each unmatched entry of a table of its units."""
    table[unmatched] = factor.size + np.arange(unmatched.sum())
    factor.size += int(unmatched.sum())
    return table


def _try_merge(main: Factor, other: Factor, linked: bool, data: Sequence[int]) -> bool:
    """Merge `other` into `main` if their units pair off or, unless `linked`, never meet.

    Parameters
    ----------
    data
        The numbers of the observed terms.
    """
    ours, theirs = _links(main, other)
    table = _as_mapping(theirs, ours, other.size)
    same_plates = main.plates == other.plates or not (main.plates and other.plates)
    if table is None or _as_mapping(ours, theirs, main.size) is None:
        return False
    if same_plates and main.size == other.size and np.array_equal(ours, theirs):
        table = np.arange(other.size, dtype=np.int32)
    elif linked and not len(ours):
        return False
    elif len(ours) and main.size > other.size and main.used(data).sum() <= other.used(data).sum():
        return False  # `main` is mostly unused, as imputations are, and belongs inside the other
    table = _add_units(main, table, table < 0)
    main.sites.update({name: table[index] for name, index in other.sites.items()})
    main.owners = list(map(_either, main.owners, other.owners_in(table), strict=True))
    main.plates = main.plates or other.plates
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
                raise StructureError(
                    f"The likelihood does not factorise over subjects: site {term.site!r}, "
                    f"{first_of(clash)}, depends on {other!r} of subject "
                    f"{label(other, term.units[other][clash][0])} and on {name!r} of subject "
                    f"{label(name, unit[clash][0])}. If the two sites are crossed factors, give "
                    "each its own plate; otherwise leave one of them to the sampler."
                )


def _nested(factors: list[Factor], data: list[int], units: Mapping[str, Units]) -> Grouping | None:
    """Return the factors with their parents and subjects, if each lies within the one before."""
    chain = list(map(replace, factors))  # copies, since they may turn out to be crossed
    for outer, inner in reversed(list(pairwise(chain))):
        parent = _as_mapping(*_links(inner, outer), inner.size)
        if parent is None:
            return None
        # A unit that no term links to a parent may have one by the plates of its declaration.
        for name, index in inner.sites.items():
            if len(outer.plates) == 1 and outer.plates[0] in units[name].plates:
                cells = np.indices([units[name].view[axis] for axis in units[name].axes])
                by_plate = cells[units[name].plates.index(outer.plates[0])].ravel()
                parent[index] = np.where(parent[index] < 0, by_plate, parent[index])
        # A unit with neither rows nor a parent integrates to one, wherever it is put.
        inner.parent = np.maximum(_add_units(outer, parent, (parent < 0) & inner.used(data)), 0)
        outer.owners = list(map(_either, outer.owners, inner.owners_in(inner.parent), strict=True))
    chain[0].subject = np.arange(chain[0].size)
    for outer, inner in pairwise(chain):
        inner.subject = outer.subject[inner.parent]
    return Grouping(chain, False, chain[0].size)


def _crossed(factors: list[Factor]) -> Grouping:
    """Make the subjects the connected blocks of a crossed design."""
    starts = np.cumsum([0] + [factor.size for factor in factors])
    edges = [
        (x + starts[i], y + starts[j])
        for i, a in enumerate(factors)
        for j, b in enumerate(factors[:i])
        for x, y in [_links(a, b)]
    ]
    rows, columns = map(np.concatenate, zip(*edges, strict=True))
    design = coo_array((np.ones(len(rows), bool), (rows, columns)), shape=(starts[-1],) * 2)
    count, block = connected_components(design, directed=False)
    for factor, start in zip(factors, starts, strict=False):
        factor.subject = block[start : start + factor.size]
    return Grouping(factors, True, int(count))


def _linked_units(factor: Factor, terms: Sequence[Term]) -> int:
    """Count a factor's units that meet another factor's: an outer one has fewer."""
    used = np.zeros(factor.size + 1, bool)  # the last entry takes the elements that have no unit
    for term, owner in zip(terms, factor.owners, strict=True):
        for name, unit in term.units.items():
            if owner is not None and name not in factor.sites:
                used[owner[unit >= 0]] = True
    return int(used[:-1].sum())


def group(
    units: Mapping[str, Units], terms: Sequence[Term], label: Callable[[str, int], str]
) -> Grouping:
    """Group the units of the effect sites, using the terms that join them."""
    _check_plates(units, terms, label)
    if not units:
        return Grouping([], False, 0)
    factors = []  # to begin with, one for each site, the largest first
    for name, found in sorted(units.items(), key=lambda item: -item[1].count):
        sites = {name: np.arange(found.count, dtype=np.int32)}
        factors.append(Factor(found.count, sites, [t.units.get(name) for t in terms], found.plates))
    data = [i for i, term in enumerate(terms) if term.role in OUTCOME_ROLES]
    for linked in (True, False):
        merged: list[Factor] = []
        for factor in factors:
            if not any(_try_merge(main, factor, linked, data) for main in merged):
                merged.append(factor)
        factors = merged
    factors.sort(key=lambda factor: (_linked_units(factor, terms), factor.size))
    return _nested(factors, data, units) or _crossed(factors)


def renumbered(grouping: Grouping, table: NDArray, size: int) -> Grouping:
    """Return a nested design whose subject i is now `table[i]` of `size`; the rest are empty."""
    outer, *inner = grouping.factors
    sites = {name: table[index] for name, index in outer.sites.items()}
    factors = [Factor(size, sites, outer.owners_in(table), outer.plates, None, np.arange(size))]
    for depth, factor in enumerate(inner):
        parent = factor.parent if depth else table[factor.parent]
        factors.append(replace(factor, parent=parent, subject=table[factor.subject]))
    return Grouping(factors, False, size)
