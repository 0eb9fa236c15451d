"""New data from a model, and the parametric bootstrap."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
from jax import lax
from numpyro import handlers
from numpyro.primitives import Messenger
from tqdm.auto import trange

from remarg.backend.function import on_device
from remarg.backend.hybrid_jit import hybrid_jit
from remarg.errors import FitError, RemargError, StructureError
from remarg.fitting.maximum import refit
from remarg.fitting.result import Fit, require_fit
from remarg.frontend.arguments import as_array
from remarg.frontend.call import ONE_AT_A_TIME
from remarg.frontend.recorder import Message
from remarg.frontend.sites import Aspect, Kind
from remarg.frontend.wrappers import unwrap
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.likelihood import Likelihood
from remarg.likelihood.noted_table import NotedTable
from remarg.likelihood.parts import Parts
from remarg.newdata.feedback import feedback, require_drawn_in_order
from remarg.prediction.sources import Source, require_whole


class _Unobserve(Messenger):
    """Makes some observed sites draw a new value of the shape that was observed."""

    def __init__(self, part: BoundModel, names: Collection[str]) -> None:
        super().__init__(part.traced.call.__call__)
        self._sites = {name: part.traced.sites[name] for name in names}

    def _drawn_in_scan(self, msg: Message) -> Any:
        if msg["name"] not in self._sites:
            return None
        shape = jnp.broadcast_shapes(msg["fn"].shape(), jnp.shape(msg["value"]))
        fn = msg["fn"].expand(shape[: len(shape) - msg["fn"].event_dim])
        # The carry may hold the outcome, and must keep its type.
        return fn.sample(numpyro.prng_key()).astype(jnp.result_type(msg["value"]))

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            msg["kwargs"]["substitute_stack"].append(("substitute", self._drawn_in_scan))
        elif (
            msg["type"] == "sample"
            and msg["name"] in self._sites
            and "_control_flow_done" not in msg
        ):
            site = self._sites[msg["name"]]
            fn = msg["fn"].expand(site.shape[: site.batch])
            msg.update(
                fn=fn, value=None, is_observed=False, kwargs={"rng_key": None, "sample_shape": ()}
            )


def drawn_outcomes(part: BoundModel) -> tuple[str, ...]:
    """Return the observed sites, but for those that `condition` holds as parameters or causes."""
    traced, feeds = part.traced, feedback(part).feeds

    def is_held(name: str) -> bool:
        return (
            traced.sites[name].conditioned and not traced.varies(Aspect.DATA, name) and feeds(name)
        )

    return tuple(name for name in traced.named(Kind.OBSERVED) if not is_held(name))


def redraw(
    part: BoundModel,
    values: Mapping[str, np.ndarray],
    count: int,
    seed: Any,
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
    names = set(traced.named(Kind.PARAMETER, Kind.PARAM, Kind.EFFECT)) - traced.choices.missing
    latent = {name: values[name] for name in names if name in values}
    gapped = [name for name in wanted if name in outcomes and traced.masked(name).any()]

    def once(pair: tuple[Any, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        key = jax.random.wrap_key_data(pair[1], impl="threefry2x32")
        model = handlers.seed(handlers.substitute(_Unobserve(part, outcomes), pair[0]), key)
        with ONE_AT_A_TIME, handlers.block():
            trace = handlers.trace(model).get_trace()
        drawn = {name: jnp.asarray(as_array(trace[name]["value"])) for name in wanted}
        return drawn, {name: unwrap(trace[name]["fn"]).log_prob(drawn[name]) for name in gapped}

    keys = np.random.default_rng(seed).integers(2**32, size=(count, 2), dtype=np.uint32)
    run = part.cached(
        ("redraw", *wanted, batch), lambda: jax.jit(partial(lax.map, once, batch_size=batch))
    )
    drawn, densities = jax.device_get(run((latent, keys)))
    for name, density in densities.items():
        # A masked row that lacks a covariate has no law, and what was drawn from it means nothing.
        lawless = np.expand_dims(
            ~np.isfinite(density), tuple(range(density.ndim, drawn[name].ndim))
        )
        if (lawless := lawless & traced.masked(name)).any():
            drawn[name] = np.where(lawless, np.nan, drawn[name])
    return drawn


def _held(part: BoundModel, effects: Any) -> dict[str, Any]:
    units = list(part.effects)
    held = part.values("effects", effects, units, ())
    if len(held) < len(units) and (others := [name for name in effects or () if name not in held]):
        raise StructureError(
            f"`effects` can hold only the integrated sample sites {units}, not {others}."
        )
    return held


def simulate(
    source: Fit | Likelihood,
    params: Any = None,
    *,
    seed: int,
    draws: int | None = None,
    effects: Mapping[str, Any] | None = None,
) -> dict[str, np.ndarray]:
    """Draw new effects and outcomes on the bound design.

    Parameters
    ----------
    source, params
        A fit, whose estimates are used; or a likelihood, with `params` plain values, an arviz
        container or a dict of draws.
    draws
        How many sets to draw, on a first axis. By default one set, without that axis, or one for
        each posterior draw.
    effects
        Hold the effects at these values.

    Returns
    -------
    By site: the true effects, the outcomes, and the deterministic sites that the effects reach.
    Event times are not censored, and `counts` play no part. Outcomes are drawn in order, so one
    that the model takes from an earlier `sample` is the drawn one.
    """
    known = Source.of(source, params)
    known, parts = replace(known, fit=None), known.lik.parts
    every = 1 if known.samples is None else sys.maxsize
    values, count = known.draws(every if draws is None else draws, seed)
    results = []
    for number, (part, held) in enumerate(zip(parts, parts.split(effects), strict=True)):
        held = {k: np.broadcast_to(v, (count, *v.shape)) for k, v in _held(part, held).items()}
        wanted = [
            n
            for n in part.traced.named(Kind.EFFECT, Kind.DETERMINISTIC, Kind.OBSERVED)
            if n in part.hidden or n in feedback(part).laws
        ]
        results.append(
            redraw(part, {**values, **held}, count, [seed, parts.offset, number], wanted)
        )
    joined = {name: parts.joined(name, [r[name] for r in results], 1) for name in results[0]}
    single = draws is None and known.samples is None
    return {name: value[0] if single else value for name, value in joined.items()}


def _require_simulable(part: BoundModel) -> None:
    censored = [
        s.name
        for s in part.traced.sites.values()
        if s.family == "EventTime" or "Censored" in s.family
    ]
    if unfit := censored + part.traced.named(Kind.FACTOR):
        raise StructureError(
            f"Site {unfit[0]!r} is a factor or may be censored, so the model does not say how to "
            "draw it. Use profile intervals, or censor the times from remarg.simulate and refit."
        )
    traced = part.traced
    for name in traced.select(Aspect.WEIGHT, traced.named(Kind.OBSERVED)):
        if not np.all(traced.known(Aspect.WEIGHT, name) == 1):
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
    for name in [
        *informative,
        *(n for n in traced.named(Kind.FIXED) if traced.varies(Aspect.PRIOR, n)),
    ]:
        raise StructureError(
            f"A handler holds site {name!r} at its value, though it is evidence on the parameters, "
            "so the replicates would vary too little. Pass it as `obs`, or use profile intervals."
        )
    if part.subjects.counts is not None or part.subjects.weights is not None:
        raise StructureError(
            "The bootstrap draws each subject once, so it cannot honour `counts` or `weights`. "
            "Bind the data with one subject per person, or use profile or sandwich intervals."
        )


def _rebinder(
    part: BoundModel, example: Mapping[str, Any]
) -> Callable[[Mapping[str, Any]], BoundModel]:
    """Return a function from new outcomes to the model bound to them."""

    def bound(outcomes: Mapping[str, Any]) -> BoundModel:
        return part.with_model(handlers.condition(part.call.model, outcomes))

    # Tracing and proving cost more than a refit, so do them once, for any outcomes.
    marginal = part.cached(
        "rebound", lambda: hybrid_jit(lambda outcomes: bound(outcomes).integrals.marginal)
    )
    with suppress(RemargError):
        marginal(example)
        return lambda outcomes: replace(part, stand_in=on_device(marginal(outcomes)))
    return bound


def bootstrap(fit: Fit, replicates: int = 200, *, seed: int) -> pd.DataFrame:
    """Refit a model to data simulated from its own estimates.

    Returns
    -------
    A row for each replicate, with a column for each row of ``fit.summary()``. A replicate that has
    no estimate is NaN.
    """
    part = require_fit(fit).likelihood.parts.only("The bootstrap")
    require_whole(replicates=replicates, seed=seed)
    _require_simulable(part)
    rows, failures = np.full((replicates, len(fit.estimates.rows)), np.nan), []
    params = fit.estimates.space.params(fit.estimates.z)
    point, rebind = {name: np.asarray(value)[None] for name, value in params.items()}, None
    for i in trange(replicates, desc="bootstrap", delay=5, leave=False):
        drawn = redraw(part, point, 1, [seed, i], drawn_outcomes(part))
        outcomes = {name: values[0] for name, values in drawn.items()}
        rebind = rebind or _rebinder(part, outcomes)
        try:
            rows[i] = fit.estimates.shown(refit(fit, Likelihood(Parts((rebind(outcomes),)))))
        except RemargError as error:
            failures.append(error)
    if len(failures) == replicates:
        raise FitError(f"No replicate could be fitted: {failures[0]}") from failures[0]
    notes = [
        f"{len(failures)} replicates have no estimate; the first because: {e}" for e in failures[:1]
    ]
    return NotedTable(rows, columns=list(fit.estimates.rows)).noted(notes)
