"""A search in which each covariance matrix is the square of a symmetric one, on a whitened design.

It does not depend on how the model writes a covariance, nor on a covariate's origin and units, and
it meets a singular maximum as an inner one. `whitened_search` takes a `Search` and some
covariances, and returns a finished `Search` in the model's own coordinates.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from remarg.errors import FitError
from remarg.fitting.ascent import USUAL_GAIN
from remarg.fitting.convergence import NEAR, approach, finish
from remarg.fitting.curvature import Curvature, measure
from remarg.fitting.objective import Objective
from remarg.fitting.scaling_up import scaled_up
from remarg.fitting.search import LEVEL, NotFinite, Search
from remarg.integrate.rule import Rule
from remarg.likelihood.covariance import FEW_UNITS, Covariance
from remarg.likelihood.square_root import SquareRoot
from remarg.likelihood.total import Point

_STARTS = (0.7, 0.15, 3.0)  # whitened sds; all but the first only where units are few
_HIGHER = 0.01  # by which a later start must beat an earlier one: more than an ascent leaves
# Below the first of these the objective may be quartic in a root, which calls for short steps.
_SMALL_ROOT, _ROOT_STEP = 0.05, 0.002
_ZERO = 0.03  # standard errors; to set so small an eigenvalue to 0 costs at most 5e-4
_SHRINKAGES = (1.0, 0.1, 0.01, 0.001)  # of the ridge, at the end
# A coordinate is at a limit if it moves by this much, on a log or logit scale or else relative to
# itself, when the ridge takes another size and shape.
_RUNNING = 0.1
_OTHER_RIDGE = 3.0


class _Whitened(Objective):
    """An objective whose coordinates of some covariances are the triangles of their roots."""

    def __init__(self, own: Objective, roots: Sequence[SquareRoot]) -> None:
        super().__init__(own.total, own.reml)
        self.own, self.roots = own, roots
        of_roots = np.any([root.columns for root in roots], axis=0)
        self.bounded = own.bounded & ~of_roots
        self.longest_steps = np.where(of_roots, _ROOT_STEP, own.longest_steps)

    @property
    def has_hessian(self) -> bool:
        return False

    def quartic(self, z: np.ndarray) -> np.ndarray:
        found = super().quartic(z)
        for root in self.roots:
            found[root.columns] = np.linalg.svdvals(root.matrix(z[root.columns]))[-1] < _SMALL_ROOT
        return found

    def coordinates(self, w: np.ndarray) -> np.ndarray:
        """Return the model's own coordinates."""
        z = w.copy()
        for root in self.roots:
            z[root.columns] = root.solved(root.matrix(w[root.columns]))
        return z

    def slopes(self, w: np.ndarray) -> np.ndarray:
        """Return the derivative of `coordinates`."""
        slopes = np.eye(len(w))
        for root in self.roots:
            at = root.columns
            slopes[np.ix_(at, at)] = root.slopes(root.matrix(w[at]))
        return slopes

    def __call__(
        self, z: np.ndarray, rule: Rule, near: Point | None = None, gradient: bool = True
    ) -> Point:
        own = self.coordinates(z)
        if not np.isfinite(own).all():
            return Point.outside(z)
        point = self.own(own, rule, near, gradient)
        sloped = gradient and np.isfinite(point.value)
        slope = point.gradient @ self.slopes(z) if sloped else np.zeros_like(z)
        return replace(point, z=z, gradient=slope)


def _best_ascent(objective: _Whitened, first: Search) -> Search:
    """Ascend from multiples of the identity, with the other parameters as in `first`."""
    best, few = None, any(root.covariance.units <= FEW_UNITS for root in objective.roots)
    basis, rule = objective.axes, min(first.rule, first.working_rule, key=objective.rules.index)
    for sd in _STARTS if few else _STARTS[:1]:
        w = first.point.z.copy()
        for root in objective.roots:
            w[root.columns] = root.triangle(sd * np.eye(root.dim))
        if not np.isfinite((point := objective(w, rule)).value):
            continue
        if best is None:
            basis = measure(objective, rule, point, basis, rescale=True).root
        search = Search(objective, point, rule, basis)
        search.ascend(USUAL_GAIN)
        if best is None or search.point.value > best.point.value + _HIGHER:
            best = search
    if best is None:
        raise FitError("The model cannot state a covariance that is well scaled.")
    return best


