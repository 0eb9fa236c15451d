"""A new integrator serves fits, predictions and samplers that know nothing of it."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import sample

import remarg
from remarg.integrate import plan
from remarg.integrate.node_sums import GridIntegrator, Summed, sum_nodes
from remarg.ir.pytree import record

REACH = 8


class Midpoints(NamedTuple):
    verify: bool
    count: int


@record
class EvenGrid:
    count: int
    offset: float = 0.5

    def node(self, k):
        step = 2 * REACH / self.count
        return step * (k + self.offset * jnp.ones((1, 1))) - REACH, step * jnp.ones(())

    def statistics(self, k):
        return jnp.zeros(0)


@record
class MidpointRule(GridIntegrator):
    """The same even grid for every unit, over the range of a standard normal prior."""

    def candidates(self, use):
        return [Midpoints(False, 10), Midpoints(False, 40), Midpoints(True, 160)]

    def refined(self, level):
        return Midpoints(True, 160 << level)

    def adapt(self, task):
        grid = EvenGrid(task.settings.count)
        found = sum_nodes(task, grid, keep=True)
        return Summed(grid, found.value, found.error, found.kept, found.last)

    def mode(self, task, peaked):
        return self.adapt(replace(task, integrand=peaked)).anchor

    def shift(self, grid, uniform):
        return replace(grid, offset=uniform)


def model(y):
    mean, sd = sample("mean", dist.Normal()), sample("sd", dist.HalfNormal())
    sample("y", dist.Binomial(6, logits=sample("b", dist.Normal(mean, sd).expand([40]))), obs=y)


@pytest.mark.slow
def test_a_new_integrator_needs_no_change_elsewhere(monkeypatch):
    rng = np.random.default_rng(0)
    y = rng.binomial(6, rng.beta(2, 2, 40))
    usual = remarg.fit_map(remarg.marginalize(model, "b").bind(y))
    expected = remarg.predict(usual, "y")

    def chosen(joint_dim, reverse_only, concave, **fields):
        return MidpointRule(**fields)

    monkeypatch.setattr(plan, "Quadrature", chosen)
    lik = remarg.marginalize(model, "b").bind(y)
    assert isinstance(lik.parts[0].integrals.marginal.integrators[0], MidpointRule)
    fit = remarg.fit_map(lik)
    assert_allclose(fit.summary(), usual.summary(), atol=1e-3)
    predicted = remarg.predict(fit, "y")
    assert_allclose(predicted["estimate"], expected["estimate"], atol=1e-3)
    assert_allclose(predicted["se"], expected["se"], rtol=0.1)
    draws = remarg.nuts(lik, seed=0, num_chains=2, num_samples=300, progress_bar=False).posterior
    assert abs(draws["mean"].mean() - usual.params["mean"]) < 0.3 * usual.se["mean"]
    effect = usual.likelihood.effects(usual.params)["b"]
    assert np.abs((draws["b"].values.mean(axis=(0, 1)) - effect.mean) / effect.sd).max() < 0.4
