"""The effects, the other likelihoods and the report of checks, for every kind of effect."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import oracles
import pandas as pd
import pytest
from effect_kinds import KINDS, LEVELS, PARAMS, A, kind, scalar
from numpy.testing import assert_allclose
from oracles import SIGMA, G, N, X, Y, assert_close
from remarg_models import environment
from scipy import special

import remarg

SURVEY = {"alpha": -1.8, "beta": 0.2, "sigma": 2.8}


def findings(check):
    return {finding.claim.split()[-1]: finding for finding in check.findings}


@pytest.mark.parametrize("name", KINDS)
def test_the_effects_have_their_posterior_moments(name):
    case = kind(name)
    effect, mean = case.lik.effects(PARAMS)["u"], case.posterior.T @ case.u
    assert_close(effect.mean, mean, case.tol)
    assert_close(effect.sd, np.sqrt(case.posterior.T @ case.u**2 - mean**2), case.tol)
    if name in ("discrete", "count"):
        width = min(effect.probs.shape[1], len(case.u))
        assert_close(effect.probs[:, :width], case.posterior[:width].T)
        assert_close(effect.mode, case.u[case.posterior.argmax(0)])


@pytest.mark.parametrize("name", ["scalar", "discrete", "mixed", "count"])
def test_compare_and_check_give_every_variant(name):
    case = kind(name)
    table = case.lik.compare(PARAMS)
    marginal = special.logsumexp(case.conditional, 0, case.prior[:, None])
    for column, values in (("marginal", marginal), ("expected_log", case.prior @ case.conditional)):
        assert_close(table[column].to_numpy(), np.append(values, values.sum()), 10 * case.tol)
    shared = special.logsumexp(case.conditional.sum(1), b=case.prior)
    assert table.loc["total", "shared"] == pytest.approx(shared, abs=case.tol)
    whole_numbers = name in ("mixed", "count")
    assert table["plug_in"].isna().all() == whole_numbers == ("Discrete" in repr(table))
    check = case.lik.check(PARAMS)
    assert check.ok
    assert_close(check.subjects["prior mass"].to_numpy(), np.ones(N))


def test_compare_gives_the_columns_that_are_named():
    lik, names = kind("scalar").lik, ["expected_log", "marginal"]
    assert lik.compare(PARAMS, columns=names).equals(lik.compare(PARAMS)[names])
    with pytest.raises(remarg.StructureError, match=r"'plugin'.*plug_in"):
        lik.compare(PARAMS, columns="plugin")


def test_a_plug_in_is_the_conditional_value_at_its_point():
    case = kind("discrete")
    points = {
        "prior_mean": np.full(N, case.prior @ LEVELS),
        "posterior_mean": LEVELS @ case.posterior,
        "posterior_mode": LEVELS[case.posterior.argmax(0)],
    }
    for at, u in points.items():
        assert_close(case.lik.plug_in(PARAMS, at), oracles.study(A + X + u[G]))
    with pytest.raises(remarg.StructureError, match="`at` must be one of"):
        case.lik.plug_in(PARAMS, "mean")


def test_a_prior_mean_may_depend_on_another_effect():
    def model(bend):
        with numpyro.plate("subject", N):
            u = numpyro.sample("u", dist.Normal(numpyro.param("a", 0.5), 1))
            v = numpyro.sample("v", dist.Normal(bend(u), 1))
        numpyro.sample("y", dist.Normal(v[G], 1), obs=Y)

    marginal = remarg.marginalize(model, ["v", "u"])
    assert_close(
        marginal.bind(jnp.square).plug_in(), oracles.by_subject(oracles.normal(Y, 1.25), G)
    )
    fit = remarg.fit_variant(marginal.bind(lambda u: 2 * u), "plug_in")
    assert fit.params["a"] == pytest.approx(Y.mean() / 2, abs=1e-3)


def test_columns_as_users_hold_them_change_nothing():
    table = pd.DataFrame({"g": G.astype("int8"), "x": X, "y": pd.array(Y, "Int64")})
    table, labels = table.sort_values("x"), ["<b>", "c & d", "e", "f"]
    marginal = remarg.marginalize(scalar, "u", coords={"subject": labels})
    lik = marginal.bind(table["g"], table["x"], table["y"])
    comparison = lik.compare(PARAMS)
    assert list(comparison.index) == [*labels, "total"]
    assert_allclose(comparison, kind("scalar").lik.compare(PARAMS), atol=1e-6)
    for html in (comparison._repr_html_(), lik.check(PARAMS)._repr_html_()):
        assert "&lt;b&gt;" in html and "<b>" not in html


def test_counts_equal_the_expanded_data():
    counts, data = np.array([3, 0, 1, 2]), environment.data()
    counted = remarg.marginalize(environment.model, "u", counts=counts).bind(**data)
    y = np.repeat(data["y"].reshape(4, 2), counts, axis=0).ravel()
    expanded = remarg.marginalize(environment.model, "u").bind(
        np.repeat(np.arange(6), 2), np.tile([1, 0], 6), y
    )
    assert_allclose(*(lik.compare(SURVEY).loc["total"] for lik in (counted, expanded)), atol=1e-5)
    errors = (findings(lik.check(SURVEY))["approximation"].detail for lik in (counted, expanded))
    assert len({detail.split()[0] for detail in errors}) == 1


def test_the_patterns_of_the_rows_that_count_sum_to_one():
    def model(y, seen, weight):
        u = numpyro.sample("u", dist.Normal(0, SIGMA), sample_shape=(N,))
        with numpyro.handlers.mask(mask=seen), numpyro.handlers.scale(scale=weight):
            numpyro.sample("y", dist.Binomial(2, logits=X + u[G]), obs=y)

    marginal, seen = remarg.marginalize(model, "u"), np.arange(9) != 1
    check = marginal.bind(np.where(seen, Y % 3, np.nan), seen, 1.0).check()
    assert check.ok
    assert_close(check.subjects["pattern mass"].to_numpy(), np.ones(N))
    assert findings(marginal.bind(Y % 3, seen, 2.0).check())["one"].holds is False


def test_check_measures_a_fixed_rule_against_the_integral():
    check = environment.likelihood(rule=remarg.Laplace()).check(SURVEY)
    exact = environment.likelihood().marginal(SURVEY)
    errors = check.subjects["marginal"].to_numpy() - exact
    assert_close(check.subjects["error"].to_numpy(), np.abs(errors))
    assert findings(check)["tolerance"].holds is False
    assert findings(check)["approximation"].detail.startswith(f"{environment.COUNTS @ errors:+.3g}")


def test_a_prior_that_is_no_density_fails_the_check():
    class Doubled(dist.Gamma):
        def log_prob(self, value):
            return super().log_prob(value) + np.log(2)

    def model():
        u = numpyro.sample("u", Doubled(2.0, 2.0), sample_shape=(N,))
        numpyro.sample("y", dist.Poisson(u[G] * jnp.exp(X)), obs=Y)

    check = remarg.marginalize(model, "u").bind().check()
    assert not check.ok
    assert_close(check.subjects["prior mass"].to_numpy(), np.full(N, 2.0))
