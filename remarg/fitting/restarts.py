"""Other starts for the effects' covariances, where one search may end below the highest maximum.

That happens in three ways. A covariate far from 0 leaves a narrow, curved ridge between the usual
start and the maximum. At a singular covariance some coordinates have no gradient, although the
likelihood could rise. And with a few unequal subjects a variance often has two maxima.

Each method takes a `Search`, and gives either that or a better one. A covariance is always on a
whitened design, as `likelihood.covariance` defines it, and is given by its matrix logarithm.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from remarg.backend import processes
from remarg.errors import FitError
from remarg.fitting.ascent import USUAL_GAIN
from remarg.fitting.convergence import approach
from remarg.fitting.search import FAR_STEPS, Search
from remarg.likelihood.covariance import FEW_UNITS, Covariance, covariances
from remarg.likelihood.total import Point, Total

_ILL_SCALED = 6.0  # the range of the logs of the whitened variances at which a start is poor
_SINGULAR = 6.0  # that range at which a maximum may be an artefact of the coordinates
_LOG_VARIANCES = (-6.0, -3.5, -1.0, 1.5, 4.0, 7.0)  # from far below a row's noise to far above it
_SAME = 1.5  # on the log scale; so near a start would lead back to the same maximum
_ROUGH = 5.0  # how far below its maximum a rough ascent may end
_SHORTFALL = 1.0  # the same for one that is already near, but in a matrix's curved coordinates
_CONTENDING = 2.0  # a profile lower by more, and sloping back, shows no sign of another maximum
_GAIN = 1e-4  # by which another maximum must be higher, so that it is not the same one again


def _spread(log: np.ndarray) -> float:
    """Return the log of a covariance's condition number."""
    return float(np.ptp(np.linalg.eigvalsh(log))) if np.isfinite(log).all() else 0.0


def _is_near_singular(log: np.ndarray) -> bool:
    return _spread(log) > _SINGULAR or log.max() < -_SINGULAR


def _is_promising(point: Point, search: Search) -> bool:
    """Tell whether the profile at another variance may be near the top, or rises away from it."""
    top, root = search.point, search.curvature.root
    others = point.z == top.z
    step = others * (root @ (root.T @ (others * point.gradient)))
    slope, needed = step @ point.gradient, top.value - _CONTENDING - point.value
    if needed < 0 or point.gradient @ (point.z - top.z) > 0:
        return True
    if slope / 2 < needed:  # what a Newton step in the other coordinates is expected to gain
        return False
    # At a smaller variance they are better determined, so fit a parabola along that step. Its
    # height is doubled, since the step's direction is not the best either.
    bend = slope - (search.at(point.z + step, gradient=False).value - point.value)
    return not slope**2 / 2 < needed * bend


class Restarts:
    """The starts that a model's covariances call for, beside the usual one."""

    def __init__(self, total: Total, start: np.ndarray) -> None:
        parts = total.parts
        self._start, self._distributed = start, parts.distributed
        share = len(parts[0].subjects) / max(parts.people, 1)
        self._covariances = list(covariances(parts[0], total.space, start, FEW_UNITS * share))

    def awkward(self, z: np.ndarray) -> list[Covariance]:
        """Return the unrestricted covariances, if any is ill-scaled or nearly singular at `z`."""
        full = [c for c in self._covariances if not self._distributed and c.is_unrestricted]
        return full if any(_is_near_singular(c.log(z)) for c in full) else []

    def _agreed[T](self, value: T) -> T:
        """Return the first process's value, so that all evaluate the same points."""
        return processes.exchange(value)[0] if self._distributed else value

    def _root(self, search: Search, z: np.ndarray, moved: Sequence[Covariance]) -> np.ndarray:
        """Guess a root of the sampling covariance at a point where some covariances were moved."""
        root = search.objective.axes
        if search.curvature.eigenvalues.size:
            root = np.diag(np.where(search.free, search.curvature.errors, np.diag(root)))
        for covariance in moved:
            root[np.ix_(covariance.columns, covariance.columns)] = covariance.root(z)
        return root

    def whitened(self, search: Search) -> Search:
        """Return a search from well-scaled covariances, in place of one from ill-scaled ones."""
        z, moved = search.point.z, list[Covariance]()
        for covariance in self._covariances:
            if (
                _spread(log := covariance.log(self._start)) > _ILL_SCALED
                and covariance.columns.any()
            ):
                z, moved = covariance.solved(z, 0 * log), [*moved, covariance]
        start = self._agreed((z, self._root(search, z, moved)) if moved else None)
        if start and (other := search.branch(*start)):
            other.ascend(USUAL_GAIN, FAR_STEPS)
            # Independent effects cannot be whitened, and then the start is no better.
            return other if other.point.value > search.point.value - _ROUGH else search
        return search

    def _starts(self, search: Search) -> Iterator[tuple[np.ndarray, np.ndarray, bool]]:
        """Yield other values for each single variance, and for each nearly singular matrix.

        Each comes as a point, its root, and whether it is that of a matrix.
        """
        for covariance in self._covariances:
            log, others = covariance.log(search.point.z), []
            if len(log) == 1:
                others = [np.array([[v]]) for v in _LOG_VARIANCES if abs(v - log.item()) > _SAME]
            elif _is_near_singular(log):
                others = [covariance.widened(search.point.z)]
            for other in others if others and covariance.columns.any() else ():
                z = covariance.solved(search.point.z, other)
                yield z, self._root(search, z, [covariance]), len(log) > 1

    def highest(self, search: Search, close: float) -> Search:
        """Return a search that has come `close` to a maximum, or another that ends higher."""
        first = search
        for z, root, is_matrix in self._agreed(list(self._starts(first))):
            other = first.branch(z, root)
            if other is None or not (is_matrix or _is_promising(other.point, first)):
                continue
            other.ascend(USUAL_GAIN, FAR_STEPS)
            shortfall = _SHORTFALL if is_matrix else -_GAIN
            returned = np.all(np.abs(other.point.z - search.point.z) < search.curvature.errors / 2)
            if (is_matrix or not returned) and other.point.value > search.point.value - shortfall:
                with suppress(FitError):
                    approach(other, close)
                    height = search.objective(search.point.z, other.rule, search.point, False)
                    search = other if other.point.value > height.value + _GAIN else search
        return search
