"""Gaussian mixed models made at random, whose fits are compared with an independent maximiser.

The reference is the closed-form likelihood on a centred design, with the coefficients profiled out,
climbed by scipy from many starts in coordinates that have no boundary.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import plate, sample
from scipy import optimize

import remarg

SCALES = {
    "sd": lambda name: sample(name, dist.HalfNormal()),
    "variance": lambda name: jnp.sqrt(sample(name, dist.HalfNormal())),
    "log": lambda name: jnp.exp(sample(name, dist.Normal())),
}


def by_correlation(scale):
    sds = jnp.stack([scale("sd0"), scale("sd1")])
    return sds[:, None] * sample("corr", dist.LKJCholesky(2))


def by_factor(scale):
    return jnp.array([[scale("l00"), 0], [sample("l10", dist.Normal()), scale("l11")]])


def by_hand(scale):
    first, second, r = scale("sd0"), scale("sd1"), sample("r", dist.Uniform(-1, 1))
    return jnp.array([[first, 0], [second * r, second * jnp.sqrt(1 - r * r)]])


ROOTS = {"correlation": by_correlation, "factor": by_factor, "by hand": by_hand}


@dataclass(frozen=True)
class Case:
    scale: str
    root: str | None  # None for a meta-analysis
    subjects: int
    origin: float
    unit: float

    def model(self, t, y, se):
        scale = SCALES[self.scale]
        if self.root is None:
            mean, tau = sample("mean", dist.Normal()), scale("tau")
            with plate("study", len(y)):
                sample("y", dist.Normal(sample("u", dist.Normal(mean, tau)), se), obs=y)
            return
        b, root = sample("b", dist.Normal().expand([2])), ROOTS[self.root](scale)
        u = b + sample("u", dist.Normal().expand([len(y), 2]).to_event(1)) @ root.T
        sample("y", dist.Normal(u[:, :1] + u[:, 1:] * t, scale("noise")), obs=y)


def highest(loss, starts):
    return -min(optimize.minimize(loss, start).fun for start in starts)


def meta_analysis(case, rng):
    se = np.exp(rng.normal(-2, 1.2, case.subjects))
    y = se * rng.normal(size=len(se)) + rng.choice([0, 0.05, 0.4]) * rng.standard_t(3, len(se))
    y += rng.choice([0, 1.5]) * (se > np.median(se)) * se * rng.normal(size=len(se))

    def loss(tau):
        weights = 1 / (se**2 + tau[0] ** 2)
        residuals = y - np.average(y, weights=weights)
        return np.sum(weights * residuals**2 - np.log(weights / (2 * np.pi))) / 2

    best = highest(loss, np.geomspace(1e-3, 10, 12)[:, None]) - len(y) * np.log(case.unit)
    return (None, case.unit * (y + case.origin), case.unit * se), best


def growth(case, rng):
    t, n = np.arange(5.0) - 2, case.subjects
    design, r = np.c_[np.ones(5), t], rng.choice([0, 0.5, 0.98, -1])
    sds = np.array([rng.choice([0, 1.0]), rng.choice([0, 0.15, 0.5])])
    root = sds[:, None] * np.array([[1, 0], [r, np.sqrt(1 - r * r)]])
    y = 2 + rng.normal(size=(n, 2)) @ (design @ root).T + rng.standard_t(8, (n, 5))

    def loss(theta):
        loadings = design @ np.array([[theta[0], 0], theta[1:3]])
        covariance = loadings @ loadings.T + np.exp(2 * theta[3]) * np.eye(5)
        precision = np.linalg.inv(covariance)
        beta = np.linalg.solve(design.T @ precision @ design, design.T @ precision @ y.mean(0))
        residuals = y - design @ beta
        return (
            np.sum(residuals @ precision * residuals)
            + n * np.linalg.slogdet(2 * np.pi * covariance)[1]
        ) / 2

    return (case.unit * (t + case.origin), y, None), highest(loss, rng.normal(0, 0.5, (5, 4)))


def differences(seed):
    """Return the gap in the log likelihood, as a multiple of what is allowed."""
    rng = np.random.default_rng(seed)
    case = Case(
        str(rng.choice(list(SCALES))),
        None if rng.random() < 0.4 else str(rng.choice(list(ROOTS))),
        int(rng.choice([3, 6, 20, 100])),
        float(rng.choice([0, 2, 45, 2010])),
        float(rng.choice([1, 1, 1e-2, 365])),
    )
    data, right = (meta_analysis if case.root is None else growth)(case, rng)
    fit = remarg.fit_ml(remarg.marginalize(case.model, "u").bind(*data))
    return case, {"log likelihood": abs(fit.log_likelihood - right) / 1e-3}
