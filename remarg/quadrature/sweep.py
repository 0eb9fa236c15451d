"""Loops over nodes: the sum, and means under it. Memory holds one node's rows at a time."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.program.pytree import record
from remarg.quadrature.fisher import NEGLIGIBLE, with_gradient
from remarg.quadrature.task import Integral, Stage, Task

_MOST_HEIGHTS = 2**24
_GOLDEN = 0.6180339887498949


class Grid(Protocol):
    """A rule's nodes, numbered from zero."""

    @property
    def count(self) -> Any: ...

    def node(self, k: Array) -> tuple[Any, Array]:
        """Return every unit's k-th point, and its weight."""

    def signature(self, k: Array) -> Array:
        """Return numbers whose weighted means over the nodes tell the rule's error."""


class Sum(NamedTuple):
    """Per unit: the log sum, the mean inner error and signature, a node, and if any was NaN.

    Attributes
    ----------
    heights
        The log integrand by node and unit, if the nodes are few and their number is fixed.
    """

    value: Array
    error: Array
    signature: Array
    kept: Any
    broken: Array
    heights: Array | None


def sweep(task: Task, grid: Grid, lottery: Array | None = None) -> Sum:
    """Sum the integrand over a grid, counting a NaN as zero.

    The node kept is the highest, or, given a uniform number per unit, one drawn by weight.
    """

    def add(k: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
        top, mass, error, signature, kept, broken, heights, luck = state
        x, weight = grid.node(k)
        value, inner_error, _ = task(x)
        usable = value < jnp.inf
        gap = jnp.where(usable, value - top, -jnp.inf)
        higher, ratio = gap > 0, jnp.exp(-jnp.abs(gap))
        shrink, weight = jnp.where(higher, ratio, 1), weight * jnp.where(higher, 1, ratio)
        mass = mass * shrink + weight
        keep = higher
        if luck is not None:
            # What is left of a uniform number after a comparison is uniform again.
            chance = weight / (mass + 1e-300)
            keep = luck < chance
            luck = (jnp.where(keep, luck / chance, (luck - chance) / (1 - chance)) + _GOLDEN) % 1
        if not task.innermost:
            error = error * shrink + weight * jnp.minimum(inner_error, 1e3)
        signature = signature * shrink + grid.signature(k)[:, None] * weight
        top = jnp.where(higher, value, top)
        if heights is not None:
            heights = lax.dynamic_update_index_in_dim(heights, value, k, 0)
        kept, broken = jnp.where(keep, x, kept), broken | ~usable
        return top, mass, error, signature, kept, broken, heights, luck

    first, zeros = jnp.zeros((), int), jnp.zeros(task.stage.size)
    signature = jnp.zeros((len(grid.signature(first)), len(zeros)))
    few = isinstance(grid.count, int) and grid.count * len(zeros) <= _MOST_HEIGHTS
    heights = jnp.zeros((grid.count, len(zeros))) if few and lottery is None else None
    start = grid.node(first)[0]
    state = (zeros - 1e300, zeros, zeros, signature, start, zeros > 0, heights, lottery)
    loop = task.heavy(lambda state: lax.fori_loop(0, grid.count, add, state))
    top, mass, error, signature, kept, broken, heights, _ = loop(state)
    scale = jnp.where(mass > 0, 1 / mass, 0)
    return Sum(top + jnp.log(mass), error * scale, signature * scale, kept, broken, heights)


class Quantities(Protocol):
    """Arrays that depend on the points, each element through one unit of each stage."""

    def __call__(self, points: tuple[Any, ...]) -> Any: ...

    def owners(self, depth: int) -> Any:
        """Return the unit behind each element, at one stage, in the arrays' own structure."""


def inner_means(task: Task, quantities: Quantities, x: Any) -> tuple[Array, Any]:
    """Return the log integrand at a point, and the quantities averaged over later stages."""
    own = task.integrand.log_density((*task.points, x))
    if task.innermost:
        return own, quantities((*task.points, x))
    below = task.below(x)
    inner, means = below.stage.average(below, quantities)
    return own + task.lift(inner.value), means


class Summed(NamedTuple):
    """A grid that was chosen for a task, and its result before `log_volume` is added."""

    grid: Any
    value: Array
    error: Array
    anchor: Array
    log_volume: Any = 0.0
    heights: Array | None = None


@record
class SumStage(Stage):
    """A stage that chooses a grid and sums over it."""

    def adapt(self, task: Task) -> Summed:
        raise NotImplementedError

    def shift(self, grid: Any, luck: Array) -> Any:
        """Move a grid by uniform numbers, so that a node drawn from it has a continuous law."""
        return grid

    def integrate(self, task: Task) -> Integral:
        grid, value, error, anchor, log_volume, heights = self.adapt(lax.stop_gradient(task))
        value = with_gradient(task, grid, value, anchor, heights)
        return Integral(value + log_volume, error, anchor)

    def average(self, task: Task, quantities: Quantities) -> tuple[Integral, Any]:
        summed, owners = self.adapt(task), quantities.owners(len(task.points))

        def add(k: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
            x, weight = summed.grid.node(k)
            height, values = inner_means(task, quantities, x)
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
        drawn = sweep(task, self.shift(summed.grid, noise[1:]), noise[0])
        return drawn.value + summed.log_volume, drawn.kept
