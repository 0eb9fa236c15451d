"""The wrapped model under numpyro's own inference and handlers."""

import contextlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, handlers, plate, sample
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, log_likelihood
from numpyro.infer.autoguide import AutoDelta
from numpyro.infer.util import log_density
from oracles import G, N, X, Y, assert_close, derivative, gaussian_marginal, normal

import remarg

KEY = jax.random.key(0)


def counts(g, y=None):
    mu, sigma = sample("mu", dist.Normal(0, 2)), sample("sigma", dist.LogNormal(0, 0.5))
    deterministic("variance", sigma**2)
    with plate("subject", N):
        b = deterministic("b", sigma * sample("z", dist.Normal()))
    sample("y", dist.Poisson(jnp.exp(mu + b[g])), obs=y)


def scores(g, y=None, learnable=False):
    """A Gaussian model, which is cheap to sample and has a posterior in closed form."""
    mu = numpyro.param("mu", 0.0) if learnable else sample("mu", dist.Normal(0, 2))
    with plate("subject", N):
        b = sample("b", dist.Normal())
    sample("y", dist.Normal(mu + b[g], 1), obs=y)


def exact_marginal(mu, g=G, y=X):
    return gaussian_marginal(y - mu, np.eye(N)[g], 1.0, g)


def assert_exact_posterior(draws, g=G, y=X):
    weights = np.linalg.solve(np.eye(len(g)) + (g[:, None] == g), np.ones(len(g)))
    precision = weights.sum() + 1 / 4
    standard = (np.asarray(draws) - weights @ y / precision) * np.sqrt(precision)
    assert abs(standard.mean()) < 4 / np.sqrt(effective_sample_size(standard))
    assert abs(standard.std() - 1) < 0.15


def run(model, *data, num_samples=1000, **options):
    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=num_samples, progress_bar=False, **options)
    mcmc.run(KEY, *data)
    return mcmc


def test_stock_nuts_agrees_with_sampling_the_effects():
    marginal = run(remarg.marginalize(counts, "z"), G, Y).get_samples(group_by_chain=True)
    full = run(counts, G, Y, num_samples=4000).get_samples(group_by_chain=True)
    assert set(marginal) == {"mu", "sigma", "variance"}  # nothing is kept at a placeholder value
    assert_close(marginal["variance"], marginal["sigma"] ** 2)
    for name in ("mu", "sigma"):
        ours, theirs = np.asarray(marginal[name]), np.asarray(full[name])
        error = np.sqrt(sum(x.var() / effective_sample_size(x) for x in (ours, theirs)))
        assert abs(ours.mean() - theirs.mean()) < 4 * error
        assert abs(ours.std() / theirs.std() - 1) < 0.2


def test_auto_delta_agrees_with_fit_map():
    marginal = remarg.marginalize(counts, "z")
    guide = AutoDelta(marginal)
    svi = SVI(marginal, guide, numpyro.optim.Adam(0.03), Trace_ELBO())
    mode = guide.median(svi.run(KEY, 500, G, Y, progress_bar=False).params)
    fit = remarg.fit_map(marginal.bind(G, Y))
    for name in ("mu", "sigma"):
        assert_close(mode[name], fit.params[name], 0.01 * fit.se[name])


def test_wild_points_are_rejected_without_raising():
    marginal = remarg.marginalize(counts, "z")

    def density(mu, sigma):
        return log_density(marginal, (G, Y), {}, {"mu": mu, "sigma": sigma})[0]

    # Not under jit, because numpyro tries its starting points this way.
    for point in [(800.0, 1.0), (-1e8, 1e-12), (0.0, 1e30)]:
        value, _ = jax.value_and_grad(density)(*point)
        assert np.isnan(value) or value < -100


def check_chains(method):
    mcmc = run(remarg.marginalize(scores, "b"), G, X, num_chains=2, chain_method=method)
    assert mcmc.chain_method == method
    assert_exact_posterior(mcmc.get_samples(group_by_chain=True)["mu"])


@pytest.mark.parametrize("method", ["sequential", "vectorized"])
def test_chain_methods(method):
    check_chains(method)


