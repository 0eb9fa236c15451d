"""The integrator for a linear Gaussian chain, and Laplace's method for a chain of any other data.

An information filter runs backwards, and the states' conditional laws then run forwards (Mayne,
1966). Nothing inverts the innovations' covariance, so the result keeps its digits as that goes to
0, where the banded precision matrix loses them all. With x and e the states and the standardised
innovations at the mode, and J[t] the information about x[t] in the data from step t on,

    log integral = log f(data | x) - |e|² / 2 - Σ log det(I + J[t] L L') / 2.

For other data the same pass is a Newton step, which `find_mode` repeats (Durbin and Koopman, 2012).
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.integrate.integrator import Integrable, Integral, Task
from remarg.integrate.laplace import with_mode
from remarg.integrate.mode_search import START, NewtonStep, find_modes
from remarg.integrate.node_sums import Quantities
from remarg.integrate.state_space import Linearised, StateSpace, solve, times
from remarg.integrate.steps import ChainIntegrator, weighed, zeros_for
from remarg.ir.pytree import record, static

AT_MODE = 1e-9  # the squared distance from the mode, in sds, before one last Newton step


def space_of(task: Task) -> StateSpace:
    return replace(task.integrand.by_step, outer=task.points)  # type: ignore[attr-defined]


def _product(*matrices: Array) -> Array:
    first, *others = matrices
    return jnp.sum(first[..., None] * _product(*others)[..., None, :, :], -2) if others else first


def _spectral(function: Any, matrix: Array) -> Array:
    """Apply a function to the eigenvalues of a symmetric matrix, once the negative ones are 0."""
    if matrix.shape[-1] == 1:
        return function(jnp.maximum(matrix, 0))
    values, vectors = jnp.linalg.eigh(matrix)
    return _product(vectors * function(jnp.maximum(values, 0))[..., None, :], vectors.mT)


class Posterior(NamedTuple):
    """The Gaussian law of the moves d of a `Linearised` model, given its data.

    Attributes
    ----------
    move, normals
        The means of d and of e.
    transition, covariance
        Of d[t] given d[t - 1].
    """

    move: Array
    normals: Array
    log_determinant: Array
    transition: Array
    covariance: Array

    @classmethod
    def of(cls, model: Linearised) -> Posterior:
        eye = np.eye(model.slope.shape[-1])

        def backwards(later: tuple[Array, Array], now: Linearised) -> tuple[Any, Any]:
            information, pull = now.curvature + later[0], now.slope + later[1]
            spread = eye + _product(information, now.root, now.root.mT)
            shrink = solve(spread, jnp.broadcast_to(eye, spread.shape))
            pull = times(shrink, pull - times(information, now.offset))
            information = _product(shrink, information, now.transition)
            earlier = _product(now.transition.mT, information), times(now.transition.mT, pull)
            return earlier, (information, pull, spread, shrink)

        def forwards(before: Array, now: tuple[Linearised, Array, Array]) -> tuple[Array, Any]:
            own, information, pull = now
            normals = times(own.root.mT, pull - times(information, before))
            move = times(own.transition, before) + own.offset + times(own.root, normals)
            return move, (move, normals)

        none = jnp.zeros_like(model.curvature[0]), jnp.zeros_like(model.slope[0])
        information, pull, spread, shrink = lax.scan(backwards, none, model, reverse=True)[1]
        move, normals = lax.scan(forwards, none[1], (model, information, pull))[1]
        sign, logs = (
            (1, jnp.log(spread[..., 0, 0])) if len(eye) == 1 else jnp.linalg.slogdet(spread)
        )
        logs = jnp.sum(jnp.where(sign > 0, logs, jnp.nan), axis=0)
        covariance = _product(shrink.mT, model.root, model.root.mT)
        return cls(move, normals, logs, _product(shrink.mT, model.transition), covariance)

    def marginal_covariance(self) -> Array:
        def step(before: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            return (own := _product(now[0], before, now[0].mT) + now[1]), own

        first = jnp.zeros_like(self.covariance[0])
        return lax.scan(step, first, (self.transition, self.covariance))[1]


def concave(model: Linearised) -> Linearised:
    """Drop the negative curvature, so that a Newton step goes uphill."""
    return model._replace(curvature=_spectral(jnp.positive, model.curvature))


def _per_unit(array: Array) -> Array:
    return jnp.sum(array, axis=(0, 2))


def find_mode(space: StateSpace, tolerance: float) -> tuple[Array, Array]:
    """Return the states at which each unit's integrand is highest, and whether they were found."""

    def examine(states: Array, _: None) -> NewtonStep:
        model = concave(space.linearised(states))
        move, after = Posterior.of(model)[:2]
        normals = -solve(model.root, model.offset[..., None])[..., 0]
        # An entry with no innovation, such as a constant slope, has no density to count.
        normals = jnp.where(jnp.isfinite(normals), normals, after)
        value = jnp.sum(model.value, axis=0) - _per_unit(normals**2) / 2
        decrement = _per_unit(move * times(model.curvature, move) + (after - normals) ** 2)
        longest = jnp.max(jnp.abs(move), axis=(0, 2))
        return NewtonStep(value, move, decrement, longest, jnp.isfinite(decrement))

    start, spread = jnp.full(space.shape, START), lambda per_unit: per_unit[:, None]
    mode, _, found = find_modes(examine, start, space.shape[1], tolerance, spread=spread)
    return mode, found


