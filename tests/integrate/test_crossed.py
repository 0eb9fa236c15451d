"""Crossed effects that are not Gaussian, against brute force and independent fits."""

from functools import partial
from pathlib import Path

import arviz as az
import generated_crossed
import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers, plate, sample
from oracles import derivative
from scipy import special, stats

import remarg

# Persons 0 to 3 are crossed with items 0 and 1, and persons 4 and 5 with item 2.
PERSON = np.array([0, 0, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5])
ITEM = np.array([0, 1, 0, 1, 1, 0, 1, 0, 1, 2, 2, 2, 2])
X = np.random.default_rng(0).normal(size=len(ITEM))
Y = np.array([1, 0, 1, 1, 1, 0, 0, 1, 0, 0, 0, 1, 0])
PARAMS = {"slope": 0.4, "person_sd": 1.3, "item_sd": 0.9}


def model(person, item, x, y=None):
    slope = sample("slope", dist.Normal())
    person_sd, item_sd = (sample(name, dist.HalfNormal()) for name in ("person_sd", "item_sd"))
    with plate("person", person.max() + 1):
        u = sample("u", dist.Normal(0, person_sd))
    with plate("item", item.max() + 1):
        v = sample("v", dist.Normal(0, item_sd))
    sample("y", dist.Bernoulli(logits=slope * x + u[person] + v[item]), obs=y)


def bound(**options):
    return remarg.marginalize(model, ["u", "v"], **options).bind(PERSON, ITEM, X, Y)


class BruteForce:
    """The first block on a grid with an axis for each of its two items, and one for a person."""

    def __init__(self, slope, person_sd, item_sd, persons=range(4)):
        z, step = np.linspace(-7, 7, 57, retstep=True)
        weights = step * stats.norm.pdf(z)
        self.v, self.u = [item_sd * z[:, None, None], item_sd * z[:, None]], person_sd * z
        self.slope, self.given, self.joint = slope, {}, np.outer(weights, weights)[..., None]
        for i in persons:
            rows = [
                special.expit((2 * Y[r] - 1) * self.logit(r)) for r in np.flatnonzero(i == PERSON)
            ]
            own = weights * np.prod(np.broadcast_arrays(*rows), axis=0)
            self.given[i] = own / own.sum(axis=-1, keepdims=True)
            self.joint = self.joint * own.sum(axis=-1, keepdims=True)

    def logit(self, row, x=None):
        return self.slope * (X[row] if x is None else x) + self.u + self.v[ITEM[row] % 2]

    def mean(self, values, person=0):
        return np.sum(self.joint * self.given[person] * values) / self.joint.sum()


def log_likelihoods(**params):
    return np.log([BruteForce(**params, persons=p).joint.sum() for p in (range(4), (4, 5))])


def test_each_block_is_within_its_stated_error_and_its_tolerance():
    part = bound().parts[0]
    result, _ = part.integrals.evaluate(part.params(PARAMS))
    assert np.all(np.abs(result.value - log_likelihoods(**PARAMS)) <= result.error)
    assert np.all(result.error <= [2e-3, 1e-3])


def test_two_modes_of_a_product_are_refused_with_the_remedies():
    def product():
        with plate("person", 4):
            u = sample("u", dist.Normal())
        with plate("item", 2):
            v = sample("v", dist.Normal())
        sample("y", dist.Normal(u[PERSON[:9]] * v[ITEM[:9]], 0.3), obs=PERSON[:9] - 1.5)

    with pytest.raises(remarg.AccuracyError, match=r"crossed effects.*nuts.*Laplace"):
        remarg.marginalize(product, ["u", "v"]).bind().total()


@pytest.mark.parametrize(
    ("priors", "options", "message"),
    [
        ((dist.Poisson(1.0), dist.Bernoulli(0.5)), {}, "Only one factor"),
        ((dist.Normal(), dist.Normal()), {"rule": remarg.GaussHermite(5)}, "Leave `rule` out"),
        ((dist.Normal().expand([6]).to_event(1), dist.Normal()), {}, "limit is 5"),
    ],
    ids=["two discrete factors", "a fixed rule", "six effects per person"],
)
def test_what_has_no_integrator_is_refused_at_once(priors, options, message):
    def other():
        with plate("person", 6):
            u = sample("u", priors[0]).reshape(6, -1).sum(axis=1)
        with plate("item", 3):
            v = sample("v", priors[1])
        sample("y", dist.Bernoulli(logits=0.5 * u[PERSON] + v[ITEM]), obs=Y)

    with pytest.raises(remarg.RemargError, match=message):
        remarg.marginalize(other, ["u", "v"], **options).bind()


@pytest.mark.slow
def test_a_tolerance_out_of_reach_is_refused():
    with pytest.raises(remarg.AccuracyError, match="cannot reach tol=1e-07"):
        bound(tol=1e-7).total(PARAMS)


@pytest.mark.slow
def test_the_gradient():
    gradient = jax.grad(bound().total)(PARAMS)
    for name, value in PARAMS.items():
        expected = derivative(
            lambda a, name=name: log_likelihoods(**PARAMS | {name: a}).sum(), value
        )
        assert_allclose(gradient[name], expected, atol=2e-3)


def over_prior(size, rows, weights):
    """Return the log likelihood from Sobol points of the smaller factors' standard normal prior."""
    z = stats.qmc.MultivariateNormalQMC(np.zeros(size), rng=0).random(2**16).T[..., None]
    persons = [np.prod([rows(r, z) for r in np.flatnonzero(i == PERSON)], axis=0) for i in range(6)]
    return np.log(np.prod([own @ weights for own in persons], axis=0).mean())


