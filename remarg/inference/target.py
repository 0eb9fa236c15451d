"""The potential energy that the chains move in."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.inference.modes import Mode, Shares
from remarg.inference.objective import Point, Total, cold_start, log_density
from remarg.inference.space import Space
from remarg.likelihood.marginal import Marginal
from remarg.program.function import on_device
from remarg.program.pytree import form, record, static
from remarg.quadrature.task import Effort


@record
class Target:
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
    effort: Effort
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

    def at(self, z: Array) -> tuple[Array, Array]:
        space = self.space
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

    def at(self, z: Array) -> tuple[float, np.ndarray]:
        with jax.disable_jit(False):
            point = self.total(np.asarray(z), self.effort, self.mode)
        return point.value, point.gradient


def target_of(total: Total, modes: Sequence[Mode], effort: Effort, max_tree_depth: int) -> Target:
    """Return the target about some modes, of which the first was evaluated with this effort."""
    centres, bases = np.stack([m.point.z for m in modes]), np.stack([m.basis for m in modes])
    shares = Shares.of(modes) if len(modes) > 1 else None
    parts, mode = total.parts, modes[0].point
    fields = (total.space, centres, bases, shares, effort, max_tree_depth)
    if parts.distributed or min(len(parts), jax.local_device_count()) > 1:
        return Spread(*fields, total, mode)
    groups = defaultdict(list)
    for part, result in zip(parts, mode.details, strict=True):
        placed = (part.marginal, None if cold_start(part) is None else result.centre)
        groups[form(placed)].append(placed)
    stacked = [jax.tree.map(lambda *xs: np.stack(xs), *group) for group in groups.values()]
    return Local(*fields, on_device(tuple(stacked)))
