"""A continuous chain in state-space form.

The state of step t is x[t] = m(x[t - 1]) + L e[t], with e[t] standard normal, and each other term
reads one step. `StateSpace` evaluates both parts of a model for the states of all steps at once,
whether the model samples the states or their innovations. Their axes are step, unit and entry.
"""

from dataclasses import replace
from enum import Enum, auto
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.integrate.integrand import Placed, Points, Slot
from remarg.integrate.steps import StepSums
from remarg.ir.pytree import record, static
from remarg.ir.types import AnyArray, Values


class Coordinate(Enum):
    """What a site is integrated over, and so what a point holds for it."""

    STATE = auto()
    NORMAL = auto()  # e
    INNOVATION = auto()  # the site's value, from which a recursion makes the state


class Part(Enum):
    """With a site's name, the key of one of the arrays of its `Transition`."""

    LOCATION = auto()
    SCALE = auto()
    VALUE = auto()
    STATE = auto()
    RECURSION = auto()


def times(matrix: Array, vector: Array) -> Array:
    return jnp.sum(matrix * vector[..., None, :], axis=-1)


def solve(matrix: AnyArray, right: Array) -> Array:
    return right / matrix if matrix.shape[-1] == 1 else jnp.linalg.solve(matrix, right)


class Linearised(NamedTuple):
    """The model near some states, for a move d from them.

    The data's log density is about value + slope' d - d' curvature d / 2 at each step, and
    d[t] = transition d[t - 1] + offset + root e[t].
    """

    value: Array
    slope: Array
    curvature: Array
    transition: Array
    offset: Array
    root: Array


