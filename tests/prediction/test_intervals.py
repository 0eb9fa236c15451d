"""Prediction intervals, partial populations and group means, against closed forms and sums."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import remarg
from remarg import StructureError, predict

Z, W = special.roots_hermitenorm(80)
W = W / W.sum()
slow = pytest.mark.slow

# metafor 4.8's dat.bcg as log risk ratios and their variances, rounded.
RISK = [-0.8893, -1.5854, -1.3481, -1.4416, -0.2175, -0.7861, -1.6209, 0.012, -0.4694, -1.3713]
RISK = np.array([*RISK, -0.3394, 0.4459, -0.0173])
VARIANCE = [0.3256, 0.1946, 0.4154, 0.02, 0.0512, 0.0069, 0.223, 0.004, 0.0564, 0.073, 0.0124]
VARIANCE = np.array([*VARIANCE, 0.5325, 0.0714])
TAU = np.sqrt(0.3132528)  # by metafor's rma


def assert_normal(table, mean, variance, noise):
    """The limits are quantiles of draws, so they may err by some `noise`, in sds."""
    sd = np.sqrt(variance)
    assert_allclose(table["estimate"], mean, atol=1e-5)
    assert_allclose(table["se"], sd, rtol=noise / 2)
    assert_allclose((table["lower"] - mean) / sd, -1.96, atol=noise)
    assert_allclose((table["upper"] - mean) / sd, 1.96, atol=noise)


def trials(variance, tau=None, y=None):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfNormal(1)) if tau is None else tau
    with numpyro.plate("trial", len(variance)):
        theta = numpyro.sample("theta", dist.Normal(mu, tau))
        numpyro.sample("y", dist.Normal(theta, np.sqrt(variance)), obs=y)


def test_a_new_trial_has_metafors_prediction_interval():
    # predict(rma(yi, vi)) takes tau as known: -0.71453, with se 0.17978, in (-1.86671, 0.43764).
    fit = remarg.fit_ml(remarg.marginalize(trials, "theta").bind(VARIANCE, TAU, RISK))
    table = predict(fit, "y", {"variance": [0.5]}, interval="subject")
    assert_allclose(table[["lower", "upper"]].iloc[0], [-1.86671, 0.43764], atol=0.03)
    assert_normal(table, -0.71453, TAU**2 + 0.17978**2, 0.05)
    table = predict(fit, "y", {"variance": [0.5]}, population=True, interval="outcome")
    assert_normal(table, -0.71453, TAU**2 + 0.17978**2 + 0.5, 0.05)


@slow
def test_the_range_allows_for_an_estimated_variance_and_for_posterior_draws():
    lik = remarg.marginalize(trials, "theta").bind(VARIANCE, y=RISK)
    row = {"variance": [0.5]}
    table = predict(remarg.fit_ml(lik, reml="mu"), "theta", row, interval="subject")
    # metafor's pi.type="Riley" allows for tau by a t law, and is 0.14 wider at each end.
    assert_allclose(table[["lower", "upper"]].iloc[0], [-2.0084, 0.5793], atol=0.07)
    draws = {"mu": np.tile([-1.0, 1.0], 50), "tau": np.tile([0.2, 2.0], 50)}
    table = predict(lik, "theta", row, params=draws, population=True, interval="subject")
    shares = stats.norm.cdf(table[["lower", "upper"]].to_numpy().T, [-1, 1], [0.2, 2]).mean(axis=1)
    assert_allclose(shares, [0.025, 0.975], atol=0.005)


RNG = np.random.default_rng(3)
AREA, X = np.repeat(np.arange(5), [2, 3, 5, 8, 12]), RNG.normal(size=30)
Y = 1 + X / 2 + RNG.normal(size=5)[AREA] + RNG.normal(size=30)
# The last area has no data.
CELLS = pd.DataFrame({"area": np.repeat(np.arange(6), 2), "x": np.tile([0.0, 2.0], 6)})
CELLS = CELLS.assign(people=RNG.integers(1, 99, 12), region=np.repeat(["west", "east"], 6))


def areas(area, x, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 5).expand([2]).to_event())
    with numpyro.plate("areas", 6):
        u = numpyro.sample("u", dist.Normal(0, 0.8))
    numpyro.sample("y", dist.Normal(beta[0] + beta[1] * x + u[area], 1), obs=y)


@pytest.fixture(scope="module")
def survey():
    return remarg.fit_ml(remarg.marginalize(areas, "u").bind(AREA, X, Y))


def test_a_poststratified_mean_has_the_variance_of_hendersons_equations(survey):
    def design(area, x):
        return np.column_stack([np.ones(len(x)), x, np.eye(6)[area]])

    old, new = design(AREA, X), design(CELLS["area"], CELLS["x"])
    cov = np.linalg.inv(old.T @ old + np.diag([0, 0, *[0.8**-2] * 6]))
    shares = np.array([CELLS["people"] * (CELLS["region"] == r) for r in ("east", "west")])
    shares = shares / shares.sum(axis=1, keepdims=True)
    mean, variance = shares @ new @ cov @ old.T @ Y, np.diag(shares @ new @ cov @ new.T @ shares.T)
    table = predict(survey, "y", CELLS, weights="people", by="region")
    assert table.index.tolist() == ["east", "west"] and table.index.name == "region"
    assert_normal(table, mean, variance, 0.12)
    table = predict(survey, "y", CELLS, weights="people", by="region", interval="outcome")
    assert_normal(table, mean, variance + (shares**2).sum(axis=1), 0.12)
    table = predict(survey, "y", CELLS, weights=CELLS["people"], population=True)
    row = np.average(new[:, :2], axis=0, weights=CELLS["people"])
    assert_normal(table, row @ (cov @ old.T @ Y)[:2], row @ cov[:2, :2] @ row, 1e-3)


@slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"interval": "prediction"}, "`interval` must be one of"),
        ({"population": ["v"]}, "no effect 'v'"),
        ({"population": 0.5}, "`population` must be"),
        ({"weights": [1, 2]}, "one entry for each row"),
        ({"weights": -np.ones(30)}, "from 0 on"),
        ({"weights": AREA, "by": "area"}, "group 0 are all 0"),
        ({"by": np.where(AREA, AREA, np.nan)}, "no label in row 0"),
        ({"by": "county"}, "`by` must be one of"),
        ({"site": "u", "interval": "outcome"}, "not an outcome"),
    ],
)
def test_invalid_options_are_refused(survey, options, message):
    with pytest.raises(StructureError, match=message):
        predict(survey, **{"site": "y", **options})


def counts(person, x, y=None):
    a = numpyro.sample("a", dist.Normal())
    with numpyro.plate("people", person.max() + 1):
        u = numpyro.sample("u", dist.Normal(0, 0.7))
    numpyro.sample("y", dist.Poisson(jnp.exp(a + x + u[person])), obs=y)


@slow
@pytest.mark.parametrize("whom", ["history", "population"])
def test_a_new_count_has_the_quantiles_of_its_mixture(whom):
    rows = {"person": np.array([0, 0, 1]), "x": np.zeros(3), "y": np.array([6, 9, 1])}
    lik = remarg.marginalize(counts, "u").bind(**rows)
    options = {"history": rows} if whom == "history" else {"population": True}
    row, params = {"person": [0], "x": [0.5]}, {"a": 1.0}
    table = predict(lik, "y", row, params=params, interval="outcome", level=0.9, **options)
    rate = np.exp(1 + 0.7 * Z)
    weights = W * (1 if whom == "population" else stats.poisson.pmf([[6], [9]], rate).prod(axis=0))
    chances = (
        stats.poisson.pmf(np.arange(200)[:, None], rate * np.exp(0.5)) @ weights / weights.sum()
    )
    law = stats.rv_discrete(values=(np.arange(200), chances / chances.sum()))
    assert_allclose(table["estimate"], law.mean(), rtol=1e-4)
    assert_allclose(table["se"], law.std(), rtol=0.03)
    for limit, tail in (("lower", 0.05), ("upper", 0.95)):
        assert table[limit].item() in law.ppf([tail - 0.004, tail + 0.004])


PERSON, ITEM = np.divmod(np.arange(24), 4)


def ratings(person, item, y=None):
    a = numpyro.sample("a", dist.Normal())
    with numpyro.plate("people", person.max() + 1):
        u = numpyro.sample("u", dist.Normal(0, 0.8))
    with numpyro.plate("items", item.max() + 1):
        v = numpyro.sample("v", dist.Normal(0, 1.2))
    numpyro.sample("y", dist.Normal(a + u[person] + v[item], 1), obs=y)


@slow
def test_crossed_items_keep_their_fitted_law_for_new_people():
    lik = remarg.marginalize(ratings, ["u", "v"]).bind(PERSON, ITEM, Y[:24])
    design = np.hstack([np.eye(6)[PERSON], np.eye(4)[ITEM]])
    cov = np.linalg.inv(design.T @ design + np.diag([0.8**-2] * 6 + [1.2**-2] * 4))
    mean, variance = 1 + (cov @ design.T @ (Y[:24] - 1))[6:9], np.diag(cov)[6:9]
    rows, options = {"person": 0, "item": [0, 1, 2]}, {"population": ["u"], "params": {"a": 1.0}}
    for interval, more in (("mean", 0), ("subject", 0.8**2), ("outcome", 0.8**2 + 1)):
        table = predict(lik, "y", rows, interval=interval, **options)
        assert_normal(table, mean, variance + more, 0.12)
    options["params"] = {"a": np.ones(500)}  # as posterior draws, for the items' average
    table = predict(lik, "y", rows, weights=[1, 1, 1], **options)
    assert_normal(table, mean.mean(), cov[6:9, 6:9].mean(), 0.12)


def pupils(school, pupil, y=None, binary=False):
    a = numpyro.sample("a", dist.Normal())
    with numpyro.plate("schools", school.max() + 1):
        s = numpyro.sample("s", dist.Normal())
    with numpyro.plate("pupils", pupil.max() + 1):
        p = numpyro.sample("p", dist.Normal(0, 1.5))
    score = a + s[school] + p[pupil]
    chance = numpyro.deterministic("chance", 1 / (1 + jnp.exp(-score)))
    numpyro.sample("y", dist.Bernoulli(chance) if binary else dist.Normal(score, 1), obs=y)


@slow
def test_a_fitted_school_is_averaged_over_new_pupils():
    marginal, codes = remarg.marginalize(pupils, ["s", "p"]), (np.arange(6) // 3, np.arange(6))
    law = W * stats.norm.pdf(Y[:6].reshape(2, 3, 1), 0.3 + Z, np.hypot(1, 1.5)).prod(axis=1)
    law, means = law / law.sum(axis=1, keepdims=True), special.expit(0.3 + Z[:, None] + 1.5 * Z) @ W
    rows, options = {"school": [0, 1], "pupil": [0, 1]}, {"population": "p", "params": {"a": 0.3}}
    table = predict(marginal.bind(*codes, Y[:6]), "chance", rows, **options)
    assert_allclose(table["estimate"], law @ means, rtol=1e-5)
    assert_allclose(table["se"], np.sqrt(law @ means**2 - (law @ means) ** 2), rtol=0.04)


@slow
def test_one_new_pupil_in_two_fitted_schools_crosses_the_effects():
    y, means = np.array([0, 1, 0, 1, 1, 1]), special.expit(0.3 + Z[:, None] + 1.5 * Z) @ W
    law = W * np.where(y.reshape(2, 3, 1), means, 1 - means).prod(axis=1)
    law /= law.sum(axis=1, keepdims=True)
    lik = remarg.marginalize(pupils, ["s", "p"]).bind(np.arange(6) // 3, np.arange(6), y, True)
    rows = {"school": [0, 1], "pupil": 0}
    table = predict(lik, "y", rows, population="p", params={"a": 0.3})
    assert_allclose(table["estimate"], law @ means, atol=2e-3)
    assert_allclose(table["se"], np.sqrt(law @ means**2 - (law @ means) ** 2), rtol=0.04)
