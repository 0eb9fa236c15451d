"""Quasi-Newton ascent on an objective whose gradient may be only roughly that of its value."""

from contextlib import suppress

import numpy as np
from scipy.optimize import minimize

from remarg.fitting.objective import Objective
from remarg.integrate.rule import Rule
from remarg.likelihood.total import Point

_PATIENCE = 8  # evaluations without progress before a line search is given up


class _Finished(Exception):
    pass


def ascend(
    objective: Objective,
    rule: Rule,
    start: Point,
    basis: np.ndarray,
    gain: float,
    most: int = 200,
) -> Point:
    """Run BFGS along the columns of a basis until steps gain less than `gain`; return the best."""
    best, idle, values = start, 0, [start.value]
    # scipy's first trial is one unit long: make that a Newton step, or what one subject resolves.
    stride = np.clip(np.linalg.norm(basis.T @ start.gradient), 1e-3, np.sqrt(objective.size))
    basis = basis * stride

    def loss(t: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best, idle
        point = objective(start.z + basis @ t, rule, best) if t.any() else start
        best, idle = (point, 0) if point.value > best.value else (best, idle + 1)
        if idle > _PATIENCE:
            raise _Finished
        if not np.isfinite(point.value):
            # A finite, steep wall lets the line search interpolate its way back.
            return abs(start.value - best.value) + 1 + abs(basis.T @ start.gradient @ t), t
        return start.value - point.value, -basis.T @ point.gradient

    def progress(_: np.ndarray) -> None:
        values.append(best.value)
        if len(values) > 2 and values[-1] - values[-3] < gain:
            raise _Finished

    if basis.shape[1]:
        with suppress(_Finished), np.errstate(all="ignore"):
            options = {"maxiter": most, "gtol": stride * np.sqrt(gain) / 4}
            options["hess_inv0"] = np.eye(basis.shape[1]) / stride**2
            minimize(loss, np.zeros(basis.shape[1]), jac=True, callback=progress, options=options)
    return best