@record
class StateSpace:
    """The laws of a chain's sites, and the terms that read its states.

    Attributes
    ----------
    slots, coordinates, vectors
        For each site: where it lies in a point, what lies there, and whether its scale is a matrix.
    cells, rows
        Where each row of a point is among the entries of all steps, and the reverse. A step with
        fewer entries than the others is filled with standard normals, which have the row after all.
    live, forgetful
        Which steps of each unit the data tell of; and see `Chain`.
    outer
        The points of the integrators outside the chain.
    """

    placed: Placed
    sums: StepSums
    slots: tuple[Slot, ...]
    coordinates: tuple[Coordinate, ...] = static()
    vectors: tuple[bool, ...] = static()
    cells: np.ndarray
    rows: np.ndarray
    live: np.ndarray
    forgetful: bool = static()
    outer: Points = ()

    def given(self, params: Values) -> StateSpace:
        return replace(self, placed=self.placed.given(params))

    @property
    def shape(self) -> tuple[int, int, int]:
        length, size = self.live.shape
        return length, size, len(self.rows) // length

    def as_rows(self, states: Array) -> Array:
        return jnp.swapaxes(states, 1, 2).reshape(len(self.rows), -1)[self.cells]

    def as_states(self, rows: Array) -> Array:
        length, size, width = self.shape
        padded = jnp.concatenate([rows, jnp.zeros((1, size))])
        return jnp.swapaxes(padded[self.rows].reshape(length, width, size), 1, 2)

    def _by_site(self, states: Array) -> dict[str, Array]:
        points = (*self.outer, self.as_rows(states))
        return {slot.key[1]: slot.read(points) for slot in self.slots}

    def _joined(self, arrays: dict[str, Array]) -> Array:
        return jnp.concatenate([slot.as_rows(arrays[slot.key[1]]) for slot in self.slots])

    def _run(self, states: Array, wanted: list[Any], values: Values) -> dict[Any, Array]:
        inputs: dict[Any, Any] = {slot.key: slot.read(self.outer) for slot in self.placed.slots}
        inputs |= {(Part.STATE, name): x for name, x in self._by_site(states).items()}
        inputs |= {(Part.VALUE, name): value for name, value in values.items()}
        return self.placed.function(inputs, wanted)

    def data(self, states: Array) -> Array:
        """Return the sum of the terms at each step of each unit."""
        return jnp.where(self.live, self.sums(self._run(states, list(self.sums.terms), {})), 0)

    def _values(self, states: Array, normals: Array) -> dict[str, Array]:
        """Return each site's location plus its scale times its normals."""
        e, found = self._by_site(normals), {}
        laws = self._run(states, [(part, n) for n in e for part in (Part.LOCATION, Part.SCALE)], {})
        for name, is_vector in zip(e, self.vectors, strict=True):
            scale = laws[Part.SCALE, name]
            noise = (
                times(scale, e[name])
                if is_vector
                else jnp.where(scale < 0, jnp.nan, scale) * e[name]
            )
            found[name] = laws[Part.LOCATION, name] + noise
        return found

    def moved(self, states: Array, normals: Array) -> Array:
        """Return m(x[t - 1]) + L e[t] for every step."""
        values, kinds = (
            self._values(states, normals),
            zip(self.slots, self.coordinates, strict=True),
        )
        names = [slot.key[1] for slot, kind in kinds if kind is Coordinate.INNOVATION]
        wanted = [(Part.RECURSION, name) for name in names]
        found = self._run(states, wanted, {name: values[name] for name in names})
        moved = self.as_states(self._joined(values | {n: a for (_, n), a in found.items()}))
        is_filler = (self.rows == len(self.cells)).reshape(len(moved), 1, -1)
        return jnp.where(is_filler, normals, moved)

    def root(self, states: Array) -> tuple[Array, Array]:
        """Return m and L. L does not depend on the states."""
        mean, along = jax.linearize(lambda e: self.moved(states, e), jnp.zeros(self.shape))
        columns = [along(jnp.broadcast_to(way, self.shape)) for way in np.eye(self.shape[2])]
        return mean, jnp.stack(columns, axis=-1)

    def _jacobians(self, states: Array) -> tuple[Array, Array]:
        """Return the derivatives of m by the step before, and by the other sites of its own step.

        Moving one entry at every second step gives a column of both.
        """
        along = jax.linearize(lambda x: self.moved(x, jnp.zeros(self.shape)), states)[1]
        is_even = (np.arange(self.shape[0]) % 2 == 0)[:, None, None]
        earlier, own = [], []
        for way in np.eye(self.shape[2]):
            even, odd = (
                along(jnp.broadcast_to(way * at, self.shape)) for at in (is_even, ~is_even)
            )
            earlier.append(jnp.where(is_even, odd, even))
            own.append(jnp.where(is_even, even, odd))
        return jnp.stack(earlier, axis=-1), jnp.stack(own, axis=-1)

    def lawless(self, states: Array) -> Array:
        """Tell which steps are padding whose law is of no use. They get a standard normal one."""
        mean, root = self.root(states)
        usable = jnp.isfinite(root + mean[..., None]).all(axis=(2, 3)) & (root != 0).any(
            axis=(2, 3)
        )
        return ~(usable & self.forgetful | self.live)

    def linearised(self, states: Array) -> Linearised:
        def slope(x: Array) -> tuple[Array, Array]:
            value, pull = jax.vjp(self.data, x)
            return pull(jnp.ones_like(value))[0], value

        gradient, pull, value = jax.vjp(slope, states, has_aux=True)
        eye = np.eye(self.shape[2])
        hessian = jnp.stack([pull(jnp.broadcast_to(way, self.shape))[0] for way in eye], axis=-1)
        (mean, root), (earlier, own) = self.root(states), self._jacobians(states)
        lawless = self.lawless(states)[..., None, None]
        law = [
            jnp.where(lawless, 0, earlier),
            jnp.where(lawless, 0, mean[..., None]) - states[..., None],
            jnp.where(lawless, eye, root),
        ]
        if len(eye) > 1:
            law = [solve(eye - jnp.where(lawless, 0, own), each) for each in law]
        return Linearised(value, gradient, -hessian, law[0], law[1][..., 0], law[2])

    def point(self, states: Array) -> Array:
        """Return the coordinates that give these states."""
        if set(self.coordinates) == {Coordinate.STATE}:
            return self.as_rows(states)
        mean, root = self.root(states)
        normals = solve(root, (states - mean)[..., None])[..., 0]
        normals = jnp.where(jnp.isfinite(normals), normals, 0)  # where a scale is 0, any will do
        choices = {
            Coordinate.STATE: self._by_site(states),
            Coordinate.NORMAL: self._by_site(normals),
            Coordinate.INNOVATION: self._values(states, normals),
        }
        kinds = zip(self.slots, self.coordinates, strict=True)
        return self._joined({slot.key[1]: choices[kind][slot.key[1]] for slot, kind in kinds})
