"""Rules, each of which holds the settings of every integrator in a chain, and the choice of one.

Everything outside this folder treats a rule as opaque: it asks for the `candidates` for some use,
and picks the `cheapest` that passes its own test.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

import jax
import numpy as np

from remarg.ir.pytree import record

REFINEMENTS = 5  # how many ever finer rules a mean may take to settle
_LEAST_TOL = 1e-13  # what float64 can resolve


class Use(Enum):
    """What a rule is wanted for."""

    SEARCH = auto()  # a value and its gradient, again and again: a fit, or NUTS
    VALUE = auto()  # each subject's value, at many draws of the parameters
    DRAW = auto()  # a draw of the effects


class Settings(Protocol):
    """What one integrator needs to be told: a named tuple of numbers, of a class that it owns."""

    @property
    def verify(self) -> bool | jax.Array:
        """Whether to refine until the estimated error is below the tolerance."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class Rule:
    """The tolerance, and the settings of each integrator or None for one that needs none.

    Compiled code is specialised to a rule, unless it is given the rule's `dynamic` form.
    """

    tol: float
    settings: tuple[Any, ...] = ()

    @property
    def verify(self) -> bool:
        """Whether every integrator checks its own error."""
        return all(settings is None or settings.verify for settings in self.settings)

    def dynamic(self) -> Rule:
        """Return the rule as run-time values, so that one compiled program serves all rules."""
        return _DynamicRule(*jax.tree.map(np.asarray, (self.tol, self.settings)))


@record
class _DynamicRule(Rule):
    pass


class Configurable(Protocol):
    """The part of an `Integrator` from which rules are made."""

    @property
    def tightening(self) -> float: ...

    def candidates(self, use: Use) -> Sequence[Settings | None]: ...

    def refined(self, level: int) -> Settings | None: ...


def candidates(
    integrators: Sequence[Configurable], tol: float, use: Use = Use.SEARCH
) -> list[Rule]:
    """Return rules in order of cost: every integrator's first candidate, then its second."""
    lists = [integrator.candidates(use) for integrator in integrators]
    steps = range(max(map(len, lists), default=1))
    return [Rule(tol, tuple(own[min(k, len(own) - 1)] for own in lists)) for k in steps]


def verified(integrators: Sequence[Configurable], tol: float) -> Rule:
    """Return the rule that refines each integral until it meets the tolerance."""
    return candidates(integrators, tol)[-1]


def refinements(integrators: Sequence[Configurable], tol: float) -> list[Rule]:
    """Return ever finer and wider verified rules: one may fit a density and not its moments."""
    tightening = min(integrator.tightening for integrator in integrators)
    return [
        Rule(max(tol / tightening**k, _LEAST_TOL), tuple(i.refined(k) for i in integrators))
        for k in range(REFINEMENTS)
    ]


def cheapest[T](rules: Sequence[T], is_good_enough: Callable[[T], bool]) -> T:
    """Return the first of some rules that passes a test. The last is taken without one."""
    return next(filter(is_good_enough, rules[:-1]), rules[-1])
