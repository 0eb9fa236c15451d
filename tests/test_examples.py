"""Run the quickstart and the lessons, and check what they print against outside values."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference_models import REFERENCE
from remarg_models import free_throws
from scipy import special, stats

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[1] / "examples"
CASES = REFERENCE["cases"]
NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?(?:e[-+]\d+)?")


@pytest.fixture
def run(tmp_path):
    """Run a script, check how many figures it saves, and return a reader of its output."""

    def start(name, figures):
        result = subprocess.run(
            [sys.executable, EXAMPLES / f"{name}.py"],
            cwd=tmp_path,
            env=os.environ | {"MPLBACKEND": "agg"},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        assert len(list(tmp_path.glob("figures/*.png"))) == figures

        def read(*marks):
            """Find each mark after the one before, and return the numbers that end its line."""
            text = result.stdout
            for mark in marks:
                assert mark in text, f"{marks} is not in:\n{result.stdout}"
                text = text.partition(mark)[2]
            return [float(number) for number in NUMBER.findall(text.partition("\n")[0])]

        return read

    return start


def assert_fit(read, heading, case, names):
    """Compare a table's estimates and standard errors with a reference fit, to the digits shown."""
    printed = [read(heading, f"\n{name} ")[:2] for name in names]
    expected = [[CASES[case][what][name] for what in ("estimates", "se")] for name in names]
    assert_allclose(printed, expected, rtol=5e-3, atol=6e-4)


def test_quickstart(run):
    read = run("quickstart", figures=0)
    assert_fit(read, "ML fit", "environment_glmm", ["alpha", "beta", "sigma"])
    loglik = CASES["environment_glmm"]["loglik"]
    assert_allclose(read("\ntotal")[0], loglik, atol=1e-3)
    assert_allclose(read("Posterior", "\nbeta")[:2], [0.21, 0.13], atol=0.02)
    # With this many people, LOO is the maximum less the number of parameters.
    assert_allclose(read("elpd_loo")[0], loglik - 3, atol=0.5)


def test_why_integrate(run):
    read = run("1_why_integrate", figures=5)
    for marks, example in [
        (("One normal", "marginal"), "gaussian"),
        (("-1 or 1", "marginal"), "two_point_symmetric"),
        (("-0.5 or 1.5", "marginal"), "two_point_shifted"),
        (("-0.5 or 1.5", "plug_in"), "two_point_plug_in"),
        (("Two subjects", "marginal"), "two_subjects_independent"),
        (("Two subjects", "shared"), "two_subjects_one_effect"),
        (("Exercise 2", "marginal"), "three_point"),
    ]:
        log = REFERENCE["worked_examples"][example]["loglik"]
        assert_allclose(read(*marks), [np.exp(log), log], atol=6e-5)
    assert read("Each subject's likelihood") == [0.2821, 0.2197]
    assert read("Exercise 3") == [0.2, 0.3, 0.06, -2.813]
    errors = CASES["abortion_glmm"]["gauss_hermite_error"]
    printed = [read(rule)[0] for rule in ("Laplace()", "(n=15)", "(n=21)")]
    assert_allclose(printed, [errors[n] for n in ("1", "15", "21")], rtol=5e-3, atol=0.06)


def test_cost_of_plugging_in(run):
    read = run("2_cost_of_plugging_in", figures=1)
    z, weights = special.roots_hermitenorm(100)
    for sigma in (0.5, 1.0, 2.0, 3.0):
        bias, se, coverage = read("Estimates", f"marginal      {sigma}")
        assert abs(bias) < 3 * se and coverage > 0.85
        # The plug-in fit estimates the log odds ratio of the population's two averages.
        averages = special.expit(np.array([[-0.5], [0.5]]) + sigma * z) @ weights / weights.sum()
        bias, se, coverage = read("Estimates", f"plug_in       {sigma}")
        assert abs(1 + bias - np.diff(special.logit(averages))[0]) < 3 * se
    assert coverage < 0.2


def test_conditional_and_marginal(run):
    read = run("3_conditional_and_marginal", figures=1)
    assert_fit(read, "Environment", "environment_glmm", ["alpha", "beta"])
    # The marginal figures are those of Agresti (2019) and of R. Balise's R companion to it.
    assert_allclose(read("Environment", "\nbeta")[2:], [0.104, 0.064] * 2, atol=6e-4)
    assert_fit(read, "Abortion", "abortion_glmm", ["beta1", "beta2", "gamma"])
    for name, gee in {"beta1": [0.1493, 0.0297], "beta2": [0.0520, 0.0270]}.items():
        assert_allclose(read("Abortion", name)[2:], gee * 2, atol=2e-3)
    slopes = ["beta1", "beta2", "beta3"]
    assert_fit(read, "Insomnia", "insomnia_glmm", slopes)
    printed = [read("multinomial GEE", name)[0] for name in slopes]
    assert_allclose(printed, [0.03361, 1.03808, 0.70776], atol=2e-4)
    assert_fit(read, "given the baseline", "insomnia_transitional", ["beta1", "beta2"])


