"""Find the axes along which each effect site falls into units that no term joins.

`Proof` takes a graph, what each effect's declaration claims, and the sums of log densities. It
returns each site's `Units` and each `Term` with the unit behind each of its elements, or raises an
error that names a term that depends on two units.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from math import prod
from typing import NamedTuple

import numpy as np

from remarg.errors import StructureError
from remarg.ir.graph import Graph, Var
from remarg.ir.types import Shape
from remarg.proof import spans
from remarg.proof.addends import Addend, split
from remarg.proof.gaps import first_of
from remarg.proof.walk import Labels, Walk


class Role(StrEnum):
    """What a term is. The first four are log densities, and the rest are arrays to be averaged."""

    DATA = auto()  # part of the likelihood
    PRIOR = auto()  # of an effect's coordinates
    PEAK = auto()  # the one whose maximum is the effect's mode
    DENSITY = auto()  # of an effect's value
    VALUE = auto()  # an effect's value
    CODE = auto()  # its discrete coordinates
    TARGET = auto()  # a deterministic site whose mean is wanted


JOINT = (Role.PRIOR, Role.DATA)  # the terms of the joint density of the data and the effects
OUTCOME_ROLES = (Role.DATA, Role.TARGET)  # the other roles describe the effects themselves
# The most effects per subject that are looked for in a flat vector; each width lengthens the walk.
_LONGEST_FLAT = 12


@dataclass(frozen=True)
class Claim:
    """What a site's declaration says about its subjects.

    Attributes
    ----------
    sources
        The variables that are integrated over; their leading axes are the site's.
    value
        The variable of the site's value.
    plates
        The name of the plate on each axis that has one.
    batch, free
        How many leading axes are batch axes, and how many are independent in the prior.
    label
        Names an index along an axis in a message.
    scanned, discrete
        Whether the first axis runs over the steps of a scan, and whether the values are discrete.
    """

    sources: tuple[Var, ...]
    value: Var
    shape: Shape
    plates: Mapping[int, str]
    batch: int
    free: int
    label: Callable[[int, int], str]
    scanned: bool
    discrete: bool

    @property
    def axes(self) -> range:
        """The axes that may run over subjects, which time does not."""
        return range(self.scanned, len(self.shape))


@dataclass(frozen=True)
class Units:
    """A site seen with shape `view`, whose units are the cells of `axes`.

    A `flat` site is a vector that holds several effects for each unit, and is viewed as a matrix.
    """

    view: Shape
    axes: tuple[int, ...]
    plates: tuple[str, ...] = ()
    flat: bool = False

    @property
    def count(self) -> int:
        return prod(self.view[axis] for axis in self.axes)

    def seen(self, shape: Shape) -> Shape:
        """Return the shape in which the units are cells, for the site or one of its sources."""
        return self.view if self.flat else shape

    def spread(self, per_unit: np.ndarray, shape: Shape) -> np.ndarray:
        """Give each element of such an array its unit's value."""
        seen = self.seen(shape)
        cells = per_unit.reshape([size if a in self.axes else 1 for a, size in enumerate(seen)])
        return np.broadcast_to(cells, seen).reshape(shape)


@dataclass(frozen=True)
class Term:
    """An array of log densities, and for each effect site the unit behind each element, or -1."""

    site: str
    role: Role
    var: Var
    units: Mapping[str, np.ndarray]


class Coupled(StructureError):
    """A term touches two units of one site."""

    def __init__(self, message: str, site: str = "") -> None:
        super().__init__(message)
        self.site = site


class _Axis(NamedTuple):
    """An axis of a site that is seen with some shape. The walk follows the index along each."""

    name: str
    view: Shape
    number: int


