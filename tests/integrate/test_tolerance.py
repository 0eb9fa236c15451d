"""`tol` holds where a density, a sum's range or a hazard's rule could quietly break it."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import remarg


@pytest.mark.parametrize("family", ["beta-binomial", "negative binomial in a factor"])
def test_a_density_with_a_beta_function_keeps_the_tolerance(family):
    y = np.arange(6, 30)

    def model():
        u = numpyro.sample("u", dist.Normal(0, 0.5))
        if family == "beta-binomial":
            numpyro.sample("y", dist.BetaBinomial(0.9 * jnp.exp(u), 0.7, 30), obs=y)
        else:
            numpyro.factor("y", dist.NegativeBinomial2(12 * jnp.exp(u), 0.9).log_prob(y))

    u, step = np.linspace(-5, 5, 2001, retstep=True)
    laws = (
        stats.betabinom(30, 0.9 * np.exp(u), 0.7),
        stats.nbinom(0.9, 0.9 / (0.9 + 12 * np.exp(u))),
    )
    rows = laws[family != "beta-binomial"].logpmf(y[:, None]).sum(0)
    right = special.logsumexp(rows + stats.norm.logpdf(u, 0, 0.5)) + np.log(step)
    assert remarg.marginalize(model, "u").bind().total() == pytest.approx(right, abs=1e-7)


def test_a_count_whose_prior_has_a_far_second_mode():
    seen, n = np.array([[0, 0], [1, 0]]), np.arange(3000)

    def model():
        with numpyro.plate("site", 2, dim=-2):
            animals = numpyro.sample("n", dist.ZeroInflatedPoisson(0.5, 900.0))
            numpyro.sample("seen", dist.Binomial(animals, 0.001), obs=seen)

    prior = (stats.poisson.pmf(n, 900) + (n == 0)) / 2
    right = np.log(stats.binom.pmf(seen[..., None], n, 0.001).prod(1) @ prior)
    assert remarg.marginalize(model, "n").bind().marginal() == pytest.approx(right, abs=1e-6)


@pytest.mark.parametrize("effects", [["u"], ["u", "kind"]])
def test_a_coarse_hazard_rule_gives_nan_where_nothing_can_raise(effects):
    def model():
        a = numpyro.sample("a", dist.Normal())
        with numpyro.plate("patient", 2):
            u = sum(
                numpyro.sample(n, dist.Normal() if n == "u" else dist.Bernoulli(0.5))
                for n in effects
            )
            law = remarg.EventTime(lambda t: a + u + jnp.where(t > 2, 1.5, 0.0))
            numpyro.sample("t", law, obs=np.array([1.0, 3.3]))

    marginal = remarg.marginalize(model, effects)
    assert list(np.isnan(jax.jit(marginal.bind().marginal)({"a": -1.0}))) == [False, True]
    assert np.isnan(numpyro.infer.util.log_density(marginal, (), {}, {"a": -1.0})[0])
