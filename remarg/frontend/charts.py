"""The coordinates in which each kind of effect is integrated.

A location-scale effect is standardised, however the user centred it, which keeps the integrand
well conditioned as a scale goes to 0 or a correlation to ±1. A prior with a kink or with several
components is cut into smooth pieces, which are enumerated like a discrete effect.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import log
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

from remarg.distributions.discrete import Discrete
from remarg.errors import StructureError
from remarg.frontend.sites import Aspect
from remarg.frontend.wrappers import integer_bounds, sum_events, unwrap

Source = Callable[[Aspect, tuple[int, ...]], Any]

# The arguments that a standard member of each family keeps.
_LOCATION_SCALE = {
    dist.Normal: (),
    dist.StudentT: ("df",),
    dist.Cauchy: (),
    dist.Logistic: (),
    dist.Gumbel: (),
    dist.SoftLaplace: (),
}
_KINKED = {dist.Laplace: (), dist.AsymmetricLaplace: ("asymmetry",)}
_MIXTURES = (dist.MixtureSameFamily, dist.MixtureGeneral)
_PLAIN_MAPS = (transforms.AffineTransform, transforms.ExpTransform, transforms.SigmoidTransform)
# On the logit scale: as near to a bound as float64 is accurate, and a step back from there. Both
# points are exact powers of two from the bound, so the slope between them is free of rounding.
_RESOLVED, _BASELINE = 37 * log(2), 7 * log(2)


@dataclass(frozen=True)
class Chart:
    """An effect's value and prior in terms of its coordinates.

    Attributes
    ----------
    prior
        The log density of the coordinates.
    facts
        Further arrays of the site.
    """

    value: Any
    prior: Any
    facts: dict[Aspect, Any] = field(default_factory=dict)


def chart(name: str, fn: Any, shape: tuple[int, ...], source: Source, literal: bool) -> Chart:
    """Choose an effect's coordinates; if `literal`, they are numpyro's own unconstrained ones."""
    base = unwrap(fn)
    if base.support.is_discrete:
        return _discrete(name, base, shape, source)
    if isinstance(base, dist.ZeroSumNormal) and len(shape) == base.event_dim:
        raise StructureError(
            f"Site {name!r} is a ZeroSumNormal, whose support ties all subjects together. Give it "
            "a plain Normal prior, and let the intercept take up the mean."
        )
    if not literal:
        if (standard := _standardised(base, shape, source)) is not None:
            return standard
        if type(base) in _KINKED:
            return _folded(base, shape, source)
    return _unconstrained(name, base, shape, source, isinstance(base, _MIXTURES) and not literal)


def _standard(base: Any, kept: tuple[str, ...]) -> tuple[Any, Any]:
    """Return the family's member with location 0 and scale 1, and the scale, NaN if invalid."""
    standard = type(base)(loc=0.0, scale=1.0, **{name: getattr(base, name) for name in kept})
    return standard, jnp.where(base.scale >= 0, base.scale, jnp.nan)


def _standardised(base: Any, shape: tuple[int, ...], source: Source) -> Chart | None:
    maps = []
    if isinstance(base, dist.TransformedDistribution):
        maps, base = base.transforms, unwrap(base.base_dist)
    if not all(type(step) in _PLAIN_MAPS for step in maps):
        return None
    if type(base) in _LOCATION_SCALE:
        x, (standard, scale) = (
            source(Aspect.REAL, shape),
            _standard(base, _LOCATION_SCALE[type(base)]),
        )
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


def _folded(base: Any, shape: tuple[int, ...], source: Source) -> Chart:
    """Take each side of the kink on the log scale, where it is smooth."""
    x, side = source(Aspect.REAL, shape), source(Aspect.CODE, shape)
    standard, scale = _standard(base, _KINKED[type(base)])
    offset = (2 * side - 1) * jnp.exp(x)
    peak = standard.log_prob(offset)
    return Chart(
        base.loc + scale * offset, peak + x, {Aspect.PEAK: peak, Aspect.STATES: jnp.array(2)}
    )


def _unconstrained(
    name: str, base: Any, shape: tuple[int, ...], source: Source, by_component: bool
) -> Chart:
    try:
        transform = transforms.biject_to(base.support)
    except NotImplementedError:
        raise StructureError(
            f"Site {name!r} cannot be integrated: numpyro has no map from the real line to its "
            f"support, {base.support}. Give it a prior with an ordinary support."
        ) from None
    x, rank = source(Aspect.REAL, transform.inverse_shape(shape)), len(shape) - base.event_dim
    piece = source(Aspect.CODE, shape[:rank]) if by_component else None

    def density(x: Any, piece: Any) -> Any:
        value = transform(x)
        volume = sum_events(transform.log_abs_det_jacobian(x, value), rank)
        if piece is None:
            return base.log_prob(value) + volume
        chosen = piece[..., None] == jnp.arange(base.mixture_size)
        return jnp.sum(jnp.where(chosen, base.component_log_probs(value), 0), axis=-1) + volume

    prior = _into_the_tails(lambda x: density(x, piece), x, base.support)
    facts = {Aspect.VOLUME: sum_events(transform.log_abs_det_jacobian(x, transform(x)), rank)}
    if by_component:
        facts |= {Aspect.PEAK: density(x, None), Aspect.STATES: jnp.array(base.mixture_size)}
    return Chart(transform(x), prior, facts)


def _into_the_tails(density: Callable[[Any], Any], x: Any, support: Any) -> Any:
    """Continue a log density in a straight line where its argument would round to a bound.

    A power law at the bound, as of a beta or a gamma density, is such a line.
    """
    bounds = [hasattr(support, side) for side in ("lower_bound", "upper_bound")]
    if support is constraints.simplex:
        return jnp.where(jnp.all(jnp.abs(x) < _RESOLVED, axis=-1), density(x), jnp.nan)
    if not any(bounds):
        return density(x)
    at_zero = support in (constraints.positive, constraints.nonnegative)
    edge = jnp.clip(x, -200.0 if at_zero else -_RESOLVED, _RESOLVED if all(bounds) else jnp.inf)
    there, inside = density(edge), density(edge + _BASELINE * jnp.sign(edge - x))
    return there + jnp.where(x == edge, 0, jnp.abs(x - edge) * (there - inside) / _BASELINE)


def _discrete(name: str, base: Any, shape: tuple[int, ...], source: Source) -> Chart:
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
    facts = {} if high is None else {Aspect.STATES: jnp.max(jnp.asarray(high) - low) + 1}
    return Chart(value, jnp.where(base.support(value), base.log_prob(value), -jnp.inf), facts)
