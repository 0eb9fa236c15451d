"""Where each unit's integrand lies: its main mode, its reach, and any other modes.

The search for a mode alternates with probes along lines through it. Where the probes show that the
log integrand is not concave, the search starts again from there.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from remarg.backend import unrolled
from remarg.integrate import probes
from remarg.integrate.integrator import Flag, Task
from remarg.integrate.probes import Peak, Restart, where_by_unit

_MOST_SEARCHES = 8
_WIDTH = 7  # sds of a second mode, beyond which it has no mass that matters


class ModesAndExtent(NamedTuple):
    """The main peak, and how far the integrand reaches from it.

    Attributes
    ----------
    reach
        In sds, with shape (side, coordinate, unit), the negative side first.
    farthest, narrowest
        The distance to the farthest other mode that matters, or 0, and the least width of one.
    """

    peak: Peak
    reach: Array
    farthest: Array
    narrowest: Array


def _probe_lines(
    task: Task, peak: Peak, depth: Array, wanted: Flag, thorough: Flag, ceiling: Array
) -> tuple[Array, Restart]:
    """Follow each axis of the peak, and then the line through the prior's centre."""
    q, n = peak.centre.shape
    rays = jnp.swapaxes(peak.root, 0, 1)
    if q > 1:
        sds = unrolled.total((peak.centre / unrolled.diagonal(peak.root)) ** 2)
        rays = jnp.concatenate([rays, (peak.centre * lax.rsqrt(sds + 1e-300))[None]])

    def follow(i: Array, state: tuple[Array, Restart]) -> tuple[Array, Restart]:
        reach, restart = probes.follow(task, peak, rays[i], depth, thorough, state[1])
        return state[0].at[i].set(reach), restart

    count = jnp.where(thorough, len(rays), jnp.where(wanted, q, 0))
    empty = (jnp.ones((len(rays), 2, n)), Restart(jnp.full(n, -jnp.inf), peak.centre, ceiling))
    reach, restart = lax.fori_loop(0, count, follow, empty)
    return jnp.swapaxes(reach[:q], 0, 1), restart


def find_extent(
    task: Task,
    find_peak: Callable[[Array], Peak],
    start: Array,
    depth: Array,
    wanted: Flag,
    thorough: Flag,
) -> ModesAndExtent:
    """Find the main mode and its reach. If `thorough`, look for other modes too.

    Parameters
    ----------
    depth
        How far below the peak the log integrand no longer matters.
    wanted
        Whether the reach is needed at all.
    """
    q, n = start.shape
    zeros, reach = jnp.zeros(n), jnp.ones((2, q, n))
    if thorough is False:
        peak = find_peak(start)
        if wanted is not False:
            reach = _probe_lines(task, peak, depth, wanted, False, zeros)[0]
        if task.spare:
            given_up = jnp.any(reach == jnp.inf, axis=(0, 1))
            peak = peak._replace(height=jnp.where(given_up, -jnp.inf, peak.height))
            reach = jnp.where(given_up, 1.0, reach)
        return ModesAndExtent(peak, reach, zeros, zeros + 1)

    def again(
        state: tuple[Array, ModesAndExtent, Restart],
    ) -> tuple[Array, ModesAndExtent, Restart]:
        rounds, (old, _, farthest, narrowest), restart = state
        new = find_peak(restart.x)
        gap = jnp.abs(new.centre - old.centre)
        apart = unrolled.largest(gap / unrolled.diagonal(old.root)) > 1
        distinct = apart & jnp.isfinite(old.height + new.height) & (restart.score > -jnp.inf)
        swap = (old.height == -jnp.inf) | (distinct & (new.mass > old.mass))
        main, other = where_by_unit(swap, new, old), where_by_unit(swap, old, new)
        matters = distinct & (other.mass > main.mass - depth)
        widths, distance = unrolled.diagonal(other.root), unrolled.largest(gap)
        # If the main mode changes, the others may be that much farther from it.
        farthest = jnp.where(swap & (farthest > 0), farthest + distance, farthest)
        extent = distance + _WIDTH * unrolled.largest(widths)
        farthest = jnp.where(matters, jnp.maximum(farthest, extent), farthest)
        narrowest = jnp.where(matters, jnp.minimum(narrowest, widths.min(axis=0)), narrowest)
        ceiling = jnp.where(swap, jnp.inf, restart.score)
        reach, restart = _probe_lines(task, main, depth, wanted, thorough, ceiling)
        return rounds + 1, ModesAndExtent(main, reach, farthest, narrowest), restart

    def unfinished(state: tuple[Array, ModesAndExtent, Restart]) -> Array:
        rounds, _, restart = state
        return (rounds == 0) | (
            thorough & (rounds < _MOST_SEARCHES) & jnp.any(restart.score > -jnp.inf)
        )

    nowhere = Peak(start, jnp.ones((q, q, n)), zeros, zeros - jnp.inf)
    blank = ModesAndExtent(nowhere, reach, zeros, zeros + jnp.inf)
    return lax.while_loop(
        unfinished, again, (jnp.zeros((), int), blank, Restart(zeros, start, zeros))
    )[1]
