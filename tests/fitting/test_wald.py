"""Joint Wald tests, against least squares and lmerTest."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import plate, sample
from pytest import approx
from reference_models import DATA
from scipy import stats

import remarg


def regression(design, y):
    beta = sample("beta", dist.Normal().expand([design.shape[1]]))
    sample("y", dist.Normal(design @ beta, sample("noise", dist.HalfNormal())), obs=y)


@pytest.fixture(scope="module")
def least_squares():
    rng = np.random.default_rng(0)
    design = np.c_[np.ones(30), rng.normal(size=(30, 2)) * [1, 1e4]]
    y = 0.4 * design[:, 1] + rng.normal(size=30)
    ratio = np.sum((y - y.mean()) ** 2) / np.linalg.lstsq(design, y)[1].item()
    return remarg.marginalize(regression, []).bind(design, y), ratio


def test_a_regression_gives_the_usual_statistics(least_squares):
    lik, ratio = least_squares
    test = remarg.wald_test(remarg.fit_ml(lik), ["beta[1]", "beta[2]"])
    assert (test.statistic, test.df) == (approx(30 * (ratio - 1), rel=2e-3), 2)
    assert test.p_value == approx(stats.chi2.sf(30 * (ratio - 1), 2), rel=0.01)
    test = remarg.wald_test(remarg.fit_ml(lik, reml="beta"), lambda p: p["beta"][[1, 2, 1]])
    assert (test.df, test.denominator_df) == (2, approx(27, rel=5e-3))
    assert test.p_value == approx(stats.f.sf(27 * (ratio - 1) / 2, 2, 27), rel=0.01)


def test_what_has_no_wald_test_is_refused(least_squares):
    fit = remarg.fit_ml(least_squares[0])
    for hypothesis, why in [("noise", "lr_test"), ("bta", "'beta'"), (lambda p: 1.0, "depend on")]:
        with pytest.raises(remarg.StructureError, match=why):
            remarg.wald_test(fit, hypothesis)


@pytest.mark.slow
def test_an_unbalanced_design_has_the_f_test_of_lmertest():
    """The formula is Reaction ~ factor(Days %/% 4) + (Days | Subject), less every seventh row."""
    table = pd.read_csv(DATA / "sleepstudy.csv").drop(range(0, 180, 7))
    who, days, y = pd.factorize(table["subject"])[0], table["days"].to_numpy(), table["reaction"]

    def model():
        beta, sd = (
            sample("beta", dist.Normal().expand([3])),
            sample("sd", dist.HalfNormal().expand([2])),
        )
        root = sd[:, None] * sample("corr", dist.LKJCholesky(2))
        with plate("subject", 18):
            u = sample("u", dist.MultivariateNormal(np.zeros(2), scale_tril=root))
        mean = np.c_[np.ones(len(y)), days // 4 == 1, days // 4 == 2] @ beta
        law = dist.Normal(mean + u[who, 0] + u[who, 1] * days, sample("noise", dist.HalfNormal()))
        sample("y", law, obs=y)

    fit = remarg.fit_ml(remarg.marginalize(model, "u").bind(), reml="beta")
    test = remarg.wald_test(fit, ["beta[1]", "beta[2]"])
    assert (test.statistic, test.denominator_df) == approx((6.0516, 93.838), rel=5e-3)
