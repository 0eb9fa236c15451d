"""Integration by brute force and closed forms, in numpy and scipy, sharing nothing with remarg.

An integrand takes one column of nodes per dimension and returns logs of shape (node, subject).
"""

import numpy as np
from numpy.testing import assert_allclose
from scipy import special, stats

POINTS, WEIGHTS = np.polynomial.legendre.leggauss(8)


def assert_close(actual, expected, tol=1e-6):
    assert np.shape(actual) == np.shape(expected)
    assert_allclose(actual, expected, rtol=0, atol=tol, equal_nan=False)


def normal(x, loc=0.0, scale=1.0):
    return -0.5 * ((x - loc) / scale) ** 2 - np.log(scale) - 0.5 * np.log(2 * np.pi)


def poisson(y, log_rate):
    return y * log_rate - np.exp(log_rate) - special.gammaln(y + 1)


def logit(y, eta, trials=1):
    ways = np.log(special.comb(trials, y))
    return ways + y * special.log_expit(eta) + (trials - y) * special.log_expit(-eta)


def by_subject(terms, subject, size=None):
    """Sum the last axis of `terms` within subjects."""
    size = size or subject.max() + 1
    return np.stack([terms[..., subject == i].sum(-1) for i in range(size)], axis=-1)


def _product(axes):
    return [axis.reshape(-1, 1) for axis in np.meshgrid(*axes, indexing="ij")]


def _evaluate(log_f, nodes):
    with np.errstate(all="ignore"):
        values = log_f(*nodes)
    return np.where(np.isnan(values), -np.inf, values)  # inf - inf, far out in a tail


def apply_rule(log_f, rule):
    nodes, log_weights = rule
    return special.logsumexp(_evaluate(log_f, nodes) + log_weights, axis=0)


def lattice(dim, step, reach):
    """The plain trapezoid rule on a cube, as (nodes, log weights)."""
    axis = np.arange(-reach, reach + step / 2, step)
    return _product([axis] * dim), dim * np.log(step)


def _box_with_the_mass(log_f, dim):
    reach, size = (25.0, 4001) if dim == 1 else (4.0, 81)
    box = [(-reach, reach)] * dim
    for _ in range(2):
        grid = _product([np.linspace(low, high, size) for low, high in box])
        values = _evaluate(log_f, np.sinh(grid)) + np.log(np.cosh(grid)).sum(0)
        kept = (values > values.max(0) - 36).any(1)
        margins = [2 * (high - low) / size for low, high in box]
        box = [(t[kept].min() - m, t[kept].max() + m) for t, m in zip(grid, margins, strict=True)]
    return box


def _panels(low, high, count, kinks):
    inside = [t for t in np.arcsinh(kinks) if low < t < high]
    edges = np.union1d(np.linspace(low, high, count + 1), inside)
    half = np.diff(edges)[:, None] / 2
    t = edges[:-1, None] + half * (1 + POINTS)
    return np.sinh(t).ravel(), np.log(half * WEIGHTS * np.cosh(t)).ravel()


def converged_rule(log_f, dim=1, kinks=()):
    """Gauss-Legendre panels in asinh(b), split at the kinks and halved until nothing changes."""
    box, previous = _box_with_the_mass(log_f, dim), np.inf
    for count in 2 ** (np.arange(7, 14) if dim == 1 else np.arange(3, 9)):
        nodes, log_weights = zip(*(_panels(*side, count, kinks) for side in box), strict=True)
        rule = _product(nodes), sum(_product(log_weights))
        value = apply_rule(log_f, rule)
        if np.all(np.abs(value - previous) < 1e-8):
            return rule
        previous = value
    raise ArithmeticError("The oracle did not converge.")


def integral(log_f, dim=1, kinks=()):
    """log ∫ exp(log_f) over the line or the plane, per subject."""
    return apply_rule(log_f, converged_rule(log_f, dim, kinks))


def expectation(log_f, dim=1, kinks=()):
    """log E[exp(log_f)] under independent standard normals, per subject."""
    return integral(lambda *z: log_f(*z) + sum(map(normal, z)), dim, kinks)


def moments(log_f):
    """The mean and sd of each subject's normalised integrand on the line."""
    (b,), log_weights = converged_rule(log_f)
    weights = special.softmax(_evaluate(log_f, [b]) + log_weights, axis=0)
    mean = (weights * b).sum(0)
    return mean, np.sqrt((weights * (b - mean) ** 2).sum(0))


def derivative(f, x, step=1e-3):
    """A central difference with error of order step ** 4."""
    near, far = f(x + step) - f(x - step), f(x + 2 * step) - f(x - 2 * step)
    return (8 * near - far) / (12 * step)


def gaussian_marginal(residual, loadings, noise, subject):
    """Per subject, the log density of residual = loadings @ z + noise * e, z and e standard."""
    cov = loadings @ loadings.T + noise**2 * np.eye(len(residual))
    blocks = [subject == i for i in range(subject.max() + 1)]
    return np.array(
        [stats.multivariate_normal.logpdf(residual[k], cov=cov[np.ix_(k, k)]) for k in blocks]
    )


def gaussian_effects(residual, loadings, noise):
    """The mean and sd of z given the residual, in the model of `gaussian_marginal`."""
    cov = np.linalg.inv(np.eye(loadings.shape[1]) + loadings.T @ loadings / noise**2)
    return cov @ loadings.T @ residual / noise**2, np.sqrt(np.diag(cov))


def logistic_mode(y, offset, loadings):
    """The mode of standard normal z in a logistic regression, and the curvature there."""
    z = np.zeros(loadings.shape[1])
    for _ in range(50):
        p = special.expit(offset + loadings @ z)
        curvature = np.eye(len(z)) + (loadings.T * p * (1 - p)) @ loadings
        z = z + np.linalg.solve(curvature, loadings.T @ (y - p) - z)
    return z, curvature


def logistic_monte_carlo(y, offset, loadings):
    """One subject's log marginal by importance sampling: the estimate and its standard error."""
    mode, curvature = logistic_mode(y, offset, loadings)
    root = 1.2 * np.linalg.cholesky(np.linalg.inv(curvature))
    estimates = []
    for seed in range(6):
        e = stats.qmc.MultivariateNormalQMC(np.zeros(len(mode)), rng=seed).random(2**14)
        z = mode + e @ root.T
        ratio = logit(y, offset + z @ loadings.T).sum(1) + (normal(z) - normal(e)).sum(1)
        estimates.append(special.logsumexp(ratio, b=np.linalg.det(root) / len(e)))
    return np.mean(estimates), stats.sem(estimates)


# A small study of counts, unsorted and unbalanced, which many tests model in different ways.
N, SIGMA = 4, 0.8
G = np.array([2, 0, 3, 0, 2, 2, 1, 3, 0])
X = np.array([0.3, -1.0, 0.8, 0.1, -0.6, 1.2, -0.4, -0.2, 0.9])
Y = np.array([1, 0, 4, 2, 0, 3, 1, 6, 1])


def study(log_rate, weight=1.0):
    """Each subject's Poisson log likelihood, given the log rate of each row."""
    return by_subject(weight * poisson(Y, log_rate), G)


def random_intercept(sigma=SIGMA, offset=X, weight=1.0):
    return expectation(lambda z: study(offset + sigma * z, weight))


def random_slope(tril):
    """The study with an intercept and a slope equal to tril @ z."""
    (a, _), (b, c) = tril
    return expectation(lambda z, w: study(a * z + (b * z + c * w) * X), dim=2)
