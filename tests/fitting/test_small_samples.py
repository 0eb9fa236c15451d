"""Satterthwaite's degrees of freedom, against lmerTest and the analysis of variance."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro import plate, sample
from scipy import stats

import remarg

SIZE = 5  # of a cluster in the simulated trial
# By clusters and intraclass correlation: the percentages that t and normal intervals cover.
COVERAGE = {
    6: [(96.2, 93.9), (95.0, 90.6), (94.9, 88.3)],
    10: [(96.0, 94.4), (95.1, 92.2), (95.0, 91.5)],
    30: [(95.4, 94.7), (95.1, 94.1), (95.1, 94.1)],
}


def intercepts(g, x, y):
    alpha, beta = (sample(name, dist.Normal()) for name in ("alpha", "beta"))
    between, within = (sample(name, dist.HalfNormal()) for name in ("between", "within"))
    with plate("cluster", g.max() + 1):
        u = sample("u", dist.Normal(0, between))
    sample("y", dist.Normal(alpha + beta * x + u[g], within), obs=y)


def slopes(g, x, y):
    beta = sample("beta", dist.Normal().expand([2]))
    root = sample("sd", dist.HalfNormal().expand([2]))[:, None] * sample("r", dist.LKJCholesky(2))
    with plate("cluster", g.max() + 1):
        b = beta + sample("b", dist.MultivariateNormal(jnp.zeros(2), scale_tril=root))
    sample("y", dist.Normal(b[g, 0] + b[g, 1] * x, sample("within", dist.HalfNormal())), obs=y)


def fit_trial(y, reml=("alpha", "beta"), counts=None, **options):
    """Fit a trial with a row of `y` for each cluster, in which every second one is treated."""
    g = np.repeat(np.arange(len(y)), SIZE)
    lik = remarg.marginalize(intercepts, "u", counts=counts).bind(g, g % 2 * 1.0, y.ravel())
    return remarg.fit_ml(lik, reml=reml, **options)


def trials(count, clusters, icc=0.2):
    rng = np.random.default_rng(clusters)
    effects = rng.normal(0, icc**0.5, (count, clusters, 1))
    return effects + rng.normal(0, (1 - icc) ** 0.5, (count, clusters, SIZE))


def anova(y):
    """Return the treatment's estimate, se and df. At a variance of 0 the squares are pooled."""
    clusters, means = y.shape[-2], y.mean(axis=-1)
    control, treated = means[..., ::2], means[..., 1::2]
    between = SIZE * clusters / 2 * (control.var(axis=-1) + treated.var(axis=-1))
    within = SIZE * y.var(axis=-1).sum(axis=-1)
    pooled = between / (clusters - 2) < within / (clusters * (SIZE - 1))
    df = np.where(pooled, clusters * SIZE, clusters) - 2
    se = np.sqrt((between + pooled * within) / df * 4 / (clusters * SIZE))
    return (treated - control).mean(axis=-1), se, df


def assert_anova(fit, y):
    estimate, se, df = anova(y)
    row = fit.summary(0.9).loc["beta"]
    assert_allclose(row[["se", "df"]], [se, df], rtol=1e-2)
    assert_allclose(
        row[["lower", "upper"]], stats.t.interval(0.9, df, estimate, se), atol=1e-2 * se
    )


def test_a_balanced_trial_has_the_exact_t_interval():
    y = trials(1, 6)[0] + np.arange(6)[:, None]
    fit = fit_trial(y)
    assert_anova(fit, y)
    table = fit.summary()
    assert_allclose(table["df"], [4, 4, np.inf, np.inf], rtol=1e-3)
    assert_allclose(fit.degrees_of_freedom(np.eye(4)), table["df"], rtol=1e-6)
    ratio = fit.derive(lambda p: np.exp(p["beta"])).iloc[0]
    assert_allclose(np.log(ratio[["lower", "upper"]]), table.loc["beta", ["lower", "upper"]])
    with pytest.raises(remarg.StructureError, match="last axis of 4"):
        fit.degrees_of_freedom([0, 1])

    y = y - 0.9 * y.mean(axis=1, keepdims=True)
    fit = fit_trial(y)
    assert fit.boundary == ("between",)
    assert_anova(fit, y)
    assert np.isnan(fit.summary().loc["between", "df"])


