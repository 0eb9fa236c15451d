"""New data from a model, and the parametric bootstrap."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd
from numpyro import handlers
from numpyro.primitives import Messenger
from tqdm.auto import trange

from remarg.analysis.sources import Source, require_whole
from remarg.errors import FitError, RemargError, StructureError
from remarg.inference.fit import Fit, require_fit
from remarg.inference.fitting import refit
from remarg.likelihood.likelihood import Likelihood
from remarg.likelihood.marginal import Marginal
from remarg.likelihood.part import Part
from remarg.likelihood.parts import Parts
from remarg.likelihood.table import Table
from remarg.model.recorder import Message
from remarg.program.function import on_device
from remarg.program.steered import steered


class _Unobserve(Messenger):
    """Makes each observed site draw a new value of the shape that was observed."""

    def __init__(self, part: Part) -> None:
        super().__init__(part.traced.call.__call__)
        self._sites = part.traced.sites

    def process_message(self, msg: Message) -> None:
        site = self._sites.get(msg.get("name", ""))
        if msg["type"] == "sample" and site is not None and site.kind == "observed":
            fn = msg["fn"].expand(site.shape[: site.batch])
            msg.update(
                fn=fn, value=None, is_observed=False, kwargs={"rng_key": None, "sample_shape": ()}
            )


def redraw(
    part: Part, values: Mapping[str, np.ndarray], count: int, seed: Any
) -> dict[str, np.ndarray]:
    """Run the model forward once for each draw of the given sites, and return what it draws."""
    traced = part.traced
    latent = {
        name: values[name]
        for name in traced.named("parameter", "param", "effect")
        if name in values
    }
    latent = {name: value for name, value in latent.items() if not name.endswith("_unobserved")}
    names = [
        name for name in traced.named("effect", "deterministic", "observed") if name in part.hidden
    ]

    def once(pair: tuple[Any, Any]) -> dict[str, Any]:
        key = jax.random.wrap_key_data(pair[1], impl="threefry2x32")
        model = handlers.seed(handlers.substitute(_Unobserve(part), pair[0]), key)
        with handlers.block():
            trace = handlers.trace(model).get_trace()
        return {name: trace[name]["value"] for name in names}

    keys = np.random.default_rng(seed).integers(2**32, size=(count, 2), dtype=np.uint32)
    run = part.cached("redraw", lambda: jax.jit(lambda pairs: jax.lax.map(once, pairs)))
    return jax.device_get(run((latent, keys)))


def _held(part: Part, effects: Any) -> dict[str, Any]:
    units = list(part.proved.units)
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
    Event times are not censored, and `counts` play no part.
    """
    known = Source.of(source, params)
    known, parts = replace(known, fit=None), known.lik.parts
    every = 1 if known.samples is None else sys.maxsize
    values, count = known.draws(every if draws is None else draws, seed)
    results = []
    for number, (part, held) in enumerate(zip(parts, parts.split(effects), strict=True)):
        held = {k: np.broadcast_to(v, (count, *v.shape)) for k, v in _held(part, held).items()}
        results.append(redraw(part, {**values, **held}, count, [seed, parts.offset, number]))
    joined = {name: parts.concatenate(name, [r[name] for r in results], 1) for name in results[0]}
    single = draws is None and known.samples is None
    return {name: value[0] if single else value for name, value in joined.items()}


def _require_simulable(part: Part) -> None:
    censored = [
        s.name
        for s in part.traced.sites.values()
        if s.family == "EventTime" or "Censored" in s.family
    ]
    if unfit := censored + part.traced.named("factor"):
        raise StructureError(
            f"Site {unfit[0]!r} is a factor or may be censored, so the model does not say how to "
            "draw it. Use profile intervals, or censor the times from remarg.simulate and refit."
        )
    if part.subjects.counts is not None or part.subjects.weights is not None:
        raise StructureError(
            "The bootstrap draws each subject once, so it cannot honour `counts` or `weights`. "
            "Bind the data with one subject per person, or use profile or sandwich intervals."
        )


def _with_marginal(part: Part, marginal: Marginal) -> Part:
    other = part.standing_for(on_device(marginal))
    other.stages = marginal.stages
    return other


def _rebinder(part: Part, example: Mapping[str, Any]) -> Callable[[Mapping[str, Any]], Part]:
    """Return a function from new outcomes to the model bound to them."""

    def bound(outcomes: Mapping[str, Any]) -> Part:
        return part.with_model(handlers.condition(part.call.model, outcomes))

    # Tracing and proving cost more than a refit, so do them once, for any outcomes.
    marginal = part.cached("rebound", lambda: steered(lambda outcomes: bound(outcomes).marginal))
    with suppress(RemargError):
        marginal(example)
        return lambda outcomes: _with_marginal(part, marginal(outcomes))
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
        drawn = redraw(part, point, 1, [seed, i])
        outcomes = {name: drawn[name][0] for name in part.traced.named("observed")}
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
    return Table(rows, columns=list(fit.estimates.rows)).noted(notes)
