"""numpyro's NUTS in whitened coordinates, run in short blocks so that Python can adapt it.

`advance` takes a `Potential` and the chains' states, and gives new states and a block of draws.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from numpyro.infer.hmc import HMCState, hmc
from numpyro.infer.util import ParamInfo

from remarg.backend import processes
from remarg.backend.devices import placed
from remarg.ir.types import AnyArray
from remarg.sampling.potential import DistributedPotential, Potential

BLOCK = 25  # draws: enough to estimate an acceptance rate, and few enough to adapt often
Draws = dict[str, Any]  # a pytree of positions, parameters and arviz's statistics of the sampler


class State(NamedTuple):
    """A chain's position, with the potential energy and its gradient there, and its mode."""

    t: AnyArray
    energy: ArrayLike
    gradient: AnyArray
    mode: ArrayLike


def _jump(potential: Potential, now: HMCState, mode: Array, key: Array) -> tuple[HMCState, Array]:
    """Propose the same whitened coordinates about another mode, by Metropolis's rule."""
    choosing, accepting = jax.random.split(key)
    other = jax.random.randint(choosing, (), 0, len(potential.centres))
    energy, gradient = jax.value_and_grad(partial(potential, other))(now.z)
    accept = jnp.log(jax.random.uniform(accepting)) < now.potential_energy - energy
    moved = now._replace(
        potential_energy=jnp.where(accept, energy, now.potential_energy),
        z_grad=jnp.where(accept, gradient, now.z_grad),
    )
    return moved, jnp.where(accept, other, mode)


def _block(potential: Potential, state: State, step: float, seed: AnyArray) -> tuple[State, Draws]:
    """Run one chain for one block, with a fixed step size and the identity as its mass matrix."""
    several = potential.shares is not None
    key = jax.random.wrap_key_data(jnp.asarray(seed), impl="threefry2x32")
    start, sample = hmc(potential_fn_gen=lambda mode: partial(potential, mode), algo="NUTS")
    first = start(
        ParamInfo(state.t, state.energy, state.gradient),
        num_warmup=0,
        step_size=step,
        adapt_step_size=False,
        adapt_mass_matrix=False,
        max_tree_depth=potential.max_tree_depth,
        model_args=(state.mode,),
        rng_key=key,
    )

    def iterate(carry: tuple[HMCState, Array], _: None) -> tuple[tuple[HMCState, Array], Draws]:
        old, mode = carry
        if several:
            old, mode = _jump(potential, old, mode, jax.random.fold_in(key, BLOCK + old.i))
        which = mode if several else 0  # a constant, which spares the gathers
        new = sample(old, (which,))
        z = potential.position(which, new.z)
        return (new, mode), {
            "t": new.z,
            "mode": mode,
            "params": potential.space.params(z),
            "lp": -new.potential_energy - potential.log_weight(which, z),
            "energy": new.energy,
            "diverging": new.diverging,
            "n_steps": new.num_steps,
            "acceptance_rate": new.accept_prob,
        }

    (last, mode), draws = lax.scan(iterate, (first, jnp.asarray(state.mode)), length=BLOCK)
    return State(last.z, last.potential_energy, last.z_grad, mode), draws


_compiled = jax.jit(_block, compiler_options=processes.COMPILER_OPTIONS)


@placed
def compile_ahead(potential: Potential, state: State) -> Future:
    """Start compiling, before several threads would each set about it."""
    if isinstance(potential, DistributedPotential):
        return processes.in_background(lambda: None)
    lowered = _compiled.lower(potential, state, np.float64(1), np.zeros(2, np.uint32))
    return processes.in_background(lowered.compile)


def advance(
    potential: Potential, states: Sequence[State], step_size: float, rng: np.random.Generator
) -> tuple[list[State], Draws]:
    """Run every chain for one block. Return their states, and their draws by chain and draw."""
    seeds = rng.integers(2**32, size=(len(states), 2), dtype=np.uint32)
    distributed = isinstance(potential, DistributedPotential)
    block = _block if distributed else placed(_compiled)

    def run(i: int) -> tuple[State, Draws]:
        with jax.disable_jit(distributed):
            return jax.device_get(block(potential, states[i], np.float64(step_size), seeds[i]))

    # Collectives must come in one order in every process, so distributed chains take turns.
    mapped = map if distributed else processes.in_threads
    ends, draws = zip(*mapped(run, range(len(states))), strict=True)
    return list(ends), jax.tree.map(lambda *xs: np.stack(xs), *draws)
