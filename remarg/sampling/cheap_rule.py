"""The cheapest rule on which the chains still sample the right posterior."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from remarg.integrate.rule import Rule, cheapest
from remarg.likelihood.total import Point, Total

# The sd over the posterior of the rule's error in the log likelihood. It bounds the shift of any
# posterior mean, in posterior sds.
AIMED, ALLOWED = 0.025, 0.05
_DISTANCES = (3.0, 4.5, 6.5, 10.0)  # from the centre of the draws, in sds
_SPENT = 12.0  # a point this far below the mode in log posterior is in no tail that is reported
_MOST_RAYS = 8  # each way


def _reference(total: Total) -> Rule:
    verified = total.rules[-1]
    return replace(verified, tol=max(verified.tol, 1e-4 if total.size < 1e4 else 0))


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
                point = total(centre + sign * distance * ray, _reference(total), mode, False)
                if not point.value > mode.value - _SPENT:
                    break
                yield distance, point


def choose(
    total: Total,
    points: np.ndarray,
    tails: Sequence[tuple[float, Point]],
    near: Point,
    first: int,
    bound: float,
) -> tuple[int, float]:
    """Return the first rule from `first` whose error hardly varies over the points, and its sd.

    In the tails the error may grow with the distance, at the rate that `ALLOWED` sets.
    """
    verified = len(total.rules) - 1
    if first == verified:
        return first, 0.0
    truths = [total(z, _reference(total), near, gradient=False) for z in points]
    if 2 * sum(np.isfinite(point.value) for point in truths) < len(truths):
        total.require(min(truths, key=lambda point: point.value))
    truths = [point for point in truths if np.isfinite(point.value)]
    spreads = {verified: 0.0}

    def is_good_enough(number: int) -> bool:
        def error(truth: Point) -> float:
            return total(truth.z, total.rules[number], near, False).value - truth.value

        if not np.isfinite(errors := list(map(error, truths))).all():
            return False
        spreads[number], offset = float(np.std(errors, ddof=1)), np.mean(errors)
        return spreads[number] < (bound if number == first else min(bound, AIMED)) and all(
            abs(error(truth) - offset) < ALLOWED * distance for distance, truth in tails
        )

    chosen = cheapest(range(first, verified + 1), is_good_enough)
    return chosen, spreads[chosen]
