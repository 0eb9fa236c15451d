"""Predictions and contrasts, against sums over nodes and closed forms."""

import warnings

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import oracles
import pandas as pd
import pytest
from effect_kinds import KINDS, PARAMS, A, kind
from numpy.testing import assert_allclose
from oracles import SIGMA, G, X, Y, assert_close
from reference_models import REFERENCE
from remarg_models import environment, insomnia, pbc
from scipy import special, stats

import remarg
from remarg import StructureError, average_coefficients, contrast, predict

Z, WEIGHTS = special.roots_hermitenorm(150)
WEIGHTS = WEIGHTS / WEIGHTS.sum()
GAIN = np.exp(SIGMA**2 / 2)


@pytest.fixture(scope="module")
def survey():
    return remarg.fit_ml(environment.likelihood())


@pytest.fixture(scope="module")
def study():
    return kind("scalar").lik


def estimate(*args, **kwargs):
    return predict(*args, **kwargs)["estimate"].to_numpy()


@pytest.mark.parametrize("name", KINDS)
def test_the_population_mean_integrates_over_the_effects(name):
    case = kind(name)
    found = estimate(case.lik, "y", population=True, params=PARAMS)
    assert_allclose(found, case.prior @ case.rate, rtol=case.tol)


@pytest.mark.parametrize("name", ["scalar", "vector"])
def test_a_fitted_subject_has_the_law_of_its_effects_given_its_data(name):
    case = kind(name)
    table, weights = predict(case.lik, "rate", params=PARAMS), case.posterior[:, G]
    mean = (weights * case.rate).sum(0)
    assert_allclose(table["estimate"], mean, rtol=case.tol)
    assert_allclose(table["se"], np.sqrt((weights * case.rate**2).sum(0) - mean**2), rtol=0.08)
    if name == "vector":
        assert_allclose((weights * (case.rate < table["upper"].values)).sum(0), 0.975, atol=0.02)


def test_new_rows_of_a_subject_need_no_outcomes_and_a_history_gives_the_same(study):
    case, x = kind("scalar"), [0.0, 1.5]
    expected = case.posterior[:, 2] @ np.exp(A + case.u[:, None] + x)
    table = pd.DataFrame({"g": np.int8(2), "x": x, "note": "unused"}, index=[7, 3])
    assert_close(estimate(study, "y", table, params=PARAMS, draws=5), expected)
    history = {"g": 0, "x": pd.Series(X[G == 2]), "y": list(Y[G == 2])}
    found = estimate(study, "y", {"g": 0, "x": x}, history=history, params=PARAMS, draws=5)
    assert_close(found, expected)


def test_posterior_draws_are_averaged_over(study):
    a = np.linspace(-0.5, 0.8, 41)
    table = predict(study, "y", population=True, params={"a": a}, level=0.5)
    rates = GAIN * np.exp(a[:, None] + X)
    assert_allclose(table["estimate"], rates.mean(0), rtol=1e-4)
    assert_allclose(table["se"], rates.std(0), rtol=1e-4)
    assert_allclose(table["upper"], np.quantile(rates, 0.75, axis=0), rtol=0.01)

    def subject_means(a):
        def log_f(b):
            return oracles.study(a + X + b) + oracles.normal(b, 0, SIGMA)

        return np.exp(oracles.integral(lambda b: log_f(b) + b) - oracles.integral(log_f))

    expected = np.mean([np.exp(v + X) * subject_means(v)[G] for v in a[::20]], axis=0)
    assert_allclose(estimate(study, "rate", params={"a": a[::20]}), expected, rtol=2e-4)
    ratio = contrast(study, "y", {"x": 1.0}, {"x": 0.0}, scale="ratio", params={"a": a})
    assert_close(ratio.loc["ratio"].to_numpy(), np.array([np.e, 0, np.e, np.e]), 1e-4)
    design = np.column_stack([np.ones(9), X])
    slopes = average_coefficients(study, "y", design, "log", params={"a": a})
    assert_close(slopes["estimate"].to_numpy(), np.array([a.mean() + np.log(GAIN), 1]), 1e-4)


def test_the_saturated_model_gives_back_the_observed_shares(survey):
    shares = np.array([227 + 107, 227 + 132]) / 1144
    table = predict(survey, "y", {"person": 0, "taxes": [False, True]}, population=True)
    errors = np.sqrt(shares * (1 - shares) / 1144)
    assert_allclose(table["estimate"], shares, rtol=1e-4)
    assert_allclose(table["se"], errors, rtol=0.01)
    assert_allclose(table["lower"], shares - 1.96 * errors, atol=0.002)


