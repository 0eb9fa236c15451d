"""A safeguarded Newton search for the mode of every unit at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

_MOST_STEPS = 80
_MOST_STARTS = 14  # tries at finding any point where the density is positive
START = 0.0137  # off zero, where symmetric densities are stationary


class Local(NamedTuple):
    """What is known at a point. `kept` is any further array with the units last."""

    value: Array
    step: Any
    decrement: Array
    length: Array
    definite: Array
    kept: Any = None

    def within(self, tolerance: Any) -> Array:
        return self.definite & (self.decrement < tolerance)


class _State(NamedTuple):
    rounds: Array
    x: Any
    local: Local
    trial: Any
    fraction: Array
    radius: Array
    done: Array


def find_modes(
    look: Callable[[Any, Any], Local],
    start: Any,
    size: int,
    tolerance: Any,
    kept: Any = None,
    spread: Callable[[Array], Any] = lambda per_unit: per_unit,
) -> tuple[Any, Local, Array]:
    """Return the modes, what was last seen near them, and whether each search converged.

    Parameters
    ----------
    look
        Examines a point, given what was kept from the point before.
    tolerance
        On the squared distance to the mode, in sds, before one last unchecked step.
    spread
        Maps one value per unit to values that broadcast against a point.
    """

    def choose(flag: Array, yes: Any, no: Any) -> Any:
        return jax.tree.map(jnp.where, spread(flag), yes, no)

    def moved(x: Any, step: Any, fraction: Array) -> Any:
        return jax.tree.map(lambda t, a, b: a + t * b, spread(fraction), x, step)

    def advance(state: _State) -> _State:
        old, new, t = state.local, look(state.trial, state.local.kept), state.fraction
        gain = new.value - old.value
        # Close to the mode the gain drowns in rounding, but the gradient still speaks.
        closer = old.definite & (old.decrement < 1e-3) & (new.decrement < old.decrement)
        accept = jnp.isfinite(new.value + new.decrement) & ((gain > 0) | closer) & ~state.done
        local = jax.tree.map(
            lambda a, b: jnp.where(accept, a, b), new._replace(step=None), old._replace(step=None)
        )._replace(step=choose(accept, new.step, old.step))
        x, lost, taken = (
            choose(accept, state.trial, state.x),
            local.value == -jnp.inf,
            t * old.length,
        )
        radius = jnp.where(accept, jnp.maximum(state.radius, 3 * taken), taken / 4)
        # Down an exponential wall Newton's steps are all alike: lengthen them while they pay.
        wall = accept & (t >= 1) & (old.decrement > 4) & (new.length > 0.9 * old.length)
        wanted = jnp.where(wall, 2 * t, jnp.where(accept, 1, jnp.minimum(t / 2, 1)))
        wanted = jnp.where(local.definite, wanted, 1 + lax.rsqrt(local.decrement + 1e-30))
        radius = jnp.where(lost, state.radius, radius)
        t = jnp.minimum(wanted, radius / (local.length + 1e-300))
        stalled = ~accept & (t * t * local.decrement < 1e-2 * tolerance)
        done = state.done | local.within(tolerance) | stalled
        done = jnp.where(lost, state.rounds >= _MOST_STARTS, done)
        elsewhere = jnp.where(state.rounds % 2, -0.3, 0.4) * (1 << (state.rounds // 2))
        trial = choose(
            lost, jax.tree.map(lambda a: jnp.full_like(a, elsewhere), x), moved(x, local.step, t)
        )
        return _State(state.rounds + 1, x, local, trial, t, radius, done)

    zeros, no = jnp.zeros(size), jnp.zeros(size, bool)
    unseen = Local(zeros - jnp.inf, jax.tree.map(jnp.zeros_like, start), zeros, zeros, no, kept)
    state = lax.while_loop(
        lambda state: (state.rounds < _MOST_STEPS) & ~jnp.all(state.done),
        advance,
        _State(jnp.zeros((), int), start, unseen, start, zeros, zeros + 2, no),
    )
    last = state.local
    near = last.within(jnp.maximum(tolerance, 1e-6))
    return moved(state.x, last.step, near.astype(float)), last, near
