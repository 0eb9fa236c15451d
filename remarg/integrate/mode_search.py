"""A safeguarded Newton search for the mode of every unit at once.

The caller supplies a function that examines a point. Each unit has its own step length and trust
radius (Nocedal and Wright, 2006, chapters 3 and 4), and stands still once it has converged.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from remarg.integrate.integrator import Coordinates
from remarg.ir.types import Scalar

START = 0.0137  # off zero, where symmetric densities are stationary
_MOST_STEPS = 80
_FIRST_RADIUS = 2  # of the trust region, in sds of a standardised prior
_RADIUS_GROWTH, _RADIUS_CUT = 3, 4  # times the last step, after a success and a failure
_ROUNDING_DECREMENT = 1e-3  # below this, the gain of a step may be lost in rounding
_FAR_DECREMENT, _LIKE_STEPS = 4, 0.9  # far from the mode, steps of nearly equal length
_STALLED = 1e-2  # of the tolerance: a rejected step that is so short will not be tried again
_LEAST_TOLERANCE = 1e-6  # within which the last, unchecked Newton step is always taken
# Where the density is zero at the start, try these two points, and then twice as far, and so on.
_OTHER_STARTS, _MOST_STARTS = (0.4, -0.3), 14


class NewtonStep(NamedTuple):
    """What is known at a point, for each unit.

    Attributes
    ----------
    decrement, length
        The step's squared length in sds, which is twice its expected gain; and its longest entry.
    definite
        Whether the Hessian is negative definite.
    root
        A root of the inverse curvature, if the caller wants it kept.
    """

    value: Array
    step: Coordinates
    decrement: Array
    length: Array
    definite: Array
    root: Array | None = None

    def within(self, tolerance: Scalar) -> Array:
        return self.definite & (self.decrement < tolerance)


class _State(NamedTuple):
    """The best point so far, and the trial point that lies a `fraction` of its step ahead."""

    rounds: Array
    x: Coordinates
    newton: NewtonStep
    trial: Coordinates
    fraction: Array
    radius: Array
    done: Array
    left_before: Array  # how many units were not done a round earlier


def find_modes(
    examine: Callable[..., NewtonStep],
    start: Coordinates,
    size: int,
    tolerance: Scalar,
    root: Array | None = None,
    spread: Callable[[Array], Coordinates] = lambda per_unit: per_unit,
    stragglers: int | Array = 0,
    blurred: float = _ROUNDING_DECREMENT,
) -> tuple[Coordinates, NewtonStep, Array]:
    """Return the modes, what was last seen near them, and whether each search converged.

    Parameters
    ----------
    examine
        Takes a point, and the `root` from the point before.
    tolerance
        On the squared distance to the mode, in sds, before one last unchecked step.
    spread
        Maps one value per unit to values that broadcast against a point.
    stragglers
        Once no more than so many units are left, they get one more step, and then the value -inf.
    blurred
        The decrement below which the value is too rough to tell whether a step gained.
    """

    def choose(flag: Array, yes: Coordinates, no: Coordinates) -> Coordinates:
        return jax.tree.map(jnp.where, spread(flag), yes, no)

    def moved(x: Coordinates, step: Coordinates, fraction: Array) -> Coordinates:
        return jax.tree.map(lambda t, a, b: a + t * b, spread(fraction), x, step)

    def advance(state: _State) -> _State:
        old, new, t = state.newton, examine(state.trial, state.newton.root), state.fraction
        # Close to the mode, a smaller gradient is the only sign of progress.
        closer = old.within(blurred) & (new.decrement < old.decrement)
        better = (new.value - old.value > 0) | closer
        accept = jnp.isfinite(new.value + new.decrement) & better & ~state.done
        newton = jax.tree.map(
            lambda a, b: jnp.where(accept, a, b), new._replace(step=None), old._replace(step=None)
        )._replace(step=choose(accept, new.step, old.step))
        x, no_mass = choose(accept, state.trial, state.x), newton.value == -jnp.inf

        taken = t * old.length
        grown = jnp.maximum(state.radius, _RADIUS_GROWTH * taken)
        radius = jnp.where(no_mass, state.radius, jnp.where(accept, grown, taken / _RADIUS_CUT))
        # Where the log density falls exponentially, Newton's steps are all alike: double them.
        alike = (old.decrement > _FAR_DECREMENT) & (new.length > _LIKE_STEPS * old.length)
        wanted = jnp.where(accept, jnp.where((t >= 1) & alike, 2 * t, 1), jnp.minimum(t / 2, 1))
        # Where it is not concave, go one sd beyond the step, which may be near a saddle.
        wanted = jnp.where(newton.definite, wanted, 1 + lax.rsqrt(newton.decrement + 1e-30))
        t = jnp.minimum(wanted, radius / (newton.length + 1e-300))

        stalled = ~accept & (t * t * newton.decrement < _STALLED * tolerance)
        done = state.done | newton.within(tolerance) | stalled
        done = jnp.where(no_mass, state.rounds >= _MOST_STARTS, done)
        other = jnp.where(state.rounds % 2, *_OTHER_STARTS[::-1]) * (1 << (state.rounds // 2))
        elsewhere = jax.tree.map(lambda a: jnp.full_like(a, other), x)
        trial = choose(no_mass, elsewhere, moved(x, newton.step, t))
        return _State(state.rounds + 1, x, newton, trial, t, radius, done, jnp.sum(~state.done))

    zeros, no = jnp.zeros(size), jnp.zeros(size, bool)
    unseen = NewtonStep(
        zeros - jnp.inf, jax.tree.map(jnp.zeros_like, start), zeros, zeros, no, root
    )
    counts = jnp.array([0, size])
    first = _State(counts[0], start, unseen, start, zeros, zeros + _FIRST_RADIUS, no, counts[1])

    def unfinished(state: _State) -> Array:
        return (state.rounds < _MOST_STEPS) & (state.left_before > stragglers) & ~state.done.all()

    state = lax.while_loop(unfinished, advance, first)
    given_up = ~state.done & (state.left_before <= stragglers)
    last = state.newton._replace(value=jnp.where(given_up, -jnp.inf, state.newton.value))
    near = last.within(jnp.maximum(tolerance, _LEAST_TOLERANCE))
    return moved(state.x, last.step, near.astype(float)), last, near
