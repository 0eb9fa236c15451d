"""One standard normal as an integrand, whose rule needs no search and no check.

`projected.py` takes means along a Gaussian linear predictor with it.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.integrate.blocks import Block
from remarg.integrate.integrator import Task
from remarg.integrate.node_sums import Summed
from remarg.integrate.product import Product, hermite_rows
from remarg.integrate.quadrature import Quadrature
from remarg.ir.pytree import record
from remarg.ir.types import Values

_STRETCH = 10.0  # so the lattice is nearly even


@record
class _Known(Quadrature):
    def adapt(self, task: Task) -> Summed:
        settings, one = task.settings, jnp.ones((1, 1))
        depth = jnp.maximum(settings.depth, 1.0)
        ends = jnp.stack([-one, one]) * jnp.arcsinh(jnp.sqrt(2 * depth) / _STRETCH)
        table = hermite_rows(settings.nodes)
        grid = Product(0 * one, one[None], settings.nodes, table, settings.lattice, ends, _STRETCH)
        return Summed(grid, jnp.zeros(1), jnp.zeros(1), grid.centre, Block(one, one))


@record
class _StandardNormal:
    integrators = (
        _Known(
            size=1,
            dim=1,
            budget=0,
            parent=None,
            share=1.0,
            joint_dim=1,
            reverse_only=False,
            concave=True,
        ),
    )

    def given(self, params: Values) -> _StandardNormal:
        return self

    def log_density(self, points: tuple[Array, ...]) -> Array:
        return -0.5 * (points[0][0] ** 2 + np.log(2 * np.pi))


STANDARD_NORMAL = _StandardNormal()
