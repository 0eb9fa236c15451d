"""The arviz container, from `nuts` and from a stock run."""

import arviz as az
import jax
import jax.numpy as jnp
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import oracles
import pytest
from effect_kinds import LEVELS, SHARES, discrete, kind, scalar
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer import MCMC, NUTS, DiscreteHMCGibbs
from oracles import SIGMA, G, X, Y
from scipy import special, stats

import remarg
from remarg import StructureError

pytestmark = pytest.mark.filterwarnings("ignore:Estimated shape parameter")
PRIORS = {"a": stats.norm(), "sigma": stats.gamma(4, scale=1 / 5)}
LABELS = ["ann", "bob", "cy/d", "eve"]


def model(g, x, y=None):
    a, sigma = numpyro.sample("a", dist.Normal(0, 1)), numpyro.sample("sigma", dist.Gamma(4, 5))
    with numpyro.plate("person", 4):
        u = numpyro.deterministic("u", sigma * numpyro.sample("z", dist.Normal()))
    numpyro.sample("y", dist.Poisson(jnp.exp(a + x + u[g])), obs=y)


def run(kernel, *args, draws=4000, **options):
    mcmc = MCMC(kernel, num_warmup=draws // 10, num_samples=draws, progress_bar=False)
    mcmc.run(jax.random.key(0), *args, **options)
    return mcmc


def flat(group, name):
    values = group[name].to_numpy()
    return values.reshape(-1, *values.shape[2:])


def assert_same_law(first, second):
    """Compare two moments, with Monte Carlo errors from the means of batches."""
    for power in (1, 2):
        a, b = ((x**power).reshape(40, -1, *x.shape[1:]).mean(1) for x in (first, second))
        assert np.all(np.abs(a.mean(0) - b.mean(0)) < 4 * np.hypot(stats.sem(a), stats.sem(b)))


@pytest.fixture(scope="module")
def lik():
    return remarg.marginalize(model, "z", coords={"person": LABELS}).bind(G, X, Y)


@pytest.fixture(scope="module")
def idata(lik):
    return remarg.nuts(lik, seed=0, predictive="same", rows=True, progress_bar=False)


@pytest.fixture(scope="module")
def stock():
    kernel = NUTS(remarg.marginalize(discrete, "u"))
    return run(kernel, G, X, Y, draws=2000, extra_fields=("energy",))


def test_nuts_agrees_with_sampling_continuous_effects(idata):
    sampled = jax.jit(lambda: run(NUTS(model, target_accept_prob=0.9), G, X, Y).get_samples())()
    for name in ("a", "sigma", "z", "u"):
        assert_same_law(flat(idata.posterior, name), np.asarray(sampled[name]))
    assert len(np.unique(flat(idata.posterior, "z"))) == 4 * 4000


def test_a_stock_run_agrees_with_sampling_discrete_effects(stock):
    def labelled():
        c = numpyro.sample("c", dist.Categorical(jnp.tile(SHARES, (4, 1))))
        a = numpyro.sample("a", dist.Normal(0, 1))
        numpyro.sample("y", dist.Poisson(jnp.exp(a + X + jnp.asarray(LEVELS)[c[G]])), obs=Y)

    sampled = run(DiscreteHMCGibbs(NUTS(labelled)), draws=8000).get_samples()
    idata = remarg.to_arviz(kind("discrete").lik, stock, predictive="new")
    assert_array_equal(flat(idata.posterior, "a"), stock.get_samples()["a"])
    assert_same_law(flat(idata.posterior, "a"), np.asarray(sampled["a"]))
    assert_same_law(flat(idata.posterior, "u"), LEVELS[sampled["c"]])
    assert "energy" in idata.sample_stats
    rates = np.exp(flat(idata.posterior, "a")[:, None] + X) * (SHARES @ np.exp(LEVELS))
    residuals = flat(idata.posterior_predictive, "y") - rates
    assert np.all(np.abs(residuals.mean(0)) < 4 * stats.sem(residuals))


def test_the_log_likelihoods_are_marginal_by_subject_and_conditional_by_row(idata):
    a, sigma, u = (flat(idata.posterior, name) for name in ("a", "sigma", "u"))
    marginal = idata.log_likelihood["marginal"]
    assert marginal.dims == ("chain", "draw", "person")
    assert list(marginal["person"].values) == LABELS
    for i in (0, 2345, sigma.argmax(), sigma.argmin()):
        expected = oracles.random_intercept(sigma[i], a[i] + X)
        assert_allclose(flat(idata.log_likelihood, "marginal")[i], expected, atol=1e-3)
    log_rate = a[:, None] + X + u[:, G]
    assert_allclose(flat(idata.log_likelihood, "y"), oracles.poisson(Y, log_rate))
    residuals = (flat(idata.posterior_predictive, "y") - np.exp(log_rate)) / np.exp(log_rate / 2)
    assert_allclose(residuals.std(0), 1, atol=0.08)
    assert_array_equal(idata.observed_data["y"], Y)


def test_arviz_summarises_plots_and_saves_it(lik, idata, stock, tmp_path):
    assert az.summary(idata, var_names=["a", "sigma"])["r_hat"].astype(float).max() < 1.02
    other = remarg.to_arviz(kind("discrete").lik, stock, predictive="new")
    ranking = az.compare({"normal": idata, "three points": other}, var_name="marginal")
    assert set(ranking.index) == {"normal", "three points"}
    matplotlib.use("agg")
    az.plot_trace(idata, var_names=["sigma", "u"])
    az.plot_energy(idata)
    plt.close("all")
    idata.to_netcdf(path := str(tmp_path / "run.nc"))
    loaded = az.from_netcdf(path)
    assert list(loaded.posterior["person"].values) == LABELS
    assert_array_equal(loaded.log_likelihood["marginal"], idata.log_likelihood["marginal"])
    sigma = remarg.predict(lik, "sigma", population=True, params=loaded, draws=4000)
    assert sigma["estimate"].item() == pytest.approx(flat(idata.posterior, "sigma").mean())


@pytest.mark.slow
def test_the_prior_groups_follow_the_model(lik):
    idata = remarg.nuts(lik, seed=0, prior=True)
    for name, law in PRIORS.items():
        assert stats.kstest(flat(idata.prior, name), law.cdf).pvalue > 1e-3
    a, sigma, z, u = (flat(idata.prior, name) for name in ("a", "sigma", "z", "u"))
    assert stats.kstest(z.ravel(), "norm").pvalue > 1e-3
    assert_allclose(u, sigma[:, None] * z)
    rate = np.exp(a[:, None] + X + u[:, G])
    assert np.std((flat(idata.prior_predictive, "y") - rate) / rate**0.5) == pytest.approx(1, 0.05)
    assert list(idata.prior["person"].values) == LABELS
    assert idata.prior_predictive["y"].dims == ("chain", "draw", *idata.observed_data["y"].dims)


def loo_pit(idata):
    return az.loo_pit(idata)["y"]


def test_arviz_checks_the_prior_and_the_predictions(idata):
    assert list(idata.log_prior.data_vars) == list(PRIORS)
    for name, law in PRIORS.items():
        assert_allclose(idata.log_prior[name], law.logpdf(idata.posterior[name]))
    sensitivity = az.psense(idata, var_names=["a", "sigma"])
    assert all(0 < sensitivity[name] < 1 for name in ("a", "sigma"))
    assert np.all(np.abs(loo_pit(idata) - 0.5) <= 0.5)


@pytest.mark.slow
def test_loo_pit_is_right_for_the_same_subjects_and_fails_for_new_ones(tmp_path):
    def gaussian():
        u = numpyro.sample("u", dist.Normal(0, SIGMA), sample_shape=(4,))
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal()) + u[G], 2), obs=Y * 0.5)

    lik = remarg.marginalize(gaussian, "u").bind()
    precision = np.linalg.inv(1 + SIGMA**2 * (G[:, None] == G) + 4 * np.eye(len(G)))
    expected = stats.norm.cdf(precision @ Y * 0.5 / np.sqrt(np.diag(precision)))
    same, new = (remarg.nuts(lik, seed=0, predictive=p, rows=True) for p in ("same", "new"))
    assert_allclose(loo_pit(same), expected, atol=0.04)
    new.to_netcdf(path := str(tmp_path / "new.nc"))
    for barred in (new, az.from_netcdf(path)):
        with pytest.raises(ValueError, match="needs_predictive_same"):
            loo_pit(barred)
    assert az.compare({"same": same, "new": new}, var_name="y")["elpd_diff"].abs().max() < 1e-9
    matplotlib.use("agg")
    az.plot_ppc_dist(new)
    plt.close("all")


