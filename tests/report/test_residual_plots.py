"""The numbers that the residual plots draw, on data whose residuals are known."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import remarg

RNG = np.random.default_rng(0)
X, NOISE, GROUP = RNG.uniform(-1, 1, 2000), RNG.normal(size=2000), np.arange(2000) % 2
Y = X + (X**2 - 1 / 3) + NOISE  # the model misses the curve
RESIDUAL = stats.norm.cdf(Y - X)


def model(x, y):
    numpyro.sample("y", dist.Normal(numpyro.sample("beta", dist.Normal(0, 1)) * x, 1), obs=y)


@pytest.fixture(scope="module")
def lik():
    return remarg.marginalize(model, []).bind(X, Y)


def drawn(lik, against=None):
    ax = Figure().subplots()
    assert remarg.plot_residuals(lik, "y", against, params={"beta": 1.0}, ax=ax) is ax
    return ax, {line.get_label(): line.get_data() for line in ax.lines}


def test_the_quantile_plot_has_the_sorted_residuals_and_kolmogorovs_band(lik):
    ax, lines = drawn(lik)
    assert_allclose(lines["residuals"], [(np.arange(2000) + 0.5) / 2000, np.sort(RESIDUAL)])
    lowest = ax.collections[0].get_paths()[0].vertices[:, 1].min()
    assert lowest == pytest.approx(-1.358 / 2000**0.5, rel=0.01)


def test_the_median_follows_a_missed_curve_and_is_level_along_noise(lik):
    x, median = drawn(lik, "x")[1]["their quartiles"]
    assert_allclose(median, stats.norm.cdf(x**2 - 1 / 3), atol=0.1)
    assert min(median[0], median[-1]) > 0.6 > 0.42 > median[len(x) // 2]
    ax, lines = drawn(lik, "fitted")
    assert ax.get_xlabel() == "fitted y, by rank"
    assert_allclose(lines["their quartiles"][1], median)  # since the fitted value is x
    noise = np.random.default_rng(1).normal(size=2000)
    assert_allclose(drawn(lik, noise)[1]["their quartiles"][1], 0.5, atol=0.1)


def test_a_factor_has_the_quartiles_of_each_level_in_its_own_order(lik):
    arm = pd.Series(pd.Categorical.from_codes(GROUP, ["placebo", "drug"]), name="arm")
    ax, lines = drawn(lik, arm)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["placebo", "drug"]
    assert ax.get_xlabel() == "arm"
    assert_allclose(lines["their quartiles"][1][::3], [np.median(RESIDUAL[k::2]) for k in (0, 1)])


def test_a_column_of_a_table_is_found_by_name():
    marginal = remarg.marginalize(lambda df: model(df["x"].to_numpy(), df["y"].to_numpy()), [])
    lik = marginal.bind(pd.DataFrame({"x": X, "y": Y, "age": 50 + X}))
    age, residual = drawn(lik, "age")[1]["residuals"]
    assert_allclose(residual[np.argsort(age)], RESIDUAL[np.argsort(X)])


def test_sampling_weights_count_in_the_quantiles():
    weights = np.where(RESIDUAL < 0.5, 3.0, 1.0)
    shares, points = drawn(remarg.marginalize(model, [], weights=weights).bind(X, Y))[1][
        "residuals"
    ]
    repeated = np.repeat(RESIDUAL, weights.astype(int))
    assert_allclose(points, np.quantile(repeated, shares), atol=0.005)


@pytest.mark.parametrize(
    ("against", "message"),
    [("xx", "Did you mean 'x'"), (X[:5], "one value for each row"), (X * np.nan, "No row")],
)
def test_a_covariate_that_does_not_suit_is_refused(lik, against, message):
    with pytest.raises(remarg.StructureError, match=message):
        drawn(lik, against)
