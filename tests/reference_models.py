"""The reference values, and the reference models that the gallery lacks.

The models are written in different styles on purpose. Each builder takes the options of
`remarg.marginalize` and returns the likelihood, as the gallery's ``likelihood`` functions do.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from remarg_models import ulcer
from remarg_models._files import read_table

import remarg

DATA = Path(__file__).parent / "data"
REFERENCE = json.loads((DATA / "reference.json").read_text())


def read(name, *groups):
    """Read a table as arrays, with the ids in ``groups`` numbered from 0 in sorted order."""
    path = DATA / f"{name}.csv"
    table = pd.read_csv(path) if path.exists() else read_table(name)
    return {
        column: np.unique(values, return_inverse=True)[1] if column in groups else values.to_numpy()
        for column, values in table.items()
    }


class Case(NamedTuple):
    effects: str | list[str]
    data: Callable
    model: Callable

    def __call__(self, **options):
        return remarg.marginalize(self.model, self.effects, **options).bind(**self.data())


def builder(effects, data):
    """Turn a model into a function from options to its likelihood on ``data()``."""
    return partial(Case, effects, data)


def real(name, scale=5.0):
    return numpyro.sample(name, dist.Normal(0, scale))


def positive(name, scale=3.0):
    return numpyro.sample(name, dist.HalfNormal(scale))


def coefficients(size):
    return numpyro.sample("beta", dist.Normal(0, 5).expand([size]).to_event(1))


@builder("u", ulcer.data)
def ulcer_intercept(study, new, n, events):
    """No plate: the effects come from ``sample_shape``."""
    u = numpyro.sample("u", dist.Normal(0, positive("sigma_u")), sample_shape=(study.max() + 1,))
    logits = real("alpha") + u[study] + real("beta") * new
    numpyro.sample("events", dist.Binomial(n, logits=logits), obs=events)


@builder("z", ulcer.data)
def ulcer_independent(study, new, n, events):
    """Non-centred, with a vector of effects per subject."""
    with numpyro.plate("study", study.max() + 1):
        z = numpyro.sample("z", dist.Normal().expand([2]).to_event(1))
    b = (z * jnp.array([positive("sigma_u"), positive("sigma_v")]))[study]
    logits = real("alpha") + b[:, 0] + (real("beta") + b[:, 1]) * new
    numpyro.sample("events", dist.Binomial(n, logits=logits), obs=events)


@builder("z", lambda: read("cbpp", "herd"))
def cbpp(herd, period, incidence, size):
    """Non-centred, with a design matrix."""
    design = np.column_stack([np.ones(len(herd)), period == 2, period == 3, period == 4])
    beta, sigma = coefficients(4), positive("sigma")
    with numpyro.plate("herd", len(np.unique(herd))):
        u = numpyro.deterministic("u", sigma * numpyro.sample("z", dist.Normal()))
    numpyro.sample("incidence", dist.Binomial(size, logits=design @ beta + u[herd]), obs=incidence)


@builder("u", lambda: read("toenail", "patient"))
def toenail(patient, visit, months, terbinafine, y):
    """Centred, with a plate for the rows too."""
    design = np.column_stack([np.ones(len(y)), terbinafine, months, terbinafine * months])
    beta, sigma = coefficients(4), positive("sigma", 5.0)
    with numpyro.plate("patient", patient.max() + 1):
        u = numpyro.sample("u", dist.Normal(0, sigma))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Bernoulli(logits=design @ beta + u[patient]), obs=y)


def epil_design(progabide, base, age, last):
    log_base = np.log(base / 4)
    return np.column_stack(
        [np.ones(len(age)), log_base, progabide, progabide * log_base, np.log(age), last]
    )


@builder("u", lambda: read("epil", "subject"))
def epil_intercept(subject, period, progabide, base, age, y):
    """No plate: the effects come from ``expand``."""
    fixed = epil_design(progabide, base, age, period == 4) @ coefficients(6)
    u = numpyro.sample("u", dist.Normal(0, positive("sigma")).expand([subject.max() + 1]))
    numpyro.sample("y", dist.Poisson(jnp.exp(fixed + u[subject])), obs=y)


@builder("b", lambda: read("epil", "subject"))
def epil_slope(subject, period, progabide, base, age, y):
    """A multivariate normal given by its covariance matrix."""
    visit = (2 * period - 5) / 10
    fixed = epil_design(progabide, base, age, visit) @ coefficients(6)
    sd = jnp.array([positive("sigma_u"), positive("sigma_v")])
    rho = numpyro.sample("rho", dist.Uniform(-1, 1))
    covariance = jnp.outer(sd, sd) * jnp.array([[1, rho], [rho, 1]])
    with numpyro.plate("subject", subject.max() + 1):
        b = numpyro.sample("b", dist.MultivariateNormal(jnp.zeros(2), covariance))
    numpyro.sample("y", dist.Poisson(jnp.exp(fixed + b[subject, 0] + b[subject, 1] * visit)), obs=y)


@builder(["u", "v"], lambda: read("sleepstudy", "subject"))
def sleepstudy(subject, days, reaction):
    """The slope's prior depends on the intercept."""
    beta0, beta1 = real("beta0", 500.0), real("beta1", 50.0)
    sigma_u, sigma_v = positive("sigma_u", 50.0), positive("sigma_v", 50.0)
    rho = numpyro.sample("rho", dist.Uniform(-1, 1))
    with numpyro.plate("subject", subject.max() + 1):
        u = numpyro.sample("u", dist.Normal(0, sigma_u))
        v = numpyro.sample(
            "v", dist.Normal(rho * sigma_v / sigma_u * u, sigma_v * jnp.sqrt(1 - rho**2))
        )
    mean = beta0 + u[subject] + (beta1 + v[subject]) * days
    numpyro.sample("reaction", dist.Normal(mean, positive("sigma_e", 50.0)), obs=reaction)


