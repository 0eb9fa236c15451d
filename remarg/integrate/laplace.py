"""Laplace's method: the integral of the Gaussian that matches each integrand at its mode.

With mode m and a root R of the inverse curvature, log ∫ h = log h(m) + log |R| + (q / 2) log 2π.
That is exact if log h is quadratic, and is otherwise used only on request. It makes no estimate of
its error: the one that it reports is 0, or infinite if it found no mode. Its gradient follows the
mode and the curvature as they move with the parameters. It is always the innermost integrator.

`gaussian.py`, `hermite.py` and `several_factors.py` build on it.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.integrate import curvature
from remarg.integrate.integrator import Coordinates, Integrable, Integral, Integrator, Task
from remarg.integrate.mode_search import START, NewtonStep, find_modes
from remarg.integrate.node_sums import Quantities
from remarg.integrate.product import Product, hermite_table
from remarg.ir.pytree import record, static
from remarg.ir.types import Scalar

# The squared distance from the mode, in sds. It is tight because log |R| has a slope there.
_AT_MODE = 1e-9
_NORMAL_BITS = 12  # 4,096 Sobol points match a normal law to about a part in a thousand


def normal_points(dim: int, linear: bool) -> np.ndarray:
    """Return points that, with their negatives, match a standard normal's first three moments.

    That is exact for the mean and variance of a linear function. For any other there are enough
    points to match the whole law to about a part in a thousand.
    """
    if linear:
        return np.sqrt(dim) * np.eye(dim)
    from scipy.stats import qmc  # slow to import, and few models need it

    count = 1 << max(_NORMAL_BITS, (2 * dim).bit_length())
    points = qmc.MultivariateNormalQMC(np.zeros(dim), rng=0).random(count)
    # Whitening makes their covariance exactly the identity.
    return np.linalg.solve(np.linalg.cholesky(points.T @ points / count), points.T).T


def with_mode(value: Array, mode: Coordinates, found: Array) -> Integral:
    """Return a value as an integral, which has failed where no mode was `found`."""
    error = jnp.where(found | (value == -jnp.inf), 0, jnp.inf)
    return Integral(value, error, lax.stop_gradient(mode))


@record
class LaplaceMethod(Integrator):
    """Laplace's method for the units of one factor. Means and draws are those of its Gaussian.

    Attributes
    ----------
    quadratic
        Whether the log integrand is proved to be quadratic, so that one Newton step finds its mode.
    reverse_only
        Whether the integrand lacks a forward-mode derivative, as an ODE's solution does.
    points
        From `normal_points`, if means are wanted.
    """

    quadratic: bool = static()
    reverse_only: bool = static()
    points: np.ndarray | None

    def examine(self, task: Task, x: Coordinates) -> tuple[Array, Coordinates, Any]:
        """Return the log integrand at a point, its gradient, and the Gaussian that matches both."""
        return curvature.exact(task.log_density, x, self.reverse_only)

    def newton(self, gaussian: Any, gradient: Coordinates) -> tuple[Coordinates, Array, Array]:
        return gaussian.newton(gradient)

    def filled(self, value: float) -> Coordinates:
        """Return a point whose every coordinate has one value."""
        return np.broadcast_to(value, (self.dim, self.size))

    def _traced(self, value: float) -> Coordinates:
        """Return `filled` as a step of the program, which then need not hold it as a constant."""
        return jax.tree.map(lambda a: jnp.full(a.shape, value), self.filled(value))

    def spread(self, per_unit: Array) -> Coordinates:
        """Shape one value for each unit so that it broadcasts against a point."""
        return per_unit

    @property
    def dims(self) -> Scalar:
        """The number of coordinates in each unit's integral."""
        return self.dim

    @property
    def normals(self) -> int:
        """How many standard normals determine any one unit's coordinates."""
        return self.dim

    def displacement(self, gaussian: Any, z: Array) -> Coordinates:
        """Map that many standard normals to every unit's distance from its mode."""
        return gaussian.colour(z[:, None])

    def noise(self, rng: np.random.Generator, count: int) -> Any:
        return rng.standard_normal((count, self.dim, self.size))

    def start(self) -> Coordinates:
        return None if self.quadratic else self.filled(START)

    def search(self, task: Task, tolerance: float) -> tuple[Coordinates, Array]:
        """Return a point near each mode, and whether it was found."""

        def examine(x: Coordinates, _: None) -> NewtonStep:
            value, gradient, gaussian = self.examine(task, x)
            return NewtonStep(value, *self.newton(gaussian, gradient), gaussian.definite)

        start = self._traced(START) if task.start is None else task.start
        near, _, found = find_modes(examine, start, self.size, tolerance, spread=self.spread)
        return near, found

    def last_step(self, task: Task, near: Coordinates) -> tuple[Coordinates, Any]:
        """Take one more Newton step, whose derivative by the parameters is that of the mode."""
        gradient = task.heavy(jax.grad(lambda x: task.log_density(x).sum()))(near)
        step = self.newton(self.examine(lax.stop_gradient(task), near)[2], gradient)[0]
        mode = jax.tree.map(jnp.add, near, step)
        return mode, self.examine(task, mode)[2]

    def place(self, task: Task) -> tuple[Coordinates, Any, Array]:
        """Return the mode and the Gaussian there, both differentiable, and if they were found."""
        if self.quadratic:
            _, gradient, gaussian = self.examine(task, self._traced(0.0))
            # The value is stationary at the mode, and the curvature is the same everywhere.
            mode = self.newton(*lax.stop_gradient((gaussian, gradient)))[0]
            return mode, gaussian, gaussian.definite
        near, found = self.search(lax.stop_gradient(task), _AT_MODE)
        return *self.last_step(task, near), found

    def integral(self, task: Task, mode: Coordinates, gaussian: Any, found: Array) -> Integral:
        height = task.heavy(task.log_density)(mode)
        value = height + gaussian.log_volume + self.dims * np.log(2 * np.pi) / 2
        return with_mode(value, mode, found)

    def integrate(self, task: Task) -> Integral:
        return self.integral(task, *self.place(task))

    def nodes(self, task: Task) -> Product | None:
        mode, gaussian, _ = self.place(task)
        return Product(mode, gaussian.root, self.budget, hermite_table(self.budget))

    def average(self, task: Task, quantities: Quantities) -> tuple[Integral, Any]:
        mode, gaussian, found = self.place(task)
        points = jnp.asarray(self.points)
        count = 2 * len(points)

        def add(k: Array, totals: Any) -> Any:
            z = points[k // 2] * (1 - 2 * (k % 2))  # each point, and then its negative
            x = jax.tree.map(jnp.add, mode, self.displacement(gaussian, z))
            values = quantities((*task.points, x))
            return jax.tree.map(lambda total, value: total + value / count, totals, values)

        empty = jax.tree.map(lambda o: jnp.zeros(o.shape), quantities.owners(len(task.points)))
        return self.integral(task, mode, gaussian, found), lax.fori_loop(0, count, add, empty)

    def draw(self, task: Task, noise: Any) -> tuple[Array, Coordinates]:
        mode, gaussian, found = self.place(task)
        drawn = jax.tree.map(jnp.add, mode, gaussian.colour(noise))
        return self.integral(task, mode, gaussian, found).value, drawn

    def mode(self, task: Task, peaked: Integrable) -> Coordinates:
        return self.place(replace(task, integrand=peaked))[0]
