"""Simulated mixed models, each as data, a numpyro model and a formula."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import remarg

FAMILIES = {
    "binomial": lambda eta: dist.Bernoulli(logits=eta),
    "poisson": lambda eta: dist.Poisson(jnp.exp(eta)),
    "gaussian": lambda eta: dist.Normal(eta, numpyro.sample("sigma_e", dist.HalfNormal(2))),
}


@dataclass(frozen=True)
class Design:
    """Ragged subjects of about ten rows, unless `wide` spreads them from 1 to 2,000."""

    rows: int
    family: str = "binomial"
    slope: bool = False
    coefficients: int = 5
    wide: bool = False
    second: str = ""  # another grouping factor: "nested" or "crossed"
    r_peer: str = ""

    def data(self, seed=0):
        rng = np.random.default_rng(seed)
        sizes = np.exp(rng.uniform(0, np.log(2001), self.rows)).astype(int)
        sizes = sizes if self.wide else 1 + rng.poisson(9, self.rows)
        sizes = np.full(self.rows, 20) if self.second == "crossed" else sizes
        g = np.repeat(np.arange(self.rows), sizes * (np.cumsum(sizes) - sizes < self.rows))
        g = g[: self.rows]
        x = rng.normal(size=(self.rows, self.coefficients))
        x[:, 0] = 1
        beta = rng.normal(size=self.coefficients) / np.sqrt(self.coefficients)
        u = rng.normal(size=(g.max() + 1, 2)) @ np.array([[1.0, 0.15], [0.0, 0.48]])
        u = u / 2 if self.family == "poisson" else u
        eta = x @ beta + u[g, 0] + self.slope * u[g, 1] * x[:, 1]
        data = {"g": g, "x": x}
        if self.second:
            data["h"] = g // 10 if self.second == "nested" else rng.integers(200, size=self.rows)
            eta = eta + rng.normal(0, 0.7, data["h"].max() + 1)[data["h"]]
        if self.family == "binomial":
            return data | {"y": rng.binomial(1, 1 / (1 + np.exp(-eta)))}
        y = rng.poisson(np.exp(eta)) if self.family == "poisson" else rng.normal(eta)
        return data | {"y": y}

    def model(self, g, x, y, h=None):
        eta = x @ numpyro.sample("beta", dist.Normal(0, 5).expand([x.shape[1]]))
        if self.slope:
            sd = numpyro.sample("sd", dist.HalfNormal(2).expand([2]))
            root = sd[:, None] * numpyro.sample("corr", dist.LKJCholesky(2, 2.0))
            with numpyro.plate("g", g.max() + 1):
                u = numpyro.sample("u", dist.MultivariateNormal(jnp.zeros(2), scale_tril=root))
            eta = eta + u[g, 0] + u[g, 1] * x[:, 1]
        else:
            sd = numpyro.sample("sd", dist.HalfNormal(2))
            with numpyro.plate("g", g.max() + 1):
                eta = eta + numpyro.sample("u", dist.Normal(0, sd))[g]
        if h is not None:
            sd = numpyro.sample("sd_h", dist.HalfNormal(2))
            with numpyro.plate("h", h.max() + 1):
                eta = eta + numpyro.sample("v", dist.Normal(0, sd))[h]
        numpyro.sample("y", FAMILIES[self.family](eta), obs=y)

    def marginal(self, **options):
        if self.second:
            return remarg.marginalize(self.model, ["u", "v"], rule=remarg.Laplace(), **options)
        return remarg.marginalize(self.model, "u", **options)

    def columns(self, data):
        """Return the data as the formula's variables."""
        covariates = {f"x{j}": data["x"][:, j].copy() for j in range(1, self.coefficients)}
        return {name: data[name] for name in data if name != "x"} | covariates

    @property
    def formula(self):
        fixed = " + ".join(f"x{j}" for j in range(1, self.coefficients))
        return f"y ~ {fixed} + (1{' + x1' * self.slope} | g){' + (1 | h)' * bool(self.second)}"


def four_data():
    """Counts from 60 subjects of 15 rows, each with an intercept and three slopes of its own."""
    rng, g = np.random.default_rng(0), np.repeat(np.arange(60), 15)
    x = np.column_stack([np.ones(len(g)), rng.normal(size=(len(g), 3))])
    return {
        "g": g,
        "x": x,
        "y": rng.poisson(np.exp(1 + (x * rng.normal(0, 0.3, (60, 4))[g]).sum(1))),
    }


def four_effects(g, x, y):
    beta = numpyro.sample("beta", dist.Normal(0, 5).expand([4]))
    sd = numpyro.sample("sd", dist.HalfNormal(1).expand([4]))
    root = sd[:, None] * numpyro.sample("corr", dist.LKJCholesky(4, 2.0))
    with numpyro.plate("g", g.max() + 1):
        u = numpyro.sample("u", dist.MultivariateNormal(jnp.zeros(4), scale_tril=root))
    numpyro.sample("y", dist.Poisson(jnp.exp(x @ beta + (x * u[g]).sum(1))), obs=y)


DESIGNS = {
    "logistic, 200,000 rows": Design(200_000, r_peer="lme4"),
    "logistic, 1,000,000 rows": Design(1_000_000),
    "logistic with slope, 100,000 rows": Design(100_000, slope=True),
    "Poisson with slope, 100,000 rows": Design(100_000, "poisson", slope=True),
    "logistic, 50 coefficients": Design(200_000, coefficients=50),
    "logistic, subjects of 1 to 2,000 rows": Design(200_000, wide=True),
    "Gaussian with slope, 1,000,000 rows": Design(1_000_000, "gaussian", slope=True),
    "nested logistic, Laplace": Design(100_000, second="nested", r_peer="glmmTMB"),
    "crossed logistic, Laplace": Design(100_000, second="crossed", r_peer="glmmTMB"),
}
