"""The values of the parameters that a fit leaves plausible.

`sampling_law` takes a fit, and returns a map from standard normal draws to unconstrained
parameters. The intervals of predictions rest on it.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtri

from remarg.fitting.maximum import objective_of
from remarg.fitting.result import Fit

# The standard errors at which a weakly determined coordinate is tried. They cover the usual levels.
_DEVIATES = np.array([0.5, 1.0, 2.0, 3.5])
_SLACK = 1.1  # times the normal law's fall in log likelihood, so that a near parabola is accepted
_LARGEST_ERROR = 10  # a larger one is cut to this, lest a move on a log scale overflow
_SHRINKING = 0.9 ** np.arange(60)  # the shares of a move that are tried, down to about 1/500
_STEP = 0.02  # of the coordinate, for a curvature by central differences


def _allowed_moves(fit: Fit, j: int) -> tuple[np.ndarray, np.ndarray]:
    """Return moves of a coordinate by its normal law, and as far as the likelihood allows them.

    At r standard errors, with the other coordinates at their conditional means, a normal log
    likelihood falls by r**2 / 2. The move is shortened until the true one falls about as little.
    """
    estimates = fit.estimates
    objective = objective_of(fit.likelihood, estimates.space, fit.method, fit.reml)
    error = np.linalg.norm(estimates.root[j])
    direction = estimates.root @ estimates.root[j] / error
    top = objective(estimates.z, fit.working_rule)
    curvature = 1.0
    if fit.robust:  # a sandwich standard error is not the unit in which the curvature is 1
        step = _STEP * direction / error
        ends = [objective(top.z + sign * step, fit.working_rule, top).gradient for sign in (-1, 1)]
        curvature = direction @ (ends[0] - ends[1]) * error / (2 * _STEP)
    deviates, moves = np.concatenate([-_DEVIATES[::-1], [0], _DEVIATES]), []
    for deviate in deviates:
        z, drops = top.z + deviate * direction, {}
        for move in deviate * min(error, _LARGEST_ERROR) * _SHRINKING:
            z[j] = top.z[j] + move
            drops[move] = top.value - objective(z.copy(), fit.working_rule, top, False).value
            if not deviate or drops[move] < _SLACK * curvature * deviate**2 / 2:
                break
        moves.append(min(drops, key=drops.__getitem__))
    return deviates * error, np.sort(moves)


def sampling_law(fit: Fit) -> Callable[[np.ndarray], np.ndarray]:
    """Return the map from rows of standard normals to unconstrained parameters.

    The law is normal, except where that would reach values that the data rule out: a small sd may
    have a standard error of 10 on the log scale, and yet be surely below 1.
    """
    estimates = fit.estimates
    allowed = {j: _allowed_moves(fit, int(j)) for j in np.flatnonzero(estimates.weak)}

    def parameters(normals: np.ndarray) -> np.ndarray:
        moves = normals @ estimates.root.T
        for j, pairs in allowed.items():
            moves[:, j] = np.interp(moves[:, j], *pairs)
        return estimates.z + moves

    return parameters


def stratified_normals(count: int, size: int, seed: int) -> np.ndarray:
    """Draw a Latin hypercube sample, whose quantiles vary less than independent draws' do."""
    strata = np.tile(ndtri((np.arange(count) + 0.5) / count), (size, 1))
    return np.random.default_rng(seed).permuted(strata, axis=1).T