@pytest.mark.slow
def test_pupils_within_schools_crossed_with_items_that_have_slopes():
    school = np.arange(6) % 2

    def schools():
        with plate("school", 2):
            w = sample("w", dist.Normal(0, 0.5))
        with plate("person", 6):
            u = sample("u", dist.StudentT(generated_crossed.DEGREES, w[school]))
        with plate("item", 2):
            v = sample("v", dist.Normal(0, 0.6).expand([2]).to_event(1))[ITEM % 2]
        sample("y", dist.Bernoulli(logits=u[PERSON] + v[:, 0] + v[:, 1] * X), obs=Y)

    def rows(r, z):
        item = 0.6 * (z[ITEM[r] % 2] + z[2 + ITEM[r] % 2] * X[r])
        return special.expit((2 * Y[r] - 1) * (u + item + 0.5 * z[4 + school[PERSON[r]]]))

    u, weights = generated_crossed.grid("student", 41)
    lik = remarg.marginalize(schools, ["w", "u", "v"]).bind()
    assert_allclose(lik.total(), over_prior(6, rows, weights), atol=6e-3, rtol=0)


@pytest.mark.slow
def test_unbounded_counts_crossed_with_observers():
    seen, n = 2 * Y + PERSON % 2, np.arange(30)

    def animals():
        with plate("site", 6):
            count = sample("count", dist.Poisson(4.0))
        with plate("observer", 2):
            v = sample("v", dist.Normal())
        sample("seen", dist.Binomial(count[PERSON], logits=v[ITEM % 2]), obs=seen)

    def rows(r, z):
        chance = special.expit(z[ITEM[r] % 2])
        return special.comb(n, seen[r]) * chance ** seen[r] * (1 - chance) ** (n - seen[r])

    lik = remarg.marginalize(animals, ["count", "v"]).bind()
    assert_allclose(lik.total(), over_prior(2, rows, stats.poisson.pmf(n, 4)), atol=2e-3, rtol=0)


@pytest.mark.slow
def test_the_effects_given_the_data():
    effects, truth = bound().effects(PARAMS), BruteForce(**PARAMS)
    cases = [("v", j, truth.v[j], 0) for j in range(2)] + [("u", i, truth.u, i) for i in range(4)]
    for name, index, values, person in cases:
        mean = truth.mean(values, person)
        sd = np.sqrt(truth.mean((values - mean) ** 2, person))
        assert_allclose([effects[name].mean[index], effects[name].sd[index]], [mean, sd], atol=3e-3)


@pytest.mark.slow
def test_predictions_and_their_spread():
    truth = BruteForce(**PARAMS)
    table = remarg.predict(bound(), "y", params=PARAMS, draws=500)
    for row in range(9):
        chance = special.expit(truth.logit(row))
        mean = truth.mean(chance, PERSON[row])
        sd = np.sqrt(truth.mean((chance - mean) ** 2, PERSON[row]))
        assert_allclose(table["estimate"][row], mean, atol=1e-3)
        assert_allclose(table["se"][row], sd, rtol=0.1)


@pytest.mark.slow
def test_verbal_aggression_has_the_reference_likelihood():
    table = pd.read_csv(Path(__file__).parents[1] / "data" / "verbagg.csv")
    fixed = -1.3 + 0.057 * table["anger"] + 0.32 * table["male"]
    columns = (table["person"] - 1, table["item"] - 1, fixed, table["yes"])
    lik = remarg.marginalize(model, ["u", "v"]).bind(*(column.to_numpy() for column in columns))
    # From 21 Gauss-Hermite nodes inside 4,096 importance points, to 0.0004. Laplace's is -4094.64.
    total = lik.total({"slope": 1.0, "person_sd": 1.35, "item_sd": 1.1})
    assert_allclose(total, -4091.1180, atol=0.024, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [8, 18], ids=["an sd of 0", "inside"])
def test_a_fit_is_at_the_maximum_of_the_exact_likelihood(seed):
    data, _ = generated_crossed.drawn(seed)  # two classes of people, crossed with ten items
    fit = remarg.fit_ml(remarg.marginalize(generated_crossed.model, ["u", "v"]).bind(*data))

    def exact(name, value):
        return generated_crossed.exact(*data, **fit.params | {name: value})

    top = generated_crossed.exact(*data, **fit.params)
    assert abs(fit.log_likelihood - top) <= fit.error <= 0.01
    for name, value in fit.params.items():
        if name in fit.boundary:
            assert exact(name, 0.1) < top
        else:
            assert abs(derivative(partial(exact, name), value)) * fit.se[name] < 0.02


@pytest.mark.slow
def test_nuts_has_the_exact_posterior_and_leaves_out_a_person():
    known = {"slope": 0.4, "person_sd": 1.3}
    lik = remarg.marginalize(handlers.condition(model, known), ["u", "v"]).bind(PERSON, ITEM, X, Y)
    idata = remarg.nuts(lik, seed=0, num_chains=2)
    sds = np.arange(0.05, 4, 0.1)
    logs = [log_likelihoods(**known, item_sd=sd).sum() - sd**2 / 2 for sd in sds]
    items = [(truth := BruteForce(**known, item_sd=sd)).mean(truth.v[1]) for sd in sds]
    for draws, values in [(idata.posterior["item_sd"], sds), (idata.posterior["v"][..., 1], items)]:
        error = az.mcse(draws.to_numpy())
        assert abs(draws.mean() - special.softmax(logs) @ values) < 4 * error < 0.1
    assert remarg.loo(lik, idata, seed=0).pareto_k.dims == ("person",)
