"""The potential energy that the chains move in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.integrate.rule import Rule
from remarg.ir.pytree import record, static
from remarg.likelihood.parameters import Space
from remarg.likelihood.total import Point, Total, TraceableTotal
from remarg.sampling.modes import Mode, Shares


@record
class Potential:
    """The log posterior of t, where the unconstrained parameters are centre + basis t.

    Attributes
    ----------
    centre, basis
        One for each mode, on a first axis.
    shares
        None if there is one mode.
    """

    space: Space
    centre: Any
    basis: Any
    shares: Shares | None
    rule: Rule
    max_tree_depth: int = static()

    def at(self, z: Any) -> tuple[Any, Any]:
        """Return the log posterior, and its gradient by the unconstrained parameters."""
        raise NotImplementedError

    def position(self, mode: Any, t: Any) -> Any:
        return self.centre[mode] + self.basis[mode] @ t

    def log_weight(self, mode: Any, z: Any) -> Any:
        return 0.0 if self.shares is None else self.shares.log_weight(mode, z)

    def energy(self, mode: Any, z: Any, value: Any, gradient: Any) -> tuple[Any, Any]:
        """Return the potential energy and its gradient by t, from the log posterior's."""
        if self.shares is not None:
            weight, slope = jax.value_and_grad(self.log_weight, 1)(mode, z)
            value, gradient = value + weight, gradient + slope
        return -value, -(self.basis[mode].T @ gradient)

    def potential(self, mode: Any, t: Array) -> Array:
        def forward(t: Array) -> tuple[Array, Array]:
            z = self.position(mode, t)
            energy, gradient = self.energy(mode, z, *self.at(z))
            return jnp.asarray(energy), jnp.asarray(gradient)

        energy = jax.custom_vjp(lambda t: forward(t)[0])
        energy.defvjp(forward, lambda gradient, cotangent: (cotangent * gradient,))
        return energy(t)


@record
class CompiledPotential(Potential):
    """Parts on one device, compiled into the sampler."""

    likelihood: TraceableTotal

    def at(self, z: Array) -> tuple[Array, Array]:
        space = self.space
        prior = jax.value_and_grad(lambda z: space.log_prior(z) + space.log_jacobian(z))(z)
        return jax.tree.map(jnp.add, prior, self.likelihood(z, self.rule))


@dataclass(frozen=True)
class DistributedPotential(Potential):
    """Parts on several devices or processes, for a sampler that is not compiled.

    A collective inside a compiled sampler would hang unless all processes ran the same program,
    and theirs differ with their parts.
    """

    total: Total
    mode: Point

    def at(self, z: Array) -> tuple[float, np.ndarray]:
        with jax.disable_jit(False):
            point = self.total(np.asarray(z), self.rule, self.mode)
        return point.value, point.gradient


def target_of(total: Total, modes: Sequence[Mode], rule: Rule, max_tree_depth: int) -> Potential:
    """Return the target about some modes, of which the first was evaluated with this rule."""
    centres, bases = np.stack([m.point.z for m in modes]), np.stack([m.basis for m in modes])
    shares = Shares.of(modes) if len(modes) > 1 else None
    fields = (total.space, centres, bases, shares, rule, max_tree_depth)
    if (likelihood := total.traceable(modes[0].point)) is None:
        return DistributedPotential(*fields, total, modes[0].point)
    return CompiledPotential(*fields, likelihood)
