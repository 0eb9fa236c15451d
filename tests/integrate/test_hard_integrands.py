"""Integrands on which mixed-model software goes wrong, all with default settings."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import oracles
import pandas as pd
import pytest
from jax.scipy.special import ndtr
from numpy.testing import assert_allclose
from numpyro import factor, handlers, plate, sample
from oracles import (
    G,
    X,
    Y,
    assert_close,
    by_subject,
    derivative,
    expectation,
    integral,
    logit,
    normal,
    poisson,
    random_intercept,
    random_slope,
)
from scipy import special, stats

import remarg


def bind(prior, outcome, y, **options):
    """Bind a model with a row of y per subject, given the prior and the outcome's distribution."""
    y = np.asarray(y)

    def model():
        with plate("subject", len(y)):
            b = sample("b", prior)
        sample("y", outcome(b[:, None]), obs=y)

    return remarg.marginalize(model, "b", **options).bind()


def log_link(b):
    return dist.Poisson(jnp.exp(b))


def assert_right_or_refused(lik, expected):
    with contextlib.suppress(remarg.AccuracyError):
        assert_close(lik.marginal(), expected)


def assert_gradient(lik, params, oracle):
    """Check the gradient of the total against differences of oracle(**params), per subject."""
    gradient = jax.grad(lik.total)(params)
    for name, value in params.items():
        expected = derivative(lambda v, name=name: oracle(**{**params, name: v}).sum(), value)
        assert_allclose(gradient[name], expected, rtol=1e-5, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("rule", [None, remarg.GaussHermite(41)], ids=["default", "41 nodes"])
def test_every_constant_is_kept(rule):
    y = [[0, 1, 2], [3, 5, 4], [10, 14, 12], [1, 0, 0]]
    lik = bind(dist.Normal(), lambda b: log_link(1 + b), y, rule=rule)
    assert_close(lik.marginal(), [-4.85047872, -6.45435088, -9.68193043, -3.95614267])


def test_one_sided_integrand():
    lik = bind(dist.Normal(0, 5), lambda b: dist.Bernoulli(ndtr(b)), [[0, 0, 0]])
    assert_close(lik.marginal(), [-0.835694030])


def test_huge_subject_beside_tiny_ones():
    subject, y = np.r_[np.zeros(1500, int), 1, 2], np.r_[np.arange(1500) % 3, 0, 2]

    def model():
        b = sample("b", dist.Normal().expand([3]))
        sample("y", dist.OrderedLogistic(b[subject], jnp.array([-1.0, 1.0])), obs=y)

    (tiny,) = expectation(lambda z: special.log_expit(z - 1))
    assert_close(remarg.marginalize(model, "b").bind().marginal(), [-1702.218506562, tiny, tiny])


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4, 5], [4, 2, 5, 1, 0, 3]])
def test_rows_in_any_order_with_string_ids(order):
    ids = np.array(["s10", "s2", "S2", "s10", "s2", "s10"])[order]
    codes, labels = pd.factorize(ids)

    def model(codes, y):
        sample("y", dist.Normal(sample("b", dist.Normal().expand([3]))[codes], 1), obs=y)

    lik = remarg.marginalize(model, "b").bind(codes, np.array([2, -1, 0.5, 3, -2, 2.5])[order])
    known = {"s10": (-6.043712780, 1.875), "s2": (-3.387183211, -1), "S2": (-1.328012123, 0.25)}
    marginal, mean = zip(*(known[label] for label in labels), strict=True)
    assert_close(lik.marginal(), marginal)
    assert_close(lik.effects()["b"].mean, mean)


@pytest.mark.parametrize(("y_filler", "x_filler"), [(np.nan, 0), (-1, 0), (0, 0), (0, np.nan)])
def test_masked_values_do_not_count(y_filler, x_filler):
    seen = np.arange(3) < np.array([[3], [1], [0]])
    x, y = (
        np.array([[0.5, -1, 2], [1, 0, 0], [0, 0, 0]]),
        np.array([[2.0, 0, 3], [1, 0, 0], [0, 0, 0]]),
    )

    def model(x, y):
        beta = sample("beta", dist.Normal())
        with plate("subject", 3, dim=-2):
            u = sample("u", dist.Gamma(2, 1))
        with handlers.mask(mask=seen):
            sample("y", dist.Poisson(u * jnp.exp(beta * x)), obs=y)

    def oracle(beta):
        def terms(t):
            return poisson(y[seen], t + beta * x[seen])

        owner = np.nonzero(seen)[0]
        return integral(lambda t: stats.loggamma.logpdf(t, 2) + by_subject(terms(t), owner))

    filled = np.where(seen, x, x_filler), np.where(seen, y, y_filler)
    lik = remarg.marginalize(model, "u").bind(*filled)
    assert_close(lik.marginal({"beta": 0.0}), [-5.609715966, np.log(1 / 4), 0])
    assert_gradient(lik, {"beta": 0.0}, oracle)


