"""Quasi-Newton ascent on a function whose gradient may be only roughly that of its value.

It takes a start and a root of the covariance as a preconditioner, and gives the best point met.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
from scipy.optimize import minimize

from remarg.likelihood.total import Point

# The gain in log likelihood at which an ascent stops: enough to rank starts, to hand over to
# Newton's method, or to read off a profile.
ROUGH_GAIN, USUAL_GAIN, FINE_GAIN = 1e-2, 1e-3, 1e-7
MOST_STEPS = 200  # after which a new curvature helps more than further steps do
_PATIENCE = 8  # evaluations without progress before a line search is given up
_LEAST_STRIDE = 1e-3  # standard errors, so that a start with no gradient still has a scale
_MOST_DENSE, _MEMORY = 200, 50  # scipy's dense update takes the cube of the parameters in time


class _Finished(Exception):
    """Leaves scipy's loop from inside."""


def ascend(
    function: Callable[..., Point],
    size: int,
    start: Point,
    root: np.ndarray,
    gain: float,
    most: int = MOST_STEPS,
) -> Point:
    """Run BFGS along the columns of `root`, until two steps together gain less than `gain`.

    `function(z, near=point)` evaluates an objective of this `size`.
    """
    best, idle, values = start, 0, [start.value]
    # scipy's first trial is one unit long. Make that the Newton step, but at most sqrt(size)
    # standard errors, which is the uncertainty that one subject alone would leave.
    stride = np.clip(np.linalg.norm(root.T @ start.gradient), _LEAST_STRIDE, np.sqrt(size))
    root = root * stride

    def loss(t: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best, idle
        point = function(start.z + root @ t, near=best) if t.any() else start
        best, idle = (point, 0) if point.value > best.value else (best, idle + 1)
        if idle > _PATIENCE:
            raise _Finished
        if not np.isfinite(point.value):
            # A high but finite loss lets the line search interpolate its way back.
            return abs(start.value - best.value) + 1 + abs(root.T @ start.gradient @ t), t
        return start.value - point.value, -root.T @ point.gradient

    def progress(_: np.ndarray) -> None:
        values.append(best.value)
        if len(values) > 2 and values[-1] - values[-3] < gain:
            raise _Finished

    if root.shape[1]:
        with suppress(_Finished), np.errstate(all="ignore"):
            # A whitened gradient g leaves g**2 / 2 to gain, and this `gtol` keeps that well below.
            gtol, origin = stride * np.sqrt(gain) / 4, np.zeros(root.shape[1])
            if len(origin) > _MOST_DENSE:
                method, options = "L-BFGS-B", {"maxcor": _MEMORY, "ftol": 0.0}
            else:
                method, options = "BFGS", {"hess_inv0": np.eye(len(origin)) / stride**2}
            options |= {"maxiter": most, "gtol": gtol}
            minimize(loss, origin, jac=True, method=method, callback=progress, options=options)
    return best
