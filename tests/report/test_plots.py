"""The numbers that the plots draw, against scipy and closed forms."""

import io

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.testing import assert_allclose
from reference_models import REFERENCE
from remarg_models import environment, insomnia, occupancy
from scipy import integrate, special, stats

import remarg

NAMES = ["$5 to $10", r"$\nonsense$", "_c"]
SUBJECT, X = np.repeat(np.arange(3), 2), np.tile([0.0, 1.0], 3)
Y = np.array([2.0, 3.5, -1.0, 0.5, 0.2, 1.0])
AT = {"beta": 0.8, "tau": 1.5}
SURVEY = REFERENCE["cases"]["environment_glmm"]


def linear(subject, x, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 1))
    tau = numpyro.sample("tau", dist.HalfNormal(1))
    with numpyro.plate("shop", subject.max() + 1):
        u = numpyro.sample("u", dist.Normal(0, tau))
    numpyro.sample("y", dist.Normal(beta * x + u[subject], 1), obs=y)


def linear_posterior(beta, tau):
    """Return each shop's mean residual, and the mean and sd of its effect."""
    raw, variance = (Y - beta * X).reshape(3, 2).mean(axis=1), 1 / (2 + tau**-2)
    return raw, 2 * variance * raw, variance**0.5


def one_effect(prior, outcome, y):
    def model():
        numpyro.sample("y", outcome(numpyro.sample("b", prior)), obs=y)

    return remarg.marginalize(model, "b").bind()


@pytest.fixture(scope="module")
def shops():
    return remarg.marginalize(linear, "u", coords={"shop": NAMES}).bind(SUBJECT, X, Y)


@pytest.fixture
def ax():
    return Figure(layout="constrained").subplots()


def drawn(ax, label):
    """Return the one artist whose label starts like this."""
    pairs = zip(*ax.get_legend_handles_labels(), strict=True)
    (artist,) = [artist for artist, text in pairs if text.startswith(label)]
    return artist


def marks(ax, label, shapes):
    """Return the places of the markers that have one of these shapes, and a curve's colour."""
    lines = [line for line in ax.lines if line.get_color() == drawn(ax, label).get_color()]
    return [line.get_xydata()[0].tolist() for line in lines if line.get_marker() in list(shapes)]


def assert_curve(ax, label, density):
    x, y = drawn(ax, label).get_data()
    assert_allclose(y, density(x) / density(x).max(), atol=1e-9)


def test_integrand_of_a_logistic_model(ax):
    at = SURVEY["estimates"]
    lik = environment.likelihood(rule=remarg.GaussHermite(5))
    assert remarg.plot_integrand(lik, "yes/no", params=at, ax=ax) is ax

    def likelihood(u):
        return special.expit(at["alpha"] + at["beta"] + u) * special.expit(-at["alpha"] - u)

    prior = stats.norm(0, at["sigma"]).pdf
    assert_curve(ax, "prior g(u)", prior)
    assert_curve(ax, "likelihood f(y | u)", likelihood)
    assert_curve(ax, "integrand", lambda u: prior(u) * likelihood(u))
    u = np.linspace(-20, 20, 400_001)
    top = likelihood(drawn(ax, "prior").get_xdata()).max()
    assert_allclose(drawn(ax, "plug-in").get_xydata(), [[0, likelihood(0) / top]])
    area = np.trapezoid(prior(u) * likelihood(u), u)
    assert_allclose(drawn(ax, "marginal").get_ydata(), area / top, rtol=1e-2)
    mode = u[np.argmax(prior(u) * likelihood(u))]
    p = special.expit(at["alpha"] + mode + np.array([0, at["beta"]]))
    sd = (p @ (1 - p) + at["sigma"] ** -2) ** -0.5
    nodes = mode + sd * special.roots_hermitenorm(5)[0]
    assert_allclose(drawn(ax, "nodes").get_xdata(), nodes, atol=1e-4)