@pytest.mark.parametrize(
    ("options", "row_weight", "sd", "expected"),
    [
        ({"counts": np.array([2])}, 1.0, 1.0, -3.031024247),
        ({"weights": np.array([2.0])}, 1.0, 1.0, -3.031024247),
        ({}, 2.0, 1.0, -2.720516544),
        ({}, 1.0, 0.5**0.5, -1.455004421),
    ],
    ids=["counts", "weights", "row scale", "precision"],
)
def test_kinds_of_weight(options, row_weight, sd, expected):
    def model():
        with plate("subject", 1):
            b = sample("b", dist.Normal())
            with handlers.scale(scale=row_weight):
                sample("y", dist.Normal(b, sd), obs=np.ones(1))

    assert_close(remarg.marginalize(model, "b", **options).bind().total(), expected)


def test_thirty_million_trials():
    lik = bind(dist.Uniform(0, 1), lambda p: dist.Binomial(30_000_000, p), [[12_000_000]])
    assert_close(lik.marginal(), [-17.216707973])


@pytest.mark.parametrize("pick", [lambda z, g: z[g], lambda z, g: z[..., g]], ids=["g", "..., g"])
def test_class_shared_by_the_rows_of_a_subject(pick):
    def model(g, y):
        with plate("subject", 3):
            z = sample("z", dist.Bernoulli(0.3))
        with plate("row", 6):
            sample("y", dist.Bernoulli(jnp.where(pick(z, g), 0.9, 0.2)), obs=y)

    lik = remarg.marginalize(model, "z").bind(np.r_[0, 0, 0, 1, 1, 2], np.r_[1, 1, 1, 0, 0, 1])
    assert_close(lik.total(), -3.182656896)
    assert_close(lik.effects()["z"].probs[:, 1], [0.975033, 0.006652, 0.658537])


def test_outcomes_of_a_subject_share_one_integral():
    def model():
        with plate("subject", 1):
            u = sample("u", dist.Gamma(2, 1))
            sample("count", dist.Poisson(u), obs=np.array([2]))
            sample("time", dist.Exponential(u), obs=np.array([0.5]))

    assert_close(remarg.marginalize(model, "u").bind().marginal(), [-2.096547010])


def test_effect_against_its_bound():
    def six_of_six(a, b):
        return bind(dist.Beta(np.array(a), np.array(b)), lambda p: dist.Binomial(6, p), [[6]] * 2)

    expected = [-0.286496092, stats.betabinom.logpmf(6, 6, 0.3, 0.3)]
    assert_close(six_of_six([8, 0.3], [0.5, 0.3]).marginal(), expected)
    too_near_for_float64 = six_of_six([0.01, 1], [0.01, 0.02])
    assert_right_or_refused(
        too_near_for_float64, stats.betabinom.logpmf(6, 6, [0.01, 1], [0.01, 0.02])
    )


def test_censored_gamma_frailty():
    shape, time = np.array([0.5, 0.5, 0.1]), np.array([0.3, 20.0, 2.0])

    def model():
        factor("survival", -time * sample("u", dist.Gamma(shape, shape)))

    assert_close(remarg.marginalize(model, "u").bind().marginal(), -shape * np.log1p(time / shape))


def test_skewed_and_flat_logistic_integrands():
    y, trials, sd, offset = np.array(
        [
            (3, 10, 1.5, 0),
            (0, 7, 4, 0),
            (0, 2, 8, 0),
            (0, 3, 50, 0),
            (1, 3, 50, 0),
            (5, 10, 30, 60),  # the search starts where the likelihood has no curvature
            (40_000, 100_000, 2, 0),
        ]
    ).T

    def outcome(b):
        return dist.Binomial(trials[:, None].astype(int), logits=offset[:, None] + b)

    def oracle(k):
        def log_f(z):
            p = special.expit(offset[k] + sd[k] * z)
            return stats.binom.logpmf(y[k], trials[k], p)

        return expectation(log_f)[0]

    lik = bind(dist.Normal(0, sd), outcome, y[:, None])
    assert_close(lik.marginal(), [oracle(k) for k in range(len(y))])


