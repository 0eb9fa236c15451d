"""The coordinates in which each kind of effect is integrated.

A location-scale effect is standardised, however the user centred it, which keeps the integrand
well conditioned as a scale goes to 0 or a correlation to ±1. A prior with a kink or with several
components is cut into smooth pieces, which are enumerated like a discrete effect.

`chart` takes an effect's distribution, and returns its value and its log prior as functions of
its coordinates.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import log

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import Distribution, constraints, transforms

from remarg.distributions.discrete import Discrete
from remarg.errors import StructureError
from remarg.frontend.sites import Aspect
from remarg.frontend.wrappers import integer_bounds, sum_events, unwrap
from remarg.ir.graph import Shape

# Makes an effect's continuous or discrete coordinates, in a given shape.
Source = Callable[[Aspect, Shape], Array]

# The location-scale families, by whether the density has a kink at its location.
_SMOOTH = (dist.Normal, dist.StudentT, dist.Cauchy, dist.Logistic, dist.Gumbel, dist.SoftLaplace)
_KINKED = (dist.Laplace, dist.AsymmetricLaplace)
_MIXTURES = (dist.MixtureSameFamily, dist.MixtureGeneral)
_PLAIN_MAPS = (transforms.AffineTransform, transforms.ExpTransform, transforms.SigmoidTransform)
# On the logit scale: as near to a bound as float64 is accurate, and a step back from there. Both
# points are exact powers of two from the bound, so the slope between them is free of rounding.
_RESOLVED, _BASELINE = 37 * log(2), 7 * log(2)
# On the log scale: floats are dense near 0, and the square of exp(-200) does not underflow.
_NEAR_ZERO = -200.0


@dataclass(frozen=True)
class Chart:
    """An effect's value and prior in terms of its coordinates.

    Attributes
    ----------
    prior
        The log density of the coordinates.
    arrays
        Further arrays of the site.
    """

    value: Array
    prior: Array
    arrays: dict[Aspect, Array] = field(default_factory=dict)


def chart(
    name: str, base: Distribution, shape: Shape, source: Source, unstandardised: bool
) -> Chart:
    """Choose an effect's coordinates; if `unstandardised`, numpyro's unconstrained ones."""
    if base.support.is_discrete:
        return _discrete(name, base, shape, source)
    if isinstance(base, dist.ZeroSumNormal) and len(shape) == base.event_dim:
        raise StructureError(
            f"Site {name!r} is a ZeroSumNormal, whose support ties all subjects together. Give it "
            "a plain Normal prior, and let the intercept take up the mean."
        )
    if unstandardised:
        return _unconstrained(name, base, shape, source, by_component=False)
    if type(base) in _KINKED:
        return _split_at_kink(base, shape, source)
    standard = _standardised(base, shape, source)
    return standard or _unconstrained(name, base, shape, source, isinstance(base, _MIXTURES))


def _standard(base: Distribution) -> tuple[Distribution, Array]:
    """Return the family's member with location 0 and scale 1, and the scale, NaN if invalid."""
    given = {name: getattr(base, name) for name in base.arg_constraints}
    standard = type(base)(**given | {"loc": 0.0, "scale": 1.0})
    return standard, jnp.where(base.scale >= 0, base.scale, jnp.nan)


def _standardised(base: Distribution, shape: Shape, source: Source) -> Chart | None:
    """Write the effect as loc + scale * x, or a plain function of that, if its family allows."""
    maps = []
    if isinstance(base, dist.TransformedDistribution):
        maps, base = base.transforms, unwrap(base.base_dist)
    if not all(type(step) in _PLAIN_MAPS for step in maps):
        return None
    if type(base) in _SMOOTH:
        x, (standard, scale) = source(Aspect.REAL, shape), _standard(base)
        value, prior = base.loc + scale * x, standard.log_prob(x)
    elif type(base) in (dist.MultivariateNormal, dist.MultivariateStudentT):
        x, scale = source(Aspect.REAL, shape), base.scale_tril
        value = base.loc + jnp.einsum("...ij,...j->...i", scale, x)
        standard = dist.Normal()
        if isinstance(base, dist.MultivariateStudentT):
            standard = dist.MultivariateStudentT(base.df, scale_tril=jnp.eye(shape[-1]))
        prior = standard.log_prob(x)
    else:
        return None
    for step in maps:
        value = step(value)
    return Chart(value, prior, {Aspect.SCALE: scale})


