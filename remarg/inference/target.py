"""The potential energy that the chains move in."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.inference.objective import Point, Total, cold_start, log_density
from remarg.inference.space import Space
from remarg.likelihood.marginal import Marginal
from remarg.program.function import on_device
from remarg.program.pytree import form, record, static
from remarg.quadrature.task import Effort


@record
class Target:
    """The log posterior of t, where the unconstrained parameters are centre + basis t."""

    space: Space
    centre: Any
    basis: Any
    effort: Effort
    max_tree_depth: int = static()

    def at(self, t: Any) -> tuple[Any, Any]:
        """Return the log posterior, and its gradient by the unconstrained parameters."""
        raise NotImplementedError

    def potential(self, t: Array) -> Array:
        def forward(t: Array) -> tuple[Array, Array]:
            value, gradient = self.at(t)
            return -jnp.asarray(value), -jnp.asarray(self.basis.T @ gradient)

        energy = jax.custom_vjp(lambda t: forward(t)[0])
        energy.defvjp(forward, lambda gradient, cotangent: (cotangent * gradient,))
        return energy(t)


@record
class Local(Target):
    """Parts on one device, compiled into the sampler.

    Attributes
    ----------
    groups
        The parts' marginals and where their mode searches start, those of one shape stacked.
    """

    groups: tuple[tuple[Marginal, Any], ...]

    def _part(self, z: Array, part: tuple[Marginal, Any]) -> tuple[Array, Array]:
        def total(z: Array) -> Array:
            value, (_, result) = log_density(part[0], self.space, z, self.effort, part[1], None)
            return value * jnp.where(jnp.all(result.ok | (part[0].multipliers == 0)), 1, jnp.nan)

        return jax.value_and_grad(total)(z)

    def at(self, t: Array) -> tuple[Array, Array]:
        z, space = self.centre + self.basis @ t, self.space
        value, gradient = jax.value_and_grad(lambda z: space.log_prior(z) + space.log_jacobian(z))(
            z
        )
        for group in self.groups:
            if len(group[0].multipliers) == 1:
                more = self._part(z, jax.tree.map(lambda leaf: leaf[0], group))
            else:
                more = tuple(a.sum(axis=0) for a in lax.map(partial(self._part, z), group))
            value, gradient = value + more[0], gradient + more[1]
        return value, gradient


@dataclass(frozen=True)
class Spread(Target):
    """Parts on several devices or processes, for a sampler that is not compiled.

    A collective inside a compiled sampler would hang unless all processes ran the same program,
    and theirs differ with their parts.
    """

    total: Total
    mode: Point

    def at(self, t: Array) -> tuple[float, np.ndarray]:
        with jax.disable_jit(False):
            point = self.total(self.centre + self.basis @ np.asarray(t), self.effort, self.mode)
        return point.value, point.gradient


def target_of(total: Total, mode: Point, basis: Any, effort: Effort, max_tree_depth: int) -> Target:
    """Return the target about a mode, which was evaluated with this effort."""
    parts, fields = total.parts, (total.space, mode.z, basis, effort, max_tree_depth)
    if parts.distributed or min(len(parts), jax.local_device_count()) > 1:
        return Spread(*fields, total, mode)
    groups = defaultdict(list)
    for part, result in zip(parts, mode.details, strict=True):
        placed = (part.marginal, None if cold_start(part) is None else result.centre)
        groups[form(placed)].append(placed)
    stacked = [jax.tree.map(lambda *xs: np.stack(xs), *group) for group in groups.values()]
    return Local(*fields, on_device(tuple(stacked)))
