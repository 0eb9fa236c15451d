"""Where an observation lies in its own distribution.

`chances` takes a site's law and its value y, and gives P(Y < y) and P(Y <= y) for each element. For
a censored value they are the distribution function at the two ends of its interval. A point drawn
uniformly between the two is uniform on (0, 1) if the law is true (Dunn and Smyth, 1996).
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import lax
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import ndtr
from numpyro.distributions import Distribution

from remarg.distributions.event_time import EventTime
from remarg.errors import StructureError
from remarg.frontend.wrappers import integer_bounds, layers

_ONE_SIDED = (dist.LeftCensoredDistribution, dist.RightCensoredDistribution)
_MOST_TERMS = 2_000  # of a sum of probabilities; a longer one costs more than the draws would

type _Pair = tuple[jax.Array, jax.Array]


class Chances(NamedTuple):
    """One evaluation of a law at its observations.

    Attributes
    ----------
    below, up_to
        P(Y < y) and P(Y <= y).
    fitted
        The law's mean, or what stands for it.
    drawn
        Whether the chances are only the 0 or 1 of a single draw, and so must be averaged.
    independent
        Whether the elements' residuals are independent under the law.
    """

    below: jax.Array
    up_to: jax.Array
    fitted: jax.Array
    drawn: bool = False
    independent: bool = True


def _summed(law: Distribution, y: jax.Array, largest: float) -> _Pair:
    """Add the probabilities of the whole numbers below y."""
    least = integer_bounds(law)[0]
    if least is None:
        raise NotImplementedError

    def add(k: jax.Array, total: jax.Array) -> jax.Array:
        value = jnp.full(y.shape, k, y.dtype)
        return total + jnp.where((value >= least) & (value < y), jnp.exp(law.log_prob(value)), 0)

    first, last = jnp.min(jnp.asarray(least, int)), jnp.asarray(largest, int)
    below = lax.fori_loop(first, last, add, jnp.zeros(y.shape))
    return below, below + jnp.exp(law.log_prob(y))


def _from_cdf(law: Distribution, y: jax.Array) -> _Pair:
    if law.event_dim:
        raise NotImplementedError
    up_to = law.cdf(y.astype(float))
    return (up_to - jnp.exp(law.log_prob(y)) if law.support.is_discrete else up_to), up_to


def _censored(name: str, law: Distribution, y: jax.Array) -> _Pair | None:
    """Return None for a law without censoring."""
    if isinstance(law, EventTime):
        start = end = law.cdf(y)
        if law.upper is not None:
            bounded = law.upper < jnp.inf
            end = jnp.where(bounded, law.cdf(jnp.where(bounded, law.upper, y)), 1)
        return start, jnp.where(law.event, end, 1)
    if isinstance(law, _ONE_SIDED):
        below, up_to = _from_cdf(law.base_dist, y)
        if isinstance(law, dist.LeftCensoredDistribution):
            return jnp.where(law.censored, 0, below), up_to
        return jnp.where(law.censored, up_to, below), jnp.where(law.censored, 1, up_to)
    for layer in layers(law):
        if isinstance(layer, EventTime) or "Censored" in type(layer).__name__:
            raise StructureError(
                f"Site {name!r} is censored through {type(law).__name__}, whose intervals cannot "
                "be read. For residuals, write it as a remarg.EventTime, which takes `upper`, or "
                "as a LeftCensoredDistribution or a RightCensoredDistribution."
            )
    return None


def _fitted(law: Distribution, y: jax.Array, counted: jax.Array) -> jax.Array:
    """Return the mean, or else the median, or else NaN. For an event time, return the hazard."""
    if isinstance(law, EventTime):  # at one time for all, since a row's own time is its outcome
        time = jnp.nanmedian(jnp.where(counted & (y > 0), y, jnp.nan))
        return jnp.exp(law.log_hazard(jnp.full(y.shape, time)))
    if isinstance(law, dist.CategoricalProbs | dist.CategoricalLogits):
        return law.probs @ jnp.arange(law.probs.shape[-1])
    law = law.base_dist if isinstance(law, _ONE_SIDED) else law
    # numpyro reshapes the parameters of a law that it censors, after which `mean` may fail.
    with suppress(NotImplementedError, ValueError):
        # A Cauchy's mean is NaN, and its `loc` is its median.
        return jnp.where(jnp.isfinite(law.mean), law.mean, getattr(law, "loc", jnp.nan))
    with suppress(NotImplementedError, ImportError):  # some need tensorflow_probability
        return law.icdf(jnp.full(y.shape, 0.5))
    return jnp.full(y.shape, jnp.nan)


def chances(
    name: str,
    law: Distribution,
    y: jax.Array,
    counted: jax.Array,
    largest: float,
    key: jax.Array,
    averaged: bool,
) -> Chances:
    """Place each observation in its law, exactly if that can be done.

    Parameters
    ----------
    law, y
        The site's distribution without its wrappers, and its value in the site's whole shape.
    counted, largest
        Which elements are not masked, and the largest of those.
    averaged
        Whether the result is to be averaged over draws of the effects. One draw of the outcome for
        each then costs least, and its rank is exactly uniform.
    """
    fitted = _fitted(law, y, counted)
    if (ends := _censored(name, law, y)) is not None:
        return Chances(*ends, fitted)
    if isinstance(law, dist.MultivariateNormal) and not averaged:
        # Each element given those before it, which makes them independent.
        root = jnp.broadcast_to(law.scale_tril, (*y.shape, y.shape[-1]))
        share = ndtr(solve_triangular(root, (y - law.loc)[..., None], lower=True)[..., 0])
        return Chances(share, share, fitted)

    def by_sum() -> Chances:
        return Chances(*_summed(law, y, largest), fitted)

    def by_cdf() -> Chances:
        return Chances(*_from_cdf(law, y), fitted)

    def by_draw() -> Chances:
        draw = law.expand(y.shape[: y.ndim - law.event_dim]).sample(key)
        centre = jnp.where(jnp.isnan(fitted), draw, fitted)
        return Chances(draw < y, draw <= y, centre, True, not law.event_dim)

    ways: list[Callable[[], Chances]] = [by_sum, by_cdf, by_draw]
    if averaged:
        ways = [by_draw, by_cdf, by_sum]
    elif largest > _MOST_TERMS:
        ways = [by_cdf, by_draw, by_sum]
    for way in ways:
        with suppress(NotImplementedError):
            return way()
    raise StructureError(
        f"{type(law).__name__} has no `cdf` and no `sample`, so site {name!r} has no residuals. "
        "Give the class either method."
    )
