"""The covariance of one factor's effects, in terms that do not depend on how the model is written.

Standardised effects x move the rows' linear predictors by A x. Where A = Z S, for a fixed design Z
and a root S of the covariance, take an orthonormal basis Q of Z's columns. Then Q'A A'Q, divided by
the number of rows, is the covariance of the effects on a whitened design. It is the same whatever
the origin and the units of a covariate, and however the parameters make up S.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import least_squares

from remarg.backend.function import Function, extract
from remarg.frontend.sites import Aspect, Key
from remarg.ir.graph import Graph, Var
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.parameters import Space, unremarkable
from remarg.proof.degree import degrees
from remarg.proof.grouping import Factor

_MOST_EFFECTS = 8  # of one unit; past this, solving for a covariance costs more than a fit
_STEP = 1e-7  # of a difference; a covariate far from 0 makes a coordinate that sensitive


def _matrix_function(function: np.ufunc, matrix: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * function(values)) @ vectors.T


def _sds_and_correlations(root: np.ndarray) -> np.ndarray:
    """Return the logs of a covariance's sds, and its partial correlations on Fisher's z scale."""
    if not np.isfinite(root).all():
        return np.full(len(root) * (len(root) + 1) // 2, np.inf)
    triangle = np.linalg.qr(root.T).R.T
    triangle = triangle * np.where(np.diag(triangle) < 0, -1, 1)
    rest = np.sqrt(np.cumsum(triangle[:, ::-1] ** 2, axis=1)[:, ::-1]) + 1e-300
    i, j = np.tril_indices(len(root), -1)
    return np.append(np.log(rest[:, 0]), np.arcsinh(triangle[i, j] / rest[i, j + 1]))


def _slopes(
    function: Callable[[np.ndarray], np.ndarray], z: np.ndarray, axes: np.ndarray
) -> np.ndarray:
    changes = [np.ravel(function(z + _STEP * a) - function(z - _STEP * a)) for a in axes]
    return np.nan_to_num(np.transpose(changes) / (2 * _STEP), posinf=0, neginf=0)


def _predictors(graph: Graph, sources: list[Var], terms: list[Var]) -> list[Var]:
    """Return the linear functions of the sources that go into the terms' nonlinear steps."""
    degree = degrees(graph, sources)
    curved = [op for op in graph.needed(terms, sources) if degree.get(op.outputs[0], 0) > 1]
    return list(dict.fromkeys(var for op in curved for var in op.inputs if degree.get(var) == 1))


