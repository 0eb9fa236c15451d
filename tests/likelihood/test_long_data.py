"""Long arrays are rewritten, padded and taken in blocks, and give what short ones would."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import oracles
import pytest
from numpy.testing import assert_allclose
from numpyro import factor, sample
from oracles import assert_close, derivative, logit, normal

import remarg

SDS, MEANS = np.array([0.9, 0.5, 0.3]), np.array([0.4, -1.0, 0.2])
SLOPES = {
    "sum": lambda z, b, g: (z * (MEANS + b[g])).sum(-1),
    "quotient": lambda z, b, g: z @ MEANS - jnp.sum(-b[g] / (1 / z), axis=1),
    "columns of the rows": lambda z, b, g: sum(z[:, j] * (b[g] + MEANS)[:, j] for j in range(3)),
    "take": lambda z, b, g: z @ MEANS + (jnp.take(b, g, axis=0) * z).sum(1),
}


@pytest.mark.parametrize("name", SLOPES)
def test_random_slopes_on_an_odd_number_of_rows(name):
    rng = np.random.default_rng(0)
    g, z, y = rng.integers(400, size=10_001), rng.normal(size=(10_001, 3)), rng.normal(size=10_001)

    def model():
        scale = sample("scale", dist.HalfNormal())
        b = sample("b", dist.Normal(0, scale * SDS).expand([400, 3]))
        sample("y", dist.Normal(SLOPES[name](z, b, g), 1.2), obs=y)

    def expected(scale):
        def alone(k):
            return oracles.gaussian_marginal(y[k] - z[k] @ MEANS, z[k] * SDS * scale, 1.2, 0 * g[k])

        return np.concatenate([alone(g == i) for i in range(400)])

    lik = remarg.marginalize(model, "b").bind()
    assert_close(lik.marginal({"scale": 0.8}), expected(0.8))
    slope = jax.grad(lambda scale: lik.total({"scale": scale}))(0.8)
    assert_allclose(slope, derivative(lambda scale: expected(scale).sum(), 0.8), rtol=1e-7)


def test_a_final_sum_across_a_few_long_subjects_is_still_split():
    y = np.random.default_rng(1).normal([0.0, 1.0, -2.0], size=(500, 3))

    def model():
        b = sample("b", dist.Normal().expand([3]))
        factor("y", dist.Normal(b).log_prob(y).sum(-1).sum())

    ones, subject = np.ones((500, 1)), np.zeros(500, int)
    expected = [oracles.gaussian_marginal(column, ones, 1.0, subject)[0] for column in y.T]
    assert_close(remarg.marginalize(model, "b").bind().marginal(), expected)


def test_many_subjects_whose_nodes_fill_several_blocks():
    y = np.random.default_rng(2).integers(4, size=40_000)

    def model():
        b = sample("b", dist.Normal(0, sample("sd", dist.HalfNormal())).expand([len(y)]))
        sample("y", dist.Binomial(3, logits=b), obs=y)

    def expected(sd):
        def log_f(b):
            return normal(b, 0, sd) + logit(np.arange(4), b, 3)

        return oracles.integral(log_f)[y]

    lik = remarg.marginalize(model, "b").bind()
    assert_close(lik.marginal({"sd": 2.0}), expected(2.0))
    slope = jax.grad(lambda sd: lik.total({"sd": sd}))(2.0)
    assert_allclose(slope, derivative(lambda sd: expected(sd).sum(), 2.0), rtol=1e-6)
