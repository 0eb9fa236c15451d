"""Stand-ins for elementwise JAX functions that have a better derivative or run faster."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_VECTORISE_FROM = 1000  # elements; below this the longer compilation is not repaid
_SQRT_HALF_BITS = int(np.sqrt(0.5).view(np.int64))


# JAX gives `abs` its right-hand derivative at 0 but `maximum` the mean of both sides. Stable
# forms of log(1 + exp(x)) combine the two, and then have a wrong gradient at exactly 0.
def maximum_from_right(x: Array, bound: Array) -> Array:
    return jnp.where(x < bound, bound, x)


def minimum_from_right(x: Array, bound: Array) -> Array:
    return jnp.where(x >= bound, bound, x)


def product_or_zero(factor: Array, x: Array) -> Array:
    """Multiply, taking zero times an overflow to be zero."""
    return factor * jnp.where(factor == 0, 0, x)


def xlogy(x: Array, y: Array) -> Array:
    """Compute x log(y) with a finite derivative in y where x and y are both 0."""
    return x * log(jnp.where(x == 0, 1, y))


def xlog1py(x: Array, y: Array) -> Array:
    return x * log1p(jnp.where(x == 0, 0, y))


def _log_series(u: Array, excess: Array) -> Array:
    """Compute log(u), given excess = u - 1, by arithmetic that XLA can vectorise."""
    bits = lax.bitcast_convert_type(u, jnp.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    mantissa = lax.bitcast_convert_type(bits - (exponent << 52), jnp.float64)
    f = lax.select(exponent == 0, excess, mantissa - 1)
    s = f / (2 + f)
    square = s * s
    series: Any = 1 / 19
    for odd in range(17, 0, -2):
        series = series * square + 1 / odd
    value = exponent.astype(jnp.float64) * np.log(2) + 2 * s * series
    return jnp.where((u > 0) & (u < np.inf), value, jnp.where(u == 0, -np.inf, u * jnp.sqrt(u)))


_log = jax.custom_jvp(jax.jit(lambda x: _log_series(x, x - 1), inline=True))
_log.defjvps(lambda tangent, _, x: tangent / x)
_log1p = jax.custom_jvp(jax.jit(lambda x: _log_series(1 + x, x), inline=True))
_log1p.defjvps(lambda tangent, _, x: tangent / (1 + x))


def _is_long(x: Array) -> bool:
    return x.size >= _VECTORISE_FROM and x.dtype == jnp.float64


def log(x: Array) -> Array:
    return _log(x) if _is_long(x) else lax.log(x)


def log1p(x: Array) -> Array:
    return _log1p(x) if _is_long(x) else lax.log1p(x)
