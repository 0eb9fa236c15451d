"""Intervals, tests and other fits, against closed forms and direct maximisation."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import oracles
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta
from remarg_models import environment
from scipy import optimize, stats

import remarg
from remarg import FitError, StructureError

SUBJECTS, VISITS = 12, 4
G, X = np.repeat(np.arange(SUBJECTS), VISITS), np.tile(np.linspace(-1, 1, VISITS), SUBJECTS)
DESIGN = np.column_stack([np.ones(len(X)), X])
_RNG = np.random.RandomState(3)
NOISE, EFFECTS = _RNG.normal(size=len(X)), _RNG.normal(size=SUBJECTS)
Y = 1 + 0.5 * X + EFFECTS[G] + NOISE
# The subjects' means differ less than noise alone would make them, so the variance is 0.
FLAT = 0.5 * X + NOISE - 0.5 * NOISE.reshape(SUBJECTS, VISITS).mean(1)[G]


def regression(offset, y):
    beta = numpyro.sample("beta", dist.Normal(0, 1).expand([2]).to_event(1))
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    numpyro.sample("y", dist.Normal(DESIGN @ beta + offset, noise), obs=y)


def model(y):
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    with numpyro.plate("subject", SUBJECTS):
        u = numpyro.sample("u", dist.Normal(0, sigma))
    regression(u[G], y)


def bound(y=Y, **options):
    names = {"coords": {"term": ["level", "<x>"]}, "dims": {"beta": ["term"]}}
    return remarg.marginalize(model, "u", **names, **options).bind(y)


def plain(y=Y, **options):
    return remarg.marginalize(regression, [], **options).bind(0.0, y)


@cache
def fitted(name="Y"):
    return remarg.fit_ml(bound({"Y": Y, "FLAT": FLAT}[name]))


def log_likelihoods(p, y=Y):
    """By subject, at (sigma, level, slope, noise)."""
    cov = p[0] ** 2 + p[3] ** 2 * np.eye(VISITS)
    return stats.multivariate_normal.logpdf((y - DESIGN @ p[1:3]).reshape(-1, VISITS), cov=cov)


def maximum(f, start):
    best = optimize.minimize(lambda p: -f(p), start, method="BFGS", options={"gtol": 1e-7})
    return best.x, -best.fun


def slopes(f, p):
    axes = np.eye(len(p))
    return np.array([oracles.derivative(lambda t, e=e: f(p + t * e), 0.0) for e in axes])


def deviance(row, value, y):
    def held(p):
        return log_likelihoods(np.insert(p, row, value), y).sum()

    start = np.array([0.5, 0.5, 0.5, 1.0])
    top = maximum(lambda p: log_likelihoods(p, y).sum(), start)[1]
    return 2 * (top - maximum(held, np.delete(start, row))[1])


def test_a_profile_limit_has_the_chi_squared_deviance():
    table = remarg.profile(fitted(), ["sigma", "beta[<x>]", "noise"], level=0.9)
    for label, row in (("sigma", 0), ("beta[<x>]", 2), ("noise", 3)):
        found = [deviance(row, limit, Y) for limit in table.loc[label, ["lower", "upper"]]]
        assert_allclose(found, stats.chi2.ppf(0.9, 1), atol=0.01)


def test_the_profile_of_a_variance_at_zero_starts_at_zero():
    table = remarg.profile(fitted("FLAT"))
    assert fitted("FLAT").boundary == ("sigma",)
    assert table.loc["sigma", "lower"] == 0
    for label, row in (("sigma", 0), ("beta[level]", 1)):
        assert deviance(row, table.loc[label, "upper"], FLAT) == pytest.approx(3.841, abs=0.01)


@pytest.mark.parametrize("weights", [None, 1 + np.arange(SUBJECTS) % 3 / 2])
def test_sandwich_errors_are_the_default_under_weights(weights):
    fit = remarg.fit_ml(bound(weights=weights), robust=True if weights is None else None)
    w = np.ones(SUBJECTS) if weights is None else weights
    p, _ = maximum(lambda p: w @ log_likelihoods(p), np.ones(4))
    scores = slopes(log_likelihoods, p) * w
    bread = np.linalg.inv(slopes(lambda q: slopes(log_likelihoods, q) @ w, p))
    cov = bread @ scores @ scores.T @ bread
    assert_allclose(fit.summary()["estimate"], p, atol=1e-3)
    assert_allclose(fit.cov, cov, atol=0.01 * cov.diagonal().min())
    assert "cluster-robust" in repr(fit)


def test_a_function_of_the_parameters_gets_its_error_by_the_delta_method():
    fit = fitted()
    p = fit.summary()["estimate"].to_numpy()
    cov = -np.linalg.inv(slopes(lambda q: slopes(log_likelihoods, q).sum(1), p))
    slope = slopes(lambda q: q[0] ** 2 / (q[0] ** 2 + q[3] ** 2), p)
    table = fit.derive(
        lambda p: {"icc": 1 / (1 + (p["noise"] / p["sigma"]) ** 2), "ratio": np.exp(p["beta"])}
    )
    assert list(table.index) == ["icc", "ratio[0]", "ratio[1]"]
    assert table.loc["icc", "se"] == pytest.approx(np.sqrt(slope @ cov @ slope), rel=0.01)
    limits = np.exp(p[2] + np.array([-1.96, 1.96]) * np.sqrt(cov[2, 2]))
    assert_allclose(table.loc["ratio[1]", ["lower", "upper"]], limits, rtol=2e-3)
    with pytest.raises(StructureError, match="must return numbers"):
        fit.derive(lambda p: None)


def test_a_model_without_effects_is_least_squares():
    fit = remarg.fit_ml(plain(subjects={"y": G}), robust=True)
    beta, bread = np.linalg.lstsq(DESIGN, Y)[0], np.linalg.inv(DESIGN.T @ DESIGN)
    scores = oracles.by_subject(DESIGN.T * (Y - DESIGN @ beta), G)
    assert_allclose(fit.params["beta"], beta, atol=1e-3)
    assert_allclose(fit.se["beta"], np.linalg.norm(bread @ scores, axis=1), rtol=0.01)
    assert fit.bic == pytest.approx(-2 * fit.log_likelihood + 3 * np.log(SUBJECTS))


def test_a_variance_is_tested_against_half_a_chi_squared():
    null = remarg.fit_ml(plain())
    test = remarg.lr_test(null, fitted())
    assert test.statistic == pytest.approx(deviance(0, 0.0, Y), abs=1e-3)
    assert test.p_value == pytest.approx(stats.chi2.sf(test.statistic, 1) / 2)
    inner = remarg.lr_test(fitted(), null, variances=0)
    assert inner.p_value == pytest.approx(2 * test.p_value)
    assert remarg.lr_test(remarg.fit_ml(plain(FLAT)), fitted("FLAT")).p_value == 1


def test_fits_that_are_not_nested_are_not_tested():
    counted = remarg.fit_ml(bound(counts=np.full(SUBJECTS, 2)))
    for other in (fitted("FLAT"), counted):
        with pytest.raises(StructureError, match="same observations"):
            remarg.lr_test(remarg.fit_ml(plain()), other)
    with pytest.raises(StructureError, match="Neither model"):
        remarg.lr_test(fitted(), fitted())
    with pytest.raises(StructureError, match="results of fit_ml"):
        remarg.lr_test(fitted(), remarg.fit_map(bound()))


def test_the_posterior_mode_is_that_of_auto_delta():
    def integrated():
        sigma = numpyro.sample("sigma", dist.HalfNormal(1))
        beta = numpyro.sample("beta", dist.Normal(0, 1).expand([2]).to_event(1))
        cov = sigma**2 + numpyro.sample("noise", dist.HalfNormal(1)) ** 2 * jnp.eye(VISITS)
        law = dist.MultivariateNormal((DESIGN @ beta).reshape(-1, VISITS), cov)
        numpyro.sample("y", law.to_event(1), obs=Y.reshape(-1, VISITS))

    guide = AutoDelta(integrated)
    svi = SVI(integrated, guide, numpyro.optim.Adam(0.02), Trace_ELBO())
    search = jax.jit(lambda key: guide.median(svi.run(key, 1500, progress_bar=False).params))
    mode = search(jax.random.key(0))
    fit = remarg.fit_map(bound())
    for name, value in mode.items():
        assert_allclose(fit.params[name], value, atol=2e-3)


def test_a_summary_names_coefficients_and_shows_correlations():
    def correlated(y):
        corr = numpyro.sample("corr", dist.LKJCholesky(3))
        numpyro.sample("y", dist.MultivariateNormal(jnp.zeros(3), scale_tril=corr), obs=y)

    y = stats.zscore(np.cumsum(Y.reshape(-1, 3), axis=1))
    names = {"coords": {"part": list("abc")}, "dims": {"corr": ["part", "part"]}}
    table = remarg.fit_ml(remarg.marginalize(correlated, [], **names).bind(y)).summary()
    assert list(table.index) == ["corr[b, a]", "corr[c, a]", "corr[c, b]"]
    assert_allclose(table["estimate"], np.corrcoef(y.T)[np.tril_indices(3, -1)], atol=1e-3)
    assert list(fitted().summary().index) == ["sigma", "beta[level]", "beta[<x>]", "noise"]
    assert "beta[&lt;x&gt;]" in fitted()._repr_html_()


def test_the_wrong_fits_stand_beside_the_marginal_one():
    table = remarg.compare_fits(bound(), effects={"u": EFFECTS})
    beta = np.linalg.lstsq(DESIGN, np.column_stack([Y, Y - EFFECTS[G]]))[0]
    noise = np.std(np.column_stack([Y, Y - EFFECTS[G]]) - DESIGN @ beta, axis=0)
    assert_allclose(table["plug_in", "estimate"], [np.nan, *beta[:, 0], noise[0]], atol=1e-3)
    known = [np.sqrt(np.mean(EFFECTS**2)), *beta[:, 1], noise[1]]
    assert_allclose(table["known_effects", "estimate"], known, atol=1e-3)
    assert table["complete"].isna().all(axis=None)
    assert "no maximum" in repr(table)


def test_the_complete_data_likelihood_has_a_maximum_only_if_the_variance_is_fixed():
    with pytest.raises(FitError, match=r"no maximum.*sigma goes to 0"):
        remarg.fit_variant(environment.likelihood(), "complete")
    fixed = remarg.marginalize(numpyro.handlers.condition(model, {"sigma": 1.0}), "u").bind(Y)

    def complete(p):
        rows = oracles.normal(Y, DESIGN @ p[:2] + p[3:][G], np.exp(p[2]))
        return rows.sum() + oracles.normal(p[3:]).sum()

    p, _ = maximum(complete, np.zeros(3 + SUBJECTS))
    fit = remarg.fit_variant(fixed, "complete")
    assert_allclose(fit.summary()["estimate"], [*p[:2], np.exp(p[2])], atol=1e-3)
    with pytest.raises(StructureError, match="fit_ml or fit_map"):
        remarg.profile(fit)


def test_a_bootstrap_refits_simulated_data_and_compiles_once(caplog):
    fit = fitted()
    table = remarg.bootstrap(fit, 3, seed=0)
    with jax.log_compiles():
        more = remarg.bootstrap(fit, 100, seed=0)
    assert "Compiling" not in caplog.text
    assert_allclose(more[:3], table)
    sigma, level, slope, noise = fit.summary()["estimate"]
    errors = [np.sqrt(sigma**2 / SUBJECTS + noise**2 / len(X)), noise / np.linalg.norm(X)]
    coefficients = more[["beta[level]", "beta[<x>]"]]
    assert_allclose(coefficients.std(), errors, rtol=0.2)
    assert np.all(np.abs(coefficients.mean() - [level, slope]) < 0.3 * np.array(errors))
    # With 35 degrees of freedom within subjects and a divisor of 36, the variance is biased.
    assert np.mean(more["noise"] ** 2) == pytest.approx(35 / 36 * noise**2, rel=0.07)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: remarg.profile(fitted(), "sigm"), "Did you mean 'sigma'"),
        (lambda: remarg.profile(bound()), "fit_ml or fit_map"),
        (lambda: fitted().summary("95%"), "`level`"),
        (lambda: remarg.bootstrap(fitted(), 0, seed=0), "`replicates`"),
        (lambda: remarg.bootstrap(remarg.fit_ml(bound(counts=[2] * 12)), seed=0), "`counts`"),
        (lambda: remarg.fit_variant(bound(), "plugin"), "`variant`"),
        (lambda: remarg.fit_variant(plain(), "plug_in"), "No effect"),
    ],
)
def test_a_bad_request_names_its_cause(call, message):
    with pytest.raises(StructureError, match=message):
        call()
