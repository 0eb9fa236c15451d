"""Look through the wrappers that plates, masks and `to_event` put round a distribution.

Takes a site's distribution, and returns the one that the user wrote, its mask, or facts about its
support.
"""

import copy
from collections.abc import Iterator

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import Distribution, constraints

_WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)


def unwrap(fn: Distribution) -> Distribution:
    """Return the distribution as the user first wrote it."""
    while isinstance(fn, _WRAPPERS):
        fn = fn.base_dist
    return fn


def unmasked(fn: Distribution) -> Distribution:
    """Return a distribution of the same shape without its masks."""
    base = unwrap(fn)
    batch = fn.shape()[: len(fn.shape()) - base.event_dim]
    return base.expand(batch).to_event(fn.event_dim - base.event_dim)


def layers(fn: Distribution) -> Iterator[Distribution]:
    """Yield a distribution and those that it is built from, as a mixture is from components."""
    yield fn
    inner = [getattr(fn, name, None) for name in ("base_dist", "component_distribution")]
    for layer in (*inner, *getattr(fn, "component_distributions", ())):
        if isinstance(layer, Distribution):
            yield from layers(layer)


def trials_of(fn: Distribution) -> Array | None:
    """Return the number of trials behind each element of a binomial or a multinomial, or None."""
    base = unwrap(fn)
    # A negative binomial has a total_count too, which is its size.
    if hasattr(base, "total_count") and hasattr(base.support, "upper_bound"):
        return jnp.expand_dims(jnp.asarray(base.total_count), range(-base.event_dim, 0))
    inner = (trials_of(layer) for layer in layers(base) if layer is not base)
    return next((trials for trials in inner if trials is not None), None)


def mask_of(fn: Distribution) -> Array | None:
    """Return which of the unwrapped distribution's draws count, or None if there is no mask."""
    mask, base = None, unwrap(fn)
    while isinstance(fn, _WRAPPERS):
        if isinstance(fn, dist.MaskedDistribution):
            # The mask is private, but on a log density of 1 it shows as the elements left at 1.
            probe, zeros = copy.copy(fn), jnp.zeros(fn.shape())
            probe.base_dist = dist.Delta(zeros, log_density=1.0, event_dim=fn.event_dim)
            own = probe.log_prob(zeros) != 0
            own = own.reshape(own.shape + (1,) * (fn.event_dim - base.event_dim))
            mask = own if mask is None else mask & own
        fn = fn.base_dist
    return mask


def scalar_support(support: constraints.Constraint) -> constraints.Constraint:
    """Return a support without the event axes that `to_event` declares."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def integer_bounds(base: Distribution) -> tuple[int | Array | None, int | Array | None]:
    """Return the ends of a support that is a range of integers, with None for one it lacks."""
    support = base.support
    if support is constraints.boolean:
        return 0, 1
    if base.event_dim or not support.is_discrete:
        return None, None
    return getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)


def sum_events(values: Array, rank: int) -> Array:
    """Sum trailing axes until `rank` are left."""
    return jnp.sum(values, axis=tuple(range(rank, jnp.ndim(values))))