def _split_at_kink(base: Distribution, shape: Shape, source: Source) -> Chart:
    """Write the effect as loc ± scale * exp(x), since the density is smooth on each side."""
    x, side = source(Aspect.REAL, shape), source(Aspect.CODE, shape)
    standard, scale = _standard(base)
    offset = (2 * side - 1) * jnp.exp(x)
    peak = standard.log_prob(offset)
    arrays = {Aspect.PEAK: peak, Aspect.STATES: jnp.array(2)}
    return Chart(base.loc + scale * offset, peak + x, arrays)  # x is the log Jacobian


def _unconstrained(
    name: str, base: Distribution, shape: Shape, source: Source, by_component: bool
) -> Chart:
    """Use numpyro's map from the real line; if `by_component`, sum over a mixture's components."""
    try:
        transform = transforms.biject_to(base.support)
    except NotImplementedError:
        raise StructureError(
            f"Site {name!r} cannot be integrated: numpyro has no map from the real line to its "
            f"support, {base.support}. Give it a prior with an ordinary support."
        ) from None
    x, rank = source(Aspect.REAL, transform.inverse_shape(shape)), len(shape) - base.event_dim
    piece = source(Aspect.CODE, shape[:rank]) if by_component else None

    def density(x: Array, piece: Array | None) -> Array:
        value = transform(x)
        volume = sum_events(transform.log_abs_det_jacobian(x, value), rank)
        if piece is None:
            return base.log_prob(value) + volume
        chosen = piece[..., None] == jnp.arange(base.mixture_size)
        return jnp.sum(jnp.where(chosen, base.component_log_probs(value), 0), axis=-1) + volume

    prior = _into_the_tails(lambda x: density(x, piece), x, base.support)
    arrays = {Aspect.VOLUME: sum_events(transform.log_abs_det_jacobian(x, transform(x)), rank)}
    if by_component:
        arrays |= {Aspect.PEAK: density(x, None), Aspect.STATES: jnp.array(base.mixture_size)}
    return Chart(transform(x), prior, arrays)


def _into_the_tails(
    density: Callable[[Array], Array], x: Array, support: constraints.Constraint
) -> Array:
    """Continue a log density in a straight line where its argument would round to a bound.

    A power law at the bound, as of a beta or a gamma density, is such a line.
    """
    bounds = [hasattr(support, side) for side in ("lower_bound", "upper_bound")]
    if support is constraints.simplex:
        return jnp.where(jnp.all(jnp.abs(x) < _RESOLVED, axis=-1), density(x), jnp.nan)
    if not any(bounds):
        return density(x)
    at_zero = support in (constraints.positive, constraints.nonnegative)
    edge = jnp.clip(x, _NEAR_ZERO if at_zero else -_RESOLVED, _RESOLVED if all(bounds) else jnp.inf)
    there, inside = density(edge), density(edge + _BASELINE * jnp.sign(edge - x))
    return there + jnp.where(x == edge, 0, jnp.abs(x - edge) * (there - inside) / _BASELINE)


def _discrete(name: str, base: Distribution, shape: Shape, source: Source) -> Chart:
    """Number the values of a discrete effect from 0."""
    code = source(Aspect.CODE, shape)
    if isinstance(base, Discrete):
        chosen = code[..., None] == jnp.arange(base.probs.shape[-1])
        value, prob = (jnp.sum(jnp.where(chosen, a, 0), axis=-1) for a in (base.values, base.probs))
        return Chart(value, jnp.log(prob), {Aspect.STATES: jnp.array(chosen.shape[-1])})
    low, high = integer_bounds(base)
    if low is None:
        raise StructureError(
            f"Site {name!r} cannot be summed over: the support of {type(base).__name__} is not a "
            "range of integers. Write it as one Categorical, or as scalar counts."
        )
    value = code + jnp.asarray(low, int)
    arrays = {} if high is None else {Aspect.STATES: jnp.max(jnp.asarray(high) - low) + 1}
    return Chart(value, jnp.where(base.support(value), base.log_prob(value), -jnp.inf), arrays)
