"""The handler that runs a model on symbolic values and notes what each site computes."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to
from numpyro.primitives import Messenger

from remarg.distributions.event_time import EventTime
from remarg.distributions.stable import stabilised
from remarg.errors import StructureError
from remarg.frontend import arguments
from remarg.frontend.charts import chart
from remarg.frontend.columns import Column, bare
from remarg.frontend.origins import Origin, origin
from remarg.frontend.sites import Aspect, Key, Kind, Site, Support
from remarg.frontend.wrappers import integer_bounds, mask_of, scalar_support, unwrap
from remarg.ir.build import mark

Message = dict[str, Any]
_ARRAYS = (jax.Array, np.ndarray, np.number, int, float)
_INDEXED = (dist.CategoricalProbs, dist.CategoricalLogits)  # OrderedLogistic is one of these
_LABELS = (dist.BernoulliProbs, dist.BernoulliLogits, *_INDEXED)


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
    completions
        For each site that `obs_mask` splits, its observed and its latent part.
    missing
        The latent parts that nothing else uses: missing outcomes, which integrate to one.
    """

    effects: tuple[str, ...]
    literal: frozenset[str] = frozenset()
    aliases: Mapping[str, str] = field(default_factory=dict)
    scanned: Mapping[str, tuple[tuple[int, ...], Any]] | None = None
    completions: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    missing: frozenset[str] = frozenset()


def _support_kind(fn: Any, support: Any) -> Support:
    if support.is_discrete:
        return Support.LABEL if isinstance(fn, _LABELS) else Support.DISCRETE
    if scalar_support(support) is constraints.corr_cholesky:
        return Support.CORRELATION
    return Support.REAL if scalar_support(support) is constraints.real else Support.BOUNDED


def _plates(msg: Message, batch: int) -> dict[int, str]:
    frames = msg.get("cond_indep_stack", ())
    return {batch + frame.dim: frame.name for frame in frames if batch + frame.dim >= 0}


def _scaled(msg: Message, values: Any) -> Any:
    return values if msg["scale"] is None else msg["scale"] * values


def _listed(value: Any) -> list[Any]:
    """Return what nested lists hold. An array holds nothing but itself."""
    return jax.tree.leaves(value) if isinstance(value, list | tuple) else []


def _numbers(msg: Message) -> Any:
    """Return the value that a site was given as an array, and hand a list on as one."""
    value = arguments.as_array(msg["value"])
    if value.dtype.kind not in "bif":
        raise StructureError(
            f"The observations of site {msg['name']!r} are not numbers. Code them as integers "
            "first, for instance with pandas.factorize."
        )
    if isinstance(msg["value"], list | tuple):
        msg["value"] = value
    return value


def _stand_in(value: Any, mask: Any, support: Any) -> Any:
    """Return a log density for the unused elements of a latent site, which have none.

    A sampler would let them drift for ever. This one is standard normal when unconstrained.
    """
    if support.is_discrete or support.event_dim:
        return jnp.zeros(())
    transform = biject_to(support)
    free = transform.inv(value)
    density = dist.Normal().log_prob(free) - transform.log_abs_det_jacobian(free, value)
    return jnp.where(jnp.expand_dims(mask, range(mask.ndim, value.ndim)), 0, density)


