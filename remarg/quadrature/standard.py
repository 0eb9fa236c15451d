"""One standard normal as an integrand, whose rule needs no search and no check."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.program.pytree import record
from remarg.quadrature.blocks import Block
from remarg.quadrature.product import Product, hermite_rows
from remarg.quadrature.sweep import Summed, SumStage
from remarg.quadrature.task import Task

_STRETCH = 10.0  # so the lattice is nearly even


@record
class _Known(SumStage):
    def adapt(self, task: Task) -> Summed:
        effort, one = task.effort, jnp.ones((1, 1))
        depth = jnp.maximum(effort.depth, 1.0)
        ends = jnp.stack([-one, one]) * jnp.arcsinh(jnp.sqrt(2 * depth) / _STRETCH)
        table = hermite_rows(effort.nodes)
        grid = Product(0 * one, one[None], effort.nodes, table, effort.lattice, ends, _STRETCH)
        return Summed(grid, jnp.zeros(1), jnp.zeros(1), grid.centre, Block(one, one))


@record
class _StandardNormal:
    stages = (_Known(size=1, dim=1, budget=0, parent=None, share=1.0),)

    def given(self, params: Any) -> "_StandardNormal":
        return self

    def log_density(self, points: tuple[Any, ...]) -> Array:
        return -0.5 * (points[0][0] ** 2 + np.log(2 * np.pi))


STANDARD_NORMAL = _StandardNormal()
