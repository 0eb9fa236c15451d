"""The state of one search for a maximum, and the steps that it can take.

A `Search` begins with an objective, a point and a rule. Its steps change the point, the rule and
the curvature in place; `convergence` decides which step comes next.
"""

from functools import partial

import numpy as np

from remarg.errors import FitError
from remarg.fitting.ascent import MOST_STEPS, ascend
from remarg.fitting.curvature import Curvature, shortened
from remarg.fitting.objective import Objective
from remarg.integrate.rule import Rule
from remarg.likelihood.total import Point

CLOSE = 0.003  # standard errors: how near the optimum a verified estimate is
# The steps of BFGS from a further start, which may lead nowhere: one that is far from any known
# maximum, and one that comes with a good curvature.
FAR_STEPS, NEAR_STEPS = 60, 30
MANY = 30  # parameters; from here a curvature costs more than a whole ascent does
_NEWTON_STEPS, _CONTRACTION = 8, 0.6  # a step that shrinks less shows that the curvature is stale
_ROUGHNESS = 0.5  # by which a cheap rule's value may fall on a step that its gradient favours
_SADDLE_STEPS = (1, -1, 0.2, -0.2)  # standard errors; a long one leaves the saddle soonest
_RUNAWAY = 18  # on a log scale: the square of exp(-18) is lost in rounding
_FARTHEST = 30  # from the start, on a log scale
LEVEL = 1e-7  # a change in the objective below this is rounding


class NotFinite(FitError):
    """The objective cannot be evaluated at a point that matters."""

    def __init__(self, point: Point) -> None:
        self.point = point


class Search:
    """One search from one start.

    Parameters
    ----------
    root
        A guess at a root of the covariance, if there is a better one than the axes.

    Attributes
    ----------
    at_boundary
        For each coordinate, the sign of the infinity towards which it is held, or 0 if it is free.
    limits
        For each coordinate that goes to infinity together with others, a short move back.
    remaining
        What the objective would still gain on the way to those limits.
    unscaled
        Whether the curvature is only a guess, which may be wrong by orders of magnitude.
    working_rule
        The cheapest rule that was found to give the same estimates as the verified one.
    curvature_rule
        The cheapest that is known to be good enough for the curvature.
    """

    def __init__(
        self, objective: Objective, start: Point, rule: Rule, root: np.ndarray | None = None
    ) -> None:
        self.objective, self.bounded = objective, objective.bounded
        self.first = self.point = start
        self.rule = self.working_rule = self.curvature_rule = rule
        self.at_boundary = np.zeros(len(start.z), int)
        self.limits: dict[int, np.ndarray] = {}
        self.remaining = 0.0
        self.curvature = Curvature(objective.axes if root is None else root)
        self.unscaled = root is None

    @property
    def free(self) -> np.ndarray:
        return self.at_boundary == 0

    @property
    def runaway(self) -> np.ndarray:
        """Which scales have run off towards 0 or infinity."""
        return self.bounded & self.free & (np.abs(self.point.z) > _RUNAWAY)

    @property
    def step(self) -> np.ndarray:
        """The Newton step."""
        return self.curvature.root @ (self.curvature.root.T @ self.point.gradient)

    @property
    def distance(self) -> float:
        """The length of the Newton step, in standard errors."""
        return self.curvature.length(self.point.gradient)

    def at(self, z: np.ndarray, gradient: bool = True) -> Point:
        return self.objective(z, self.rule, self.point, gradient)

    def branch(self, z: np.ndarray, root: np.ndarray | None = None) -> Search | None:
        """Return a new search from `z` on the same rule, if the objective is finite there."""
        point = self.objective(z, self.rule)
        return Search(self.objective, point, self.rule, root) if np.isfinite(point.value) else None

    def use(self, rule: Rule) -> Point:
        """Evaluate the point again on another rule or, if that fails, on the verified one."""
        self.rule = rule
        self.point = self.at(self.point.z)
        if np.isfinite(self.point.value):
            return self.point
        if rule.verify:
            raise NotFinite(self.point)
        return self.use(self.objective.rules[-1])

    def refine(self) -> Point:
        """Move to the next finer rule."""
        return self.use(self.objective.rules_from(self.rule)[1])

    def forget_curvature(self, errors: np.ndarray) -> None:
        """Go back to the axes of the free coordinates, with these lengths for unbounded ones."""
        scale = np.where(self.bounded, self.objective.size**-0.5, errors)
        self.curvature, self.unscaled = Curvature(np.diag(scale)[:, self.free]), True

    def ascend(self, gain: float, most: int = MOST_STEPS) -> None:
        """Take BFGS steps, which need no accurate curvature, until they gain less than `gain`."""
        function = partial(self.objective, rule=self.rule)
        root = shortened(self.curvature.root, self.bounded, 1)
        self.point = ascend(function, self.objective.size, self.point, root, gain, most)
        # Where a log scale is flat, a line search may go so far that no scan could come back.
        nearer = np.clip(self.point.z, self.first.z - _FARTHEST, self.first.z + _FARTHEST)
        if np.any(far := self.bounded & self.free & (nearer != self.point.z)):
            back = self.at(np.where(far, nearer, self.point.z))
            self.point = back if back.value > self.point.value - gain else self.point

    def newton(self, close: float) -> bool:
        """Take Newton steps while they shrink quickly; tell whether the next is within `close`."""
        for _ in range(_NEWTON_STEPS):
            if (distance := self.distance) < close:
                return True
            new = self.at(self.point.z + shortened(self.step, self.bounded, 2))
            # On a cheap rule the value is rougher than the gradient, so it only vetoes a step.
            if not new.value > self.point.value - _ROUGHNESS - distance:
                return False
            if (remaining := self.curvature.length(new.gradient)) < distance:
                self.point = new
            if remaining > _CONTRACTION * distance:
                return remaining < close
        return self.distance < close

    def leave_saddle(self) -> None:
        """Move along the direction of most negative curvature, if that raises the objective."""
        direction = shortened(self.curvature.root[:, 0], self.bounded, 1)
        direction = direction * (1 if direction.sum() >= 0 else -1)  # eigh's sign is arbitrary
        for length in _SADDLE_STEPS:
            if (new := self.at(self.point.z + length * direction)).value > self.point.value + LEVEL:
                self.point = new
                return
