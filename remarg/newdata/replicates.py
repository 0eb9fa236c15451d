"""New outcomes on the bound design, and the model bound to them.

`redraw` takes draws of the parameters, and of any effects to hold, and runs the model forward.
`rebinder` takes such outcomes back to a `BoundModel`, for the parametric bootstrap.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import lax
from numpyro import handlers
from numpyro.primitives import Messenger

from remarg.backend.devices import on_device
from remarg.backend.hybrid_jit import hybrid_jit
from remarg.errors import RemargError, StructureError
from remarg.frontend.arguments import as_array
from remarg.frontend.call import ONE_AT_A_TIME
from remarg.frontend.origins import Message
from remarg.frontend.sites import Aspect, Kind
from remarg.frontend.wrappers import unwrap
from remarg.ir.types import Values
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.effect_sampler import Draws, Seed
from remarg.likelihood.expansion import blanked
from remarg.newdata.feedback import feedback, require_drawn_in_order


class _Unobserve(Messenger):
    """Makes some observed sites draw a new value of the shape that was observed."""

    def __init__(self, part: BoundModel, names: Collection[str]) -> None:
        super().__init__(part.working_call.__call__)
        self._sites = {name: part.sites[name] for name in names}

    def _drawn_in_scan(self, msg: Message) -> jax.Array | None:
        if msg["name"] not in self._sites:
            return None
        shape = jnp.broadcast_shapes(msg["fn"].shape(), jnp.shape(msg["value"]))
        fn = msg["fn"].expand(shape[: len(shape) - msg["fn"].event_dim])
        # The carry may hold the outcome, and must keep its type.
        return fn.sample(numpyro.prng_key()).astype(jnp.result_type(msg["value"]))

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            msg["kwargs"]["substitute_stack"].append(("substitute", self._drawn_in_scan))
        # The sites of a scan come out of it once more, stacked and already drawn.
        is_new = msg["type"] == "sample" and "_control_flow_done" not in msg
        if is_new and (site := self._sites.get(msg["name"])):
            fn = msg["fn"].expand(site.shape[: site.batch])
            kwargs = {"rng_key": None, "sample_shape": ()}
            msg.update(fn=fn, value=None, is_observed=False, kwargs=kwargs)


def drawn_outcomes(part: BoundModel) -> tuple[str, ...]:
    """Return the observed sites, but for those that `condition` holds as parameters or causes."""
    observed, feeding = part.named(Kind.OBSERVED), set().union(*feedback(part).laws.values())
    held = [name for name in observed if part.sites[name].conditioned and name in feeding]
    return tuple(n for n in observed if n not in held or part.traced.varies(Aspect.DATA, n))


def latent_values(part: BoundModel, values: Draws) -> Draws:
    """Return those of the values that belong to the parameters or the effects."""
    names = set(part.named(Kind.PARAMETER, Kind.PARAM, Kind.EFFECT)) - part.traced.choices.missing
    return {name: values[name] for name in names if name in values}


def seed_bits(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Return an array of JAX's random keys, each as its two words."""
    return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)


def run_forward(model: Callable[[], object], held: Values, bits: jax.Array) -> dict[str, Message]:
    """Run a model with some latent sites `held` and the others drawn, and return its sites."""
    key = jax.random.wrap_key_data(bits, impl="threefry2x32")
    seeded = handlers.seed(handlers.substitute(model, held), key)
    with ONE_AT_A_TIME, handlers.block():
        return handlers.trace(seeded).get_trace()


def redraw(
    part: BoundModel,
    values: Draws,
    count: int,
    seed: Seed,
    wanted: Sequence[str],
    batch: int | None = None,
) -> dict[str, np.ndarray]:
    """Run the model forward once for each draw of the given sites, and return the `wanted` ones.

    Parameters
    ----------
    batch
        How many draws to make side by side.
    """
    require_drawn_in_order(part)
    traced, outcomes = part.traced, drawn_outcomes(part)
    gapped = [name for name in wanted if name in outcomes and traced.masked(name).any()]

    def once(pair: tuple[Values, jax.Array]) -> tuple[Values, Values]:
        trace = run_forward(_Unobserve(part, outcomes), *pair)
        drawn = {name: jnp.asarray(as_array(trace[name]["value"])) for name in wanted}
        return drawn, {name: unwrap(trace[name]["fn"]).log_prob(drawn[name]) for name in gapped}

    keys = seed_bits(np.random.default_rng(seed), count)
    run = part.cached(
        ("redraw", *wanted, batch), lambda: jax.jit(partial(lax.map, once, batch_size=batch))
    )
    drawn, densities = jax.device_get(run((latent_values(part, values), keys)))
    for name, density in densities.items():
        # A masked row that lacks a covariate has no law, and what was drawn from it means nothing.
        event_axes = tuple(range(density.ndim, drawn[name].ndim))
        undefined = np.expand_dims(~np.isfinite(density), event_axes) & part.masked(name)
        drawn[name] = blanked(drawn[name], undefined)
    return drawn


def require_simulable(part: BoundModel) -> None:
    """Refuse a model whose replicates would not vary as its data do."""
    traced, sites = part.traced, part.sites.values()
    censored = [s.name for s in sites if s.family == "EventTime" or "Censored" in s.family]
    if unfit := censored + part.named(Kind.FACTOR):
        raise StructureError(
            f"Site {unfit[0]!r} is a factor or may be censored, so the model does not say how to "
            "draw it. Use profile intervals, or censor the times from remarg.simulate and refit."
        )
    for name in traced.named(Kind.OBSERVED):
        if traced.is_scaled(name):
            raise StructureError(
                f"Site {name!r} is under a `scale`, and one draw cannot stand for a weighted row. "
                "Bind the data with one row per observation, or use profile intervals."
            )
    for name, sources in feedback(part).masks.items():
        raise StructureError(
            f"The observations of {sources[0]!r} decide which rows of {name!r} count, so a "
            "replicate would keep the observed pattern. Write the two as one distribution, or use "
            "profile intervals."
        )
    parameters = traced.graph.reached(part.table.inputs.values())
    held = [name for name in traced.named(Kind.OBSERVED) if name not in drawn_outcomes(part)]
    informative = [name for name in held if traced.vars[Aspect.DATA, name] in parameters]
    informative += [name for name in part.named(Kind.FIXED) if traced.varies(Aspect.PRIOR, name)]
    for name in informative:
        raise StructureError(
            f"A handler holds site {name!r} at its value, though it is evidence on the parameters, "
            "so the replicates would vary too little. Pass it as `obs`, or use profile intervals."
        )
    if part.subjects.counts is not None or part.subjects.weights is not None:
        raise StructureError(
            "The bootstrap draws each subject once, so it cannot honour `counts` or `weights`. "
            "Bind the data with one subject per person, or use profile or sandwich intervals."
        )


def rebinder(part: BoundModel, example: Values) -> Callable[[Values], BoundModel]:
    """Return a function from new outcomes to the model bound to them."""

    def bound(outcomes: Values) -> BoundModel:
        return part.with_model(handlers.condition(part.call.model, outcomes))

    # Tracing and proving cost more than a refit, so do them once, for any outcomes.
    marginal = part.cached(
        "rebound", lambda: hybrid_jit(lambda outcomes: bound(outcomes).integrals.marginal)
    )
    with suppress(RemargError):  # the proof needs concrete outcomes if they shape the graph
        marginal(example)
        return lambda outcomes: replace(part, stand_in=on_device(marginal(outcomes)))
    return bound
