"""The one integral that is not over an effect: an event time's cumulative hazard.

Its rule is fixed, so it is checked apart, at the effects' modes. A check raises an error or, under
a JAX transformation, returns NaN for the subjects that fail.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from remarg.errors import AccuracyError
from remarg.frontend.sites import Aspect
from remarg.integrate.integrator import Coordinates
from remarg.ir.graph import Var
from remarg.ir.pytree import is_traced
from remarg.ir.types import Values
from remarg.likelihood import effects
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.marginal import Evaluation
from remarg.proof.gaps import position

_SLACK = 100  # times the tolerance on the effects' integrals


def _errors(part: BoundModel, params: Values, centre: Coordinates) -> dict[str, Any]:
    """Compare each `EventTime`'s rule with a much finer one, at the modes of the effects."""
    traced, integrals = part.traced, part.integrals
    errors = traced.select(Aspect.ERROR, traced.sites)
    if not errors or (part.effects and not integrals.integrators):
        return {}
    if len(integrals.integrators) == 1 and isinstance(centre, np.ndarray | jax.Array):
        slots = part.cached("slots", lambda: integrals.plan(part.table).slots)
        inputs: dict[Any, Var] = {slot.key: traced.vars[slot.key] for slot in slots}
        values: dict[Any, Any] = {s.key: s.read((integrals.by_subject(centre),)) for s in slots}
    else:
        inputs, values = traced.select(Aspect.VALUE, part.effects), effects.modes(part, params)
    function, point = part.function(inputs, errors), {**params, **values}
    concrete = not is_traced((function, *point.values()))
    xp, run = (np, function.on_host) if concrete else (jnp, function)
    found = run(point)
    return {name: xp.where(traced.masked(name), 0, xp.nan_to_num(found[name])) for name in found}


def check_hazards(part: BoundModel, params: Values, centre: Coordinates = None) -> None:
    """Raise `AccuracyError` if a cumulative hazard is too far off."""
    for name, error in _errors(part, params, centre).items():
        if error.max() > _SLACK * part.tol:
            raise AccuracyError(
                f"The cumulative hazard of site {name!r} is off by {error.max():.1g} at "
                f"{position(int(error.argmax()), error.shape)}. Give EventTime the times at which "
                "the hazard jumps or bends as `breaks`, or more `nodes`."
            )


def with_hazards_checked(
    part: BoundModel, params: Values, result: Evaluation, total: Any
) -> tuple[Evaluation, Any]:
    """Put NaN where a cumulative hazard is too far off, for code that cannot raise an error."""
    size = len(result.value)
    for name, error in _errors(part, *lax.stop_gradient((params, result.centre))).items():
        coarse, owner = error > _SLACK * part.tol, part.rows.of_site(name, error.shape)
        spoilt = jnp.any(coarse)
        total = total * jnp.where(spoilt, jnp.nan, 1)
        if owner is not None and np.all((owner >= 0) | part.traced.masked(name)):
            spoilt = jnp.zeros(size, bool).at[np.maximum(owner, 0)].max(coarse)
        result = result._replace(value=result.value * jnp.where(spoilt, jnp.nan, 1))
    return result, total
