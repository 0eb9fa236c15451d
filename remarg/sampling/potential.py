"""The potential energy that the chains move in.

`potential_about` takes the log posterior, its modes and a rule. The `Potential` that it gives is a
differentiable function of a mode's number and of the whitened coordinates about that mode.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.integrate.rule import Rule
from remarg.ir.pytree import record, static
from remarg.ir.types import AnyArray, Scalar
from remarg.likelihood.parameters import Space
from remarg.likelihood.total import Point, Total, TraceableTotal
from remarg.sampling.modes import Mode, Shares


@record
class Potential:
    """Minus the log density of t, where the unconstrained parameters are centre + root t.

    Attributes
    ----------
    centres, roots
        One for each mode, on a first axis.
    shares
        None if there is one mode.
    """

    space: Space
    centres: np.ndarray
    roots: np.ndarray
    shares: Shares | None
    rule: Rule
    max_tree_depth: int = static()

    def log_posterior(self, z: AnyArray) -> tuple[Scalar, AnyArray]:
        """Return the log posterior, and its gradient by the unconstrained parameters."""
        raise NotImplementedError

    def position(self, mode: int | Array, t: AnyArray) -> np.ndarray:
        return self.centres[mode] + self.roots[mode] @ t

    def log_weight(self, mode: int | Array, z: AnyArray) -> Scalar:
        return 0.0 if self.shares is None else self.shares.log_weight(mode, z)

    def energy(
        self, mode: int | Array, z: AnyArray, value: Scalar, gradient: AnyArray
    ) -> tuple[Scalar, AnyArray]:
        """Return the potential energy and its gradient by t, from the log posterior's."""
        if self.shares is not None:
            weight, slope = jax.value_and_grad(self.log_weight, 1)(mode, z)
            value, gradient = value + weight, gradient + slope
        return -value, -(self.roots[mode].T @ gradient)

    def __call__(self, mode: int | Array, t: Array) -> Array:
        # The gradient comes with the value, so JAX is given it as a custom derivative.
        def forward(t: Array) -> tuple[Array, Array]:
            z = self.position(mode, t)
            energy, gradient = self.energy(mode, z, *self.log_posterior(z))
            return jnp.asarray(energy), jnp.asarray(gradient)

        energy = jax.custom_vjp(lambda t: forward(t)[0])
        energy.defvjp(forward, lambda gradient, cotangent: (cotangent * gradient,))
        return energy(t)


@record
class CompiledPotential(Potential):
    """Parts on one device, compiled into the sampler."""

    likelihood: TraceableTotal

    def log_posterior(self, z: AnyArray) -> tuple[Array, Array]:
        prior = jax.value_and_grad(self.space.log_density)(z)
        return jax.tree.map(jnp.add, prior, self.likelihood(jnp.asarray(z), self.rule))


@dataclass(frozen=True)
class DistributedPotential(Potential):
    """Parts on several devices or processes, for a sampler that is not compiled.

    A collective inside a compiled sampler would hang unless all processes ran the same program,
    and theirs differ with their parts.
    """

    total: Total
    mode: Point

    def log_posterior(self, z: AnyArray) -> tuple[float, np.ndarray]:
        with jax.disable_jit(False):
            point = self.total(np.asarray(z), self.rule, self.mode)
        return point.value, point.gradient


def potential_about(total: Total, modes: Sequence[Mode], rule: Rule, tree_depth: int) -> Potential:
    """Return the potential about some modes, of which the first was evaluated with this rule."""
    centres, roots = np.stack([m.point.z for m in modes]), np.stack([m.root for m in modes])
    shares = Shares.of(modes, centres, roots) if len(modes) > 1 else None
    fields = (total.space, centres, roots, shares, rule, tree_depth)
    if (likelihood := total.traceable(modes[0].point)) is None:
        return DistributedPotential(*fields, total, modes[0].point)
    return CompiledPotential(*fields, likelihood)
