"""Find the axes along which each effect site falls into units that no term joins."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np

from remarg.errors import StructureError
from remarg.ir.graph import Graph, Shape, Var
from remarg.proof import addends
from remarg.proof.gaps import position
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
_TOP = np.int32(2**31 - 1)
_LONGEST_FLAT = 12  # effects per subject that are looked for in a flat vector


@dataclass(frozen=True)
class Claim:
    """What a site's declaration says about its subjects.

    Attributes
    ----------
    sources
        The variables that are integrated over; their leading axes are the site's.
    plates
        The name of the plate on each axis that has one.
    batch, free
        How many leading axes are batch axes, and how many are independent in the prior.
    label
        Names an index along an axis in a message.
    """

    sources: tuple[Var, ...]
    value: Var
    shape: Shape
    plates: Mapping[int, str]
    batch: int
    free: int
    label: Callable[[int, int], str]


@dataclass(frozen=True)
class Units:
    """A site seen with shape `view`, whose units are the cells of `axes`."""

    view: Shape
    axes: tuple[int, ...]
    plates: tuple[str, ...] = ()
    flat: bool = False

    @property
    def count(self) -> int:
        return int(np.prod([self.view[axis] for axis in self.axes], dtype=int))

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


class Proof:
    """The walk that labels each element with the lowest and highest index along each axis."""

    def __init__(
        self, graph: Graph, claims: Mapping[str, Claim], sums: Sequence[tuple[str, Role, Var]]
    ) -> None:
        self._graph, self._claims, self._sums = graph, claims, sums
        self._views: dict[str, list[Shape]] = {name: [c.shape] for name, c in claims.items()}
        self._walk_all()

    def _walk_all(self) -> None:
        seeds: dict[Var, Labels] = {}
        for name, claim in self._claims.items():
            for var in claim.sources:
                seeds[var] = _seed(name, self._views[name], claim.shape, self._graph.shapes[var])
        self._walk = Walk(self._graph, seeds, [var for *_, var in self._sums])
        self._finest = [
            (site, role, addend.var)
            for site, role, var in self._sums
            for addend in self._split(role, var, lambda v: not self._mixes(v, None))
        ]

    def _split(self, role: Role, var: Var, test: Callable[[Var], bool]) -> list[addends.Addend]:
        whole = role in (Role.TARGET, Role.VALUE, Role.CODE)
        return [addends.Addend(var)] if whole else addends.split(self._graph, var, test)

    def _range(self, var: Var, key: tuple[str, Shape, int]) -> tuple[np.ndarray, np.ndarray] | None:
        labels = self._walk.labels(var)
        return (labels[key, "low"], labels[key, "high"]) if (key, "low") in labels else None

    def _mixed(self, var: Var, key: tuple[str, Shape, int]) -> np.ndarray:
        ends = self._range(var, key)
        return np.zeros((), bool) if ends is None else _TOP - ends[0] < ends[1] - 1

    def _mixes(self, var: Var, keys: Sequence[tuple[str, Shape, int]] | None) -> bool:
        if keys is None:
            keys = [key for key, end in self._walk.labels(var) if end == "low"]  # type: ignore
        return any(self._mixed(var, key).any() for key in keys)

    def _separable(self, name: str, view: Shape, axis: int) -> bool:
        return not any(self._mixed(var, (name, view, axis)).any() for *_, var in self._finest)

    def is_settled(self) -> bool:
        """Tell whether every site falls apart along its longest axis."""
        return all(
            self._separable(name, claim.shape, int(np.argmax(claim.shape)))
            for name, claim in self._claims.items()
            if claim.shape
        )

    def units(self, name: str, flat: bool) -> Units:
        """Choose a site's units: by plates first, then batch axes, then event axes."""
        claim = self._claims[name]
        shape = claim.shape
        # A constraint, such as a simplex's, leaves fewer coordinates than entries along an axis.
        sources = [self._graph.shapes[var] for var in claim.sources]
        tied = [a for a in range(len(shape)) if any(s[a:][:1] != shape[a:][:1] for s in sources)]
        for tier in (list(claim.plates), range(claim.batch), range(len(shape))):
            long = [axis for axis in tier if shape[axis] > 1 and axis not in tied]
            axes = tuple(sorted(axis for axis in long if self._separable(name, shape, axis)))
            short = [a for a in tier if shape[a] == 1 and (a in claim.plates or a == 0)]
            if axes or (short and not any(shape[a] > 1 and a not in tier for a in claim.plates)):
                axes = axes or (short[0],)
                return Units(shape, axes, tuple(claim.plates[a] for a in axes if a in claim.plates))
        if not shape or (claim.free == 0 and (tied or self._used_whole(claim))):
            return Units(shape, ())
        if flat and len(shape) == 1 and (found := self._flat(name)):
            return found
        raise self.coupling(name)

    def _used_whole(self, claim: Claim) -> bool:
        """Tell one subject's vector from a correlated prior over many subjects' scalars."""
        seed = _seed("value", [claim.shape], claim.shape, claim.shape)
        data = [var for _, role, var in self._finest if role in OUTCOME_ROLES]
        walk, key = Walk(self._graph, {claim.value: seed}, data), ("value", claim.shape, 0)
        ends = [walk.labels(var) for var in data]
        return any((_TOP - e[key, "low"] < e[key, "high"] - 1).any() for e in ends if e)

    def _flat(self, name: str) -> Units | None:
        """Look for several effects per subject laid end to end, as formula front ends do."""
        shape = self._claims[name].shape
        widths = [k for k in range(2, min(_LONGEST_FLAT, shape[0] // 2) + 1) if shape[0] % k == 0]
        options = [Units((shape[0] // k, k), (0,), flat=True) for k in widths]
        options += [Units((k, shape[0] // k), (1,), flat=True) for k in widths]
        self._views[name] += list(dict.fromkeys(option.view for option in options))
        self._walk_all()
        for option in sorted(options, key=lambda option: -option.count):
            if self._separable(name, option.view, option.axes[0]):
                joined = [
                    self._unit_of(var, name, option)[mixed]
                    for *_, var in self._finest
                    if (mixed := self._mixed(var, (name, shape, 0))).any()
                ]
                if 2 * len(np.unique(np.concatenate(joined))) > option.count:
                    return option
        return None

    def coupling(self, name: str, skip: Sequence[int] = ()) -> Coupled:
        """Describe a term that joins two units of a site, along an axis not in `skip`."""
        claim = self._claims[name]
        axes = [a for a in range(len(claim.shape)) if a not in skip]
        axes.sort(key=lambda a: (a not in claim.plates, -claim.shape[a]))
        site, var, axis, mixed = next(
            (site, var, axis, mixed)
            for axis in axes
            for site, _, var in sorted(self._finest, key=lambda term: term[1] not in OUTCOME_ROLES)
            if (mixed := self._mixed(var, (name, claim.shape, axis))).any()
        )
        first = int(np.flatnonzero(mixed)[0])
        span = self._range(var, (name, claim.shape, axis))
        assert span is not None
        low, high = span
        pair = claim.label(axis, _TOP - low.flat[first]), claim.label(axis, high.flat[first] - 1)
        obstacles = sorted(self._walk.obstacles)
        if self._graph.foreign:
            obstacles.append(
                "some data are traced, so their values cannot be read (pass concrete arrays, and "
                "leave jit_model_args=False)"
            )
        where = f"site {site!r}, {position(first, mixed.shape)},"
        which = f"{name!r} of both subject {pair[0]} and subject {pair[1]}"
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
        labels = self._walk.labels(var)
        if (name, "any") in labels:
            return labels[name, "any"] - 1
        unit = np.full(self._graph.shapes[var], -1, np.int32)
        for number, axis in enumerate(units.axes):
            ends = self._range(var, (name, units.view, axis))
            if ends is not None:
                step = ends[1] - 1
                unit = np.where(step < 0, -1, unit * units.view[axis] + step) if number else step
        if not units.axes and (ends := self._range(var, (name, units.view, 0))):
            unit = np.minimum(ends[1], 1) - 1
        return unit

    def terms(self, units: Mapping[str, Units]) -> list[Term]:
        """Return the terms, each sum split only as far as these units need."""
        keys = [(name, found.view, axis) for name, found in units.items() for axis in found.axes]
        terms = []
        for site, role, whole in self._sums:
            for addend in self._split(role, whole, lambda var: not self._mixes(var, keys)):
                owners = {name: self._unit_of(addend.var, name, u) for name, u in units.items()}
                reached = {name: unit for name, unit in owners.items() if (unit >= 0).any()}
                terms.append(Term(site, role, addend.emit(self._graph), reached))
        return terms


def _seed(name: str, views: Sequence[Shape], shape: Shape, actual: Shape) -> Labels:
    """Label a source, whose trailing axes may be shorter than the site's, or absent."""
    if not shape:
        return {(name, "any"): np.ones(actual, np.int32)}
    labels: Labels = {}
    for view in views:
        own = actual if view == shape else view
        for axis, index in enumerate(np.indices(own, np.int32, sparse=True)[: len(view)]):
            for end, code in (("low", _TOP - index), ("high", index + 1)):
                labels[(name, view, axis), end] = np.broadcast_to(code, own).reshape(actual)
    return labels
