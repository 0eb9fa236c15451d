"""Simulated effects and outcomes, against their known laws."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from effect_kinds import PARAMS, A, kind
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from oracles import G, N, X, Y
from remarg_models import frailty
from scipy import stats

import remarg
from remarg import StructureError, simulate


def assert_mean(draws, expected):
    assert np.all(np.abs(draws.mean(0) - expected) < 4 * stats.sem(draws))


def test_outcomes_come_with_the_effects_behind_them():
    case = kind("scalar")
    drawn = simulate(case.lik, PARAMS, seed=0, draws=4000)
    assert stats.kstest(drawn["u"].ravel(), stats.norm(0, 0.8).cdf).pvalue > 1e-3
    assert_allclose(drawn["rate"], np.exp(A + X + drawn["u"][:, G]))
    assert_mean(drawn["y"], case.prior @ case.rate)
    assert_mean((drawn["y"] - drawn["rate"]) ** 2 / drawn["rate"], 1)
    again, other = (simulate(case.lik, PARAMS, seed=seed, draws=4000)["y"] for seed in (0, 1))
    assert_array_equal(again, drawn["y"])
    assert (other != drawn["y"]).any()


def test_each_posterior_draw_gives_one_set_and_effects_can_be_held():
    a, u = np.array([-1.0, 0.0, 1.0]), np.arange(N) / 2
    drawn = simulate(kind("scalar").lik, {"a": a}, seed=0, effects={"u": u})
    assert_allclose(drawn["rate"], np.exp(a[:, None] + X + u[G]))


def test_a_table_is_filled_in_though_its_law_is_one_column():
    def model(y):
        with numpyro.handlers.reparam(config={"u": LocScaleReparam(0)}):
            u = numpyro.sample("u", dist.Normal(0, 2).expand([3, 1]))
        numpyro.sample("y", dist.Normal(u, 1), obs=y)

    lik = remarg.marginalize(model, "u").bind(np.zeros((3, 500)))
    drawn = simulate(lik, seed=0)
    assert_allclose(drawn["u"], 2 * drawn["u_decentered"])
    assert stats.kstest((drawn["y"] - drawn["u"]).ravel(), "norm").pvalue > 1e-3
    with pytest.raises(StructureError, match=r"\['u_decentered'\], not \['u'\]"):
        simulate(lik, seed=0, effects={"u": drawn["u"]})


def test_event_times_follow_their_hazard():
    params = {"beta0": -4.0, "beta1": -1.0, "beta2": 0.01, "k": 0.7, "theta": 0.5}
    drawn, data = simulate(frailty.likelihood(), params, seed=0, draws=30), frailty.data()
    rate = drawn["z"][:, data["patient"]] * np.exp(-4 - data["female"] + 0.01 * data["age"])
    assert stats.kstest((rate * drawn["days"] ** 0.7).ravel(), "expon").pvalue > 1e-3


def test_a_factor_cannot_be_bootstrapped():
    def model():
        numpyro.factor("y", Y * (a := numpyro.sample("a", dist.Normal())) - jnp.exp(a))

    with pytest.raises(StructureError, match="'y' is a factor"):
        remarg.bootstrap(remarg.fit_ml(remarg.marginalize(model, []).bind()), seed=0)


@pytest.mark.parametrize("arguments", [{"seed": -1}, {"seed": 0.5}, {"seed": 0, "draws": 0}])
def test_a_bad_count_is_refused(arguments):
    with pytest.raises(StructureError, match="whole number"):
        simulate(kind("scalar").lik, PARAMS, **arguments)


def mediated(person, x, m=None, y=None):
    beta = numpyro.sample("beta", dist.Normal())
    with numpyro.plate("people", person.max() + 1):
        u = numpyro.sample("u", dist.Normal())
    m = numpyro.sample("m", dist.Normal(beta * x, 1), obs=m)
    numpyro.sample("y", dist.Poisson(jnp.exp(m + u[person])), obs=y)


@pytest.mark.slow
def test_a_model_with_no_outcomes_yet_is_simulated_as_a_bound_one_is():
    marginal, design = remarg.marginalize(mediated, "u"), {"person": np.arange(6) // 2}
    design["x"] = np.linspace(0, 1, 6)
    drawn = simulate(marginal, {"beta": 0.5}, data=design, seed=0, draws=3)
    lik = marginal.bind(**design, m=np.arange(6.0), y=np.arange(6) % 4)
    np.testing.assert_equal(drawn, simulate(lik, {"beta": 0.5}, seed=0, draws=3))
    with pytest.raises(StructureError, match=r"no value for \['beta'\]"):
        simulate(marginal, {}, data=design, seed=0)
    with pytest.raises(StructureError, match=r"\['x', 'm', 'y'\] are None"):
        simulate(marginal, {"beta": 0.5}, data={"person": design["person"]}, seed=0)
    with pytest.raises(StructureError, match="has not been bound"):
        simulate(lik, {"beta": 0.5}, data=design, seed=0)


@pytest.mark.slow
def test_unbound_outcomes_in_a_scan_feed_the_later_ones():
    def model(x, y=None):
        b = numpyro.sample("b", dist.Normal())
        with numpyro.plate("people", 3):
            u = numpyro.sample("u", dist.Normal())

        def step(last, now):
            return numpyro.sample("y", dist.Normal(b * last + u + now[0], 1), obs=now[1]), None

        scan(step, jnp.zeros(3), (x, y))

    marginal = remarg.marginalize(model, "u")
    drawn = simulate(marginal, {"b": 2.0}, data={"x": np.ones(2)}, seed=0, draws=2000)
    assert_mean(drawn["y"], np.array([[1.0], [3.0]]))