@dataclass(frozen=True)
class Covariance:
    """The whitened covariance as a function of the unconstrained parameters.

    Attributes
    ----------
    steps
        For each coordinate of a unit's effects, the sources with that one at 1 and the rest at 0.
    basis, triangle
        The factors Q and R of A at the start, each over the root of the number of rows.
    moving
        The parameters' coordinates that make up the covariance.
    """

    factor: Factor
    space: Space
    predictors: Function
    steps: list[dict[Key, np.ndarray]]
    basis: np.ndarray
    triangle: np.ndarray
    moving: np.ndarray

    @classmethod
    def of(
        cls, part: BoundModel, space: Space, factor: Factor, z: np.ndarray
    ) -> "Covariance | None":
        """Return None unless the parameters set a covariance of effects on a fixed design."""
        traced, graph = part.traced, part.traced.graph
        marks = {
            (Aspect.REAL, name): var
            for name, var in traced.select(Aspect.REAL, factor.sites).items()
        }
        steps = list(part.table.unit_steps(factor.sites))
        terms = [part.table.terms[i].var for i in part.rows.owners]
        outputs = _predictors(graph, list(marks.values()), terms)
        free = traced.select(Aspect.FREE, space.names)
        if not outputs or not 0 < len(steps) <= _MOST_EFFECTS:
            return None
        # A residual sd scales the predictors too, but is also used apart from them.
        apart = {var for op in graph.needed(terms, outputs) for var in op.inputs}
        own = [name for name in space.names if traced.vars[Aspect.VALUE, name] not in apart]
        function = extract(graph, {**free, **marks}, dict(enumerate(outputs)), free.values())
        found = cls(
            factor, space, function, steps, np.zeros(0), np.zeros(0), np.isin(space.sites, own)
        )
        moved = z + found.moving * unremarkable(len(z))
        here, there = found._loadings(z), found._loadings(moved)
        if not np.isfinite(here + there).all() or np.allclose(here, there, rtol=1e-6, atol=0):
            return None
        basis, triangle = np.linalg.qr(here)
        spanned = np.linalg.norm(there - basis @ (basis.T @ there)) < 1e-6 * np.linalg.norm(there)
        if not spanned or len(here) < len(steps) or np.linalg.cond(triangle) > 1e13:
            return None
        size = np.sqrt(len(basis))
        return replace(found, basis=basis / size, triangle=triangle / size)

    def _loadings(self, z: np.ndarray) -> np.ndarray:
        def at(point: dict[Key, np.ndarray]) -> np.ndarray:
            found = self.predictors.on_host({**self.space.split(z), **point})
            return np.concatenate([array.ravel() for array in found.values()])

        origin = at({key: 0 * step for key, step in self.steps[0].items()})
        return np.stack([at(step) - origin for step in self.steps], axis=1)

    def log(self, z: np.ndarray) -> np.ndarray:
        """Return the matrix logarithm of the whitened covariance."""
        root = self.basis.T @ self._loadings(z)
        if not np.isfinite(root).all():
            return np.full(root.shape, np.inf)
        vectors, values, _ = np.linalg.svd(root)
        return (vectors * 2 * np.log(np.maximum(values, 1e-150))) @ vectors.T

    def coordinates(self, z: np.ndarray) -> np.ndarray:
        """Tell which coordinates move the covariance, and not just the mean."""
        moved = [self.log(z + 0.3 * axis) for axis in np.eye(len(z))[self.moving]]
        found = self.moving.copy()
        found[self.moving] = [not np.allclose(log, self.log(z), atol=1e-3) for log in moved]
        return found

    def solved(self, z: np.ndarray, columns: np.ndarray, log: np.ndarray) -> np.ndarray:
        """Move some coordinates until the covariance has this logarithm, as nearly as it can."""
        # In the model's own terms the parameters act almost linearly. In whitened ones they would
        # have to follow the narrow ridge that this is meant to avoid.
        axes = np.eye(len(z))[columns]
        root = np.linalg.solve(self.triangle, _matrix_function(np.exp, log / 2))

        def misfit(z: np.ndarray) -> np.ndarray:
            own = np.linalg.solve(self.triangle, self.basis.T @ self._loadings(z))
            return _sds_and_correlations(own) - _sds_and_correlations(root)

        found = least_squares(
            lambda step: misfit(z + step @ axes),
            np.zeros(len(axes)),
            lambda step: _slopes(misfit, z + step @ axes, axes),
            gtol=1e-7,
            max_nfev=30,
        )
        return z + found.x @ axes

    def axes(self, z: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return moves of some coordinates that each change the log of the covariance by 1."""
        _, values, vectors = np.linalg.svd(_slopes(self.log, z, np.eye(len(z))[columns]))
        values = np.pad(values, (0, len(vectors) - len(values)))
        return vectors.T / np.maximum(values, 0.1)

    def widened(self, z: np.ndarray) -> np.ndarray:
        """Return the logarithm of a covariance near this one, but well away from singular."""
        covariance = _matrix_function(np.exp, self.log(z))
        floor = 0.05 * max(float(np.linalg.norm(covariance, 2)), 0.2)
        return _matrix_function(np.log, covariance + floor * np.eye(len(covariance)))


def covariances(
    part: BoundModel, space: Space, z: np.ndarray, few: float = np.inf
) -> Iterator[Covariance]:
    """Yield the covariance of each factor that has several effects, or at most `few` units."""
    for factor in part.table.grouping.factors if part.integrals.marginal.integrators else ():
        wanted = factor.size <= few or len(list(part.table.unit_steps(factor.sites))) > 1
        if wanted and (found := Covariance.of(part, space, factor, z)) is not None:
            yield found
