"""The Hessian of a weighted sum of log integrals, in one pass over the nodes.

With h the integrand, and means taken under it, ∇² log ∫ h = E ∇² log h + Var ∇ log h (Louis, 1982).
`hessian` takes a task as a function of some coordinates, and a grid that was summed at 0. The work
that no effect reaches is differentiated once, outside the loop over the nodes.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from remarg.backend.hybrid_jit import early_kernel
from remarg.backend.lanes import side_by_side
from remarg.integrate.fisher import NEGLIGIBLE, Leaves, with_leaves
from remarg.integrate.integrator import Task
from remarg.integrate.node_sums import Summed
from remarg.ir.jaxprs import type_of


def _moving(task_at: Callable[[Array], Task], origin: Array) -> list[int]:
    """Return the positions of the task's leaves that depend on the coordinates."""
    jaxpr = jax.make_jaxpr(task_at)(origin)
    reached = set(map(id, jaxpr.invars))
    for eqn in jaxpr.eqns:
        if not reached.isdisjoint(map(id, eqn.invars)):
            reached.update(map(id, eqn.outvars))
    real = {i: v for i, v in enumerate(jaxpr.outvars) if type_of(v).dtype.kind == "f"}
    return [i for i, var in real.items() if id(var) in reached]


def _sums(task: Task, leaves: Leaves, slopes: Leaves, summed: Summed, weights: Array) -> tuple:
    """Return means over the nodes, given the slopes of the task's leaves on a last axis.

    They are of each unit's score and then, summed over the units, of its outer product, of the
    gradient by the leaves, and of that gradient's slopes.
    """

    def add(k: Array, sums: tuple) -> tuple:
        x, weight = summed.grid.node(k)
        x = task.integrator.for_all(x)
        share = weight * jnp.exp(task.log_density(x) - summed.value)
        # Zero times an overflow is NaN, so a unit that has no weight here is moved to its anchor.
        counts = (share > NEGLIGIBLE) & (share < jnp.inf) & (weights > 0)
        x, share = jnp.where(counts, x, summed.anchor), jnp.where(counts, share, 0)

        def height_and_gradient(leaves: Leaves) -> tuple[Array, Leaves]:
            height, pull = jax.vjp(lambda own: with_leaves(task, own).log_density(x), leaves)
            return height, pull(share * weights)[0]

        def along(*tangents: Array) -> tuple[Array, Leaves]:
            tangent = dict(zip(slopes, tangents, strict=True))
            return jax.jvp(height_and_gradient, (leaves,), (tangent,))[1]

        scores, changes = side_by_side(along, *slopes.values())
        scores = jnp.where(counts[:, None], scores, 0)
        weighted = share[:, None] * scores
        own = (weighted, (weights[:, None] * weighted).T @ scores)
        return jax.tree.map(jnp.add, sums, (*own, height_and_gradient(leaves)[1], changes))

    size = next(iter(slopes.values())).shape[-1]
    zeros = (jnp.zeros((len(weights), size)), jnp.zeros((size, size)), leaves, slopes)
    zeros = jax.tree.map(jnp.zeros_like, zeros)
    return lax.fori_loop(0, summed.grid.count, add, zeros)


def hessian(task_at: Callable[[Array], Task], size: int, summed: Summed, weights: Array) -> Array:
    """Return the Hessian at 0, by `size` coordinates, of the units' weighted log integrals."""
    origin = jnp.zeros(size)
    task, moving = task_at(origin), _moving(task_at, origin)

    def leaves_at(t: Array) -> Leaves:
        leaves = jax.tree.leaves(task_at(t))
        return {i: leaves[i] for i in moving}

    leaves, slopes = leaves_at(origin), jax.jacfwd(leaves_at)(origin)

    means, squares, gradient, changes = early_kernel(_sums)(task, leaves, slopes, summed, weights)
    variance = squares - (weights[:, None] * means).T @ means
    # By the chain rule, the mean Hessian has a part from the leaves' slopes and one from their own
    # curvature.
    inner = sum(slopes[i].reshape(-1, size).T @ changes[i].reshape(-1, size) for i in moving)
    outer = jax.hessian(lambda t: sum(jnp.vdot(gradient[i], a) for i, a in leaves_at(t).items()))
    return variance + inner + outer(origin)