def test_a_contrast_of_matched_pairs_is_mcnemars(survey):
    arms = {"taxes": 1}, {"taxes": 0}
    difference = contrast(survey, "y", *arms).loc["difference"]
    assert difference["estimate"] == pytest.approx(25 / 1144, rel=1e-3)
    assert difference["se"] == pytest.approx(np.sqrt(239 - 25**2 / 1144) / 1144, rel=0.01)
    odds = contrast(survey, "y", *arms, scale="odds_ratio").loc["odds_ratio"]
    design = pd.DataFrame({"intercept": 1, "taxes": environment.data()["taxes"] == 1})
    slope = average_coefficients(survey, "y", design, "logit").loc["taxes"]
    assert slope["estimate"] == pytest.approx(np.log(359 * 810 / (785 * 334)), abs=1e-4)
    assert slope["se"] == pytest.approx(0.064, abs=5e-4)
    assert_allclose(np.log(odds[["estimate", "lower", "upper"]]), slope.drop("se"), atol=1e-4)


def test_an_ordinal_outcome_gives_probabilities_averaged_over_people():
    params = {"alpha": np.array([-3.5, -1.5, 0.6]), "beta1": 0.1, "beta2": 1.6, "beta3": 1.1}
    lik, params, data = insomnia.likelihood(), params | {"sigma": 1.9}, insomnia.data()

    def at_most(active, followup):
        shift = 0.1 * active + 1.6 * followup + 1.1 * active * followup
        return special.expit(params["alpha"][:, None] + shift[:, None, None] + 1.9 * Z) @ WEIGHTS

    classes = np.diff(at_most(data["active"], data["followup"]), prepend=0, append=1)
    assert_close(estimate(lik, "y", population=True, params=params), classes.ravel())
    table = contrast(lik, "y", {"followup": 1}, {"followup": 0}, params=params)
    change = at_most(data["active"], np.ones(60)) - at_most(data["active"], np.zeros(60))
    expected = np.average(change, axis=0, weights=np.repeat(insomnia.COUNTS, 2))
    assert_close(table.loc["difference", "estimate"].to_numpy(), expected)


def test_a_survival_curve_from_a_marker_history():
    p = dict(REFERENCE["cases"]["pbc_joint"]["estimates"])
    rho = p.pop("rho")
    p["corr"] = np.array([[1, 0], [rho, np.sqrt(1 - rho**2)]])
    years, marker, times = np.arange(3.0), np.array([0.5, 0.9, 1.4]), np.array([1.0, 4, 8])
    (z, w), _ = oracles.lattice(2, 0.05, 6)
    level = p["beta0"] + p["sigma_u"] * z
    slope = p["beta1"] + p["sigma_v"] * (rho * z + np.sqrt(1 - rho**2) * w)
    end, k = np.array([2.0, 2, 4, 8]), p["k"]
    hazard = np.exp(p["gamma0"] + p["gamma1"] + p["alpha"] * level) * end**k
    hazard = hazard * special.hyp1f1(k, k + 1, p["alpha"] * slope * end)
    fit = oracles.normal(marker, level + slope * years, p["sigma_e"]).sum(1, keepdims=True)
    weights = special.softmax(fit + oracles.normal(z) + oracles.normal(w) - hazard[:, :1])
    curves = np.exp(hazard[:, :1] - hazard[:, 1:])

    lik = pbc.likelihood()
    history = {"patient": 0, "years": years, "log_bili": marker, "drug": [1], "time": [2.0]}
    table = predict(lik, "time", history=history | {"death": 0}, times=times, params=p)
    assert list(table.index.get_level_values("time")) == list(times)
    assert_close(table["estimate"].to_numpy(), (weights * curves).sum(0), 1e-5)
    for limit, share in (("lower", 0.025), ("upper", 0.975)):
        assert_allclose((weights * (curves < table[limit].values)).sum(0)[1:], share, atol=0.012)
    with pytest.raises(StructureError, match=r"\['death'\]"):
        predict(lik, "time", history=history, times=times, params=p)
    with pytest.raises(StructureError, match="give `times`"):
        predict(lik, "time", params=p)


def test_survival_respects_what_was_seen_of_each_row():
    def model(g, event, upper, t=None):
        z = numpyro.sample("z", remarg.Discrete([1.0, 2.0], [0.5, 0.5]), sample_shape=(3,))
        law = remarg.EventTime(lambda t: jnp.log(z[g]) + 0 * t, event=event, upper=upper)
        numpyro.sample("t", law, obs=t)

    data = np.arange(3), np.array([0, 1, 1]), np.array([1.0, 1, 3]), np.ones(3)
    lik, z = remarg.marginalize(model, "z").bind(*data), np.array([1.0, 2])
    one, two, three = (np.exp(-t * z).sum() for t in (1, 2, 3))
    expected = [1, two / one, 1, 0, 1, (two - three) / (one - three)]
    assert_close(estimate(lik, "t", times=[0.5, 2], draws=5), np.array(expected))
    fresh = estimate(lik, "t", {"g": [1], "event": 1, "upper": np.inf}, times=[2], draws=5)
    assert_close(fresh, np.array([(z * np.exp(-3 * z)).sum() / (z * np.exp(-z)).sum()]))