@builder(["u", "v"], lambda: read("theoph", "subject"))
def theoph(subject, dose, hours, conc):
    """Two scalar sites in a nonlinear mean. The priors say that absorption is the faster rate."""
    lke = numpyro.sample("lke", dist.Normal(-2, 1))
    lka = numpyro.sample("lka", dist.Normal(0, 1))
    lcl = numpyro.sample("lcl", dist.Normal(-3, 1))
    sigma_u, sigma_v = positive("sigma_u", 1.0), positive("sigma_v", 1.0)
    with numpyro.plate("subject", subject.max() + 1):
        u = numpyro.sample("u", dist.Normal(0, sigma_u))
        v = numpyro.sample("v", dist.Normal(0, sigma_v))
    ke, ka, cl = jnp.exp(lke), jnp.exp(lka + u[subject]), jnp.exp(lcl + v[subject])
    mean = dose * ke * ka / (cl * (ka - ke)) * (jnp.exp(-ke * hours) - jnp.exp(-ka * hours))
    numpyro.sample("conc", dist.Normal(mean, positive("sigma_e")), obs=conc)


@builder("level", lambda: read("betablocker", "center"))
def betablocker(center, treated, deaths, n):
    """Three support points, whose places and masses are both estimated."""
    steps = dist.Normal(np.array([-3.0, -0.5, -0.5]), 1.0).to_event(1)
    m = numpyro.sample("m", dist.TransformedDistribution(steps, dist.transforms.OrderedTransform()))
    pi = numpyro.sample("pi", dist.Dirichlet(np.ones(3)))
    with numpyro.plate("center", center.max() + 1):
        level = numpyro.sample("level", remarg.Discrete(m, pi))
    logits = level[center] + real("beta") * treated
    numpyro.sample("deaths", dist.Binomial(n, logits=logits), obs=deaths)


def two_factors(first, second, y):
    """Gaussian effects of two factors; only the data say whether they are nested or crossed."""
    sigma_u, sigma_v = positive("sigma_u"), positive("sigma_v")
    with numpyro.plate("first", first.max() + 1):
        u = numpyro.sample("u", dist.Normal(0, sigma_u))
    with numpyro.plate("second", second.max() + 1):
        v = numpyro.sample("v", dist.Normal(0, sigma_v))
    mean = real("mu", 100.0) + u[first] + v[second]
    numpyro.sample("y", dist.Normal(mean, positive("sigma_e")), obs=y)


def factor_data(name, first, second, y):
    table = read(name, first, second)
    return {"first": table[first], "second": table[second], "y": table[y]}


pastes = builder(["u", "v"], lambda: factor_data("pastes", "batch", "sample", "strength"))(
    two_factors
)
penicillin = builder(["u", "v"], lambda: factor_data("penicillin", "plate", "sample", "diameter"))(
    two_factors
)
