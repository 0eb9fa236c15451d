"""Spikes: points at which a likelihood grows without bound, as one state's sd goes to 0.

A mixture or a hidden Markov model has one wherever a state can fit some rows exactly. The estimate
is then the highest local maximum that is no spike (Hathaway, 1985, Annals of Statistics 13).
`highest_proper` takes rough searches, and finishes them in turn until one ends at such a maximum.
"""

import warnings
from collections.abc import Callable, Sequence

import numpy as np

from remarg.errors import FitError
from remarg.fitting.search import Search

# On the log scale: where a scale is suspect, and where it is at the rounding of numbers near 1.
_SMALL, _ROUNDING = -7.0, -30.0
# A row that is fitted exactly loses 1 for each unit that the log of its sd rises. At a true
# boundary the likelihood is level instead.
_STRIDE, _FALL = 3.0, 1.5


def _steep(search: Search) -> np.ndarray:
    """Flag the scales that are near 0, and on which the objective depends as it does at a spike."""
    point = search.point
    found = search.bounded & (point.z < _SMALL)
    # A coordinate that goes to a limit with others is steep by itself, though its profile is level.
    # A spike's profile levels off too, but only where rounding ends it.
    limits = list(search.limits)
    found[limits] &= point.z[limits] < _ROUNDING
    for j in np.flatnonzero(found):
        wider = search.at(point.z + _STRIDE * (np.arange(len(found)) == j), gradient=False)
        found[j] = wider.value < point.value - _FALL
    return found


def highest_proper(searches: Sequence[Search], finished: Callable[[Search], Search]) -> Search:
    """Finish the first search or, if it runs into a spike, the best other that does not."""
    first, *others = searches
    spiked = np.zeros(len(first.point.z), bool)
    for search in [first, *sorted(others, key=lambda other: -other.point.value)]:
        try:
            search = finished(search)
        except FitError:
            if not (spiked.any() or (spiked := _steep(search)).any()):
                raise
            continue
        suspects = ~search.free | (search.point.z < _ROUNDING)
        if suspects.any() and (found := _steep(search) & suspects).any():
            spiked = spiked if spiked.any() else found
            continue
        if spiked.any():
            warnings.warn(
                f"The likelihood grows without bound in {first.objective.describe(spiked)}, where "
                "the model fits some rows exactly. The fit is the highest other maximum found.",
                stacklevel=2,
            )
        return search
    raise FitError(
        f"The likelihood has no maximum: it grows without bound in "
        f"{first.objective.describe(spiked)}, as when the model fits some rows exactly. Simplify "
        "the model, or use fit_map with proper priors."
    )
