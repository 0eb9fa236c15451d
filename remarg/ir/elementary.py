"""Stand-ins for elementwise JAX functions that have a better derivative or run faster.

Each takes and returns arrays, as the function that it replaces does. The exponential and the
logarithm are written as plain arithmetic, which XLA can vectorise on a CPU.
"""

from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import Chebyshev, Polynomial

_VECTORISE_FROM = 1000  # elements; below this the longer compilation is not repaid
# log 2 as a sum. The first addend has few bits, so that its multiples by integers are exact.
_LOG_TWO_HIGH, _LOG_TWO_LOW = 726817 / 2**20, 4.7493250390316726e-07
_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023  # of a float64
# Where the power of two in exp(x) has the bits of 0 and of infinity.
_UNDERFLOW, _OVERFLOW = -_EXPONENT_BIAS * np.log(2), (_EXPONENT_BIAS + 1) * np.log(2)
# The polynomial p, highest power first, of the (6, 6) Padé approximant exp(x) ≈ p(x) / p(-x).
_PADE = [1 / 665280, 1 / 15840, 1 / 792, 1 / 66, 5 / 44, 1 / 2, 1.0]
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
    """Return a polynomial in s², highest power first, that is 2 atanh(s) / s up to s = reach.

    The Taylor series 2 + 2s²/3 + 2s⁴/5 + ..., taken far past double precision, is shortened by
    dropping its highest Chebyshev terms (Chebyshev economisation).
    """
    taylor = Polynomial(2 / np.arange(3, 43, 2)).convert([0, reach**2], Chebyshev)
    return [*taylor.truncate(terms).convert(kind=Polynomial).coef[::-1].tolist(), 2.0]


# log(u) = 2 atanh(s) with s = (u - 1) / (u + 1). |s| is at most 0.1716 for u from 1/√2 to √2, and
# 1/3 for u from 1 to 2. The numbers of terms are those that reach double precision there.
_NEAR_ONE, _UP_TO_TWO = _economised(0.1716, 7), _economised(1 / 3, 10)


def _polynomial(coefficients: list[float], x: Array) -> Array:
    """Evaluate by Horner's rule, highest power first."""
    first, second, *rest = coefficients
    return reduce(lambda value, term: value * x + term, rest, first * x + second)


def _log1p_ratio(above: Array, below: Array | int, coefficients: list[float]) -> Array:
    """Compute log(1 + above / below) for a small ratio, by arithmetic that XLA can vectorise."""
    s = above / (2 * below + above)
    return s * _polynomial(coefficients, s * s)


def _log_series(u: Array, excess: Array) -> Array:
    """Compute log(u) as e log 2 + log m, where u = m 2^e and m is between 1/√2 and √2.

    `excess` is u - 1, which keeps its digits when u is near 1.
    """
    bits = lax.bitcast_convert_type(u, jnp.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    mantissa = lax.bitcast_convert_type(bits - (exponent << _MANTISSA_BITS), jnp.float64)
    rest = _log1p_ratio(lax.select(exponent == 0, excess, mantissa - 1), 1, _NEAR_ONE)
    value = exponent.astype(jnp.float64) * np.log(2) + rest
    # u √u is NaN for a negative u or a NaN, and inf for inf.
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
    """Return two numbers whose ratio is exp(x), so that a caller divides once.

    With x = k log 2 + r, exp(x) is 2^k exp(r): 2^k is built from its bits, and exp(r) by Padé.
    """
    x = jnp.where(x < _UNDERFLOW, _UNDERFLOW, x)
    twos = lax.floor(x * np.log2(np.e) + 0.5)
    rest = x - twos * _LOG_TWO_HIGH - twos * _LOG_TWO_LOW
    odd, even = rest * _polynomial(_PADE[1::2], rest * rest), _polynomial(_PADE[::2], rest * rest)
    # Adding 2^52 leaves an integer in the lowest bits, from where it is shifted into the exponent.
    biased = twos + (2.0**_MANTISSA_BITS + _EXPONENT_BIAS)
    bits = lax.bitcast_convert_type(biased, jnp.int64) << _MANTISSA_BITS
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
    """Compute 1 / (1 + exp(-x)) for x up to 0."""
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
    """Compute log(exp(x) + exp(y)), with derivatives that hold at infinite values too."""
    gap = jnp.subtract(x, y)
    value = jnp.maximum(x, y) + log1p_exp(-jnp.abs(gap))
    return jnp.where(jnp.isnan(gap), jnp.add(x, y), value)


def _share(x: Array, y: Array) -> Array:
    """Return exp(x) / (exp(x) + exp(y)), which is a half where both are the same infinity."""
    return lax.logistic(jnp.where(jnp.isinf(x) & (x == y), 0, jnp.subtract(x, y)))


logaddexp.defjvps(
    lambda tangent, _, x, y: tangent * _share(x, y), lambda tangent, _, x, y: tangent * _share(y, x)
)
