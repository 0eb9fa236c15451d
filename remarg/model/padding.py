"""A proved model with idle rows and subjects added, and the choice of how many to add."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from remarg.model.proved import Proved
from remarg.structure.grouping import Factor
from remarg.structure.padding import Sizes, lengthened, pad, pad_graph

_SPLIT_FROM = 10_000  # XLA shares longer loops among threads, and an odd one then runs far slower
_SHORT = 4096  # elements; parts below this all take the same time
_STEP = 16


def _beyond(size: int) -> int:
    return size + 1 if size < 4 * _STEP else (size // _STEP + 1) * _STEP


def _extents(proved: Proved, subjects: int) -> list[int]:
    """Return every size that may depend on the number of rows or of subjects."""
    shapes = [proved.traced.graph.shapes[term.var] for term in proved.terms]
    units = [subjects, *(factor.size for factor in proved.grouping.factors)]
    return units + [size for shape in shapes for size in shape]


def evened(proved: Proved, subjects: int) -> dict[int, int]:
    """Return an even size for each long axis that is odd."""
    return {n: _beyond(n) for n in _extents(proved, subjects) if n >= _SPLIT_FROM and n % 2}


def matched(parts: Sequence[tuple[Proved, int]]) -> list[dict[int, int]]:
    """Return sizes for each part that give one shape to all those within a factor of two."""
    extents = [_extents(*part) for part in parts]
    groups = defaultdict(list)
    leaders: dict[int, int] = {}
    for i in sorted(range(len(parts)), key=lambda i: -sum(extents[i])):
        form, bulk = len(extents[i]), max(sum(extents[i]), _SHORT)
        if 2 * bulk < leaders.setdefault(form, bulk):
            leaders[form] = bulk
        groups[form, leaders[form]].append(i)
    sizes = [evened(*part) for part in parts]
    for group in groups.values():
        for column in zip(*(extents[i] for i in group), strict=True):
            for i, size in zip(group, column, strict=True) if min(column) < max(column) else ():
                sizes[i][size] = max(sizes[i].get(size, 0), _beyond(max(column)))
    return sizes


def permitted(proved: Proved, sizes: Sizes) -> dict[int, int]:
    """Drop the sizes that also count something else: parameters, or one unit's effects."""
    graph, fixed = proved.traced.graph, {0, 1}
    for var in proved.inputs.values():
        fixed.update(graph.shapes[var])
    for name, units in proved.units.items():
        for shape in map(graph.shapes.__getitem__, proved.traced.sources(name)):
            if units.seen(shape) != shape:
                fixed.update(units.view + shape)
            fixed.update(size for axis, size in enumerate(shape) if axis not in units.axes)
    if proved.grouping.crossed:
        fixed.update([proved.grouping.subjects, *(f.size for f in proved.grouping.factors)])
    return {} if graph.foreign else {old: new for old, new in sizes.items() if old not in fixed}


def _factors(proved: Proved, sizes: Sizes) -> list[Factor]:
    """Add units that hold no site, and make a site's added elements copy its last."""
    factors: list[Factor] = []
    for factor in proved.grouping.factors:
        size, sites = sizes.get(factor.size, factor.size), {}
        for name, index in factor.sites.items():
            units = proved.units[name]
            sites[name] = pad(
                index.reshape([units.view[axis] for axis in units.axes]), sizes
            ).ravel()
        owners = [None if owner is None else pad(owner, sizes, -1) for owner in factor.owners]
        parent, subject = factor.parent, np.arange(size)
        if proved.grouping.crossed:
            subject = factor.subject
        elif parent is not None:
            outer = factors[-1]
            parent = np.append(parent, (-1 - np.arange(size - factor.size)) % outer.size)
            subject = outer.subject[parent]
        factors.append(Factor(size, sites, owners, factor.plates, parent, subject))
    return factors


def padded(proved: Proved, sizes: Sizes) -> Proved:
    """Lengthen the axes of `permitted` sizes. Added rows count for nothing."""
    if not sizes:
        return proved
    traced, grouping = proved.traced, proved.grouping
    kept = [*traced.vars.values(), *(term.var for term in proved.terms)]
    subjects = sizes.get(grouping.subjects, grouping.subjects)
    return Proved(
        replace(traced, graph=pad_graph(traced.graph, sizes, kept)),
        {name: replace(u, view=lengthened(u.view, sizes)) for name, u in proved.units.items()},
        proved.terms,
        replace(grouping, factors=_factors(proved, sizes), subjects=subjects),
        [pad(owner, sizes, -1) for owner in proved.owners],
    )
