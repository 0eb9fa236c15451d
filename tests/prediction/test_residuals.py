"""Quantile residuals against scipy's distribution functions, and on data simulated in numpy."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.contrib.control_flow import scan
from remarg_models import environment
from scipy import special, stats

import remarg

slow = pytest.mark.slow
SUBJECT, X = np.repeat(np.arange(500), 4), np.random.default_rng(1).uniform(-1, 1, 2000)
AT = {"beta": 0.7, "tau": 1.0}
CUTS = np.array([-1.0, 0.3, 1.5])


def bound(law, y, subject=SUBJECT, x=X, **options):
    """Bind a model with a normal intercept, in which `law` maps the predictor to a distribution."""

    def model(subject, x, y=None):
        beta = numpyro.sample("beta", dist.Normal(0, 5))
        tau = numpyro.sample("tau", dist.HalfNormal(2))
        with numpyro.plate("subject", subject.max() + 1):
            u = numpyro.sample("u", dist.Normal(0, tau))
        numpyro.sample("y", law(beta * x + u[subject]), obs=y)

    return remarg.marginalize(model, "u", **options).bind(subject, x, y)


def fixed(law, y, extra=lambda shift: None):
    """Bind a model without effects, whose law is known at shift = 0."""

    def model(y):
        shift = numpyro.sample("shift", dist.Normal(0, 1))
        numpyro.sample("y", law(shift), obs=y)
        extra(shift)

    return remarg.marginalize(model, []).bind(y)


def at_zero(lik, **options):
    return remarg.residuals(lik, "y", params={"shift": 0.0}, **{"seed": 0} | options)


def predictor(rng):
    return AT["beta"] * X + rng.normal(0, AT["tau"], 500)[SUBJECT]


def poisson(eta):
    return dist.Poisson(jnp.exp(eta))


def uniformity(values):
    return stats.kstest(np.ravel(values), "uniform").pvalue


def assert_independent_uniform(found, per_subject=4):
    """Each check fails by chance once in a thousand times, or less."""
    assert uniformity(found) > 1e-3
    scores = special.ndtri(np.asarray(found)).reshape(-1, per_subject)
    assert abs(scores.var() - 1) < 3.3 * np.sqrt(2 / scores.size)
    assert abs(per_subject * scores.mean(axis=1).var() - 1) < 3.3 * np.sqrt(2 / len(scores))


class OnlyDraws(dist.Normal):
    def cdf(self, value):
        raise NotImplementedError


class OnlyDensity(OnlyDraws):
    def sample(self, key, sample_shape=()):
        raise NotImplementedError


def test_a_continuous_residual_is_the_distribution_function_with_labels_and_gaps():
    y = np.array([[0.3, np.nan], [-1.0, 2.0], [0.0, 9.0]])

    def model(y):
        shift = numpyro.sample("shift", dist.Normal(0, 1))
        with numpyro.plate("shop", 3, dim=-2):
            numpyro.sample("y", dist.Normal(shift, 2).mask(~np.isnan(y)), obs=y)

    lik = remarg.marginalize(model, [], coords={"shop": list("abc")}).bind(y)
    found = at_zero(lik)
    assert_allclose(found, stats.norm.cdf(y.ravel(), 0, 2), rtol=1e-12)
    table = remarg.predict(lik, "y", params={"shift": 0.0}, population=True)
    assert found.index.equals(table.index)
    assert found.index.names == table.index.names


K, TIME = np.arange(400) % 4, np.linspace(0.1, 3, 400)
EVENT, UPPER = K > 0, TIME + np.array([0, 0, 0.5, np.inf])[K]
ENDS = {
    "zero-inflated": (
        lambda s: dist.ZeroInflatedPoisson(0.3, jnp.exp(s)),
        K,
        (0.3 + 0.7 * stats.poisson.cdf(K - 1, 1)) * (K > 0),
        0.3 + 0.7 * stats.poisson.cdf(K, 1),
    ),
    "event times": (
        lambda s: remarg.EventTime(lambda t: s + 0 * t, event=EVENT, entry=0.05, upper=UPPER),
        TIME,
        stats.expon.cdf(TIME, 0.05),
        np.where(EVENT, stats.expon.cdf(UPPER, 0.05), 1),
    ),
    "binomial": (
        lambda s: dist.Binomial(3 + K % 2, logits=s),
        K.astype(float),
        *(stats.binom.cdf(k, 3 + K % 2, 0.5) for k in (K - 1, K)),
    ),
    "binary": (lambda s: dist.Bernoulli(logits=s), EVENT, EVENT / 2, (1 + EVENT) / 2),
    "ordinal": (
        lambda s: dist.OrderedLogistic(s, CUTS),
        K,
        *(special.expit([-np.inf, *CUTS, np.inf])[k] for k in (K, K + 1)),
    ),
    "large counts": (
        lambda s: dist.Poisson(jnp.exp(s) * 1e6),
        10**6 + K,
        *(stats.poisson.cdf(10**6 + k, 1e6) for k in (K - 1, K)),
    ),
    "right-censored": (
        lambda s: dist.RightCensoredDistribution(dist.Normal(s, 1), ~EVENT),
        TIME,
        stats.norm.cdf(TIME),
        np.where(EVENT, stats.norm.cdf(TIME), 1),
    ),
    "left-censored": (
        lambda s: dist.LeftCensoredDistribution(dist.Normal(s, 1), ~EVENT),
        TIME,
        stats.norm.cdf(TIME) * EVENT,
        stats.norm.cdf(TIME),
    ),
}


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[slow] * (i > 1)) for i, c in enumerate(ENDS)]
)
def test_a_residual_is_uniform_on_the_range_that_its_row_allows(case):
    law, y, low, high = ENDS[case]
    found = at_zero(fixed(law, y)).to_numpy()
    assert np.all((found > low - 1e-8) & (found < high + 1e-8))
    wide = high > low
    assert uniformity((found - low)[wide] / (high - low)[wide]) > 1e-3


def test_a_law_without_a_cdf_is_ranked_among_its_draws_in_little_memory():
    lik = fixed(lambda s: OnlyDraws(s, 1), X)
    assert (
        uniformity(at_zero(fixed(lambda s: OnlyDraws(s, 1), special.ndtri((X + 1) / 2)), draws=2))
        > 1e-3
    )
    at_zero(lik, draws=1)
    tracemalloc.start()
    found = at_zero(lik, draws=1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(found, stats.norm.cdf(X), atol=4.5 * 0.5 / 1000**0.5)
    assert peak < 1000 * len(X)  # a byte for each row and draw


@slow
def test_a_multivariate_normal_is_taken_one_element_after_another():
    y, cov = X.reshape(-1, 2), np.array([[1, 0.8], [0.8, 1]])
    found = at_zero(fixed(lambda s: dist.MultivariateNormal(s + jnp.zeros(2), cov), y)).unstack()
    assert_allclose(found[0], stats.norm.cdf(y[:, 0]))
    assert_allclose(found[1], stats.norm.cdf(y[:, 1], 0.8 * y[:, 0], 0.6))


def test_counts_are_uniform_under_the_model_and_show_overdispersion():
    rng = np.random.default_rng(0)
    rate = np.exp(predictor(rng))
    lik = bound(poisson, rng.poisson(rate))
    found = remarg.residuals(lik, "y", params=AT, seed=1)
    assert_independent_uniform(found)
    assert_array_equal(found, remarg.residuals(lik, "y", params=AT, seed=1))
    assert (found != remarg.residuals(lik, "y", params=AT, seed=2)).all()
    spread = bound(poisson, rng.poisson(rate * rng.gamma(1, 1, len(rate))))
    assert special.ndtri(remarg.residuals(spread, "y", params=AT, seed=1)).var() > 1.3


TRUE = {
    "normal": (lambda eta: dist.Normal(eta, 0.1), lambda rng, eta: rng.normal(eta, 0.1)),
    "binary": (
        lambda eta: dist.Bernoulli(logits=eta),
        lambda rng, eta: rng.binomial(1, special.expit(eta)),
    ),
    "ordinal": (
        lambda eta: dist.OrderedLogistic(eta, CUTS),
        lambda rng, eta: np.digitize(rng.logistic(eta), CUTS),
    ),
    "zero-inflated": (
        lambda eta: dist.ZeroInflatedPoisson(0.3, jnp.exp(eta)),
        lambda rng, eta: rng.poisson(np.exp(eta)) * (rng.random(len(eta)) > 0.3),
    ),
}


@slow
@pytest.mark.parametrize("case", [*TRUE, "censored"])
def test_residuals_are_uniform_under_a_true_model(case):
    rng = np.random.default_rng(0)
    if case == "censored":
        time, end = rng.exponential(np.exp(-predictor(rng))), rng.uniform(0, 2, len(X))
        lik = bound(
            lambda eta: remarg.EventTime(lambda t: eta + 0 * t, event=time < end),
            np.minimum(time, end),
        )
    else:
        lik = bound(TRUE[case][0], TRUE[case][1](rng, predictor(rng)))
    assert_independent_uniform(remarg.residuals(lik, "y", params=AT, seed=0))
    if case in ("binary", "censored"):
        afresh = remarg.residuals(lik, "y", params=AT, seed=0, population=True, draws=50)
        assert uniformity(afresh[::4]) > 1e-3  # one row of each subject, since they are correlated


@slow
def test_population_residuals_are_the_marginal_distribution_function():
    y = predictor(np.random.default_rng(0))
    lik = bound(lambda eta: dist.Normal(eta, 0.5), y)
    found = remarg.residuals(lik, "y", params=AT, seed=0, population=True, draws=2000)
    assert_allclose(found, stats.norm.cdf(y, 0.7 * X, 1.25**0.5), atol=4.5 * 0.5 / 2000**0.5)


@slow
def test_a_fit_shows_overdispersion_and_excess_zeros_and_a_missed_curve():
    rng = np.random.default_rng(0)
    rate = np.exp(1.5 + predictor(rng))

    def of(y, **options):
        fit = remarg.fit_ml(bound(lambda eta: poisson(1.5 + eta), y))
        return remarg.residuals(fit, "y", seed=0, **options)

    assert_independent_uniform(of(rng.poisson(rate)))
    spread = rng.poisson(rate * rng.gamma(5, 1 / 5, len(rate)))
    assert uniformity(of(spread)) < 1e-6
    assert abs(of(spread, population=True).std() - 12**-0.5) < 0.01  # which hides it
    assert (of(rng.poisson(rate) * (rng.random(len(rate)) > 0.15)) < 0.01).mean() > 0.04
    curved = of(rng.poisson(rate * np.exp(0.5 * (X**2 - 1 / 3))))
    assert curved[abs(X) > 0.8].mean() - curved[abs(X) < 0.3].mean() > 0.1


@slow
def test_each_person_behind_a_count_has_residuals_of_their_own(monkeypatch):
    monkeypatch.setattr("remarg.newdata.residual_rows._MOST_ELEMENTS", 2000)  # three blocks
    params = {"alpha": -1.8343, "beta": 0.21, "sigma": 2.8536}
    found = remarg.residuals(environment.likelihood(), "y", params=params, seed=0)
    assert found.groupby("row").size().tolist() == np.repeat([227, 132, 107, 678], 2).tolist()
    assert found.index.is_unique
    assert_independent_uniform(found, 2)


@slow
def test_a_lagged_outcome_is_taken_given_its_past():
    rng = np.random.default_rng(0)
    u, y = rng.normal(size=500), np.zeros((5, 500))
    for t in range(1, 5):
        y[t] = rng.normal(0.7 * y[t - 1] + u)

    def model(y):
        beta = numpyro.sample("beta", dist.Normal(0, 1))
        with numpyro.plate("subject", 500):
            u = numpyro.sample("u", dist.Normal(0, 1))

        def step(last, now):
            return numpyro.sample("y", dist.Normal(beta * last + u, 1), obs=now), None

        scan(step, jnp.zeros(500), y)

    lik = remarg.marginalize(model, "u").bind(y[1:])
    found = remarg.residuals(lik, "y", params={"beta": 0.7}, seed=0)
    assert_independent_uniform(found.unstack().T)
    with pytest.raises(remarg.StructureError, match=r"lag.*Leave out population"):
        remarg.residuals(lik, "y", params={"beta": 0.7}, seed=0, population=True)


@slow
def test_parts_and_posterior_draws():
    y, shifts = X[:6], np.array([-1.0, 0.5, 2.0])
    lik = remarg.combine([fixed(dist.Normal, y[:4]), fixed(dist.Normal, y[4:])])
    found = [remarg.residuals(lik, "y", params={"shift": shifts}, seed=s) for s in range(20)]
    assert found[0].index.tolist() == [(0, 0), (0, 1), (0, 2), (0, 3), (1, 0), (1, 1)]
    assert set((y - special.ndtri(found)).round(8).ravel()) == set(shifts)


@slow
def test_a_hurdle_is_accepted_and_censoring_by_a_second_site_is_not():
    def model(y, rows):
        shift = numpyro.sample("shift", dist.Normal(0, 1))
        numpyro.sample("any", dist.Bernoulli(logits=shift).mask(rows), obs=y > 0)
        numpyro.sample("y", dist.Exponential(jnp.exp(shift)).mask(y > 0), obs=y)

    y, marginal = np.maximum(X[:20], 0), remarg.marginalize(model, [])
    assert_allclose(at_zero(marginal.bind(y, y >= 0)), np.where(y > 0, stats.expon.cdf(y), np.nan))
    with pytest.raises(remarg.StructureError, match="as if it censored"):
        at_zero(marginal.bind(y, y == 0))


@slow
def test_crossed_effects_under_laplace_give_uniform_residuals():
    def model(person, item, y):
        with numpyro.plate("person", 2000):
            u = numpyro.sample("u", dist.Normal(0, 1))
        with numpyro.plate("item", 40):
            v = numpyro.sample("v", dist.Normal(0, 0.5))
        shift = numpyro.sample("shift", dist.Normal(0, 1))
        numpyro.sample("y", poisson(shift + u[person] + v[item]), obs=y)

    rng = np.random.default_rng(0)
    person, item = np.repeat(np.arange(2000), 5), rng.integers(40, size=10_000)
    y = rng.poisson(np.exp(rng.normal(0, 1, 2000)[person] + rng.normal(0, 0.5, 40)[item]))
    lik = remarg.marginalize(model, ["u", "v"], rule=remarg.Laplace()).bind(person, item, y)
    assert_independent_uniform(at_zero(lik), 5)  # Laplace's own draws give p = 1e-9


def test_what_has_no_uniform_residuals_is_refused():
    y = TIME[:5]
    lik = fixed(dist.Normal, y, lambda s: numpyro.factor("penalty", -(s**2)))
    assert_allclose(at_zero(lik), stats.norm.cdf(y))
    for site, message in (("z", "no observed site 'z'"), ("shift", "not an outcome")):
        with pytest.raises(remarg.StructureError, match=message):
            remarg.residuals(lik, site, params={"shift": 0.0}, seed=0)
    with pytest.raises(remarg.StructureError, match="`draws`"):
        at_zero(lik, draws=0)
    pairs, no = np.c_[y, y + 1], np.zeros(5, bool)
    refused = {
        "factor 'cut'": fixed(dist.Normal, y, lambda s: numpyro.factor("cut", s * y)),
        "no `cdf`": fixed(OnlyDensity, y),
        "EventTime": fixed(
            lambda s: dist.IntervalCensoredDistribution(dist.Normal(s), no, no), pairs
        ),
        "`scale`": remarg.marginalize(
            numpyro.handlers.scale(lik.parts[0].call.model, 2.0), [], subjects={"penalty": None}
        ).bind(y),
    }
    for message, other in refused.items():
        with pytest.raises(remarg.StructureError, match=message):
            at_zero(other)
