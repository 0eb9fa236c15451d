"""The handler that runs a model on symbolic values and notes what each site computes."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to
from numpyro.primitives import Messenger

from remarg.distributions.event_time import EventTime
from remarg.errors import StructureError
from remarg.model import arguments
from remarg.model.charts import chart
from remarg.model.wrappers import integer_bounds, mask_of, scalar_support, unwrap
from remarg.program.build import mark

Message = dict[str, Any]
_ARRAYS = (jax.Array, np.ndarray, np.number, int, float)
_LABELS = (dist.BernoulliProbs, dist.BernoulliLogits, dist.CategoricalProbs, dist.CategoricalLogits)


@dataclass(frozen=True)
class Site:
    """A site as the model declares it.

    Attributes
    ----------
    kind
        "parameter", "effect", "observed", "factor", "deterministic", or "param" for the
        non-random ``numpyro.param``.
    plates
        The plate on each axis that has one.
    batch, free
        How many leading axes are batch axes, and how many are independent under the site's law.
    support
        "real", "bounded", "correlation", "discrete", or "label" for a class.
    """

    name: str
    kind: str
    shape: tuple[int, ...]
    plates: Mapping[int, str] = field(default_factory=dict)
    batch: int = 0
    free: int = 0
    support: str = "real"
    family: str = ""

    @property
    def is_discrete(self) -> bool:
        return self.support in ("discrete", "label")


@dataclass(frozen=True)
class Choices:
    """What one run of the model has taught about how to run it again.

    Attributes
    ----------
    literal
        Effects that keep numpyro's own coordinates.
    aliases
        The sample site behind each named site that a reparameterisation made deterministic.
    scanned
        The stacked shape and support of each latent site inside a `scan`, once they are known.
    """

    effects: tuple[str, ...]
    literal: frozenset[str] = frozenset()
    aliases: Mapping[str, str] = field(default_factory=dict)
    scanned: Mapping[str, tuple[tuple[int, ...], Any]] | None = None


def _support_kind(fn: Any, support: Any) -> str:
    if support.is_discrete:
        return "label" if isinstance(fn, (*_LABELS, dist.OrderedLogistic)) else "discrete"
    if support is constraints.corr_cholesky:
        return "correlation"
    return "real" if scalar_support(support) is constraints.real else "bounded"


def _plates(msg: Message, batch: int) -> dict[int, str]:
    frames = msg.get("cond_indep_stack", ())
    return {batch + frame.dim: frame.name for frame in frames if batch + frame.dim >= 0}


def _scaled(msg: Message, values: Any) -> Any:
    return values if msg["scale"] is None else msg["scale"] * values


class Recorder(Messenger):
    """Gives each latent site a marked placeholder, and hides every site from outer handlers.

    Attributes
    ----------
    arrays
        By (what, site): the traced arrays that later stages may want.
    """

    def __init__(self, choices: Choices, zero: Any) -> None:
        super().__init__()
        self.choices, self._zero = choices, zero
        self.sites: dict[str, Site] = {}
        self.arrays: dict[tuple[str, str], Any] = {}
        self.scanned: dict[str, tuple[tuple[int, ...], Any]] | None = None
        known = choices.scanned or {}
        self._stacked = {name: self._parameter(name, *declared) for name, declared in known.items()}

    def _blank(self, shape: tuple[int, ...], dtype: Any = float) -> Any:
        return jnp.broadcast_to(self._zero.astype(dtype), shape)

    def _parameter(self, name: str, shape: tuple[int, ...], support: Any, start: Any = None) -> Any:
        if support.is_discrete:
            value = mark(self._blank(shape, int), f"value {name}")
        else:
            transform = biject_to(support)
            free = self._blank(transform.inverse_shape(shape))
            free = mark(free if start is None else free + transform.inv(start), f"free {name}")
            value = mark(transform(free), f"value {name}")
            self.arrays["jacobian", name] = jnp.sum(transform.log_abs_det_jacobian(free, value))
            self.arrays["inverse", name] = transform.inv(value)
        self.arrays["valid", name] = support(value)
        return value

    def _effect(self, msg: Message, shape: tuple[int, ...]) -> Any:
        name, fn = msg["name"], msg["fn"]
        if "_control_flow_done" in msg:
            raise StructureError(
                f"Site {name!r} is a latent state inside scan, which remarg does not integrate. "
                "Declare the effect before the scan; for a hidden Markov model, use numpyro's "
                "enumeration with funsor."
            )

        def source(kind: str, shape: tuple[int, ...]) -> Any:
            blank = self._blank(shape, float if kind == "real" else int)
            return mark(blank, f"{kind} {name}", varying=True)

        base, mask = unwrap(fn), mask_of(fn)
        found = chart(name, fn, shape, source, name in self.choices.literal)
        value = mark(found.value, f"value {name}", varying=True)
        prior, density = found.prior, base.log_prob(value)
        if mask is not None:
            self.arrays["mask", name] = mask
            prior = jnp.where(jnp.all(mask), prior, found.facts.get("volume", 0.0))
            density = jnp.where(jnp.all(mask), density, 0.0)
        if msg["scale"] is not None:
            self.arrays["weight", name] = jnp.asarray(msg["scale"])
        with suppress(NotImplementedError):
            self.arrays["mean", name] = jnp.broadcast_to(jnp.asarray(base.mean, float), shape)
        self.arrays.update({(what, name): array for what, array in found.facts.items()})
        self.arrays.update({("prior", name): prior, ("density", name): density})
        self.arrays["valid", name] = base.support(value)
        return value

    def process_message(self, msg: Message) -> None:
        msg["stop"] = True
        kind, name = msg["type"], msg.get("name", "")
        if kind == "plate" and msg["args"][1] not in (None, msg["args"][0]):
            raise StructureError(
                f"The plate {name!r} has a subsample_size. Subsampling rows is biased inside a log "
                "integral, and subsampling subjects is not supported. Remove it; for large data, "
                "bind the subjects in parts."
            )
        if kind == "prng_key" and msg["value"] is None:
            msg["value"] = jax.random.key(0)
        elif kind == "control_flow":
            self.scanned = self.scanned or {}
            msg["kwargs"]["substitute_stack"].append(("substitute", self._stacked))
            if self.choices.scanned is None:
                msg["kwargs"]["rng_key"] = jax.random.key(0)
        elif kind == "deterministic" and name in self.choices.aliases:
            msg["value"] = mark(msg["value"], f"value {name}", varying=True)
        elif kind == "param" and msg["value"] is None:
            self._param(msg)
        elif kind == "sample":
            self._sample(msg)

    def _param(self, msg: Message) -> None:
        name, start = msg["name"], msg["args"][0]
        # How a reparameterised effect is centred cannot change its integral.
        if name.endswith("_centered"):
            return
        if name not in self.sites:
            start = jnp.asarray(start(jax.random.key(0)) if callable(start) else start, float)
            support = msg["kwargs"].get("constraint", constraints.real)
            self.arrays["value", name] = self._parameter(name, start.shape, support, start)
            self.sites[name] = Site(
                name, "param", start.shape, support=_support_kind(None, support)
            )
        msg["value"] = self.arrays["value", name]

    def _sample(self, msg: Message) -> None:
        name, fn, stacked = msg["name"], msg["fn"], "_control_flow_done" in msg
        if any(map(arguments.is_narrow, jax.tree.leaves(fn))):
            fn = msg["fn"] = jax.tree.map(arguments.widen, fn)
        base = unwrap(fn)
        shape = (*msg["kwargs"].get("sample_shape", ()), *fn.shape())
        if msg["is_observed"] or (msg["value"] is not None and not stacked):
            kind = "factor" if isinstance(base, dist.Unit) else "observed"
            shape = self._observation(msg, kind)
        elif name in self.choices.effects:
            kind, msg["value"] = "effect", self._effect(msg, shape)
        else:
            kind = "parameter"
            if stacked and self.scanned is not None:
                shape = jnp.shape(msg["value"])
                self.scanned[name] = (shape, fn.support)
            msg["value"] = self._stacked.get(name, msg["value"])
            if not stacked:
                msg["value"] = self._parameter(name, shape, fn.support)
            self.arrays["prior", name] = _scaled(msg, fn.log_prob(msg["value"]))
            if name.endswith("_unobserved"):
                given = mark(self._blank((), bool), f"given {name}")
                self.arrays["prior", name] = jnp.where(given, self.arrays["prior", name], 0)
        batch, free = (len(shape) - max(d.event_dim, d.support.event_dim) for d in (fn, base))
        support, family = _support_kind(base, base.support), type(base).__name__
        self.sites[name] = Site(
            name, kind, tuple(map(int, shape)), _plates(msg, batch), batch, free, support, family
        )
        self.arrays["value", name] = msg["value"]

    def _observation(self, msg: Message, kind: str) -> tuple[int, ...]:
        name, fn = msg["name"], msg["fn"]
        base, value = unwrap(fn), arguments.as_array(msg["value"])
        if value.dtype.kind not in "bif":
            raise StructureError(
                f"The observations of site {name!r} are not numbers. Code them as integers first, "
                "for instance with pandas.factorize."
            )
        if not hasattr(msg["value"], "dtype") or hasattr(msg["value"], "to_numpy"):
            msg["value"] = value
        # Adding the traced zero keeps numpyro from judging the values before the mask is applied.
        value = value + self._zero.astype(int)
        self.arrays["data", name] = _scaled(msg, fn.log_prob(value))
        if (mask := mask_of(fn)) is not None:
            self.arrays["mask", name] = mask
        if kind == "observed":
            self.arrays["valid", name] = base.support(value)
            for end, bound in zip(("low", "high"), integer_bounds(base), strict=True):
                if bound is not None:
                    self.arrays[end, name] = jnp.asarray(bound)
        if isinstance(base, EventTime):
            self.arrays["error", name] = base.integration_error(value)
        if base.support.event_dim > base.event_dim:  # an interval, observed as a pair of bounds
            return value.shape
        return jnp.broadcast_shapes(value.shape, fn.shape())

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] == "deterministic" and isinstance(msg["value"], _ARRAYS):
            name, shape = msg["name"], jnp.shape(msg["value"])
            frames = msg["cond_indep_stack"]
            fits = all(len(shape) >= -f.dim and shape[f.dim] == f.size for f in frames)
            self.sites[name] = Site(name, "deterministic", shape, _plates(msg, len(shape) * fits))
            self.arrays["value", name] = msg["value"]
