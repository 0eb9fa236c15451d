"""A state that shrinks onto tied values gives an unbounded likelihood, which is no fit."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.contrib.control_flow import scan

import remarg


def two_normals(y):
    moves = sample("moves", dist.Dirichlet(np.ones((2, 2))).to_event(1))
    mean = sample("mean", dist.Normal(0, 3).expand([2]).to_event(1))
    sd = sample("sd", dist.HalfNormal(1).expand([2]).to_event(1))

    def step(z, y):
        z = sample("z", dist.Categorical(moves[z]))
        sample("y", dist.Normal(mean[z], sd[z]), obs=y)
        return z, None

    scan(step, 0, y)


@pytest.mark.slow
def test_tied_values_give_the_proper_maximum():
    y = np.round(np.random.default_rng(1).normal(size=30) + 2.5 * (np.arange(30) // 7 % 2))
    with pytest.warns(UserWarning, match=r"without bound in sd\["):
        fit = remarg.fit_ml(remarg.marginalize(two_normals, "z").bind(y))
    assert np.all(fit.params["sd"] > 0.5)
    assert np.ptp(fit.params["mean"]) == pytest.approx(2.5, abs=1)
