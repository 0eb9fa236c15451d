"""Adaptive Gauss-Hermite quadrature with the number of nodes that the user asked for.

With few nodes the value depends on where they are placed, so the gradient follows the mode and the
curvature as Laplace's method does. It gives the likelihood alone: means and draws take other rules.
"""

from dataclasses import replace
from typing import cast

from jax import Array, lax

from remarg.integrate.fisher import Placement, placed_by, with_gradient
from remarg.integrate.integrator import Integral, Task
from remarg.integrate.laplace import LaplaceMethod, with_mode
from remarg.integrate.node_sums import sum_nodes
from remarg.integrate.product import Product, hermite_table
from remarg.ir.pytree import record

_AT_MODE = 1e-7  # squared sds; the more nodes there are, the less their centre matters


@record
class FixedHermite(LaplaceMethod):
    """A Gauss-Hermite product with `budget` nodes along each coordinate."""

    def integrate(self, task: Task) -> Integral:
        frozen = lax.stop_gradient(task)
        mode, found = self.search(frozen, _AT_MODE)
        gaussian = self.examine(frozen, mode)[2]
        grid = Product(mode, gaussian.root, self.budget, hermite_table(self.budget))
        result, placement = sum_nodes(frozen, grid), (mode, gaussian.root, gaussian.log_volume)
        centre, root, log_volume = placed_by(_placement, task, placement)
        grid = replace(grid, centre=centre, root=root)
        value = with_gradient(task, grid, result.value, mode, result.last)
        return with_mode(value + log_volume, mode, found)


def _placement(task: Task, near: Array) -> Placement:
    mode, gaussian = cast(FixedHermite, task.integrator).last_step(task, near)
    return mode, gaussian.root, gaussian.log_volume
