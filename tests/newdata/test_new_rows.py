"""Predictions use what was fitted, and drawn outcomes are never mixed with observed ones."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import oracles
import pandas as pd
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from oracles import G, N, X, Y, assert_close

import remarg
from remarg import StructureError

SERIES = 5 + np.random.default_rng(0).normal(size=(6, 4))


def estimate(lik, *args, **options):
    return remarg.predict(lik, "y", *args, draws=2, **options)["estimate"].to_numpy()


def people_by_items(person, item, y=None):
    with plate("person", person.max() + 1):
        u = sample("u", dist.Normal())
    with plate("item", item.max() + 1):
        v = sample("v", dist.Normal())
    sample("y", dist.Normal(u[person] + v[item]), obs=y)


@pytest.mark.parametrize("new", ["person", "item"])
def test_a_new_level_of_either_crossed_factor_keeps_the_other_as_fitted(new):
    person, item = np.indices(SERIES.shape).reshape(2, -1)
    lik = remarg.marginalize(people_by_items, ["u", "v"]).bind(person, item, SERIES.ravel())
    other, offset = ("item", 6) if new == "person" else ("person", 0)
    history = {new: [0, 0], other: [0, 1], "y": [9.0, 8.0]}
    rows = np.c_[np.eye(10)[offset + np.array([0, 1, 3])], np.ones(3)]
    loadings = np.r_[np.c_[np.eye(6)[person], np.eye(4)[item], np.zeros(24)], rows[:2]]
    mean, _ = oracles.gaussian_effects(np.r_[SERIES.ravel(), 9, 8], loadings, 1.0)
    assert_close(estimate(lik, {new: [0], other: [3]}, history=history), rows[2:] @ mean)
    with pytest.raises(StructureError, match="does not tell which has the new subjects"):
        estimate(lik, history={"person": [0], "item": [0], "y": [1.0]})


def test_a_new_subject_keeps_the_fitted_spline():
    def basis(x):
        return np.c_[np.ones(len(x)), x, np.abs(x), x**2]

    def model(g, x, y=None):
        with plate("curve", 1):
            curve = basis(x) @ sample("spline", dist.Normal().expand([4]).to_event(1))[0]
        with plate("subject", g.max() + 1):
            u = sample("u", dist.Normal())
        sample("y", dist.Normal(curve + u[g]), obs=y)

    lik = remarg.marginalize(model, ["spline", "u"]).bind(G, X, Y)
    rows = np.c_[basis(np.array([0.5, -1])), np.zeros((2, N)), np.ones(2)]
    loadings = np.r_[np.c_[basis(X), np.eye(N)[G], np.zeros(9)], rows[:1]]
    mean, _ = oracles.gaussian_effects(np.r_[Y, 4], loadings, 1.0)
    found = estimate(lik, {"g": [0], "x": [-1.0]}, history={"g": [0], "x": [0.5], "y": [4.0]})
    assert_close(found, rows[1:] @ mean)


@pytest.mark.parametrize("g", [np.array([2]), G[::-1]], ids=["one row", "as many as were fitted"])
def test_new_rows_have_row_level_effects_of_their_own(g):
    def model(g, y=None):
        u = sample("u", dist.Normal().expand([N]))
        sample("y", dist.Normal(u[g] + sample("e", dist.Normal().expand([len(g)]))), obs=y)

    lik = remarg.marginalize(model, ["u", "e"]).bind(G, 1.0 * Y)
    mean, _ = oracles.gaussian_effects(Y, np.c_[np.eye(N)[G], np.eye(9)], 1.0)
    assert_close(estimate(lik, {"g": g}), mean[g])
    assert_close(estimate(lik), mean[G] + mean[N:])


def test_fewer_rows_of_a_wide_table_do_not_take_the_first_subjects_effects():
    def model(x, y=None):
        with plate("subject", len(x), dim=-2):
            sample("y", dist.Normal(x + sample("u", dist.Normal())), obs=y)

    lik = remarg.marginalize(model, "u").bind(np.eye(6, 4), SERIES)
    with pytest.raises(StructureError, match="Only its position"):
        estimate(lik, {"x": np.zeros((2, 4))})
    effects = (SERIES - np.eye(6, 4)).sum(1) / 5
    assert_close(estimate(lik, {"x": 1.0}), np.repeat(1 + effects, 4))


def test_new_rows_are_given_the_levels_of_the_fit():
    def model(g, arm, y=None):
        shift = jnp.array([1.0, 2, 3])[np.unique(arm, return_inverse=True)[1]]
        sample("y", dist.Normal(shift + sample("u", dist.Normal().expand([N]))[g]), obs=y)

    lik = remarg.marginalize(model, "u").bind(G, np.array(list("abc") * 3), Y)
    with pytest.warns(UserWarning, match="numbered with the fitted ones"):
        found = estimate(lik, {"g": 0, "arm": ["c", "b"]}, population=True)
    assert_close(found, np.array([3.0, 2]))


def effect():
    with plate("person", 6):
        return sample("u", dist.Normal())


def lagged(y):
    u = effect()[:, None]
    sample("y", dist.Normal(u + 0.5 * y[:, :-1]), obs=y[:, 1:])


def lagged_in_a_table(table):
    last = table.groupby("id")["count"].shift(fill_value=1).to_numpy()
    mean = effect()[table["id"].to_numpy()] + 0.5 * np.log(last)
    sample("y", dist.Normal(mean), obs=np.log(table["count"].to_numpy()))


def lagged_in_a_closure():
    u = effect()[:, None]
    residuals = jnp.pad(SERIES - u, [(0, 0), (1, 0)])[:, :-1]
    sample("y", dist.Normal(u + 0.5 * residuals), obs=SERIES)


LONG = pd.DataFrame({"id": np.repeat(np.arange(6), 4), "count": np.exp(SERIES).ravel()})


@pytest.mark.parametrize(
    ("model", "data"), [(lagged, [SERIES]), (lagged_in_a_table, [LONG]), (lagged_in_a_closure, [])]
)
def test_a_lag_of_the_observations_is_not_mixed_with_draws(model, data):
    lik = remarg.marginalize(model, "u").bind(*data)
    with pytest.raises(StructureError, match="would follow the observed values"):
        remarg.simulate(lik, seed=0)
    with pytest.raises(StructureError, match="would follow the observed values"):
        remarg.nuts(lik, seed=0, predictive="new")
    with pytest.raises(StructureError, match="as through a lag"):
        estimate(lik, population=True)


def test_the_fitted_rows_of_a_lagged_outcome_are_predicted_one_step_ahead():
    steps = SERIES[:, 1:] - 0.5 * SERIES[:, :-1]
    right = steps.sum(1, keepdims=True) / 4 + 0.5 * SERIES[:, :-1]
    assert_close(estimate(remarg.marginalize(lagged, "u").bind(SERIES)), right.ravel())


def test_outcomes_in_a_scan_are_drawn_in_order():
    def model(y):
        u = effect()
        scan(
            lambda last, now: (sample("y", dist.Normal(u + 0.5 * last), obs=now), None),
            jnp.zeros(6),
            y,
        )

    lik = remarg.marginalize(model, "u").bind(jnp.asarray(SERIES.T))
    drawn = remarg.simulate(lik, seed=0, draws=4000)["y"]
    loadings = np.tril(0.5 ** np.subtract.outer(np.arange(4), np.arange(4)))
    assert_close(drawn.mean(0), np.zeros((4, 6)), 0.15)
    assert_close(
        np.cov(drawn.transpose(1, 0, 2).reshape(4, -1)),
        loadings @ (np.eye(4) + 1) @ loadings.T,
        0.15,
    )


def successes_and_failures(g, yes, no):
    sample("y", dist.Binomial(yes + no, logits=effect()[g]), obs=yes)


def selected(g, y, kept):
    sample("y", dist.Normal(effect()[g[kept]]), obs=y[kept])


def in_one_matrix(data):
    sample("y", dist.Bernoulli(logits=effect()[G] + 9 * (2 * data[:, 1] - 1)), obs=data[:, 0])


def change_score(g, after, before):
    sample("y", dist.Normal(effect()[g] + before), obs=after - before)


@pytest.mark.parametrize(
    ("model", "data", "mean"),
    [
        (successes_and_failures, (G, Y, 6 - Y), np.full(9, 3.0)),
        (selected, (G, X, Y > 0), np.zeros(np.sum(Y > 0))),
        (in_one_matrix, (np.c_[Y > 1, X > 0] * 1.0,), 1.0 * (X > 0)),
        (change_score, (G, 1.0 * Y, X), X),
    ],
)
def test_what_only_looks_like_a_lag_is_drawn(model, data, mean):
    drawn = remarg.simulate(remarg.marginalize(model, "u").bind(*data), seed=0, draws=4000)
    assert_close(drawn["y"].mean(0), mean, 0.1)


def test_the_bootstrap_refuses_what_one_draw_cannot_stand_for():
    def fitted(observe):
        def model(y):
            observe(sample("a", dist.Normal()) + effect()[G], y)

        return remarg.fit_ml(remarg.marginalize(model, "u").bind(Y))

    def hurdle(eta, y):
        sample("any", dist.Bernoulli(0.5), obs=y > 0)
        sample("y", dist.Normal(eta).mask(y > 0), obs=y)

    def weighted(eta, y):
        with handlers.scale(scale=1.0 + G):
            sample("y", dist.Normal(eta), obs=y)

    for observe, message in [(hurdle, "decide which rows of 'y' count"), (weighted, "`scale`")]:
        with pytest.raises(StructureError, match=message):
            remarg.bootstrap(fitted(observe), 2, seed=0)
