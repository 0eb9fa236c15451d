"""The gradient of a log sum over nodes: by Fisher's identity, and through their placement.

With h the integrand, ∇ log Σ w h = Σ p ∇ log h, where p is each node's share of the sum. So the
derivative needs one more pass over the nodes, and none of the search that placed them.
`with_gradient` attaches it to a value that was computed with no derivative.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from remarg.backend import unrolled
from remarg.integrate import blocks, passes
from remarg.integrate.blocks import Block, Grid
from remarg.integrate.integrator import Task

NEGLIGIBLE = 1e-14  # a node with less of its unit's weight may be left out of a gradient
_INSENSITIVE = 1e-9  # the change in a log sum when its nodes move by one sd
Placement = tuple[Array, Array, Array]  # of a rule: its centre, its root and the root's log volume
Leaves = dict[int, Array]


@jax.custom_vjp
def with_gradient(task: Task, grid: Grid, value: Array, anchor: Array, last: Block) -> Array:
    """Return `value`, the log sum of a task over a grid, with the derivative of that sum.

    Parameters
    ----------
    anchor
        A point at which each unit's integrand is well behaved.
    last
        The sum's last block. If there are more, all are computed again.
    """
    return value


def _perturbed(tree: object) -> list[tuple | None]:
    """Tell which leaves need a derivative. That must stay static, so it is a tree's structure."""
    return [() if leaf.perturbed else None for leaf in jax.tree.leaves(tree)]


def _live(tree: object, wanted: list[tuple | None]) -> Leaves:
    """Return by position the real leaves that need a derivative."""
    leaves = enumerate(jax.tree.leaves(tree))
    real = {i: a for i, a in leaves if jnp.issubdtype(jnp.result_type(a), jnp.floating)}
    return {i: leaf for i, leaf in real.items() if wanted[i] is not None}


def with_leaves[T](tree: T, live: Leaves, keep: bool = True) -> T:
    """Put some leaves in a tree, and keep the others or leave None."""
    leaves, form = jax.tree.flatten(tree)
    return jax.tree.unflatten(
        form, [live.get(i, a if keep else None) for i, a in enumerate(leaves)]
    )


def _remember(*arguments: Any) -> tuple[Array, Any]:
    task, grid, value, anchor, last = jax.tree.map(lambda leaf: leaf.value, arguments)
    return value, (task, grid, value, anchor, last, _perturbed(arguments[:2]))


def _weigh(block: Block, anchor: Array, cotangent: Array) -> tuple[Array, Array]:
    """Return where to differentiate, and the nodes' cotangents.

    Zero times an overflow is NaN, so a unit that has no weight at a node is moved to its anchor.
    """
    points, share = block
    counts = (share > NEGLIGIBLE) & (share < jnp.inf)
    return jnp.where(counts[:, None], points, anchor), jnp.where(counts, share * cotangent, 0)


def _pull_back(remembered: Any, cotangent: Array | SymbolicZero) -> tuple[Any, ...]:
    task, grid, value, anchor, last, wanted = remembered
    live = _live((task, grid), wanted)
    if isinstance(cotangent, SymbolicZero) or not live:
        return None, None, None, None, None
    one_block, grid_varies = grid.count <= len(last.points), max(live) >= len(jax.tree.leaves(task))

    def height(live: Leaves, x: Array, number: Array) -> Array:
        now, nodes = with_leaves((task, grid), live)
        if grid_varies:
            # The point keeps its value, and takes the derivative of the node's placement.
            node = nodes.node(number)[0]
            x = x + (node - lax.stop_gradient(node))
        return now.log_density(x)

    def slope(x: Array, share: Array, number: Array) -> Leaves:
        return jax.vjp(lambda live: height(live, x, number), live)[1](share)[0]

    weigh = blocks.bookkeeping(task, grid, _weigh)

    def add(numbers: Array, count: Array, total: Leaves) -> Leaves:
        def kept() -> tuple[Array, Array]:
            return weigh(last, anchor, cotangent)

        def again() -> tuple[Array, Array]:
            points, weights = blocks.place(task, grid, numbers)
            heights = passes.evaluate(task, points, count)[0]
            return weigh(Block(points, weights * jnp.exp(heights - value)), anchor, cotangent)

        tables = (*(kept() if one_block is True else lax.cond(one_block, kept, again)), numbers)
        return passes.add_up(task, slope, tables, count, total)

    count = jnp.where(jnp.any(cotangent != 0), grid.count, 0).astype(int)
    total = blocks.over_blocks(count, len(last.points), add, jax.tree.map(jnp.zeros_like, live))
    return *with_leaves((task, grid), total, keep=False), None, None, None


