"""Densities that equal numpyro's, and keep their digits as the overdispersion vanishes.

`stabilised` takes an outcome's distribution, and returns it with these classes in place of
numpyro's beta-binomial and negative binomial.
"""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.nn import softplus
from jax.scipy.special import gammaln
from numpyro.distributions.conjugate import NegativeBinomialLogits
from numpyro.distributions.util import validate_sample

_LARGE = 1e3  # from here the first term of Stirling's series is right to 1e-11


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


_STABLE: dict[type, type[dist.Distribution]] = {
    dist.BetaBinomial: _BetaBinomial,
    NegativeBinomialLogits: _NegativeBinomialLogits,
}


def _is_unstable(node: object) -> bool:
    return type(node) in _STABLE


def _swapped(node: dist.Distribution) -> dist.Distribution:
    if not _is_unstable(node):
        return node
    children, static = node.tree_flatten()
    return _STABLE[type(node)].tree_unflatten(static, children)


def stabilised(fn: dist.Distribution) -> dist.Distribution:
    """Return a distribution with these classes in place of numpyro's, at any depth."""
    found = any(map(_is_unstable, jax.tree.leaves(fn, is_leaf=_is_unstable)))
    return jax.tree.map(_swapped, fn, is_leaf=_is_unstable) if found else fn
