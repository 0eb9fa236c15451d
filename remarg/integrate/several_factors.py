"""Laplace's method for several grouping factors at once, nested or crossed.

Its units are the subjects, and a point is a tuple with one array for each factor. The Hessian is
that of `bordered.py`: block diagonal in the largest factor, with a dense border for the others.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.backend.hybrid_jit import kernel
from remarg.integrate import bordered
from remarg.integrate.bordered import Bordered, Design, Points
from remarg.integrate.integrator import Task
from remarg.integrate.laplace import LaplaceMethod
from remarg.ir.pytree import record


@record
class SeveralFactors(LaplaceMethod):
    """Laplace's method over all of a subject's effects. `design` places them in the Hessian."""

    design: Design

    @property
    def _shapes(self) -> list[tuple[int, int]]:
        return list(zip(self.design.dims, map(len, self.design.subject), strict=True))

    def examine(self, task: Task, x: Points) -> tuple[Array, Points, Bordered]:
        def terms(x: Points) -> Any:
            return task.integrand.terms((*task.points, x))

        return kernel(lambda x: (task.log_density(x), *bordered.examine(self.design, terms, x)))(x)

    def newton(self, gaussian: Bordered, gradient: Points) -> tuple[Points, Array, Array]:
        return kernel(gaussian.newton)(gradient)

    def filled(self, value: float) -> tuple[np.ndarray, ...]:
        return tuple(np.broadcast_to(value, shape) for shape in self._shapes)

    def spread(self, per_unit: Array) -> Points:
        return tuple(per_unit[subject] for subject in self.design.subject)

    @property
    def dims(self) -> Array:
        factors = enumerate(self._shapes)
        return jnp.asarray(sum(self.design.by_subject(jnp.full(n, d), f) for f, (d, n) in factors))

    @property
    def normals(self) -> int:
        """Those of one unit of the largest factor, and one for each place in the border."""
        return self.design.dims[self.design.main] + self.design.border_shape[1]

    def displacement(self, gaussian: Bordered, z: Array) -> Points:
        q = len(gaussian.root)
        return gaussian.colour((z[:q, None], jnp.broadcast_to(z[q:], self.design.border_shape)))

    def noise(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, ...]:
        shapes = (self._shapes[self.design.main], self.design.border_shape)
        return tuple(rng.standard_normal((count, *shape)) for shape in shapes)

    def nodes(self, task: Task) -> None:
        return None
