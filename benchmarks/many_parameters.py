"""Fits with many parameters: a graded response model beside mirt, and a thousand dummies."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpyro import plate, sample
from numpyro.distributions.transforms import OrderedTransform

import remarg
from benchmarks import peers
from benchmarks.fits import timed_fit

PEOPLE, ITEMS, CUTS = 2800, 25, 5
ROWS, LEVELS = 20_000, 1000


def _answers(seed):
    rng = np.random.default_rng(seed)
    cuts = np.sort(rng.normal(0, 1.2, (ITEMS, CUTS))) + np.linspace(-0.6, 0.6, CUTS)
    latent = rng.normal(size=(PEOPLE, 1)) * rng.uniform(0.8, 2, ITEMS)
    return np.sum((latent + rng.logistic(size=latent.shape))[..., None] > cuts, axis=-1)


def _graded(y):
    steps, ordered = dist.Normal(0, 3).expand([CUTS]).to_event(1), OrderedTransform()
    with plate("item", ITEMS):
        slope = sample("slope", dist.LogNormal())
        cuts = sample("cuts", dist.TransformedDistribution(steps, ordered))
    trait = sample("trait", dist.Normal().expand([PEOPLE, 1]))
    sample("y", dist.OrderedLogistic(trait * slope, cuts), obs=y)


def _fit_graded(seed):
    return timed_fit(remarg.marginalize(_graded, "trait"), {"y": _answers(seed)})


def _dummies(g, level, y):
    b, sd = sample("b", dist.Normal().expand([LEVELS])), sample("sd", dist.HalfNormal())
    u = sample("u", dist.Normal(0, sd).expand([g.max() + 1]))
    sample("y", dist.Poisson(jnp.exp(b[level] + u[g])), obs=y)


def _fit_dummies(seed):
    rng, g = np.random.default_rng(seed), np.arange(ROWS) // 10
    level = rng.integers(LEVELS, size=ROWS)
    y = rng.poisson(np.exp(rng.normal(1, 0.3, LEVELS)[level] + rng.normal(0, 0.5, ROWS)[g]))
    return timed_fit(remarg.marginalize(_dummies, "u"), {"g": g, "level": level, "y": y})


def table(runner):
    def graded(seed):
        row = runner.once(_fit_graded, seed)
        for errors in ("TRUE", "FALSE") if runner.with_r and peers.r_has("mirt") else ():
            call = f"mirt(d, 1, itemtype = 'graded', SE = {errors}, verbose = FALSE)"
            found = peers.timed_r("mirt", call, pd.DataFrame(_answers(seed)))
            row[f"mirt s, SE = {errors}"] = found["s"]
            row["above mirt"] = row["log likelihood"] - found["log likelihood"]
        return row

    rows = {"graded response": graded, "dummies": lambda seed: runner.once(_fit_dummies, seed)}
    for name, run in runner.chosen(rows):
        yield name, runner.runs(lambda repeat, run=run: run(repeat + 1)).median().to_dict()
