"""Handlers outside `marginalize` that mean to act on the sites inside it.

Those sites are hidden, so each is announced to the handlers in a message that is never completed.
A value that they give it is passed inside. Anything else that they do to it is refused.
`with_outer_handlers` takes a call, and returns its trace with those values in place.
"""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.primitives import apply_stack

from remarg.errors import StructureError
from remarg.frontend.call import Call
from remarg.frontend.sites import OUTCOMES, Kind
from remarg.frontend.traced import Traced
from remarg.frontend.tracing import trace
from remarg.ir.pytree import is_traced


class _Heard(Exception):
    """Every handler has seen the announcement."""


class _NeverDrawn(dist.Distribution):
    support = dist.constraints.real

    def sample(self, key: object, sample_shape: object = ()) -> None:
        raise _Heard


class _Announcement(dict):
    """A message whose value stays unset, so that numpyro goes on to draw it, which ends it."""

    given: object = None

    def __setitem__(self, key: str, value: object) -> None:
        if key == "value":
            self.given = value
        else:
            super().__setitem__(key, value)


def _announce(name: str, shape: tuple[int, ...] = ()) -> _Announcement:
    """Show the handlers a sample site of this name, and return what they did to its message."""
    # It is observed and has a key, so that numpyro's initialisers and `seed` leave it alone.
    msg = _Announcement(
        type="sample",
        name=name,
        fn=_NeverDrawn(shape),
        args=(),
        kwargs={"rng_key": 0, "sample_shape": ()},
        value=None,
        scale=None,
        is_observed=True,
        intermediates=[],
        cond_indep_stack=[],
        infer={},
    )
    try:
        apply_stack(msg)
    except _Heard:
        return msg
    except Exception as error:
        raise _ignored(name) from error
    raise _ignored(name)


def _ignored(name: str) -> StructureError:
    return StructureError(
        f"A handler outside marginalize acts on site {name!r}, which is hidden in the integral. "
        "Apply the handler to the model that marginalize wraps."
    )


def _sources() -> list[tuple[str, Mapping | Callable]]:
    """Ask the handlers what they condition on or substitute, as numpyro's own `scan` does."""
    asked: list[tuple[str, Mapping | Callable]] = []
    kwargs = {"rng_key": 0, "substitute_stack": asked}
    try:
        apply_stack(dict(type="control_flow", fn=lambda **_: 0, args=(), kwargs=kwargs, value=None))
    except NotImplementedError:
        raise StructureError("Put the plate inside the model that marginalize wraps.") from None
    return asked


def _is_always(value: object, number: float) -> bool:
    return value is None or (not is_traced(value) and bool(np.all(np.asarray(value) == number)))


def with_outer_handlers(call: Call, effects: Iterable[str]) -> Traced:
    """Trace a model with the values that the enclosing handlers give to its hidden sites."""
    sources, neutral = _sources(), _announce("the marginal likelihood")
    if not (_is_always(neutral["scale"], 1) and _is_always(numpyro.get_mask(), True)):
        raise StructureError(
            "A `scale` or a `mask` outside marginalize cannot reach the terms inside the integral. "
            "Put it round the observed sites, or give marginalize `weights` for the subjects."
        )
    for how, source in sources:
        if how == "condition":
            key = "condition_fn" if callable(source) else "data"
            call = call.on(handlers.condition(call.model, **{key: source}))
    traced, values = trace(call, effects), {}
    for name in traced.named(*OUTCOMES, Kind.FIXED, Kind.EFFECT):
        msg = _announce(name, traced.sites[name].shape)
        if msg.keys() != neutral.keys() or not msg["is_observed"]:
            raise _ignored(name)
        if msg.given is None:
            continue
        if traced.sites[name].kind == Kind.EFFECT:
            raise StructureError(
                f"A handler outside marginalize gives a value to {name!r}, which is integrated "
                "out. Leave it out of the values or, to hold it there, use the model itself."
            )
        values[name] = msg.given
    for how, source in sources:
        if how == "substitute" and isinstance(source, Mapping):
            values |= {n: source[n] for n in traced.named(Kind.DETERMINISTIC) if n in source}
    if not values:
        return traced
    return trace(traced.call.on(handlers.substitute(call.model, values)), effects)
