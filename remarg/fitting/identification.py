"""Whether the objective falls away in every direction, as its curvature says that it should.

These functions take a `Search`. Where they find a flat direction, they either hold a coordinate on
its way to infinity, or raise a `FitError` that names the parameters which the data do not identify.
"""

import numpy as np

from remarg.errors import FitError
from remarg.fitting.boundary import WEAK, hold_at_limit
from remarg.fitting.curvature import TINY, measure
from remarg.fitting.search import CLOSE, MANY, Search

_MOST_INFLATION = 3e7  # its square is near 1 / epsilon, so the correlation matrix is singular
_INFLATED = 0.01  # of the largest inflation: the coordinates that share in that singularity
# Standard errors on a log or logit scale: one that leaves the whole support plausible, and so calls
# for a look at the limit, and one that no identified parameter has.
_WILD, _UNIDENTIFIED = 30.0, 300.0
_QUADRATIC = 0.2  # a flat direction would give a `misfit` near 1, so a smaller one rules it out
_NO_FALL = 0.02  # at two standard errors, where a quadratic would have fallen by 2
_MOST_BOUNDED_MOVE = 3  # on a log or logit scale; a longer move would cause a fall by itself
_STATIONARY = 0.05  # standard errors; farther from the optimum, one side may rise for that reason
_EXACT, _FINER = 1e-6, 0.2  # the distance from the optimum, and the steps, of a second measurement
# A coordinate is named if a flat direction moves it by this many of its own standard errors.
_ALONG_RIDGE, _ALONG_ASYMPTOTE, _ALONG_EIGENVECTOR = 0.5, 0.8, 0.3
_ASYMMETRY = 10  # discounts a one-sided error, since the cubic term that makes it is harmless


def _hold_or_refuse(search: Search, flat: np.ndarray) -> None:
    if not hold_at_limit(search, flat):
        # A scale whose log still has a slope so far out makes every other coordinate look flat.
        if (rising := search.runaway & (np.abs(search.point.gradient) > 1)).any():
            raise FitError(
                f"The likelihood has no maximum: it grows without bound in "
                f"{search.objective.describe(rising)}, as when the model fits some rows exactly. "
                "Simplify the model, or use fit_map with proper priors."
            )
        raise FitError(
            f"The data do not identify {search.objective.describe(flat)}: the likelihood is flat "
            "in some direction. Drop or fix a redundant parameter, or use fit_map with proper "
            "priors."
        )


def update_curvature(search: Search) -> None:
    """Measure the curvature at the search's point, holding coordinates until it is not singular."""
    root = search.curvature.root
    if search.unscaled:
        root = np.diag(np.maximum(search.curvature.conditional_errors, TINY))[:, search.free]
    search.curvature = measure(search.objective, search.rule, search.point, root, search.unscaled)
    search.unscaled = False
    if (inflation := search.curvature.inflation).max(initial=0) > _MOST_INFLATION:
        _hold_or_refuse(search, inflation > _INFLATED * inflation.max())
        update_curvature(search)


def hold_flat_coordinate(search: Search) -> bool:
    """Hold a coordinate on its way to infinity, if there is one; tell whether there was."""
    if hold_at_limit(search, search.bounded & (search.curvature.errors > _WILD)):
        return True
    if (flat := _flat_coordinates(search)) is not None:
        _hold_or_refuse(search, flat)
    return flat is not None


def _flat_coordinates(search: Search) -> np.ndarray | None:
    """Flag the coordinates of a direction whose measured curvature is an artefact, if any."""
    point, curvature, bounded = search.point, search.curvature, search.bounded
    root, errors = curvature.root, curvature.errors
    if not (suspects := _suspects(search)).any():
        return None
    for j in np.flatnonzero(suspects & ~bounded):
        way = root @ root[j] / errors[j]  # one standard error of j, and the others given it
        if np.abs(way[bounded]).max(initial=0) > _MOST_BOUNDED_MOVE:
            way = np.where(bounded, 0, way)
        ends = [search.at(point.z + t * way, gradient=False) for t in (-2, 2)]
        level = [end.value > point.value - _NO_FALL for end in ends]
        if all(level) and curvature.definite:
            return np.abs(way) > _ALONG_RIDGE * errors
        if sum(level) == 1 and search.distance < _STATIONARY:
            return np.abs(way) > _ALONG_ASYMPTOTE * errors
    if search.distance < CLOSE and curvature.definite:
        # A curved ridge has a curvature that comes only from the steps' length, or from the
        # distance to its crest. A true one stays the same when both shrink.
        search.newton(_EXACT)
        root = curvature.given(search.objective.quartic(search.point.z)).root
        ways = root @ np.linalg.qr(root[suspects].T).Q
        finer = measure(search.objective, search.rule, search.point, ways, fineness=_FINER)
        wild = bounded & (errors > _UNIDENTIFIED)
        if not finer.agrees(2) or wild.any():
            way = finer.root[:, 0 if finer.eigenvalues[0] <= 1 / 2 else -1]
            involved = np.abs(way) > _ALONG_EIGENVECTOR * np.maximum(errors, finer.errors)
            return (involved | wild) & (errors > 0)
    return None


def _suspects(search: Search) -> np.ndarray:
    """Flag the free coordinates along which the objective may be far from quadratic."""
    root, errors = search.curvature.root, search.curvature.errors
    if (gaps := _gradient_gaps(search, 1.0)) is None:
        return errors > 0
    if len(errors) < MANY:
        return (errors > 0) & (_largest(gaps) >= _QUADRATIC)
    # Each coordinate costs evaluations. A flat direction is mispredicted if it is one coordinate's,
    # and inflates the errors if it is shared.
    suspects = np.abs(gaps @ root.T).max(axis=0) > _QUADRATIC * errors
    suspects[np.argmax(search.curvature.inflation)] = True
    return suspects & (errors > 0)


def _gradient_gaps(search: Search, reach: float) -> np.ndarray | None:
    """Return the curvature's relative errors in the gradient, `reach` standard errors either way.

    They are along the root's columns. There are none unless the objective is well determined, and
    so can be taken to be quadratic.
    """
    root, errors = search.curvature.root, search.curvature.errors
    if not root.size or np.any(errors[search.bounded] > WEAK):
        return None
    # Every parameter moves, and by uneven amounts, so that errors do not cancel. The cosine turns
    # by the golden angle, and so never repeats.
    free = errors > 0
    turns = np.cos(2.4 * np.arange(free.sum()))
    # Many moves of one sign would add up to a long one, of an intercept for instance.
    signs = 1 if len(errors) < MANY else np.sign(turns)
    move = signs * (1 + 0.3 * turns) / errors[free] @ root[free]
    move *= np.sqrt(len(move)) / np.linalg.norm(move)
    behind, ahead = (search.at(search.point.z + t * root @ move) for t in (-reach, reach))
    if not np.isfinite(behind.value + ahead.value):
        return None
    here = search.point.gradient
    return np.array([behind.gradient - here, here - ahead.gradient]) @ root / reach - move


def _largest(gaps: np.ndarray) -> float:
    return float(np.abs(np.append(gaps.mean(axis=0), gaps / _ASYMMETRY)).max())


def misfit(search: Search, reach: float) -> float:
    """Return how wrongly the curvature predicts the gradient `reach` standard errors away.

    This costs two gradients, where a new curvature costs one for each parameter.
    """
    gaps = _gradient_gaps(search, reach)
    return np.inf if gaps is None else _largest(gaps)
