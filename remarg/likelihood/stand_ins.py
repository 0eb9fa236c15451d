"""Bound models in which the plug-in or the complete-data likelihood replaces the marginal one.

The fitter then maximises either as it would the marginal likelihood.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jax import Array, lax

from remarg.errors import StructureError
from remarg.integrate.integrand import Integrand
from remarg.integrate.integrator import Task
from remarg.integrate.rule import Rule
from remarg.ir.pytree import record
from remarg.ir.types import Scalar, Values
from remarg.likelihood import variants
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.marginal import Marginal, SubjectSums
from remarg.proof.units import Role

_COMPLETE = (Role.DATA, Role.DENSITY)


@record
class _AtEffects:
    """The likelihood with the effects at known values, or at a function of the parameters."""

    terms: SubjectSums
    effects: variants.PriorMeans | dict[str, Any]

    def __call__(self, params: Values) -> Scalar:
        effects = self.effects(params) if callable(self.effects) else self.effects
        return self.terms({**params, **effects})


@record
class _AtBest:
    """The complete-data likelihood at the effects that maximise it."""

    integrand: Integrand
    rule: Rule
    attached: SubjectSums

    def __call__(self, params: Values) -> Array:
        integrand = self.integrand.given(params)
        # At a maximum, how the effects move with the parameters adds nothing to the gradient.
        frozen = lax.stop_gradient(integrand)
        return integrand.log_density(Task(frozen, self.rule).mode(frozen)) + self.attached(params)


def _terms(part: BoundModel, plug_in: bool, effects: Mapping[str, Any] | None) -> Any:
    if plug_in:
        variants.require_means(part)
        if (means := variants.prior_means(part)) is None:
            raise StructureError(
                "The plug-in fit needs priors that state their means, linear in any other effect."
            )
        return _AtEffects(variants.at_values(part, [Role.DATA], part.effects), means)
    if effects is not None:
        known = variants.effect_values(part, effects, sampled=True)
        return _AtEffects(variants.at_values(part, _COMPLETE, part.effects), known)
    table, plan = part.table, part.integrals.plan(part.table)
    if len(plan.integrators) > 1:
        raise StructureError("With nested or mixed effects, give their values as `effects`.")
    rule, attached = (
        part.integrals.verified(plan.integrators),
        SubjectSums.of(table, table.attached, {}),
    )
    return _AtBest(plan.integrand(table.numbers(_COMPLETE)), rule, attached)


def without_integral(
    part: BoundModel, plug_in: bool, effects: Mapping[str, Any] | None
) -> BoundModel:
    """Return the model with its effects at their prior means, at given values, or at their best."""
    terms, unowned = _terms(part, plug_in, effects), part.integrals.unowned
    return replace(part, stand_in=Marginal(None, part.subjects.multipliers, terms, unowned))
