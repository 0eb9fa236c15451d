"""Rules in order of cost, for work that is repeated at every draw of the parameters."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from remarg.likelihood.marginal import Evaluation, Marginal, evaluate
from remarg.program.pytree import record
from remarg.quadrature.continuous import Continuous, Quadrature, cheap_lattices
from remarg.quadrature.sobol import Sobol
from remarg.quadrature.task import Effort

# A shifted rule is unbiased, so the error in the law of a node drawn from it is about the square
# of the error in its sum.
_ROUGH = 0.01
_MOST_HERMITE = 4096  # nodes, beyond which scattered points do as well


@record
class Rule:
    marginal: Marginal
    effort: Effort

    def trial(self, params: Any) -> Any:
        # Lattices share one compiled program.
        effort = self.effort.dial() if self.effort.lattice else self.effort
        return evaluate(self.marginal, params, effort)[0].value


@dataclass
class Ladder:
    """The rules that have not yet been found to err by `bound`. The last is never tried."""

    rules: list[Rule]
    bound: float

    def prune(self, params: Any, truth: Evaluation) -> None:
        while len(self.rules) > 1:
            if np.all((np.abs(self.rules[0].trial(params) - truth.value) < self.bound) | ~truth.ok):
                return
            self.rules.pop(0)


def is_scattered(marginal: Marginal) -> bool:
    return any(isinstance(stage, Sobol) for stage in marginal.stages)


def lattices(marginal: Marginal, tol: float) -> Ladder:
    """Return rules that give both a draw of the effects and the likelihood."""
    dims = [stage.dim for stage in marginal.stages if isinstance(stage, Continuous)]
    efforts = [*(cheap_lattices(tol, max(dims)) if dims else ()), Effort(tol, True, True)]
    return Ladder([Rule(marginal, effort) for effort in efforts], tol)


def for_draws(marginal: Marginal, tol: float) -> Ladder:
    """Return rules for draws alone, which may be rough where they can miss no second mode."""
    match marginal.stages:
        case (Sobol(),):
            efforts = [Effort(tol, False, True, nodes) for nodes in (4, 7, 11)]
            return Ladder([Rule(marginal, effort) for effort in efforts], _ROUGH)
        case (Continuous(concave=True),):
            return replace(lattices(marginal, tol), bound=max(tol, _ROUGH))
    return lattices(marginal, tol)


def for_scattered_values(marginal: Marginal, tol: float) -> Ladder:
    """Return rules for the likelihood alone, where the verified rule is Sobol's."""
    stage, *inner = marginal.stages
    if inner or marginal.integrand is None:
        return lattices(marginal, tol)
    integrand = replace(marginal.integrand, stages=(Quadrature(**vars(stage)),))
    sizes = [n for n in range(4, 9) if n**stage.dim <= _MOST_HERMITE]
    rules = [
        Rule(replace(marginal, integrand=integrand), Effort(tol, False, False, n)) for n in sizes
    ]
    # Go further unverified: Sobol's error bound is cautious, and costs far more points.
    efforts = [*cheap_lattices(tol, 1), Effort(tol, True, True)]
    return Ladder(rules + [Rule(marginal, effort) for effort in efforts], tol)