@pytest.mark.parametrize("compete", [True, False])
def test_the_curve_of_a_competing_cause_is_one_less_its_cumulative_incidence(compete):
    def model(t, cause):
        z = numpyro.sample("z", remarg.Discrete([1.0, 2.0], [0.5, 0.5]), sample_shape=(3,))
        for k, time in enumerate([t, t + (not compete)], 1):
            law = remarg.EventTime(lambda t, k=k: jnp.log(0.2 * k * z * t), event=cause == k)
            numpyro.sample(f"cause {k}", law, obs=time)

    lik, z = remarg.marginalize(model, "z").bind(np.ones(3), np.arange(3)), np.array([1.0, 2])
    # The cumulative hazards are 0.1 z t² and 0.2 z t², so a third of all events are of cause 1.
    share, rate = (1 / 3, 0.3) if compete else (1, 0.1)
    population = estimate(lik, "cause 1", times=[2], population=True)
    assert_close(population, np.full(3, 1 - share * np.mean(-np.expm1(-4 * rate * z))))
    if compete:
        censored = 1 - share * special.softmax(-rate * z) @ -np.expm1(-3 * rate * z)
        found = estimate(lik, "cause 1", times=[0.5, 2], draws=2)
        assert_close(found, np.array([1, censored, 1, 0, 1, 1]))


def test_a_variance_near_zero_gives_no_wild_intervals():
    def model(error, y=None):
        mu = numpyro.sample("mu", dist.Normal(0, 10))
        sigma = numpyro.sample("sigma", dist.HalfNormal(1))
        u = numpyro.sample("u", dist.Normal(0, sigma), sample_shape=(20,))
        numpyro.sample("y", dist.Normal(mu + u, error), obs=y)

    y = stats.zscore(np.cos(np.arange(20))) * np.sqrt(1.004)
    fit = remarg.fit_ml(remarg.marginalize(model, "u").bind(1.0, y))
    assert fit.se["sigma"] > 20 * fit.params["sigma"]
    upper = predict(fit, "sigma", population=True)["upper"].item()
    assert upper == pytest.approx(remarg.profile(fit, "sigma")["upper"].item(), rel=0.15)


def test_crossed_gaussian_effects_predict_their_best_linear_estimates():
    def model(g, h, y=None):
        u = numpyro.sample("u", dist.Normal(0, 0.8), sample_shape=(4,))
        v = numpyro.sample("v", dist.Normal(0, 0.5), sample_shape=(2,))
        numpyro.deterministic("rate", jnp.exp(u[g] + v[h]))
        numpyro.sample("y", dist.Normal(u[g] + v[h], 1.0), obs=y)

    h = (X > 0).astype(int)
    lik = remarg.marginalize(model, ["u", "v"]).bind(G, h, Y / 2)
    loadings = np.hstack([0.8 * np.eye(4)[G], 0.5 * np.eye(2)[h]])
    mean, sd = oracles.gaussian_effects(Y / 2, loadings, 1.0)
    table, cov = predict(lik, "y"), np.linalg.inv(np.eye(6) + loadings.T @ loadings)
    assert_close(table["estimate"].to_numpy(), loadings @ mean)
    assert_allclose(table["se"], np.sqrt(np.diag(loadings @ cov @ loadings.T)), rtol=0.05)
    assert_close(estimate(lik, "rate", population=True), np.full(9, np.exp(0.89 / 2)), 1e-5)
    assert_close(lik.effects()["v"].sd, 0.5 * sd[4:])
    assert lik.check().ok


@pytest.mark.parametrize("site", ["u", "large", "rate"])
def test_a_mean_that_is_missing_or_out_of_reach_is_refused(site):
    def model():
        u = numpyro.sample("u", dist.Cauchy(0, 1), sample_shape=(4,))
        numpyro.deterministic("large", u > 1)
        numpyro.deterministic("rate", jnp.exp(u))
        numpyro.sample("y", dist.Bernoulli(logits=u[G]), obs=Y > 0)

    with pytest.raises(remarg.AccuracyError, match="does not settle"):
        predict(remarg.marginalize(model, "u").bind(), site, population=True)


def test_a_history_may_have_gaps_and_a_total_over_subjects_is_refused():
    def model(g, y):
        u = numpyro.sample("u", dist.Normal(0, 1), sample_shape=(g.max() + 1,))
        numpyro.deterministic("total", u.sum())
        with numpyro.plate("row", len(g)):
            numpyro.sample("y", dist.Normal(u[g], 1), obs=y, obs_mask=~np.isnan(y))

    lik = remarg.marginalize(model, "u").bind(G, np.where(X > 1, np.nan, X))
    assert_close(estimate(lik, "y", history={"g": 0, "y": [3.0, np.nan]}), np.full(2, 1.5))
    with pytest.raises(StructureError, match="several subjects"):
        predict(lik, "total")


