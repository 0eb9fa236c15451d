"""The chance of being free of an event, given what was observed of a row.

It takes the `EventTime` laws of a run of the model, and gives a curve for each row, with the times
on a last axis. `seen` holds each row's observed time, and NaN where there is none.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from remarg.distributions.event_time import EventTime
from remarg.errors import StructureError
from remarg.frontend.sites import Aspect
from remarg.frontend.traced import Traced
from remarg.ir.types import Scalar


def competing(traced: Traced, site: str) -> list[str]:
    """Return the causes that compete with a site: those of the same time, and never with it."""

    def competes(other: str) -> bool | np.bool_:
        if traced.sites[other].shape != traced.sites[site].shape:
            return False
        counted = ~(traced.masked(site) | traced.masked(other))
        time, its_time = (traced.known(Aspect.VALUE, name) for name in (site, other))
        event, its_event = (traced.known(Aspect.EVENT, name) for name in (site, other))
        if time is None or its_time is None or event is None or its_event is None:
            return False
        return counted.any() and np.all(~counted | ((time == its_time) & ~(event & its_event)))

    causes = traced.select(Aspect.EVENT, traced.sites)
    return [name for name in causes if name != site and competes(name)]


def survival(law: EventTime, times: np.ndarray, seen: jax.Array) -> jax.Array:
    """Return the chance of no event by each time.

    If the event is known to lie in (start, end], it is (S(t) - S(end)) / (S(start) - S(end)) for t
    between them. For a censored row, end is infinite and S(end) is taken as 0.
    """
    start = jnp.where(jnp.isnan(seen), law.entry, seen)
    end = jnp.where(law.event, seen if law.upper is None else law.upper, jnp.inf)
    ends, before = ~jnp.isnan(seen) & (end < jnp.inf), law.log_survival(start)
    floor: Scalar = 0.0
    if law.upper is not None:
        inside = ends & (end > start)
        floor = jnp.where(inside, jnp.exp(law.log_survival(jnp.where(inside, end, 0)) - before), 0)

    def at(time: jax.Array) -> jax.Array:
        chance = jnp.exp(law.log_survival(jnp.maximum(time, start)) - before)
        return jnp.where(ends & (time >= end), 0, (chance - floor) / (1 - floor))

    return jax.vmap(at, out_axes=-1)(jnp.asarray(times))


def without_cause(
    law: EventTime, others: Sequence[EventTime], times: np.ndarray, seen: jax.Array
) -> jax.Array:
    """Return one less a cause's cumulative incidence at each time, given what was `seen`."""
    if any(cause.upper is not None for cause in (law, *others)):
        raise StructureError(
            "The cumulative incidence of competing events needs exact or right-censored times, but "
            "one has an `upper` limit. Predict a deterministic site instead."
        )
    known = ~jnp.isnan(seen)
    start = jnp.where(known, seen, law.entry)
    happened = known & (jnp.asarray(law.event) != 0)
    preempted = known & (sum(jnp.asarray(other.event, float) for other in others) > 0)

    def at(time: jax.Array) -> jax.Array:
        risk = jnp.where(preempted, 0, law.cumulative_incidence(start, time, others))
        return 1 - jnp.where(happened, time >= start, risk)

    return jax.vmap(at, out_axes=-1)(jnp.asarray(times))
