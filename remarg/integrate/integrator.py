"""The interface that every method of integration has, and the task that it is given.

An integral is a chain of integrators. Each integrates some coordinates of all its units at once,
given a point of each integrator before it, and adds the result to its units' parents. Points have
shape (coordinate, unit).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.backend.hybrid_jit import kernel
from remarg.integrate.rule import Rule, Settings, Use
from remarg.ir.pytree import record, static
from remarg.ir.types import Scalar, Values

# A bool if it is fixed in the compiled code, and an array if it is an argument of it.
type Flag = bool | Array
# A point of one integrator: an array, or one for each factor if it takes several together.
type Coordinates = Any

DEFAULT_TOL = 1e-6  # on each subject's log likelihood
# Ordinary data have some slow units too, and for those a second pass would cost more than it saves.
_SPARE_PER_STRAGGLER = 32
_ROUNDING = 1e-14  # relative; about 50 roundings in float64


def pick(flag: Flag, yes: Any, no: Any) -> Any:
    """Choose like `where`, but leave no trace of the other branch if the flag is fixed."""
    return (yes if flag else no) if isinstance(flag, bool) else jnp.where(flag, yes, no)


class Integral(NamedTuple):
    """Per unit: the log integral, its estimated error (inf on failure), and a central point."""

    value: Array
    error: Array
    centre: Coordinates = None


class Integrable(Protocol):
    """A log density over a chain of integrators."""

    @property
    def integrators(self) -> tuple[Integrator, ...]: ...

    @property
    def longest_vector(self) -> float:
        """The size of its largest array, or inf if it gains nothing from several points at once."""

    def given(self, params: Values) -> Integrable:
        """Do all the work that depends on the parameters and not on the points."""

    def log_density(self, points: tuple[Coordinates, ...]) -> Array:
        """Sum by unit the terms of the last integrator that has a point."""

    def terms(
        self, points: tuple[Coordinates, ...]
    ) -> list[tuple[Array, tuple[Array | None, ...]]]:
        """Return the terms of a joint integrator, flat, each with its owners in every factor."""


@record
class Integrator:
    """A method of integration, for some coordinates of each of its units.

    A new method is a subclass that `plan.py` chooses. Nothing else needs to know of it.

    Attributes
    ----------
    size, dim
        The number of units, and of coordinates in each.
    parent
        Each unit's unit in the integrator before, or None if they are the same.
    share
        The part of the tolerance that each unit may spend.
    budget
        The most nodes.
    """

    size: int = static()
    dim: int = static()
    budget: int = static()
    parent: Array | None
    share: Scalar

    @property
    def default_tol(self) -> float:
        """The tolerance if the user gives none."""
        return DEFAULT_TOL

    @property
    def cost(self) -> int:
        """Roughly how many nodes one integral takes."""
        return 1

    @property
    def sees_all_mass(self) -> bool:
        """Whether even its cheapest rule can overlook no second mode."""
        return True

    @property
    def enumerates(self) -> bool:
        """Whether it visits every state, so that a sum of zero is truly zero."""
        return False

    @property
    def tightening(self) -> float:
        """The factor by which the tolerance may fall from one `refined` level to the next."""
        return 10.0

    def candidates(self, use: Use) -> Sequence[Settings | None]:
        """Return its settings in order of cost. The last is the best that it has for this use."""
        return [None]

    def refined(self, level: int) -> Settings | None:
        """Return verified settings that are finer and wider at each level, from 0."""
        return None

    def start(self) -> Coordinates:
        """Return a cold start, or None if it takes none. A warm one is `Integral.centre`."""
        return None

    def nodes(self, task: Task) -> Any:
        """Return the grid that `integrate` sums over, if it is one that a plot can show."""
        return None

    def for_all(self, x: Array) -> Array:
        """Give every unit a point that they may share."""
        return jnp.broadcast_to(x, (self.dim, self.size))

    def integrate(self, task: Task) -> Integral:
        """Integrate, with a value that has a first derivative."""
        raise NotImplementedError

    def average(self, task: Task, quantities: Any) -> tuple[Integral, Any]:
        """Return the log integral, and the means of the quantities under the integrand."""
        raise NotImplementedError

    def noise(self, rng: np.random.Generator, count: int) -> Any:
        """Return the random numbers for some draws, which are on the first axis."""
        raise NotImplementedError

    def draw(self, task: Task, noise: Any) -> tuple[Array, Coordinates]:
        """Return the log integral, and one point drawn from the normalised integrand."""
        raise NotImplementedError

    def mode(self, task: Task, peaked: Integrable) -> Coordinates:
        """Return the likeliest state, or else the point where `peaked` is highest.

        That is the integrand with each effect's density on the scale where its mode is defined.
        """
        raise NotImplementedError


@record
class Task:
    """The integral over one integrator, as a function of that integrator's point.

    Attributes
    ----------
    points
        Those of the integrators before it.
    start
        Where its search for the modes begins, or None for a cold start.
    spare
        How many hard units it may give up, with an infinite error, to spare the rest their cost.
    """

    integrand: Integrable
    rule: Rule
    points: tuple[Coordinates, ...] = ()
    start: Coordinates = None
    spare: int = static(default=0)

    @property
    def settings(self) -> Any:
        return self.rule.settings[len(self.points)]

    @property
    def integrator(self) -> Integrator:
        return self.integrand.integrators[len(self.points)]

    @property
    def innermost(self) -> bool:
        return len(self.points) + 1 == len(self.integrand.integrators)

    @property
    def tol(self) -> Scalar:
        return self.rule.tol * self.integrator.share

    @property
    def rows(self) -> float:
        """The length of the integrand's largest array, or of a point if that is not known."""
        return (
            self.integrand.longest_vector
            if self.integrand.longest_vector < np.inf
            else self.integrator.size
        )

    @property
    def stragglers(self) -> int | Array:
        """How many units may be given up before their need for nodes is known."""
        return pick(self.settings.verify, self.spare // _SPARE_PER_STRAGGLER, 0)

    def given_up(self, hard: Array) -> Array:
        """Return the hard units if they are few enough to be left out, and otherwise none."""
        return hard & (jnp.sum(hard) <= self.spare) if self.spare else jnp.array(False)

    def heavy[T](self, function: Callable[..., T]) -> Callable[..., T]:
        """Mark a function of the integrand for compiling, unless it holds whole integrals."""
        return kernel(function) if self.innermost else function

    def below(self, x: Coordinates) -> Task:
        return replace(self, points=(*self.points, x), start=None, spare=0)

    def lift(self, values: Array) -> Array:
        """Sum values of the next integrator's units by this integrator's."""
        parent = self.integrand.integrators[len(self.points) + 1].parent
        return (
            values if parent is None else jax.ops.segment_sum(values, parent, self.integrator.size)
        )

    def __call__(self, x: Coordinates) -> Integral:
        own = self.integrand.log_density((*self.points, x))
        if self.innermost:
            return Integral(own, jnp.zeros(()))
        inner = self.below(x).integrate()
        return Integral(own + self.lift(inner.value), self.lift(inner.error))

    def log_density(self, x: Coordinates) -> Array:
        return self(x).value

    def integrate(self) -> Integral:
        return self.integrator.integrate(self)

    def draw(self, noise: Sequence[Any]) -> tuple[Array, tuple[Coordinates, ...]]:
        """Return the log integral, and a draw of this integrator and of all below it."""
        value, x = self.integrator.draw(self, noise[0])
        return value, (x,) if self.innermost else (x, *self.below(x).draw(noise[1:])[1])

    def mode(self, peaked: Integrable) -> tuple[Coordinates, ...]:
        """Return the mode of each integrator in turn, given the modes of those before it."""
        x = self.integrator.mode(self, peaked)
        return (x,) if self.innermost else (x, *self.below(x).mode(peaked))


def rounding(value: Array) -> Array:
    """Return the error that float64 alone leaves in a log density of this size."""
    return _ROUNDING * jnp.abs(jnp.where(jnp.isfinite(value), value, 0))