def test_integrand_of_a_positive_effect_reaches_its_edge(ax):
    remarg.plot_integrand(one_effect(dist.Gamma(1.0, 1.0), dist.Poisson, 3), 0, ax=ax)
    assert_curve(ax, "integrand", stats.gamma(4, scale=0.5).pdf)
    z, nodes = drawn(ax, "prior").get_xdata(), drawn(ax, "nodes").get_xdata()
    assert 0 < z[0] < 0.05 and z[-1] > stats.gamma(4, scale=0.5).ppf(0.99)
    # The nodes cover the integrand on the effect's own scale.
    assert_allclose(np.trapezoid(stats.gamma(4, scale=0.5).pdf(nodes), nodes), 1, atol=0.05)


def test_integrand_of_a_discrete_effect(ax):
    prior = remarg.Discrete([1.5, -0.5], [0.2, 0.8])
    remarg.plot_integrand(one_effect(prior, lambda b: dist.Bernoulli(logits=b), 1), 0, ax=ax)
    product = np.array([0.8, 0.2]) * special.expit([-0.5, 1.5])
    assert_allclose(drawn(ax, "integrand").datavalues, product / product.max())
    assert_allclose(ax.get_xticks(), [-0.5, 1.5])


def test_integrand_of_a_vector_is_a_slice_through_the_mode(ax):
    cov = np.array([[1.0, 0.6], [0.6, 2.0]])
    lik = one_effect(dist.MultivariateNormal(0, cov), lambda b: dist.Normal(b.sum(), 1), 3.0)
    remarg.plot_integrand(lik, 0, component=1, ax=ax)
    first, _ = 3 * cov.sum(axis=1) / (cov.sum() + 1)
    assert_curve(ax, "prior", stats.norm(0.6 * first, np.sqrt(2 - 0.36)).pdf)
    assert_curve(ax, "likelihood", stats.norm(3 - first).pdf)


def test_a_simplex_has_no_slice(ax):
    lik = one_effect(dist.Dirichlet(np.array([[3.0, 4.0]] * 3)), dist.Categorical, np.ones(3, int))
    with pytest.raises(remarg.StructureError, match="simplex"):
        remarg.plot_integrand(lik, 0, ax=ax)


def test_integrand_finds_a_subject_in_a_later_part(ax):
    marginal = remarg.marginalize(linear, "u")
    parts = [marginal.bind(SUBJECT[:4], X[:4], Y[:4]), marginal.bind(SUBJECT[:2], X[4:], Y[4:])]
    remarg.plot_integrand(remarg.combine(parts), 2, params=AT, ax=ax)
    _, mean, sd = linear_posterior(**AT)
    assert_curve(ax, "integrand", stats.norm(mean[2], sd).pdf)
    assert_allclose(drawn(ax, "nodes").get_xdata(), [mean[2]])


def test_variants(shops, ax):
    taus, residuals = np.array([0.5, 1.5, 9.0]), Y - AT["beta"] * X
    remarg.plot_variants(shops, "tau", taus, params=AT, relative=False, ax=ax)
    laws = [stats.multivariate_normal(cov=np.eye(2) + tau**2) for tau in taus]
    marginal = [law.logpdf(residuals.reshape(3, 2)).sum() for law in laws]
    plugged = stats.norm.logpdf(residuals).sum()
    assert_allclose(drawn(ax, "marginal").get_xydata(), np.transpose([taus, marginal]))
    assert_allclose(drawn(ax, "plug-in").get_ydata(), plugged)
    assert_allclose(drawn(ax, "expected").get_ydata(), plugged - 3 * taus**2)
    (dot,) = [line for line in ax.lines if line.get_marker() == "o"]
    best = np.mean(residuals.reshape(3, 2).mean(axis=1) ** 2) - 1 / 2
    top = stats.multivariate_normal(cov=np.eye(2) + best).logpdf(residuals.reshape(3, 2)).sum()
    assert_allclose(dot.get_xydata(), [[best**0.5, top]], rtol=1e-3)

    ax.clear()
    remarg.plot_variants(shops, "tau", taus, params=AT, ax=ax)
    x, y = drawn(ax, "marginal").get_data()
    assert_allclose(y[np.isin(x, taus)], marginal - top, atol=1e-6)
    assert_allclose(marks(ax, "marginal", "o"), [[best**0.5, 0]], rtol=1e-3)
    assert_allclose(drawn(ax, "plug-in at the prior mean of u").get_ydata(), 0, atol=1e-9)
    assert marks(ax, "expected", "<") == [[0.5, 0]] and not marks(ax, "plug-in", "o<>")


