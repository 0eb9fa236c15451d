"""Sums of an integrand over a grid's nodes, and the integrators that are built on them.

`sum_nodes` takes a task and a grid, and returns each unit's log sum, one block of nodes at a time.
A `GridIntegrator` need only choose its grid: its gradient, means and draws all follow from that.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.backend import unrolled
from remarg.integrate import blocks, passes
from remarg.integrate.blocks import Block, Grid
from remarg.integrate.fisher import NEGLIGIBLE, with_gradient
from remarg.integrate.integrator import Coordinates, Integral, Integrator, Task
from remarg.ir.pytree import record

_GOLDEN = 0.6180339887498949  # adding it modulo 1 keeps a reused uniform number away from the ends
_ZERO = -1e305  # stands for the log of a true zero
MOST_ERROR = 1e3  # an inner error is capped, so that a node of no weight cannot spoil the sum


class Sum(NamedTuple):
    """Per unit: the log sum, the mean inner error and statistics, a node, and if any was NaN.

    Attributes
    ----------
    last
        The last block.
    """

    value: Array
    error: Array
    statistics: Array
    kept: Any
    broken: Array
    last: Block


class _RunningSum(NamedTuple):
    """Sums so far, in units of exp(top)."""

    top: Array
    mass: Array
    error: Array
    statistics: Array
    kept: Any
    broken: Array
    uniform: Array | None


def _highest(running: _RunningSum, points: Array, heights: Array) -> Array:
    """Return each unit's first highest point, unless it is no higher than the one kept."""
    numbers, best = np.arange(len(points))[:, None], unrolled.largest(heights)
    first = jnp.min(jnp.where(heights == best, numbers, len(points)), axis=0)
    found = unrolled.total(jnp.where((numbers == first)[:, None], points, 0))
    return jnp.where(best > running.top, found, running.kept)


def _drawn(running: _RunningSum, points: Array, weights: Array, mass: Array) -> tuple[Array, Any]:
    """Let each node in turn replace the one kept, by its share of the mass so far (Chao, 1982)."""

    def offer(state: Any, node: tuple[Array, Array]) -> tuple[Any, None]:
        (kept, uniform, mass), (x, weight) = state, node
        chance = weight / (mass + weight + 1e-300)
        keep = uniform < chance
        # What is left of a uniform number after a comparison is uniform again.
        uniform = (
            jnp.where(keep, uniform / chance, (uniform - chance) / (1 - chance)) + _GOLDEN
        ) % 1
        return (jnp.where(keep, x, kept), uniform, mass + weight), None

    return lax.scan(offer, (running.kept, running.uniform, mass), (points, weights))[0][:2]


def _add(
    running: _RunningSum,
    points: Array,
    weights: Array,
    statistics: Array,
    heights: Array,
    errors: Array | None,
) -> tuple[_RunningSum, Array]:
    # A true zero is kept finite, so that the least height tells whether any was NaN.
    heights = jnp.where(heights < jnp.inf, jnp.where(heights < _ZERO, _ZERO, heights), -jnp.inf)
    top = jnp.maximum(running.top, unrolled.largest(heights))
    shrink, weights = jnp.exp(running.top - top), weights * jnp.exp(heights - top)
    mass, error = running.mass * shrink, running.error
    if errors is not None:
        error = error * shrink + unrolled.total(weights * jnp.minimum(errors, MOST_ERROR))
    kept, uniform = running.kept, running.uniform
    if uniform is not None:
        kept, uniform = _drawn(running, points, weights, mass)
    elif kept is not None:
        kept = _highest(running, points, heights)
    sums = jnp.pad(statistics.T, [(1, 0), (0, 0)], constant_values=1) @ weights
    totals = running.statistics * shrink + sums[1:]
    broken = running.broken | (unrolled.over_first(jnp.minimum, heights) < _ZERO)
    return _RunningSum(top, mass + sums[0], error, totals, kept, broken, uniform), weights


