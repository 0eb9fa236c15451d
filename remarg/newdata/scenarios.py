"""The model that a prediction is made from.

A `Scenario` takes a bound model, a site and new arguments, and is itself a numpyro model whose
site `NAME` is the quantity to predict. It runs the user's model up to three times: on the fitted
data, on the history of new subjects, and on the rows to predict. Each later run takes its
parameters and effects from the earlier ones.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.distributions import Distribution
from numpyro.primitives import Messenger

from remarg.errors import StructureError
from remarg.frontend.arguments import as_array
from remarg.frontend.call import Call
from remarg.frontend.origins import Message
from remarg.frontend.recorder import RENAMED
from remarg.frontend.sites import OUTCOMES, Kind
from remarg.frontend.traced import Traced
from remarg.frontend.wrappers import trials_of, unmasked, unwrap
from remarg.ir.types import AnyArray
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.integrals import unpadded
from remarg.newdata.forecasts import Past
from remarg.newdata.survival import competing, survival, without_cause

NAME, TRIALS = "the prediction", "its trials"
_OF_HISTORY, _OF_NEW_ROWS = "{} of the history", "{} of the new rows"
_CATEGORICAL = ("Categorical", "OrderedLogistic")
Sites = Mapping[str, Message]
_Shown = Mapping[str, str] | None


class _Name(str):
    """`NAME`, which an error's message quotes as the user's own site.

    The two cannot be one string, because a scenario may hold that site too, on the fitted rows.
    """

    site: str

    def __repr__(self) -> str:
        return repr(self.site)


def _expected(name: str, fn: Distribution, classes: bool) -> jax.Array:
    """Return an outcome's mean given the effects, or the probability of each of its classes."""
    base, shape = unwrap(fn), fn.shape()
    if classes:
        return jnp.broadcast_to(base.probs, (*shape, base.probs.shape[-1]))
    try:
        return jnp.broadcast_to(jnp.asarray(base.mean, float), shape)
    except NotImplementedError:
        raise StructureError(
            f"{type(base).__name__} gives no mean for site {name!r}. Predict a "
            "deterministic site instead or, for an EventTime, give `times` for its survival curve."
        ) from None


def _drawn(name: str, fn: Distribution, classes: bool) -> jax.Array:
    """Return a new observation given the effects, or the indicator of its class."""
    try:
        value = unmasked(fn).sample(numpyro.prng_key())
    except NotImplementedError:
        raise StructureError(
            f"{type(unwrap(fn)).__name__} cannot be sampled, so site {name!r} has no new "
            'observations. Give it a `sample` method, or use interval="subject".'
        ) from None
    if classes:
        return jax.nn.one_hot(value, unwrap(fn).probs.shape[-1], dtype=float)
    return jnp.asarray(value, float)


def _leading(name: str, value: AnyArray, shape: tuple[int, ...]) -> AnyArray:
    """Return the effects of the first subjects, for rows that stop short of the last."""
    if len(shape) != value.ndim or any(np.greater(shape, value.shape)):
        raise StructureError(
            f"These rows need {name!r} with shape {shape}, but it was conditioned with shape "
            f"{value.shape}. For new subjects give their `history`, or use population=True."
        )
    return unpadded(value, shape)


class _Expose(Messenger):
    """Keeps a run's sites by name, and hides them from the outside unless they are `shown`.

    Parameters
    ----------
    shown
        The name by which the outside knows each site that it sees, or None to show all as they are.
    hidden
        Sites that it never sees.
    imputed
        The effects that `obs_mask` made.
    """

    def __init__(self, shown: _Shown, hidden: Collection[str], imputed: Collection[str]) -> None:
        super().__init__()
        self._shown, self._hidden, self._imputed = shown, hidden, imputed
        self.sites: dict[str, Message] = {}
        self.steps = 0  # of the scan that is running

    def process_message(self, msg: Message) -> None:
        name = msg.get("name", "")
        if msg["type"] == "control_flow" and "history" in msg["kwargs"]:
            _, _, xs, length, _ = msg["args"]
            self.steps = len(jax.tree.leaves(xs)[0]) if length is None else length
            if self._shown is not None:
                msg[RENAMED] = self._shown
        if msg["type"] not in ("sample", "param", "deterministic"):
            return
        self.sites[name] = msg
        if name in self._imputed:  # nothing uses its masked elements, so they may have a density
            msg["fn"] = unmasked(msg["fn"])
        if name in self._hidden or (self._shown is not None and name not in self._shown):
            msg["stop"] = True
        elif self._shown is not None:
            msg["name"] = self._shown[name]


