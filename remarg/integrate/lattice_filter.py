"""The forward and backward recursions of a scalar chain on a lattice at each step (Kitagawa, 1987).

The trapezoid rule makes the chain a discrete one, whose moves have the normal density of x[t] about
m(x[t - 1]). Those are computed a block at a time and never stored, so memory is linear in the
nodes. Their number is a run-time value: arrays have the shape (step, block, node, unit), with room
for the most blocks, and the loops stop at the last one in use.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.integrate.forward_backward import choose, finite, log_total
from remarg.integrate.state_space import StateSpace
from remarg.ir.pytree import record, static

_LOG_ROOT_TWO_PI = np.log(2 * np.pi) / 2


@record
class Lattice:
    """Evenly spaced nodes about a centre, for each step and unit, and the sd of each move.

    Attributes
    ----------
    lawless
        As in `StateSpace`.
    blocks
        How many are in use, each of `block` nodes, out of `room`.
    """

    centre: Array
    spacing: Array
    sd: Array
    lawless: Array
    blocks: Array
    block: int = static()
    room: int = static()

    @property
    def count(self) -> Array:
        return self.blocks * self.block

    def at(self, number: Array) -> Array:
        """Return the nodes with some number, by step and unit."""
        return self.centre + self.spacing * (number - (self.count - 1) / 2)

    def of_block(self, j: Array) -> Array:
        """Return the nodes of a block, on a new axis before that of the units."""
        return jax.vmap(self.at, out_axes=-2)(j * self.block + jnp.arange(self.block))

    def step(self, t: Array) -> Lattice:
        arrays = (a[t] for a in (self.centre, self.spacing, self.sd, self.lawless))
        return Lattice(*arrays, self.blocks, self.block, self.room)  # type: ignore

    def filled(self, function: Callable[[Array], Any], axis: int = 0) -> Any:
        """Return a function of each block in use, stacked along an axis, with 0 for the others."""

        def blank(kind: jax.ShapeDtypeStruct) -> Array:
            return jnp.zeros((*kind.shape[:axis], self.room, *kind.shape[axis:]))

        def put(j: Array, whole: Any) -> Any:
            update = lambda a, b: lax.dynamic_update_index_in_dim(a, b, j, axis)  # noqa: E731
            return jax.tree.map(update, whole, function(j))

        empty = jax.tree.map(blank, jax.eval_shape(function, self.blocks))
        return lax.fori_loop(0, self.blocks, put, empty)

    def log_sum(self, logs: Callable[[Array], Array], shape: tuple[int, ...]) -> Array:
        """Return the log of the sum over all nodes, given the logs for a block on a first axis."""

        def add(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            top = jnp.maximum(state[0], jnp.max(new := logs(j), axis=0))
            earlier = state[1] * jnp.exp(state[0] - finite(top))
            return top, earlier + jnp.sum(jnp.exp(new - finite(top)), axis=0)

        top, mass = lax.fori_loop(
            0, self.blocks, add, (jnp.full(shape, -jnp.inf), jnp.zeros(shape))
        )
        return top + jnp.log(mass)


def terms(space: StateSpace, lattice: Lattice, nodes: Array) -> tuple[Array, Array]:
    """Return the data's log density and m at the nodes of a block of every step."""

    def at(x: Array) -> tuple[Array, Array]:
        mean = space.moved(x[..., None], jnp.zeros(space.shape))[..., 0]
        return space.data(x[..., None]), jnp.where(lattice.lawless, 0, mean)

    return jax.vmap(at, 1, 1)(nodes)


class Filtered(NamedTuple):
    """The result of a forward pass.

    Attributes
    ----------
    means, before
        For each node of the step before: m, and the log of its filtered probability.
    predicted
        For each node, the log of the sum of exp(before - z² / 2), where z is the move in sds.
    last
        The log filtered probabilities of the last step.
    """

    value: Array
    means: Array
    before: Array
    predicted: Array
    last: Array


