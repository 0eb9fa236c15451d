"""Where each unit's integrand lives: its main mode, its extent, and any other modes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from remarg.backend import unrolled
from remarg.integrate import probes
from remarg.integrate.integrator import Task
from remarg.integrate.probes import Lead, Peak, better

_MOST_CLIMBS = 8


class ModesAndExtent(NamedTuple):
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


def _scout(
    task: Task, peak: Peak, depth: Array, wanted: Any, thorough: Any, ceiling: Array
) -> tuple[Array, Lead]:
    """Follow each axis of the peak, and then the line through the prior's centre."""
    q, n = peak.centre.shape
    rays = jnp.swapaxes(peak.root, 0, 1)
    if q > 1:
        sds = unrolled.total((peak.centre / unrolled.diagonal(peak.root)) ** 2)
        rays = jnp.concatenate([rays, (peak.centre * lax.rsqrt(sds + 1e-300))[None]])

    def follow(i: Array, state: tuple[Array, Lead]) -> tuple[Array, Lead]:
        reach, lead = probes.follow(task, peak, rays[i], depth, thorough, state[1])
        return state[0].at[i].set(reach), lead

    count = jnp.where(thorough, len(rays), jnp.where(wanted, q, 0))
    empty = (jnp.ones((len(rays), 2, n)), Lead(jnp.full(n, -jnp.inf), peak.centre, ceiling))
    reach, lead = lax.fori_loop(0, count, follow, empty)
    return jnp.swapaxes(reach[:q], 0, 1), lead


def find_extent(
    task: Task,
    ascend: Callable[[Array], Peak],
    start: Array,
    depth: Array,
    wanted: Any,
    thorough: Any,
) -> ModesAndExtent:
    """Climb, scout, and if `thorough` climb again from wherever the integrand is not concave.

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
        peak = ascend(start)
        if wanted is not False:
            reach = _scout(task, peak, depth, wanted, False, zeros)[0]
        return ModesAndExtent(peak, reach, zeros, zeros + 1)

    def again(state: tuple[Array, ModesAndExtent, Lead]) -> tuple[Array, ModesAndExtent, Lead]:
        rounds, (old, _, far, narrow), lead = state
        new = ascend(lead.x)
        gap = jnp.abs(new.centre - old.centre)
        apart = unrolled.largest(gap / unrolled.diagonal(old.root)) > 1
        distinct = apart & jnp.isfinite(old.height + new.height) & (lead.score > -jnp.inf)
        swap = (old.height == -jnp.inf) | (distinct & (new.mass > old.mass))
        main, other = better(swap, new, old), better(swap, old, new)
        matters = distinct & (other.mass > main.mass - depth)
        widths, distance = unrolled.diagonal(other.root), unrolled.largest(gap)
        far = jnp.where(swap & (far > 0), far + distance, far)
        far = jnp.where(matters, jnp.maximum(far, distance + 7 * unrolled.largest(widths)), far)
        narrow = jnp.where(
            matters, jnp.minimum(narrow, unrolled.over_first(jnp.minimum, widths)), narrow
        )
        ceiling = jnp.where(swap, jnp.inf, lead.score)
        reach, lead = _scout(task, main, depth, wanted, thorough, ceiling)
        return rounds + 1, ModesAndExtent(main, reach, far, narrow), lead

    def unfinished(state: tuple[Array, ModesAndExtent, Lead]) -> Array:
        rounds, _, lead = state
        return (rounds == 0) | (thorough & (rounds < _MOST_CLIMBS) & jnp.any(lead.score > -jnp.inf))

    nowhere = Peak(start, jnp.ones((q, q, n)), zeros, zeros - jnp.inf)
    blank = ModesAndExtent(nowhere, reach, zeros, zeros + jnp.inf)
    return lax.while_loop(
        unfinished, again, (jnp.zeros((), int), blank, Lead(zeros, start, zeros))
    )[1]
