"""numpyro's NUTS in whitened coordinates, run in short blocks so that Python can steer it."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from numpyro.infer.hmc import hmc
from numpyro.infer.util import ParamInfo

from remarg.inference.target import Spread, Target
from remarg.program import processes
from remarg.program.steered import COMPILER_OPTIONS

BLOCK = 25


class State(NamedTuple):
    """A chain's position, with the potential energy and its gradient there."""

    t: Any
    potential: Any
    gradient: Any


def _advance(target: Target, state: State, step_size: Any, key: Any) -> tuple[State, Any]:
    start, sample = hmc(target.potential, algo="NUTS")
    first = start(
        ParamInfo(*state),
        num_warmup=0,
        step_size=step_size,
        adapt_step_size=False,
        adapt_mass_matrix=False,
        max_tree_depth=target.max_tree_depth,
        rng_key=jax.random.wrap_key_data(key, impl="threefry2x32"),
    )

    def iterate(old: Any, _: None) -> tuple[Any, Any]:
        new = sample(old)
        return new, {
            "t": new.z,
            "params": target.space.params(target.centre + target.basis @ new.z),
            "lp": -new.potential_energy,
            "energy": new.energy,
            "diverging": new.diverging,
            "n_steps": new.num_steps,
            "acceptance_rate": new.accept_prob,
        }

    last, draws = lax.scan(iterate, first, length=BLOCK)
    return State(last.z, last.potential_energy, last.z_grad), draws


_compiled = jax.jit(_advance, compiler_options=COMPILER_OPTIONS)


def compile_ahead(target: Target, state: State) -> Future:
    """Start compiling, before several threads would each set about it."""
    if isinstance(target, Spread):
        return processes.in_background(lambda: None)
    lowered = _compiled.lower(target, state, np.float64(1), np.zeros(2, np.uint32))
    return processes.in_background(lowered.compile)


def advance(
    target: Target, states: Sequence[State], step_size: float, rng: np.random.Generator
) -> tuple[list[State], dict[str, Any]]:
    """Run every chain for one block. Return their states, and their draws by chain and draw."""
    keys = rng.integers(2**32, size=(len(states), 2), dtype=np.uint32)

    def run(chain: int) -> tuple[State, Any]:
        with jax.disable_jit(spread):
            block = _advance if spread else _compiled
            return jax.device_get(block(target, states[chain], np.float64(step_size), keys[chain]))

    # Collectives must come in one order in every process.
    spread = isinstance(target, Spread)
    mapped = map if spread else processes.in_threads
    states, draws = zip(*mapped(run, range(len(states))), strict=True)
    return list(states), jax.tree.map(lambda *xs: np.stack(xs), *draws)