class Recorder(Messenger):
    """Gives each latent site a marked placeholder, and hides every site from outer handlers.

    Attributes
    ----------
    arrays
        By (what, site): the traced arrays that later integrators may want.
    behind
        For each site that `reparam` made deterministic, the latent sites that it made for it.
    wanted_key
        Whether the model asked for random numbers that no `seed` inside it supplies.
    """

    def __init__(self, choices: Choices, zero: Any) -> None:
        super().__init__()
        self.choices, self._zero = choices, zero
        self.sites: dict[str, Site] = {}
        self.arrays: dict[Key, Any] = {}
        self.scanned: dict[str, tuple[tuple[int, ...], Any]] | None = None
        self.behind: dict[str, list[str]] = {}
        self.wanted_key = False
        self._origins: dict[str, Origin] = {}
        self._substitutions: list[Any] = []  # those inside the model that act on the last scan
        known = choices.scanned or {}
        self._stacked = {name: self._parameter(name, *declared) for name, declared in known.items()}

    def _blank(self, shape: tuple[int, ...], dtype: Any = float) -> Any:
        return jnp.broadcast_to(self._zero.astype(dtype), shape)

    def _parameter(self, name: str, shape: tuple[int, ...], support: Any, start: Any = None) -> Any:
        if support.is_discrete:
            value = mark(self._blank(shape, int), f"{Aspect.VALUE} {name}")
        else:
            transform = biject_to(support)
            free = self._blank(transform.inverse_shape(shape))
            free = mark(
                free if start is None else free + transform.inv(start), f"{Aspect.FREE} {name}"
            )
            value = mark(transform(free), f"{Aspect.VALUE} {name}")
            self.arrays[Aspect.JACOBIAN, name] = jnp.sum(
                transform.log_abs_det_jacobian(free, value)
            )
            self.arrays[Aspect.INVERSE, name] = transform.inv(value)
        self.arrays[Aspect.VALID, name] = support(value)
        return value

    def _completes(self, name: str) -> bool:
        return any(name == latent for _, latent in self.choices.completions.values())

    def _effect(self, msg: Message, shape: tuple[int, ...]) -> Any:
        name, fn = msg["name"], msg["fn"]
        if "_control_flow_done" in msg:
            raise StructureError(
                f"Site {name!r} is a latent state inside scan, which remarg does not integrate. "
                "Declare the effect before the scan; for a hidden Markov model, use numpyro's "
                "enumeration with funsor."
            )

        def source(aspect: Aspect, shape: tuple[int, ...]) -> Any:
            blank = self._blank(shape, float if aspect is Aspect.REAL else int)
            return mark(blank, f"{aspect} {name}", varying=True)

        base, mask = unwrap(fn), mask_of(fn)
        found = chart(name, fn, shape, source, name in self.choices.literal)
        value = mark(found.value, f"{Aspect.VALUE} {name}", varying=True)
        prior, density = found.prior, base.log_prob(value)
        if mask is not None:
            self.arrays[Aspect.MASK, name] = mask
            # Under a partial mask nothing may use the masked elements, so any density serves them.
            if not self._completes(name):
                prior = jnp.where(jnp.any(mask), prior, found.facts.get(Aspect.VOLUME, 0.0))
            density = jnp.where(mask, density, 0.0)
        if msg["scale"] is not None:
            self.arrays[Aspect.WEIGHT, name] = jnp.asarray(msg["scale"])
        with suppress(NotImplementedError):
            self.arrays[Aspect.MEAN, name] = jnp.broadcast_to(jnp.asarray(base.mean, float), shape)
        self.arrays.update({(what, name): array for what, array in found.facts.items()})
        self.arrays.update({(Aspect.PRIOR, name): prior, (Aspect.DENSITY, name): density})
        self.arrays[Aspect.VALID, name] = base.support(value)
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
        if kind == "prng_key":
            self.wanted_key |= msg["kwargs"]["rng_key"] is None
        elif kind == "control_flow":
            self.scanned, stack = self.scanned or {}, msg["kwargs"]["substitute_stack"]
            self._substitutions = [source for how, source in stack if how != "condition"]
            stack.insert(0, ("substitute", self._stacked))
            if self.choices.scanned is None:
                msg["kwargs"]["rng_key"] = jax.random.key(0)
        elif kind == "deterministic" and name in self.choices.aliases:
            msg["value"] = mark(msg["value"], f"{Aspect.VALUE} {name}", varying=True)
        elif kind == "param" and msg["value"] is None:
            self._param(msg)
        elif kind == "sample":
            self._sample(msg)

    def _param(self, msg: Message) -> None:
        name = msg["name"]
        if name not in self.sites:
            with handlers.seed(rng_seed=0) if not msg["args"] else nullcontext():
                start = msg["fn"](*msg["args"], **msg["kwargs"])  # no argument: it is a function
            if start is None:
                return
            if isinstance(start, Mapping) or not all(map(np.isscalar, _listed(start))):
                raise StructureError(
                    f"The numpyro.param {name!r} holds several arrays. Declare a param for each."
                )
            start = jnp.asarray(arguments.as_array(start), float)
            support = msg["kwargs"].get("constraint", constraints.real)
            self.arrays[Aspect.VALUE, name] = self._parameter(name, start.shape, support, start)
            self.sites[name] = Site(
                name,
                Kind.PARAM,
                start.shape,
                support=_support_kind(None, support),
                auxiliary=bool(origin(msg).replacing),
            )
        msg["value"] = self.arrays[Aspect.VALUE, name]

    def _is_substituted(self, msg: Message) -> bool:
        """Tell whether a handler inside the model has given a latent site its value."""
        if "_control_flow_done" not in msg:
            return msg["value"] is not None
        return any(
            source(msg | {"value": None}) is not None if callable(source) else msg["name"] in source
            for source in self._substitutions
        )

    def _sample(self, msg: Message) -> None:
        name, fn = msg["name"], msg["fn"]
        if name in self.sites:
            raise StructureError(f"Two sites are named {name!r}. Give each a name of its own.")
        if any(arguments.is_narrow(a) or isinstance(a, Column) for a in jax.tree.leaves(fn)):
            fn = msg["fn"] = jax.tree.map(lambda a: arguments.widen(bare(a)), fn)
        base = unwrap(fn)
        made = self._origins[name] = origin(msg)
        shape = (*msg["kwargs"].get("sample_shape", ()), *fn.shape())
        if msg["is_observed"]:
            kind = Kind.FACTOR if isinstance(base, dist.Unit) else Kind.OBSERVED
            shape = self._observation(msg, kind)
        elif self._is_substituted(msg):
            kind, value = Kind.FIXED, _numbers(msg)
            shape = jnp.broadcast_shapes(value.shape, fn.shape())
            self.arrays[Aspect.VALUE, name] = value
            self.arrays[Aspect.PRIOR, name] = _scaled(
                msg, fn.log_prob(value + self._zero.astype(int))
            )
        elif name in self.choices.effects:
            kind = Kind.EFFECT
            self.arrays[Aspect.VALUE, name] = msg["value"] = self._effect(msg, shape)
        else:
            kind, shape = Kind.PARAMETER, self._latent(msg, shape)
        batch, free = (len(shape) - max(d.event_dim, d.support.event_dim) for d in (fn, base))
        self.sites[name] = Site(
            name,
            kind,
            tuple(map(int, shape)),
            _plates(msg, batch),
            batch,
            free,
            _support_kind(base, base.support),
            type(base).__name__,
            made.conditioned,
            bool(made.replacing),
            made.line,
        )

    def _latent(self, msg: Message, shape: tuple[int, ...]) -> tuple[int, ...]:
        name, fn = msg["name"], msg["fn"]
        if "_control_flow_done" in msg and self.scanned is not None:
            shape = jnp.shape(msg["value"])
            self.scanned[name] = (shape, fn.support)
            msg["value"] = self._stacked.get(name, msg["value"])
        else:
            msg["value"] = self._parameter(name, shape, fn.support)
        value, mask = msg["value"], mask_of(fn)
        prior = _scaled(msg, fn.log_prob(value))
        if mask is not None:
            self.arrays[Aspect.MASK, name] = mask
        if name in self.choices.missing:
            prior = jnp.where(mark(self._blank((), bool), f"{Aspect.GIVEN} {name}"), prior, 0)
        elif self._completes(name):
            self.arrays[Aspect.STAND_IN, name] = _stand_in(value, mask, scalar_support(fn.support))
        self.arrays[Aspect.VALUE, name], self.arrays[Aspect.PRIOR, name] = value, prior
        return shape

    def _observation(self, msg: Message, kind: Kind) -> tuple[int, ...]:
        name, fn = msg["name"], msg["fn"]
        base, value = unwrap(fn), _numbers(msg)
        self.arrays[Aspect.VALUE, name] = value
        # Adding the traced zero keeps numpyro from judging the values before the mask is applied.
        value = counted = value + self._zero.astype(int)
        if value.dtype.kind == "f" and isinstance(base, _INDEXED):  # labels with gaps are reals
            counted = jnp.nan_to_num(value).astype(int)
        self.arrays[Aspect.DATA, name] = _scaled(msg, stabilised(fn).log_prob(counted))
        if msg["scale"] is not None:
            self.arrays[Aspect.WEIGHT, name] = jnp.asarray(msg["scale"])
        if (mask := mask_of(fn)) is not None:
            self.arrays[Aspect.MASK, name] = mask
        if kind == Kind.OBSERVED:
            self.arrays[Aspect.VALID, name] = base.support(value)
            for end, bound in zip((Aspect.LOW, Aspect.HIGH), integer_bounds(base), strict=True):
                if bound is not None:
                    self.arrays[end, name] = jnp.asarray(bound)
        if isinstance(base, EventTime):
            self.arrays[Aspect.ERROR, name] = base.integration_error(value)
            self.arrays[Aspect.EVENT, name] = jnp.asarray(base.event) != 0
        if base.support.event_dim > base.event_dim:  # an interval, observed as a pair of bounds
            return value.shape
        return jnp.broadcast_shapes(value.shape, fn.shape())

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] != "deterministic":
            return
        name, value = msg["name"], bare(msg["value"])
        self.behind[name] = [
            site
            for site, made in self._origins.items()
            if any(other is msg for other in made.replacing)
            and self.sites[site].kind in (Kind.EFFECT, Kind.PARAMETER)
        ]
        value = arguments.numbers_in(value) if arguments.is_column(value) else value
        if isinstance(value, _ARRAYS):
            shape = jnp.shape(value)
            frames = msg["cond_indep_stack"]
            fits = all(len(shape) >= -f.dim and shape[f.dim] == f.size for f in frames)
            self.sites[name] = Site(
                name, Kind.DETERMINISTIC, shape, _plates(msg, len(shape) * fits)
            )
            self.arrays[Aspect.VALUE, name] = value