@pytest.mark.slow
def test_the_default_range_reaches_the_variants_maxima(ax):
    fit = remarg.fit_ml(environment.likelihood())
    remarg.plot_variants(fit, "alpha", ax=ax)
    assert_allclose(marks(ax, "marginal", "o"), [[SURVEY["estimates"]["alpha"], 0]], atol=1e-3)
    # With u at 0, the expected number of 1,144 people's yeses equals the 693 that were seen.
    ((alpha, _),) = marks(ax, "plug-in", "o")
    assert_allclose(1144 * special.expit([alpha, alpha + fit.params["beta"]]).sum(), 693, atol=0.1)
    assert -15 < ax.get_ylim()[0] < -5


@pytest.mark.slow
def test_variants_along_an_sd_of_zero_and_a_correlation(ax):
    flat = remarg.marginalize(linear, "u").bind(SUBJECT, X, X)
    remarg.plot_variants(remarg.fit_ml(flat), "tau", variants="marginal", ax=ax)
    assert 0 < marks(ax, "marginal", "<")[0][0] < 0.05

    def paired(y):
        root = numpyro.sample("r", dist.LKJCholesky(2))
        with numpyro.plate("pair", len(y)):
            b = numpyro.sample("b", dist.MultivariateNormal(np.zeros(2), scale_tril=root))
            numpyro.sample("y", dist.Normal(b, 1).to_event(1), obs=y)

    ax.clear()
    lik, y = remarg.marginalize(paired, "b").bind(Y.reshape(3, 2)), Y.reshape(3, 2)
    remarg.plot_variants(
        lik, "r[1, 0]", [-0.5, 0.7], params={"r": np.eye(2)}, relative=False, ax=ax
    )
    expected = [
        stats.multivariate_normal(cov=[[2, r], [r, 2]]).logpdf(y).sum() for r in (-0.5, 0.7)
    ]
    assert_allclose(drawn(ax, "marginal").get_ydata(), expected)


def test_error(ax):
    remarg.plot_error(environment.likelihood(), [15], params=SURVEY["estimates"], ax=ax)
    errors = SURVEY["gauss_hermite_error"]
    assert_allclose(drawn(ax, "Laplace").get_xydata(), [[1, abs(errors["1"])]], rtol=1e-2)
    assert_allclose(drawn(ax, "adaptive").get_xydata(), [[15, abs(errors["15"])]], rtol=1e-2)
    assert drawn(ax, "default").get_ydata() < 1e-4


def test_effects_are_sorted_and_keep_their_labels_literal(shops):
    ax = remarg.plot_effects(shops, params=AT)
    plt.close(ax.figure)
    _, mean, sd = linear_posterior(**AT)
    assert [label.get_text() for label in ax.get_yticklabels()] == list(
        np.take(NAMES, np.argsort(mean))
    )
    assert_allclose(drawn(ax, "mean").get_xdata(), np.sort(mean))
    limits = np.array(drawn(ax, "95%").get_segments())[..., 0]
    assert_allclose(limits, np.sort(mean)[:, None] + [-1.96 * sd, 1.96 * sd], atol=0.25)
    ax.figure.savefig(io.BytesIO())  # as a formula, the second label would raise
    assert not any(text.get_parse_math() for text in ax.findobj(Text) if "$" in text.get_text())


def test_many_class_labels_are_drawn_as_probabilities_by_rank(ax):
    at, data = occupancy.TRUTH, occupancy.data()
    remarg.plot_effects(occupancy.likelihood(), params=at, ax=ax)
    absent = special.expit(-at["beta0"] - at["beta1"] * data["forest"])
    missed = special.expit(-at["alpha0"] - at["alpha1"] * data["wind"]).prod(axis=1)
    expected = absent / (absent + (1 - absent) * missed) * ~data["y"].any(axis=1)
    assert_allclose(drawn(ax, "class 0").get_data().values, np.sort(expected)[::-1], atol=1e-9)
    assert ax.get_ylabel() == "site, by rank"


