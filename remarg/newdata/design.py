"""A model bound to a design that has no outcomes yet, so that they can be simulated.

`bound_to_design` takes what `marginalize` made and the model's arguments. It returns a `BoundModel`
whose observations are placeholders, which only `redraw` should be given.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from numpyro import handlers

from remarg.errors import StructureError
from remarg.frontend.arguments import as_array
from remarg.frontend.call import Call, parameters_of
from remarg.frontend.origins import Message
from remarg.frontend.sites import Aspect, Kind
from remarg.frontend.traced import Traced
from remarg.frontend.tracing import trace
from remarg.frontend.wrappers import unwrap
from remarg.ir.types import Values
from remarg.likelihood.bound import BoundModel, bind
from remarg.likelihood.handler import marginalize
from remarg.newdata.arguments import Changes
from remarg.newdata.replicates import run_forward


def _call(marginal: marginalize, data: Changes) -> Call:
    """Return the model's call on some arguments, with None for those that it lacks."""
    parameters = parameters_of(marginal.fn)
    if data is not None and hasattr(data, "columns"):
        data = {name: as_array(data[name]) for name in data.columns if name in parameters}
    if not isinstance(data, Mapping | None):
        raise StructureError(f"Give `data` as a dict of the arguments {list(parameters)}, by name.")
    named = [p for p in parameters.values() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    blank: dict[str, object] = {
        p.name: None for p in named if p.default is p.empty or p.default is None
    }
    return Call(marginal.fn, (), blank).changed(data)


def _outcomes(traced: Traced, given: Collection[str]) -> list[str]:
    """Tell the unobserved outcomes from parameters that the user forgot to give.

    An outcome is named after an argument that is None, or no other site uses it, or its law depends
    on an effect or on an earlier outcome.
    """
    absent = [name for name, value in traced.call.by_name().items() if value is None]
    found: list[str] = []
    for name in traced.named(Kind.PARAMETER):
        earlier = traced.graph.reached(traced.select(Aspect.VALUE, found).values())
        follows = traced.varies(Aspect.PRIOR, name) or traced.vars[Aspect.PRIOR, name] in earlier
        is_free = name not in given and name not in traced.choices.missing
        if is_free and (name in absent or follows or traced.is_leaf(name)):
            found.append(name)
    return found


def _placeholders(call: Call, names: Collection[str]) -> Values:
    """Return some value in the support of each of these sites."""

    def feasible(msg: Message) -> jax.Array | None:
        if msg["type"] != "sample" or msg["value"] is not None:
            return None
        support = unwrap(msg["fn"]).support
        shape = (*msg["kwargs"].get("sample_shape", ()), *msg["fn"].shape())
        return jnp.asarray(
            support.feasible_like(jnp.zeros(shape)), int if support.is_discrete else float
        )

    def run() -> Values:
        model = handlers.substitute(call.__call__, substitute_fn=feasible)
        sites = run_forward(model, {}, jnp.zeros(2, jnp.uint32))
        return {name: sites[name]["value"] for name in names}

    return jax.jit(run)()


def bound_to_design(marginal: marginalize, data: Changes, given: Collection[str]) -> BoundModel:
    """Bind a model to its arguments, with placeholders for the outcomes that they leave out.

    Parameters
    ----------
    given
        The sites that the user has given values, which are therefore parameters.
    """
    call, options = _call(marginal, data), marginal.options
    try:
        traced = trace(call, options.effects)
    except StructureError as error:
        absent = [name for name, value in call.by_name().items() if value is None]
        advice = f"Of its arguments {absent} are None, as only an outcome may be: see `data`."
        raise StructureError(f"{error} {advice}" if absent else str(error)) from error
    if outcomes := _outcomes(traced, given):
        call = call.on(handlers.condition(call.model, _placeholders(traced.call, outcomes)))
        traced = trace(call, options.effects)
        # They stand for the model's own `obs`, and not for values that the user wants held.
        own = {name: replace(traced.sites[name], conditioned=False) for name in outcomes}
        traced = replace(traced, sites={**traced.sites, **own})
    return bind(call, options, traced=traced)
