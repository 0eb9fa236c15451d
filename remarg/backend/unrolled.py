"""Linear algebra on one small matrix per unit, with the units on the last axis.

A vector has the shape (q, units) and a matrix (q, q, units). Loops over a small q are written out,
so that XLA fuses them into arithmetic along the units, where LAPACK would take one call for each.
"""

from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

_UNROLLED_SUM = 8  # entries; a longer sum that is written out only adds to the compilation
_UNROLLED_PIVOTS = 4  # the same for an elimination, each of whose steps is much more code
_LEAST_PIVOT = 1e-24  # a curvature below this, which is an sd above 1e12, counts as not positive


def over_first(how: Any, a: Array) -> Array:
    """Reduce the first axis with a `jnp.ufunc`, such as `jnp.add`."""
    if len(a) <= _UNROLLED_SUM:
        return reduce(how, [lax.index_in_dim(a, i, keepdims=False) for i in range(len(a))])
    return how.reduce(a, axis=0)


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

    This is Gaussian elimination, whose column operations turn the identity into S.
    A pivot that is not positive is replaced, so that S S' is positive definite regardless.
    """
    q, _, n = precision.shape
    if q == 1:
        pivot = jnp.maximum(jnp.abs(precision), _LEAST_PIVOT)
        return lax.rsqrt(pivot), -0.5 * jnp.log(pivot[0, 0]), precision[0, 0] > _LEAST_PIVOT

    def eliminate(j: int | Array, state: tuple) -> tuple[Array, Array, Array, Array]:
        rest, root, log_volume, definite = state
        index = jnp.arange(q)[:, None]
        row, pivot = jnp.where(index > j, rest[j], 0), rest[j, j]
        good = pivot > _LEAST_PIVOT
        pivot = jnp.where(good, pivot, jnp.abs(pivot) + largest(jnp.abs(row)) + _LEAST_PIVOT)
        ratio = row / pivot
        root = jnp.where(index == j, root * lax.rsqrt(pivot), root - root[:, j, None] * ratio)
        return rest - row[:, None] * ratio, root, log_volume - 0.5 * jnp.log(pivot), definite & good

    identity = jnp.broadcast_to(jnp.eye(q)[..., None], precision.shape)
    state = (precision, identity, jnp.zeros(n), jnp.ones(n, bool))
    if q <= _UNROLLED_PIVOTS:
        return reduce(lambda s, j: eliminate(j, s), range(q), state)[1:]
    return lax.fori_loop(0, q, eliminate, state)[1:]
