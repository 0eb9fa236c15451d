"""What follows `bind` for a chain: draws, forecasts, parts, the plot, and what is refused."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pytest
from chains.paths import Paths
from chains.test_continuous import PARAMS, bound, on_a_grid, simulated
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from scipy.special import softmax

import remarg
from remarg.frontend.sites import Aspect
from remarg.likelihood.effect_sampler import EffectSampler
from remarg.newdata.given_data import drawn_effects

slow = pytest.mark.slow
Y = np.random.default_rng(0).poisson(2.0, (30, 4))
STAY = {"stay": np.array(0.8)}


def switching(exposure, y=None):
    stay = sample("stay", dist.Uniform())

    def step(z, now):
        with plate("subject", exposure.shape[1]):
            z = sample("z", dist.Bernoulli(jnp.where(z, stay, 1 - stay)))
            sample("y", dist.Poisson((1 + 2 * z) * now[0]), obs=now[1])
        return z, None

    scan(step, jnp.zeros(exposure.shape[1], int), (exposure, y))


def switching_on(y):
    return remarg.marginalize(switching, "z").bind(np.ones(y.shape), y)


@pytest.fixture(scope="module")
def paths():
    return Paths(lambda: switching(np.ones((3, 4)), Y[:3]), {"z": (2, (3, 1))}, 4)


@slow
def test_whole_paths_are_drawn_with_their_probabilities(paths):
    drawn = drawn_effects(switching_on(Y[:3]).parts[0], STAY, 4000)([0])["z"]
    shares = np.mean(np.all(drawn[:, None] == paths.values["z"], axis=2), axis=0)
    exact = softmax(paths.log_joint(STAY), axis=0)
    assert np.all(np.abs(shares - exact) < 4 * np.sqrt(exact * (1 - exact) / 4000) + 1e-3)


@slow
@pytest.mark.parametrize("outcome", ["counts", "normal"])
def test_draws_and_forecasts_of_innovations(outcome):
    y = simulated(outcome, (4, 2), **PARAMS)
    lik, (_, means, sds) = bound(y, outcome, "innovations"), on_a_grid(y, outcome, **PARAMS)
    keys = [(Aspect.VALUE, name) for name in ("first", "h")]
    repeated = {name: np.full(2000, value) for name, value in PARAMS.items()}
    arrays = EffectSampler(lik.parts[0], keys, likelihood=False)(repeated, 2000, 0).arrays
    drawn = {name: values for (_, name), values in arrays.items()}
    h = drawn["first"]
    for t in range(4):
        h = 0.7 * h + 0.8 * np.sqrt(0.51) * drawn["h"][:, t]
        assert np.all(np.abs(h.mean(axis=0) - means[t]) < 4 * sds[t] / np.sqrt(2000))
        np.testing.assert_allclose(h.std(axis=0), sds[t], rtol=4 / np.sqrt(4000))
    if outcome == "normal":
        table = remarg.predict(lik, "y", {"y": np.full((6, 2), np.nan)}, params=PARAMS, draws=5)
        expected = 0.3 + np.vstack([means, 0.7 * means[-1], 0.49 * means[-1]])
        np.testing.assert_allclose(table["estimate"], expected.ravel(), atol=1e-8)


@slow
def test_forecasts_follow_the_moves(paths):
    lik, exposure = switching_on(Y[:3]), np.vstack([np.ones((3, 4)), np.full((2, 4), 2.0)])
    table = remarg.predict(lik, "y", {"exposure": exposure}, params=STAY, draws=5)
    high = paths.mean(STAY, "z")
    high = np.vstack([high, 0.5 + 0.6 * (high[-1] - 0.5), 0.5 + 0.36 * (high[-1] - 0.5)])
    np.testing.assert_allclose(table["estimate"], ((1 + 2 * high) * exposure).ravel(), rtol=1e-10)
    with pytest.raises(remarg.StructureError, match="must begin with the same"):
        remarg.predict(lik, "y", {"exposure": 2 * exposure}, params=STAY)


@slow
def test_parts_of_unequal_length(paths):
    both = remarg.combine([switching_on(Y[:3]), switching_on(Y[:2, :1])])
    np.testing.assert_allclose(both.marginal(STAY)[:4], paths.marginal(STAY), rtol=1e-12)
    effect = both.effects(STAY)["z"]
    np.testing.assert_allclose(effect.mean[:, :4], paths.mean(STAY, "z"), atol=1e-12)
    assert np.isnan(effect.mean[:, 4]).tolist() == [False, False, True]
    best = both.complete(STAY, {"z": effect.mode})[:4]
    np.testing.assert_allclose(best, paths.log_joint(STAY).max(axis=0), rtol=1e-12)


def test_the_plot_shows_the_smoothed_probabilities(paths):
    ax = remarg.plot_states(switching_on(Y[:3]), 2, params=STAY)
    tops, _, bottoms = next(p for p in ax.patches if p.get_label() == "state 1").get_data()
    np.testing.assert_allclose(tops - bottoms, paths.mean(STAY, "z")[:, 2], atol=1e-12)
    plt.close(ax.figure)


REFUSED = {
    "joint values.*one state": lambda c: c + sample("z", dist.Bernoulli(0.1)),
    "masked at every step": lambda c: sample("z", dist.Bernoulli(0.5).mask(False)),
    "finite range": lambda c: sample("z", dist.Poisson(c + 0.1)),
    "finite range.*Categorical": lambda c: sample("z", dist.Binomial(c.astype(int) + 1, 0.5)),
    "StudentT.*Laplace": lambda c: sample("z", dist.StudentT(4, c / 2, 0.3)),
    "scale of 'z' depends.*Laplace": lambda c: sample("z", dist.Normal(0, 1 + c**2)),
    "not linear.*Laplace": lambda c: jnp.tanh(c) + sample("z", dist.Normal()),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_cause_and_the_remedy(message):
    def step(carry, y):
        with plate("subject", 4):
            carry = REFUSED[message](carry)
            sample("y", dist.Poisson(jnp.exp(1.0 * carry)), obs=y)
        return carry, None

    with pytest.raises(remarg.StructureError, match=message):
        remarg.marginalize(lambda: scan(step, jnp.zeros(4), Y), "z").bind().total()
