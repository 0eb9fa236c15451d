"""One analysis, made at random and said in two ways. Every number that comes out is compared."""

from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers, plate, sample
from scipy.special import expit

import remarg

N, VISITS = 24, 4
PARAMS = {"a": 0.1, "b": 0.6, "s": 0.9, "c": 0.3}
FAMILIES = {
    "poisson": (lambda eta: dist.Poisson(jnp.exp(eta)), lambda rng, eta: rng.poisson(np.exp(eta))),
    "normal": (lambda eta: dist.Normal(eta, 0.8), lambda rng, eta: rng.normal(eta, 0.8)),
    "binomial": (
        lambda eta: dist.Binomial(6, logits=eta),
        lambda rng, eta: rng.binomial(6, expit(eta)),
    ),
}
EFFECTS = {
    "normal": lambda s: sample("u", dist.Normal(0, s)),
    "by hand": lambda s: s * sample("u", dist.Normal()),
    "class": lambda s: s * (2 * sample("u", dist.Bernoulli(0.5)) - 1),
}
# What the parameter c explains. No effect reaches any of them.
EXTRAS = ["baseline", "hurdle", "outside study", "penalty"]
FITTERS = {
    "ML": remarg.fit_ml,
    "robust": partial(remarg.fit_ml, robust=True),
    "MAP": remarg.fit_map,
}
PAIRS = ["counts", "parts", "wide", "empty", "rows"]


@dataclass(frozen=True)
class Case:
    family: str
    effect: str
    extra: str
    pair: str
    method: str
    gaps: bool

    def _common(self, baseline):
        a, b, c = (sample(name, dist.Normal(0, 3)) for name in "abc")
        s = sample("s", dist.HalfNormal(2))
        with plate("subject", len(baseline)):
            u = EFFECTS[self.effect](s)
            if self.extra == "baseline":
                sample("baseline", dist.Normal(c + a, 1).mask(~np.isnan(baseline)), obs=baseline)
        if self.extra == "outside study":
            sample("study", dist.Normal(c + b, 0.3), obs=0.8)
        if self.extra == "penalty":
            numpyro.factor("penalty", -4 * (c - b) ** 2)
        return a, b, c, u

    def _observe(self, eta, c, x, y, seen, positive):
        with handlers.mask(mask=seen):
            if self.extra == "hurdle":
                sample("positive", dist.Bernoulli(logits=c + x), obs=positive)
            with handlers.mask(mask=positive > 0 if self.extra == "hurdle" else True):
                sample("y", FAMILIES[self.family][0](eta), obs=y)

    def long(self, g, x, y, seen, positive, baseline):
        a, b, c, u = self._common(baseline)
        with plate("row", len(g)):
            self._observe(a + b * x + u[g], c, x, y, seen, positive)

    def wide(self, x, y, seen, positive, baseline):
        a, b, c, u = self._common(baseline)
        with handlers.block(hide_fn=lambda site: site["type"] == "plate"):
            visits, subjects = plate("visit", VISITS, dim=-2), plate("subject", len(baseline))
        with visits, subjects:
            self._observe(a + b * x + u, c, x, y, seen, positive)


def tables(case, rng):
    """Return the data by visit and subject."""
    x, u = rng.normal(size=(VISITS, N)), 0.9 * rng.normal(size=N)
    seen = (rng.random(x.shape) < 0.8) | (not case.gaps) | (np.arange(VISITS) == 0)[:, None]
    y = np.where(seen, FAMILIES[case.family][1](rng, 0.1 + 0.6 * x + u), np.nan)
    positive = rng.binomial(1, expit(1 + x + rng.normal(size=N)))
    return {"x": x, "y": y, "seen": seen, "positive": positive, "baseline": rng.normal(size=N)}


def as_long(data, who, rng, codes=None):
    """Return the shuffled rows of some subjects, who are numbered in turn or by `codes`."""
    codes = np.arange(len(who)) if codes is None else codes
    order, baseline = (
        rng.permutation(VISITS * len(who)),
        np.full(codes.max() + 2 * (codes.max() >= len(who)) + 1, np.nan),
    )
    baseline[codes] = data["baseline"][who]
    rows = {name: data[name][:, who].ravel()[order] for name in data.keys() - {"baseline"}}
    return rows | {"g": np.tile(codes, VISITS)[order], "baseline": baseline}


def numbers(case, lik):
    """Return an analysis's results, each with the difference that it is allowed."""
    found = {"total": (lik.total(PARAMS), 1e-4)}
    if case.method == "contrast":
        table = remarg.contrast(lik, "y", {"x": 1.0}, {"x": 0.0}, params=PARAMS)
        return found | {"contrast": (table.to_numpy(), 1e-5)}
    fit = FITTERS[case.method](lik)
    criteria = ["log_likelihood"] + ([] if case.method == "MAP" else ["aic", "bic"])
    found |= {name: (getattr(fit, name), 2e-3) for name in criteria}
    table, places = fit.summary(), ["estimate", "lower", "upper"]
    errors = table["se"].fillna(1) / np.where(table.index == "s", 0.1 + fit.params["s"], 1)
    table.loc["s", places] = np.log(table.loc["s", places] + 0.1)
    return found | {"summary": (table.to_numpy(), 0.03 * errors.to_numpy()[:, None])}


def predictions(lik, data, rng):
    """Return the means of some rows, predicted with all the others and alone."""
    some, pairs = rng.choice(len(data["g"]), 5, replace=False), [{}, {}]
    rows = {name: data[name][some] for name in data.keys() - {"y", "baseline"}}
    for population in (False, True):
        options = {"population": population, "params": PARAMS, "draws": 2}
        every, alone = (
            remarg.predict(lik, "y", new, **options)["estimate"] for new in (None, rows)
        )
        for found, means in zip(pairs, (every.to_numpy()[some], alone.to_numpy()), strict=True):
            found[f"population={population}"] = (means, 1e-5 * (1 + np.abs(means)))
    return pairs


def differences(seed):
    """Return the gaps between the two ways, as multiples of what is allowed."""
    rng = np.random.default_rng(seed)
    options = (FAMILIES, EFFECTS, EXTRAS, PAIRS, [*FITTERS, "contrast"])
    case = Case(*(str(rng.choice(list(some))) for some in options), gaps=rng.random() < 0.5)
    data, everyone = tables(case, rng), np.arange(N)
    marginal, counts = remarg.marginalize(case.long, "u"), rng.permutation(np.arange(N) % 4)
    whole = as_long(data, np.repeat(everyone, counts) if case.pair == "counts" else everyone, rng)
    one = marginal.bind(**whole)
    if case.pair == "counts":
        other = remarg.marginalize(case.long, "u", counts=counts).bind(
            **as_long(data, everyone, rng)
        )
    elif case.pair == "parts":
        groups = np.split(rng.permutation(N), [7, 15])
        other = remarg.combine([marginal.bind(**as_long(data, who, rng)) for who in groups])
    elif case.pair == "wide":
        other = remarg.marginalize(case.wide, "u").bind(**data)
    elif case.pair == "empty":
        other = marginal.bind(**as_long(data, everyone, rng, 3 * everyone + 1))
    if case.pair == "rows":
        first, second = predictions(one, whole, rng)
    else:
        first, second = numbers(case, one), numbers(case, other)
    gaps = {}
    for name, (value, allowed) in first.items():
        alike = np.isnan(value) & np.isnan(second[name][0])
        gaps[name] = np.max(np.where(alike, 0, np.abs(value - second[name][0]) / allowed))
    return case, gaps
