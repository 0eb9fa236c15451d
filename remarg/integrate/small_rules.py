"""Rules of a few nodes for the largest of some crossed factors, given the others.

The adaptive integrators have only a first derivative. A sum over a fixed number of nodes has all,
so `outer_laplace.py` takes its curvature from one. These rules only place the importance points:
their error costs points, and never enters a likelihood.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.backend import unrolled
from remarg.errors import StructureError
from remarg.integrate import curvature
from remarg.integrate.bordered import Points
from remarg.integrate.integrator import Coordinates, Task
from remarg.integrate.mode_search import START, NewtonStep, find_modes
from remarg.integrate.product import hermite_table
from remarg.ir.pytree import record, static

_MOST_NODES = 1024  # each costs a second derivative of every row, at every step of a search
# Along each coordinate, by their number. Three is the fewest that follows a change of variance.
_HERMITE_NODES, _FEWEST_HERMITE = {1: 7, 2: 5}, 3
_FEW_ELEMENTS = 2**14  # rows at all nodes; on so few, numpy is quicker than compiling
_AT_MODE = 1e-6  # squared sds, before one last Newton step
_COUNT_NODES, _COUNT_REACH = 17, 4  # a count's nodes reach at least so many sds each way


def _lattice(sizes: Sequence[int]) -> np.ndarray:
    """Return every combination of whole numbers below `sizes`, by row."""
    return np.indices(sizes).reshape(len(sizes), -1).T


@dataclass(frozen=True)
class AllStates:
    """Every state of some finite codes. The features are the codes' indicators."""

    states: tuple[int, ...]

    @property
    def features(self) -> np.ndarray:
        columns = zip(_lattice(self.states).T, self.states, strict=True)
        return np.hstack([np.eye(count)[codes, 1:] for codes, count in columns])

    def __call__(self, task: Task) -> tuple[Array, Array]:
        codes, size = _lattice(self.states), task.integrator.size
        points = jnp.broadcast_to(codes[..., None], (*codes.shape, size))
        return points, jnp.zeros((len(codes), size))


