"""The covariance of one factor's effects, in terms that do not depend on how the model is written.

Standardised effects x move the rows' linear predictors by A x. Where A = Z S, for a fixed design Z
and a root S of the covariance, take an orthonormal basis Q of Z's columns. Then Q'A A'Q, divided by
the number of rows, is the covariance of the effects on a whitened design. It is the same whatever
the origin and the units of a covariate, and however the parameters make up S.

`covariances` takes a bound model, and gives that matrix for each factor as a function of the
unconstrained parameters, which a fit can read and can solve for a new start.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy.optimize import least_squares

from remarg.frontend.sites import Aspect, Key
from remarg.ir.graph import Graph, Var
from remarg.ir.pytree import is_traced
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.parameters import Space, unremarkable
from remarg.proof.degree import degrees
from remarg.proof.grouping import Factor
from remarg.proof.units import Role

FEW_UNITS = 60  # with more, a second maximum in their variance is too low to matter
_SUBJECTS = 1000  # enough to whiten a design, which need not be exact
_MOST_EFFECTS = 8  # of one unit; past this, solving for a covariance costs more than a fit
_STEP = 1e-7  # of a difference; a covariate far from 0 makes a coordinate that sensitive
_SAME = 1e-6  # a relative difference between two values of A that rounding may explain
_MOST_CONDITION = 1e13  # past this, the columns of the design are collinear to within rounding
_LEAST_VARIANCE = 1e-300  # stands for 0 under a logarithm
_TRIAL_MOVE, _UNMOVED = 0.3, 1e-3  # of a coordinate, and of a covariance that it is no part of
_FIRST_STEP = 5.0  # of the solver; the logs are nearly linear in the coordinates, so it may be long
_SOLVER_LIMITS = {"gtol": 1e-7, "max_nfev": 30}  # the solution is only a start, and may not exist
_LEAST_SLOPE = 0.1  # bounds the move of a coordinate that hardly changes the covariance
# Widening adds this share of the largest eigenvalue, which is taken to be at least the second.
_RIDGE, _LEAST_NORM = 0.05, 0.2
Function = Callable[[np.ndarray], np.ndarray]


def _matrix_function(function: np.ufunc, matrix: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * function(values)) @ vectors.T


def sds_and_correlations(root: np.ndarray) -> np.ndarray:
    """Return the logs of a covariance's sds, and its partial correlations on Fisher's z scale."""
    if not np.isfinite(root).all():
        return np.full(len(root) * (len(root) + 1) // 2, np.inf)
    triangle = np.linalg.qr(root.T).R.T
    triangle = triangle * np.where(np.diag(triangle) < 0, -1, 1)
    # Entry (i, j) is the sd of effect i given the first j effects.
    rest = np.sqrt(np.cumsum(triangle[:, ::-1] ** 2, axis=1)[:, ::-1]) + _LEAST_VARIANCE
    i, j = np.tril_indices(len(root), -1)
    return np.append(np.log(rest[:, 0]), np.arcsinh(triangle[i, j] / rest[i, j + 1]))


def _slopes(function: Function, z: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Return a function's derivative along each of some axes, with 0 where it is not finite."""
    changes = [np.ravel(function(z + _STEP * a) - function(z - _STEP * a)) for a in axes]
    return np.nan_to_num(np.transpose(changes) / (2 * _STEP), posinf=0, neginf=0)


def _predictors(graph: Graph, sources: list[Var], terms: list[Var]) -> list[Var]:
    """Return the linear functions of the sources that go into the terms' nonlinear steps."""
    degree = degrees(graph, sources)
    steps = [op for op in graph.needed(terms, sources) if op.name not in ("add", "sub")]
    curved = [op for op in steps if degree.get(op.outputs[0], 0) > 1]
    return list(dict.fromkeys(var for op in curved for var in op.inputs if degree.get(var) == 1))


def effect_coordinates(part: BoundModel, names: Iterable[str]) -> dict[Key, Var]:
    """Return the continuous coordinates over which some effects are integrated."""
    found = part.traced.select(Aspect.REAL, names)
    return {(Aspect.REAL, name): var for name, var in found.items()}