@dataclass(frozen=True)
class Scenario:
    """One site on some rows, as the deterministic site `NAME` of a numpyro model.

    Attributes
    ----------
    given
        The call whose observations the effects are conditioned on, or None for the population.
    shared
        The effects that a history has in common with the fitted data, such as the items'.
    positional
        The effects that only its position ties to a row.
    fresh
        The effects that the new rows have to themselves.
    averaged
        The effects that the new rows take from their prior, while the others keep their law.
    informing
        The observed sites of the new rows that tell of the fresh effects.
    skipped
        How many leading rows are there only so that the model codes the rest as it did in the fit.
    gaps
        The elements that are left out.
    drawn
        Whether `NAME` is a random new observation of the site, in place of its mean.
    past
        The trace of `given`, if `new` takes its chains further.
    """

    fitted: BoundModel
    site: str
    new: Call
    given: Call | None = None
    times: np.ndarray | None = None
    shared: frozenset[str] = frozenset()
    positional: frozenset[str] = frozenset()
    fresh: frozenset[str] = frozenset()
    averaged: frozenset[str] = frozenset()
    informing: frozenset[str] = frozenset()
    skipped: int = 0
    gaps: np.ndarray | np.bool_ = np.False_
    drawn: bool = False
    past: Traced | None = None

    @property
    def name(self) -> str:
        name = _Name(NAME)
        name.site = self.site
        return name

    @property
    def base(self) -> Call:
        """The call that `new` was made from."""
        return self.given or self.fitted.working_call

    @property
    def outcomes(self) -> list[str]:
        return [*self.fitted.named(*OUTCOMES), *self.fitted.traced.choices.missing]

    @property
    def classes(self) -> bool:
        """Whether the site is a categorical outcome, which gives the probability of each class."""
        site = self.fitted.sites[self.site]
        return site.kind == Kind.OBSERVED and site.family.startswith(_CATEGORICAL)

    @property
    def _own(self) -> list[str]:
        """The effects of a history that are not the fitted ones."""
        return [name for name in self.fitted.effects if self.shared and name not in self.shared]

    @property
    def effects(self) -> tuple[str, ...]:
        """The names of this model's effects.

        With nothing `given`, those that are not `averaged` are parameters, unless none is.
        """
        if self.given is None:
            return tuple(sorted(self.averaged) or self.fitted.effects)
        new = map(self.name_of, sorted(self.fresh | self.averaged))
        return (*self.fitted.effects, *map(_OF_HISTORY.format, self._own), *new)

    def name_of(self, effect: str) -> str:
        """Return this model's name for one of the user's effects, as the new rows have it."""
        if self.given is not None and effect in self.fresh | self.averaged:
            return _OF_NEW_ROWS.format(effect)
        return _OF_HISTORY.format(effect) if effect in self._own else effect

    @property
    def call(self) -> Call:
        return Call(self, (), {}, self.new.eager)

    def _value(
        self, known: Sites, drawn: Collection[str], run: _Expose, msg: Message
    ) -> AnyArray | None:
        """Return a site's value from an earlier run, or NaN for an outcome that has none."""
        name = msg.get("name", "")
        if msg["type"] not in ("sample", "param") or name in drawn:
            return None
        if name in self.outcomes:
            return jnp.full(msg["fn"].shape(), jnp.nan) if msg["value"] is None else None
        if name not in known or self.fitted.sites[name].kind == Kind.FIXED:
            return None
        steps = (run.steps,) if self.fitted.sites[name].scan else ()
        if name not in self.fitted.effects and not steps:
            return known[name]["value"]
        shape = (*steps, *msg["kwargs"].get("sample_shape", ()), *msg["fn"].shape())
        return _leading(name, known[name]["value"], shape)

    def _run(self, call: Call, known: Sites, shown: _Shown, hidden: Collection[str] = ()) -> Sites:
        """Run the user's model with the `known` sites' values, but for those that are `shown`."""
        latents = {latent for _, latent in self.fitted.traced.choices.completions.values()}
        expose = _Expose(shown, hidden, latents.intersection(self.fitted.effects))
        left: Collection[str] = set(self.outcomes).difference(hidden) if shown is None else shown
        left = () if self.past else left  # `Past` gives the outcomes their values
        with expose, handlers.substitute(substitute_fn=partial(self._value, known, left, expose)):
            call()
        return expose.sites

    def _conditioned(self, given: Call) -> Sites:
        """Run the model on all the data that the effects are conditioned on."""
        if not self.shared:
            return self._run(given, {}, None)
        known, table = self._run(self.fitted.working_call, {}, None), self.fitted.table
        # A factor that no effect of the history reaches is a penalty, and has been counted.
        reached = {term.site for term in table.terms if not term.units.keys() <= self.shared}
        observed = [name for name in self.fitted.named(Kind.FACTOR) if name in reached]
        names = [*self._own, *self.fitted.named(Kind.OBSERVED), *observed]
        history = self._run(given, known, {name: _OF_HISTORY.format(name) for name in names})
        return {**known, **{name: history[name] for name in self._own}}

    def __call__(self) -> None:
        if self.given is None:
            sites = self._run(self.new, {}, None, self.outcomes)
        elif self.past is not None:
            with Past(self.past):
                sites = self._run(self.new, {}, None)
        else:
            own = self.fresh | self.averaged | self.informing
            shown = {name: _OF_NEW_ROWS.format(name) for name in own}
            sites = self._run(self.new, self._conditioned(self.given), shown)
        site = sites[self.site]
        if self.site not in self.outcomes:
            value = jnp.asarray(as_array(site["value"]), float)
        elif self.times is not None:
            seen = np.nan if self.given is None or self.averaged else as_array(site["value"])
            seen = jnp.broadcast_to(jnp.asarray(seen, float), site["fn"].shape())
            law, curve = unwrap(site["fn"]), (self.times, seen)
            others = [unwrap(sites[n]["fn"]) for n in competing(self.fitted.traced, self.site)]
            value = without_cause(law, others, *curve) if others else survival(law, *curve)
            if self.drawn:  # one number serves all of a row's times, so that its curve never rises
                value = 1.0 * (jax.random.uniform(numpyro.prng_key(), (*seen.shape, 1)) < value)
        elif self.drawn:
            value = _drawn(self.site, site["fn"], self.classes)
        else:
            value = _expected(self.site, site["fn"], self.classes)
            if (trials := trials_of(site["fn"])) is not None:
                trials = jnp.broadcast_to(trials, site["fn"].shape())
                numpyro.deterministic(TRIALS, trials[self.skipped :] if self.skipped else trials)
        value = value[self.skipped :] if self.skipped else value
        value = jnp.where(self.gaps, 0, value) if self.gaps.any() else value
        numpyro.deterministic(self.name, value)
