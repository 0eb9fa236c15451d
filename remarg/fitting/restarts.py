"""Other starts for the effects' covariances, where one climb may end below the highest maximum.

That happens in three ways. A covariate far from 0 leaves a narrow, curved ridge between the usual
start and the maximum. At a singular covariance some coordinates have no gradient, although the
likelihood could rise. And with a few unequal subjects a variance often has two maxima.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from remarg.backend import processes
from remarg.errors import FitError
from remarg.fitting.search import Failed, Search
from remarg.likelihood.covariance import Covariance, covariances
from remarg.likelihood.parameters import Space
from remarg.likelihood.parts import Parts

_FEW = 60  # units; with more, a second maximum in their variance is too low to matter
_ILL_SCALED = 4.0  # the range of the logs of the whitened variances at which a start is poor
_SINGULAR = 6.0  # that range at which a maximum may be an artefact of the coordinates
_LOG_VARIANCES = (-6.0, -1.0, 3.0, 7.0)  # in units of a row's noise
_ROUGH = 5.0  # how far below its maximum a rough climb may end
_GAIN = 1e-4  # by which another climb must be higher
Target = tuple[Covariance, np.ndarray]  # and the matrix logarithm that it is to have


def _spread(log: np.ndarray) -> float:
    return float(np.ptp(np.linalg.eigvalsh(log))) if np.isfinite(log).all() else 0.0


class _Start(NamedTuple):
    """A point with a guess at its metric, and by how much a rough climb from it may stop short."""

    z: np.ndarray
    basis: np.ndarray
    shortfall: float


def _climb(search: Search, start: _Start) -> Search | None:
    point = search.objective(start.z, search.rule)
    if not np.isfinite(point.value):
        return None
    other = Search(search.problem, point, search.rung, start.basis)
    other.ascend(1e-3, most=60)
    return other


class Restarts:
    """The starts that a model's covariances call for, beside the usual one."""

    def __init__(self, parts: Parts, space: Space, start: np.ndarray) -> None:
        self._start, self._distributed = start, parts.distributed
        share = len(parts[0].subjects) / max(parts.people, 1)
        self._factors = list(covariances(parts[0], space, start, _FEW * share))

    def _moved(self, search: Search, targets: list[Target]) -> _Start | None:
        """Return a search's point with some covariances put elsewhere."""
        z, size = search.point.z, search.objective.size
        basis = np.eye(len(z)) / np.sqrt(size)
        if search.metric.bends.size:
            basis = np.diag(np.where(search.pinned, size**-0.5, search.metric.errors))
        for covariance, log in targets:
            columns = covariance.coordinates(self._start)
            if not columns.any():
                return None
            z = covariance.solved(np.where(columns, self._start, z), columns, log)
            axes = covariance.axes(z, columns)
            basis[np.ix_(columns, columns)] = axes / np.sqrt(covariance.factor.size)
        return _Start(z, basis, float(any(len(log) > 1 for _, log in targets)))

    def _starts(self, search: Search, groups: list[list[Target]]) -> list[_Start]:
        """Return a start for each group of targets. All processes take those of the first."""
        starts = [start for group in groups if group and (start := self._moved(search, group))]
        return processes.exchange(starts)[0] if self._distributed else starts

    def whitened(self, search: Search) -> Search:
        """Return a climb from well-scaled covariances, in place of one from ill-scaled ones."""
        logs = [(covariance, covariance.log(self._start)) for covariance in self._factors]
        targets = [(covariance, 0 * log) for covariance, log in logs if _spread(log) > _ILL_SCALED]
        for start in self._starts(search, [targets]):
            # Independent effects cannot be whitened, and then the start is no better.
            if (other := _climb(search, start)) and other.point.value > search.point.value - _ROUGH:
                return other
        return search

    def _targets(self, z: np.ndarray) -> Iterator[Target]:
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
        for start in self._starts(search, [[target] for target in self._targets(search.point.z)]):
            other = _climb(search, start)
            if other and other.point.value + start.shortfall > search.point.value + _GAIN:
                with suppress(FitError, Failed):
                    other.approach(close)
                    height = search.objective(search.point.z, other.rule, search.point, False)
                    search = other if other.point.value > height.value + _GAIN else search
        return search
