"""Fits whose maximum is hard to reach, is one of two, or lies at infinity."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from generated_fits import SCALES, by_correlation, by_factor
from numpyro import plate, sample
from pytest import approx
from scipy import special, stats

import remarg

GROUP, X = np.repeat(np.arange(16), 6), np.tile(np.linspace(-1, 1, 6), 16)


def fitted(model, *data, **options):
    return remarg.fit_ml(remarg.marginalize(model, "u").bind(*data), **options)


def studies(y, se, scale="sd", **options):
    def model():
        mean, tau = sample("mean", dist.Normal()), SCALES[scale]("tau")
        with plate("study", len(y)):
            sample("y", dist.Normal(sample("u", dist.Normal(mean, tau)), se), obs=y)

    return fitted(model, **options)


def growth(t, y, root=by_correlation):
    b, root = sample("b", dist.Normal().expand([2])), root(SCALES["sd"], 2)
    u = b + sample("u", dist.Normal().expand([len(y), 2]).to_event(1)) @ root.T
    sample("y", dist.Normal(u[:, :1] + u[:, 1:] * t, sample("noise", dist.HalfNormal())), obs=y)


def predictor(design):
    beta = sample("beta", dist.Normal().expand([design.shape[1]]))
    sd = sample("sd", dist.HalfNormal())
    with plate("group", 16):
        return design @ beta + sample("u", dist.Normal(0, sd))[GROUP]


def poisson(design, y):
    sample("y", dist.Poisson(jnp.exp(predictor(design))), obs=y)


@pytest.mark.parametrize("seed", range(3))
def test_time_may_be_age_or_the_calendar_year(seed):
    rng, t = np.random.default_rng(seed), np.arange(5.0)
    y = rng.normal(size=(80, 2)) @ [np.ones(5), 0.25 * t] + rng.normal(size=(80, 5))
    heights = [fitted(growth, t + origin, y).log_likelihood for origin in (0, 70, 1995)]
    assert heights[1:] == approx([heights[0]] * 2, abs=1e-3)


def test_the_higher_of_two_maxima_in_a_variance():
    y, se = np.array([0.3, 0.31, 0.29, 1.3, -0.6, 1.1, -0.4]), np.repeat([0.01, 0.35], [3, 4])
    variances = se**2 + np.linspace(0, 2, 2001)[:, None] ** 2
    means = np.sum(y / variances, axis=1) / np.sum(1 / variances, axis=1)
    heights = stats.norm.logpdf(y, means[:, None], np.sqrt(variances)).sum(axis=1)
    assert np.any((heights[1:-1] < heights[:-2]) & (heights[1:-1] < heights[2:]))
    assert studies(y, se).log_likelihood == approx(heights.max(), abs=1e-3)


def test_counts_without_overdispersion_give_the_poisson_fit():
    rng = np.random.default_rng(0)
    y = rng.binomial(8, 0.4 * np.exp(0.3 * X + np.linspace(-1.2, 0.5, 16)[GROUP]))
    design = np.c_[np.ones(96), X]

    def model():
        size = sample("size", dist.Exponential())
        sample("y", dist.NegativeBinomial2(jnp.exp(predictor(design)), size), obs=y)

    fit, limit = fitted(model), fitted(poisson, design, y)
    assert fit.boundary == ("size",) and fit.summary().loc["size", "estimate"] == np.inf
    assert fit.log_likelihood == approx(limit.log_likelihood, abs=1e-3)
    assert fit.se["beta"] == approx(limit.se["beta"], rel=0.01)


def test_a_level_with_no_events_leaves_the_fit_of_the_other_rows():
    rng, level = np.random.default_rng(1), np.arange(96) % 6 == 2
    y = rng.poisson(np.exp(1 + 0.4 * X + rng.normal(0, 0.6, 16)[GROUP])) * ~level
    design = np.c_[np.ones(96), X, level]

    def others():
        sample("y", dist.Poisson(jnp.exp(predictor(design[:, :2]))).mask(~level), obs=y)

    fit, rest = fitted(poisson, design, y), fitted(others)
    assert fit.boundary == ("beta",) and fit.summary().loc["beta[2]", "estimate"] == -np.inf
    assert fit.log_likelihood == approx(rest.log_likelihood, abs=1e-3)
    assert fit.se["beta"][:2] == approx(rest.se["beta"], rel=0.01)


def test_a_column_of_zeros_is_named():
    y = np.random.default_rng(2).poisson(2, 96)
    with pytest.raises(remarg.FitError, match=r"identify beta\[1\]:"):
        fitted(poisson, np.c_[np.ones(96), np.zeros(96), X], y)


def test_a_profile_interval_for_an_sd_starts_at_zero():
    y, se = np.array([-0.9, -0.2, 0.2, -0.6, 0.25, 0.1]), np.array([0.5, 0.15, 0.2, 0.3, 0.3, 0.15])
    assert remarg.profile(studies(y, se), "tau")["lower"].item() == approx(0, abs=1e-6)


def test_the_gradient_holds_when_the_effects_leave_no_noise():
    covariance = 0.5 + np.diag([0.4, 1.0, 2.0])
    y = np.random.default_rng(3).normal(1, 1, (20, 3))

    def model():
        mean, noise = sample("mean", dist.Normal()), sample("noise", dist.HalfNormal())
        u = sample("u", dist.MultivariateNormal(np.zeros(3), covariance).expand([20]))
        sample("y", dist.Normal(mean + u, noise), obs=y)

    slopes = jax.grad(remarg.marginalize(model, "u").bind().total)({"mean": 0.4, "noise": 1e-8})
    assert slopes["mean"] == approx(np.linalg.solve(covariance, (y - 0.4).T).sum(), abs=1e-3)


def test_the_log_of_an_sd_may_be_minus_infinity():
    y, se = np.array([0.1, -0.2, 0.15, 0.0, -0.05]), np.full(5, 0.5)
    fit = studies(y, se, "log")
    assert fit.boundary == ("tau",) and fit.summary().loc["tau", "estimate"] == -np.inf
    assert fit.log_likelihood == approx(stats.norm.logpdf(y, y.mean(), se).sum(), abs=1e-4)
    assert fit.se["mean"] == approx(0.5 / np.sqrt(5), rel=1e-3)


@pytest.mark.slow
def test_a_nonlinear_mean_of_several_effects_needs_no_start():
    rng, hours = np.random.default_rng(0), np.array([0.25, 0.5, 1, 2, 4, 8, 12, 24])
    truth = {"mean": np.array([-2.3, 0.4, 2.0]), "sd": np.array([0.2, 0.4, 0.2]), "noise": 0.3}

    def curve(logs):
        out, into, size = jnp.exp(logs).T[..., None]
        return size * into / (into - out) * (jnp.exp(-out * hours) - jnp.exp(-into * hours))

    def model(y):
        mean = sample("mean", dist.Normal(np.array([-2, 0, 1]), 1))
        law = dist.Normal(mean, sample("sd", dist.HalfNormal().expand([3])))
        u = sample("u", law.expand([10, 3]).to_event(1))
        sample("y", dist.Normal(curve(u), sample("noise", dist.HalfNormal())), obs=y)

    y = rng.normal(curve(rng.normal(truth["mean"], truth["sd"], (10, 3))), truth["noise"])
    assert fitted(model, y).log_likelihood > fitted(model, y, start=truth).log_likelihood - 1e-3


@pytest.mark.parametrize("slope_sd", [0, 0.4])
def test_a_cholesky_factor_far_from_the_origin_gives_the_centred_fit(slope_sd):
    rng, t = np.random.default_rng(3), np.arange(5.0) - 2
    y = rng.normal(size=(70, 2)) @ [np.ones(5), slope_sd * t] + rng.normal(size=(70, 5))
    centred, far = fitted(growth, t, y), fitted(growth, t + 2010, y, by_factor)
    assert far.log_likelihood == approx(centred.log_likelihood, abs=1e-3)
    assert far.se["b"][1] == approx(centred.se["b"][1], rel=0.01)
    assert far.se["noise"] == approx(centred.se["noise"], rel=0.01)
    assert bool(far.boundary) == bool(centred.boundary)


@pytest.mark.parametrize("family", ["Poisson", "binomial"])
def test_huge_counts_tell_each_effect_exactly(family):
    rng, size = np.random.default_rng(0), 10**9
    effects = rng.normal(0, 0.4, 16)
    eta = effects[GROUP] + 0.3 * X - 1
    is_poisson = family == "Poisson"
    y = rng.poisson(size * np.exp(eta)) if is_poisson else rng.binomial(size, special.expit(eta))

    def model():
        eta = predictor(np.c_[np.ones(96), X])
        law = dist.Poisson(size * jnp.exp(eta)) if is_poisson else dist.Binomial(size, logits=eta)
        sample("y", law, obs=y)

    fit = fitted(model)  # which is then that of a normal sample of the effects
    assert fit.params["beta"] == approx([effects.mean() - 1, 0.3], abs=1e-3)
    assert fit.params["sd"] == approx(effects.std(), rel=2e-3)
    assert fit.se["beta"][0] == approx(effects.std() / 4, rel=0.01)


@pytest.mark.slow
def test_an_abundance_with_no_finite_estimate_gives_the_supremum():
    seen = np.array([[1, 5, 2], [4, 0, 2], [0, 3, 5], [3, 3, 0], [5, 1, 1], [2, 1, 4]])

    def model():
        rate, p = sample("rate", dist.Exponential()), sample("p", dist.Uniform())
        with plate("site", len(seen), dim=-2):
            sample("seen", dist.Binomial(sample("u", dist.Poisson(rate)), p), obs=seen)

    fit = fitted(model)  # in the limit, the counts are independent and Poisson
    assert fit.log_likelihood == approx(stats.poisson.logpmf(seen, seen.mean()).sum(), abs=1e-3)
    assert "rate" in fit.boundary and fit.summary().loc["rate", "estimate"] == np.inf


def test_a_bootstrap_that_meets_a_higher_value_says_so():
    y, se = np.array([0.9, -0.4, 0.3, 1.4, -1.0, 0.1, 0.6, 2.0]), np.full(8, 0.3)
    fit = studies(y, se)
    short = replace(fit.estimates, z=fit.estimates.z + np.array([0.8, 0]))
    fit = replace(fit, estimates=short, log_likelihood=-np.inf)
    with pytest.raises(remarg.FitError, match="The bootstrap meets a log likelihood"):
        remarg.bootstrap(fit, 10, seed=0)


def test_reml_names_only_the_aliased_columns():
    rng = np.random.default_rng(0)
    design, y = np.c_[np.ones(96), X, rng.normal(size=96), 2 * X], rng.normal(size=96)

    def model():
        sample("y", dist.Normal(predictor(design), sample("noise", dist.HalfNormal())), obs=y)

    with pytest.raises(remarg.FitError, match=r"identify beta\[1\], beta\[3\]:"):
        fitted(model, reml="beta")


@pytest.mark.slow
def test_an_empty_lowest_category_is_a_limit_and_no_spike():
    rng = np.random.default_rng(0)
    y = np.digitize(X + rng.normal(size=16)[GROUP] + rng.logistic(size=96), [-0.8, 0.9])

    def ordinal(y, count):
        law = dist.Normal().expand([count])
        cuts = sample("cuts", dist.TransformedDistribution(law, dist.transforms.OrderedTransform()))
        sample("y", dist.OrderedLogistic(predictor(X[:, None]), cuts), obs=y)

    fit, without = fitted(ordinal, y + 1, 3), fitted(ordinal, y, 2)
    assert fit.log_likelihood == approx(without.log_likelihood, abs=1e-3)
    assert fit.se["cuts"][1:] == approx(without.se["cuts"], rel=0.01)
