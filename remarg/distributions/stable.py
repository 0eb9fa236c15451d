"""Densities that equal numpyro's, and keep their digits as the overdispersion vanishes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.nn import softplus
from jax.scipy.special import gammaln
from numpyro.distributions.conjugate import NegativeBinomialLogits
from numpyro.distributions.util import validate_sample

_LARGE = 1e3  # from here the first term of Stirling's series is right to 1e-11


def log_rising(a: Any, k: Any) -> jax.Array:
    """Return log Γ(a + k) - log Γ(a), whose two terms cancel where a is large."""
    small, large = jnp.where(a < _LARGE, a, 1), jnp.where(a < _LARGE, _LARGE, a)
    stirling = (large - 0.5) * jnp.log1p(k / large) + k * (jnp.log(large + k) - 1)
    stirling -= k / (12 * large * (large + k))
    return jnp.where(a < _LARGE, gammaln(small + k) - gammaln(small), stirling)


class _BetaBinomial(dist.BetaBinomial):
    @validate_sample
    def log_prob(self, value: Any) -> jax.Array:
        a, b, n = self.concentration1, self.concentration0, self.total_count
        ways = gammaln(n + 1.0) - gammaln(value + 1.0) - gammaln(n - value + 1.0)
        return ways + log_rising(a, value) + log_rising(b, n - value) - log_rising(a + b, n)


class _NegativeBinomialLogits(NegativeBinomialLogits):
    @validate_sample
    def log_prob(self, value: Any) -> jax.Array:
        size, logits = self.total_count, self.logits
        ways = log_rising(size, value) - gammaln(value + 1.0)
        return ways - size * softplus(logits) - value * softplus(-logits)


_STABLE: dict[type, Any] = {
    dist.BetaBinomial: _BetaBinomial,
    NegativeBinomialLogits: _NegativeBinomialLogits,
}


def stabilised(fn: Any) -> Any:
    """Return a distribution with these in place of numpyro's, at any depth."""

    def swap(part: Any) -> Any:
        if type(part) not in _STABLE:
            return part
        children, fixed = part.tree_flatten()
        return _STABLE[type(part)].tree_unflatten(fixed, children)

    parts = jax.tree.leaves(fn, is_leaf=lambda part: type(part) in _STABLE)
    if not any(type(part) in _STABLE for part in parts):
        return fn
    return jax.tree.map(swap, fn, is_leaf=lambda part: type(part) in _STABLE)