def poisson_model(predictor):
    def model(g, x, y=None):
        codes, x = predictor(g, x)
        u = numpyro.sample("u", dist.Normal(0, SIGMA), sample_shape=(codes.max() + 1,))
        with numpyro.handlers.mask(mask=~np.isnan(y)), numpyro.plate("row", len(y)):
            numpyro.sample("y", dist.Poisson(jnp.exp(x + u[codes])), obs=y)

    return remarg.marginalize(model, "u")


def test_missed_visits_are_left_out_of_averages():
    missed = np.arange(9) == 4
    lik = poisson_model(lambda g, x: (g, x)).bind(G, *np.where(missed, np.nan, [X, Y]))
    expected = np.where(missed, np.nan, GAIN * np.exp(X))
    assert_allclose(estimate(lik, "y", population=True), expected, rtol=1e-6)
    table = contrast(lik, "y", {"x": np.where(missed, np.nan, X + 1)}, None, scale="ratio")
    assert_allclose(table["estimate"], [np.e * np.nanmean(expected), np.nanmean(expected), np.e])
    with pytest.raises(StructureError, match=r"Site 'y', row 1, .* NaN. Fill or drop"):
        predict(lik, "y", {"g": 0, "x": [0, np.nan]}, population=True)


def test_a_model_that_recodes_its_columns_is_not_given_new_rows():
    centred = poisson_model(lambda g, x: (g, x - x.mean())).bind(G, X, Y)
    with pytest.raises(StructureError, match="centres or scales"):
        contrast(centred, "y", {"x": 1.0}, {"x": 0.0})
    with pytest.raises(StructureError, match="centres or scales"):
        predict(centred, "y", history={"g": 0, "x": [2.0], "y": [1]})
    numbered = poisson_model(lambda g, x: (np.unique(g, return_inverse=True)[1], x))
    lik = numbered.bind(np.array(list("abcd"))[G], X, Y)
    with pytest.raises(StructureError, match="numbers the subjects itself"):
        predict(lik, "y", {"g": ["c"], "x": 0.0})
    with warnings.catch_warnings(action="error", category=UserWarning):
        found = estimate(lik, "y", {"g": ["c"], "x": 0.0}, population=True)
    assert_close(found, np.array([GAIN]))
    factor = poisson_model(lambda g, x: (g, 0.5 * pd.factorize(x)[0])).bind(G, X > 0, Y)
    with pytest.warns(UserWarning, match="numbers a factor's levels"):
        predict(factor, "y", {"g": 0, "x": [False]}, population=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"site": "rat"}, "Did you mean 'rate'"),
        ({"data": {"xx": 1}}, "no argument 'xx'"),
        ({"data": [1, 2]}, "by name"),
        ({"data": {"x": [0.0, 1.0]}}, r"Give \['g'\] for the new rows"),
        ({"data": {"g": [4], "x": 0.0}}, "give their `history`"),
        ({"history": {"g": [0], "x": 0.0}}, r"no outcomes for \['y'\]"),
        ({"history": {"g": [0], "y": [1]}}, r"Give \['x'\]"),
        ({"history": {}, "population": True}, "not both"),
        ({"times": [1]}, "EventTime"),
        ({"level": 95}, "`level`"),
        ({"draws": 0}, "`draws`"),
        ({"params": None}, r"no value for \['a'\]"),
        ({"params": {"a": np.zeros((2, 5))}}, "Join the chains"),
        ({"params": {"a": [0.0, np.nan]}}, "not finite"),
    ],
)
def test_a_bad_request_names_its_cause(study, arguments, message):
    with pytest.raises(StructureError, match=message):
        predict(study, **{"site": "y", "params": PARAMS} | arguments)


@pytest.mark.parametrize(
    ("design", "link", "message"),
    [
        (X[:5], "log", "5 rows"),
        (np.column_stack([X, 2 * X]), "log", "redundant"),
        (pd.DataFrame({"arm": list("ababababa")}), "log", "get_dummies"),
        (X, "logit", "cannot take the mean"),
        (X, "inverse", "`link` must be one of"),
    ],
)
def test_a_bad_design_names_its_cause(study, design, link, message):
    with pytest.raises(StructureError, match=message):
        average_coefficients(study, "y", design, link, params=PARAMS)


def test_an_odds_ratio_needs_probabilities(study):
    with pytest.raises(StructureError, match="needs probabilities"):
        contrast(study, "y", {"x": 1.0}, {"x": 0.0}, scale="odds_ratio", params=PARAMS)
