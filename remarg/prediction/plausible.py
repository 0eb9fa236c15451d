"""The values of the parameters that a fit leaves plausible."""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtri

from remarg.fitting.maximum import objectives
from remarg.fitting.result import Fit

_ROOTS = np.array([0.5, 1.0, 2.0, 3.5])  # standard errors at which a weak coordinate is tried
_SLACK = 1.1


def _reach(fit: Fit, j: int) -> tuple[np.ndarray, np.ndarray]:
    """Return moves of a coordinate by its normal law, and as far as the likelihood allows them."""
    estimates = fit.estimates
    objective, _ = objectives(fit.likelihood, estimates.space, fit.method, fit.reml)
    error = np.linalg.norm(estimates.basis[j])
    way, top = estimates.basis @ estimates.basis[j] / error, objective(estimates.z, fit.working)
    unit = 1.0
    if fit.robust:
        step = 0.02 * way / error
        ends = [objective(top.z + sign * step, fit.working, top).gradient for sign in (-1, 1)]
        unit = way @ (ends[0] - ends[1]) * error / 0.04
    roots, moves = np.concatenate([-_ROOTS[::-1], [0], _ROOTS]), []
    for root in roots:
        z, drops = top.z + root * way, {}
        for move in root * min(error, 10) * 0.9 ** np.arange(60):
            z[j] = top.z[j] + move
            drops[move] = top.value - objective(z.copy(), fit.working, top, False).value
            if not root or drops[move] < _SLACK * unit * root**2 / 2:
                break
        moves.append(min(drops, key=drops.__getitem__))
    return roots * error, np.sort(moves)


def sampling_law(fit: Fit) -> Callable[[np.ndarray], np.ndarray]:
    """Return the map from rows of standard normals to unconstrained parameters.

    The law is normal, except where that would reach values that the data rule out: a small sd may
    have a standard error of 10 on the log scale, and yet be surely below 1.
    """
    estimates = fit.estimates
    reaches = {j: _reach(fit, int(j)) for j in np.flatnonzero(estimates.weak)}

    def parameters(normals: np.ndarray) -> np.ndarray:
        moves = normals @ estimates.basis.T
        for j, reach in reaches.items():
            moves[:, j] = np.interp(moves[:, j], *reach)
        return estimates.z + moves

    return parameters


def stratified_normals(count: int, size: int, seed: int) -> np.ndarray:
    """Draw rows that are evenly spread in each column, which steadies their quantiles."""
    strata = np.tile(ndtri((np.arange(count) + 0.5) / count), (size, 1))
    return np.random.default_rng(seed).permuted(strata, axis=1).T
