"""Probes along a line through each unit's mode: how far its integrand reaches, and any bumps.

The log integrand is evaluated at distances that grow geometrically, on both sides. The *reach* is
the distance, in sds, at which the mass that is left no longer matters. A *bump* is a place where
the slope rises and then falls again, which a concave function's never does: it may hide a mode.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.backend import unrolled
from remarg.integrate import blocks, passes
from remarg.integrate.integrator import Flag, Task, pick

_RATIO = 1.5  # between the distances of successive probes
_VALLEY = 100.0  # a thorough search goes on until the log integrand is down by this much ...
_PRIOR_RANGE = 8.0  # ... and it has left the range of a standardised prior
_RISING = 1e6  # puts a probe that is above its neighbours before all that are merely on a bump
# The first distance, in sds: to look for modes, for a verified reach, and for a rough one.
_FIRST_THOROUGH, _FIRST_VERIFIED, _FIRST_ROUGH = 1.4, 2.1, 3.15
_MOST_AT_ONCE, _MOST_THOROUGH = 8, 12  # distances in one round; more would mostly be wasted
_CHEAP_VERIFIED, _CHEAP_ROUGH = 8, 4  # the least distances, where nodes go side by side anyway
_SLOPE_NOISE, _VALUE_NOISE = 1e-3, 1e-6  # relative and absolute: no change of slope so small counts
_FAR = 1.5  # times a Gaussian's reach, past which a few units may be given up
_SIDES = np.array([[-1.0], [1.0]])


class Peak(NamedTuple):
    """A mode, a triangular root of the covariance that matches there, and the log integrand."""

    centre: Array
    root: Array
    log_volume: Array
    height: Array

    @property
    def mass(self) -> Array:
        """The log of Laplace's approximation, up to a constant."""
        return self.height + self.log_volume


class Restart(NamedTuple):
    """The most promising probe: a place from which a search may find another mode.

    Attributes
    ----------
    ceiling
        Probes with this score or more have been followed up already.
    """

    score: Array
    x: Array
    ceiling: Array


class _Probes(NamedTuple):
    """Probes by distance, side and unit, and which were `made`. Two rows are the last round's."""

    z: Array
    value: Array
    made: Array


def where_by_unit[T](flag: Array, yes: T, no: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), yes, no)


def _reach(z: Array, drop: Array, made: Array, depth: Array) -> Array:
    """Return where the drop passes `depth` after the last probe that is short of it, or 0."""
    numbers = np.arange(len(z), dtype=float)[:, None, None]
    last = unrolled.largest(jnp.where(made & (drop < depth), numbers, -2))
    was, now = (unrolled.total(jnp.where(numbers == last + k, drop, 0)) for k in (0, 1))
    near, far = (z.ravel().at[(last + k).astype(int)].get(mode="clip") for k in (0, 1))
    # The root of the drop is linear for a Gaussian. Past a cliff, keep the whole interval.
    part = (jnp.sqrt(depth) - jnp.sqrt(was)) / (jnp.sqrt(now) - jnp.sqrt(was))
    part = jnp.where(last + 1 < jnp.sum(made), jnp.maximum(part, 1 - 3 * depth / now), 0)
    return jnp.where(last < 0, 0, near + part * (far - near))


def _bumps(
    probes: _Probes, peak: Peak, ray: Array, risen: Array, restart: Restart
) -> tuple[Array, Restart]:
    """Look where the slope falls after it last rose. Tell also whether it is left having risen."""
    z, value, made = probes
    slope = (value[1:] - value[:-1]) * (1 / (z[1:] - z[:-1]))
    noise = _SLOPE_NOISE * jnp.abs(slope[:-1]) + _VALUE_NOISE / z[2:]
    rising = made[2:] & (slope[1:] > slope[:-1] + noise)

    def look() -> tuple[Array, Restart]:
        falling = made[2:] & (slope[1:] < slope[:-1] - noise)
        # With one bit for each probe, the later kind of event makes the larger number.
        bits = (2 << np.arange(len(rising)))[:, None, None]
        up, down = risen + unrolled.total(rising * bits), unrolled.total(falling * bits)
        bump = falling & ((up & (bits - 1)) > (down & (bits - 1)))
        score = value[1:-1] + _RISING * (slope[:-1] > 0)
        score = jnp.where(bump & (score < restart.ceiling), score, -jnp.inf).reshape(
            -1, ray.shape[1]
        )
        best = unrolled.largest(score)
        at = unrolled.largest(jnp.where(score == best, (z[1:-1] * _SIDES).reshape(-1, 1), -jnp.inf))
        found = Restart(best, peak.centre + at * ray, restart.ceiling)
        return up > down, where_by_unit(best > restart.score, found, restart)

    return lax.cond(jnp.any(rising | risen), look, lambda: (risen, restart))