with_gradient.defvjp(_remember, _pull_back, symbolic_zeros=True)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def with_shares(
    height: Callable[..., Array], compiled: Callable, inputs: Any, value: Array, shares: Array
) -> Array:
    """Return `value`, a log sum whose nodes' `shares` are all known, with its derivative.

    `height(inputs, k, counts)` is the log of each unit's k-th addend. It must be well behaved for
    the units where `counts` is false. `compiled` marks the loop over the nodes.
    """
    return value


def _remember_shares(_: object, __: object, *arguments: Any) -> tuple[Array, Any]:
    inputs, value, shares = jax.tree.map(lambda leaf: leaf.value, arguments)
    return value, (inputs, shares, _perturbed(arguments[0]))


def _pull_back_shares(
    height: Callable[..., Array], compiled: Callable, remembered: Any, cotangent: Any
) -> tuple[Any, None, None]:
    inputs, shares, wanted = remembered
    live = _live(inputs, wanted)
    if isinstance(cotangent, SymbolicZero) or not live:
        return None, None, None
    counts = (shares > NEGLIGIBLE) & (cotangent != 0)
    weights = jnp.where(counts, shares * cotangent, 0)

    def add(k: Array, total: Leaves) -> Leaves:
        pull = jax.vjp(lambda live: height(with_leaves(inputs, live), k, counts[k]), live)[1]
        return jax.tree.map(jnp.add, total, pull(weights[k])[0])

    count = jnp.max(jnp.where(counts, jnp.arange(1, len(shares) + 1)[:, None], 0))
    total = compiled(partial(lax.fori_loop, 0, count, add))(jax.tree.map(jnp.zeros_like, live))
    return with_leaves(inputs, total, keep=False), None, None


with_shares.defvjp(_remember_shares, _pull_back_shares, symbolic_zeros=True)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def placed_by(place: Callable[[Task, Array], Placement], task: Task, found: Placement) -> Placement:
    """Return a placement that was found, with the derivative of `place(task, centre)`.

    That costs as much as ten nodes, and is skipped where the sum is the same however they move.
    """
    return found


def _remember_placement(_: object, *arguments: Any) -> tuple[Placement, Any]:
    task, found = jax.tree.map(lambda leaf: leaf.value, arguments)
    return found, (task, found, _perturbed(arguments[0]))


def _pull_back_placement(
    place: Callable[[Task, Array], Placement], remembered: Any, cotangents: Any
) -> tuple[Any, None]:
    task, (centre, root, _), wanted = remembered
    live = _live(task, wanted)
    by_centre, by_root, by_volume = cotangents = tuple(
        jnp.zeros(c.shape) if isinstance(c, SymbolicZero) else c for c in cotangents
    )
    by_root = (
        unrolled.total(root[:, :, None] * by_root[:, None])
        + np.eye(len(root))[..., None] * by_volume
    )
    slopes = (unrolled.transposed_times(root, by_centre), by_root)
    level = [jnp.all(jnp.abs(slope) <= _INSENSITIVE * jnp.abs(by_volume)) for slope in slopes]

    def pull() -> Leaves:
        return jax.vjp(lambda live: place(with_leaves(task, live), centre), live)[1](cotangents)[0]

    total = lax.cond(level[0] & level[1], lambda: jax.tree.map(jnp.zeros_like, live), pull)
    return with_leaves(task, total, keep=False), None


placed_by.defvjp(_remember_placement, _pull_back_placement, symbolic_zeros=True)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def with_slope(slope: Callable[..., Leaves], task: Task, value: Array, saved: Any) -> Array:
    """Return `value`, a task's log integral, with a derivative that an integrator writes itself.

    `slope` takes the task, a function that puts other leaves in it, the leaves that need a
    derivative, `saved` and the value's cotangent. It returns the cotangents of those leaves.
    """
    return value


def _remember_slope(_: object, *arguments: Any) -> tuple[Array, Any]:
    task, value, saved = jax.tree.map(lambda leaf: leaf.value, arguments)
    return value, (task, saved, _perturbed(arguments[0]))


def _pull_back_slope(slope: Callable[..., Leaves], remembered: Any, cotangent: Any) -> Any:
    task, saved, wanted = remembered
    if isinstance(cotangent, SymbolicZero) or not (live := _live(task, wanted)):
        return None, None, None

    def pull(task: Task, *rest: Any) -> Leaves:
        return slope(task, partial(with_leaves, task), *rest)

    def skip(*_: object) -> Leaves:
        return jax.tree.map(jnp.zeros_like, live)

    total = lax.cond(jnp.any(cotangent != 0), task.heavy(pull), skip, task, live, saved, cotangent)
    return with_leaves(task, total, keep=False), None, None


with_slope.defvjp(_remember_slope, _pull_back_slope, symbolic_zeros=True)