def test_shrinkage_matches_by_label_and_averages_over_draws(shops, ax):
    raw, first, _ = linear_posterior(0.8, 1.5)
    second = linear_posterior(0.8, 0.5)[1]
    draws = {"beta": np.array([0.8, 0.8]), "tau": np.array([1.5, 0.5])}
    remarg.plot_shrinkage(shops, "u", pd.Series(raw, NAMES)[::-1], params=draws, ax=ax)
    assert_allclose(drawn(ax, "own data").get_xdata(), np.sort(raw))
    assert_allclose(drawn(ax, "mean").get_xdata(), np.sort(first + second) / 2)
    assert_allclose(drawn(ax, "population").get_xdata(), 0, atol=1e-9)


def test_curves_of_subjects(shops, ax):
    rows = {"subject": np.arange(3), "x": np.zeros(3), "y": None}
    remarg.plot_curves(shops, "y", {"x": [0.0, 2.0]}, rows, params=AT, ax=ax)
    expected = np.sort(linear_posterior(**AT)[1])[:, None] + [0, 2 * AT["beta"]]
    assert_allclose([line.get_ydata() for line in ax.lines[:3]], expected)


def test_population_curve_of_an_ordinal_outcome_honours_counts(ax):
    at = {"alpha": np.array([-3, -1.5, 0.5]), "beta1": 0.4, "beta2": 1.6, "beta3": 1, "sigma": 2}
    lik = insomnia.likelihood()
    remarg.plot_curves(lik, "y", {"followup": [0, 1]}, at_most=1, params=at, ax=ax)
    shares = insomnia.TABLE.sum(axis=(1, 2)) / insomnia.TABLE.sum()
    logits = -1.5 + np.array([[0.4, 3.0], [0.0, 1.6]])  # by arm and occasion
    average, _ = integrate.quad_vec(
        lambda z: special.expit(logits + 2 * z) * stats.norm.pdf(z), -10, 10
    )
    assert_allclose(drawn(ax, "population").get_ydata(), shares @ average, atol=1e-6)
    assert_allclose(drawn(ax, "at the prior").get_ydata(), shares @ special.expit(logits))


@pytest.mark.parametrize(
    ("plot", "arguments", "options", "message"),
    [
        (remarg.plot_integrand, ["nobody"], {}, "`subject` must be one of"),
        (remarg.plot_integrand, ["_c"], {"site": "tau"}, "no effect 'tau'"),
        (remarg.plot_integrand, ["_c"], {"params": {"beta": [0, 1], "tau": [1, 2]}}, "draws"),
        (remarg.plot_variants, ["sigma", [1, 2]], {}, "`parameter` must be one of"),
        (remarg.plot_variants, ["tau"], {}, "Give `values`"),
        (remarg.plot_variants, ["tau", [1, 2]], {"variants": ["laplace"]}, "`variants` must"),
        (remarg.plot_effects, ["v"], {}, "no site 'v'"),
        (remarg.plot_effects, [], {"component": "slope"}, "`component` must be one of"),
        (remarg.plot_shrinkage, ["u", [1, 2]], {}, "one estimate for each shop"),
        (remarg.plot_curves, ["y", "x"], {}, "`along` must give"),
        (remarg.plot_curves, ["y", {"x": [0.0, 1.0]}], {"at_most": 1}, "categorical"),
    ],
)
def test_bad_requests_are_refused(shops, ax, plot, arguments, options, message):
    with pytest.raises(remarg.StructureError, match=message):
        plot(shops, *arguments, **{"params": AT, "ax": ax, **options})


def test_error_needs_a_continuous_effect(ax):
    with pytest.raises(remarg.StructureError, match="continuous effects"):
        remarg.plot_error(occupancy.likelihood(), params=occupancy.TRUTH, ax=ax)
