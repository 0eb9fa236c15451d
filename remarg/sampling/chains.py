"""numpyro's NUTS in whitened coordinates, run in short blocks so that Python can steer it."""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro.infer.hmc import hmc
from numpyro.infer.util import ParamInfo

from remarg.backend import processes
from remarg.backend.hybrid_jit import COMPILER_OPTIONS
from remarg.sampling.potential import DistributedPotential, Potential

BLOCK = 25


class State(NamedTuple):
    """A chain's position, with the potential energy and its gradient there, and its mode."""

    t: Any
    potential: Any
    gradient: Any
    mode: Any


def _jump(target: Potential, now: Any, mode: Any, key: Any) -> tuple[Any, Any]:
    """Propose the same whitened coordinates about another mode, by Metropolis's rule."""
    choosing, accepting = jax.random.split(key)
    other = jax.random.randint(choosing, (), 0, len(target.centre))
    energy, gradient = jax.value_and_grad(partial(target.potential, other))(now.z)
    accept = jnp.log(jax.random.uniform(accepting)) < now.potential_energy - energy
    moved = now._replace(
        potential_energy=jnp.where(accept, energy, now.potential_energy),
        z_grad=jnp.where(accept, gradient, now.z_grad),
    )
    return moved, jnp.where(accept, other, mode)


def _advance(target: Potential, state: State, step_size: Any, key: Any) -> tuple[State, Any]:
    several, key = target.shares is not None, jax.random.wrap_key_data(key, impl="threefry2x32")
    start, sample = hmc(potential_fn_gen=lambda mode: partial(target.potential, mode), algo="NUTS")
    first = start(
        ParamInfo(state.t, state.potential, state.gradient),
        num_warmup=0,
        step_size=step_size,
        adapt_step_size=False,
        adapt_mass_matrix=False,
        max_tree_depth=target.max_tree_depth,
        model_args=(state.mode,),
        rng_key=key,
    )

    def iterate(carry: tuple[Any, Any], _: None) -> tuple[Any, Any]:
        old, mode = carry
        if several:
            old, mode = _jump(target, old, mode, jax.random.fold_in(key, BLOCK + old.i))
        which = mode if several else 0  # a constant, which spares the gathers
        new = sample(old, (which,))
        z = target.position(which, new.z)
        return (new, mode), {
            "t": new.z,
            "mode": mode,
            "params": target.space.params(z),
            "lp": -new.potential_energy - target.log_weight(which, z),
            "energy": new.energy,
            "diverging": new.diverging,
            "n_steps": new.num_steps,
            "acceptance_rate": new.accept_prob,
        }

    (last, mode), draws = lax.scan(iterate, (first, state.mode), length=BLOCK)
    return State(last.z, last.potential_energy, last.z_grad, mode), draws


_compiled = jax.jit(_advance, compiler_options=COMPILER_OPTIONS)


def compile_ahead(target: Potential, state: State) -> Future:
    """Start compiling, before several threads would each set about it."""
    if isinstance(target, DistributedPotential):
        return processes.in_background(lambda: None)
    lowered = _compiled.lower(target, state, np.float64(1), np.zeros(2, np.uint32))
    return processes.in_background(lowered.compile)


def advance(
    target: Potential, states: Sequence[State], step_size: float, rng: np.random.Generator
) -> tuple[list[State], dict[str, Any]]:
    """Run every chain for one block. Return their states, and their draws by chain and draw."""
    keys = rng.integers(2**32, size=(len(states), 2), dtype=np.uint32)

    def run(chain: int) -> tuple[State, Any]:
        with jax.disable_jit(spread):
            block = _advance if spread else _compiled
            return jax.device_get(block(target, states[chain], np.float64(step_size), keys[chain]))

    # Collectives must come in one order in every process.
    spread = isinstance(target, DistributedPotential)
    mapped = map if spread else processes.in_threads
    states, draws = zip(*mapped(run, range(len(states))), strict=True)
    return list(states), jax.tree.map(lambda *xs: np.stack(xs), *draws)