@pytest.mark.slow
def test_parts_share_a_prior_draw_and_each_person_has_a_count_of_their_own():
    def counted(y):
        a = numpyro.sample("a", dist.Normal(3, 0.5))
        with numpyro.plate("person", len(y)):
            u = numpyro.sample("u", dist.Normal(0, 0.5))
            numpyro.sample("y", dist.Poisson(jnp.exp(a + u)), obs=y)

    first = remarg.marginalize(counted, "u", counts=[2, 1]).bind(np.array([18.0, 30.0]))
    lik = remarg.combine([first, remarg.marginalize(counted, "u").bind(np.array([11.0, 25.0]))])
    idata = remarg.nuts(lik, seed=0, prior=True, per_subject=False)
    y = flat(idata.prior_predictive, "y")
    mean = np.exp(3.25)  # the moments of a lognormal mixture of Poisson laws
    correlation = np.expm1(0.25) / (np.expm1(0.5) + 1 / mean)
    assert_allclose(y.mean(0), np.full(5, mean), rtol=0.06)
    assert_allclose(np.corrcoef(y.T)[np.triu_indices(5, 1)], correlation, atol=0.08)
    assert idata.observed_data["y"].dtype == int
    matplotlib.use("agg")
    az.plot_ppc_rootogram(idata, group="prior_predictive", visuals={"observed_markers": {}})
    plt.close("all")