@pytest.mark.slow
def test_other_ways_to_fit_the_trial():
    y = trials(1, 6)[0] + np.arange(6)[:, None]
    assert_anova(fit_trial(y, counts=np.full(6, 2)), np.vstack([y, y]))
    for fit in (fit_trial(y, reml=()), fit_trial(y, robust=True)):
        assert "df" not in fit.summary() and fit.degrees_of_freedom([0, 1, 0, 0]) == np.inf
    # An intercept that is not integrated out costs no degree of freedom, but is not known either.
    row = fit_trial(y, reml="beta").summary().loc["beta"]
    assert_allclose(row[["se", "df"]], [anova(y)[1] * np.sqrt(4 / 5), 5], rtol=1e-2)


@pytest.mark.slow
def test_unbalanced_slopes_match_lmertest():
    """The values are from lmerTest 3.2.1: summary and contest1D of reaction ~ days + (days | g)."""
    data = pd.read_csv(Path(__file__).parents[1] / "data" / "sleepstudy.csv")
    data["g"] = pd.factorize(data["subject"], sort=True)[0]
    g, days, y = (data.query("g < 7 and days <= g + 3")[c] for c in ("g", "days", "reaction"))
    lik = remarg.marginalize(slopes, "b").bind(g.to_numpy(), days.to_numpy(float), y.to_numpy())
    fit = remarg.fit_ml(lik, reml="beta")
    assert_allclose(fit.summary()["df"].iloc[:2], [5.82030, 5.33092], rtol=2e-3)
    day5 = fit.derive(lambda p: p["beta"] @ [1, 5]).iloc[0]
    assert_allclose(day5[["se", "df"]], [18.66196, 5.31957], rtol=2e-3)
    assert_allclose(day5[["lower", "upper"]], [239.7091, 333.9453], atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("clusters", COVERAGE)
def test_coverage(clusters):
    """The table in docs/fitting.md. Two fits show that the closed form may stand in for all."""
    for icc, expected in zip((0.05, 0.2, 0.5), COVERAGE[clusters], strict=True):
        estimate, se, df = anova(y := trials(100_000, clusters, icc))
        covered = [abs(estimate) < stats.t.ppf(0.975, n) * se for n in (df, np.inf)]
        assert_allclose(100 * np.mean(covered, axis=1), expected, atol=0.051)
        if icc == 0.2:
            for one in y[[df.argmin(), df.argmax()]]:  # with a variance above 0, and at 0
                assert_anova(fit_trial(one), one)


@pytest.mark.parametrize("law", [dist.Normal, dist.LogNormal])
def test_a_nonlinear_parameter_of_the_mean_is_not_taken_as_known(law):
    t = np.arange(6.0)

    def decay(y):
        b = sample("b", dist.Normal().expand([2]))
        rate = sample("rate", dist.Exponential())
        sd = sample("sd", dist.HalfNormal().expand([2]))
        u = sample("u", dist.Normal(b[0], sd[0]).expand([len(y), 1]))
        sample("y", law(u + b[1] * jnp.exp(-rate * t), sd[1]), obs=y)

    rng = np.random.default_rng(0)
    y = 3 * np.exp(-0.4 * t) + rng.normal(0, 0.3, (8, 1)) + rng.normal(0, 0.2, (8, 6))
    outcomes = y if law is dist.Normal else np.exp(y)
    fit = remarg.fit_ml(remarg.marginalize(decay, "u").bind(outcomes), reml="b")
    # Generalised least squares on the mean's slopes, as in nlme, at the fitted variances.
    b, rate, sd = (fit.params[name] for name in ("b", "rate", "sd"))
    slopes = np.c_[np.ones(6), np.exp(-rate * t), -b[1] * t * np.exp(-rate * t)]
    information = 8 * slopes.T @ np.linalg.solve(sd[0] ** 2 + sd[1] ** 2 * np.eye(6), slopes)
    table = fit.summary()
    assert_allclose(table["se"].iloc[:3], np.sqrt(np.diag(np.linalg.inv(information))), rtol=0.02)
    # The rate is estimated within subjects, from 48 rows less 8 subjects and 2 parameters.
    assert table.loc["rate", "df"] == pytest.approx(38, abs=2)
