"""Fitted models made at random, whose predictions are compared with numpyro's forward simulation.

Where a subject's data count, the simulated effects are weighted by that subject's likelihood.
"""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from scipy.special import softmax

import remarg

N, VISITS, DRAWS = 12, 4, 8000
STANDARD_ERRORS = 5.5  # allowed; about 1 in 25 million comparisons would pass it by chance
TRUTH = {"a": 0.2, "b": 0.5, "s": 0.7}

FAMILIES = {
    "poisson": lambda eta: dist.Poisson(jnp.exp(eta / 2)),
    "normal": lambda eta: dist.Normal(eta, 1.5),
    "bernoulli": lambda eta: dist.Bernoulli(logits=eta),
    "binomial": lambda eta: dist.Binomial(4, logits=eta),
    "inflated": lambda eta: dist.ZeroInflatedDistribution(dist.Binomial(4, logits=eta), gate=0.2),
    "ordinal": lambda eta: dist.OrderedLogistic(eta, jnp.array([-0.5, 1.0])),
}
EFFECTS = {
    "normal": lambda s: sample("u", dist.Normal(0, s)),
    "by hand": lambda s: s * sample("u", dist.Normal()),
    "gamma": lambda s: s * jnp.log(sample("u", dist.Gamma(3, 3))),
    "class": lambda s: s * (2 * sample("u", dist.Bernoulli(0.4)) - 1),
}
SIZES = {
    "fixed": lambda g: N,
    "largest": lambda g: int(g.max()) + 1,
    "count": lambda g: len(set(g)),
}
HANDLERS = {
    "none": lambda model: model,
    "substitute": partial(handlers.substitute, data={"b": TRUTH["b"]}),
    "condition": partial(handlers.condition, data={"b": TRUTH["b"]}),
}
# How a second outcome, z, follows the first.
FOLLOWERS = ["returned", "scan", "observed"]
QUESTIONS = ["population", "contrast", "simulate", "subject", "history"]


@dataclass(frozen=True)
class Case:
    family: str
    effect: str
    size: str
    handler: str
    follower: str
    question: str
    pandas: bool

    @property
    def model(self):
        def model(g, x, y=None, z=None):
            g, x = np.asarray(g), np.asarray(x)
            a, b = sample("a", dist.Normal(0, 3)), sample("b", dist.Normal(0, 3))
            s = sample("s", dist.HalfNormal(2))
            with plate("subject", SIZES[self.size](g)):
                u = EFFECTS[self.effect](s)
            first = sample("y", FAMILIES[self.family](a + b * x + u[g]), obs=plain(y))
            if self.follower == "scan":

                def step(last, now):
                    return sample("z", dist.Normal(0.6 * last + u[g]), obs=now), None

                series = None if z is None else jnp.asarray(z).T
                scan(step, 1.0 * jnp.asarray(first), series, length=3)
            elif self.follower != "none":
                last = first if y is None or self.follower == "returned" else plain(y)
                sample("z", dist.Normal(0.6 * last + u[g]), obs=plain(z))

        return HANDLERS[self.handler](model)

    @property
    def site(self):
        return "y" if self.follower == "none" else "z"


def plain(column):
    return None if column is None else np.asarray(column)


def forward(case, rows, values, seed, effects=None, count=DRAWS):
    """Run numpyro forward on some rows; observed sites give their log densities."""

    def once(key, u):
        held = values if u is None else values | {"u": u}
        sites = handlers.trace(handlers.seed(handlers.substitute(case.model, held), key))
        sites = sites.get_trace(**rows)
        return {
            name: site["fn"].log_prob(site["value"]) if site["is_observed"] else site["value"]
            for name, site in sites.items()
            if name in ("u", "y", "z")
        }

    keys = jax.random.split(jax.random.key(seed), count)
    return jax.device_get(jax.vmap(once)(keys, effects))  # op by op, which other models reuse


def design(rng, subjects):
    g = rng.permutation(np.repeat(np.arange(subjects), VISITS))
    return {"g": g, "x": rng.normal(size=len(g))}


def with_outcomes(case, rows, seed):
    drawn = forward(case, rows, TRUTH, seed, count=1)
    return rows | {name: drawn[name][0].T for name in drawn.keys() - {"u"}}


def outcomes(case, drawn):
    """Return draws in the form whose mean `predict` gives."""
    values = drawn[case.site]
    return np.eye(3)[values] if (case.family, case.site) == ("ordinal", "y") else 1.0 * values


