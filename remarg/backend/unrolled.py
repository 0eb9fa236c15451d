"""Linear algebra on one small matrix per unit, with the units on the last axis."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

_UNROLLED = 4
_LEAST_PIVOT = 1e-24
_WHOLE: dict[Any, Any] = {
    jnp.add: jnp.sum,
    jnp.maximum: jnp.max,
    jnp.minimum: jnp.min,
    jnp.multiply: jnp.prod,
}


def over_first(how: Callable[[Any, Any], Any], a: Array) -> Array:
    """Reduce the first axis; written out where it is short, so that XLA can fuse it."""
    if len(a) <= 2 * _UNROLLED:
        return reduce(how, [lax.index_in_dim(a, i, keepdims=False) for i in range(len(a))])
    return _WHOLE[how](a, axis=0)


def total(a: Array) -> Array:
    return over_first(jnp.add, a)


def largest(a: Array) -> Array:
    return over_first(jnp.maximum, a)


def times(matrix: Array, vector: Array) -> Array:
    return total(jnp.swapaxes(matrix, 0, 1) * vector[:, None])


def transposed_times(matrix: Array, vector: Array) -> Array:
    return total(matrix * vector[:, None])


def diagonal(matrix: Array) -> Array:
    return jnp.stack([matrix[j, j] for j in range(len(matrix))])


def inverse_root(precision: Array) -> tuple[Array, Array, Array]:
    """Return upper triangular S with S S' = precision⁻¹, log det S, and whether that exists.

    A pivot that is not positive is replaced, so that S S' is positive definite regardless.
    """
    q, _, n = precision.shape
    if q == 1:
        pivot = jnp.maximum(jnp.abs(precision), _LEAST_PIVOT)
        return lax.rsqrt(pivot), -0.5 * jnp.log(pivot[0, 0]), precision[0, 0] > _LEAST_PIVOT

    def eliminate(j: Any, state: tuple[Array, ...]) -> tuple[Array, ...]:
        rest, root, log_volume, definite = state
        index = jnp.arange(q)[:, None]
        row, pivot = jnp.where(index > j, rest[j], 0), rest[j, j]
        good = pivot > _LEAST_PIVOT
        pivot = jnp.where(good, pivot, jnp.abs(pivot) + largest(jnp.abs(row)) + _LEAST_PIVOT)
        ratio = row / pivot
        root = jnp.where(index == j, root * lax.rsqrt(pivot), root - root[:, j, None] * ratio)
        return rest - row[:, None] * ratio, root, log_volume - 0.5 * jnp.log(pivot), definite & good

    identity = jnp.broadcast_to(jnp.eye(q)[..., None], precision.shape)
    state: Any = (precision, identity, jnp.zeros(n), jnp.ones(n, bool))
    if q <= _UNROLLED:
        return reduce(lambda s, j: eliminate(j, s), range(q), state)[1:]
    return lax.fori_loop(0, q, eliminate, state)[1:]
