"""What cutting the table by subject gains: hard subjects, identical ones, and shared sizes."""

import gc

import numpy as np
import numpyro
import numpyro.distributions as dist
import psutil

import remarg
from benchmarks.fresh import timed

SUBJECTS, ROWS = 60_000, 5  # five binary rows have 32 patterns
PARAMS = {"beta": 0.3, "sd": 1.0}


def _model(g, x, y, scale):
    beta, sd = numpyro.sample("beta", dist.Normal()), numpyro.sample("sd", dist.HalfNormal())
    u = numpyro.sample("u", dist.Normal(0, sd * scale))
    numpyro.sample("y", dist.Bernoulli(logits=beta * x + u[g]), obs=y)


def _bound(subjects, hard=False, alike=False):
    rng, (g, visit) = np.random.default_rng(0), np.divmod(np.arange(subjects * ROWS), ROWS)
    x = visit - 2.0 if alike else rng.normal(size=len(g))
    y = rng.binomial(1, 1 / (1 + np.exp(-0.3 * x - rng.normal(size=subjects)[g])))
    scale = np.ones(subjects)
    if hard:
        scale[0], y[:ROWS] = 40, 0
    return remarg.marginalize(_model, "u").bind(g, x, y, scale)


def _marginals():
    liks = {
        "distinct": _bound(SUBJECTS),
        "one hard": _bound(SUBJECTS, hard=True),
        "32 kinds": _bound(SUBJECTS, alike=True),
    }
    rounds = [[timed(lik.marginal, PARAMS)[0] for lik in liks.values()] for _ in range(12)]
    return dict(zip((f"{name} ms" for name in liks), 1e3 * np.median(rounds, axis=0), strict=True))


def _growth(task, sizes):
    """Return the memory that each data set of a study keeps, after the first few."""
    used = []
    for subjects in sizes:
        lik = _bound(subjects)
        if task == "fit":
            remarg.fit_ml(lik)
        else:
            remarg.nuts(lik, seed=0, num_chains=2, num_samples=100, progress_bar=False)
        gc.collect()
        used.append(psutil.Process().memory_info().rss / 2**20)
    half = len(used) // 2
    return {"MB kept by each size": (used[-1] - used[half]) / (len(used) - 1 - half)}


def table(runner):
    yield f"lik.marginal, {SUBJECTS:,} subjects", runner.median(_marginals)
    sizes = np.random.default_rng(0).permutation(np.arange(100, 200))
    yield "100 fits", runner.once(_growth, "fit", sizes)
    yield "30 runs of nuts", runner.once(_growth, "nuts", sizes[:30])
