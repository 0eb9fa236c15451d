"""Other starts for the effects' covariances, where one climb may end below the highest maximum.

That happens in three ways. A covariate far from 0 leaves a narrow, curved ridge between the usual
start and the maximum. At a singular covariance some coordinates have no gradient, although the
likelihood could rise. And with a few unequal subjects a variance often has two maxima.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from remarg.errors import FitError
from remarg.inference.covariance import Covariance, covariances
from remarg.inference.search import Failed, Search
from remarg.inference.space import Space
from remarg.likelihood.part import Part

_FEW = 60  # units; with more, a second maximum in their variance is too low to matter
_ILL_SCALED = 4.0  # the range of the logs of the whitened variances at which a start is poor
_SINGULAR = 6.0  # that range at which a maximum may be an artefact of the coordinates
_LOG_VARIANCES = (-6.0, -1.0, 3.0, 7.0)  # in units of a row's noise
_ROUGH = 5.0  # how far below its maximum a rough climb may end
_GAIN = 1e-4  # by which another climb must be higher


def _spread(log: np.ndarray) -> float:
    return float(np.ptp(np.linalg.eigvalsh(log))) if np.isfinite(log).all() else 0.0


class Restarts:
    """The starts that a model's covariances call for, beside the usual one."""

    def __init__(self, part: Part, space: Space, start: np.ndarray) -> None:
        self._start = start
        self._factors = list(covariances(part, space, start, _FEW))

    def _from(self, search: Search, targets: list[tuple[Covariance, np.ndarray]]) -> Search | None:
        """Return a rough climb from a search's point, with some covariances put elsewhere."""
        z, size = search.point.z, search.objective.size
        basis = np.eye(len(z)) / np.sqrt(size)
        if search.metric.bends.size:
            basis = np.diag(np.where(search.pinned, size**-0.5, search.metric.errors))
        for covariance, log in targets:
            columns = covariance.coordinates(self._start)
            if not columns.any():
                return None
            z = covariance.solved(np.where(columns, self._start, z), columns, log)
            basis[np.ix_(columns, columns)] = covariance.axes(z, columns) / np.sqrt(
                covariance.factor.size
            )
        point = search.objective(z, search.effort)
        if not np.isfinite(point.value):
            return None
        other = Search(search.problem, point, search.rung, basis)
        other.ascend(1e-3, most=60)
        return other

    def whitened(self, search: Search) -> Search:
        """Return a climb from well-scaled covariances, in place of one from ill-scaled ones."""
        logs = [(covariance, covariance.log(self._start)) for covariance in self._factors]
        targets = [(covariance, 0 * log) for covariance, log in logs if _spread(log) > _ILL_SCALED]
        other = self._from(search, targets) if targets else None
        # Independent effects cannot be whitened, and then the start is no better.
        return other if other and other.point.value > search.point.value - _ROUGH else search

    def _targets(self, z: np.ndarray) -> Iterator[tuple[Covariance, np.ndarray]]:
        for covariance in self._factors:
            log = covariance.log(z)
            if len(log) > 1:
                if _spread(log) > _SINGULAR or log.max() < -_SINGULAR:
                    yield covariance, covariance.widened(z)
            else:
                others = [value for value in _LOG_VARIANCES if abs(value - log.item()) > 1.5]
                yield from ((covariance, np.array([[value]])) for value in others)

    def highest(self, search: Search, close: float) -> Search:
        """Return a search that has come `close` to a maximum, or another that ends higher."""
        for target in list(self._targets(search.point.z)):
            other = self._from(search, [target])
            several = len(target[1]) > 1  # then a rough climb may stop well short
            if other is not None and other.point.value > search.point.value + _GAIN - several:
                with suppress(FitError, Failed):
                    other.approach(close)
                    height = search.objective(search.point.z, other.effort, search.point, False)
                    search = other if other.point.value > height.value + _GAIN else search
        return search
