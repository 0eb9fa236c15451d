"""Mixed models made at random, whose fits are compared with an independent maximiser.

The reference is a closed form or a dense grid in numpy, on a centred design. scipy maximises it
from many starts, in coordinates where a variance of 0 is an inner point.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers, plate, sample
from scipy import optimize, special

import remarg

SCALES = {
    "sd": lambda name: sample(name, dist.HalfNormal()),
    "variance": lambda name: jnp.sqrt(sample(name, dist.HalfNormal())),
    "log": lambda name: jnp.exp(sample(name, dist.Normal())),
}
VISITS = 5
GRID = np.linspace(-8, 8, 321)  # of a standardised effect
INFINITE = 12  # a logit or log beyond this is on its way to infinity


def by_correlation(scale, size):
    sds = jnp.stack([scale(f"sd{j}") for j in range(size)])
    return sds[:, None] * sample("corr", dist.LKJCholesky(size))


def by_factor(scale, size):
    def entry(i, j):
        return 0.0 if j > i else scale(f"l{i}{j}") if i == j else sample(f"l{i}{j}", dist.Normal())

    return jnp.array([[entry(i, j) for j in range(size)] for i in range(size)])


def by_hand(scale, size):
    first, second, r = scale("sd0"), scale("sd1"), sample("r", dist.Uniform(-1, 1))
    return jnp.array([[first, 0], [second * r, second * jnp.sqrt(1 - r * r)]])


ROOTS = {"correlation": by_correlation, "factor": by_factor, "by hand": by_hand}


@dataclass(frozen=True)
class Case:
    family: str
    scale: str
    root: str
    subjects: int
    balanced: bool
    origin: float
    unit: float

    def seen(self, rng):
        """Return which visits each subject made. The first made all."""
        last = rng.integers(1, VISITS + 1, self.subjects)
        last[0] = VISITS
        return self.balanced | (np.arange(VISITS) < last[:, None])


@dataclass(frozen=True)
class Problem:
    """A model with its data, and its negative log likelihood in the reference's coordinates.

    The first `len(to_b)` of those are coefficients, which `to_b` maps to the model's site "b".
    `is_inner` tells whether no variance is at 0 and nothing is infinite.
    """

    model: object
    loss: object
    starts: np.ndarray
    to_b: np.ndarray
    is_inner: object


def meta_analysis(case, rng):
    se = np.exp(rng.normal(-2, 1.2, case.subjects))
    y = se * rng.normal(size=len(se)) + rng.choice([0, 0.05, 0.4]) * rng.standard_t(3, len(se))
    y += rng.choice([0, 1.5]) * (se > np.median(se)) * se * rng.normal(size=len(se))

    def model():
        mean, tau = sample("b", dist.Normal()), SCALES[case.scale]("tau")
        with plate("study", len(y)):
            u = sample("u", dist.Normal(mean, tau))
            sample("y", dist.Normal(u, case.unit * se), obs=case.unit * (y + case.origin))

    def loss(theta):
        variances = se**2 + theta[1] ** 2
        terms = (y - theta[0]) ** 2 / variances + np.log(2 * np.pi * variances * case.unit**2)
        return terms.sum() / 2

    starts = np.array([[np.average(y, weights=1 / (se**2 + t**2)), t] for t in 3.0 ** np.r_[-6:3]])
    return Problem(model, loss, starts, np.array([[case.unit]]), lambda theta: abs(theta[1]) > 1e-3)


def _designs(case, size):
    """Return the centred design, the model's, and the map between their coefficients."""
    centred = np.c_[np.ones(VISITS), np.arange(VISITS) - 2.0, [1, -1, 0, 1, -1]][:, :size]
    change = np.eye(size)
    change[:2, 1] = case.unit * case.origin, case.unit
    return centred, centred @ change, np.linalg.inv(change)


