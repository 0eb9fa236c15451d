"""numpyro's NUTS in whitened coordinates, run in short blocks so that Python can steer it."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.infer.hmc import hmc
from numpyro.infer.util import ParamInfo

from remarg.inference.objective import log_density
from remarg.inference.space import Space
from remarg.likelihood.marginal import Marginal
from remarg.program import processes
from remarg.program.function import on_device
from remarg.program.pytree import form, record, static
from remarg.program.steered import COMPILER_OPTIONS
from remarg.quadrature.task import Effort

BLOCK = 25
_PROCESSES = "processes"


@record
class Target:
    """The log posterior of t, where the unconstrained parameters are centre + basis t.

    Attributes
    ----------
    groups
        The parts' marginals and where their mode searches start, those of one shape stacked.
    prior
        1 in the process that counts the prior, and 0 in any other.
    """

    groups: tuple[tuple[Marginal, Any], ...]
    space: Space
    prior: Any
    centre: Any
    basis: Any
    effort: Effort
    distributed: bool = static()
    max_tree_depth: int = static()

    @staticmethod
    def grouped(parts: Sequence[tuple[Marginal, Any]]) -> tuple[Any, ...]:
        groups = defaultdict(list)
        for part in parts:
            groups[form(part)].append(part)
        stacked = [jax.tree.map(lambda *xs: np.stack(xs), *group) for group in groups.values()]
        return on_device(tuple(stacked))

    def _part(self, z: Array, part: tuple[Marginal, Any]) -> tuple[Array, Array]:
        def total(z: Array) -> Array:
            value, (_, result) = log_density(part[0], self.space, z, self.effort, part[1], None)
            return value * jnp.where(jnp.all(result.ok | (part[0].multipliers == 0)), 1, jnp.nan)

        return jax.value_and_grad(total)(z)

    def _value_and_gradient(self, t: Array) -> tuple[Array, Array]:
        z, space = self.centre + self.basis @ t, self.space
        value, gradient = jax.value_and_grad(
            lambda z: self.prior * (space.log_prior(z) + space.log_jacobian(z))
        )(z)
        for group in self.groups:
            if len(group[0].multipliers) == 1:
                more = self._part(z, jax.tree.map(lambda leaf: leaf[0], group))
            else:
                more = tuple(a.sum(axis=0) for a in lax.map(partial(self._part, z), group))
            value, gradient = value + more[0], gradient + more[1]
        if self.distributed:
            both = lax.all_gather(jnp.append(gradient, value), _PROCESSES).sum(axis=0)
            value, gradient = both[-1], both[:-1]
        return value, self.basis.T @ gradient

    def potential(self, t: Array) -> Array:
        value, gradient = self._value_and_gradient(lax.stop_gradient(t))
        return -value - gradient @ (t - lax.stop_gradient(t))


class State(NamedTuple):
    """A chain's position, with the potential energy and its gradient there."""

    t: Any
    potential: Any
    gradient: Any


def _advance(target: Target, state: State, step_size: Array, key: Array) -> tuple[State, Any]:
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


@cache
def _compiled(distributed: bool) -> Any:
    return (
        processes.in_step(_advance, _PROCESSES)
        if distributed
        else jax.jit(_advance, compiler_options=COMPILER_OPTIONS)
    )


def compile_ahead(target: Target, state: State) -> Future:
    """Start compiling, before several threads would each set about it."""
    if target.distributed:
        return processes.in_background(lambda: None)
    lowered = _compiled(False).lower(target, state, np.float64(1), np.zeros(2, np.uint32))
    return processes.in_background(lowered.compile)


def advance(
    target: Target, states: Sequence[State], step_size: float, rng: np.random.Generator
) -> tuple[list[State], dict[str, Any]]:
    """Run every chain for one block. Return their states, and their draws by chain and draw."""
    keys = rng.integers(2**32, size=(len(states), 2), dtype=np.uint32)

    def run(chain: int) -> tuple[State, Any]:
        compiled = _compiled(target.distributed)
        return jax.device_get(compiled(target, states[chain], np.float64(step_size), keys[chain]))

    # Collectives must come in one order in every process.
    mapped = map if target.distributed else processes.in_threads
    states, draws = zip(*mapped(run, range(len(states))), strict=True)
    return list(states), jax.tree.map(lambda *xs: np.stack(xs), *draws)
