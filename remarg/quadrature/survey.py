"""Where each unit's integrand lives: its main mode, its extent, and any other modes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.quadrature import blocks, passes, small
from remarg.quadrature.task import Task

_RATIO = 1.5  # between the distances of successive probes
_VALLEY = 100.0  # probes go on until the log integrand is down by this much ...
_PRIOR_RANGE = 8.0  # ... and they have left the range of a standardised prior
_USUAL_PROBES = 12  # on each side
_MOST_CLIMBS = 8
_RISING = 1e6  # puts a probe that is above its neighbours before all that merely bulge


class Peak(NamedTuple):
    """A mode, a triangular root of the covariance that matches there, and the log integrand."""

    centre: Array
    root: Array
    height: Array

    @property
    def log_volume(self) -> Array:
        return small.total(jnp.log(small.diagonal(self.root)))

    @property
    def mass(self) -> Array:
        return self.height + self.log_volume


class Survey(NamedTuple):
    """The main peak, and how far the integrand reaches from it.

    Attributes
    ----------
    reach
        In sds, with shape (side, coordinate, unit), the negative side first.
    far, narrow
        The distance to the farthest other peak that matters, or 0, and the least width of one.
    """

    peak: Peak
    reach: Array
    far: Array
    narrow: Array


class _Lead(NamedTuple):
    """The most promising probe: a place from which a climb may find another mode."""

    score: Array
    x: Array


def _better(flag: Array, yes: Any, no: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), yes, no)


class _Trail(NamedTuple):
    """The last two probes on each side of a peak, and what all so far have shown."""

    value: Array
    bent: Array
    reach: Array
    lead: _Lead


def _reach(z: Array, drop: Array, made: Array, depth: Array) -> Array:
    """Return where the drop passes `depth` after the last probe that is short of it, or 0."""
    numbers = np.arange(len(z), dtype=float)[:, None, None]
    last = small.largest(jnp.where(made & (drop < depth), numbers, -2))
    was, now = (small.total(jnp.where(numbers == last + k, drop, 0)) for k in (0, 1))
    near, far = (z.ravel().at[(last + k).astype(int)].get(mode="clip") for k in (0, 1))
    # The root of the drop is linear for a Gaussian. Past a cliff, keep the whole interval.
    part = (jnp.sqrt(depth) - jnp.sqrt(was)) / (jnp.sqrt(now) - jnp.sqrt(was))
    part = jnp.where(last + 1 < jnp.sum(made), jnp.maximum(part, 1 - 3 * depth / now), 0)
    return jnp.where(last < 0, 0, near + part * (far - near))


def _bulges(bent: Array, rising: Array, falling: Array) -> tuple[Array, Array]:
    """Tell where the slope falls after it last rose, and whether it is left having risen.

    With one bit for each probe, the later kind of event makes the larger number.
    """
    bits = (2 << np.arange(len(rising)))[:, None, None]
    up, down = bent + small.total(rising * bits), small.total(falling * bits)
    return falling & ((up & (bits - 1)) > (down & (bits - 1))), up > down


def _follow_ray(
    task: Task, peak: Peak, ray: Array, depth: Array, ceiling: Array, lead: _Lead
) -> tuple[Array, _Lead]:
    """Probe both ways at growing distances. Return the reaches, and the best lead so far."""
    thorough, alive, width = (
        task.effort.verify,
        jnp.isfinite(peak.height),
        max(blocks.width(task), 2),
    )
    prior_end = (_PRIOR_RANGE + 2 * small.largest(abs(peak.centre))) / small.largest(abs(ray))
    farthest = jnp.exp(1.5 * jnp.max(depth) + 5)  # spends any tail as light as a Cauchy's
    first, size = jnp.where(thorough, 1.4, 3.15), min(width // 2, _USUAL_PROBES)
    # A table has the last two probes before the new ones. The first two stand at -1 and 0.
    sides, numbers = np.array([[-1.0], [1.0]]), np.arange(-2, size)[:, None, None]

    def probe(state: tuple[Array, Array, _Trail]) -> tuple[Array, Array, _Trail]:
        done, wanted, old = state
        count = jnp.minimum(wanted - done, size)
        z = jnp.where(
            done + numbers < 0, done + numbers + 1, first * _RATIO**done * _RATIO**numbers
        )
        offsets = (z[2:] * sides).ravel()
        if not passes.is_tiny(task):
            offsets = jnp.append(
                offsets, offsets[-1] + np.zeros(width - 2 * size)
            )  # to share the sums' code
        heights = passes.evaluate(task, peak.centre + offsets[:, None, None] * ray, 2 * count)[0]
        value = heights[: 2 * size].reshape(size, 2, -1) - peak.height
        value = jnp.concatenate([old.value, jnp.where(value < jnp.inf, value, -jnp.inf)])
        drop = jnp.maximum(-value - jnp.log(jnp.maximum(z, 1)), 0)
        slope, made = (value[1:] - value[:-1]) * (1 / (z[1:] - z[:-1])), numbers < count
        reach = jnp.maximum(old.reach, _reach(z[1:], drop[1:], made[1:], depth))
        noise = 1e-3 * jnp.abs(slope[:-1]) + 1e-6 / z[2:]
        rising = made[2:] & (slope[1:] > slope[:-1] + noise)

        def look_closer() -> tuple[Array, _Lead]:
            bulge, bent = _bulges(old.bent, rising, made[2:] & (slope[1:] < slope[:-1] - noise))
            score = value[1:-1] + _RISING * (slope[:-1] > 0)
            score = jnp.where(bulge & (score < ceiling), score, -jnp.inf).reshape(2 * size, -1)
            best = small.largest(score)
            at = jnp.where(score == best, (z[1:-1] * sides).reshape(-1, 1), -jnp.inf)
            found = _Lead(best, peak.centre + small.largest(at) * ray)
            return bent, _better(best > old.lead.score, found, old.lead)

        bent, lead = old.bent, old.lead
        if thorough is not False:
            bent, lead = lax.cond(jnp.any(rising | bent), look_closer, lambda: (old.bent, old.lead))
        z, value, drop = (
            lax.dynamic_slice_in_dim(a, count, 2, allow_negative_indices=False)
            for a in (z, value, drop)
        )
        more = (drop[1] < depth) | (thorough & ((drop[1] < _VALLEY) | (value[1] > value[0])))
        going, done = jnp.any(more & alive) & (z[1, 0, 0] < farthest), done + count
        wanted = jnp.where(going, jnp.maximum(wanted, done + 1 + done // 4), wanted)
        return done, wanted, _Trail(value, bent, reach, lead)

    # As far as would be needed for a Gaussian.
    end = jnp.where(thorough, jnp.maximum(jnp.sqrt(2 * _VALLEY), prior_end), jnp.sqrt(2 * depth))
    end = jnp.minimum(jnp.max(jnp.where(alive & (end > 0), end, 0)), farthest)
    wanted = 1 + jnp.ceil(jnp.log(jnp.maximum(end / first, 1)) / np.log(_RATIO)).astype(int)
    zeros = jnp.zeros((2, 2, len(alive)))
    state = (0 * wanted, wanted, _Trail(zeros, zeros[0] > 0, zeros[0], lead))
    return lax.while_loop(lambda state: state[0] < state[1], probe, state)[2][-2:]


def _scout(
    task: Task, peak: Peak, depth: Array, wanted: Any, ceiling: Array
) -> tuple[Array, _Lead]:
    """Follow each axis of the peak, and then the line through the prior's centre."""
    q, n = peak.centre.shape
    rays = jnp.swapaxes(peak.root, 0, 1)
    if q > 1:
        sds = small.total((peak.centre / small.diagonal(peak.root)) ** 2)
        rays = jnp.concatenate([rays, (peak.centre * lax.rsqrt(sds + 1e-300))[None]])

    def follow(i: Array, state: tuple[Array, _Lead]) -> tuple[Array, _Lead]:
        reach, lead = _follow_ray(task, peak, rays[i], depth, ceiling, state[1])
        return state[0].at[i].set(reach), lead

    count = jnp.where(task.effort.verify, len(rays), jnp.where(wanted, q, 0))
    empty = (jnp.ones((len(rays), 2, n)), _Lead(jnp.full(n, -jnp.inf), peak.centre))
    reach, lead = lax.fori_loop(0, count, follow, empty)
    return jnp.swapaxes(reach[:q], 0, 1), lead


