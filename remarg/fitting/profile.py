"""Profile-likelihood intervals: from a `Fit` to a table of limits.

A row of a summary, such as a correlation, need not be a coordinate, so it cannot simply be fixed.
A quadratic penalty pulls it towards a goal instead. However weak the penalty, the penalised maximum
is also the maximum among points with the same value of the row, and so lies on the row's profile.
The goal is moved until the signed root of the deviance there equals the normal quantile.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from remarg.backend.progress import progress
from remarg.errors import FitError, StructureError
from remarg.fitting.ascent import FINE_GAIN, ascend
from remarg.fitting.curvature import shortened
from remarg.fitting.estimates import Function, jacobian
from remarg.fitting.maximum import objective_of, require_no_higher
from remarg.fitting.result import Fit, quantile, require_fit
from remarg.fitting.wald import named_entries
from remarg.likelihood.noted_table import NotedTable
from remarg.likelihood.total import Point

_STIFFNESS = 3.0  # of the penalty, relative to the likelihood's curvature; more is ill-conditioned
_CLOSE = 1e-3  # on the scale of the signed root of the deviance
_ROUNDS = 30  # by then the goal has moved so far that a limit not yet met is infinite
_INWARD_STEP, _INWARD_STEPS = 0.7, 60  # off a boundary: each step doubles a scale
_SLOPING = 0.2  # the fall in log likelihood at which a coordinate has a slope to follow
_BOUNDARY_ERROR = 0.5  # stands in for the standard error that such a coordinate lacks
_FAR, _INFINITE = 4, 800  # on a log or logit scale: near a bound, and where exp underflows
_AT_BOUND, _BLOCKED = 0.01, 30  # standard errors: from a bound, and from a goal beyond that bound
_MOST_GROWTH, _GROWTH_ROUNDS = 4, 10  # of the pull in a round; its least growth rises by 1 in these
_LEAST_SHARE = 0.02  # of a bracket that each step of false position must remove


class _Profiler:
    """Finds the limits of quantities, each of which is a function in units of its own error."""

    def __init__(self, fit: Fit) -> None:
        estimates = fit.estimates
        objective = objective_of(fit.likelihood, estimates.space, fit.method, fit.reml)
        self._objective, self._size = partial(objective, rule=fit.working_rule), objective.size
        self._bounded, self._signs = objective.bounded, estimates.at_boundary
        held = _BOUNDARY_ERROR * np.eye(fit.df)[:, self._signs != 0]
        self._root = np.hstack([shortened(estimates.root, self._bounded, 1), held])
        self._top = self._objective(estimates.z)
        self.start = np.array([self._off_boundary(j) for j in range(fit.df)])

    def _off_boundary(self, j: int) -> float:
        """Return a coordinate's estimate, moved in from any boundary until it has a slope."""
        top, z = self._top, self._top.z.copy()
        for _ in range(_INWARD_STEPS if self._signs[j] else 0):
            z[j] -= _INWARD_STEP * self._signs[j]
            if not self._objective(z, near=top, gradient=False).value > top.value - _SLOPING:
                return z[j]
        return top.z[j]

    def _penalised(self, quantity: Function, goal: float, z: np.ndarray, near: Point) -> Point:
        point, gap = self._objective(z, near=near), float(quantity(z)) - goal
        slope = np.linalg.lstsq(self._root.T, jacobian(quantity, z, self._root))[0]
        value = point.value - _STIFFNESS * gap**2 / 2
        return replace(point, value=value, gradient=point.gradient - _STIFFNESS * gap * slope)

    def _bound(self, quantity: Function, z: np.ndarray, value: float) -> float:
        """Return the bound that a quantity has all but reached at `z`, or else its `value`."""
        for j in np.flatnonzero(self._bounded & (np.abs(z) > _FAR)):
            far = np.where(np.arange(len(z)) == j, _INFINITE * np.sign(z), z)
            with np.errstate(all="ignore"):
                bound = float(quantity(far))
            if 0 < abs(bound - value) < _AT_BOUND:
                return bound
        return value

    def limit(self, quantity: Function, wanted: float) -> float:
        """Return the value of a quantity at which the signed root of the deviance is `wanted`."""
        z, near, top = self.start, self._top, self._top.value
        centre = float(quantity(near.z))
        # The pull is the goal's distance from the estimate. This one is right for a quadratic.
        pull = wanted * (1 + 1 / _STIFFNESS)
        # The bracket: a pull that is too weak and one too strong, each with the root that it gave.
        weak, strong = (0.0, 0.0), None
        for attempt in range(_ROUNDS):
            goal = centre + pull
            penalised = partial(self._penalised, quantity, goal)
            near = ascend(penalised, self._size, penalised(z, near), self._root, FINE_GAIN)
            value = float(quantity(near.z))
            height = near.value + _STIFFNESS * (value - goal) ** 2 / 2
            require_no_higher(height, top, "The profile")
            found = np.sqrt(2 * max(top - height, 0)) if np.isfinite(height) else np.inf
            if abs(found - abs(wanted)) < _CLOSE:
                limit = centre + (value - centre) * abs(wanted) / found
                bound = self._bound(quantity, near.z, value)
                return bound if bound != value and (limit - bound) * wanted > 0 else limit
            if found >= abs(wanted):
                strong = (pull, found)
            elif strong is None and abs(goal - value) > _BLOCKED:
                return self._bound(quantity, near.z, value)
            else:  # A coordinate that has gone back to its boundary would not leave it again.
                weak, z = (pull, found), self.start if self._signs.any() else near.z
            if strong is None:
                least = min(1 + attempt / _GROWTH_ROUNDS, _MOST_GROWTH)
                pull *= np.clip(abs(wanted) / max(found, _CLOSE), least, _MOST_GROWTH)
            else:
                (low, at_low), (high, at_high) = weak, strong
                share = (abs(wanted) - at_low) / (at_high - at_low) if at_high < np.inf else 1 / 2
                pull = low + np.clip(share, _LEAST_SHARE, 1 - _LEAST_SHARE) * (high - low)
        if strong is None:
            return np.sign(wanted) * np.inf
        raise FitError("The profile likelihood is too irregular to give an interval.")


