"""Find an objective's maximum on cheap rules, and verify it on the accurate one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from remarg.errors import FitError
from remarg.fitting import boundary
from remarg.fitting.ascent import ascend
from remarg.fitting.metric import LARGE, Metric, measure, shortened
from remarg.fitting.objective import Objective
from remarg.integrate.rule import Rule, cheapest
from remarg.likelihood.total import Point

_ROUNDS = 30
CLOSE = 0.003  # standard errors: how near the optimum a verified estimate is
_WEAK = 1.0  # a bounded parameter with a larger error on its free scale may be at an edge
_MOST_INFLATION = 3e7
_WILD = 30.0  # an error on the log or logit scale that leaves the whole support plausible
_LOOSE = 1e-4


@dataclass(frozen=True)
class Problem:
    """An objective and what is known about its coordinates.

    Attributes
    ----------
    bounded
        Which coordinates belong to a constrained parameter.
    describe
        Names the flagged coordinates in a message.
    """

    objective: Objective
    bounded: np.ndarray
    describe: Callable[[np.ndarray], str]


def unidentified(problem: Problem, which: np.ndarray) -> FitError:
    return FitError(
        f"The data do not identify {problem.describe(which)}: the likelihood is flat in some "
        "direction. Drop or fix a redundant parameter, or use fit_map with proper priors."
    )


class Failed(Exception):
    """The objective cannot be evaluated at a point that matters."""

    def __init__(self, point: Point) -> None:
        self.point = point


class Search:
    """One climb from one start.

    Parameters
    ----------
    basis
        A guess at a root of the inverse curvature, if there is a better one than the axes.

    Attributes
    ----------
    pinned
        For each coordinate, the sign of the edge at which it is held, or 0.
    limits
        For each coordinate that is held on its way to infinity, a short move back along that way.
    working
        The cheapest rule that was found to give the same estimates as the verified one.
    """

    def __init__(
        self, problem: Problem, start: Point, rung: int = 0, basis: np.ndarray | None = None
    ) -> None:
        self.problem, self.objective, self.bounded = problem, problem.objective, problem.bounded
        self.first = self.point = start
        self.rung = rung
        self.pinned = np.zeros(len(start.z), int)
        self.limits: dict[int, np.ndarray] = {}
        axes = np.eye(len(start.z)) / np.sqrt(self.objective.size)
        self.metric = Metric(axes if basis is None else basis, np.zeros(0))
        self.working, self._curved, self._fresh = self.rule, rung, basis is None
        # A large problem is so nearly quadratic that a last short step needs no evaluation.
        self._is_large = self.objective.size >= LARGE
        # Nor does it under a loose tolerance, whose rule is dear and leaves a like error anyway.
        self._hasty = self._is_large or self.objective.rules[-1].tol >= _LOOSE
        self._near = 0.1 if self._hasty else CLOSE

    @property
    def rule(self) -> Rule:
        return self.objective.rules[self.rung]

    @property
    def distance(self) -> float:
        return self.metric.length(self.point.gradient)

    def _at(self, z: np.ndarray) -> Point:
        return self.objective(z, self.rule, self.point)

    def ascend(self, gain: float, most: int = 200) -> None:
        basis = shortened(self.metric.basis, self.bounded, 1.0)
        self.point = ascend(self.objective, self.rule, self.point, basis, gain, most)

    def _measure(self, rule: Rule | None = None) -> None:
        basis, rule = self.metric.basis, rule or self.rule
        if self._fresh:
            basis = np.diag(np.maximum(self.metric.conditional_errors, 1e-300))
            basis = basis[:, self.pinned == 0]
        self.metric = measure(self.objective, rule, self.point, basis, self.bounded, self._fresh)
        self._fresh = False
        if (inflation := self.metric.inflation).max(initial=0) > _MOST_INFLATION:
            if not self._held_at_limit(flat := inflation > 0.01 * inflation.max()):
                raise unidentified(self.problem, flat)
            self._measure(rule)

    def _held_at_limit(self, which: np.ndarray) -> bool:
        """Pin one of some coordinates along which the objective is flat, if it rose to that level.

        The others that go to infinity with it then stay where it leaves them.
        """
        point, free = self.point, self.pinned == 0
        if not (which & free).any():
            return False
        j = int(np.argmax(np.where(which & free, np.abs(point.z), -1)))
        limit = boundary.limit(self.objective, self.rule, point, j, free, self.bounded)
        if limit is None:
            return False
        self.point, self.limits[j] = limit
        self.pinned[j] = np.sign(point.z[j])
        self._start_afresh(np.minimum(self.metric.conditional_errors, 1 + np.abs(point.z)))
        return True

    def _start_afresh(self, errors: np.ndarray) -> None:
        """Go back to the axes of the coordinates that are free, and forget the curvature."""
        scale = np.where(self.bounded, self.objective.size**-0.5, errors)
        self.metric, self._fresh = Metric(np.diag(scale)[:, self.pinned == 0], np.zeros(0)), True

    def _newton(self, close: float) -> bool:
        """Take Newton steps on the current metric while they shrink quickly; tell if it arrived."""
        for _ in range(8):
            if (distance := self.distance) < close:
                return True
            step = shortened(self.metric.step(self.point.gradient), self.bounded, 2.0)
            new = self._at(self.point.z + step)
            # On a cheap rule the value is rougher than the gradient, so it only vetoes.
            if not new.value > self.point.value - 0.5 - distance:
                return False
            if (remaining := self.metric.length(new.gradient)) < distance:
                self.point = new
            if remaining > 0.6 * distance:
                return remaining < close
        return self.distance < close

    def _leave_saddle(self) -> None:
        direction = shortened(self.metric.basis[:, 0], self.bounded, 1.0)
        direction = direction * (1 if direction.sum() >= 0 else -1)
        for length in (1, -1, 0.2, -0.2):
            if (new := self._at(self.point.z + length * direction)).value > self.point.value + 1e-7:
                self.point = new
                return

    def _mind_edges(self) -> bool:
        """Pin the coordinates whose best value is an edge, and free those whose best is not."""
        changed = False
        for j in sorted(set(np.flatnonzero(self.pinned).tolist()) - self.limits.keys()):
            found = boundary.scan(self.objective, self.rule, self.point, j, -self.pinned[j], True)
            if found.best.value > self.point.value + 3 * boundary.LOSS:
                self.point, self.pinned[j], changed = self._at(found.best.z), 0, True
        errors = self.metric.errors
        for j in np.flatnonzero(self.bounded & (errors > _WEAK) & (self.pinned == 0)).tolist():
            sides = {
                sign: boundary.scan(self.objective, self.rule, self.point, j, sign, False)
                for sign in (-1, 1)
            }
            best = max((side.best for side in sides.values()), key=lambda point: point.value)
            edges = {s: side.edge for s, side in sides.items() if side.edge is not None}
            edges = {s: e for s, e in edges.items() if e.value > best.value - boundary.LOSS}
            if edges:
                # Where both ways are level, stay put, and face the far edge for the next look.
                sign = next(iter(edges)) if len(edges) == 1 else 1 if self.point.z[j] > 0 else -1
                best, self.pinned[j] = edges[sign] if len(edges) == 1 else self.point, sign
            if edges or best.value > self.point.value + boundary.LOSS:
                new = self._at(best.z)
                self.point, changed = new if np.isfinite(new.value) else self.point, True
        if changed:
            self._start_afresh(self.metric.conditional_errors)
        return changed

    def _use(self, rung: int) -> Point:
        self.rung = rung
        self.point = self._at(self.point.z)
        if not np.isfinite(self.point.value):
            if self.rule.verify:
                raise Failed(self.point)
            return self._use(len(self.objective.rules) - 1)
        return self.point

    def _outgrow(self) -> None:
        """Leave a rule whose value is so rough that its gradient will mislead."""
        rules = self.objective.rules

        def agrees_with_next(rung: int) -> bool:
            if rung < self.rung:  # a rule that failed led straight to the verified one
                return False
            rough = self.point
            close = abs(self._use(rung + 1).value - rough.value) < 0.1 + 3e-4 * self.objective.size
            if close:
                self.rung, self.point = rung, rough
            return close

        cheapest(range(self.rung, len(rules)), agrees_with_next)

    def _refine_rule(self) -> float:
        """Move to the next rule, and return how far that moves the estimate."""
        rung, rough = self.rung, self.point
        shift = self.metric.length(self._use(rung + 1).gradient - rough.gradient)
        # The curvature is right to a fraction of a percent long before the gradient is.
        if shift > 1e-3 * np.sqrt(self.objective.size):
            self._curved = self.rung
        return shift

    def approach(self, close: float) -> None:
        """Climb until the Newton step is short, on the current rule or, if stuck, a finer one."""
        for attempt in range(_ROUNDS):
            if attempt or not self._is_large:
                self._outgrow()
            before, self._curved = self.point.value, max(self._curved, self.rung)
            self._measure()
            if self.metric.bends.min(initial=1) < -1e-3:
                self._leave_saddle()
            arrived = self.metric.definite and self._newton(close)
            if not arrived:
                self.ascend(1e-3 if self.distance > 0.1 else 1e-8)
            if self._mind_edges():
                self.ascend(1e-3)
            elif arrived:
                return
            elif (
                self.point.value < before + 1e-3 and self.distance > close and not self.rule.verify
            ):
                self._use(self.rung + 1)
            elif self.point.value < before + 1e-6:
                self._is_maximum()
        raise self._unconverged()

    def _unconverged(self) -> FitError:
        step = np.abs(self.metric.step(self.point.gradient)) / np.maximum(
            self.metric.errors, 1e-300
        )
        step = step * np.maximum(self.metric.inflation, 1)
        # A scale that has run off towards zero spoils every other coordinate's step.
        runaway = self.bounded & (self.pinned == 0) & (np.abs(self.point.z) > 18)
        which = runaway if runaway.any() else step >= 0.3 * step.max()
        return FitError(
            f"The fit did not converge in {self.problem.describe(which)}. The "
            "likelihood may have no maximum, or no single one. Give starting values with `start=`, "
            "simplify the model, or use fit_map with proper priors."
        )

    def repeat(self, basis: np.ndarray) -> bool:
        """Climb with a like problem's metric; tell whether that led to a verified inner maximum."""
        start, self.metric = self.point, Metric(basis, np.ones(len(basis)))
        self.ascend(1e-4, most=30)
        moved = np.abs(self.point.z - start.z)
        if moved[self.bounded].max(initial=0) > 1 or np.any(moved > 4 * self.metric.errors):
            return False
        self._use(len(self.objective.rules) - 1)
        return self._newton(CLOSE)

    def finish(self) -> None:
        """Converge on a rule that is fine enough, be sure of the curvature there, and verify."""
        close = 0.05 if self._hasty else CLOSE / 3
        for _ in range(_ROUNDS):
            while not self.rule.verify and self._refine_rule() > 4 * close:
                if not self._newton(10 * close):
                    self.approach(10 * close)
            if not self._newton(close):
                self.approach(close)
                continue
            self.working = self.rule
            if self._curvature_holds() and self._verify():
                return
        raise self._unconverged()

    def _on_curved_rule(self, action: Callable[[], Any]) -> Any:
        """Look at the curvature on the cheapest rule that is good enough for it."""
        rung, point = self.rung, self.point
        if self._curved < rung and self._is_large:
            self._use(self._curved)
        result = action()
        self.rung, self.point = rung, point
        return result

    def _curvature_holds(self) -> bool:
        """Confirm the metric at this point, or else measure it again; tell whether it is final."""
        if self._on_curved_rule(self._misfit) <= 0.008:
            return True
        # The curvature changes from place to place, so it must be taken at the optimum itself.
        self._newton(CLOSE / 3)
        self._on_curved_rule(self._measure)
        final = self.metric.definite and self.metric.agrees(30) and self.distance < CLOSE
        if not final:
            self.approach(CLOSE / 3)
        return self._is_maximum() and final

    def _verify(self) -> bool:
        """Replace the point by a verified one; tell whether that is still at the optimum."""
        rung, rough, verified = self.rung, self.point, len(self.objective.rules) - 1
        if rung < verified:
            # If a cheap rule's value proves right, so is its gradient, which costs as much again.
            truth = self.objective(rough.z, self.objective.rules[-1], rough, gradient=False)
            for rule in self.objective.rules[rung : min(rung + 3, verified)]:
                cheap = rough if rule is self.rule else self.objective(rough.z, rule, rough)
                right = abs(truth.value - cheap.value) < 1e-4 * np.sqrt(self.objective.size)
                if right and self.metric.length(cheap.gradient) < self._near:
                    self.point = replace(truth, gradient=cheap.gradient)
                    return True
        point = rough if rung == verified else self._use(verified)
        # The cheap rules may have agreed with each other and not with the truth.
        far = self.metric.length(point.gradient - rough.gradient) > 10 * self._near
        if (not far and self._newton(self._near)) or self.distance < self._near:
            return True
        self._curved = min(rung + 2, verified)
        self._use(self._curved)
        return False

    def _is_maximum(self) -> bool:
        """Tell whether the objective falls away in every direction, as its curvature says.

        If it does not, a coordinate is held on its way to infinity, or else the fit is refused.
        """
        if not self._held_at_limit(self.bounded & (self.metric.errors > _WILD)):
            if (flat := self._flat_coordinates()) is None:
                return True
            if not self._held_at_limit(flat):
                raise unidentified(self.problem, flat)
        self.approach(CLOSE / 3)
        return False

    def _flat_coordinates(self) -> np.ndarray | None:
        point, basis, errors = self.point, self.metric.basis, self.metric.errors
        if not basis.shape[1] or (self._misfit() < 0.05):
            return None
        for j in np.flatnonzero((errors > 0) & ~self.bounded):
            way = basis @ basis[j] / errors[j]
            if np.abs(way[self.bounded]).max(initial=0) > 3:
                way = np.where(self.bounded, 0, way)
            ends = [self.objective(point.z + t * way, self.rule, point, False) for t in (-2, 2)]
            level = [end.value > point.value - 0.02 for end in ends]
            if all(level) and self.metric.definite:
                return np.abs(way) > 0.5 * errors
            if any(level) and not all(level) and self.distance < 0.05:
                return np.abs(way) > 0.8 * errors
        if self.distance < CLOSE and self.metric.definite:
            self._newton(1e-6)
            finer = measure(
                self.objective, self.rule, self.point, basis, self.bounded, fineness=0.2
            )
            wild = self.bounded & (errors > 10 * _WILD)
            if not finer.agrees(2) or wild.any():
                way = finer.basis[:, 0 if finer.bends[0] <= 0.5 else -1]
                involved = np.abs(way) > 0.3 * np.maximum(errors, finer.errors)
                return (involved | wild) & (errors > 0)
        return None

    def _misfit(self) -> float:
        """Return how wrongly the metric predicts the gradient about one SE away."""
        basis, errors = self.metric.basis, self.metric.errors
        if not self._is_large or not basis.size or errors[self.bounded].max(initial=0) > _WEAK:
            return np.inf
        # Every parameter moves, and by uneven amounts, so that errors do not cancel.
        free = errors > 0
        push = (1 + 0.3 * np.cos(2.4 * np.arange(free.sum()))) / errors[free] @ basis[free]
        push *= np.sqrt(len(push)) / np.linalg.norm(push)
        behind, ahead = (self._at(self.point.z + sign * basis @ push) for sign in (-1, 1))
        if not np.isfinite(behind.value + ahead.value):
            return np.inf
        here = self.point.gradient
        gaps = np.array([behind.gradient - here, here - ahead.gradient]) @ basis - push
        return float(np.abs(np.append(gaps.mean(axis=0), gaps / 10)).max())
