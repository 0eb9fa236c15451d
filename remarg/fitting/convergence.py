"""Bring a search to a maximum on cheap rules, and verify it on the accurate one.

`approach` takes a rough `Search` near a maximum. `finish` then leaves it at a verified one, with
the curvature there. Both raise `FitError` if there is none. All distances are in standard errors.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from remarg.errors import FitError
from remarg.fitting.ascent import USUAL_GAIN
from remarg.fitting.boundary import hold_at_ceiling, update_boundaries
from remarg.fitting.curvature import TINY, Curvature
from remarg.fitting.identification import hold_flat_coordinate, misfit, update_curvature
from remarg.fitting.search import CLOSE, MANY, NEAR_STEPS, Search
from remarg.integrate.rule import Rule, cheapest

NEAR = 0.05  # from here, one Newton step on a good curvature reaches the optimum
_CLOSER = CLOSE / 3  # aimed at on a cheap rule, to leave room for that rule's error
EXTRAPOLATED = 0.1  # a last Newton step as short as this may be taken without an evaluation
_WIDE_TOL = 1e-4  # from this tolerance, the rule's error is as large as that of such a step
_ROUNDS = 30  # a search that needs more is going nowhere
_SADDLE = -1e-3  # a relative curvature that is negative beyond the error of the differences
# Within this distance, an ascent stands in for the last Newton steps, and so runs to this gain.
_LAST_STEPS, _LAST_GAIN = 0.1, 1e-8
_MANY_GAIN = 1e-4  # leaves an ascent about a hundredth of a standard error short
_STALLED = 1e-6  # a round that gains less has met a maximum or a flat direction
_UNSETTLED = 0.3  # of the longest step: the coordinates that a failure to converge names

# How far two rules may differ. In value: enough for the gradient to lead the right way, in all and
# for each subject. Then, over sqrt(size): in gradient, for the same curvature; in value, for the
# same gradient.
_VALUE_GAP, _VALUE_GAP_EACH = 0.1, 3e-4
_SAME_CURVATURE, _SAME_GRADIENT = 1e-3, 1e-4
# In multiples of the distance wanted: a rule that moves the estimate by less is fine enough, and
# one that moves it by more than the second is too far off for its curvature to be trusted.
_SMALL_SHIFT, _LARGE_SHIFT = 4, 10
_CHEAP_TRIES = 3  # rules that are tried in place of a verified gradient, which costs more
_GOOD_MISFIT = 0.008  # keeps the standard errors right to under 1%
_NEARBY = 0.02  # standard errors; over so short a move, only the curvature at the point shows
_SETTLED = 30  # a curvature that changes by a larger factor was taken along poor directions

# From the fit to like data: the gain of the ascent, and the most that an estimate may move.
_REPEAT_GAIN, _REPEAT_MOVE = 1e-4, 4


def approach(search: Search, close: float) -> None:
    """Ascend until the Newton step is within `close`, on this rule or, if stuck, a finer one."""
    cost = search.objective.rules.index
    if len(search.point.z) >= MANY and search.unscaled:
        # So that the first curvature is taken at the optimum, and can be the last.
        _leave_rough_rules(search)
        search.ascend(_MANY_GAIN)
    for attempt in range(_ROUNDS):
        if attempt or not search.objective.is_large:
            _leave_rough_rules(search)
        if hold_at_ceiling(search):
            search.ascend(USUAL_GAIN)
        before = search.point.value
        search.curvature_rule = max(search.curvature_rule, search.rule, key=cost)
        update_curvature(search)
        if np.any(search.curvature.eigenvalues < _SADDLE):
            search.leave_saddle()
        arrived = search.curvature.definite and search.newton(close)
        if not arrived:
            search.ascend(USUAL_GAIN if search.distance > _LAST_STEPS else _LAST_GAIN)
        if update_boundaries(search):
            search.ascend(USUAL_GAIN)
            continue
        if arrived:
            return
        stuck = search.point.value < before + USUAL_GAIN and search.distance > close
        if stuck and not search.rule.verify:
            search.refine()
        elif search.point.value < before + _STALLED:
            # If there is nothing to hold or to refuse, a rough rule may be hiding a level stretch.
            is_unexplained = _is_maximum(search)
            if is_unexplained and not search.rule.verify:
                search.refine()
    raise _unconverged(search)


def finish(search: Search) -> None:
    """Converge on a rule that is fine enough, be sure of the curvature there, and verify."""
    extrapolates = search.objective.is_large or search.objective.rules[-1].tol >= _WIDE_TOL
    close, enough = (NEAR, EXTRAPOLATED) if extrapolates else (_CLOSER, CLOSE)
    for _ in range(_ROUNDS):
        while not search.rule.verify and _shift_on_refining(search) > _SMALL_SHIFT * close:
            if not search.newton(_LARGE_SHIFT * close):
                approach(search, _LARGE_SHIFT * close)
        if not search.newton(close):
            approach(search, close)
            continue
        search.working_rule = search.rule
        if _curvature_holds(search) and verify(search, enough):
            return
    raise _unconverged(search)


def repeat(search: Search, root: np.ndarray) -> bool:
    """Ascend with the curvature of like data; tell whether that led to a verified inner maximum."""
    start, search.curvature = search.point, Curvature(root)
    search.ascend(_REPEAT_GAIN, NEAR_STEPS)
    moved = np.abs(search.point.z - start.z)
    if np.any(moved[search.bounded] > 1) or np.any(moved > _REPEAT_MOVE * search.curvature.errors):
        return False
    search.use(search.objective.rules[-1])
    return search.newton(CLOSE)


def _leave_rough_rules(search: Search) -> None:
    """Move to the cheapest rule whose value agrees with the next one's."""
    allowed = _VALUE_GAP + _VALUE_GAP_EACH * search.objective.size

    def agrees_with_next(rule: Rule) -> bool:
        if rule != search.rule:  # a rule that failed led straight to the verified one
            return False
        rough = search.point
        if agrees := abs(search.refine().value - rough.value) < allowed:
            search.rule, search.point = rule, rough
        return agrees

    cheapest(search.objective.rules_from(search.rule), agrees_with_next)


