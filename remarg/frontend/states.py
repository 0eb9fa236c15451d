"""The coordinates and the arrays of an effect that is a state of a chain.

A scan shows a site's law only after it has run, and it needs the site's values to run. So, unlike
those of `charts`, these coordinates depend on the support alone.

A mask never removes a state's law. The state still moves at a masked step, as it does when the
model is simulated, so the step integrates to one.
"""

from collections import defaultdict
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import biject_to

from remarg.distributions.discrete import Discrete
from remarg.errors import StructureError
from remarg.frontend.charts import Source
from remarg.frontend.sites import Aspect, Key, Kind, Site
from remarg.frontend.wrappers import integer_bounds
from remarg.ir.graph import Graph, Shape, Var
from remarg.ir.pytree import is_traced


def check(name: str, base: Distribution) -> None:
    """Refuse a state in a scan whose support is not known before the scan runs."""
    discrete = base.support.is_discrete
    bounds = integer_bounds(base) if discrete else jax.tree.leaves(base.support)
    if discrete and (isinstance(base, Discrete) or any(end is None for end in bounds)):
        raise StructureError(
            f"Site {name!r} is a state inside scan, and {type(base).__name__} does not give it a "
            "finite range of integers. Write it as a Categorical, and index its values by that."
        )
    if is_traced(bounds):
        raise StructureError(
            f"Site {name!r} is a state inside scan whose support changes with the step. Give it a "
            "fixed support: a Categorical may have zeros among its probabilities."
        )


def stacked(shape: Shape, support: constraints.Constraint, source: Source) -> tuple[Array, Array]:
    """Return a state's values at all steps, and the log Jacobian of the map from coordinates."""
    if support.is_discrete:
        low, code = getattr(support, "lower_bound", 0), source(Aspect.CODE, shape)
        return code + jnp.asarray(low, int), jnp.zeros(())
    transform = biject_to(support)
    x = source(Aspect.REAL, transform.inverse_shape(shape))
    if support in (constraints.real, constraints.real_vector):
        return x, jnp.zeros(())
    return (value := transform(x)), transform.log_abs_det_jacobian(x, value)


def arrays(base: Distribution, value: Array, volume: Array, mask: Array | None) -> dict:
    """Return the arrays of a state in a scan, by aspect."""
    density = base.log_prob(value)
    found = {Aspect.PRIOR: density + volume, Aspect.DENSITY: density}
    found[Aspect.VALID] = base.support(value)
    if mask is not None:
        mask = jnp.broadcast_to(mask, density.shape)
        followed = lax.cummax(mask.astype(jnp.int32), axis=0, reverse=True) > 0
        found[Aspect.DENSITY] = jnp.where(mask, density, 0.0)
        found[Aspect.NEEDED_PRIOR] = jnp.where(followed, density, 0.0)
    if base.support.is_discrete:
        low, high = integer_bounds(base)
        found[Aspect.STATES] = jnp.max(jnp.asarray(high) - jnp.asarray(low)) + 1
    elif type(base) in (dist.Normal, dist.MultivariateNormal):
        scale = base.scale_tril if base.event_dim else base.scale
        found |= {Aspect.LOCATION: jnp.asarray(base.loc, float), Aspect.SCALE: jnp.asarray(scale)}
    return found


def loops(sites: Mapping[str, Site]) -> list[list[str]]:
    """Return the effects that one line of the model declares several times, in order."""
    by_line = defaultdict(list)
    for name, site in sites.items():
        if site.kind == Kind.EFFECT and site.scan is None:
            by_line[site.line].append(name)
    return [names for names in by_line.values() if len(names) > 1]


def masked_in_loops(
    sites: Mapping[str, Site], graph: Graph, variables: Mapping[Key, Var]
) -> frozenset[str]:
    """Return the masked effects of the loops in which one effect's law depends on another's."""
    found = set()
    for names in loops(sites):
        masked = [name for name in names if (Aspect.MASK, name) in variables]
        for name, following in zip(names, names[1:], strict=False) if masked else ():
            reached = graph.reached([variables[Aspect.VALUE, name]])
            if variables[Aspect.DENSITY, following] in reached:
                found.update(masked)
                break
    return frozenset(found)