def sum_nodes(task: Task, grid: Grid, keep: bool = False, uniform: Array | None = None) -> Sum:
    """Sum the integrand over a grid, counting a NaN as zero.

    To `keep` a node is to keep the highest, or, given a uniform number per unit, to draw one.
    """

    def add(
        numbers: Array, count: Array, state: tuple[_RunningSum, Block]
    ) -> tuple[_RunningSum, Block]:
        points, weights = blocks.place(task, grid, numbers)
        heights, errors = passes.evaluate(task, points, count)
        found = (points, weights, jax.vmap(grid.statistics)(numbers), heights, errors)
        running, masses = blocks.bookkeeping(task, grid, _add)(state[0], *found)
        return running, Block(points, masses)

    first, zeros, blank = (
        jnp.zeros((), int),
        jnp.zeros(task.integrator.size),
        blocks.blank(task, grid),
    )
    statistics = jnp.zeros((len(grid.statistics(first)), len(zeros)))
    kept = task.integrator.for_all(grid.node(first)[0]) if keep else None
    running = _RunningSum(zeros - 1e300, zeros, zeros, statistics, kept, zeros > 0, uniform)
    running, last = blocks.over_blocks(grid.count, len(blank.points), add, (running, blank))
    top, mass, error, statistics, kept, broken, _ = running
    scale = jnp.where(mass > 0, 1 / mass, 0)
    last = Block(last.points, last.shares * scale)
    return Sum(top + jnp.log(mass), error * scale, statistics * scale, kept, broken, last)


class Quantities(Protocol):
    """Arrays that depend on the points, each element through one unit of each integrator."""

    def __call__(self, points: tuple[Coordinates, ...]) -> Any: ...

    def owners(self, depth: int) -> Any:
        """Return the unit behind each element, at one integrator, in the arrays' own structure."""


def inner_means(task: Task, quantities: Quantities, x: Coordinates) -> tuple[Array, Any]:
    """Return the log integrand at a point, and the quantities averaged over later integrators."""
    own = task.integrand.log_density((*task.points, x))
    if task.innermost:
        return own, quantities((*task.points, x))
    below = task.below(x)
    inner, means = below.integrator.average(below, quantities)
    return own + task.lift(inner.value), means


def add_weighted(totals: Any, weight: Array, values: Any, owners: Any) -> Any:
    """Add to some totals the quantities at one node, each times its own unit's weight."""

    def add(total: Array, value: Array, owner: Array) -> Array:
        # Far out, a quantity may overflow where it has no weight to speak of.
        counts = weight[owner] > jnp.where(jnp.isfinite(value), 0, NEGLIGIBLE)
        return total + jnp.where(counts, weight[owner] * value, 0)

    return jax.tree.map(add, totals, values, owners)


class Summed(NamedTuple):
    """A grid that was chosen for a task, and its result before `log_volume` is added.

    Attributes
    ----------
    anchor
        A point at which each unit's integrand is well behaved.
    """

    grid: Any
    value: Array
    error: Array
    anchor: Array
    last: Block
    log_volume: Array | float = 0.0


@record
class GridIntegrator(Integrator):
    """An integrator that chooses a grid and sums over it."""

    def adapt(self, task: Task) -> Summed:
        """Choose a grid for a task, and sum over it."""
        raise NotImplementedError

    def shift(self, grid: Any, uniform: Array) -> Any:
        """Move a grid by uniform numbers, so that a node drawn from it has a continuous law."""
        return grid

    def integrate(self, task: Task) -> Integral:
        grid, value, error, anchor, last, log_volume = self.adapt(lax.stop_gradient(task))
        value = with_gradient(task, grid, value, anchor, last)
        return Integral(value + log_volume, error, anchor)

    def average(self, task: Task, quantities: Quantities) -> tuple[Integral, Any]:
        summed, owners = self.adapt(task), quantities.owners(len(task.points))

        def add(k: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
            x, weight = summed.grid.node(k)
            height, values = inner_means(task, quantities, self.for_all(x))
            weight = jnp.nan_to_num(weight * jnp.exp(height - summed.value), posinf=0)
            return state[0] + weight, add_weighted(state[1], weight, values, owners)

        empty = (jnp.zeros(self.size), jax.tree.map(lambda o: jnp.zeros(o.shape), owners))
        mass, totals = lax.fori_loop(0, summed.grid.count, add, empty)
        means = jax.tree.map(lambda total, owner: total / mass[owner], totals, owners)
        return Integral(summed.value + summed.log_volume, summed.error), means

    def noise(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.random((count, self.dim + 1, self.size))

    def draw(self, task: Task, noise: Array) -> tuple[Array, Any]:
        summed = self.adapt(task)
        drawn = sum_nodes(task, self.shift(summed.grid, noise[1:]), keep=True, uniform=noise[0])
        return drawn.value + summed.log_volume, drawn.kept