def growth(case, rng):
    size = 2 if case.root == "by hand" or case.subjects < 20 else rng.choice([2, 2, 3])
    (design, own, to_b), n, seen = _designs(case, size), case.subjects, case.seen(rng)
    r = rng.choice([0, 0.5, 0.98, -1])
    sds = np.array([rng.choice([0, 1.0]), *rng.choice([0, 0.15, 0.5], 2)])
    root = (sds[:, None] * np.array([[1, 0, 0], [r, np.sqrt(1 - r * r), 0], [0.6, 0, 0.8]]))[:size]
    y = 2 + rng.normal(size=(n, 3)) @ (design @ root).T + rng.standard_t(8, (n, VISITS))

    def model():
        scale = SCALES[case.scale]
        b, root = sample("b", dist.Normal().expand([size])), ROOTS[case.root](scale, size)
        u = b + sample("u", dist.Normal().expand([n, size]).to_event(1)) @ root.T
        sample("y", dist.Normal(u @ own.T, scale("noise")).mask(seen), obs=y)

    def factor(theta):
        lower = np.zeros((size, size))
        lower[np.tril_indices(size)] = theta[size:-1]
        return lower

    def loss(theta):
        loadings, residuals, total = design @ factor(theta), y - design @ theta[:size], 0
        covariance = loadings @ loadings.T + np.exp(2 * theta[-1]) * np.eye(VISITS)
        for k in np.unique(visits := seen.sum(axis=1)):
            block, own = covariance[:k, :k], residuals[visits == k, :k]
            total += np.sum(own.T * np.linalg.solve(block, own.T))
            total += len(own) * np.linalg.slogdet(2 * np.pi * block)[1]
        return total / 2

    starts = rng.normal(0, 0.5, (5, size * (size + 3) // 2 + 1))
    starts[:, 0] += 2
    return Problem(model, loss, starts, to_b, lambda t: np.linalg.svdvals(factor(t))[-1] > 0.02)


def _log_counts(y, eta, dispersion):
    """Return the negative binomial's log density, which is Poisson's at a dispersion of 0."""
    rising = np.cumsum(np.log1p(dispersion * np.r_[0, : y.max()]))[y]
    spread = np.log1p(dispersion * np.exp(eta))
    rate = spread / dispersion if dispersion > 1e-200 else np.exp(eta)
    return rising + y * (eta - spread) - rate - special.gammaln(y + 1)


def generalised(case, rng):
    (design, own, to_b), n, seen = _designs(case, 2), case.subjects, case.seen(rng)
    effects = rng.choice([0, 0.3, 0.8]) * np.clip(rng.standard_t(5, (n, 1)), -2.5, 2.5)
    eta = design @ [0.7, 0.2] + effects + rng.choice([0, 0.4]) * rng.normal(size=(n, VISITS))
    binomial, extra = case.family == "binomial", case.family in ("negative binomial", "zeros")
    y = rng.binomial(4, special.expit(eta)) if binomial else rng.poisson(np.exp(eta))
    if case.family == "zeros":
        y = y * (rng.random(y.shape) > rng.choice([0, 0.3]))

    def law(eta):
        if case.family == "negative binomial":
            return dist.NegativeBinomial2(jnp.exp(eta), SCALES[case.scale]("size"))
        counts = dist.Binomial(4, logits=eta) if binomial else dist.Poisson(jnp.exp(eta))
        if case.family != "zeros":
            return counts
        if case.scale == "log":
            return dist.ZeroInflatedDistribution(counts, gate_logits=sample("gate", dist.Normal()))
        return dist.ZeroInflatedDistribution(counts, gate=sample("gate", dist.Uniform()))

    def model():
        b, sd = sample("b", dist.Normal().expand([2])), SCALES[case.scale]("sd")
        outcome = law(own @ b + sample("u", dist.Normal(0, sd).expand([n, 1])))
        with handlers.mask(mask=seen):
            sample("y", outcome, obs=y)

    def loss(theta):
        eta = np.minimum(design @ theta[:2] + theta[2] * GRID[:, None, None], 50)
        if binomial:
            rows = y * eta - 4 * np.logaddexp(0, eta) + np.log(special.comb(4, y))
        else:
            rows = _log_counts(y, eta, theta[3] ** 2 if case.family == "negative binomial" else 0)
        if case.family == "zeros":
            odds = theta[3] ** 2
            rows = np.where(y == 0, np.log(odds + np.exp(rows) + 1e-300), rows) - np.log1p(odds)
        weights = special.log_softmax(-(GRID**2) / 2)[:, None]
        return -special.logsumexp((rows * seen).sum(axis=2) + weights, axis=0).sum()

    starts = np.array([[0.7, 0.2, 0.1, 0.8], [0.7, 0.2, 1, 0.1], [0, 0, 0.5, 0.4]])[:, : 3 + extra]
    return Problem(model, loss, starts, to_b, lambda theta: np.all(np.abs(theta[2:]) > 0.02))


FAMILIES = {"meta-analysis": meta_analysis, "growth": growth}
FAMILIES |= dict.fromkeys(["binomial", "Poisson", "negative binomial", "zeros"], generalised)


def standard_errors(problem, theta):
    """Return those of the model's coefficients, from second differences of the loss."""
    root = np.eye(len(theta)) * 1e-2
    for _ in range(3):  # each pass sizes the next one's steps to the standard errors
        steps = 0.01 * root.T
        change = [
            [sum(s * t * problem.loss(theta + s * a + t * b) for s in (1, -1) for t in (1, -1))]
            for a in steps
            for b in steps
        ]
        values, vectors = np.linalg.eigh(np.reshape(change, root.shape) / 4e-4)
        root = root @ vectors / np.sqrt(np.abs(values))
    return np.linalg.norm(problem.to_b @ root[: len(problem.to_b)], axis=1)


def differences(seed):
    """Return the gaps in the log likelihood and the errors, as multiples of what is allowed."""
    rng = np.random.default_rng(seed)
    case = Case(
        str(rng.choice(list(FAMILIES), p=[0.2, 0.4, 0.1, 0.1, 0.1, 0.1])),
        str(rng.choice(list(SCALES))),
        str(rng.choice(list(ROOTS))),
        int(rng.choice([3, 6, 20, 100])),
        bool(rng.random() < 0.5),
        float(rng.choice([0, 2, 45, 2010])),
        float(rng.choice([1, 1, 1e-2, 365])),
    )
    problem = FAMILIES[case.family](case, rng)
    with np.errstate(all="ignore"):
        found = [optimize.minimize(problem.loss, start) for start in problem.starts]
    best = min(found, key=lambda result: result.fun)
    if np.abs(best.x).max() > INFINITE or (case.family == "growth" and best.x[-1] < -INFINITE / 2):
        return case, {}  # there is no maximum to find
    fit = remarg.fit_ml(remarg.marginalize(problem.model, "u").bind())
    gaps = {"log likelihood": abs(fit.log_likelihood + best.fun) / 1e-3}
    if problem.is_inner(best.x) and not fit.boundary:
        ratios = np.ravel(fit.se["b"]) / standard_errors(problem, best.x)
        gaps["standard errors"] = np.abs(ratios - 1).max() / 0.01
    return case, gaps
