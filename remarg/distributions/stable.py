"""Densities that equal numpyro's, and keep their digits where numpyro's lose them.

That is as an overdispersion vanishes, in the upper tail of an ordinal outcome, and at huge counts.
`stabilised` takes an outcome's distribution and values, and returns it with these classes in place.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.nn import sigmoid, softplus
from jax.scipy.special import gammaln, xlogy
from jax.typing import ArrayLike
from numpyro.distributions.conjugate import NegativeBinomialLogits
from numpyro.distributions.util import validate_sample

from remarg.ir.pytree import is_traced

_LARGE = 1e3  # from here the first term of Stirling's series is right to 1e-11
# The rounding of a log density grows as the count, and the score as its root. Below this their
# product leaves a standard error right to 0.1%.
_HUGE = 1e7


def log_rising(a: jax.Array, k: jax.Array) -> jax.Array:
    """Return log Γ(a + k) - log Γ(a), whose two terms cancel where a is large.

    There, subtract Stirling's series term by term: log Γ(x) ≈ (x - ½) log x - x + 1/(12x) + const.
    """
    small, large = jnp.where(a < _LARGE, a, 1), jnp.where(a < _LARGE, _LARGE, a)
    stirling = (large - 0.5) * jnp.log1p(k / large) + k * (jnp.log(large + k) - 1)
    stirling -= k / (12 * large * (large + k))
    return jnp.where(a < _LARGE, gammaln(small + k) - gammaln(small), stirling)


class _BetaBinomial(dist.BetaBinomial):
    @validate_sample
    def log_prob(self, value: jax.Array) -> jax.Array:
        a, b, n = self.concentration1, self.concentration0, self.total_count
        ways = gammaln(n + 1.0) - gammaln(value + 1.0) - gammaln(n - value + 1.0)
        return ways + log_rising(a, value) + log_rising(b, n - value) - log_rising(a + b, n)


class _NegativeBinomialLogits(NegativeBinomialLogits):
    @validate_sample
    def log_prob(self, value: jax.Array) -> jax.Array:
        size, logits = self.total_count, self.logits
        ways = log_rising(size, value) - gammaln(value + 1.0)
        return ways - size * softplus(logits) - value * softplus(-logits)


class _OrderedLogistic(dist.OrderedLogistic):
    @validate_sample
    def log_prob(self, value: jax.Array) -> jax.Array:
        # With F the logistic function, F(b) - F(a) = F(b) F(-a) (1 - exp(a - b)).
        shape, last = jnp.broadcast_shapes(value.shape, self.batch_shape), self.cutpoints.shape[-1]
        category, widths = jnp.broadcast_to(value, shape).astype(int), jnp.diff(self.cutpoints)
        between = jnp.log(-jnp.expm1(-jnp.where(widths > 0, widths, 1)))
        ends = [(0, 0)] * (widths.ndim - 1) + [(1, 1)]
        between = jnp.pad(jnp.where(widths > 0, between, -jnp.inf), ends)

        def at(array: jax.Array, index: jax.Array) -> jax.Array:
            array = jnp.broadcast_to(array, (*shape, size := array.shape[-1]))
            return jnp.take_along_axis(array, jnp.clip(index, 0, size - 1)[..., None], -1)[..., 0]

        below = softplus(self.predictor - at(self.cutpoints, category))
        above = softplus(at(self.cutpoints, category - 1) - self.predictor)
        tails = jnp.where(category < last, below, 0) + jnp.where(category > 0, above, 0)
        return at(between, category) - tails


def _log_poisson(count: jax.Array, mean: jax.Array) -> jax.Array:
    """Return Poisson's log density as its maximum less half a deviance (Loader, 2000)."""
    is_large = count >= _LARGE
    small, large = jnp.where(is_large, 0.0, count), jnp.where(is_large, count, _LARGE)
    ratio = jnp.where(is_large, mean, large) / large
    top = -jnp.log(2 * np.pi * large) / 2 - 1 / (12 * large)
    usual = xlogy(small, mean) - gammaln(small + 1) - mean
    return jnp.where(is_large, top + large * (jnp.log(ratio) - (ratio - 1)), usual)


def _log_binomial(count: jax.Array, trials: jax.Array, p: jax.Array, q: jax.Array) -> jax.Array:
    """Return the binomial's, as that of two Poisson counts given their sum."""
    both = _log_poisson(count, trials * p) + _log_poisson(trials - count, trials * q)
    return both - _log_poisson(trials, 1.0 * trials)


class _Poisson(dist.Poisson):
    @validate_sample
    def log_prob(self, value: jax.Array) -> jax.Array:
        return _log_poisson(value, 1.0 * self.rate)


class _BinomialProbs(dist.BinomialProbs):
    @validate_sample
    def log_prob(self, value: jax.Array) -> jax.Array:
        return _log_binomial(value, self.total_count, self.probs, 1 - self.probs)


class _BinomialLogits(dist.BinomialLogits):
    @validate_sample
    def log_prob(self, value: jax.Array) -> jax.Array:
        return _log_binomial(value, self.total_count, sigmoid(self.logits), sigmoid(-self.logits))


_ALWAYS: dict[type, type[dist.Distribution]] = {
    dist.BetaBinomial: _BetaBinomial,
    NegativeBinomialLogits: _NegativeBinomialLogits,
    dist.OrderedLogistic: _OrderedLogistic,
}
# These cost more than numpyro's, whose rows can be summed before the nodes.
_FOR_HUGE_COUNTS: dict[type, type[dist.Distribution]] = {
    dist.Poisson: _Poisson,
    dist.BinomialProbs: _BinomialProbs,
    dist.BinomialLogits: _BinomialLogits,
}


def stabilised(fn: dist.Distribution, value: ArrayLike) -> dist.Distribution:
    """Return a distribution with these classes in place of numpyro's, at any depth."""
    is_huge = not is_traced(value) and np.any(np.asarray(value) >= _HUGE)
    stable = _ALWAYS | _FOR_HUGE_COUNTS if is_huge else _ALWAYS

    def is_unstable(node: object) -> bool:
        return type(node) in stable

    def swapped(node: dist.Distribution) -> dist.Distribution:
        if not is_unstable(node):
            return node
        children, static = node.tree_flatten()
        return stable[type(node)].tree_unflatten(static, children)

    found = any(map(is_unstable, jax.tree.leaves(fn, is_leaf=is_unstable)))
    return jax.tree.map(swapped, fn, is_leaf=is_unstable) if found else fn