def survey(
    task: Task,
    ascend: Callable[[Array], Peak],
    start: Array,
    depth: Array,
    wanted: Any,
) -> Survey:
    """Climb, scout, and when verifying climb again from wherever the integrand is not concave.

    Parameters
    ----------
    depth
        How far below the peak the log integrand no longer matters.
    wanted
        Whether the reach is needed at all.
    """
    q, n = start.shape
    zeros, thorough = jnp.zeros(n), task.effort.verify
    if thorough is False:
        peak = ascend(start)
        reach = _scout(task, peak, depth, True, zeros)[0] if wanted else jnp.ones((2, q, n))
        return Survey(peak, reach, zeros, zeros + 1)

    def again(state: tuple[Array, Survey, _Lead]) -> tuple[Array, Survey, _Lead]:
        rounds, (old, _, far, narrow), lead = state
        new = ascend(lead.x)
        gap = jnp.abs(new.centre - old.centre)
        apart = small.largest(gap / small.diagonal(old.root)) > 1
        distinct = apart & jnp.isfinite(old.height + new.height) & (lead.score > -jnp.inf)
        swap = (old.height == -jnp.inf) | (distinct & (new.mass > old.mass))
        main, other = _better(swap, new, old), _better(swap, old, new)
        matters = distinct & (other.mass > main.mass - depth)
        widths, distance = small.diagonal(other.root), small.largest(gap)
        far = jnp.where(swap & (far > 0), far + distance, far)
        far = jnp.where(matters, jnp.maximum(far, distance + 7 * small.largest(widths)), far)
        narrow = jnp.where(matters, jnp.minimum(narrow, small.fold(jnp.minimum, widths)), narrow)
        ceiling = jnp.where(swap, jnp.inf, lead.score)
        reach, lead = _scout(task, main, depth, wanted, ceiling)
        return rounds + 1, Survey(main, reach, far, narrow), lead

    def unfinished(state: tuple[Array, Survey, _Lead]) -> Array:
        rounds, _, lead = state
        return (rounds == 0) | (thorough & (rounds < _MOST_CLIMBS) & jnp.any(lead.score > -jnp.inf))

    nowhere = Peak(start, jnp.ones((q, q, n)), zeros - jnp.inf)
    blank = Survey(nowhere, jnp.ones((2, q, n)), zeros, zeros + jnp.inf)
    return lax.while_loop(unfinished, again, (jnp.zeros((), int), blank, _Lead(zeros, start)))[1]
