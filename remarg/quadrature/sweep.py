"""Loops over nodes: the sum, its gradient, and means under it. Memory holds one node at a time."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from remarg.program.pytree import record
from remarg.quadrature.task import Integral, Stage, Task

_NEGLIGIBLE = 1e-14  # a node with less of its unit's weight may be left out of a gradient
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
    """Per unit: the log sum, the mean inner error and signature, a node, and if any was NaN."""

    value: Array
    error: Array
    signature: Array
    kept: Any
    broken: Array


def sweep(task: Task, grid: Grid, lottery: Array | None = None) -> Sum:
    """Sum the integrand over a grid, counting a NaN as zero.

    The node kept is the highest, or, given a uniform number per unit, one drawn by weight.
    """

    def add(k: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
        top, mass, error, signature, kept, broken, luck = state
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
        return top, mass, error, signature, jnp.where(keep, x, kept), broken | ~usable, luck

    first, zeros = jnp.zeros((), int), jnp.zeros(task.stage.size)
    signature = jnp.zeros((len(grid.signature(first)), len(zeros)))
    state = (zeros - 1e300, zeros, zeros, signature, grid.node(first)[0], zeros > 0, lottery)
    loop = task.heavy(lambda state: lax.fori_loop(0, grid.count, add, state))
    top, mass, error, signature, kept, broken, _ = loop(state)
    scale = jnp.where(mass > 0, 1 / mass, 0)
    return Sum(top + jnp.log(mass), error * scale, signature * scale, kept, broken)


@jax.custom_vjp
def with_gradient(task: Task, grid: Grid, value: Array, anchor: Any) -> Array:
    """Return `value`, the log sum of a task over a grid, with the derivative of that sum.

    `anchor` is a point at which each unit's integrand is well behaved.
    """
    return value


def _remember(*arguments: Any) -> tuple[Array, Any]:
    task, grid, value, anchor = jax.tree.map(lambda leaf: leaf.value, arguments)
    # Which leaves need a derivative must stay static, so it travels as a tree's structure.
    wanted = [() if leaf.perturbed else None for leaf in jax.tree.leaves(arguments[:2])]
    return value, (task, grid, value, anchor, wanted)


def _pull_back(remembered: Any, cotangent: Any) -> tuple[Any, ...]:
    """Apply Fisher's identity: average the integrand's gradient over the nodes."""
    task, grid, value, anchor, wanted = remembered
    tree: Any
    leaves, tree = jax.tree.flatten((task, grid))
    live = {
        i: leaf
        for i, leaf in enumerate(leaves)
        if wanted[i] is not None and jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
    }
    if isinstance(cotangent, SymbolicZero) or not live:
        return None, None, None, None

    def attempt(outer: tuple[Array, Any]) -> tuple[Array, Any]:
        careful = outer[0]

        def add(step: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
            avoid, total = state

            def at_node(live: dict[int, Array]) -> tuple[Array, Array]:
                task, grid = tree.unflatten([live.get(i, leaf) for i, leaf in enumerate(leaves)])
                x, weight = grid.node(step >> careful)
                return task.log_density(jnp.where(avoid, anchor, x)), weight

            height, pull, weight = jax.vjp(at_node, live, has_aux=True)
            weight = weight * jnp.exp(height - value)
            idle = avoid | ~((weight > _NEGLIGIBLE) & (weight < jnp.inf))
            (part,) = pull(jnp.where(idle, 0, weight * cotangent))
            scouting = (careful & ~step) > 0
            return idle & scouting, jax.tree.map(
                lambda a, b: jnp.where(scouting, a, a + b), total, part
            )

        return careful + 1, lax.fori_loop(0, count << careful, add, (value > jnp.inf, zeros))[1]

    # Zero times an overflow is NaN. If that strikes, go again and visit each node twice: once to
    # find the units that have no weight there, and once with those moved to their anchors.
    def unfinished(outer: tuple[Array, Any]) -> Array:
        finite = jnp.isfinite(sum(jnp.sum(leaf) for leaf in outer[1].values()))
        return (outer[0] == 0) | ((outer[0] == 1) & ~finite)

    count = jnp.where(jnp.any(cotangent != 0), grid.count, 0).astype(int)
    zeros = jax.tree.map(jnp.zeros_like, live)
    total = lax.while_loop(unfinished, attempt, (jnp.zeros((), int), zeros))[1]
    return *tree.unflatten([total.get(i) for i in range(len(leaves))]), None, None


with_gradient.defvjp(_remember, _pull_back, symbolic_zeros=True)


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


@record
class SumStage(Stage):
    """A stage that chooses a grid and sums over it."""

    def adapt(self, task: Task) -> Summed:
        raise NotImplementedError

    def shift(self, grid: Any, luck: Array) -> Any:
        """Move a grid by uniform numbers, so that a node drawn from it has a continuous law."""
        return grid

    def integrate(self, task: Task) -> Integral:
        grid, value, error, anchor, log_volume = self.adapt(lax.stop_gradient(task))
        return Integral(with_gradient(task, grid, value, anchor) + log_volume, error, anchor)

    def average(self, task: Task, quantities: Quantities) -> tuple[Integral, Any]:
        summed, owners = self.adapt(task), quantities.owners(len(task.points))

        def add(k: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
            x, weight = summed.grid.node(k)
            height, values = inner_means(task, quantities, x)
            weight = jnp.nan_to_num(weight * jnp.exp(height - summed.value), posinf=0)

            def weigh(total: Array, value: Array, owner: Array) -> Array:
                # Far out, a quantity may overflow where it has no weight to speak of.
                counts = weight[owner] > jnp.where(jnp.isfinite(value), 0, _NEGLIGIBLE)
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
