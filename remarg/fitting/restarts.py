"""Other starts for the effects' covariances, where one search may end below the highest maximum.

That happens in three ways. A covariate far from 0 leaves a narrow, curved ridge between the usual
start and the maximum. At a singular covariance some coordinates have no gradient, although the
likelihood could rise. And with a few unequal subjects a variance often has two maxima.

Each method takes a `Search`, and gives either that or a better one. A covariance is always on a
whitened design, as `likelihood.covariance` defines it, and is given by its matrix logarithm.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from remarg.backend import processes
from remarg.errors import FitError
from remarg.fitting.ascent import USUAL_GAIN
from remarg.fitting.convergence import approach
from remarg.fitting.search import FAR_STEPS, Search
from remarg.likelihood.covariance import Covariance, covariances
from remarg.likelihood.total import Total

_FEW = 60  # units; with more, a second maximum in their variance is too low to matter
_ILL_SCALED = 4.0  # the range of the logs of the whitened variances at which a start is poor
_SINGULAR = 6.0  # that range at which a maximum may be an artefact of the coordinates
_LOG_VARIANCES = (-6.0, -1.0, 3.0, 7.0)  # from far below a row's noise to far above it
_SAME_VARIANCE = 1.5  # on the log scale; so near a start would lead back to the same maximum
_ROUGH = 5.0  # how far below its maximum a rough ascent may end
_GAIN = 1e-4  # by which another maximum must be higher, so that it is not the same one again


def _spread(log: np.ndarray) -> float:
    """Return the log of a covariance's condition number."""
    return float(np.ptp(np.linalg.eigvalsh(log))) if np.isfinite(log).all() else 0.0


class _Start(NamedTuple):
    """A point, a guess at its root, and by how much a rough ascent from it may stop short."""

    z: np.ndarray
    root: np.ndarray
    shortfall: float

    def ascended(self, search: Search) -> Search | None:
        if other := search.branch(self.z, self.root):
            other.ascend(USUAL_GAIN, FAR_STEPS)
        return other


class Restarts:
    """The starts that a model's covariances call for, beside the usual one."""

    def __init__(self, total: Total, start: np.ndarray) -> None:
        parts = total.parts
        self._start, self._distributed = start, parts.distributed
        share = len(parts[0].subjects) / max(parts.people, 1)
        self._covariances = list(covariances(parts[0], total.space, start, _FEW * share))

    def _moved(self, search: Search, logs: Mapping[Covariance, np.ndarray]) -> _Start | None:
        """Return a search's point with some covariances given other logarithms."""
        z, root, size = search.point.z, search.objective.axes, search.objective.size
        if search.curvature.eigenvalues.size:
            root = np.diag(np.where(search.free, search.curvature.errors, size**-0.5))
        for covariance, log in logs.items():
            columns = covariance.coordinates(self._start)
            if not columns.any():
                return None
            z = covariance.solved(np.where(columns, self._start, z), columns, log)
            root[np.ix_(columns, columns)] = covariance.root(z, columns)
        return _Start(z, root, float(any(len(log) > 1 for log in logs.values())))

    def _starts(self, search: Search, moves: list[dict[Covariance, np.ndarray]]) -> list[_Start]:
        """Return a start for each move. All processes take those of the first."""
        starts = [start for logs in moves if logs and (start := self._moved(search, logs))]
        return processes.exchange(starts)[0] if self._distributed else starts

    def whitened(self, search: Search) -> Search:
        """Return a search from well-scaled covariances, in place of one from ill-scaled ones."""
        logs = {covariance: covariance.log(self._start) for covariance in self._covariances}
        identities = {each: 0 * log for each, log in logs.items() if _spread(log) > _ILL_SCALED}
        for start in self._starts(search, [identities]):
            # Independent effects cannot be whitened, and then the start is no better.
            other = start.ascended(search)
            if other and other.point.value > search.point.value - _ROUGH:
                return other
        return search

    def _moves(self, z: np.ndarray) -> Iterator[dict[Covariance, np.ndarray]]:
        """Yield other values for each single variance, and for each nearly singular matrix."""
        for covariance in self._covariances:
            log = covariance.log(z)
            if len(log) == 1:
                others = [v for v in _LOG_VARIANCES if abs(v - log.item()) > _SAME_VARIANCE]
                yield from ({covariance: np.array([[value]])} for value in others)
            elif _spread(log) > _SINGULAR or log.max() < -_SINGULAR:
                yield {covariance: covariance.widened(z)}

    def highest(self, search: Search, close: float) -> Search:
        """Return a search that has come `close` to a maximum, or another that ends higher."""
        for start in self._starts(search, list(self._moves(search.point.z))):
            other = start.ascended(search)
            if other and other.point.value + start.shortfall > search.point.value + _GAIN:
                with suppress(FitError):
                    approach(other, close)
                    height = search.objective(search.point.z, other.rule, search.point, False)
                    search = other if other.point.value > height.value + _GAIN else search
        return search
