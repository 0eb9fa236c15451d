"""The integrator whose rule is differentiated together with its placement.

Laplace's method is exact for a Gaussian integrand, and on request an approximation to any other,
as is Gauss-Hermite with a fixed number of nodes. It is the only integrator that can take several
grouping factors together, through the bordered Hessian of `bordered.py`.
"""

from dataclasses import replace
from types import ModuleType
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.linalg import helmert

from remarg.backend import unrolled
from remarg.backend.hybrid_jit import kernel
from remarg.integrate import bordered, curvature
from remarg.integrate.blocks import Block
from remarg.integrate.bordered import Bordered, Design
from remarg.integrate.curvature import Curvature
from remarg.integrate.fisher import Placement, placed_by, with_gradient
from remarg.integrate.integrator import Integrable, Integral, Integrator, Point, Task
from remarg.integrate.mode_search import START, NewtonStep, find_modes
from remarg.integrate.node_sums import Quantities, sum_nodes
from remarg.integrate.product import Product, hermite_table
from remarg.ir.pytree import record, static
from remarg.ir.types import Scalar

# Squared distances from the mode, in sds. Laplace's value moves with the point to first order.
_LAPLACE_TOLERANCE, _HERMITE_TOLERANCE = 1e-9, 1e-7
_NARROW = 1e-4  # an sd at which rounding leaves an error of 1e-16 over its square in the gradient
_NORMAL_BITS = 12  # 4,096 Sobol points match a normal law to about a part in a thousand
_HALF_LOG_TAU = 0.5 * np.log(2 * np.pi)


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
    return np.linalg.solve(np.linalg.cholesky(points.T @ points / count), points.T).T


@record
class _Simplex:
    """Equally weighted points over which a quadratic has the same mean as under a Gaussian.

    They give a Gaussian integral's exact gradient without any derivative of its Hessian.
    """

    centre: Array
    root: Array

    @property
    def count(self) -> int:
        return len(self.centre) + 1

    @property
    def corners(self) -> Array:
        """The points for a standard normal, by row."""
        return jnp.asarray(np.sqrt(self.count) * helmert(self.count).T)

    def node(self, k: Array) -> tuple[Array, Array]:
        weight = jnp.full(self.centre.shape[1], 1 / self.count)
        return self.centre + unrolled.times(self.root, self.corners[k][:, None]), weight


def _checked(value: Array, mode: Point, found: Array) -> Integral:
    error = jnp.where(found | (value == -jnp.inf), 0, jnp.inf)
    return Integral(value, error, lax.stop_gradient(mode))