@pytest.mark.slow
def test_parallel_chains():
    # The number of devices is fixed when JAX starts, so this needs a process of its own.
    script = "from likelihood.test_numpyro import check_chains; check_chains('parallel')"
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "JAX_NUM_CPU_DEVICES": "2"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


def test_traced_arguments_never_use_stale_data():
    other = np.array([0, 0, 0, 0, 0, 0, 1, 2, 3]), np.r_[X[:6] - 2, 6.0, 7.0, 8.0]
    with contextlib.suppress(remarg.StructureError):
        mcmc = run(remarg.marginalize(scores, "b"), G, X, jit_model_args=True)
        assert_exact_posterior(mcmc.get_samples(group_by_chain=True)["mu"])
        mcmc.run(KEY, *other)
        assert_exact_posterior(mcmc.get_samples(group_by_chain=True)["mu"], *other)


def density(model, *data, **params):
    return log_density(model, data, {}, params)[0]


def test_second_call_on_other_data_of_the_same_shape():
    marginal = remarg.marginalize(scores, "b")
    for g, y in [(G, X), (G[::-1], X), (G, 2 * X)]:
        expected = exact_marginal(0.4, g, y).sum() + normal(0.4, 0, 2)
        assert_close(density(marginal, g, y, mu=0.4), expected)


def test_predictive_is_for_new_subjects_unless_given_the_effects():
    marginal, mu = remarg.marginalize(scores, "b"), np.full(4000, 3.0)
    new = Predictive(marginal, {"mu": mu})(KEY, G)["y"]
    assert_close(new.mean(0), np.full(len(G), 3.0), 0.1)
    assert_close(np.cov(new.T), np.eye(len(G)) + (G[:, None] == G), 0.2)

    b = np.array([-4.0, 0.0, 2.0, 5.0])
    fitted = Predictive(marginal, {"mu": mu, "b": np.tile(b, (4000, 1))})(KEY, G)["y"]
    assert_close(fitted.mean(0), 3 + b[G], 0.1)


def test_log_likelihood_is_per_subject():
    draws = np.array([-0.5, 0.1, 0.9])
    (values,) = log_likelihood(remarg.marginalize(scores, "b"), {"mu": draws}, G, X).values()
    assert_close(values, [exact_marginal(mu) for mu in draws])


def test_param_site_reaches_the_integral():
    marginal = remarg.marginalize(scores, "b")
    value, slope = jax.value_and_grad(lambda mu: density(marginal, G, X, True, mu=mu))(0.7)
    assert_close(value, exact_marginal(0.7).sum())
    assert_close(slope, derivative(lambda mu: exact_marginal(mu).sum(), 0.7))
    assert_close(density(marginal, G, X, True), exact_marginal(0.0).sum())


def test_outer_condition_on_a_parameter():
    conditioned = handlers.condition(remarg.marginalize(scores, "b"), {"mu": 0.4})
    assert_close(density(conditioned, G, X), exact_marginal(0.4).sum() + normal(0.4, 0, 2))


def test_inner_condition_supplies_the_outcome():
    lik = remarg.marginalize(handlers.condition(scores, {"y": X}), "b").bind(G)
    assert_close(lik.marginal({"mu": 0.4}), exact_marginal(0.4))


@pytest.mark.parametrize(
    ("given", "y", "expected"),
    [
        ({"y": X}, None, exact_marginal(0.4).sum()),
        ({"y": X}, 3 * X, exact_marginal(0.4).sum()),
        ({"b": np.ones(N)}, X, N * normal(1.0) + normal(X, 1.4).sum()),
    ],
    ids=["outcome", "outcome that was also passed", "effect"],
)
def test_outer_condition_on_a_hidden_site_acts_or_is_refused(given, y, expected):
    conditioned = handlers.condition(remarg.marginalize(scores, "b"), given)
    with contextlib.suppress(remarg.StructureError):
        assert_close(density(conditioned, G, y, mu=0.4), expected + normal(0.4, 0, 2))


def test_wrapped_model_pickles_after_use():
    marginal = remarg.marginalize(scores, "b")
    before = density(marginal, G, X, mu=0.4)
    copy = pickle.loads(pickle.dumps(marginal))
    assert_close(density(copy, G, X, mu=0.4), before)
    assert_close(copy.bind(G, X).marginal({"mu": 0.4}), exact_marginal(0.4))
