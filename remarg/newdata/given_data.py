"""Draws of the effects given the data, at one value of the parameters and under any rule.

Under Laplace's method an `EffectSampler` draws from a normal law at the mode. With few rows for
each effect that is far enough off to show in the residuals of a true model, so `drawn_effects`
moves such draws by NUTS, which has the exact law as its limit.
"""

from collections.abc import Callable, Sequence
from math import ceil

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from numpyro.infer import NUTS

from remarg.backend.devices import on_device, placed
from remarg.backend.function import Function
from remarg.frontend.sites import COORDINATES, Aspect, Key
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.effect_sampler import Draws, EffectSampler
from remarg.newdata.replicates import seed_bits
from remarg.proof.units import JOINT

_SCALING_DRAWS = 20  # give each coordinate's sd to a sixth, which is enough to scale the steps
# The chain starts near its limit, so it is short: steps that tune the step size, steps in all, and
# the log to base 2 of the most gradients in a step.
_TUNING_STEPS, _STEPS, _DEPTH = 30, 50, 5

_Point = dict[Key, jax.Array]


@placed
@jax.jit
def _moved(
    terms: Function, params: Draws, starts: _Point, spread: _Point, bits: jax.Array
) -> _Point:
    """Run a chain from each start, on the coordinates that have a variance in `spread`."""

    def chain(pair: tuple[_Point, jax.Array]) -> _Point:
        start, key = pair[0], jax.random.wrap_key_data(pair[1], impl="threefry2x32")
        x, unravel = ravel_pytree({name: start[name] for name in spread})

        def energy(x: jax.Array) -> jax.Array:
            return -sum(
                map(jnp.sum, terms({**params, **start, **unravel(x)}).values()), jnp.zeros(())
            )

        kernel = NUTS(
            potential_fn=energy,
            inverse_mass_matrix=ravel_pytree(spread)[0],
            adapt_mass_matrix=False,
            max_tree_depth=_DEPTH,
        )
        state = kernel.init(key, _TUNING_STEPS, x)
        state = lax.fori_loop(0, _STEPS, lambda _, state: kernel.sample(state, (), {}), state)
        return start | unravel(state.z)

    return lax.map(chain, (starts, bits))


def drawn_effects(part: BoundModel, params: Draws, copies: int) -> Callable[[Sequence[int]], Draws]:
    """Return a function from a seed to so many independent draws of each effect."""
    traced, table, rule = part.traced, part.table, part.options.rule
    approximate = rule is not None and rule.n == 1 and traced.select(Aspect.REAL, part.effects)
    aspects = COORDINATES if approximate else (Aspect.VALUE,)
    wanted = {(a, n): var for a in aspects for n, var in traced.select(a, part.effects).items()}
    sampler = EffectSampler(part, wanted, likelihood=False, copies=copies)
    count = 1 + (ceil(_SCALING_DRAWS / copies) if approximate else 0)
    repeated = {name: np.stack([value] * count) for name, value in params.items()}

    def draw(seed: Sequence[int]) -> Draws:
        arrays = sampler(repeated, count, seed).arrays
        if not approximate:
            return {name: values[0] for (_, name), values in arrays.items()}
        starts = {key: values[0] for key, values in arrays.items()}
        spread = {key: a[1:].var(axis=(0, 1)) for key, a in arrays.items() if key[0] == Aspect.REAL}
        spread = {key: np.where(variance > 0, variance, 1) for key, variance in spread.items()}
        terms = table.function(wanted, {i: table.terms[i].var for i in table.numbers(JOINT)})
        bits = seed_bits(np.random.default_rng(seed), copies)
        ends = _moved(on_device(terms), params, starts, spread, bits)
        values = table.function(wanted, traced.select(Aspect.VALUE, part.effects))
        return jax.device_get(jax.vmap(lambda end: values({**params, **end}))(ends))

    return draw
