"""A quantity to predict, as a deterministic site of a model made for the purpose."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers

from remarg.distributions.event_time import EventTime
from remarg.errors import AccuracyError, StructureError
from remarg.likelihood.averages import Average
from remarg.likelihood.part import JOINT, Part
from remarg.model.recorder import Message
from remarg.model.tracing import Call, unknown_site
from remarg.model.wrappers import unwrap

NAME, _TRIALS = "the prediction", "its trials"


def _quantity(site: Message, outcome: bool, classes: bool, times: Any, since: Any) -> Any:
    """Return a site's value or, for an outcome, what is expected of it."""
    if not outcome:
        return jnp.asarray(site["value"], float)
    base, shape = unwrap(site["fn"]), site["fn"].shape()
    if isinstance(base, EventTime) and times is not None:
        start = jnp.broadcast_to(base.entry if since is None else since, shape)
        later = jax.vmap(lambda t: base.log_survival(jnp.maximum(t, start)), out_axes=-1)(times)
        return jnp.exp(later - base.log_survival(start)[..., None])
    if classes:
        return jnp.broadcast_to(base.probs, (*shape, base.probs.shape[-1]))
    try:
        return jnp.broadcast_to(base.mean, shape)
    except NotImplementedError:
        raise StructureError(
            f"{type(base).__name__} gives no mean for site {site['name']!r}. Predict a deterministic "
            "site instead or, for an EventTime, give `times` to get its survival curve."
        ) from None


def _leading(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    """Return the effects of the first subjects, for rows that stop short of the last."""
    if len(shape) != value.ndim or any(np.greater(shape, value.shape)):
        raise StructureError(
            f"These rows need {name!r} with shape {shape}, but it was conditioned with shape "
            f"{value.shape}. For new subjects give their `history`, or use population=True."
        )
    return value[tuple(map(slice, shape))]


class Target:
    """One site under new arguments, with the effects given some data or else from their prior.

    Parameters
    ----------
    given
        The call whose observations the effects are conditioned on, or None for the population.
    """

    def __init__(
        self, fitted: Part, site: str, new: Call, given: Call | None, times: Any = None
    ) -> None:
        sites = fitted.traced.sites
        site = f"{site}_observed" if f"{site}_observed" in sites else site
        if site not in sites or sites[site].kind == "factor":
            raise unknown_site(site, set(sites) - set(fitted.traced.named("factor")))
        if times is not None and (sites[site].family != "EventTime" or np.ndim(times) != 1):
            raise StructureError(
                "`times` must be a list of times, for a site that is an EventTime."
            )
        self.site, self._fitted, self._times = site, fitted, times
        self._outcomes = fitted.traced.named("observed", "factor")
        self._outcomes += [name for name in fitted.optional if name in fitted.hidden]
        self.classes = sites[site].kind == "observed" and sites[site].family.startswith(
            ("Categorical", "OrderedLogistic")
        )
        model = (
            (lambda: self._population(new)) if given is None else (lambda: self._after(given, new))
        )
        options = replace(
            fitted.options, counts=None, weights=None, subjects=None, coords=None, dims=None
        )
        self.part = Part(Call(model, (), {}), options, [NAME])
        (self.term,) = self.part.proved.numbers(["target"])
        self.shape = self.part.traced.sites[NAME].shape
        self.trials = self.part.traced.known("value", _TRIALS)
        self._roles = ["prior"] if given is None else JOINT

    def _blank(self, msg: Message) -> Any:
        missing = msg["type"] == "sample" and msg["name"] in self._outcomes and msg["value"] is None
        return jnp.full(msg["fn"].shape(), jnp.nan) if missing else None

    def _emit(self, trace: Mapping[str, Message], since: Any = None) -> None:
        outcome = self.site in self._outcomes
        times = None if self._times is None else np.asarray(self._times, float)
        numpyro.deterministic(
            NAME, _quantity(trace[self.site], outcome, self.classes, times, since)
        )
        trials = getattr(unwrap(trace[self.site].get("fn")), "total_count", None)
        if outcome and trials is not None:
            numpyro.deterministic(_TRIALS, jnp.broadcast_to(trials, trace[self.site]["fn"].shape()))

    def _population(self, new: Call) -> None:
        with handlers.block(hide=self._outcomes), handlers.trace() as trace:
            handlers.substitute(new.__call__, substitute_fn=self._blank)()
        self._emit(trace)

    def _after(self, given: Call, new: Call) -> None:
        with handlers.trace() as first:
            given()

        def known(msg: Message) -> Any:
            name = msg.get("name")
            if msg["type"] not in ("sample", "param") or name in self._outcomes:
                return self._blank(msg)
            if name in self._fitted.proved.units:
                shape = (*msg["kwargs"].get("sample_shape", ()), *msg["fn"].shape())
                return _leading(name, first[name]["value"], shape)
            return first[name]["value"]

        with handlers.block(), handlers.trace() as trace:
            handlers.substitute(new.__call__, substitute_fn=known)()
        since = None
        if self._times is not None:
            shape = trace[self.site]["fn"].shape()
            since = _leading(self.site, jnp.asarray(first[self.site]["value"], float), shape)
        self._emit(trace, since)

    def inputs(self, params: Mapping[str, Any], leading: int = 0) -> dict[str, Any]:
        """Return those of the fitted model's inputs that this model takes."""
        for name, var in self.part.proved.inputs.items():
            if (
                name not in params
                or np.shape(params[name])[leading:] != self.part.traced.graph.shapes[var]
            ):
                raise StructureError(
                    f"Site {name!r} differs between the fitted and the new arguments. Give every outcome "
                    "in a `history`, and make the parameters' shapes independent of the rows."
                )
        return {name: params[name] for name in self.part.proved.inputs}

    def mean(self, typical: Mapping[str, Any]) -> Callable[[Mapping[str, Any]], np.ndarray]:
        """Return the mean over the effects as a function, on a rule fit for parameters like these."""
        part, term = self.part, self.term
        if not part.proved.terms[term].units:
            value = part.function({}, {NAME: part.proved.terms[term].var})
            return lambda params: np.array(value.on_host(self.inputs(params))[NAME])
        average = Average.of(part, self._roles, [term])
        means, effort = average.settle(self.inputs(typical))
        if np.isnan(means[term, 1]).any():
            raise AccuracyError(
                f"The mean of {self.site!r} over the effects is NaN or does not settle: it may not exist."
            )
        return lambda params: average.once(self.inputs(params), effort)[term, 1]
