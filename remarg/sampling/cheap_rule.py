"""The cheapest rule on which the chains still sample the right posterior.

It takes points that stand for the posterior and its tails, and gives the first rule whose error is
nearly constant over them. A constant error changes only the normalising constant.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from remarg.integrate.rule import Rule, cheapest
from remarg.likelihood.total import Point, Total

# The sd over the posterior of the rule's error in the log likelihood. It bounds the shift of any
# posterior mean, in posterior sds. Aiming lower makes it rare that a run must be repeated.
AIMED, ALLOWED = 0.025, 0.05
_DISTANCES = (3.0, 4.5, 6.5, 10.0)  # from the centre of the draws, in sds
_NEGLIGIBLE = 12.0  # a point this far below the mode in log posterior is in no reported tail
_MOST_RAYS = 8  # each way, since every point on one costs a verified evaluation
# Below this many subjects, the errors of a reference with this tolerance add up to too little to
# matter beside those bounds.
_FEW_SUBJECTS, _REFERENCE_TOL = 1e4, 1e-4


def _reference(total: Total, z: np.ndarray, near: Point) -> Point:
    """Return the verified value with which a cheap rule's is compared."""
    verified = total.rules[-1]
    tol = max(verified.tol, _REFERENCE_TOL if total.size < _FEW_SUBJECTS else 0)
    return total(z, replace(verified, tol=tol), near, gradient=False)


def tail_points(
    total: Total, centre: np.ndarray, root: np.ndarray, mode: Point
) -> Iterator[tuple[float, Point]]:
    """Yield verified points past the draws, with their distances, where the integrand needs it.

    A rule that misses a second mode of the integrand lowers the posterior wherever that mode
    matters. The chains then stay away, so a check at their own draws would find nothing.
    """
    if total.sees_all_mass:
        return
    scales_first = np.argsort(~total.space.bounded(total.parts[0]), kind="stable")
    for j in scales_first[:_MOST_RAYS]:
        ray = root @ root[j] / np.linalg.norm(root[j])  # coordinate j, and the others given it
        for sign in (-1, 1):
            for distance in _DISTANCES:
                point = _reference(total, centre + sign * distance * ray, mode)
                if not point.value > mode.value - _NEGLIGIBLE:
                    break
                yield distance, point


def choose(
    total: Total,
    points: np.ndarray,
    tails: Sequence[tuple[float, Point]],
    near: Point,
    first: Rule,
    bound: float,
) -> tuple[Rule, float]:
    """Return the first rule from `first` whose error hardly varies over the points, and its sd.

    That sd must be below `bound` for `first`, and below `AIMED` for any other rule. In the tails
    the error may grow with the distance, at the rate that `ALLOWED` sets.
    """
    if first == total.rules[-1]:
        return first, 0.0
    truths = [_reference(total, z, near) for z in points]
    finite = [point for point in truths if np.isfinite(point.value)]
    if 2 * len(finite) < len(truths):
        total.require(min(truths, key=lambda point: point.value))
    sds = {total.rules[-1]: 0.0}

    def is_good_enough(rule: Rule) -> bool:
        def error(truth: Point) -> float:
            return total(truth.z, rule, near, gradient=False).value - truth.value

        if not np.isfinite(errors := list(map(error, finite))).all():
            return False
        sds[rule], offset = float(np.std(errors, ddof=1)), np.mean(errors)
        return sds[rule] < (bound if rule == first else AIMED) and all(
            abs(error(truth) - offset) < ALLOWED * distance for distance, truth in tails
        )

    chosen = cheapest(total.rules[total.rules.index(first) :], is_good_enough)
    return chosen, sds[chosen]