def profile(
    fit: Fit,
    names: str | Iterable[str] | None = None,
    level: float = 0.95,
    *,
    progress_bar: bool | None = None,
) -> pd.DataFrame:
    """Tabulate profile-likelihood intervals, which suit variances better than Wald intervals do.

    Parameters
    ----------
    fit : Fit
        The result of `fit_ml` or `fit_map`.
    names : str or iterable of str, optional
        Sites, or rows of ``fit.summary()`` such as "beta[age]". By default, every row.
    level : float, optional
        The confidence level, between 0 and 1.
    progress_bar : bool, optional
        Whether to show one. By default, only on a terminal or in a notebook.

    Returns
    -------
    pandas.DataFrame
        The columns "estimate", "lower" and "upper". A limit that the likelihood never reaches is
        the boundary of the parameter's support.

    Raises
    ------
    StructureError
        If the likelihood has sampling weights, a name is unknown, or `level` is out of range.
    FitError
        If the profile rises above the fit, or is too irregular to give a limit.

    Examples
    --------
    >>> import remarg
    >>> from remarg_models import environment
    >>> fit = remarg.fit_ml(environment.likelihood())
    >>> remarg.profile(fit, "sigma").loc["sigma"].round(1).to_dict()
    {'estimate': 2.9, 'lower': 2.5, 'upper': 3.3}
    """
    if require_fit(fit).likelihood.parts.weighted:
        raise StructureError("A weighted likelihood has no profile interval. Use fit.summary().")
    estimates, root = fit.estimates, quantile(level)
    rows, shown = estimates.entries, estimates.shown
    asked = named_entries(fit, list(rows) if names is None else names)
    profiler, values, errors = _Profiler(fit), shown(estimates.z), estimates.errors(shown)
    scales = np.where(np.isnan(errors), np.abs(shown(profiler.start) - values), errors)

    def limit(row: int, wanted: float) -> float:
        if not scales[row] > 0:  # a constant
            return values[row]
        return scales[row] * profiler.limit(lambda z: shown(z)[row] / scales[row], wanted)

    table = {}
    for label, row in progress("profiling", progress_bar, asked.items()):
        value = values[row]
        table[label] = [value, min(value, limit(row, -root)), max(value, limit(row, root))]
    result = NotedTable(list(table.values()), list(table), ["estimate", "lower", "upper"])
    return result.noted([f"{100 * level:g}% profile-likelihood intervals."])