def gap(estimate, draws, weights=None):
    """Return the largest difference from a weighted mean of draws, in allowed errors."""
    weights = np.full(draws.shape, 1 / len(draws)) if weights is None else weights
    mean = np.sum(weights * draws, axis=0)
    # The second term is for a class so rare that it was hardly ever drawn.
    error = np.sqrt(np.sum(weights**2 * (draws - mean) ** 2, axis=0)) + np.sum(weights**2, axis=0)
    return np.max(np.abs(np.reshape(estimate, mean.shape) - mean) / (STANDARD_ERRORS * error))


def given_data(case, data, rows, params, seed):
    """Return draws on new rows, and their weights by the data of each row's subject."""
    past = forward(case, data, params, seed)
    logs = past["y"] + (past["z"].reshape(DRAWS, -1, len(data["g"])).sum(1) if "z" in past else 0)
    weights = softmax(logs @ np.eye(N)[data["g"]], axis=0)[:, rows["g"]]
    draws = outcomes(case, forward(case, rows, params, seed + 1, past["u"]))
    shape = [DRAWS, *([1, -1] if case.follower == "scan" else [-1] + [1] * (draws.ndim - 2))]
    return draws, np.broadcast_to(weights.reshape(shape), draws.shape)


def differences(seed):
    """Return the gaps from simulation, as multiples of what is allowed."""
    rng = np.random.default_rng(seed)
    options = (FAMILIES, EFFECTS, SIZES, HANDLERS, FOLLOWERS, QUESTIONS)
    case = Case(*(str(rng.choice(list(some))) for some in options), pandas=rng.random() < 0.3)
    if rng.random() > (0.6 if case.question == "simulate" else 0.15):
        case = replace(case, follower="none")
    data = with_outcomes(case, design(rng, N), seed)
    held = {k: pd.Series(v) if case.pandas and v.ndim == 1 else v for k, v in data.items()}
    lik = remarg.marginalize(case.model, "u").bind(**held)
    params = remarg.fit_map(lik).params
    params["s"] = max(params["s"], 0.1)  # numpyro refuses an sd of 0
    rows = {"g": rng.choice(N, 5), "x": rng.normal(size=5)}
    fitted = {name: data[name] for name in ("g", "x")}

    def predicted(*rows, **options):
        table = remarg.predict(lik, case.site, *rows, params=params, draws=2, **options)
        return table["estimate"].to_numpy()

    if case.question == "population":
        everyone = {"g": np.arange(N), "x": np.zeros(N)}
        effects = forward(case, everyone, params, seed + 1)["u"]
        draws = outcomes(case, forward(case, rows, params, seed + 2, effects))
        return case, {"mean": gap(predicted(rows, population=True), draws)}
    if case.question == "simulate":
        ours = remarg.simulate(lik, params, seed=seed, draws=DRAWS)[case.site]
        theirs = forward(case, fitted, params, seed + 1)[case.site]
        moments = {"mean": lambda a: a, "square": np.square, "product": lambda a: a * a[..., :1]}
        return case, {
            name: gap(np.zeros(ours.shape[1:]), f(1.0 * ours) - f(theirs))
            for name, f in moments.items()
        }
    if case.question == "contrast":
        odds = case.site == "y" and case.family not in ("poisson", "normal")
        arms, scale = ({"x": 1.0}, {"x": 0.0}), "odds_ratio" if odds else "difference"
        table = remarg.contrast(lik, case.site, *arms, scale=scale, params=params)["estimate"]
        gaps = {}
        for name, arm in zip(("treated", "control"), arms, strict=True):
            changed = fitted | {"x": np.full(N * VISITS, arm["x"])}
            draws = outcomes(case, forward(case, changed, params, seed + 1)).mean(1)
            draws = np.cumsum(draws, -1)[:, :-1] if draws.ndim > 1 else draws
            trials = 4 if odds and case.family in ("binomial", "inflated") else 1
            gaps[name] = gap(np.asarray(table.loc[name]), draws / trials)
        return case, gaps
    if case.follower != "none":  # one step ahead, given the first outcome
        rows["y"] = rng.choice(data["y"], 5)
    if case.question == "subject":
        return case, {"mean": gap(predicted(rows), *given_data(case, data, rows, params, seed + 1))}
    history, rows["g"] = with_outcomes(case, design(rng, 2), seed + 3), rng.choice(2, 5)
    right = given_data(case, history, rows, params, seed + 1)
    return case, {"mean": gap(predicted(rows, history=history), *right)}
