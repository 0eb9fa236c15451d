"""The integrators for discrete effects: sums over integer codes.

`Finite` enumerates every state, and is exact. `Count` sums over the whole numbers from 0 until the
tail no longer matters.
"""

from dataclasses import replace
from math import prod

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.backend import unrolled
from remarg.integrate import blocks, passes
from remarg.integrate.integrator import Integrable, Task
from remarg.integrate.node_sums import GridIntegrator, Sum, Summed, sum_nodes
from remarg.integrate.rule import candidates
from remarg.ir.pytree import record, static
from remarg.ir.types import AnyArray

FIRST_COUNTS = 32  # the range with which the sum over an unbounded count starts
_TAIL = 30  # times the mass of a falling last quarter: a generous bound on all that lies beyond
_PROBES = 24  # from half that range to the budget, so each is under 1.5 times the one before


def digits(k: Array, sizes: AnyArray | list[Array]) -> Array:
    """Write a node's number in a mixed radix."""
    places = []
    for j in range(len(sizes) - 1):
        places.append(lax.rem(k, sizes[j]))
        k = lax.div(k, sizes[j])
    return jnp.stack([*places, k])


@record
class Box:
    """Every combination of codes below `sizes`."""

    sizes: AnyArray

    @property
    def count(self) -> int | Array:
        if isinstance(self.sizes, np.ndarray):
            return int(self.sizes.prod())
        return unrolled.over_first(jnp.multiply, self.sizes)

    def node(self, k: Array) -> tuple[Array, Array]:
        return digits(k, self.sizes)[:, None], jnp.ones(())

    def statistics(self, k: Array) -> Array:
        """Mark the third and the last quarter of each range."""
        quarter = 4 * digits(k, self.sizes) // self.sizes
        return jnp.concatenate([quarter == 2, quarter == 3]).astype(float)


@record
class Finite(GridIntegrator):
    """Enumerates coordinates that each take `states` values."""

    states: tuple[int, ...] = static()

    @property
    def cost(self) -> int:
        return prod(self.states)

    @property
    def enumerates(self) -> bool:
        return True

    def adapt(self, task: Task) -> Summed:
        grid = Box(np.array(self.states))
        result = sum_nodes(task, grid, keep=True)
        error = jnp.where(result.broken, jnp.inf, result.error)
        return Summed(grid, result.value, error, result.kept, result.last)

    def mode(self, task: Task, peaked: Integrable) -> Array:
        return self.adapt(task).anchor


@record
class Count(Finite):
    """Sums unbounded counts, doubling each range until its last quarter is falling and negligible.

    A range must also pass every far probe at which the integrand rises again, as it does towards
    the second mode of a mixture.
    """

    @property
    def enumerates(self) -> bool:
        return False

    def _needed(self, task: Task, result: Sum, sizes: Array) -> Array:
        """Return the farthest probe along each coordinate that the range should pass, or 0."""
        most = self.budget // FIRST_COUNTS ** (self.dim - 1)
        far = (
            np.geomspace(FIRST_COUNTS / 2, max(most, FIRST_COUNTS) - 1, _PROBES).round().astype(int)
        )
        # The later integrators need not be accurate where only the direction of a change is wanted.
        rough = replace(task, rule=candidates(task.integrand.integrators, 1.0)[0])

        def along(axis: Array) -> Array:
            points = jnp.where(axis[:, None], far[:, None, None], result.kept)
            heights = passes.evaluate(rough, points, jnp.array(_PROBES))[0]
            rising = (heights[1:] > heights[:-1]) & jnp.isfinite(heights[1:])
            massive = heights[1:] + np.log(far[1:, None]) > result.value + jnp.log(task.tol)
            return jnp.max(jnp.where(rising | massive, far[1:, None], 0), axis=0)

        needed = lax.map(along, jnp.eye(self.dim, dtype=bool))
        return jnp.where(needed >= sizes[:, None], needed, 0)

    def adapt(self, task: Task) -> Summed:
        def double(state: tuple[Array, Array, Summed]) -> tuple[Array, Array, Summed]:
            grid = Box(state[1])
            result = sum_nodes(task, grid, keep=True)
            third, last = result.statistics.reshape(2, self.dim, self.size)
            tail = jnp.where((last <= third) & (result.value > -jnp.inf), _TAIL * last, jnp.inf)
            negligible = jnp.all((tail <= task.tol / self.dim) | result.broken)
            needed = lax.cond(
                negligible, lambda: self._needed(task, result, state[1]), lambda: 0 * result.kept
            )
            tail = jnp.where(needed > 0, jnp.inf, tail)
            short = jnp.any((tail > task.tol / self.dim) & ~result.broken, axis=1)
            sizes = jnp.where(short, 2 * grid.sizes, grid.sizes)
            error = jnp.where(result.broken, jnp.inf, result.error + unrolled.total(tail))
            going = jnp.any(short) & (jnp.prod(sizes) <= self.budget)
            return going, sizes, Summed(grid, result.value, error, result.kept, result.last)

        sizes, zeros = jnp.array(self.states), jnp.zeros(self.size)
        anchor = jnp.zeros((self.dim, self.size), int)
        box = Box(sizes)
        blank = Summed(box, zeros, zeros, anchor, blocks.blank(task, box))
        return lax.while_loop(lambda state: state[0], double, (jnp.array(True), sizes, blank))[2]
