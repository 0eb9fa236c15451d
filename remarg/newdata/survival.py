"""The chance of being free of an event, given what was observed of a row."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from remarg.distributions.event_time import EventTime
from remarg.errors import StructureError
from remarg.frontend.sites import Aspect
from remarg.frontend.tracing import Traced


def rivals(traced: Traced, site: str) -> list[str]:
    """Return the causes that compete with a site: those of the same time, and never with it."""

    def competes(other: str) -> bool:
        if traced.sites[other].shape != traced.sites[site].shape:
            return False
        counted = ~(traced.masked(site) | traced.masked(other))
        times: list[Any] = [traced.known(Aspect.VALUE, name) for name in (site, other)]
        events: list[Any] = [traced.known(Aspect.EVENT, name) for name in (site, other)]
        if any(known is None for known in times + events) or not counted.any():
            return False
        return bool(np.all(~counted | ((times[0] == times[1]) & ~(events[0] & events[1]))))

    return [
        name
        for name in traced.select(Aspect.EVENT, traced.sites)
        if name != site and competes(name)
    ]


def survival(law: EventTime, shape: tuple[int, ...], times: np.ndarray, seen: Any) -> Any:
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


def without_cause(
    law: EventTime,
    others: Sequence[EventTime],
    shape: tuple[int, ...],
    times: np.ndarray,
    seen: Any,
) -> Any:
    """Return one less a cause's cumulative incidence at each time, given what was `seen`."""
    if any(cause.upper is not None for cause in (law, *others)):
        raise StructureError(
            "The cumulative incidence of competing events needs exact or right-censored times, but "
            "one has an `upper` limit. Predict a deterministic site instead."
        )
    seen = jnp.broadcast_to(jnp.asarray(seen, float), shape)
    known = ~jnp.isnan(seen)
    start = jnp.where(known, seen, law.entry)
    happened = known & (jnp.asarray(law.event) != 0)
    forestalled = known & (sum(jnp.asarray(other.event, float) for other in others) > 0)

    def at(time: Any) -> Any:
        risk = jnp.where(forestalled, 0, law.cumulative_incidence(start, time, others))
        return 1 - jnp.where(happened, time >= start, risk)

    return jax.vmap(at, out_axes=-1)(times)
