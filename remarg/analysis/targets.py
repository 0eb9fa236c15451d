"""A quantity to predict, as a deterministic site of a model made for the purpose."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers

from remarg.analysis import arguments
from remarg.distributions.event_time import EventTime
from remarg.errors import AccuracyError, StructureError
from remarg.likelihood.averages import unpadded
from remarg.likelihood.part import JOINT, Part
from remarg.likelihood.projected import settled
from remarg.model.recorder import Message
from remarg.model.tracing import Call, trace, unknown_site
from remarg.model.wrappers import unwrap
from remarg.program.function import extract
from remarg.structure.faults import MASK_REMEDY, position

NAME, _TRIALS = "the prediction", "its trials"
_FILL = "Fill or drop the rows with a missing covariate, and give any outcome that it uses."
Params = Mapping[str, Any]


def _survival(law: EventTime, shape: tuple[int, ...], times: np.ndarray, seen: Any) -> Any:
    """Return the chance of no event by each time, given what was `seen` where that is not NaN."""
    seen = jnp.broadcast_to(jnp.asarray(seen, float), shape)
    start = jnp.where(jnp.isnan(seen), law.entry, seen)
    end = jnp.where(law.event, seen if law.upper is None else law.upper, jnp.inf)
    ends, before = ~jnp.isnan(seen) & (end < jnp.inf), law.log_survival(start)
    floor: Any = 0.0
    if law.upper is not None:
        inside = ends & (end > start)
        floor = jnp.where(inside, jnp.exp(law.log_survival(jnp.where(inside, end, 0)) - before), 0)

    def at(time: Any) -> Any:
        chance = jnp.exp(law.log_survival(jnp.maximum(time, start)) - before)
        return jnp.where(ends & (time >= end), 0, (chance - floor) / (1 - floor))

    return jax.vmap(at, out_axes=-1)(times)


def _expected(site: Message, classes: bool) -> Any:
    base, shape = unwrap(site["fn"]), site["fn"].shape()
    if classes:
        return jnp.broadcast_to(base.probs, (*shape, base.probs.shape[-1]))
    try:
        return jnp.broadcast_to(jnp.asarray(base.mean, float), shape)
    except NotImplementedError:
        raise StructureError(
            f"{type(base).__name__} gives no mean for site {site['name']!r}. Predict a "
            "deterministic site instead or, for an EventTime, give `times` for its survival curve."
        ) from None


def _leading(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    """Return the effects of the first subjects, for rows that stop short of the last."""
    if len(shape) != value.ndim or any(np.greater(shape, value.shape)):
        raise StructureError(
            f"These rows need {name!r} with shape {shape}, but it was conditioned with shape "
            f"{value.shape}. For new subjects give their `history`, or use population=True."
        )
    return unpadded(value, shape)


def _checked_times(times: Any, family: str) -> np.ndarray:
    if family != "EventTime":
        raise StructureError(f"`times` is for a site that is an EventTime, not {family or 'this'}.")
    array = np.atleast_1d(times)
    numbers = array.ndim == 1 and array.size and array.dtype.kind in "iuf"
    if not (numbers and np.all((array >= 0) & (array < np.inf))):
        raise StructureError(f"`times` must be a list of finite times from 0 on, not {times!r}.")
    return array.astype(float)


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
        if not isinstance(site, str) or site not in sites or sites[site].kind == "factor":
            raise unknown_site(site, [name for name in sites if sites[name].kind != "factor"])
        self.times = None if times is None else _checked_times(times, sites[site].family)
        self.site, self._fitted, self._new, self._given = site, fitted, new, given
        self._outcomes = fitted.traced.named("observed", "factor")
        self._outcomes += [name for name in fitted.optional if name in fitted.hidden]
        self.classes = sites[site].kind == "observed" and sites[site].family.startswith(
            ("Categorical", "OrderedLogistic")
        )
        model = partial(self._population, new) if given is None else self._after
        options = replace(
            fitted.options, counts=None, weights=None, subjects=None, coords=None, dims=None
        )
        self.gaps = np.zeros((), bool)
        try:
            self.gaps = self._masked_gaps()
            self.part = Part(Call(model, (), {}), options, [NAME])
        except StructureError as error:
            advice = arguments.left_behind(given or fitted.traced.call, new)
            message = str(error).replace(repr(NAME), repr(site)).replace(MASK_REMEDY, _FILL)
            if repr(NAME) in str(error) and "factorise" in message:
                message = (
                    f"An element of {site!r} depends on the effects of several subjects, so it has "
                    "no mean by subject. Take its draws from remarg.nuts or remarg.simulate."
                )
            raise StructureError(f"{message} {advice}".strip()) from error
        (self.term,) = self.part.proved.numbers(["target"])
        self.shape = self.part.traced.sites[NAME].shape
        self.trials = self.part.traced.known("value", _TRIALS)
        self._roles = ["prior"] if given is None else JOINT

    def _masked_gaps(self) -> np.ndarray:
        """Return where the site is NaN in rows that the fit masked, such as missed visits."""
        traced, rows = self._fitted.traced, []
        for name in traced.named("observed"):
            if (mask := traced.known("mask", name)) is not None and not mask.all():
                site = traced.sites[name]
                rows.append(~np.broadcast_to(mask, site.shape[: site.free]))
        gaps = np.isnan(self._probe(self._new, {})[0][0]) if rows else self.gaps
        masked = np.zeros(gaps.shape, bool)
        for row in rows:
            if row.shape == gaps.shape[: row.ndim]:
                masked[row] = True
        return gaps & masked

    def _blank(self, msg: Message) -> Any:
        missing = msg["type"] == "sample" and msg["name"] in self._outcomes and msg["value"] is None
        return jnp.full(msg["fn"].shape(), jnp.nan) if missing else None

    def _emit(self, site: Message, seen: Any = np.nan) -> None:
        base = unwrap(site.get("fn"))
        if self.site not in self._outcomes:
            value = jnp.asarray(site["value"], float)
        elif self.times is not None:
            value = _survival(base, site["fn"].shape(), self.times, seen)
        else:
            value = _expected(site, self.classes)
            if hasattr(base, "total_count"):
                trials = jnp.expand_dims(base.total_count, range(-base.event_dim, 0))
                numpyro.deterministic(_TRIALS, jnp.broadcast_to(trials, site["fn"].shape()))
        numpyro.deterministic(NAME, jnp.where(self.gaps, 0, value) if self.gaps.any() else value)

    def _population(self, new: Call) -> None:
        with handlers.block(hide=self._outcomes), handlers.trace() as sites:
            handlers.substitute(new.__call__, substitute_fn=self._blank)()
        self._emit(sites[self.site])

    def _after(self) -> None:
        first = handlers.trace(self._given).get_trace()

        def known(msg: Message) -> Any:
            name = msg.get("name", "")
            if msg["type"] not in ("sample", "param") or name in self._outcomes:
                return self._blank(msg)
            if name in self._fitted.proved.units:
                shape = (*msg["kwargs"].get("sample_shape", ()), *msg["fn"].shape())
                return _leading(name, first[name]["value"], shape)
            return first[name]["value"]

        with handlers.block(), handlers.trace() as sites:
            handlers.substitute(self._new.__call__, substitute_fn=known)()
        self._emit(sites[self.site], sites[self.site]["value"])

    def inputs(self, params: Params, leading: int = 0) -> dict[str, Any]:
        """Return those of the fitted model's inputs that this model takes."""
        lead = np.shape(next(iter(params.values()), 0))[:leading]
        missing = {
            name: np.broadcast_to(value, (*lead, *value.shape))
            for name, value in self.part.inputs({}).items()
            if name in self._outcomes
        }
        params = {**params, **missing}
        for name, var in self.part.proved.inputs.items():
            shape = self.part.traced.graph.shapes[var]
            if name not in params or np.shape(params[name])[leading:] != shape:
                raise StructureError(
                    f"Site {name!r} differs between the fitted and the new arguments. Give every "
                    "outcome in a `history`, and make the parameters' shapes independent of the "
                    "rows, by passing their sizes as arguments."
                )
        return {name: params[name] for name in self.part.proved.inputs}

    def _probe(self, call: Call, params: Params) -> tuple[list[np.ndarray], list[Any]]:
        """Return the site with the subjects alike and then distinct, and the effects' shapes."""
        traced = trace(Call(partial(self._population, call), (), {}), self._fitted.options.effects)
        graph, fixed = traced.graph, traced.select("value", params.keys() - self._outcomes)
        marks = {key: var for key, var in traced.vars.items() if key[0] in ("real", "code")}
        if any(graph.shapes[var] != np.shape(params[name]) for name, var in fixed.items()):
            raise StructureError("The parameters' shapes depend on the rows.")
        value = extract(graph, {**fixed, **marks}, traced.select("value", [NAME]))
        found = []
        for step in (0, 1):
            places = {key: step * sum(np.indices(graph.shapes[var])) for key, var in marks.items()}
            point = {k: np.cos(p) / 2 if k[0] == "real" else 1 - p % 2 for k, p in places.items()}
            found.append(np.asarray(value.on_host({**params, **point})[NAME]))
        return found, [graph.shapes[var] for var in marks.values()]

    def require_rowwise(self, params: Params) -> None:
        """Refuse new rows that the model would code, centre or scale unlike the fitted ones.

        Such a model gives other values when the new rows are appended to the old.
        """
        fitted = self._fitted.traced.call
        if self._given is None:
            self._compare(fitted, self._new, params, False)
        else:
            self._compare(fitted, self._given, params, False)
            self._compare(self._given, self._new, params, True)

    def _compare(self, base: Call, new: Call, params: Params, same_subjects: bool) -> None:
        if (joined := arguments.appended(base, new)) is None:
            return
        try:
            (old, shapes), (alone, _), (both, wider) = (
                self._probe(call, params) for call in (base, new, joined[0])
            )
        except StructureError:
            return  # the arguments are not the columns of one table
        rows = joined[1]
        if old[0].shape[:1] != (rows,) or both[0].shape[:1] != (rows + len(alone[0]),):
            return
        agree = partial(np.allclose, rtol=1e-9, atol=1e-12, equal_nan=True)
        cause = f"The model computes {self.site!r} in one row from the other rows too"
        if not agree(both[0][:rows], old[0]):
            raise StructureError(
                f"{cause}, as when it centres or scales a column, so new rows would be on another "
                "scale. Do that outside the model, and pass the result as an argument."
            )
        if not agree(both[0][rows:], alone[0]):
            warnings.warn(
                f"{cause}. That is right for a lag or a running sum, but not if it numbers a "
                "factor's levels: then number them outside the model.",
                stacklevel=4,
            )
        elif same_subjects and shapes == wider and not agree(both[1][rows:], alone[1]):
            raise StructureError(
                "The model numbers the subjects itself, so these rows would get other subjects' "
                "effects. Number them outside the model, or predict all rows and select some."
            )

    def mean(self, typical: Params, *extreme: Params) -> Callable[[Params], np.ndarray]:
        """Return the mean over the effects as a function, on a rule fit for the parameters.

        With `extreme` ones it is meant for many draws, and is accurate to a part in 10,000.
        """
        part, term, point = self.part, self.term, self.inputs(typical)
        if not part.proved.terms[term].units:
            value = part.function({}, {NAME: part.proved.terms[term].var})
            self._require_numbers(value.on_host(point)[NAME])
            return lambda params: self.gapped(value.on_host(self.inputs(params))[NAME])
        average, means, effort = settled(part, self._roles, [term], point)
        if not np.isfinite(means[term, 1]).all():
            self._require_numbers(average.at_mode(point)[term])
            raise AccuracyError(
                f"The mean of {self.site!r} over the effects does not settle as the rule is "
                "refined. It may not exist under their prior, or the site may jump; for the chance "
                "of passing a threshold, use remarg.simulate or the draws of remarg.nuts."
            )
        if extreme:
            effort = average.quickest([self.inputs(params) for params in (typical, *extreme)])

        def at(params: Params) -> np.ndarray:
            found = means if params is typical else average.once(self.inputs(params), effort)
            return self.gapped(found[term, 1])

        return at

    def gapped(self, values: np.ndarray) -> np.ndarray:
        """Put NaN in the masked rows that lack a covariate."""
        return np.where(self.gaps, np.nan, values)

    def _require_numbers(self, values: np.ndarray) -> None:
        if (bad := np.isnan(values)).any():
            where = position(int(bad.argmax()), bad.shape)
            raise StructureError(f"Site {self.site!r} is NaN at {where}. {_FILL}")