@dataclass(frozen=True, eq=False)
class Covariance:
    """The whitened covariance as a function of the unconstrained parameters.

    Attributes
    ----------
    units
        How many the factor has.
    loadings
        Gives A.
    q, r
        The factors Q and R of A at the start, each over the square root of the number of rows.
    candidates
        The coordinates that reach the likelihood only through the linear predictors.
    """

    units: int
    loadings: Function
    q: np.ndarray
    r: np.ndarray
    start: np.ndarray
    candidates: np.ndarray

    def log(self, z: np.ndarray) -> np.ndarray:
        """Return the matrix logarithm of the whitened covariance."""
        root = self.q.T @ self.loadings(z)
        if not np.isfinite(root).all():
            return np.full(root.shape, np.inf)
        vectors, values, _ = np.linalg.svd(root)
        return (vectors * 2 * np.log(np.maximum(values, np.sqrt(_LEAST_VARIANCE)))) @ vectors.T

    @cached_property
    def columns(self) -> np.ndarray:
        """Which coordinates move the covariance, and not just the mean."""
        found, identity = self.candidates.copy(), np.eye(len(self.r))
        roots = map(self.own_root, self.start + _TRIAL_MOVE * np.eye(len(found))[found])
        found[self.candidates] = [not np.allclose(a @ a.T, identity, atol=_UNMOVED) for a in roots]
        return found

    @property
    def is_unrestricted(self) -> bool:
        """Whether it is a matrix, with a coordinate for each of its distinct entries."""
        return len(self.r) > 1 and self.columns.sum() == len(self.r) * (len(self.r) + 1) // 2

    def own_root(self, z: np.ndarray) -> np.ndarray:
        """Return a root of the covariance on the model's own design, relative to the start's."""
        return np.linalg.solve(self.r, self.q.T @ self.loadings(z))

    def solved(self, z: np.ndarray, log: np.ndarray) -> np.ndarray:
        """Return a point at which the covariance has this logarithm, as nearly as it can."""
        # In the model's own terms the parameters act almost linearly. In whitened ones they would
        # have to follow the narrow ridge that this is meant to avoid.
        z, axes = np.where(self.columns, self.start, z), np.eye(len(z))[self.columns]
        root = np.linalg.solve(self.r, _matrix_function(np.exp, log / 2))

        def misfit(z: np.ndarray) -> np.ndarray:
            return sds_and_correlations(self.own_root(z)) - sds_and_correlations(root)

        found = least_squares(
            lambda step: misfit(z + step @ axes),
            np.zeros(len(axes)),
            lambda step: _slopes(misfit, z + step @ axes, axes),
            x_scale=_FIRST_STEP,
            **_SOLVER_LIMITS,
        )
        return z + found.x @ axes

    def root(self, z: np.ndarray) -> np.ndarray:
        """Guess a root of the sampling covariance of its coordinates.

        Each column changes the logarithm by 1 / sqrt(units), which is about its standard error.
        """
        _, values, vectors = np.linalg.svd(_slopes(self.log, z, np.eye(len(z))[self.columns]))
        values = np.pad(values, (0, len(vectors) - len(values)))
        return vectors.T / np.maximum(values, _LEAST_SLOPE) / np.sqrt(self.units)

    def widened(self, z: np.ndarray) -> np.ndarray:
        """Return the logarithm of a covariance near this one, but well away from singular."""
        covariance = _matrix_function(np.exp, self.log(z))
        ridge = _RIDGE * max(float(np.linalg.norm(covariance, 2)), _LEAST_NORM)
        return _matrix_function(np.log, covariance + ridge * np.eye(len(covariance)))


def _covariance(part: BoundModel, space: Space, factor: Factor, z: np.ndarray) -> Covariance | None:
    """Return None unless the parameters set a covariance of effects on a fixed design."""
    table = part.integrals.subsample(_SUBJECTS)
    traced, graph, effects = table.traced, table.graph, effect_coordinates(part, factor.sites)
    steps = list(table.unit_steps(factor.sites))
    terms = [table.terms[i].var for i in table.numbers([Role.DATA]) if table.terms[i].units]
    outputs = _predictors(graph, list(effects.values()), terms)
    if not outputs or not 0 < len(steps) <= _MOST_EFFECTS:
        return None
    predictors = table.function(effects, dict(enumerate(outputs)))
    points = [{key: 0 * step for key, step in steps[0].items()}, *steps]

    def loadings(z: Any) -> Any:
        xp, run = (jnp, predictors) if is_traced(z) else (np, predictors.on_host)
        params = space.params(z)
        found = [run({**params, **point}).values() for point in points]
        origin, *moved = (xp.concatenate([a.ravel() for a in arrays]) for arrays in found)
        return xp.stack(moved, axis=1) - origin[:, None]

    # A residual sd scales the predictors too, but is also used apart from them.
    observed = [table.terms[i].var for i in table.numbers([Role.DATA])]
    apart = {var for op in part.table.graph.needed(observed, outputs) for var in op.inputs}
    candidates = np.array([traced.vars[Aspect.VALUE, n] not in apart for n in space.sites], bool)
    here, there = loadings(z), loadings(z + candidates * unremarkable(len(z)))
    if not np.isfinite(here + there).all() or np.allclose(here, there, rtol=_SAME, atol=0):
        return None
    q, r = np.linalg.qr(here)
    same_design = np.linalg.norm(there - q @ (q.T @ there)) < _SAME * np.linalg.norm(there)
    if not same_design or len(here) < len(steps) or np.linalg.cond(r) > _MOST_CONDITION:
        return None
    scale = np.sqrt(len(q))
    return Covariance(factor.size, loadings, q / scale, r / scale, z, candidates)


def covariances(
    part: BoundModel, space: Space, z: np.ndarray, few: float = np.inf
) -> Iterator[Covariance]:
    """Yield the covariance of each factor that has several effects, or at most `few` units."""
    for factor in part.table.grouping.factors if part.integrals.integrators else ():
        wanted = factor.size <= few or len(list(part.table.unit_steps(factor.sites))) > 1
        if wanted and (found := _covariance(part, space, factor, z)):
            yield found
