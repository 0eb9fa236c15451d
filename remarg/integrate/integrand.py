"""A traced model as a function of the integrator's points."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.backend import unrolled
from remarg.frontend.sites import Key
from remarg.integrate.integrator import Integrator
from remarg.ir.pytree import record, static
from remarg.proof.units import Units
from remarg.terms.summation import Summation

Points = tuple[Any, ...]


@record
class Slot:
    """Where one site's coordinates of one kind lie among an integrator's.

    Attributes
    ----------
    factor
        Which one, in an integrator that has several.
    index
        The integrator's unit for each of the site's, or None if they are the same.
    """

    key: Key = static()
    depth: int = static()
    factor: int | None = static()
    rows: tuple[int, int] = static()
    shape: tuple[int, ...] = static()
    units: Units = static()
    index: Any

    def read(self, points: Points) -> Array:
        x = points[self.depth] if self.factor is None else points[self.depth][self.factor]
        x = x[slice(*self.rows)]
        x = x if self.index is None else x[:, self.index]
        shape, axes = self.units.seen(self.shape), self.units.axes
        order = [axis for axis in range(len(shape)) if axis not in axes] + list(axes)
        x = x.reshape([shape[axis] for axis in order])
        return x.transpose(np.argsort(order)).reshape(self.shape)


@record
class Placed:
    """A function of the parameters and of the effects' coordinates, fed from points."""

    function: Any
    slots: tuple[Slot, ...]

    def given(self, params: Mapping[str, Any]) -> "Placed":
        """Do all the work that does not depend on the points."""
        return replace(self, function=self.function.given(params))

    def __call__(self, points: Points, wanted: Any = None) -> dict[Any, Array]:
        inputs = {slot.key: slot.read(points) for slot in self.slots if slot.depth < len(points)}
        return self.function(inputs, wanted)


@record
class Share:
    """The elements of one term that an integrator adds up, with their units in each factor."""

    term: int = static()
    depth: int = static()
    summation: Summation
    owners: tuple[Any, ...] = ()

    @property
    def key(self) -> tuple[int, int]:
        return self.term, self.depth


@record
class Filler:
    """Coordinates that some units lack, given a density of their own that integrates to one."""

    depth: int = static()
    factor: int | None = static()
    absent: Any
    summation: Summation

    def __call__(self, points: Points) -> Array:
        x = points[self.depth] if self.factor is None else points[self.depth][self.factor]
        if jnp.issubdtype(x.dtype, jnp.integer):
            return unrolled.total(jnp.where(self.absent & (x != 0), -jnp.inf, 0.0))
        return unrolled.total(jnp.where(self.absent, -0.5 * (x * x + np.log(2 * np.pi)), 0))


@record
class Integrand:
    """Some of a model's terms, and the integrators that integrate them."""

    placed: Placed
    integrators: tuple[Integrator, ...]
    shares: tuple[Share, ...]
    fillers: tuple[Filler, ...]

    def given(self, params: Mapping[str, Any]) -> "Integrand":
        return replace(self, placed=self.placed.given(params))

    @property
    def bulk(self) -> float:
        return self.placed.function.bulk

    def _current(self, points: Points) -> tuple[list[Share], dict[Any, Array], list[Filler]]:
        shares = [share for share in self.shares if share.depth == len(points) - 1]
        fillers = [filler for filler in self.fillers if filler.depth == len(points) - 1]
        return shares, self.placed(points, [share.key for share in shares]), fillers

    def log_density(self, points: Points) -> Array:
        shares, values, fillers = self._current(points)
        parts = [share.summation(values[share.key]) for share in shares]
        parts += [filler.summation(filler(points)) for filler in fillers]
        return (
            sum(parts[1:], parts[0]) if parts else jnp.zeros(self.integrators[len(points) - 1].size)
        )

    def terms(self, points: Points) -> list[tuple[Array, tuple[Any, ...]]]:
        shares, values, fillers = self._current(points)
        terms = [
            (share.summation.kept(values[share.key]).ravel(), share.owners) for share in shares
        ]
        for filler in fillers:
            units = jnp.arange(filler.absent.shape[1])
            owners = tuple(units if f == filler.factor else None for f in range(len(points[-1])))
            terms.append((filler(points), owners))
        return terms


@record
class Readout:
    """Arrays to be averaged over the effects, with each element's unit at every integrator."""

    placed: Placed
    units: tuple[dict[Any, Any], ...]

    def given(self, params: Mapping[str, Any]) -> "Readout":
        return replace(self, placed=self.placed.given(params))

    def __call__(self, points: Points) -> dict[Any, Array]:
        return self.placed(points)

    def owners(self, depth: int) -> dict[Any, Any]:
        return self.units[depth]
