"""Loops over nodes: the sum, and means under it."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.backend import unrolled
from remarg.integrate import blocks, passes
from remarg.integrate.blocks import Block, Grid
from remarg.integrate.fisher import NEGLIGIBLE, with_gradient
from remarg.integrate.integrator import Integral, Integrator, Task
from remarg.ir.pytree import record

_GOLDEN = 0.6180339887498949
_ZERO = -1e305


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


class _Tally(NamedTuple):
    """Sums so far, in units of exp(top)."""

    top: Array
    mass: Array
    error: Array
    statistics: Array
    kept: Any
    broken: Array
    luck: Array | None


def _highest(tally: _Tally, points: Array, heights: Array) -> Array:
    """Return each unit's first highest point, unless it is no higher than the one kept."""
    numbers, best = np.arange(len(points))[:, None], unrolled.largest(heights)
    first = jnp.min(jnp.where(heights == best, numbers, len(points)), axis=0)
    found = unrolled.total(jnp.where((numbers == first)[:, None], points, 0))
    return jnp.where(best > tally.top, found, tally.kept)


def _drawn(tally: _Tally, points: Array, weights: Array, mass: Array) -> tuple[Array, Any]:
    """Let each node in turn replace the one kept, by its share of the mass so far."""

    def offer(state: Any, node: tuple[Array, Array]) -> tuple[Any, None]:
        (kept, luck, mass), (x, weight) = state, node
        chance = weight / (mass + weight + 1e-300)
        keep = luck < chance
        # What is left of a uniform number after a comparison is uniform again.
        luck = (jnp.where(keep, luck / chance, (luck - chance) / (1 - chance)) + _GOLDEN) % 1
        return (jnp.where(keep, x, kept), luck, mass + weight), None

    return lax.scan(offer, (tally.kept, tally.luck, mass), (points, weights))[0][:2]


def _add(
    tally: _Tally, points: Array, weights: Array, marks: Array, heights: Array, errors: Array | None
) -> tuple[_Tally, Array]:
    # A true zero is kept finite, so that the least height tells whether any was NaN.
    heights = jnp.where(heights < jnp.inf, jnp.where(heights < _ZERO, _ZERO, heights), -jnp.inf)
    top = jnp.maximum(tally.top, unrolled.largest(heights))
    shrink, weights = jnp.exp(tally.top - top), weights * jnp.exp(heights - top)
    mass, error = tally.mass * shrink, tally.error
    if errors is not None:
        error = error * shrink + unrolled.total(weights * jnp.minimum(errors, 1e3))
    kept, luck = tally.kept, tally.luck
    if luck is not None:
        kept, luck = _drawn(tally, points, weights, mass)
    elif kept is not None:
        kept = _highest(tally, points, heights)
    sums = jnp.pad(marks.T, [(1, 0), (0, 0)], constant_values=1) @ weights
    statistics = tally.statistics * shrink + sums[1:]
    broken = tally.broken | (unrolled.over_first(jnp.minimum, heights) < _ZERO)
    return _Tally(top, mass + sums[0], error, statistics, kept, broken, luck), weights


def sum_nodes(task: Task, grid: Grid, keep: bool = False, lottery: Array | None = None) -> Sum:
    """Sum the integrand over a grid, counting a NaN as zero.

    To `keep` a node is to keep the highest, or, given a uniform number per unit, to draw one.
    """

    def add(numbers: Array, count: Array, state: tuple[_Tally, Block]) -> tuple[_Tally, Block]:
        points, weights = blocks.place(task, grid, numbers)
        heights, errors = passes.evaluate(task, points, count)
        found = (points, weights, jax.vmap(grid.statistics)(numbers), heights, errors)
        tally, masses = blocks.bookkeeping(task, grid, _add)(state[0], *found)
        return tally, Block(points, masses)

    first, zeros, blank = (
        jnp.zeros((), int),
        jnp.zeros(task.integrator.size),
        blocks.blank(task, grid),
    )
    statistics = jnp.zeros((len(grid.statistics(first)), len(zeros)))
    kept = task.integrator.for_all(grid.node(first)[0]) if keep else None
    tally = _Tally(zeros - 1e300, zeros, zeros, statistics, kept, zeros > 0, lottery)
    tally, last = blocks.over_blocks(grid.count, len(blank.points), add, (tally, blank))
    top, mass, error, statistics, kept, broken, _ = tally
    scale = jnp.where(mass > 0, 1 / mass, 0)
    last = Block(last.points, last.shares * scale)
    return Sum(top + jnp.log(mass), error * scale, statistics * scale, kept, broken, last)


class Quantities(Protocol):
    """Arrays that depend on the points, each element through one unit of each integrator."""

    def __call__(self, points: tuple[Any, ...]) -> Any: ...

    def owners(self, depth: int) -> Any:
        """Return the unit behind each element, at one integrator, in the arrays' own structure."""


def inner_means(task: Task, quantities: Quantities, x: Any) -> tuple[Array, Any]:
    """Return the log integrand at a point, and the quantities averaged over later integrators."""
    own = task.integrand.log_density((*task.points, x))
    if task.innermost:
        return own, quantities((*task.points, x))
    below = task.below(x)
    inner, means = below.integrator.average(below, quantities)
    return own + task.lift(inner.value), means


class Summed(NamedTuple):
    """A grid that was chosen for a task, and its result before `log_volume` is added."""

    grid: Any
    value: Array
    error: Array
    anchor: Array
    last: Block
    log_volume: Any = 0.0


@record
class GridIntegrator(Integrator):
    """An integrator that chooses a grid and sums over it."""

    def adapt(self, task: Task) -> Summed:
        raise NotImplementedError

    def shift(self, grid: Any, luck: Array) -> Any:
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

            def weigh(total: Array, value: Array, owner: Array) -> Array:
                # Far out, a quantity may overflow where it has no weight to speak of.
                counts = weight[owner] > jnp.where(jnp.isfinite(value), 0, NEGLIGIBLE)
                return total + jnp.where(counts, weight[owner] * value, 0)

            return state[0] + weight, jax.tree.map(weigh, state[1], values, owners)

        empty = (jnp.zeros(self.size), jax.tree.map(lambda o: jnp.zeros(o.shape), owners))
        mass, totals = lax.fori_loop(0, summed.grid.count, add, empty)
        means = jax.tree.map(lambda total, owner: total / mass[owner], totals, owners)
        return Integral(summed.value + summed.log_volume, summed.error), means

    def noise(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.random((count, self.dim + 1, self.size))

    def draw(self, task: Task, noise: Array) -> tuple[Array, Any]:
        summed = self.adapt(task)
        drawn = sum_nodes(task, self.shift(summed.grid, noise[1:]), keep=True, lottery=noise[0])
        return drawn.value + summed.log_volume, drawn.kept