def test_to_arviz_refuses_a_run_on_something_else(lik, stock):
    marginal = remarg.marginalize(discrete, "u")
    for other in (marginal.bind(G, X, Y[::-1]), kind("scalar").lik):
        with pytest.raises(StructureError, match="another model or other data"):
            remarg.to_arviz(other, stock)
    with pytest.raises(StructureError, match="did not sample the parameters"):
        remarg.to_arviz(lik, stock)
    with pytest.raises(StructureError, match="has been run"):
        remarg.to_arviz(lik, stock.get_samples())


def test_loo_leaves_out_one_person_and_no_empty_subject():
    def masked(seen):
        u = numpyro.sample("u", remarg.Discrete(LEVELS, SHARES), sample_shape=(4,))
        law = dist.Poisson(jnp.exp(numpyro.sample("a", dist.Normal(0, 1)) + X + u[G]))
        numpyro.sample("y", law.mask(seen), obs=Y)

    counts, seen = np.array([5, 2, 0, 7]), G != 1
    lik = remarg.marginalize(masked, "u", counts=counts).bind(seen)
    idata = remarg.nuts(lik, seed=0, rows=True, progress_bar=False)
    masked = np.repeat([False, True, False], [5 * 3, 2 * 1, 7 * 2])
    assert_array_equal(np.isnan(idata.log_likelihood["y"]), np.broadcast_to(masked, (4, 1000, 31)))

    a = np.linspace(-3, 3, 601)
    rows = oracles.poisson(Y, a[:, None, None] + LEVELS[:, None] + X) * seen
    each = special.logsumexp(oracles.by_subject(rows, G), 1, SHARES[:, None])
    joint = (oracles.normal(a) + each @ counts)[:, None]
    left_out = special.logsumexp(joint) - special.logsumexp(joint - each, 0)
    loo = az.loo(idata, var_name="marginal", pointwise=True)
    found = loo.elpd_i
    assert_allclose(found, np.repeat(left_out, [5, 0, 0, 7]), atol=0.05)


def test_one_crossed_block_gives_loo_no_subjects():
    def crossed():
        u = numpyro.sample("u", dist.Normal(0, SIGMA), sample_shape=(4,))
        v = numpyro.sample("v", dist.Normal(0, 0.5), sample_shape=(2,))
        mean = numpyro.sample("a", dist.Normal(0, 1)) + u[G] + v[(X > 0).astype(int)]
        numpyro.sample("y", dist.Normal(mean, 1), obs=Y)

    lik = remarg.marginalize(crossed, ["u", "v"]).bind()
    with pytest.warns(UserWarning, match="one connected block"):
        idata = remarg.nuts(lik, seed=0, num_chains=2, rows=True, progress_bar=False)
    assert list(idata.log_likelihood.data_vars) == ["y"]
    loadings = np.hstack([SIGMA * np.eye(4)[G], 0.5 * np.eye(2)[(X > 0) * 1], np.ones((9, 1))])
    mean, sd = oracles.gaussian_effects(Y, loadings, 1.0)
    u = flat(idata.posterior, "u") / SIGMA
    assert_allclose(u.mean(0), mean[:4], atol=0.08)
    assert_allclose(u.std(0), sd[:4], rtol=0.07)
    fit = remarg.fit_ml(lik)
    assert fit.bic == pytest.approx(-2 * fit.log_likelihood + np.log(4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_samples": 10**9}, "per_subject=False"),
        ({"num_chains": 0}, "`num_chains`"),
        ({"predictive": True}, "`predictive`"),
        ({"rows": True, "per_subject": False}, "need per_subject=True"),
    ],
)
def test_a_request_out_of_reach_is_refused_before_sampling(options, message):
    with pytest.raises(StructureError, match=message):
        remarg.nuts(remarg.marginalize(scalar, "u").bind(G, X, Y), seed=0, **options)