def _singular_part(root: SquareRoot, search: Search) -> tuple[np.ndarray, np.ndarray]:
    """Return T with its ridge taken in, and the vectors whose eigenvalues are then set to 0.

    Those are the ones that are 0 but for the search's error.
    """
    values, vectors = np.linalg.eigh(root.matrix((search.point.z + search.step)[root.columns]))
    moves = np.array([root.matrix(column) for column in search.curvature.root[root.columns].T])
    errors = np.linalg.norm(np.einsum("ij,kil,lj->kj", vectors, moves, vectors), axis=0)
    zero = np.abs(values) < _ZERO * errors
    values = np.where(zero, 0, np.copysign(np.hypot(values, root.ridge), values))
    return (vectors * values) @ vectors.T, vectors[:, zero]


def _least_ridge(
    objective: _Whitened, search: Search, w: np.ndarray, singular: Sequence[SquareRoot]
) -> Point:
    """Shrink some ridges as far as the model has digits for, and return its verified point."""
    own, ridges = objective.own, [root.ridge for root in singular]
    best, kept = Point.outside(w), 1.0
    for share in _SHRINKAGES if singular else (1.0,):
        for root, ridge in zip(singular, ridges, strict=True):
            root.ridge = share * ridge
        if np.isfinite(z := objective.coordinates(w)).all():
            point = own(z, own.rules[-1], search.point)
            if point.value > best.value - LEVEL:
                best, kept = point, share
    for root, ridge in zip(singular, ridges, strict=True):
        root.ridge = kept * ridge
    if not np.isfinite(best.value):
        raise NotFinite(best)
    return best


def _in_own_coordinates(objective: _Whitened, search: Search) -> Search:
    """Return a finished search in the model's coordinates, with those at a limit held."""
    own, w, nulls = objective.own, search.point.z + search.step, {}
    for root in objective.roots:
        matrix, null = _singular_part(root, search)
        if null.size:
            w[root.columns], nulls[root] = root.triangle(matrix), null
    point = _least_ridge(objective, search, w, list(nulls))
    z, other = point.z, point.z.copy()
    basis = objective.slopes(w) @ search.curvature.root
    for root, null in nulls.items():
        uneven = _OTHER_RIDGE * root.ridge * null @ np.tril(np.ones((null.shape[1],) * 2))
        other[root.columns] = root.solved(root.matrix(w[root.columns]), uneven)
    running = np.abs(z - other) > _RUNNING * np.where(own.bounded, 1, np.abs(z))

    # An unbounded coordinate goes to 0 instead, where its error is that of its own curvature.
    vanishing, result = running & ~own.bounded, Search(own, point, own.rules[-1])
    apart = measure(own, search.working_rule, point, own.axes[:, vanishing], rescale=True).root
    basis = np.hstack([np.where(running[:, None], 0, basis), apart])
    held = np.where(running & own.bounded, np.where(point.z > 0, 1, -1), 0)
    result.at_boundary = held + search.at_boundary
    square = np.zeros((len(z), result.free.sum()))
    square[result.free] = np.linalg.qr(basis[result.free].T).R.T
    result.curvature, result.working_rule = Curvature(square), search.working_rule
    # What gradient is left points out of the support, or is rounding along a ridge.
    result.point, result.limits = replace(point, gradient=np.zeros_like(z)), search.limits
    return result


def _is_higher(first: Search, result: Search) -> bool:
    """Tell whether a search already stood above the maximum that the whitened one found."""
    if first.point.value < result.point.value - 1:
        return False
    verified = first.objective(first.point.z, result.rule, first.point, gradient=False)
    return verified.value > result.point.value + _HIGHER


def whitened_search(
    first: Search, covariances: Sequence[Covariance], sample: Search | None = None
) -> tuple[Search, bool]:
    """Return a search in the model's coordinates, and whether it is finished.

    If it is not, it stands at the best point that was met, and the usual steps can go on from there
    to a maximum, or to a refusal in the model's own terms.

    Parameters
    ----------
    sample
        A search of a subsample, on which to do most of the work.
    """
    roots = [SquareRoot(covariance, first.point.z) for covariance in covariances]
    objective, search = _Whitened(first.objective, roots), None
    try:
        search = _best_ascent(_Whitened((sample or first).objective, roots), sample or first)
        approach(search, NEAR)
        finish(search)
        if sample:
            if not search.free.all():
                raise FitError("The subsample has an estimate at a boundary.")
            search, finished = scaled_up(search, objective)
            if not finished:
                approach(search, NEAR)
                finish(search)
        result = _in_own_coordinates(objective, search)
    except FitError:
        other = search and first.branch(objective.coordinates(search.point.z))
        return other if other and other.point.value > first.point.value else first, False
    return (first, False) if _is_higher(first, result) else (result, True)
