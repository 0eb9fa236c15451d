"""Profile-likelihood intervals."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from remarg.errors import FitError, StructureError
from remarg.fitting.ascent import ascend
from remarg.fitting.estimates import Estimates, jacobian
from remarg.fitting.maximum import objectives
from remarg.fitting.metric import shortened
from remarg.fitting.objective import Objective
from remarg.fitting.result import Fit, quantile, require_fit
from remarg.frontend.call import unknown_site
from remarg.integrate.rule import Rule
from remarg.likelihood.noted_table import NotedTable
from remarg.likelihood.total import Point

_STIFFNESS = 3.0
_CLOSE = 1e-3  # on the scale of the signed root of the deviance
_ROUNDS = 30
_HIGHER = 0.01  # than the fit's log likelihood, which no error of the search or the rule explains


class _Pulled:
    """An objective with a spring that pulls one quantity towards a value.

    However weak the spring, its maximum is also the maximum among points with the same quantity,
    and so lies on that quantity's profile.
    """

    def __init__(self, objective: Objective, estimates: Estimates, row: int, scale: float) -> None:
        self._objective, self._estimates, self._row, self._scale = objective, estimates, row, scale
        self.rules, self.size, self.goal = objective.rules, objective.size, 0.0
        self.bounded, pinned = estimates.bounded, estimates.pinned != 0
        inner = shortened(estimates.basis, self.bounded, 1.0)
        self.basis = np.hstack([inner, 0.5 * np.eye(len(pinned))[:, pinned]])

    def quantity(self, z: np.ndarray) -> np.ndarray:
        return self._estimates.shown(z)[self._row] / self._scale

    def __call__(
        self, z: np.ndarray, rule: Rule, near: Point | None = None, gradient: bool = True
    ) -> Point:
        point, gap = self._objective(z, rule, near), self.quantity(z) - self.goal
        slope = np.linalg.lstsq(self.basis.T, jacobian(self.quantity, z, self.basis))[0]
        value = point.value - _STIFFNESS * gap**2 / 2
        return replace(point, value=value, gradient=point.gradient - _STIFFNESS * gap * slope)


def _off_the_edges(objective: Objective, rule: Rule, top: Point, pinned: np.ndarray) -> np.ndarray:
    """Return a point with each pinned coordinate moved in until it has a slope to follow."""
    z = top.z.copy()
    for j in np.flatnonzero(pinned):
        moved = top.z.copy()
        for _ in range(60):
            moved[j] -= 0.7 * pinned[j]
            if not objective(moved, rule, top, False).value > top.value - 0.2:
                z[j] = moved[j]
                break
    return z


def _edge(pulled: _Pulled, z: np.ndarray, quantity: float) -> float:
    """Return the bound that a quantity has all but reached."""
    far = np.where(pulled.bounded & (np.abs(z) > 4), 800 * np.sign(z), z)
    for j in np.flatnonzero(far != z):
        with np.errstate(all="ignore"):
            bound = float(pulled.quantity(np.where(np.arange(len(z)) == j, far, z)))
        if 0 < abs(bound - quantity) < 0.01:
            return bound
    return quantity


def _limit(
    pulled: _Pulled, rule: Rule, start: np.ndarray, top: Point, root: float, held: bool
) -> float:
    """Move the spring until the deviance has the wanted signed root, and return the quantity."""
    centre = float(pulled.quantity(top.z))
    z, near, short, long = start, top, (0.0, 0.0), None
    reach = root * (1 + 1 / _STIFFNESS)
    for attempt in range(_ROUNDS):
        pulled.goal = centre + reach
        near = ascend(pulled, rule, pulled(z, rule, near), pulled.basis, 1e-7)
        quantity = float(pulled.quantity(near.z))
        height = near.value + _STIFFNESS * (quantity - pulled.goal) ** 2 / 2
        if height > top.value + _HIGHER:
            raise FitError(
                f"The profile meets a log likelihood {height - top.value:.3g} above the fit's, so "
                "the fit is at a local maximum. Fit again with other values for `start`."
            )
        found = np.sqrt(2 * max(top.value - height, 0)) if np.isfinite(height) else np.inf
        if abs(found - abs(root)) < _CLOSE:
            limit = centre + (quantity - centre) * abs(root) / found
            edge = _edge(pulled, near.z, quantity)
            return edge if edge != quantity and (limit - edge) * root > 0 else limit
        if found < abs(root):
            if abs(pulled.goal - quantity) > 30 and long is None:
                return _edge(pulled, near.z, quantity)  # the spring is taut against the support
            short, z = (reach, found), start if held else near.z
        else:
            long = (reach, found)
        if long is None:
            reach *= np.clip(abs(root) / max(found, 1e-3), min(1 + attempt / 10, 4), 4)
        else:
            part = (abs(root) - short[1]) / (long[1] - short[1]) if np.isfinite(long[1]) else 0.5
            reach = short[0] + np.clip(part, 0.02, 0.98) * (long[0] - short[0])
    if long is None:
        return np.sign(root) * np.inf
    raise FitError("The profile likelihood is too irregular to give an interval.")


def profile(
    fit: Fit, names: str | Iterable[str] | None = None, level: float = 0.95
) -> pd.DataFrame:
    """Tabulate profile-likelihood intervals, which suit variances better than Wald intervals do.

    Parameters
    ----------
    names
        Sites, or rows of ``fit.summary()`` such as "beta[age]". By default, every row.

    Returns
    -------
    A table of estimates and limits. A limit that the likelihood never reaches is the edge of the
    parameter's support.
    """
    if require_fit(fit).likelihood.parts.weighted:
        raise StructureError("A weighted likelihood has no profile interval. Use fit.summary().")
    estimates, root = fit.estimates, quantile(level)
    rows = estimates.rows
    asked = list(rows) if names is None else [str(names)]
    if isinstance(names, Iterable) and not isinstance(names, str):
        asked = list(names)
    known = dict.fromkeys([*(site for site, _ in rows.values()), *rows])
    for name in asked:
        if name not in known:
            raise unknown_site(name, known, "parameter")
    objective, _ = objectives(fit.likelihood, estimates.space, fit.method, fit.reml)
    rule, pinned = fit.working, estimates.pinned
    top = objective(estimates.z, rule)
    start = _off_the_edges(objective, rule, top, pinned)
    values, errors = estimates.shown(estimates.z), estimates.errors(estimates.shown)
    scales = np.where(np.isnan(errors), np.abs(estimates.shown(start) - values), errors)
    table = {}
    for row, (label, (site, _)) in enumerate(rows.items()):
        if label in asked or site in asked:
            limits = [values[row]] * 2
            if scales[row] > 0:
                pulled = _Pulled(objective, estimates, row, scales[row])
                ends = [
                    _limit(pulled, rule, start, top, sign * root, bool(pinned.any()))
                    for sign in (-1, 1)
                ]
                limits = [
                    min(values[row], scales[row] * ends[0]),
                    max(values[row], scales[row] * ends[1]),
                ]
            table[label] = [values[row], *limits]
    result = NotedTable(
        list(table.values()), index=list(table), columns=["estimate", "lower", "upper"]
    )
    return result.noted([f"{100 * level:g}% profile-likelihood intervals."])