def forward(space: StateSpace, lattice: Lattice) -> Filtered:
    data, means = lattice.filled(lambda j: terms(space, lattice, lattice.of_block(j)), axis=1)
    length, size = lattice.centre.shape

    def step(before: Array, now: Any) -> tuple[Array, Any]:
        t, heights, mean = now
        own = lattice.step(t)

        def predict(j: Array) -> Array:
            def logs(i: Array) -> Array:
                z = (own.of_block(j) - mean[i][:, None]) / own.sd
                # A NaN at a node of no weight, as from an overflow far out, is no part of the sum.
                return jnp.where(
                    before[i][:, None] == -jnp.inf, -jnp.inf, before[i][:, None] - z * z / 2
                )

            return lattice.log_sum(logs, (lattice.block, size))

        predicted = lattice.filled(predict)
        mass = lattice.log_sum(lambda j: predicted[j] + heights[j], (size,))
        after = lattice.filled(lambda j: predicted[j] + heights[j] - finite(mass))
        return after, (mass, before, predicted)

    first = jnp.full(data.shape[1:], -jnp.log(lattice.count))  # m of step 0 reads no node
    last, (masses, before, predicted) = lax.scan(step, first, (jnp.arange(length), data, means))
    masses += jnp.log(lattice.spacing / lattice.sd) - _LOG_ROOT_TWO_PI
    return Filtered(
        jnp.sum(jnp.where(space.live, masses, 0), axis=0), means, before, predicted, last
    )


def pair_weight(before: Array, z: Array, predicted: Array, weight: Array) -> Array:
    """Return the posterior probability of a move to a node whose own probability is `weight`."""
    share = jnp.exp(before - z * z / 2 - predicted)
    return jnp.where((weight > 0) & (before > -jnp.inf), weight * share, 0)


class Smoothed(NamedTuple):
    """The result of a backward pass, in which z is a move in sds.

    Attributes
    ----------
    weights
        The posterior probability of each node.
    pulls
        For each node of the step before, the sum of z over the moves from it, by their weights.
    excess
        For each step and unit, the posterior mean of z² - 1.
    """

    weights: Array
    pulls: Array
    excess: Array


def backward(lattice: Lattice, filtered: Filtered) -> Smoothed:
    length, size = lattice.centre.shape

    def step(weights: Array, now: Any) -> tuple[Array, Any]:
        t, mean, before, predicted = now
        own = lattice.step(t)

        def moments(i: Array) -> tuple[Array, ...]:
            def add(j: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
                z = (own.of_block(j)[:, None] - mean[i]) / own.sd
                pairs = pair_weight(before[i], z, predicted[j][:, None], weights[j][:, None])
                z = jnp.where(pairs > 0, z, 0)
                powers = (pairs, pairs * z, pairs * (z * z - 1))
                return tuple(a + jnp.sum(b, axis=0) for a, b in zip(sums, powers, strict=True))

            return lax.fori_loop(0, lattice.blocks, add, (jnp.zeros((lattice.block, size)),) * 3)

        earlier, pulls, excess = lattice.filled(moments)
        return earlier, Smoothed(weights, pulls, jnp.sum(excess, axis=(0, 1)))

    last = lattice.filled(lambda j: jnp.exp(filtered.last[j]))
    return lax.scan(step, last, (jnp.arange(length), *filtered[1:4]), reverse=True)[1]


def path(lattice: Lattice, filtered: Filtered, uniforms: Array) -> Array:
    """Draw a node for each step and unit, backwards: first its block, and then its place in that.

    Each step has two rows of `uniforms`.
    """
    length, size = lattice.centre.shape
    in_use = (jnp.arange(lattice.room) < lattice.blocks)[:, None]

    def drawn(t: Array, logs: Callable[[Array], Array]) -> Array:
        masses = lattice.filled(lambda j: log_total(logs(jnp.full(size, j))))
        block = choose(jnp.where(in_use, masses, -jnp.inf), uniforms[t, 0])
        return lattice.step(t).at(block * lattice.block + choose(logs(block), uniforms[t, 1]))

    def step(later: Array, t: Array) -> tuple[Array, Array]:
        def logs(block: Array) -> Array:
            before, mean = (a[t + 1, block, :, units].T for a in (filtered.before, filtered.means))
            z = (later - mean) / lattice.sd[t + 1]
            return jnp.where(before > -jnp.inf, before - z * z / 2, -jnp.inf)

        return (x := drawn(t, logs)), x

    units = jnp.arange(size)
    last = drawn(jnp.array(length - 1), lambda block: filtered.last[block, :, units].T)
    earlier = lax.scan(step, last, jnp.arange(length - 1), reverse=True)[1]
    return jnp.concatenate([earlier, last[None]])