def _shift_on_refining(search: Search) -> float:
    """Move to the next finer rule, and return how far that moves the estimate."""
    rough = search.point
    shift = search.curvature.length(search.refine().gradient - rough.gradient)
    # The curvature is right to a fraction of a percent long before the gradient is.
    if shift > _SAME_CURVATURE * np.sqrt(search.objective.size):
        search.curvature_rule = search.rule
    return shift


@contextmanager
def _on_curvature_rule(search: Search) -> Iterator[None]:
    """Put a large search, for a while, on the cheapest rule that suffices for its curvature."""
    rule, point, objective = search.rule, search.point, search.objective
    if objective.is_large and search.curvature_rule not in objective.rules_from(rule):
        search.use(search.curvature_rule)
    yield
    search.rule, search.point = rule, point


def _curvature_holds(search: Search) -> bool:
    """Confirm the curvature at this point, or else measure it again; tell whether it is final."""
    with _on_curvature_rule(search):
        if search.objective.is_large and misfit(search, 1.0) <= _GOOD_MISFIT:
            return True
        # Among many parameters, some are always too weak to be quadratic so far out.
        holds = len(search.point.z) >= MANY and misfit(search, _NEARBY) <= _GOOD_MISFIT
    if holds:
        return _is_maximum(search)
    # The curvature changes from place to place, so it must be taken at the optimum itself.
    search.newton(_CLOSER)
    with _on_curvature_rule(search):
        update_curvature(search)
    final = search.curvature.agrees(_SETTLED) and search.distance < CLOSE
    if not final:
        approach(search, _CLOSER)
    return _is_maximum(search) and final


def _is_maximum(search: Search) -> bool:
    """Tell whether no coordinate is on its way to infinity. If one is, converge with it held."""
    if held := hold_flat_coordinate(search):
        approach(search, _CLOSER)
    return not held


def same_gradient(gap: float, size: float) -> bool:
    """Tell whether two rules whose values differ by `gap` may be taken to have one gradient."""
    return bool(abs(gap) < _SAME_GRADIENT * np.sqrt(size))


def verify(search: Search, close: float) -> bool:
    """Replace the point by a verified one; tell whether that is still `close` to the optimum."""
    objective, rough, length = search.objective, search.point, search.curvature.length
    *cheap_rules, verified = rules = objective.rules_from(search.rule)
    if cheap_rules:
        # If a cheap rule's value proves right, so is its gradient, which costs as much again.
        truth = objective(rough.z, verified, rough, gradient=False)
        for rule in cheap_rules[:_CHEAP_TRIES]:
            cheap = rough if rule == search.rule else objective(rough.z, rule, rough)
            right = same_gradient(truth.value - cheap.value, objective.size)
            if right and length(cheap.gradient) < close:
                search.point = replace(truth, gradient=cheap.gradient)
                return True
        search.use(verified)
    # The cheap rules may have agreed with each other and not with the truth.
    far = length(search.point.gradient - rough.gradient) > _LARGE_SHIFT * close
    if (not far and search.newton(close)) or search.distance < close:
        return True
    search.curvature_rule = rules[min(2, len(cheap_rules))]
    search.use(search.curvature_rule)
    return False


def _unconverged(search: Search) -> FitError:
    curvature = search.curvature
    step = np.abs(search.step) / np.maximum(curvature.conditional_errors, TINY)
    # A scale that has run off towards zero spoils every other coordinate's step.
    which = search.runaway if search.runaway.any() else step >= _UNSETTLED * step.max()
    return FitError(
        f"The fit did not converge in {search.objective.describe(which)}. The "
        "likelihood may have no maximum, or no single one. Give starting values with `start=`, "
        "simplify the model, or use fit_map with proper priors."
    )
