"""From the maximum on a subsample to the maximum on all the subjects, in few passes over them.

The subsample has settled what is costly: the start, the rules, and that the maximum is a regular
one. Its curvature, scaled up, is right to a few percent, so each Newton step gains over a digit.
`scaled_up` takes the subsample's finished `Search`, and gives one of the full objective.
"""

from functools import cache

import numpy as np

from remarg.fitting.convergence import EXTRAPOLATED, NEAR, same_gradient, verify
from remarg.fitting.curvature import Curvature, measure
from remarg.fitting.objective import Objective
from remarg.fitting.search import Search
from remarg.integrate.rule import Rule, cheapest

_SAME_HESSIAN = 0.003  # relative; keeps a rule's share of a standard error's error below 0.2%
_SAMPLED = 4  # the factor by which a subsample's curvature may be off, if the maximum is regular
_QUADRATIC = 3e-3  # times sqrt(size): standard errors over which the curvature changes by under 1%


def _working_rule(sample: Search, ratio: float) -> Rule:
    """Return the cheapest rule that will pass for the verified one on `ratio` times the subjects.

    A rule's error grows as their number, and a standard error shrinks as its root.
    """
    objective, truth = sample.objective, sample.point

    def will_pass(rule: Rule) -> bool:
        cheap = objective(truth.z, rule, truth)
        shift = sample.curvature.length(cheap.gradient - truth.gradient) * np.sqrt(ratio)
        gap = (cheap.value - truth.value) * ratio
        return bool(shift < NEAR) and same_gradient(gap, objective.size * ratio)

    return cheapest(objective.rules_from(sample.curvature_rule), will_pass)


def _hessian_rule(sample: Search) -> Rule | None:
    """Return the cheapest rule on which Louis's identity agrees with the next, if there is one."""
    total, rules = sample.objective.total, sample.objective.rules_from(sample.curvature_rule)[:-1]
    if not (rules and sample.objective.has_hessian):
        return None
    hessian = cache(lambda rule: total.hessian(sample.point, rule, sample.curvature.root))

    def agrees_with_next(rule: Rule) -> bool:
        gap = hessian(rule) - hessian(rules[rules.index(rule) + 1])
        return bool(np.isfinite(gap).all() and np.linalg.norm(gap, 2) < _SAME_HESSIAN)

    rule = cheapest(rules, agrees_with_next)
    return None if rule == rules[-1] else rule


def _curvature(search: Search, rule: Rule | None) -> Curvature:
    """Measure the curvature: in one pass on this rule or, with none, by differences."""
    objective, point, root = search.objective, search.point, search.curvature.root
    if rule and np.isfinite(hessian := objective.total.hessian(point, rule, root)).all():
        return Curvature.of(root, -hessian)
    return measure(objective, search.rule, point, root)


def scaled_up(sample: Search, objective: Objective) -> tuple[Search, bool]:
    """Return a search of the full objective from a sample's end, and whether it is finished."""
    ratio, rule = objective.size / sample.objective.size, sample.curvature_rule
    working, for_hessian = _working_rule(sample, ratio), _hessian_rule(sample)
    root, near = sample.curvature.root / np.sqrt(ratio), _QUADRATIC * np.sqrt(objective.size)
    search = Search(objective, objective(sample.point.z, rule), rule, root)
    if not np.isfinite(search.point.value):
        search.use(objective.rules[-1])
    if not search.newton(near):
        return search, False
    search.curvature = _curvature(search, for_hessian)
    if not search.curvature.agrees(_SAMPLED):
        return search, False
    point = objective(search.point.z + search.step, working, search.point)
    if not np.isfinite(point.value):
        return search, False
    search.point, search.rule, search.working_rule = point, working, working
    return search, search.newton(EXTRAPOLATED) and verify(search, EXTRAPOLATED)
