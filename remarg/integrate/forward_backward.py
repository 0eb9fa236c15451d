"""Sums over the paths of discrete chains, by the forward and backward recursions (Rabiner, 1989).

The log weight of a path is the sum over its steps of `single[t, new]` and `joint[t, old, between,
new]`. In a chain of order r, `old` is the state r steps back, and `between` numbers the r - 1 after
it together. The last axis of every array runs over units; in `joint` it may have length 1.

The forward pass gives the filtered law of the last r states, alpha[t]. The backward pass needs only
that: given the states after it, the oldest has the law alpha[t - 1] * exp(joint[t]), normalised.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.backend.unrolled import largest, total

# In the scaled pass a positive factor is raised to _FLOOR, so that no product of three underflows
# and a zero is a true zero. That adds at most _FLOOR / _LEAST to a filtered probability, which
# changes nothing while every possible state is predicted with a probability above _LEAST.
_FLOOR, _LEAST = 1e-100, 1e-30

type Reduce = Callable[[Array], Array]  # along the first axis


def finite(x: Array) -> Array:
    """Put 0 for the log of 0, so that it can be subtracted from itself."""
    return jnp.where(x == -jnp.inf, 0, x)


def log_total(x: Array) -> Array:
    top = finite(largest(x))
    return top + jnp.log(total(jnp.exp(x - top)))


def _by_unit(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _scaled(logs: Array) -> tuple[Array, Array]:
    """Return weights of which each unit's largest is 1, and the log of the divisor."""
    top = finite(largest(_by_unit(logs)))
    return jnp.where(logs == -jnp.inf, 0, jnp.maximum(jnp.exp(logs - top), _FLOOR)), top


def _uniform(joint: Array, size: int) -> Array:
    states, between = joint.shape[1:3]
    return jnp.full((states, between, size), 1 / (states * between))


def _scaled_filter(single: Array, joint: Array, live: Array) -> tuple[Array, Array, Array, Array]:
    """Return the log sums, alpha after the last step and before each, and if they may be wrong."""

    def step(carry: tuple[Array, Array], now: Any) -> tuple[Any, Any]:
        (alpha, least), (own, moves, counts) = carry, now
        predicted = total(alpha[:, :, None] * moves)
        weights = predicted * own
        mass = total(_by_unit(weights))
        after = jnp.where(weights > 0, jnp.maximum(weights / mass, _FLOOR), 0).reshape(alpha.shape)
        low = -largest(_by_unit(jnp.where(weights > 0, -jnp.minimum(predicted, mass), -1)))
        least = jnp.where(counts, jnp.minimum(least, low), least)
        return (jnp.where(counts, after, alpha), least), (alpha, mass)

    (own, own_top), (moves, top) = jax.vmap(_scaled)(single), jax.vmap(_scaled)(joint)
    first = _uniform(joint, live.shape[1]), jnp.ones(live.shape[1])
    (last, least), (alphas, masses) = lax.scan(step, first, (own, moves, live))
    value = jnp.sum(jnp.where(live, jnp.log(masses) + own_top + top, 0), axis=0)
    return value, last, alphas, jnp.any(least < _LEAST)


def log_filter(
    single: Array, joint: Array, live: Array, reduce: Reduce = log_total
) -> tuple[Array, Array, Array]:
    """Return the log sums, and log alpha after the last step and before each.

    With `largest` in place of the sum, this is Viterbi's recursion.
    """

    def step(alpha: Array, now: Any) -> tuple[Array, Any]:
        own, moves, counts = now
        weights = reduce(alpha[:, :, None] + moves) + own
        mass = reduce(_by_unit(weights))
        after = (weights - finite(mass)).reshape(alpha.shape)
        return jnp.where(counts, after, alpha), (alpha, jnp.where(counts, mass, 0))

    first = jnp.log(_uniform(joint, live.shape[1]))
    last, (alphas, masses) = lax.scan(step, first, (single, joint, live))
    return jnp.sum(masses, axis=0), last, alphas


def smoothed(
    last: Array, alphas: Array, joint: Array, live: Array, in_logs: bool, weight: Array | float = 1
) -> tuple[Array, Array]:
    """Return the posterior probabilities of the cells of `single` and `joint`, times a weight."""

    def step(later: Array, now: Any) -> tuple[Array, Any]:
        alpha, moves, counts = now
        if in_logs:
            cells = alpha[:, :, None] + moves
            cells = jnp.exp(cells - finite(largest(cells)))
        else:
            cells = alpha[:, :, None] * moves
        mass, law = total(cells), jnp.where(counts, later.reshape(cells.shape[1:]), 0)
        cells = jnp.where(counts, cells * jnp.where(mass > 0, law / mass, 0), 0)
        earlier = jnp.where(counts, total(jnp.moveaxis(cells, 2, 0)), later)
        if moves.shape[-1] < cells.shape[-1]:  # a product is XLA's quickest sum
            cells = (_by_unit(cells) @ np.ones(cells.shape[-1])).reshape(moves.shape)
        return earlier, (total(law), cells)

    last, joint = (jnp.exp(last), joint) if in_logs else (last, jax.vmap(_scaled)(joint)[0])
    return lax.scan(step, last * weight, (alphas, joint, live), reverse=True)[1]


def _filter(single: Array, joint: Array, live: Array) -> tuple[Array, Any]:
    """Run the scaled pass, which is quicker, and that in logs only if it lost some state."""
    *scaled, unsafe = _scaled_filter(single, joint, live)
    value, *alphas = lax.cond(unsafe, lambda: log_filter(single, joint, live), lambda: (*scaled,))
    return value, (unsafe, *alphas, joint, live)


@jax.custom_vjp
def log_sum(single: Array, joint: Array, live: Array) -> Array:
    """Return each unit's log sum over paths, through the steps that are `live` for it.

    Its derivative by a cell of a table is that cell's posterior probability.
    """
    return _filter(single, joint, live)[0]


def _pull_back(remembered: Any, weight: Array) -> tuple[Array, Array, None]:
    unsafe, *arrays = remembered
    in_logs, scaled = (partial(smoothed, in_logs=how, weight=weight) for how in (True, False))
    of_single, of_joint = lax.cond(unsafe, in_logs, scaled, *arrays)
    return of_single, of_joint, None


log_sum.defvjp(_filter, _pull_back)


def choose(logs: Array, uniform: Array | None) -> Array:
    """Draw an index along the first axis by its weight or, with no `uniform`, take the heaviest."""
    if uniform is None:
        return jnp.argmax(logs, axis=0)
    below = jnp.cumsum(jnp.exp(logs - finite(largest(logs))), axis=0)
    return jnp.sum(below < (1 - uniform) * below[-1], axis=0)


def path(last: Array, alphas: Array, joint: Array, uniforms: Array | None) -> Array:
    """Return one state for each step and unit, chosen backwards from the results of `log_filter`.

    `uniforms` has a row for each step, and one more.
    """
    states, between, size = last.shape

    def step(later: Array, now: Any) -> tuple[Array, Array]:
        alpha, moves, uniform = now
        cells = (alpha[:, :, None] + moves).reshape(states, -1, size)
        old = choose(jnp.take_along_axis(cells, later[None, None], axis=1)[:, 0], uniform)
        return old * between + later // states, later % states

    final, others = (None, None) if uniforms is None else (uniforms[-1], uniforms[:-1])
    return lax.scan(step, choose(_by_unit(last), final), (alphas, joint, others), reverse=True)[1]
