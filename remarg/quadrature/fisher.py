"""The gradient of a log sum over nodes, by Fisher's identity: the mean of the nodes' gradients."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from remarg.quadrature.task import Task

NEGLIGIBLE = 1e-14  # a node with less of its unit's weight may be left out of a gradient
Leaves = dict[int, Array]


@jax.custom_vjp
def with_gradient(task: Task, grid: Any, value: Array, anchor: Any, heights: Any) -> Array:
    """Return `value`, the log sum of a task over a grid, with the derivative of that sum.

    Parameters
    ----------
    anchor
        A point at which each unit's integrand is well behaved.
    heights
        The log integrand at each node, or None to compute it again.
    """
    return value


def _remember(*arguments: Any) -> tuple[Array, Any]:
    task, grid, value, anchor, heights = jax.tree.map(lambda leaf: leaf.value, arguments)
    # Which leaves need a derivative must stay static, so it travels as a tree's structure.
    wanted = [() if leaf.perturbed else None for leaf in jax.tree.leaves(arguments[:2])]
    return value, (task, grid, value, anchor, heights, wanted)


@dataclass(frozen=True)
class _Nodes:
    """The nodes' weighted gradients with respect to the `live` leaves of a task and its grid.

    Zero times an overflow is NaN, so a unit that has no weight at a node may have to be moved to
    its anchor there.
    """

    task: Task
    grid: Any
    value: Array
    anchor: Any
    cotangent: Array
    live: Leaves

    def _share(self, k: Array, height: Array) -> Array:
        weight = self.grid.node(k)[1] * jnp.exp(height - self.value)
        return jnp.where((weight > NEGLIGIBLE) & (weight < jnp.inf), weight, 0)

    def _linearised(self, k: Array, moved: Array) -> tuple[Array, Any]:
        leaves, tree = jax.tree.flatten((self.task, self.grid))

        def height(live: Leaves) -> Array:
            task, grid = jax.tree.unflatten(tree, [live.get(i, a) for i, a in enumerate(leaves)])
            return task.log_density(jnp.where(moved, self.anchor, grid.node(k)[0]))

        return jax.vjp(height, self.live)

    def _weighted(self, share: Array) -> Array:
        return jnp.where(share == 0, 0, share * self.cotangent)

    def _count(self) -> Array:
        return jnp.where(jnp.any(self.cotangent != 0), self.grid.count, 0).astype(int)

    def total_given(self, heights: Array) -> Leaves:
        def add(k: Array, total: Leaves) -> Leaves:
            share = self._share(k, heights[k])
            (part,) = self._linearised(k, share == 0)[1](self._weighted(share))
            return jax.tree.map(jnp.add, total, part)

        return lax.fori_loop(0, self._count(), add, jax.tree.map(jnp.zeros_like, self.live))

    def total(self) -> Leaves:
        """Sum with no unit moved. If that fails, visit each node twice, first to find the idle."""
        zeros, count = jax.tree.map(jnp.zeros_like, self.live), self._count()

        def attempt(outer: tuple[Array, Leaves]) -> tuple[Array, Leaves]:
            careful = outer[0]

            def add(step: Array, state: tuple[Array, Leaves]) -> tuple[Array, Leaves]:
                (moved, total), k, scouting = state, step >> careful, (careful & ~step) > 0
                height, pull = self._linearised(k, moved)
                share = jnp.where(moved, 0, self._share(k, height))
                (part,) = pull(self._weighted(share))
                total = jax.tree.map(lambda a, b: jnp.where(scouting, a, a + b), total, part)
                return (share == 0) & scouting, total

            start = (jnp.zeros(self.value.shape, bool), zeros)
            return careful + 1, lax.fori_loop(0, count << careful, add, start)[1]

        def unfinished(outer: tuple[Array, Leaves]) -> Array:
            finite = jnp.isfinite(sum(jnp.sum(leaf) for leaf in outer[1].values()))
            return (outer[0] == 0) | ((outer[0] == 1) & ~finite)

        return lax.while_loop(unfinished, attempt, (jnp.zeros((), int), zeros))[1]


def _pull_back(remembered: Any, cotangent: Any) -> tuple[Any, ...]:
    task, grid, value, anchor, heights, wanted = remembered
    leaves, tree = jax.tree.flatten((task, grid))
    live = {
        i: leaf
        for i, leaf in enumerate(leaves)
        if wanted[i] is not None and jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
    }
    if isinstance(cotangent, SymbolicZero) or not live:
        return None, None, None, None, None
    nodes = _Nodes(task, grid, value, anchor, cotangent, live)
    total = nodes.total() if heights is None else nodes.total_given(heights)
    return *jax.tree.unflatten(tree, [total.get(i) for i in range(len(leaves))]), None, None, None


with_gradient.defvjp(_remember, _pull_back, symbolic_zeros=True)