def test_heavy_tailed_effect_with_a_one_sided_likelihood():
    df = np.array([3.0, 1.0])
    lik = bind(dist.StudentT(df, 0, 1), lambda b: dist.Binomial(5, logits=b), [[0], [0]])
    assert_close(lik.marginal(), integral(lambda b: stats.t.logpdf(b, df) + logit(0, b, 5)))


def test_outliers_under_a_student_t_prior():
    # The second and third subjects have two modes; the last starts in a convex region.
    y, sd = np.array([6.0, 9.0, 14.0, 60.0]), np.array([1.0, 2.0, 3.0, 0.5])
    lik = bind(dist.StudentT(3, 0, 0.3), lambda b: dist.Normal(b, sd[:, None]), y[:, None])
    assert_close(
        lik.marginal(), integral(lambda b: stats.t.logpdf(b, 3, 0, 0.3) + normal(y, b, sd))
    )


def test_mixture_prior_with_distant_components():
    probs, loc, scale = np.array([[0.6, 0.3, 0.1], [-6, 1, 9], [0.5, 0.3, 0.4]])
    prior = dist.MixtureSameFamily(dist.Categorical(probs), dist.Normal(loc, scale))
    y, sd = np.array([[-2.5, 5, 12, 0, -9], [2, 1.5, 0.5, 20, 0.2]])[..., None]
    expected = special.logsumexp(normal(y, loc, np.hypot(scale, sd)), b=probs, axis=1)
    assert_close(bind(prior, lambda b: dist.Normal(b, sd), y).marginal(), expected)


def test_two_modes_with_a_minimum_at_the_start():
    y = np.array([0.5, 2.0, 4.0])
    lik = bind(dist.Normal(), lambda b: dist.Normal(b**2, 0.5), y[:, None])
    assert_close(lik.marginal(), expectation(lambda z: normal(y, z**2, 0.5)))


def test_laplace_effect():
    y = np.array([0, 1, 3, 12])
    expected = integral(lambda b: stats.laplace.logpdf(b) + poisson(y, b), kinks=[0])
    assert_close(bind(dist.Laplace(), log_link, y[:, None]).marginal(), expected)


ROUGH = {
    "clip": (lambda xp, b: xp.clip(b, -0.4, 0.7), [-0.4, 0.7]),
    "maximum": (lambda xp, b: xp.maximum(b, 0.3), [0.3]),
    "jump": (lambda xp, b: xp.where(b > 0.3, b + 1, b), [0.3]),
}


@pytest.mark.parametrize("name", ROUGH)
def test_kinks_and_jumps_are_right_or_refused(name):
    bend, kinks = ROUGH[name]
    y = np.array([0, 2, 5])
    lik = bind(dist.Normal(), lambda b: log_link(bend(jnp, b)), y[:, None])
    assert_right_or_refused(lik, expectation(lambda z: poisson(y, bend(np, z)), kinks=kinks))


def test_likelihood_of_zero_over_part_of_the_support_is_right_or_refused():
    y = np.array([0.5, 2.0])
    lik = bind(dist.LogNormal(), lambda u: dist.Uniform(0, u), y[:, None])
    assert_right_or_refused(lik, 0.5 + stats.norm.logsf(np.log(y) + 1))


def intercept_model(family, g, y):
    alpha, sigma = sample("alpha", dist.Normal()), sample("sigma", dist.HalfNormal())
    with plate("subject", g.max() + 1):
        b = sample("b", dist.Normal(0, sigma))
    sample("y", family(alpha + b[g]), obs=y)


@pytest.fixture(scope="module")
def counts():
    """Centred Poisson intercepts, and the oracle. A subject of zeros has a one-sided integrand."""
    g, y = np.r_[G, 4, 4, 4, 4], np.r_[Y, 0, 0, 0, 0]

    def oracle(alpha, sigma):
        return expectation(lambda z: by_subject(poisson(y, alpha + sigma * z), g))

    return remarg.marginalize(intercept_model, "b").bind(log_link, g, y), oracle


@pytest.mark.parametrize("sigma", [1e-6, 1e-4, 1e-2, 0.5, 5.0, 50.0])
def test_centred_effect_at_any_sd(counts, sigma):
    # At the largest sd the rate overflows at nodes that are only 14 prior sds out.
    lik, oracle = counts
    params = {"alpha": 0.2, "sigma": sigma}
    assert_close(lik.marginal(params), oracle(**params))
    assert_gradient(lik, params, oracle)