class Proof:
    """The walk that labels each element with the lowest and highest index along each axis."""

    def __init__(
        self, graph: Graph, claims: Mapping[str, Claim], sums: Sequence[tuple[str, Role, Var]]
    ) -> None:
        self._graph, self._claims, self._sums = graph, claims, sums
        # A scalar site is followed as if it had one axis, with the index 0.
        self._axes = [
            _Axis(name, claim.shape, number)
            for name, claim in claims.items()
            for number in range(len(claim.shape) or 1)
        ]
        self._walk_all()

    def _walk_all(self) -> None:
        seeds: dict[Var, Labels] = {}
        for axis in self._axes:
            claim = self._claims[axis.name]
            for var in claim.sources:
                seeds.setdefault(var, {}).update(_seed(axis, claim.shape, self._graph.shapes[var]))
        self._walk = Walk(self._graph, seeds, [var for *_, var in self._sums])
        self._finest = [Term(site, role, a.var, {}) for site, role, a in self._split(self._axes)]

    def _split(self, axes: Collection[_Axis]) -> Iterator[tuple[str, Role, Addend]]:
        """Split each sum of log densities until no element mixes two indices along these axes."""

        def is_single(var: Var) -> bool:
            return not any(self._span(var, axis).mixed.any() for axis in axes)

        for site, role, var in self._sums:
            whole = role in (Role.TARGET, Role.VALUE, Role.CODE)
            for addend in [Addend(var)] if whole else split(self._graph, var, is_single):
                yield site, role, addend

    def _span(self, var: Var, axis: _Axis) -> spans.Span:
        return spans.decode(self._walk.labels(var), axis)

    def _separable(self, axis: _Axis) -> bool:
        return not any(self._span(term.var, axis).mixed.any() for term in self._finest)

    def is_separable(self) -> bool:
        """Tell whether every site falls apart along its longest axis."""
        return all(
            self._separable(_Axis(name, claim.shape, max(claim.axes, key=claim.shape.__getitem__)))
            for name, claim in self._claims.items()
            if claim.axes
        )

    def units(self, name: str, flat: bool) -> Units:
        """Choose a site's units. Continuous effects of steps that nothing joins are units too."""
        claim, found = self._claims[name], self._at_one_step(name, flat)
        if claim.scanned and not claim.discrete and claim.shape[0] > 1:
            apart = self._separable(_Axis(name, claim.shape, 0))
            return Units(claim.shape, (0, *found.axes)) if apart else found
        return found

    def _at_one_step(self, name: str, flat: bool) -> Units:
        """Choose a site's units: by plates first, then batch axes, then event axes."""
        claim = self._claims[name]
        shape = claim.shape
        # A constraint, such as a simplex's, leaves fewer coordinates than entries along an axis.
        sources = [self._graph.shapes[var] for var in claim.sources]
        tied = [a for a in range(len(shape)) if any(s[a:][:1] != shape[a:][:1] for s in sources)]
        for tier in (list(claim.plates), range(claim.scanned, claim.batch), claim.axes):
            long = [axis for axis in tier if shape[axis] > 1 and axis not in tied]
            axes = tuple(sorted(a for a in long if self._separable(_Axis(name, shape, a))))
            # Failing those, an axis of length 1 holds a single subject.
            short = [a for a in tier if shape[a] == 1 and (a in claim.plates or a == claim.scanned)]
            if axes or (short and not any(shape[a] > 1 and a not in tier for a in claim.plates)):
                axes = axes or (short[0],)
                return Units(shape, axes, tuple(claim.plates[a] for a in axes if a in claim.plates))
        one_series = claim.scanned and claim.batch == 1
        if not shape or one_series or (claim.free == 0 and (tied or self._used_whole(name))):
            return Units(shape, ())
        if flat and len(shape) == 1 and (found := self._flat(name)):
            return found
        raise self._coupling(name)

    def _used_whole(self, name: str) -> bool:
        """Tell one subject's vector from a correlated prior over many subjects' scalars."""
        claim = self._claims[name]
        axis = _Axis(name, claim.shape, 0)
        data = [term.var for term in self._finest if term.role in OUTCOME_ROLES]
        walk = Walk(self._graph, {claim.value: _seed(axis, claim.shape, claim.shape)}, data)
        return any(spans.decode(walk.labels(var), axis).mixed.any() for var in data)

    def _flat(self, name: str) -> Units | None:
        """Look for several effects per subject laid end to end, as formula front ends do."""
        shape = self._claims[name].shape
        widths = [k for k in range(2, min(_LONGEST_FLAT, shape[0] // 2) + 1) if shape[0] % k == 0]
        options = [Units((shape[0] // k, k), (0,), flat=True) for k in widths]
        options += [Units((k, shape[0] // k), (1,), flat=True) for k in widths]
        views = dict.fromkeys(option.view for option in options)
        self._axes += [_Axis(name, view, number) for view in views for number in (0, 1)]
        self._walk_all()
        for option in sorted(options, key=lambda option: -option.count):
            if self._separable(_Axis(name, option.view, *option.axes)):
                joined = [
                    self._unit_of(term.var, name, option)[mixed]
                    for term in self._finest
                    if (mixed := self._span(term.var, _Axis(name, shape, 0)).mixed).any()
                ]
                # Accept a layout only if terms join the entries of over half of its units. Where
                # they join just a few, the likelier cause is a mistake that couples subjects.
                if 2 * len(np.unique(np.concatenate(joined))) > option.count:
                    return option
        return None

    def _coupling(self, name: str) -> Coupled:
        """Describe a term that joins two units of a site, preferring plates and outcomes."""
        claim, shape = self._claims[name], self._claims[name].shape
        axes = sorted(claim.axes, key=lambda a: (a not in claim.plates, -shape[a]))
        site, axis, span = next(
            (term.site, axis, span)
            for axis in axes
            for term in sorted(self._finest, key=lambda term: term.role not in OUTCOME_ROLES)
            if (span := self._span(term.var, _Axis(name, shape, axis))).mixed.any()
        )
        low, high = (claim.label(axis, end[span.mixed][0]) for end in span)
        obstacles = sorted(self._walk.obstacles)
        if self._graph.opaque:
            obstacles.append(
                "some data are traced, so their values cannot be read (pass concrete arrays, and "
                "leave jit_model_args=False)"
            )
        where = f"site {site!r}, {first_of(span.mixed)},"
        which = f"{name!r} of both subject {low} and subject {high}"
        if obstacles:
            return Coupled(
                f"remarg cannot prove that the likelihood factorises, because {obstacles[0]}: "
                f"{where} may depend on {which}. Write that step with other operations, such as "
                f"vmap, or leave {name!r} to the sampler."
            )
        return Coupled(
            f"The likelihood does not factorise over subjects: {where} depends on {which}. "
            "Centring on the mean, a random walk and a row shared by two subjects all do this. "
            f"Give each term one subject's effects, or leave {name!r} to the sampler. If {name!r} "
            "is the vector of a single subject, declare it inside a plate of size 1.",
            site,
        )

    def _unit_of(self, var: Var, name: str, units: Units) -> np.ndarray:
        """Return the unit of a site behind each element of an unmixed variable, or -1."""
        if not units.axes:  # the whole site is unit 0
            return np.minimum(self._span(var, _Axis(name, units.view, 0)).high, 0)
        unit, *others = (self._span(var, _Axis(name, units.view, a)).high for a in units.axes)
        for axis, index in zip(units.axes[1:], others, strict=True):
            unit = np.where(index < 0, -1, unit * units.view[axis] + index)
        return unit

    def terms(self, units: Mapping[str, Units]) -> list[Term]:
        """Return the terms, each sum split only as far as these units need."""
        axes = [_Axis(name, found.view, a) for name, found in units.items() for a in found.axes]
        terms = []
        for site, role, addend in self._split(axes):
            owners = {name: self._unit_of(addend.var, name, u) for name, u in units.items()}
            reached = {name: unit for name, unit in owners.items() if (unit >= 0).any()}
            terms.append(Term(site, role, addend.emit(self._graph), reached))
        return terms


def _seed(axis: _Axis, shape: Shape, actual: Shape) -> Labels:
    """Label a source of a site of some shape. Its trailing axes may be shorter, or absent."""
    if not shape:
        return spans.encode(np.zeros(actual, np.int32), axis)
    view = actual if axis.view == shape else axis.view
    if axis.number >= len(view):
        return {}
    labels = spans.encode(np.indices(view, np.int32, sparse=True)[axis.number], axis)
    return {end: np.broadcast_to(code, view).reshape(actual) for end, code in labels.items()}
