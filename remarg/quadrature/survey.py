"""Where each unit's integrand lives: its main mode, its extent, and any other modes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from remarg.quadrature import small
from remarg.quadrature.curvature import Curvature, LogDensity

_RATIO = 1.5  # between the distances of successive probes
_VALLEY = 100.0  # probes go on until the log integrand is down by this much ...
_PRIOR_RANGE = 8.0  # ... and they have left the range of a standardised prior
_MOST_CLIMBS = 8
_RISING = 1e6  # puts a probe that is above its neighbours before all that merely bulge


class Peak(NamedTuple):
    """A mode, the Gaussian that matches the integrand there, and the log integrand."""

    centre: Array
    shape: Curvature
    height: Array

    @property
    def mass(self) -> Array:
        return self.height + self.shape.log_volume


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


def _follow_ray(
    f: LogDensity, peak: Peak, ray: Array, depth: Array, thorough: Any, ceiling: Array, lead: _Lead
) -> tuple[Array, _Lead]:
    """Probe outwards at growing distances. Return the reach, and the best lead so far."""
    prior_end = (_PRIOR_RANGE + 2 * small.largest(abs(peak.centre))) / small.largest(abs(ray))
    alive = jnp.isfinite(peak.height)
    farthest = jnp.exp(1.5 * jnp.max(depth) + 5)  # spends any tail as light as a Cauchy's

    def probe(state: tuple[Any, ...]) -> tuple[Any, ...]:
        z, before, last, last_slope, bent, reach, lead, _ = state
        value = f(peak.centre + z * ray) - peak.height
        value = jnp.where(value < jnp.inf, value, -jnp.inf)
        was = jnp.maximum(-last - jnp.log(jnp.maximum(before, 1)), 0)
        drop = jnp.maximum(-value - jnp.log(z), 0)
        # The root of the drop is linear for a Gaussian. Past a cliff, keep the whole interval.
        part = (jnp.sqrt(depth) - jnp.sqrt(was)) / (jnp.sqrt(drop) - jnp.sqrt(was))
        part = jnp.maximum(part, 1 - 3 * depth / drop)
        reach = jnp.where(
            drop < depth, z, jnp.where(was < depth, before + part * (z - before), reach)
        )
        slope = (value - last) / (z - before)
        noise = 1e-3 * jnp.abs(last_slope) + 1e-6 / z
        score = last + _RISING * (last_slope > 0)
        bulge = bent & (slope < last_slope - noise)
        found = _Lead(score, peak.centre + before * ray)
        lead = _better(bulge & (score > lead.score) & (score < ceiling), found, lead)
        bent = (bent & ~bulge) | (slope > last_slope + noise)
        more = (drop < depth) | (thorough & ((drop < _VALLEY) | (z < prior_end) | (slope > 0)))
        going = jnp.any(more & alive) & (z < farthest)
        return z * _RATIO, z, value, slope, bent, reach, lead, going

    zeros = jnp.zeros_like(peak.height)
    first = jnp.where(thorough, 1.4, 3.15)
    state = (first, jnp.zeros(()), zeros, zeros, zeros > 0, zeros + 1, lead, jnp.array(True))
    return lax.while_loop(lambda state: state[-1], probe, state)[5:7]


def _scout(
    f: LogDensity, peak: Peak, depth: Array, wanted: Any, thorough: Any, ceiling: Array
) -> tuple[Array, _Lead]:
    """Follow each axis of the peak both ways, and then the line through the prior's centre."""
    q, n = peak.centre.shape
    rays = jnp.swapaxes(peak.shape.root, 0, 1)
    if q > 1:
        sds = small.total((peak.centre / small.diagonal(peak.shape.root)) ** 2)
        rays = jnp.concatenate([rays, (peak.centre * lax.rsqrt(sds + 1e-300))[None]])

    def follow(i: Array, state: tuple[Array, _Lead]) -> tuple[Array, _Lead]:
        ray = rays[i // 2] * (2 * (i % 2) - 1)
        reach, lead = _follow_ray(f, peak, ray, depth, thorough, ceiling, state[1])
        return state[0].at[i].set(reach), lead

    count = 2 * jnp.where(thorough, len(rays), jnp.where(wanted, q, 0))
    empty = (jnp.ones((2 * len(rays), n)), _Lead(jnp.full(n, -jnp.inf), peak.centre))
    reach, lead = lax.fori_loop(0, count, follow, empty)
    return jnp.swapaxes(reach[: 2 * q].reshape(q, 2, n), 0, 1), lead


def survey(
    f: LogDensity,
    ascend: Callable[[Array], Peak],
    start: Array,
    depth: Array,
    wanted: Any,
    thorough: Any,
) -> Survey:
    """Climb, scout, and if `thorough` climb again from wherever the integrand is not concave.

    Parameters
    ----------
    depth
        How far below the peak the log integrand no longer matters.
    wanted
        Whether the reach is needed at all.
    """
    q, n = start.shape
    zeros = jnp.zeros(n)
    if thorough is False:
        peak = ascend(start)
        reach = _scout(f, peak, depth, True, False, zeros)[0] if wanted else jnp.ones((2, q, n))
        return Survey(peak, reach, zeros, zeros + 1)

    def again(state: tuple[Array, Survey, _Lead]) -> tuple[Array, Survey, _Lead]:
        rounds, (old, _, far, narrow), lead = state
        new = ascend(lead.x)
        gap = jnp.abs(new.centre - old.centre)
        apart = small.largest(gap / small.diagonal(old.shape.root)) > 1
        distinct = apart & jnp.isfinite(old.height + new.height) & (lead.score > -jnp.inf)
        swap = (old.height == -jnp.inf) | (distinct & (new.mass > old.mass))
        main, other = _better(swap, new, old), _better(swap, old, new)
        matters = distinct & (other.mass > main.mass - depth)
        widths, distance = small.diagonal(other.shape.root), small.largest(gap)
        far = jnp.where(swap & (far > 0), far + distance, far)
        far = jnp.where(matters, jnp.maximum(far, distance + 7 * small.largest(widths)), far)
        narrow = jnp.where(matters, jnp.minimum(narrow, small.fold(jnp.minimum, widths)), narrow)
        ceiling = jnp.where(swap, jnp.inf, lead.score)
        reach, lead = _scout(f, main, depth, wanted, thorough, ceiling)
        return rounds + 1, Survey(main, reach, far, narrow), lead

    def unfinished(state: tuple[Array, Survey, _Lead]) -> Array:
        rounds, _, lead = state
        return (rounds == 0) | (thorough & (rounds < _MOST_CLIMBS) & jnp.any(lead.score > -jnp.inf))

    nowhere = Peak(start, Curvature(jnp.ones((q, q, n)), zeros, zeros > 0), zeros - jnp.inf)
    blank = Survey(nowhere, jnp.ones((2, q, n)), zeros, zeros + jnp.inf)
    return lax.while_loop(unfinished, again, (jnp.zeros((), int), blank, _Lead(zeros, start)))[1]