@dataclass(frozen=True)
class AboutCount:
    """Evenly spaced counts about the likeliest. The features are their places, and the squares."""

    dim: int

    @property
    def features(self) -> np.ndarray:
        z = _lattice([_COUNT_NODES] * self.dim) / _COUNT_NODES
        return np.hstack([z, z * z])

    def __call__(self, task: Task) -> tuple[Array, Array]:
        mode, half = task.integrator.mode(task, task.integrand), _COUNT_NODES // 2
        moves = np.eye(self.dim + 1, self.dim, -1, int)[..., None] * 2
        heights = lax.map(task.log_density, mode + moves)
        # Two counts past its mode, a Gaussian has fallen by 2 / sd², give or take a half.
        sd = jnp.nan_to_num(jnp.sqrt(2 / (heights[0] - heights[1:])), posinf=1)
        step = jnp.maximum(jnp.ceil(_COUNT_REACH * sd / half), 1).astype(int)
        first = jnp.maximum(mode - half * step, (step - 1) // 2)
        points = first + step * _lattice([_COUNT_NODES] * self.dim)[..., None]
        return points, jnp.broadcast_to(unrolled.total(jnp.log(step)), (len(points), len(sd[0])))


@dataclass(frozen=True)
class AboutMode:
    """Adaptive Gauss-Hermite nodes. The features are the standard nodes, and their squares."""

    dim: int

    @property
    def _table(self) -> np.ndarray:
        """The standard nodes and their weights, each by node and coordinate."""
        size = _HERMITE_NODES.get(self.dim, _FEWEST_HERMITE)
        return hermite_table(size)[:, _lattice([size] * self.dim)]

    @property
    def features(self) -> np.ndarray:
        return np.hstack([self._table[0], self._table[0] ** 2])

    def __call__(self, task: Task) -> tuple[Array, Array]:
        def examine(x: Array, _: None) -> NewtonStep:
            value, gradient, gaussian = curvature.exact(task.log_density, x, False)
            return NewtonStep(value, *gaussian.newton(gradient), gaussian.definite)

        size, (z, weights) = task.integrator.size, self._table
        mode = find_modes(examine, jnp.full((self.dim, size), START), size, _AT_MODE)[0]
        gaussian = curvature.exact(task.log_density, mode, False)[2]
        points = mode + jax.vmap(gaussian.colour)(z[..., None])
        return points, np.log(weights).sum(axis=1)[:, None] + gaussian.log_volume


@record
class Nodes:
    """The points of each inner integrator, and the log weights, with the nodes on the first axis.

    They are taken all `at_once`, which numpy can do, or else one at a time, which spares memory.
    """

    points: Points
    log_weights: Array
    at_once: bool = static(default=False)

    def heights(self, task: Task, x: Coordinates) -> Array:
        """Return by node and unit the log addends, at a point of the outer integrator."""

        def at(node: tuple[Array, ...]) -> Array:
            depths = range(1, len(node) + 1)
            return reduce(jnp.add, [task.integrand.log_density((x, *node[:d])) for d in depths])

        if self.at_once:
            return self.log_weights + jax.vmap(at)(self.points)
        return self.log_weights + lax.map(jax.checkpoint(at), self.points)

    def add_up[T](self, function: Callable[[Points, Array], T], weights: Array) -> T:
        """Return the sum over the nodes of a function of each, and of its row of `weights`."""
        if self.at_once:
            return jax.tree.map(lambda a: a.sum(axis=0), jax.vmap(function)(self.points, weights))

        def add(totals: T, item: tuple[Points, Array]) -> tuple[T, None]:
            return jax.tree.map(jnp.add, totals, jax.checkpoint(function)(*item)), None

        items = self.points, weights
        kinds = jax.eval_shape(function, *jax.tree.map(lambda a: a[0], items))
        return lax.scan(add, jax.tree.map(jnp.zeros_like, kinds), items)[0]


@record
class SmallRule:
    """A product of small rules, one for each integrator of the largest factor.

    Attributes
    ----------
    features
        By node, some numbers in which any smooth function of the effects is nearly linear.
    """

    levels: tuple[AllStates | AboutCount | AboutMode, ...] = static()
    features: np.ndarray
    at_once: bool = static()

    @classmethod
    def of(
        cls, levels: Sequence[AllStates | AboutCount | AboutMode], sites: Sequence[str], rows: int
    ) -> SmallRule:
        tables = [np.pad(level.features, [(0, 0), (1, 0)], constant_values=1) for level in levels]
        if (count := prod(map(len, tables))) > _MOST_NODES:
            raise StructureError(
                f"The effects {list(sites)} are crossed with others, and even a rough rule for "
                f"them has {count:,} nodes per level, where the limit is {_MOST_NODES:,}. Name "
                "them alone, and sample the rest with remarg.nuts."
            )
        return cls(tuple(levels), reduce(np.kron, tables)[:, 1:], count * rows <= _FEW_ELEMENTS)

    def _nodes(self, task: Task) -> Nodes:
        points, log_weights = self.levels[len(task.points) - 1](task)
        if task.innermost:
            return Nodes((points,), log_weights)
        inner = lax.map(lambda x: self._nodes(task.below(x)), points)
        outer = jnp.repeat(points, inner.log_weights.shape[1], axis=0)
        inner = replace(inner, log_weights=log_weights[:, None] + inner.log_weights)
        inner = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), inner)
        return Nodes((outer, *inner.points), inner.log_weights)

    def __call__(self, task: Task, x: Coordinates) -> Nodes:
        """Place the nodes, given a point of the task's own integrator."""
        return _without_zeros(task, x, replace(self._nodes(task.below(x)), at_once=self.at_once))


def _without_zeros(task: Task, x: Coordinates, nodes: Nodes) -> Nodes:
    """Move each node where the integrand is zero or NaN to the highest, so no derivative is NaN."""
    heights = nodes.heights(task, x)
    heights = jnp.where(heights < jnp.inf, heights, -jnp.inf)
    best, sound = jnp.argmax(heights, axis=0)[None, None], heights > -jnp.inf
    points = [jnp.where(sound[:, None], a, jnp.take_along_axis(a, best, 0)) for a in nodes.points]
    return Nodes(tuple(points), jnp.where(sound, nodes.log_weights, -jnp.inf), nodes.at_once)
