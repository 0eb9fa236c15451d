"""The coordinates and the arrays of an effect that is a state of a chain.

A scan shows a site's law only after it has run, and it needs the site's values to run. So, unlike
those of `charts`, these coordinates depend on the support alone.

A mask never removes a state's law. The state still moves at a masked step, as it does when the
model is simulated, so the step integrates to one.
"""

from collections import defaultdict
from collections.abc import Mapping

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


def unbounded(name: str) -> StructureError:
    return StructureError(
        f"Site {name!r} is a discrete state inside scan, so it needs a finite range of integers "
        "that the data alone decide. Write it as a Categorical, which may have zeros among its "
        "probabilities, and index its values by that."
    )


def support_of(name: str, base: Distribution) -> constraints.Constraint:
    """Return what `stacked` needs of a state's support, which must be known before the scan."""
    if base.support.is_discrete:
        low, high = integer_bounds(base)
        if isinstance(base, Discrete) or low is None or high is None or is_traced(low):
            raise unbounded(name)
        return constraints.integer_greater_than(low)
    if is_traced(base.support):
        raise StructureError(
            f"Site {name!r} is a state inside scan, whose bounds are not constants. Sample an "
            "unbounded state, and transform it."
        )
    return base.support


def stacked(shape: Shape, support: constraints.Constraint, source: Source) -> tuple[Array, Array]:
    """Return a state's values at all steps, and the log Jacobian of the map from coordinates."""
    if support.is_discrete:
        return source(Aspect.CODE, shape) + jnp.asarray(support.lower_bound, int), jnp.zeros(())
    transform = biject_to(support)
    x = source(Aspect.REAL, transform.inverse_shape(shape))
    if support in (constraints.real, constraints.real_vector):
        return x, jnp.zeros(())
    return (value := transform(x)), transform.log_abs_det_jacobian(x, value)


def arrays(base: Distribution, value: Array, volume: Array, mask: Array | None) -> dict:
    """Return the arrays of a state in a scan, by aspect."""
    density = base.log_prob(value)
    if base.support.is_discrete and is_traced(
        base.support
    ):  # the range may be shorter at some steps than at others
        density = jnp.where(base.support(value), density, -jnp.inf)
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
    elif type(base) in (dist.Normal, dist.LogNormal, dist.MultivariateNormal):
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
    found = set[str]()
    for names in loops(sites):
        laws = {n: variables[key] for n in names if (key := (Aspect.UNMASKED, n)) in variables}
        for name in names if laws else ():
            reached = graph.reached([variables[Aspect.VALUE, name]])
            if any(law in reached for other, law in laws.items() if other != name):
                found.update(laws)
                break
    return frozenset(found)
