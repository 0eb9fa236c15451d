"""The gradient of a log sum over nodes, by Fisher's identity: the mean of the nodes' gradients."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from remarg.program import elementary
from remarg.quadrature import blocks, passes
from remarg.quadrature.blocks import Block
from remarg.quadrature.task import Task

NEGLIGIBLE = 1e-14  # a node with less of its unit's weight may be left out of a gradient
Leaves = dict[int, Array]


@jax.custom_vjp
def with_gradient(task: Task, grid: Any, value: Array, anchor: Any, last: Block) -> Array:
    """Return `value`, the log sum of a task over a grid, with the derivative of that sum.

    Parameters
    ----------
    anchor
        A point at which each unit's integrand is well behaved.
    last
        The sum's last block. If there are more, all are computed again.
    """
    return value


def _remember(*arguments: Any) -> tuple[Array, Any]:
    task, grid, value, anchor, last = jax.tree.map(lambda leaf: leaf.value, arguments)
    # Which leaves need a derivative must stay static, so it travels as a tree's structure.
    wanted = [() if leaf.perturbed else None for leaf in jax.tree.leaves(arguments[:2])]
    return value, (task, grid, value, anchor, last, wanted)


def _weigh(block: Block, anchor: Array, cotangent: Array) -> tuple[Array, Array]:
    """Return where to differentiate, and the nodes' cotangents.

    Zero times an overflow is NaN, so a unit that has no weight at a node is moved to its anchor.
    """
    points, share = block
    counts = (share > NEGLIGIBLE) & (share < jnp.inf)
    return jnp.where(counts[:, None], points, anchor), jnp.where(counts, share * cotangent, 0)


def _pull_back(remembered: Any, cotangent: Any) -> tuple[Any, ...]:
    task, grid, value, anchor, last, wanted = remembered
    leaves, tree = jax.tree.flatten((task, grid))
    live = {
        i: leaf
        for i, leaf in enumerate(leaves)
        if wanted[i] is not None and jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
    }
    if isinstance(cotangent, SymbolicZero) or not live:
        return None, None, None, None, None
    whole, moving = grid.count <= len(last.points), max(live) >= len(jax.tree.leaves(task))

    def height(live: Leaves, x: Array, number: Array) -> Array:
        task, grid = jax.tree.unflatten(tree, [live.get(i, a) for i, a in enumerate(leaves)])
        if moving:
            node = grid.node(number)[0]
            x = x + (node - lax.stop_gradient(node))
        return task.log_density(x)

    def slope(x: Array, share: Array, number: Array) -> Leaves:
        return jax.vjp(lambda live: height(live, x, number), live)[1](share)[0]

    def add(numbers: Array, count: Array, total: Leaves) -> Leaves:
        def again() -> Block:
            points, weights = blocks.place(task, grid, numbers)
            heights = passes.evaluate(task, points, count)[0]
            return Block(points, weights * elementary.exp(heights - value))

        block = last if whole is True else lax.cond(whole, lambda: last, again)
        tables = (*blocks.bookkeeping(task, grid, _weigh)(block, anchor, cotangent), numbers)
        return passes.add_up(task, slope, tables, count, total)

    count = jnp.where(jnp.any(cotangent != 0), grid.count, 0).astype(int)
    total = blocks.fold(count, len(last.points), add, jax.tree.map(jnp.zeros_like, live))
    return *jax.tree.unflatten(tree, [total.get(i) for i in range(len(leaves))]), None, None, None


with_gradient.defvjp(_remember, _pull_back, symbolic_zeros=True)