def test_hessian_is_right_or_raises(counts):
    lik, oracle = counts

    def slope(sigma):
        return derivative(lambda s: oracle(0.2, s).sum(), sigma, step=1e-2)

    with contextlib.suppress(remarg.RemargError, NotImplementedError, TypeError):
        curvature = jax.hessian(lambda sigma: lik.total({"alpha": 0.2, "sigma": sigma}))(0.8)
        assert_allclose(curvature, derivative(slope, 0.8, step=1e-2), rtol=1e-4)


def test_logit_of_exactly_zero():
    g, y = np.r_[0, 0, 1, 1, 2, 2, 2], np.r_[0, 1, 0, 0, 1, 1, 0]  # the first mode is 0 as well

    def oracle(alpha, sigma):
        return expectation(lambda z: by_subject(logit(y, alpha + sigma * z), g))

    lik = remarg.marginalize(intercept_model, "b").bind(dist.BernoulliLogits, g, y)
    params = {"alpha": 0.0, "sigma": 1.0}
    assert_close(lik.marginal(params), oracle(**params))
    assert_gradient(lik, params, oracle)


def test_overflow_of_one_subject_does_not_reach_another():
    design, sd = np.eye(4)[G], np.array([0.5, 60.0, 0.5, 1.0])

    def model():
        alpha = sample("alpha", dist.Normal())
        rate = design @ jnp.exp(alpha + sample("b", dist.Normal(0, sd)))
        sample("y", dist.Poisson(rate), obs=Y)

    def oracle(alpha):
        return random_intercept(sd[G], alpha)

    lik = remarg.marginalize(model, "b").bind()
    assert_close(lik.marginal({"alpha": 0.3}), oracle(0.3))
    assert_gradient(lik, {"alpha": 0.3}, oracle)


def test_correlation_near_one():
    def tril(xp, rho):
        return xp.array([[0.8, 0], [0.5 * rho, 0.5 * xp.sqrt(1 - rho**2)]])

    def model():
        scale_tril = tril(jnp, sample("rho", dist.Uniform(-1, 1)))
        b = sample("b", dist.MultivariateNormal(scale_tril=scale_tril).expand([4]))
        sample("y", log_link(b[G, 0] + b[G, 1] * X), obs=Y)

    lik = remarg.marginalize(model, "b").bind()
    for rho in (0.99, -0.9999, 1 - 1e-10):
        assert_close(lik.marginal({"rho": rho}), random_slope(tril(np, rho)))


@pytest.mark.parametrize(
    ("sds", "rows", "step", "reach", "tol"),
    [
        ((1.2, 0.7), 10, 0.2, 7, 1e-6),
        ((4.0, 2.0), 5, 0.07, 7, 1e-6),
        ((1.2, 0.7, 0.5), 10, 0.35, 6.3, 1e-6),
        ((1.2, 0.7, 0.5, 0.5), 20, 0.45, 5.4, 1e-3),
    ],
)
def test_several_logistic_effects(sds, rows, step, reach, tol):
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(rows), rng.uniform(-1.5, 1.5, (rows, len(sds) - 1))])
    y = np.stack([np.zeros(rows, int), rng.integers(2, size=rows)])

    def log_f(*z):
        eta = (np.hstack(z) * sds) @ design.T
        return eta @ y.T + special.log_expit(-eta).sum(1, keepdims=True) + sum(map(normal, z))

    prior = dist.Normal(0, np.array(sds)).to_event(1)
    lik = bind(prior, lambda b: dist.Bernoulli(logits=b[:, 0] @ design.T), y)
    expected = oracles.apply_rule(log_f, oracles.lattice(len(sds), step, reach))
    assert_close(lik.marginal(), expected, tol)


def test_unreachable_tolerance_raises_or_is_nan_under_jit():
    def model():
        frequency = sample("frequency", dist.HalfNormal())
        with plate("patient", 2):
            factor("ripple", jnp.sin(jnp.array([1.0, frequency]) * sample("b", dist.Normal())))

    lik = remarg.marginalize(model, "b", coords={"patient": ["smooth", "jagged"]}).bind()
    with pytest.raises(remarg.AccuracyError, match="jagged"):
        lik.marginal({"frequency": 1e9})
    total = jax.jit(lik.total)
    assert np.isnan(total({"frequency": 1e9}))
    assert_close(total({"frequency": 1.0}), 2 * expectation(np.sin)[0], 2e-6)