def _heights(task: Task, peak: Peak, ray: Array, z: Array, count: Array) -> Array:
    """Return the log integrand, less its peak, on both sides at the first `count` distances."""
    offsets = (z * _SIDES).ravel()
    if not passes.is_tiny(task):
        # A block of the usual size runs on the code that was compiled for the sums.
        offsets = jnp.pad(offsets, (0, max(blocks.width(task) - len(offsets), 0)), mode="edge")
    heights = passes.evaluate(task, peak.centre + offsets[:, None, None] * ray, 2 * count)[0]
    value = heights[: 2 * len(z)].reshape(len(z), 2, -1) - peak.height
    return jnp.where(value < jnp.inf, value, -jnp.inf)


def follow(
    task: Task, peak: Peak, ray: Array, depth: Array, thorough: Flag, restart: Restart
) -> tuple[Array, Restart]:
    """Probe both ways at growing distances. Return the reaches, and the best restart so far."""
    alive = jnp.isfinite(peak.height)
    first = pick(
        thorough, _FIRST_THOROUGH, pick(task.settings.verify, _FIRST_VERIFIED, _FIRST_ROUGH)
    )
    # A Cauchy tail has the mass exp(-depth) beyond exp(depth), so this is ample for lighter ones.
    farthest = jnp.exp(1.5 * jnp.max(depth) + 5)
    size = int(
        np.clip(blocks.width(task) // 2, 1, _MOST_AT_ONCE if thorough is False else _MOST_THOROUGH)
    )
    numbers = np.arange(-2, size)[:, None, None]

    def probe(state: tuple[Any, ...]) -> tuple[Any, ...]:
        done, wanted, last, risen, reach, restart = state
        count = jnp.minimum(wanted - done, size)
        z = first * _RATIO**done * _RATIO**numbers
        z = jnp.where(done + numbers < 0, done + numbers + 1, z)  # -1 and 0 come first
        value = jnp.concatenate([last, _heights(task, peak, ray, z[2:], count)])
        # The mass near a distance z is about z times the height there.
        drop, made = jnp.maximum(-value - jnp.log(jnp.maximum(z, 1)), 0), jnp.less(numbers, count)
        reach = jnp.maximum(reach, _reach(z[1:], drop[1:], made[1:], depth))
        if thorough is not False:
            risen, restart = _bumps(_Probes(z, value, made), peak, ray, risen, restart)
        z, last, drop = (
            lax.dynamic_slice_in_dim(a, count, 2, allow_negative_indices=False)
            for a in (z, value, drop)
        )
        more = (drop[1] < depth) | (thorough & ((drop[1] < _VALLEY) | (last[1] > last[0])))
        more, distance, done = more & alive, z[1, 0, 0], done + count
        if thorough is False and task.spare:  # an infinite reach gives a unit up
            few = (jnp.sum(more) <= task.stragglers) & (distance > _FAR * jnp.sqrt(2 * depth))
            more, reach = more & ~few, jnp.where(more & few, jnp.inf, reach)
        going = jnp.any(more) & (distance < farthest)
        wanted = jnp.where(going, jnp.maximum(wanted, done + 1 + done // 4), wanted)
        return done, wanted, last, risen, reach, restart

    # The first round goes as far as a Gaussian would need, or as far as costs little more.
    prior_end = (_PRIOR_RANGE + 2 * unrolled.largest(abs(peak.centre))) / unrolled.largest(abs(ray))
    end = pick(thorough, jnp.maximum(np.sqrt(2 * _VALLEY), prior_end), jnp.sqrt(2 * depth))
    end = jnp.minimum(jnp.max(jnp.where(alive & (end > 0), end, 0)), farthest)
    wanted = 1 + jnp.ceil(jnp.log(jnp.maximum(end / first, 1)) / np.log(_RATIO)).astype(int)
    if passes.is_tiny(task) or passes.lanes(task) > 1:
        wanted = jnp.maximum(wanted, pick(task.settings.verify, _CHEAP_VERIFIED, _CHEAP_ROUGH))
    zeros = jnp.zeros((2, 2, len(alive)))
    state = (0 * wanted, wanted, zeros, zeros[0] > 0, zeros[0], restart)
    return lax.while_loop(lambda state: state[0] < state[1], probe, state)[-2:]
