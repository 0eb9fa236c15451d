"""A crossed likelihood in which the smaller factors are left to the sampler.

Integrating them too takes dozens of integrals over the largest factor for each gradient, and as
many for each draw of the effects. Sampling them takes one, and makes each level of the largest
factor a subject, which can be left out. `for_sampling` takes a likelihood and returns the one that
`nuts` should run on. Both have the same posterior.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer.reparam import Reparam

from remarg.errors import StructureError
from remarg.frontend.sites import FITTED, Aspect, Kind
from remarg.frontend.wrappers import unwrap
from remarg.integrate.plan import largest_factor
from remarg.likelihood.bound import BoundModel, bind
from remarg.likelihood.likelihood import Likelihood
from remarg.likelihood.parameters import Space
from remarg.likelihood.parts import Parts

_MOST_SAMPLED = 2000  # coordinates, which is the most that the search for the mode takes
_LOCATION_SCALE = (dist.Normal, dist.Cauchy, dist.Logistic, dist.Gumbel)


class _NonCentred(Reparam):
    """Samples a location-scale effect in standard units, so that a small scale makes no funnel."""

    def __call__(self, name: str, fn: Any, obs: Any) -> tuple[Any, Any]:
        base = unwrap(fn)
        if isinstance(base, dist.MultivariateNormal):
            standard = dist.Normal()
        elif isinstance(base, dist.StudentT):
            standard = dist.StudentT(base.df)
        elif type(base) in _LOCATION_SCALE:
            standard = type(base)(0.0, 1.0)
        else:
            return fn, obs
        z = numpyro.sample(f"{name}_decentered", standard.expand(fn.shape()).to_event(fn.event_dim))
        if isinstance(base, dist.MultivariateNormal):
            return None, base.loc + jnp.squeeze(base.scale_tril @ z[..., None], -1)
        return None, base.loc + base.scale * z


def _with_largest_alone(part: BoundModel) -> BoundModel | None:
    traced, kept = part.traced, tuple(largest_factor(part.table).sites)
    others = [name for name in part.effects if name not in kept]
    # An effect whose prior has no parameter is left as it is, as when the user non-centred it.
    scaled = traced.graph.reached(traced.values_of(*FITTED).values())
    config = {
        name: _NonCentred()
        for name in others
        if traced.vars[Aspect.VALUE, name] in scaled
        and f"{name}_decentered" not in part.sites
        and not part.masked(name).any()
    }
    call = part.call.on(handlers.reparam(part.call.model, config))
    try:
        alone = bind(call, replace(part.options, effects=kept))
    except StructureError:
        return None
    sampled = Space.of(alone, alone.visible(Kind.PARAMETER)).sites
    return alone if len(sampled) <= _MOST_SAMPLED else None


def for_sampling(lik: Likelihood) -> Likelihood:
    """Return a likelihood with the same posterior, which is `lik` unless another is quicker."""
    part, options = lik.parts[0], lik.parts[0].options
    # These describe the blocks, or keep apart the levels of separate parts.
    by_block = (options.counts, options.weights, options.subjects)
    whole = len(lik.parts) > 1 or lik.parts.distributed or any(a is not None for a in by_block)
    if whole or not part.has_importance_points:
        return lik
    alone = part.cached("largest factor alone", lambda: _with_largest_alone(part))
    return lik if alone is None else Likelihood(Parts((alone,)))


def as_sampled(lik: Likelihood, idata: Any) -> Likelihood:
    """Return the likelihood whose subjects a container has: `lik`, or that of `for_sampling`."""
    facts = idata.sample_stats.attrs if hasattr(idata, "sample_stats") else {}
    return for_sampling(lik) if "rule" in facts else lik  # only `nuts` records its rule
