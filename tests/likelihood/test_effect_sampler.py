"""Effects and likelihoods at many draws, on rules that are cheaper than the verified one."""

import numpy as np
import numpyro.distributions as dist
import oracles
import pytest
from numpyro import sample
from oracles import assert_close, logit, normal

import remarg
from remarg.frontend.sites import Aspect
from remarg.likelihood.effect_sampler import EffectSampler

COUNTS = np.array([[0, 0, 0, 0], [1, 2, 3, 4], [4, 4, 0, 2]])
DRAWS = 6000


@pytest.mark.parametrize(
    ("effects", "sd", "likelihood"),
    [(2, 3.0, False), (4, 0.7, True), pytest.param(4, 2.5, True, marks=pytest.mark.slow)],
)
def test_drawn_effects_have_their_law_given_the_data(effects, sd, likelihood):
    y = COUNTS[:, :effects]

    def model():
        b = sample("b", dist.Normal(0, sample("sd", dist.HalfNormal())).expand(y.shape).to_event(1))
        sample("y", dist.Binomial(4, logits=b).to_event(1), obs=y)

    def log_f(b):
        return normal(b, 0, sd) + logit(np.arange(5), b, 4)

    part = remarg.marginalize(model, "b").bind().parts[0]
    assert part.integrals.marginal.integrators[0].dim == effects
    sampler = EffectSampler(part, [(Aspect.VALUE, "b")], likelihood=likelihood)
    values, _, drawn = sampler({"sd": np.full(DRAWS, sd)}, DRAWS, 0)
    mean, spread = (moment[y] for moment in oracles.moments(log_f))
    z = ((drawn[Aspect.VALUE, "b"] - mean) / spread).reshape(DRAWS, -1)
    assert_close(z.mean(0), np.zeros(y.size), 4 / np.sqrt(DRAWS))
    assert_close(z.T @ z / DRAWS, np.eye(y.size), 6 / np.sqrt(DRAWS))
    if likelihood:
        assert_close(values[0], oracles.integral(log_f)[y].sum(1), 1e-3)