def test_borrowing_strength(run):
    read = run("4_borrowing_strength", figures=3)
    assert_fit(read, "ML fit", "free_throws_20", ["alpha", "sigma"])
    assert read("Whiteside")[3] < read("Towns")[3] < read("Pooled proportion")[0]
    assert read("Pooled proportion", "\nsigma")[1] < 1e-4
    assert_fit(read, "A common effect", "ulcer_intercept", ["beta", "sigma_u"])
    assert_fit(read, "A varying effect", "ulcer_bivariate", ["beta", "sigma_v", "rho"])
    gain = CASES["ulcer_bivariate"]["loglik"] - CASES["ulcer_intercept"]["loglik"]
    assert_allclose(read("LR =")[0], 2 * gain, atol=5e-3)


def test_joint_model(run):
    read = run("5_joint_model", figures=2)
    case = CASES["pbc_joint"]
    assert_allclose(read("log likelihood")[0], case["loglik"], atol=2e-3)
    assert_fit(read, "ML fit", "pbc_joint", list(case["estimates"]))
    trend = case["estimates"]["beta0"] + 10 * case["estimates"]["beta1"]
    assert_allclose(read("by year", "\n10.0")[2], trend, atol=0.01)
    rising, steady = (
        [read("more years", f"\n{patient:<8}{year}")[0] for year in (1.0, 3.0, 5.0)]
        for patient in (4, 25)
    )
    assert rising[2] < rising[1] < rising[0] < steady[0] < steady[1] < steady[2]


def test_bayesian_workflow(run):
    read = run("6_bayesian_workflow", figures=4)
    # The posterior of sigma, on a grid of alpha, sigma and the standardised effect.
    alpha, sigma = np.linspace(-1, 3.5, 91)[:, None], np.arange(0.01, 4, 0.02)
    z, weights = special.roots_hermitenorm(40)
    p = special.expit(alpha[..., None] + sigma[:, None] * z)
    density = stats.norm.pdf(alpha, 0, 2) * stats.norm.pdf(sigma)
    for made, attempts in list(free_throws.SHOTS.values())[:8]:
        density = density * (stats.binom.pmf(made, attempts, p) @ weights)
    neck = density[:, sigma < 0.1].sum() / density.sum()

    _, divergences, *_, found = read("effects sampled")
    assert divergences > 0 and found < neck
    _, divergences, r_hat, _, found = read("effects integrated")
    assert divergences == 0 and r_hat < 1.01
    assert_allclose(found, neck, atol=0.03)
    for unit in ("player", "shot"):
        rows = [read(f"one {unit} out", model) for model in ("random effect", "no effect")]
        assert abs(rows[0][0] - rows[1][0]) < rows[0][3] + rows[1][3]
    assert read("Is sigma zero")[2] > 0.05


def test_trial(run):
    read = run("7_trial", figures=1)
    for name in ("intercept", "week ", "week:drug", "beta[age]", "beta[site:North]", "sigma"):
        *_, lower, upper, truth = read("truth", f"\n{name}")
        assert lower < truth < upper
    # The true shares, by quadrature over the effect, for the simulation's law of age and site.
    z, weights = special.roots_hermitenorm(60)
    levels = np.add.outer(-0.3 * (np.arange(30, 76) - 50) / 10, [0, 0.5, -0.4]).reshape(-1, 1)
    for arm, slope in (("treated", 0.2), ("control", 0.08)):
        share = (
            np.mean(special.expit(levels - 1.5 + 12 * slope + 1.8 * z) @ weights) / weights.sum()
        )
        assert_allclose(read("true parameters", arm), share, atol=0.01)
        *_, lower, upper = read(f"\n{arm}")
        assert lower < share < upper


def test_likeliest_path(run):
    read = run("8_likeliest_path", figures=1)
    for shift in (1, 2, 4):
        marginal, se, decoded, its_se, _ = read(f"\nshift {shift}")
        assert abs(marginal - 0.8) < 3 * se
        assert (decoded - 0.8 > 4 * its_se) == (shift < 4)