@record
class Joint(Integrator):
    """The last integrator, over one factor or, with a `design`, over several at once.

    Attributes
    ----------
    quadratic
        Whether the log integrand is proved to be so, which makes the method exact.
    order
        The nodes of the Gauss-Hermite rule along each coordinate; one is Laplace's method.
    points
        From `normal_points`, if means are wanted.
    """

    quadratic: bool = static()
    reverse_only: bool = static()
    order: int = static(default=1)
    design: Design | None = None
    points: np.ndarray | None = None

    def _examine(self, task: Task, x: Point) -> tuple[Array, Point, Any]:
        if self.design is None:
            return curvature.exact(task.log_density, x, self.reverse_only)
        terms = lambda point: task.integrand.terms((*task.points, point))  # noqa: E731
        design = self.design
        return task.heavy(lambda x: (task.log_density(x), *bordered.examine(design, terms, x)))(x)

    def _newton(
        self, gaussian: Curvature | Bordered, gradient: Point
    ) -> tuple[Point, Array, Array]:
        return (gaussian.newton if self.design is None else kernel(gaussian.newton))(gradient)

    def _filled(self, value: float, xp: ModuleType = jnp) -> Point:
        if self.design is None:
            return xp.full((self.dim, self.size), value)
        factors = zip(self.design.dims, self.design.subject, strict=True)
        return tuple(xp.full((dim, len(subject)), value) for dim, subject in factors)

    def start(self) -> Point:
        return None if self.quadratic else self._filled(START, np)

    def nodes(self, task: Task) -> Product | None:
        if self.design is not None:
            return None
        mode, gaussian, _ = self._place(task)
        return Product(mode, gaussian.root, self.order, hermite_table(self.order))

    def _spread(self, per_subject: Array) -> Point:
        design = self.design
        return per_subject if design is None else tuple(per_subject[s] for s in design.subject)

    def _place(self, task: Task) -> tuple[Point, Any, Array]:
        """Return the mode and the curvature there, both differentiable, and if they were found."""
        if self.quadratic:
            _, gradient, gaussian = self._examine(task, self._filled(0.0))
            # The value is stationary at the mode and the curvature is the same everywhere.
            return (
                self._newton(*lax.stop_gradient((gaussian, gradient)))[0],
                gaussian,
                gaussian.definite,
            )
        near, found = self._search(lax.stop_gradient(task))
        return *self._last_step(task, near), found

    def _search(self, task: Task) -> tuple[Point, Array]:
        def examine(x: Point, _: None) -> NewtonStep:
            value, gradient, gaussian = self._examine(task, x)
            step, decrement, length = self._newton(gaussian, gradient)
            return NewtonStep(value, step, decrement, length, gaussian.definite)

        start = self._filled(START) if task.start is None else task.start
        tolerance = _LAPLACE_TOLERANCE if self.order == 1 else _HERMITE_TOLERANCE
        near, _, found = find_modes(examine, start, self.size, tolerance, spread=self._spread)
        return near, found

    def _last_step(self, task: Task, near: Point) -> tuple[Point, Curvature | Bordered]:
        """Take one more Newton step, which has the derivative of the exact mode."""
        gradient = task.heavy(jax.grad(lambda x: task.log_density(x).sum()))(near)
        step = self._newton(self._examine(lax.stop_gradient(task), near)[2], gradient)[0]
        mode = jax.tree.map(jnp.add, near, step)
        return mode, self._examine(task, mode)[2]

    def _hermite(self, task: Task) -> Integral:
        frozen = lax.stop_gradient(task)
        mode, found = self._search(frozen)
        gaussian = self._examine(frozen, mode)[2]
        grid = Product(mode, gaussian.root, self.order, hermite_table(self.order))
        result = sum_nodes(frozen, grid)
        centre, root, log_volume = placed_by(
            _placement, task, (mode, gaussian.root, gaussian.log_volume)
        )
        grid = replace(grid, centre=centre, root=root)
        value = with_gradient(task, grid, result.value, mode, result.last)
        return _checked(value + log_volume, mode, found)

    def _value(self, task: Task, mode: Point, gaussian: Curvature | Bordered) -> Array:
        dim: Scalar = self.dim
        if self.design is not None:
            factors = enumerate(zip(self.design.dims, mode, strict=True))
            dim = sum(self.design.by_subject(jnp.full(x.shape[1], d), f) for f, (d, x) in factors)
        return task.heavy(task.log_density)(mode) + gaussian.log_volume + dim * _HALF_LOG_TAU

    def integrate(self, task: Task) -> Integral:
        if self.order > 1:
            return self._hermite(task)
        if not self.quadratic or self.design is not None:
            return self._integral(task, *self._place(task))
        frozen = lax.stop_gradient(task)
        grid, gaussian, offset = self._simplex(frozen)
        result = self._integral(frozen, grid.centre, gaussian, gaussian.definite)
        points, weights = jax.vmap(grid.node)(jnp.arange(grid.count))
        block = Block(points, weights * (1 + grid.corners @ offset))
        return result._replace(value=with_gradient(task, grid, result.value, grid.centre, block))

    def _simplex(self, task: Task) -> tuple[_Simplex, Curvature, Array]:
        """Return a Gaussian integrand's simplex, its curvature, and its mean from the centre.

        That offset is only rounding, but a residual sd near 0 magnifies it in the gradient. It is
        then found from the mean slope at the corners, so that their weights can make up for it.
        """

        def step(state: tuple[Array, _Simplex, Curvature, Array]) -> tuple[Any, ...]:
            k, grid, _, offset = state  # the first step is at 0, and the rest at the corners
            _, slope, gaussian = self._examine(task, grid.node(jnp.maximum(k - 1, 0))[0])
            mode = jnp.where(k == 0, gaussian.newton(slope)[0], grid.centre)
            offset += (k > 0) * unrolled.transposed_times(gaussian.root, slope) / grid.count
            return k + 1, _Simplex(mode, gaussian.root), gaussian, offset

        def unfinished(state: tuple[Array, _Simplex, Curvature, Array]) -> Array:
            k, grid, *_ = state
            narrow = unrolled.diagonal(grid.root) < _NARROW * (1 + jnp.abs(grid.centre))
            return (k == 0) | (jnp.any(narrow) & (k <= grid.count))

        zeros, root = self._filled(0.0), jnp.zeros((self.dim, self.dim, self.size))
        blank = (
            jnp.array(0),
            _Simplex(zeros, root),
            Curvature(root, zeros[0], zeros[0] > 0),
            zeros,
        )
        return lax.while_loop(unfinished, step, blank)[1:]

    def _integral(
        self, task: Task, mode: Point, gaussian: Curvature | Bordered, found: Array
    ) -> Integral:
        return _checked(self._value(task, mode, gaussian), mode, found)

    @property
    def normals(self) -> int:
        """How many standard normals determine any one unit's coordinates."""
        design = self.design
        return self.dim if design is None else design.dims[design.main] + design.unused.shape[1]

    def average(self, task: Task, quantities: Quantities) -> tuple[Integral, Any]:
        mode, gaussian, found = self._place(task)
        points = jnp.asarray(self.points)
        count = 2 * len(points)

        def at(k: Array) -> Any:
            z = points[k // 2] * (1 - 2 * (k % 2))
            if self.design is None:
                step = gaussian.colour(z[:, None])
            else:
                q = len(gaussian.root)
                step = gaussian.colour(
                    (z[:q, None], jnp.broadcast_to(z[q:], self.design.unused.shape))
                )
            return quantities((*task.points, jax.tree.map(jnp.add, mode, step)))

        def add(k: Array, totals: Any) -> Any:
            return jax.tree.map(lambda total, value: total + value / count, totals, at(k))

        empty = jax.tree.map(lambda o: jnp.zeros(o.shape), quantities.owners(len(task.points)))
        return self._integral(task, mode, gaussian, found), lax.fori_loop(0, count, add, empty)

    def noise(self, rng: np.random.Generator, count: int) -> Any:
        design = self.design
        if design is None:
            return rng.standard_normal((count, self.dim, self.size))
        main = (design.dims[design.main], len(design.subject[design.main]))
        return tuple(rng.standard_normal((count, *shape)) for shape in (main, design.unused.shape))

    def draw(self, task: Task, noise: Any) -> tuple[Array, Point]:
        mode, gaussian, _ = self._place(task)
        return self._value(task, mode, gaussian), jax.tree.map(
            jnp.add, mode, gaussian.colour(noise)
        )

    def mode(self, task: Task, peaked: Integrable) -> Point:
        return self._place(replace(task, integrand=peaked))[0]


def _placement(task: Task, near: Array) -> Placement:
    mode, gaussian = cast(Joint, task.integrator)._last_step(task, near)
    return mode, gaussian.root, gaussian.log_volume
