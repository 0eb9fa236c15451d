"""What the integrator is asked to do.

An integral is a chain of stages. Each stage integrates some coordinates of every one of its units
at once, given a point of each stage before it, and adds the result to its units' parents. Points
have shape (coordinate, unit).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.program.pytree import record, static
from remarg.program.steered import kernel


@jax.tree_util.register_static
@dataclass(frozen=True)
class Effort:
    """How hard to try. Compiled code is specialised to it; `dial` makes it a run-time value.

    Attributes
    ----------
    verify
        Refine until the estimated error is below `tol`. Otherwise use one rule, unchecked.
    lattice, nodes
        The rule, or the least one to refine from: a trapezoid lattice, or else Gauss-Hermite,
        with this many nodes per coordinate.
    depth
        A lattice reaches at least this far down the log integrand.
    """

    tol: Any
    verify: Any = True
    lattice: Any = False
    nodes: Any = 0
    depth: Any = 0.0

    def dial(self) -> "Effort":
        return _Dial(*(np.asarray(getattr(self, field.name)) for field in fields(self)))


@record
class _Dial(Effort):
    pass


def pick(flag: Any, yes: Any, no: Any) -> Any:
    """Choose like `where`, but leave no trace of the other branch if the flag is fixed."""
    return (yes if flag else no) if isinstance(flag, bool) else jnp.where(flag, yes, no)


class Integral(NamedTuple):
    """Per unit: the log integral, its estimated error (inf on failure), and a central point."""

    value: Array
    error: Array
    centre: Any = None


class Integrand(Protocol):
    """A log density over a chain of stages."""

    @property
    def stages(self) -> tuple["Stage", ...]: ...

    @property
    def bulk(self) -> float:
        """The size of its largest array, or inf if it gains nothing from several points at once."""

    def log_density(self, points: tuple[Any, ...]) -> Array:
        """Sum by unit the terms of the last stage that has a point."""

    def terms(self, points: tuple[Any, ...]) -> list[tuple[Array, tuple[Array | None, ...]]]:
        """Return the terms of a joint stage, flat, each with its owners in every factor."""


@record
class Stage:
    """Coordinates that are integrated together.

    Attributes
    ----------
    size, dim
        The number of units, and of coordinates in each.
    parent
        Each unit's unit in the stage before, or None if they are the same.
    share
        The part of the tolerance that each unit may spend.
    budget
        The most nodes.
    """

    size: int = static()
    dim: int = static()
    budget: int = static()
    parent: Array | None
    share: Any

    def for_all(self, x: Array) -> Array:
        """Give every unit a point that they may share."""
        return jnp.broadcast_to(x, (self.dim, self.size))

    def integrate(self, task: "Task") -> Integral:
        """Integrate, with a value that has a first derivative."""
        raise NotImplementedError

    def average(self, task: "Task", quantities: Any) -> tuple[Integral, Any]:
        """Return the log integral, and the means of the quantities under the integrand."""
        raise NotImplementedError

    def noise(self, rng: np.random.Generator, count: int) -> Any:
        """Return the random numbers for some draws, which are on the first axis."""
        raise NotImplementedError

    def draw(self, task: "Task", noise: Any) -> tuple[Array, Any]:
        """Return the log integral, and one point drawn from the normalised integrand."""
        raise NotImplementedError

    def mode(self, task: "Task", peaked: Integrand) -> Any:
        """Return the likeliest state, or the point where `peaked` is highest."""
        raise NotImplementedError


@record
class Task:
    """The integral over one stage, as a function of that stage's point."""

    integrand: Integrand
    effort: Effort
    points: tuple[Any, ...] = ()
    start: Any = None

    @property
    def stage(self) -> Stage:
        return self.integrand.stages[len(self.points)]

    @property
    def innermost(self) -> bool:
        return len(self.points) + 1 == len(self.integrand.stages)

    @property
    def tol(self) -> Array:
        return self.effort.tol * self.stage.share

    def heavy(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Mark a function of the integrand for compiling, unless it holds whole integrals."""
        return kernel(function) if self.innermost else function

    def below(self, x: Any) -> "Task":
        return replace(self, points=(*self.points, x), start=None)

    def lift(self, values: Array) -> Array:
        """Sum values of the next stage's units by this stage's."""
        parent = self.integrand.stages[len(self.points) + 1].parent
        return values if parent is None else jax.ops.segment_sum(values, parent, self.stage.size)

    def __call__(self, x: Any) -> Integral:
        own = self.integrand.log_density((*self.points, x))
        if self.innermost:
            return Integral(own, jnp.zeros(()))
        inner = self.below(x).integrate()
        return Integral(own + self.lift(inner.value), self.lift(inner.error))

    def log_density(self, x: Any) -> Array:
        return self(x).value

    def integrate(self) -> Integral:
        return self.stage.integrate(self)

    def draw(self, noise: Sequence[Any]) -> tuple[Array, tuple[Any, ...]]:
        """Return the log integral, and a draw of this stage and of all below it."""
        value, x = self.stage.draw(self, noise[0])
        return value, (x,) if self.innermost else (x, *self.below(x).draw(noise[1:])[1])

    def mode(self, peaked: Integrand) -> tuple[Any, ...]:
        """Return the mode of each stage in turn, given the modes of those before it."""
        x = self.stage.mode(self, peaked)
        return (x,) if self.innermost else (x, *self.below(x).mode(peaked))


def rounding(value: Array) -> Array:
    """Return the error that float64 alone leaves in a log density of this size."""
    return 1e-14 * jnp.abs(jnp.where(jnp.isfinite(value), value, 0))