@record
class Kalman(ChainIntegrator):
    """Integrates a chain whose m is linear. Means and draws are those of its Gaussian.

    Attributes
    ----------
    width
        The number of entries in the state of a step.
    quadratic
        Whether the other terms are quadratic in the states, so that the result is exact.
    points
        From `normal_points` for the states of two steps, if means are wanted.
    """

    width: int = static()
    quadratic: bool = static()
    points: np.ndarray | None

    def _solved(self, task: Task) -> tuple[Integral, Array, Posterior]:
        """Return the integral, the mode, and the Gaussian that matches the integrand there."""
        space = space_of(task)
        near, found = jnp.zeros(space.shape), jnp.ones(self.size, bool)
        if not self.quadratic:
            near, found = find_mode(lax.stop_gradient(space), AT_MODE)
        step = gaussian = Posterior.of(space.linearised(near))
        mode = near + step.move
        if not self.quadratic:  # the curvature follows the mode as the parameters move it
            gaussian = Posterior.of(space.linearised(mode))
        height = jnp.sum(space.data(mode), axis=0) - _per_unit(step.normals**2) / 2
        return with_mode(height - gaussian.log_determinant / 2, None, found), mode, gaussian

    def integrate(self, task: Task) -> Integral:
        return task.heavy(lambda task: self._solved(task)[0])(task)

    def average(self, task: Task, quantities: Quantities) -> tuple[Integral, Any]:
        return task.heavy(self._average)(task, quantities)

    def _average(self, task: Task, quantities: Quantities) -> tuple[Integral, Any]:
        """Place every second step by its marginal law, and the others by their law given that."""
        (integral, mode, gaussian), space = self._solved(task), space_of(task)
        marginal = _spectral(jnp.sqrt, gaussian.marginal_covariance())
        conditional = _spectral(jnp.sqrt, gaussian.covariance)
        points, owners = jnp.asarray(self.points), quantities.owners(len(task.points))
        count, phase = 2 * len(points), jnp.arange(self.length) % 2

        def add(k: Array, totals: Any) -> Any:
            first, second = jnp.split(points[k // 4] * (1 - 2 * (k // 2 % 2)), 2)
            alone = times(marginal, first)
            before = jnp.concatenate([0 * alone[:1], alone[:-1]])
            following = times(gaussian.transition, before) + times(conditional, second)
            follows = (phase == k % 2)[:, None]
            states = mode + jnp.where(follows[..., None], following, alone)
            weights = jnp.where(space.live | space.forgetful, follows / count, jnp.nan)
            values = quantities((*task.points, space.point(states)))
            return weighed(totals, values, owners, weights, 1 / (2 * count))

        return integral, lax.fori_loop(0, 2 * count, add, zeros_for(owners))

    def noise(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.standard_normal((count, self.length, self.size, self.width))

    def draw(self, task: Task, noise: Array) -> tuple[Array, Array]:
        integral, mode, gaussian = self._solved(task)

        def step(before: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            return (own := times(now[0], before) + now[1]), own

        shocks = times(_spectral(jnp.sqrt, gaussian.covariance), noise)
        moves = lax.scan(step, jnp.zeros_like(mode[0]), (gaussian.transition, shocks))[1]
        return integral.value, space_of(task).point(mode + moves)

    def mode(self, task: Task, peaked: Integrable) -> Array:
        return task.heavy(lambda task: space_of(task).point(self._solved(task)[1]))(task)
