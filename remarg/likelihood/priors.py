"""The parameters' priors, site by site.

`log_priors` takes a bound model and draws of its parameters, and gives their log prior densities.
`require_drawable_priors` refuses a model whose prior is not the law of running it forward.
"""

import jax
import numpy as np
from jax import lax

from remarg.backend.devices import placed
from remarg.backend.function import Function
from remarg.errors import StructureError
from remarg.frontend.sites import Aspect, Kind
from remarg.ir.types import Values
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.effect_sampler import Draws


@placed
@jax.jit
def _at_each(function: Function, draws: Draws) -> Values:
    return lax.map(function, draws)


def log_priors(part: BoundModel, draws: Draws) -> dict[str, np.ndarray]:
    """Return each parameter's log prior density, on the constrained scale, at each draw.

    A prior that an effect reaches is inside the integral, and so is left out.
    """
    traced = part.traced
    names = [name for name in part.visible(Kind.PARAMETER) if not traced.varies(Aspect.PRIOR, name)]
    found = _at_each(part.function({}, traced.select(Aspect.PRIOR, names)), draws)
    return {name: np.asarray(found[name]) for name in names}


def require_drawable_priors(part: BoundModel) -> None:
    """Refuse a prior that is improper, or that has a term which drawing would pass over."""
    traced = part.traced
    for name in part.visible(Kind.PARAMETER):
        # numpyro's idiom for a flat prior is a mask. Imputations are masked where they are unused.
        flat = part.masked(name).any() and (Aspect.UNUSED_PRIOR, name) not in traced.vars
        if flat or part.sites[name].family == "ImproperUniform":
            raise StructureError(
                f"Site {name!r} has an improper or masked prior, which cannot be drawn from. Give "
                "it a proper prior, or leave `prior` out."
            )
    for name in part.named(Kind.PARAMETER, Kind.EFFECT):
        if traced.is_scaled(name):
            raise StructureError(
                f"The prior of site {name!r} is under a `scale`, which its draws would ignore. "
                "Move the site out of the `scale`, or leave `prior` out."
            )
    parameters = traced.graph.reached(part.table.inputs.values())
    for name in filter(part.integrals.unowned.positions.__contains__, part.named(Kind.FACTOR)):
        if traced.vars[Aspect.DATA, name] in parameters:
            raise StructureError(
                f"Site {name!r} is a factor of no subject, so it may be part of the prior, and "
                "draws would ignore it. Write it as a distribution, or leave `prior` out."
            )
