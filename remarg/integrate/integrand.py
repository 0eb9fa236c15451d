"""A table's program as a function of the integrators' points.

`Plan` builds these records. `Slot`s read the effects' coordinates out of the points, a compiled
function computes the terms from them, and `Contribution`s add the terms up by unit.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.backend import unrolled
from remarg.frontend.sites import Key
from remarg.integrate.integrator import Coordinates, Integrator
from remarg.ir.pytree import record, static
from remarg.ir.types import Values
from remarg.proof.units import Units
from remarg.terms.summation import Summation

Points = tuple[Coordinates, ...]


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
    index: np.ndarray | None

    def read(self, points: Points) -> Array:
        x = points[self.depth] if self.factor is None else points[self.depth][self.factor]
        x = x[slice(*self.rows)]
        x = x if self.index is None else x[:, self.index]
        shape, axes = self.units.seen(self.shape), self.units.axes
        order = [axis for axis in range(len(shape)) if axis not in axes] + list(axes)
        x = x.reshape([shape[axis] for axis in order])
        return x.transpose(np.argsort(order)).reshape(self.shape)

    def as_rows(self, array: Array) -> Array:
        """Undo `read`, for a site that has all the integrator's units."""
        array, axes = jnp.broadcast_to(array, self.shape), self.units.axes
        return jnp.moveaxis(array, axes, range(-len(axes), 0)).reshape(-1, self.units.count)


@record
class Placed:
    """A function of the parameters and of the effects' coordinates, fed from points."""

    function: Any
    slots: tuple[Slot, ...]

    def given(self, params: Values) -> Placed:
        """Do all the work that does not depend on the points."""
        return replace(self, function=self.function.given(params))

    def __call__(
        self, points: Points, wanted: list[tuple[int, int]] | None = None
    ) -> dict[Any, Array]:
        inputs = {slot.key: slot.read(points) for slot in self.slots if slot.depth < len(points)}
        return self.function(inputs, wanted)


@record
class Contribution:
    """The elements of one term that an integrator adds up, with their units in each factor."""

    term: int = static()
    depth: int = static()
    summation: Summation
    owners: tuple[np.ndarray | None, ...] = ()

    @property
    def key(self) -> tuple[int, int]:
        return self.term, self.depth


@record
class AbsentCoordinates:
    """Coordinates that some units lack, given a density of their own that integrates to one."""

    depth: int = static()
    factor: int | None = static()
    where: np.ndarray
    summation: Summation

    def __call__(self, points: Points) -> Array:
        x = points[self.depth] if self.factor is None else points[self.depth][self.factor]
        if jnp.issubdtype(x.dtype, jnp.integer):
            return unrolled.total(jnp.where(self.where & (x != 0), -jnp.inf, 0.0))
        return unrolled.total(jnp.where(self.where, -0.5 * (x * x + np.log(2 * np.pi)), 0))


@record
class Integrand:
    """Some of a model's terms, and the integrators that integrate them."""

    placed: Placed
    integrators: tuple[Integrator, ...]
    contributions: tuple[Contribution, ...]
    absent: tuple[AbsentCoordinates, ...]

    def given(self, params: Values) -> Integrand:
        return replace(self, placed=self.placed.given(params))

    @property
    def longest_vector(self) -> float:
        return self.placed.function.longest_vector

    def _current(
        self, points: Points
    ) -> tuple[list[Contribution], dict[Any, Array], list[AbsentCoordinates]]:
        contributions = [each for each in self.contributions if each.depth == len(points) - 1]
        absent = [each for each in self.absent if each.depth == len(points) - 1]
        return contributions, self.placed(points, [each.key for each in contributions]), absent

    def log_density(self, points: Points) -> Array:
        contributions, values, absent = self._current(points)
        parts = [each.summation(values[each.key]) for each in contributions]
        parts += [each.summation(each(points)) for each in absent]
        return (
            sum(parts[1:], parts[0]) if parts else jnp.zeros(self.integrators[len(points) - 1].size)
        )

    def terms(self, points: Points) -> list[tuple[Array, tuple[Any, ...]]]:
        contributions, values, absent = self._current(points)
        terms: list[tuple[Array, tuple[Any, ...]]] = [
            (each.summation.kept(values[each.key]).ravel(), each.owners) for each in contributions
        ]
        for each in absent:
            units = jnp.arange(each.where.shape[1])
            owners = tuple(units if f == each.factor else None for f in range(len(points[-1])))
            terms.append((each(points), owners))
        return terms


@record
class Readout:
    """Arrays to be averaged over the effects, with each element's unit at every integrator."""

    placed: Placed
    units: tuple[dict[int, np.ndarray], ...]

    def given(self, params: Values) -> Readout:
        return replace(self, placed=self.placed.given(params))

    def __call__(self, points: Points) -> dict[Any, Array]:
        return self.placed(points)

    def owners(self, depth: int) -> dict[int, np.ndarray]:
        return self.units[depth]
