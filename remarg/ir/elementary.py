"""Stand-ins for elementwise JAX functions that have a better derivative or run faster."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import Chebyshev, Polynomial

_VECTORISE_FROM = 1000  # elements; below this the longer compilation is not repaid
_LOG_TWO = (726817 / 2**20, 4.7493250390316726e-07)  # the first part has exact multiples
# Where the power of two in exp(x) has the bits of 0 and of infinity.
_UNDERFLOW, _OVERFLOW = -1023 * np.log(2), 1024 * np.log(2)
_PADE = [1 / 665280, 1 / 15840, 1 / 792, 1 / 66, 5 / 44, 1 / 2, 1.0]  # exp(x) ≈ p(x) / p(-x)
_SQRT_HALF_BITS = int(np.sqrt(0.5).view(np.int64))


# JAX gives `abs` its right-hand derivative at 0 but `maximum` the mean of both sides. Stable
# forms of log(1 + exp(x)) combine the two, and then have a wrong gradient at exactly 0.
def maximum_from_right(x: Array, bound: Array) -> Array:
    return jnp.where(x < bound, bound, x)


def minimum_from_right(x: Array, bound: Array) -> Array:
    return jnp.where(x >= bound, bound, x)


def product_or_zero(factor: Array, x: Array) -> Array:
    """Multiply, taking zero times an overflow or a NaN to be zero."""
    return factor * jnp.where((factor == 0) & ~jnp.isfinite(x), 0, x)


def xlogy(x: Array, y: Array) -> Array:
    """Compute x log(y) with a finite derivative in y where x and y are both 0."""
    return x * log(jnp.where(x == 0, 1, y))


def xlog1py(x: Array, y: Array) -> Array:
    return x * log1p(jnp.where(x == 0, 0, y))


def _economised(reach: float, terms: int) -> list[float]:
    """Return a polynomial in s², highest power first, that is 2 atanh(s) / s up to s = reach."""
    taylor = Polynomial(2 / np.arange(3, 43, 2)).convert([0, reach**2], Chebyshev)
    return [*taylor.truncate(terms).convert(kind=Polynomial).coef[::-1].tolist(), 2.0]


_NEAR_ONE, _UP_TO_TWO = _economised(0.1716, 7), _economised(1 / 3, 10)


def _polynomial(coefficients: list[float], x: Array) -> Array:
    value: Any = coefficients[0]
    for term in coefficients[1:]:
        value = value * x + term
    return value


def _log1p_ratio(above: Array, below: Any, coefficients: list[float]) -> Array:
    """Compute log(1 + above / below) for a small ratio, by arithmetic that XLA can vectorise."""
    s = above / (2 * below + above)
    return s * _polynomial(coefficients, s * s)


def _log_series(u: Array, excess: Array) -> Array:
    """Compute log(u), given excess = u - 1."""
    bits = lax.bitcast_convert_type(u, jnp.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    mantissa = lax.bitcast_convert_type(bits - (exponent << 52), jnp.float64)
    rest = _log1p_ratio(lax.select(exponent == 0, excess, mantissa - 1), 1, _NEAR_ONE)
    value = exponent.astype(jnp.float64) * np.log(2) + rest
    return jnp.where((u > 0) & (u < np.inf), value, jnp.where(u == 0, -np.inf, u * jnp.sqrt(u)))


def _logarithm(compute: Callable[[Array], Array], offset: int) -> Callable[[Array], Array]:
    """Give the exact derivative to a series for log(offset + x)."""
    function = jax.custom_jvp(jax.jit(compute, inline=True))
    function.defjvps(lambda tangent, _, x: tangent / (offset + x if offset else x))
    return function


_log = _logarithm(lambda x: _log_series(x, x - 1), 0)
_log1p = _logarithm(lambda x: _log_series(1 + x, x), 1)


def _is_long(x: Array) -> bool:
    return x.size >= _VECTORISE_FROM and x.dtype == jnp.float64


def log(x: Array) -> Array:
    return _log(x) if _is_long(x) else lax.log(x)


def log1p(x: Array) -> Array:
    return _log1p(x) if _is_long(x) else lax.log1p(x)


def _exp_ratio(x: Array) -> tuple[Array, Array]:
    """Return two numbers whose ratio is exp(x), so that a caller divides once."""
    x = jnp.where(x < _UNDERFLOW, _UNDERFLOW, x)
    twos = lax.floor(x * np.log2(np.e) + 0.5)
    rest = x - twos * _LOG_TWO[0] - twos * _LOG_TWO[1]
    odd, even = rest * _polynomial(_PADE[1::2], rest * rest), _polynomial(_PADE[::2], rest * rest)
    bits = lax.bitcast_convert_type(twos + (2.0**52 + 1023), jnp.int64) << 52
    return lax.bitcast_convert_type(bits, jnp.float64) * (even + odd), even - odd


def exp(x: Array) -> Array:
    """Compute exp(x) by arithmetic alone, which vectorises on a short axis where XLA's does not."""
    if x.dtype != jnp.float64:
        return lax.exp(x)
    return lax.div(*_exp_ratio(jnp.where(x > _OVERFLOW, _OVERFLOW, x)))


def logistic(x: Array) -> Array:
    return 1 / (1 + exp(-x))


@jax.custom_jvp
@partial(jax.jit, inline=True)
def _lower_logistic(x: Array) -> Array:
    above, below = _exp_ratio(x)
    return above / (above + below)


_lower_logistic.defjvps(lambda tangent, p, _: tangent * (p * (1 - p)))


@jax.custom_jvp
@partial(jax.jit, inline=True)
def _log1p_exp(x: Array) -> Array:
    return _log1p_ratio(*_exp_ratio(x), _UP_TO_TWO)


_log1p_exp.defjvps(lambda tangent, _, x: tangent * _lower_logistic(x))


def log1p_exp(x: Array) -> Array:
    """Compute log(1 + exp(x)) for x up to 0."""
    return _log1p_exp(x) if x.dtype == jnp.float64 else lax.log1p(lax.exp(x))


@jax.custom_jvp
def logaddexp(x: Array, y: Array) -> Array:
    gap = jnp.subtract(x, y)
    value = jnp.maximum(x, y) + log1p_exp(-jnp.abs(gap))
    return jnp.where(jnp.isnan(gap), jnp.add(x, y), value)


def _share(x: Array, y: Array) -> Array:
    """Return exp(x) / (exp(x) + exp(y)), which is a half where both are the same infinity."""
    return lax.logistic(jnp.where(jnp.isinf(x) & (x == y), 0, jnp.subtract(x, y)))


logaddexp.defjvps(
    lambda tangent, _, x, y: tangent * _share(x, y), lambda tangent, _, x, y: tangent * _share(y, x)
)
