"""`nuts` hides neither a mode nor a tail, and its container says what the data say."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers, plate, sample
from numpyro.infer import MCMC, NUTS
from oracles import G, N, X, Y, gaussian_marginal, normal
from scipy import special, stats

import remarg
from remarg import StructureError

QUICK = {"seed": 0, "num_chains": 2, "num_samples": 200, "progress_bar": False}


def flat(group, name):
    return group[name].values.reshape(-1, *group[name].shape[2:])


def intercepts(mean, y=Y):
    with plate("subject", N):
        u = sample("u", dist.Normal())
    with plate("row", len(G)):
        sample("y", dist.Normal(mean + u[G]), obs=y)


def test_two_modes_of_unequal_width_get_their_mass():
    def curve(a):
        return 6 * jnp.where(a > 0, a, -3 * a) ** 2

    lik = remarg.marginalize(
        lambda: intercepts(curve(sample("a", dist.Normal())), X + 9), "u"
    ).bind()
    grid = np.linspace(-2, 2, 2001)
    logs = [
        gaussian_marginal(X + 9 - m, np.eye(N)[G], 1.0, G).sum() for m in np.asarray(curve(grid))
    ]
    right = special.softmax(logs + normal(grid))[grid > 0].sum()
    idata = remarg.nuts(lik, seed=0, per_subject=False, progress_bar=False)
    assert (flat(idata.posterior, "a") > 0).mean() == pytest.approx(right, abs=0.04)
    a = flat(idata.posterior, "a")[:3]
    assert_allclose(
        flat(idata.sample_stats, "lp")[:3], [lik.total({"a": v}) + normal(v) for v in a]
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["period", "probability"])
def test_modes_that_only_the_prior_tells_apart(kind):
    def model():
        if kind == "period":
            mean = 9 * jnp.sin(sample("a", dist.Normal(3, 2)) * (np.arange(9) % 3))
            intercepts(mean, 9 * np.sin(np.arange(9) % 3))
        else:
            a = sample("a", dist.Beta(2, 1))
            intercepts(400 * a * (1 - a), np.full(9, 64.0))

    a = flat(
        remarg.nuts(remarg.marginalize(model, "u").bind(), seed=0, progress_bar=False).posterior,
        "a",
    )
    weights = stats.norm.pdf([1, 1 + 2 * np.pi], 3, 2)
    border, right = (4, weights[1] / weights.sum()) if kind == "period" else (0.5, 0.8)
    assert (a > border).mean() == pytest.approx(right, abs=0.04)


@pytest.mark.slow
def test_the_classes_of_a_mixture_keep_their_labels():
    y = np.random.default_rng(0).normal(np.repeat([-1.0, 3], [40, 20]))

    def model():
        means, share = sample("means", dist.Normal(0, 5).expand([2])), sample("p", dist.Uniform())
        with plate("subject", 60):
            sample("y", dist.Normal(means[sample("z", dist.Bernoulli(share))]), obs=y)

    means = flat(remarg.nuts(remarg.marginalize(model, "z").bind(), **QUICK).posterior, "means")
    assert len(np.unique(means[:, 0] < means[:, 1])) == 1


@pytest.mark.slow
def test_a_tail_that_needs_the_integrands_second_mode():
    y = np.array([2.0, 3.3, 4.1, 2.7, 3.6])

    def model():
        a, s = sample("a", dist.Normal(1, 1)), sample("s", dist.HalfNormal(2))
        with plate("subject", 5):
            sample("y", dist.Normal(sample("u", dist.Normal(a, s)) ** 2, 0.3), obs=y)

    a, s, u = np.linspace(-4, 5, 181), np.linspace(0.02, 8, 400), np.linspace(-3, 3, 601)
    rows = stats.norm.pdf(u, a[:, None, None], s[:, None]) @ stats.norm.pdf(y, u[:, None] ** 2, 0.3)
    mass = (rows.prod(-1) * stats.norm.pdf(a[:, None], 1) * stats.norm.pdf(s, 0, 2)).sum(0)
    idata = remarg.nuts(remarg.marginalize(model, "u").bind(), seed=0, progress_bar=False)
    share = (flat(idata.posterior, "s") > 1.5).mean()
    assert share == pytest.approx(mass[s > 1.5].sum() / mass.sum(), abs=0.025)


def test_a_positive_parameter_whose_prior_an_effect_reaches_has_its_jacobian():
    def model():
        u = sample("u", dist.Normal())
        sample("y", dist.Normal(u), obs=0.0)
        sample("rate", dist.LogNormal(u, 1))

    idata = remarg.nuts(remarg.marginalize(model, "u").bind(), seed=0, progress_bar=False)
    assert np.log(flat(idata.posterior, "rate")).mean() == pytest.approx(0, abs=0.12)


def test_masked_rows_names_and_labels_survive_into_a_file(tmp_path):
    seen = np.arange(9) != 4

    def model(x):
        mean = numpyro.deterministic("mean", sample("b", dist.Normal()) * x)
        with plate("chain", N):
            u = sample("u", dist.Normal())
        with plate("row", 9), handlers.mask(mask=seen):
            sample("y", dist.Poisson(jnp.exp(mean + u[G])), obs=np.where(seen, Y, -99))

    labels = pd.MultiIndex.from_product([["north", "south"], pd.period_range("2020", periods=2)])
    marginal = remarg.marginalize(
        handlers.scope(model, "arm"), "arm/u", coords={"arm/chain": labels}
    )
    lik = marginal.bind(np.where(seen, X, np.nan))
    with pytest.warns(UserWarning, match="tree depth"):
        idata = remarg.nuts(lik, predictive="same", rows=True, max_tree_depth=1, **QUICK)
    idata.to_netcdf(path := str(tmp_path / "run.nc"))
    saved = az.from_netcdf(path)
    assert saved.posterior["arm.chain"].values[2] == "south, 2020-01-01"
    assert saved.sample_stats["reached_max_treedepth"].all()
    arrays = [
        saved[group]["arm.y"]
        for group in ("observed_data", "log_likelihood", "posterior_predictive")
    ]
    assert {array.dims[-1] for array in arrays} == {"arm.row"}
    for array in (*arrays, saved.posterior["arm.mean"]):
        assert_array_equal(np.isnan(array), np.broadcast_to(~seen, array.shape))
    slope = remarg.predict(lik, "arm/b", population=True, params=saved)["estimate"].item()
    assert slope == pytest.approx(flat(saved.posterior, "arm.b").mean())


@pytest.mark.parametrize("predictive", ["same", "new"])
def test_each_person_behind_a_count_is_replicated_on_their_own(predictive):
    y, counts = np.array([[0.0, 1], [3, 2]]), np.array([3, 2])

    def model():
        a = sample("a", dist.Normal(0, 0.01))
        with plate("person", 2, dim=-2):
            sample("y", dist.Normal(a + sample("u", dist.Normal(0, 2))), obs=y)

    lik = remarg.marginalize(model, "u", counts=counts).bind()
    idata = remarg.nuts(lik, seed=0, predictive=predictive, rows=True, progress_bar=False)
    assert_array_equal(idata.observed_data["y"], np.repeat(y, counts, axis=0))
    barred = ("loo_pit_needs_predictive_same",) * (predictive == "new")
    assert idata.log_likelihood["y"].dims == idata.posterior_predictive["y"].dims + barred
    variance, means = (4 / 9, 4 / 9 * y.sum(1)) if predictive == "same" else (4, np.zeros(2))
    drawn = flat(idata.posterior_predictive, "y").reshape(-1, 10)
    assert_allclose(drawn.mean(0), np.repeat(means, 2 * counts), atol=0.15)
    assert_allclose(
        np.cov(drawn.T), np.kron(np.eye(5), variance + np.eye(2)), atol=0.08 * (1 + variance)
    )


def test_a_reserved_name_is_refused_before_sampling():
    lik = remarg.marginalize(lambda: intercepts(sample("chain", dist.Normal())), "u").bind()
    with pytest.raises(StructureError, match="reserves the name 'chain'"):
        remarg.nuts(lik, seed=0)


def test_a_run_that_only_warmed_up_is_refused():
    marginal = remarg.marginalize(lambda: intercepts(sample("a", dist.Normal())), "u")
    mcmc = MCMC(NUTS(marginal), num_warmup=5, num_samples=5, progress_bar=False)
    mcmc.warmup(jax.random.key(0), collect_warmup=True)
    with pytest.raises(StructureError, match="only warmed up"):
        remarg.to_arviz(marginal.bind(), mcmc)


def test_each_correlation_of_a_batch_of_matrices_is_printed_once():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(2, 40, 1)) + rng.normal(size=(2, 40, 2))

    def model():
        correlations = sample("R", dist.LKJ(2).expand([2]))
        sample("y", dist.MultivariateNormal(0, 2 * correlations[:, None]), obs=y)

    table = remarg.fit_ml(remarg.marginalize(model, []).bind()).summary()
    grid = np.linspace(-0.99, 0.99, 1981)
    logs = [
        stats.multivariate_normal([0, 0], [[2, 2 * r], [2 * r, 2]]).logpdf(y).sum(1) for r in grid
    ]
    assert list(table.index) == ["R[0, 1, 0]", "R[1, 1, 0]"]
    assert_allclose(table["estimate"], grid[np.argmax(logs, axis=0)], atol=2e-3)
