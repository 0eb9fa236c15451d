"""Fits in awkward units, on a boundary, with several maxima, or with no estimate to report."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import plate, sample
from numpyro.distributions import constraints
from oracles import assert_close, by_subject, expectation, gaussian_marginal, logit, normal
from remarg_models import free_throws
from scipy import linalg, optimize, special, stats

import remarg

G = np.repeat(np.arange(4), 3)
DAY = np.tile([-1.0, 0.0, 1.0], 4)
Y = np.array([1.0, 3, 2, 4, 5, 7, 2, 2, 5, 6, 8, 8])
PRIORS = {
    "vague": lambda: (dist.Normal(0, 1e5), dist.HalfCauchy(1e5)),
    "flat": lambda: (
        dist.ImproperUniform(constraints.real, (), ()),
        dist.ImproperUniform(constraints.positive, (), ()),
    ),
}


def linear(x, y, priors="vague"):
    location, scale = PRIORS[priors]()
    intercept, slope = sample("intercept", location), sample("slope", location)
    between, within = sample("between", scale), sample("within", scale)
    with plate("subject", 4):
        b = sample("b", dist.Normal(0, between))
    sample("y", dist.Normal(intercept + slope * x + b[G], within), obs=y)


def bind_linear(*data):
    return remarg.marginalize(linear, "b").bind(*data)


def assert_known_fit(fit, x_unit=1.0, y_unit=1.0):
    assert fit.converged
    assert fit.boundary == ()
    assert_close(fit.log_likelihood, -20.424344383 - len(Y) * np.log(y_unit), 1e-3)
    assert_close(fit.params["slope"] * x_unit / y_unit, 1.125, 3e-3)
    assert_allclose(fit.se["slope"] * x_unit / y_unit, 0.285272, rtol=0.01)
    assert_close(fit.params["within"] / y_unit, np.sqrt(0.651042), 2e-3)
    assert_close(fit.params["between"] / y_unit, np.sqrt(4.081597), 8e-3)


@pytest.mark.parametrize(
    ("origin", "x_unit", "y_unit"),
    [(0, 1, 1), (1.7e9, 86400, 1), (0, 1e-6, 1), (0, 1, 1e7), (2020, 1, 1e-6)],
    ids=["days", "unix time", "tiny covariate", "huge outcome", "tiny outcome"],
)
def test_fit_does_not_depend_on_units(origin, x_unit, y_unit):
    fit = remarg.fit_ml(bind_linear(origin + x_unit * DAY, y_unit * Y))
    assert_known_fit(fit, x_unit, y_unit)


@pytest.mark.parametrize("priors", PRIORS)
def test_posterior_mode_under_uninformative_priors_is_the_ml_fit(priors):
    assert_known_fit(remarg.fit_map(bind_linear(DAY, Y, priors)))


def test_starting_values_may_cover_only_some_sites():
    assert_known_fit(remarg.fit_ml(bind_linear(DAY, Y), start={"slope": -20.0, "within": 9.0}))


def test_starting_value_for_an_unknown_site():
    with pytest.raises(remarg.StructureError, match="slop"):
        remarg.fit_ml(bind_linear(DAY, Y), start={"slop": 1.0})


def test_unidentified_parameters_are_named():
    with pytest.raises(remarg.FitError, match=r"(?s)intercept.*slope|slope.*intercept"):
        remarg.fit_ml(bind_linear(np.full(12, 2.0), Y))


def test_unbounded_likelihood_has_no_estimate():
    with pytest.raises(remarg.FitError, match="within"):
        remarg.fit_ml(bind_linear(DAY, DAY + Y[::3][G]))


def test_variance_at_zero():
    def model():
        intercept, sd = sample("intercept", dist.Normal()), sample("sd", dist.HalfNormal())
        with plate("subject", 8):
            b = sample("b", dist.Normal(0, sd))
            sample("y", dist.Binomial(12, logits=intercept + b), obs=np.full(8, 3))

    fit = remarg.fit_ml(remarg.marginalize(model, "b").bind())
    assert fit.boundary == ("sd",)
    assert_close(fit.params["sd"], 0.0, 1e-3)
    assert_close(fit.params["intercept"], np.log(1 / 3), 2e-3)
    assert_close(fit.log_likelihood, -10.835153513, 1e-3)
    assert_allclose(fit.se["intercept"], (96 * 0.25 * 0.75) ** -0.5, rtol=0.01)


@pytest.mark.parametrize("sign", [1, -1])
def test_correlation_at_one(sign):
    # The subjects' own regression lines are collinear, and the noise is orthogonal to them all.
    design = np.column_stack([np.ones(3), DAY[:3]])
    level, noise = np.array([[-2, -1, 0, 0.5, 2.5], [0.3, -0.2, 0.1, 0.4, -0.3]])
    residual = np.outer(level, design @ [1, 0.6 * sign]) + np.outer(noise, [1, -2, 1])

    def model(y):
        beta = sample("beta", dist.Normal().expand([2]))
        sds, within = sample("sds", dist.HalfNormal(jnp.ones(2))), sample("s", dist.HalfNormal())
        scale_tril = sds[:, None] * sample("corr", dist.LKJCholesky(2))
        with plate("subject", 5):
            b = sample("b", dist.MultivariateNormal(scale_tril=scale_tril))
        sample("y", dist.Normal((beta + b) @ design.T, within), obs=y)

    def rank_one(theta):
        loadings = linalg.block_diag(*[design @ theta[:2, None]] * 5)
        return -gaussian_marginal(residual.ravel(), loadings, theta[2], np.arange(15) // 3).sum()

    best = optimize.minimize(rank_one, [1.5, 0.9 * sign, 0.5])
    variance = (best.x[:2] ** 2 + best.x[2] ** 2 / (design**2).sum(0)) / 5

    fit = remarg.fit_ml(remarg.marginalize(model, "b").bind(design @ [1, 0.5] + residual))
    assert fit.boundary == ("corr",)
    assert_close(fit.params["corr"][1, 0], sign, 1e-3)
    assert_close(fit.log_likelihood, -best.fun, 1e-3)
    assert_close(fit.params["beta"], [1, 0.5], 4e-3)
    assert_allclose(fit.se["beta"], np.sqrt(variance), rtol=0.01)


def test_separation_needs_a_prior():
    x, y = np.array([0.0, 0.0, 1.0]), np.array([0, 1, 1])

    def model():
        intercept, slope = (
            sample("intercept", dist.Normal(0, 2)),
            sample("slope", dist.Normal(0, 2)),
        )
        with plate("subject", 6, dim=-2):
            logits = intercept + slope * x + sample("b", dist.Normal())
            sample("y", dist.Bernoulli(logits=logits), obs=np.tile(y, (6, 1)))

    def loss(beta):
        one = expectation(lambda z: by_subject(logit(y, beta[0] + beta[1] * x + z), 0 * y))
        return -6 * one[0] - normal(beta, 0, 2).sum()

    lik = remarg.marginalize(model, "b").bind()
    with pytest.raises(remarg.FitError, match="slope"):
        remarg.fit_ml(lik)
    fit = remarg.fit_map(lik)
    expected = optimize.minimize(loss, [0.0, 1.0]).x
    assert_close([fit.params["intercept"], fit.params["slope"]], expected, 7e-3)


def test_ml_refuses_a_second_effect_that_was_not_integrated():
    def model():
        day_sd = sample("day_sd", dist.HalfNormal())
        with plate("day", 3):
            day_effect = sample("day_effect", dist.Normal(0, day_sd))
        with plate("subject", 4, dim=-2):
            b = sample("b", dist.Normal(4, 2))
            sample("y", dist.Normal(b + day_effect, 1), obs=Y.reshape(4, 3))

    with pytest.raises(remarg.FitError, match="day_effect"):
        remarg.fit_ml(remarg.marginalize(model, "b").bind())


def test_latent_classes_leave_the_symmetric_start():
    y = np.array([0, 1, 1, 2, 2, 3, 1, 8, 9, 7, 10, 2])

    def model():
        share, rates = sample("share", dist.Uniform()), sample("rates", dist.Uniform().expand([2]))
        with plate("subject", len(y)):
            sample("y", dist.Binomial(10, rates[sample("z", dist.Bernoulli(share))]), obs=y)

    shares, rates = np.array([0.5, 0.5]), np.array([0.2, 0.8])
    for _ in range(100):  # EM
        joint = np.log(shares) + stats.binom.logpmf(y[:, None], 10, rates)
        membership = special.softmax(joint, axis=1)
        shares, rates = membership.mean(0), y @ membership / (10 * membership.sum(0))

    fit = remarg.fit_ml(remarg.marginalize(model, "z").bind())
    assert_close(fit.log_likelihood, special.logsumexp(joint, axis=1).sum(), 1e-3)
    assert_close(np.sort(fit.params["rates"]), rates, 1e-3)


@pytest.mark.parametrize("copies", [30, 1000, 100_000])
def test_many_copies_of_the_data_shrink_the_errors_and_leave_the_estimates(copies):
    """Many subjects let the search take short cuts, which must not show."""
    once = remarg.fit_ml(free_throws.likelihood()).summary()
    many = remarg.fit_ml(free_throws.likelihood(counts=np.full(20, copies))).summary()
    assert_allclose(many["se"] * np.sqrt(copies), once["se"], rtol=0.01)
    assert (abs(many["estimate"] - once["estimate"]) < 0.01 * once["se"]).all()
