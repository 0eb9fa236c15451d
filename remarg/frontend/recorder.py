"""The handler that runs a model on symbolic values and notes what each site computes.

Takes a call and the `Choices` of how to run it. Gives a `Site` for each site, and its traced arrays
by aspect.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import biject_to
from numpyro.primitives import Messenger

from remarg.distributions.event_time import EventTime
from remarg.distributions.stable import stabilised
from remarg.errors import StructureError
from remarg.frontend import arguments, states
from remarg.frontend.call import ONE_AT_A_TIME, Call
from remarg.frontend.charts import chart
from remarg.frontend.columns import Column, bare
from remarg.frontend.origins import Message, Origin, origin
from remarg.frontend.sites import Aspect, Key, Kind, Site, Support, marked
from remarg.frontend.wrappers import integer_bounds, mask_of, scalar_support, unwrap
from remarg.ir.graph import Shape
from remarg.ir.types import AnyArray

# A key of a scan's message. It maps the scan's sites to the names under which they will be shown,
# and those that it lacks will be hidden.
RENAMED = "remarg renamed"
_ARRAYS = (jax.Array, np.ndarray, np.number, int, float)
_INDEXED = (dist.CategoricalProbs, dist.CategoricalLogits)  # OrderedLogistic is one of these
_LABELS = (dist.BernoulliProbs, dist.BernoulliLogits, *_INDEXED)


@dataclass(frozen=True)
class Choices:
    """What one run of the model has taught about how to run it again.

    Attributes
    ----------
    unstandardised
        Effects that keep numpyro's own coordinates.
    aliases
        The sample site behind each named site that a reparameterisation made deterministic.
    scanned
        The stacked shape and support of each latent site inside a `scan`, once they are known.
    completions
        For each site that `obs_mask` splits, its observed and its latent part.
    missing
        The latent parts that nothing else uses: missing outcomes, which integrate to one.
    stepwise
        Masked effects that are the steps of a chain in a Python loop.
    """

    effects: tuple[str, ...]
    unstandardised: frozenset[str] = frozenset()
    aliases: Mapping[str, str] = field(default_factory=dict)
    scanned: Mapping[str, tuple[Shape, constraints.Constraint]] | None = None
    completions: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    missing: frozenset[str] = frozenset()
    stepwise: frozenset[str] = frozenset()

    @property
    def scanned_effects(self) -> list[str]:
        return [name for name in self.effects if name in (self.scanned or ())]


def _support_kind(fn: Distribution | None, support: constraints.Constraint) -> Support:
    if support.is_discrete:
        return Support.LABEL if isinstance(fn, _LABELS) else Support.DISCRETE
    if scalar_support(support) is constraints.corr_cholesky:
        return Support.CORRELATION
    return Support.REAL if scalar_support(support) is constraints.real else Support.BOUNDED


def _plates(msg: Message, batch: int) -> dict[int, str]:
    """Return the plate on each batch axis. numpyro counts these axes back from the last."""
    plates = msg.get("cond_indep_stack", ())
    return {batch + plate.dim: plate.name for plate in plates if batch + plate.dim >= 0}


def _scaled(msg: Message, values: jax.Array) -> jax.Array:
    return values if msg["scale"] is None else msg["scale"] * values


def _numbers(msg: Message) -> AnyArray:
    """Return the value that a site was given as an array, which replaces a list in the message."""
    value = arguments.as_array(msg["value"])
    if value.dtype.kind not in "bif":
        raise StructureError(
            f"The observations of site {msg['name']!r} are not numbers. Code them as integers "
            "first, for instance with pandas.factorize."
        )
    if isinstance(msg["value"], list | tuple):
        msg["value"] = value
    return value


def _stand_in(value: jax.Array, mask: jax.Array, support: constraints.Constraint) -> jax.Array:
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
        The traced arrays that later layers may want, by aspect and site.
    scanned
        As in `Choices`, or None if the model has no `scan`.
    behind
        For each site that `reparam` made deterministic, the latent sites that it made for it.
    wanted_key
        Whether the model asked for random numbers that no `seed` inside it supplies.
    """

    def __init__(self, choices: Choices) -> None:
        super().__init__()
        self.choices = choices
        self.sites: dict[str, Site] = {}
        self.arrays: dict[Key, jax.typing.ArrayLike] = {}
        self.scanned: dict[str, tuple[Shape, constraints.Constraint]] | None = None
        self.behind: dict[str, list[str]] = {}
        self.wanted_key = False
        self._origins: dict[str, Origin] = {}
        self._substitutions: list[Mapping | Callable] = []  # the model's own, on the last scan
        self._volumes: dict[str, jax.Array] = {}  # the log Jacobians of the effects in scans
        self._scans = 0

    def run(self, call: Call, zero: jax.Array) -> list[jax.typing.ArrayLike]:
        """Run a model and return `arrays`. Placeholders are made from `zero`, which is traced."""
        self._zero, known = zero, self.choices.scanned or {}
        self._stacked = {name: self._before_scan(name, *each) for name, each in known.items()}
        with ONE_AT_A_TIME, self:
            call()
        return list(self.arrays.values())

    def _blank(self, shape: Shape, dtype: type = float) -> jax.Array:
        return jnp.broadcast_to(self._zero.astype(dtype), shape)

    def _traced(self, value: AnyArray) -> AnyArray:
        """Hide known values from numpyro, which would judge them before a mask is applied."""
        return value + self._zero.astype(int)

    def _note(self, aspect: Aspect, name: str, array: jax.typing.ArrayLike | None) -> None:
        """Record an array that a site may lack."""
        if array is not None:
            self.arrays[aspect, name] = jnp.asarray(array)

    def _parameter(
        self, name: str, shape: Shape, support: constraints.Constraint, start: object = None
    ) -> jax.Array:
        """Return a parameter's placeholder, as a function of its unconstrained coordinates."""
        if support.is_discrete:
            value = marked(self._blank(shape, int), Aspect.VALUE, name)
        else:
            transform = biject_to(support)
            free = self._blank(transform.inverse_shape(shape))
            free = marked(free if start is None else free + transform.inv(start), Aspect.FREE, name)
            value = marked(transform(free), Aspect.VALUE, name)
            jacobian = transform.log_abs_det_jacobian(free, value)
            self.arrays[Aspect.JACOBIAN, name] = jnp.sum(jacobian)
            self.arrays[Aspect.INVERSE, name] = transform.inv(value)
        self.arrays[Aspect.VALID, name] = support(value)
        return value

    def _completes(self, name: str) -> bool:
        """Tell whether a site is the latent part of one that `obs_mask` splits."""
        return any(name == latent for _, latent in self.choices.completions.values())

    def _source(self, name: str, aspect: Aspect, shape: Shape) -> jax.Array:
        """Return an effect's continuous or discrete coordinates."""
        blank = self._blank(shape, float if aspect is Aspect.REAL else int)
        return marked(blank, aspect, name, varying=True)

    def _before_scan(self, name: str, shape: Shape, support: constraints.Constraint) -> jax.Array:
        """Return the placeholder of a latent site inside a scan, for all its steps."""
        if name not in self.choices.effects:
            return self._parameter(name, shape, support)
        value, self._volumes[name] = states.stacked(shape, support, partial(self._source, name))
        return marked(value, Aspect.VALUE, name, varying=True)

    def _state(self, msg: Message, mask: jax.Array | None) -> jax.Array:
        """Record an effect inside a scan, and return its placeholder."""
        name, base = msg["name"], unwrap(msg["fn"])
        if self.scanned is not None:
            self.scanned[name] = (jnp.shape(msg["value"]), states.support_of(name, base))
        if name not in self._stacked:  # the run that learns the shapes
            return msg["value"]
        found = states.arrays(base, self._stacked[name], self._volumes[name], mask)
        self.arrays.update({(aspect, name): array for aspect, array in found.items()})
        return self._stacked[name]

    def _effect(self, msg: Message, shape: Shape, mask: jax.Array | None) -> jax.Array:
        """Return an effect's placeholder, as a function of the coordinates of its chart."""
        name, base = msg["name"], unwrap(msg["fn"])
        if "_control_flow_done" in msg:
            return self._state(msg, mask)
        source = partial(self._source, name)
        found = chart(name, base, shape, source, name in self.choices.unstandardised)
        value = marked(found.value, Aspect.VALUE, name, varying=True)
        prior, density = found.prior, base.log_prob(value)
        if mask is not None:
            # Under a partial mask nothing may use the masked elements, so any density serves them.
            if name in self.choices.stepwise:
                self.arrays[Aspect.NEEDED_PRIOR, name] = prior
            elif not self._completes(name):
                prior = jnp.where(jnp.any(mask), prior, found.arrays.get(Aspect.VOLUME, 0.0))
            self.arrays[Aspect.UNMASKED, name], density = density, jnp.where(mask, density, 0.0)
        with suppress(NotImplementedError):
            self.arrays[Aspect.MEAN, name] = jnp.broadcast_to(jnp.asarray(base.mean, float), shape)
        self.arrays.update({(aspect, name): array for aspect, array in found.arrays.items()})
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
            # A scan shows its latent sites only after it has run. So the first trace draws them,
            # to learn their shapes, and the next substitutes placeholders.
            self.scanned, stack = self.scanned or {}, msg["kwargs"]["substitute_stack"]
            self._substitutions = [source for how, source in stack if how != "condition"]
            names = msg.get(RENAMED, {name: name for name in self._stacked})
            values = {own: self._stacked[n] for own, n in names.items() if n in self._stacked}
            stack.insert(0, ("substitute", values))
            self._scans += 1
            if self.choices.scanned is None:
                msg["kwargs"]["rng_key"] = jax.random.key(0)
        elif kind == "deterministic" and name in self.choices.aliases:
            msg["value"] = marked(msg["value"], Aspect.VALUE, name, varying=True)
        elif kind == "param" and msg["value"] is None:
            if name not in self.sites:  # a model may ask for one param many times
                self._param(msg)
            msg["value"] = self.arrays.get((Aspect.VALUE, name))
        elif kind == "sample":
            self._sample(msg)

    def _param(self, msg: Message) -> None:
        """Record a numpyro.param, unless it has no initial value."""
        name = msg["name"]
        with handlers.seed(rng_seed=0) if not msg["args"] else nullcontext():
            start = msg["fn"](*msg["args"], **msg["kwargs"])  # no argument: it is a function
        if start is None:
            return
        listed = jax.tree.leaves(start) if isinstance(start, list | tuple) else []
        if isinstance(start, Mapping) or not all(map(np.isscalar, listed)):
            raise StructureError(
                f"The numpyro.param {name!r} holds several arrays. Declare a param for each."
            )
        start = jnp.asarray(arguments.as_array(start), float)
        support = msg["kwargs"].get("constraint", constraints.real)
        self.arrays[Aspect.VALUE, name] = self._parameter(name, start.shape, support, start)
        domain, auxiliary = _support_kind(None, support), bool(origin(msg).replacing)
        self.sites[name] = Site(name, Kind.PARAM, start.shape, support=domain, auxiliary=auxiliary)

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
        base, mask = unwrap(fn), mask_of(fn)
        made = self._origins[name] = origin(msg)
        shape = (*msg["kwargs"].get("sample_shape", ()), *fn.shape())
        if msg["is_observed"]:
            kind = Kind.FACTOR if isinstance(base, dist.Unit) else Kind.OBSERVED
            shape = self._observation(msg, kind)
        elif self._is_substituted(msg):
            kind, value = Kind.FIXED, _numbers(msg)
            shape = jnp.broadcast_shapes(value.shape, fn.shape())
            self.arrays[Aspect.VALUE, name] = value
            self.arrays[Aspect.PRIOR, name] = _scaled(msg, fn.log_prob(self._traced(value)))
        elif name in self.choices.effects:
            kind = Kind.EFFECT
            self.arrays[Aspect.VALUE, name] = msg["value"] = self._effect(msg, shape, mask)
        else:
            kind, shape = Kind.PARAMETER, self._latent(msg, shape, mask)
        if kind != Kind.FIXED:
            self._note(Aspect.MASK, name, mask)
            self._note(Aspect.WEIGHT, name, msg["scale"])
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
            self._scans if "_control_flow_done" in msg else None,
        )

    def _latent(self, msg: Message, shape: Shape, mask: jax.Array | None) -> Shape:
        """Record a sample site that is not integrated out, and return its shape."""
        name, fn = msg["name"], msg["fn"]
        if "_control_flow_done" in msg and self.scanned is not None:
            shape = jnp.shape(msg["value"])
            self.scanned[name] = (shape, fn.support)
            msg["value"] = self._stacked.get(name, msg["value"])
        else:
            msg["value"] = self._parameter(name, shape, fn.support)
        value = msg["value"]
        prior = _scaled(msg, fn.log_prob(value))
        if name in self.choices.missing:
            prior = jnp.where(marked(self._blank((), bool), Aspect.GIVEN, name), prior, 0)
        elif mask is not None and self._completes(name):
            self.arrays[Aspect.UNUSED_PRIOR, name] = _stand_in(
                value, mask, scalar_support(fn.support)
            )
        self.arrays[Aspect.VALUE, name], self.arrays[Aspect.PRIOR, name] = value, prior
        return shape

    def _observation(self, msg: Message, kind: Kind) -> Shape:
        """Record an observed site or a numpyro.factor, and return its shape."""
        name, fn = msg["name"], msg["fn"]
        base, value = unwrap(fn), _numbers(msg)
        self.arrays[Aspect.VALUE, name] = value
        value = counted = self._traced(value)
        if value.dtype.kind == "f" and isinstance(base, _INDEXED):  # labels with NaN are floats
            counted = jnp.nan_to_num(value).astype(int)
        stable = stabilised(fn, self.arrays[Aspect.VALUE, name])
        self.arrays[Aspect.DATA, name] = _scaled(msg, stable.log_prob(counted))
        if kind == Kind.OBSERVED:
            self.arrays[Aspect.VALID, name] = base.support(value)
            for end, bound in zip((Aspect.LOW, Aspect.HIGH), integer_bounds(base), strict=True):
                self._note(end, name, bound)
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
            stack = msg["cond_indep_stack"]
            fits = all(len(shape) >= -p.dim and shape[p.dim] == p.size for p in stack)
            plates = _plates(msg, len(shape)) if fits else {}
            self.sites[name] = Site(name, Kind.DETERMINISTIC, shape, plates)
            self.arrays[Aspect.VALUE, name] = value
