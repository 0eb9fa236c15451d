"""Means over several Gaussian effects, whether or not they come down to one predictor."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.nn import sigmoid
from numpy.testing import assert_allclose
from numpyro import deterministic, plate, sample
from oracles import by_subject, logit, normal
from scipy import special

import remarg
from remarg.likelihood import projected

RNG = np.random.default_rng(0)
G, ITEM, X = np.repeat(np.arange(6), 5), np.tile(np.arange(5), 6), RNG.normal(size=30)
Y, TIME = RNG.integers(2, size=30), np.arange(30) % 3
ROOT = np.array([[1.5, 0, 0], [-0.6, 0.8, 0], [0.2, 0.3, 0.5]])
SLOPES = np.column_stack([np.ones(30), X, X**2])
Z = np.linspace(-12, 12, 4801)[:, None]


def slopes():
    with plate("subject", 6):
        u = sample("u", dist.MultivariateNormal(jnp.zeros(3), scale_tril=ROOT))
    return (SLOPES * u[G]).sum(1)


def nested():
    u = sample("u", dist.Normal(0, 1.5).expand([2]))
    return sample("v", dist.Normal(u[np.arange(6) // 3], 0.7))[G]


def crossed():
    u, v = sample("u", dist.Normal(0, 1.5).expand([6])), sample("v", dist.Normal().expand([5]))
    return u[G] - X * v[ITEM]


DESIGNS = {
    "slopes": (slopes, "u", np.linalg.norm(SLOPES @ ROOT, axis=1)),
    "nested": (nested, ["u", "v"], np.full(30, np.hypot(1.5, 0.7))),
    "crossed": (crossed, ["u", "v"], np.hypot(1.5, X)),
}


def bound(effects, names, link):
    def model():
        eta = sample("beta", dist.Normal()) * X + effects()
        deterministic("mean", link(eta))
        sample("y", dist.Bernoulli(logits=eta), obs=Y)

    rule = remarg.Laplace() if effects is crossed else None
    return remarg.marginalize(model, names, rule=rule).bind()


def mean_of(values):
    return np.tensordot(special.softmax(normal(Z[:, 0])), values, 1)


def predicted(lik, site="mean", **options):
    return remarg.predict(lik, site, params={"beta": 0.4}, **options)["estimate"].to_numpy()


@pytest.fixture
def on_a_line(monkeypatch):
    """Fail a test in which a mean takes the general rule."""
    monkeypatch.setattr(projected.Average, "on_rule", None)


@pytest.mark.parametrize("name", DESIGNS)
def test_means_under_the_prior(name, on_a_line):
    effects, names, sd = DESIGNS[name]
    lik, eta = bound(effects, names, lambda e: jnp.exp(jnp.log(TIME) + e / 3)), 0.4 * X + sd * Z
    assert_allclose(predicted(lik, "y", population=True), mean_of(special.expit(eta)), rtol=1e-6)
    rate = TIME * np.exp(0.4 * X / 3 + sd**2 / 18)
    assert_allclose(predicted(lik, population=True), rate, rtol=1e-6)
    expected = by_subject(mean_of(logit(Y, eta)), G // (30 // len(lik.subjects) // 5))
    assert_allclose(lik.expected_log({"beta": 0.4}), expected, atol=1e-6)


def test_classes_share_a_predictor(on_a_line):
    cuts = np.array([-1.0, 0.5, 2])
    lik = bound(slopes, "u", lambda e: jnp.diff(sigmoid(cuts - e[:, None])))
    eta = 0.4 * X + DESIGNS["slopes"][2] * Z
    expected = mean_of(np.diff(special.expit(cuts - eta[..., None])))
    assert_allclose(predicted(lik, population=True), expected.ravel(), rtol=1e-6)


def test_a_laplace_posterior_is_averaged_as_the_gaussian_that_it_is(on_a_line):
    design = np.hstack([1.5 * np.eye(6)[G], -X[:, None] * np.eye(5)[ITEM]])
    mode = np.zeros(11)
    for _ in range(30):
        p = special.expit(0.4 * X + design @ mode)
        covariance = np.linalg.inv(np.eye(11) + design.T * (p * (1 - p)) @ design)
        mode += covariance @ (design.T @ (Y - p) - mode)
    eta = 0.4 * X + design @ mode + np.sqrt(np.diag(design @ covariance @ design.T)) * Z
    found = predicted(bound(crossed, ["u", "v"], sigmoid), draws=20)
    assert_allclose(found, mean_of(special.expit(eta)), rtol=1e-6)


def test_a_site_that_joins_two_rows_is_not_one_predictor():
    first = 5 * G
    lik = bound(slopes, "u", lambda e: jnp.exp(e / 4) * jnp.exp(-e[first] / 4))
    sd = np.linalg.norm((SLOPES - SLOPES[first]) @ ROOT, axis=1)
    expected = np.exp(0.1 * (X - X[first]) + sd**2 / 32)
    assert_allclose(predicted(lik, population=True), expected, rtol=1e-6)


def test_effects_that_are_not_gaussian_have_no_gaussian_predictor():
    def effects():
        u, v = (sample(name, dist.Logistic(0, 0.3).expand([6])) for name in "uv")
        return u[G] + v[G]

    expected = np.exp(0.4 * X) / np.sinc(0.3) ** 2
    assert_allclose(predicted(bound(effects, ["u", "v"], jnp.exp), population=True), expected, 1e-5)


def test_a_threshold_over_many_effects_still_has_a_mean():
    def effects():
        return sample("u", dist.Normal().expand([6, 4]).to_event(1)).sum(1)[G]

    found = predicted(bound(effects, "u", lambda e: 1.0 * (e > 1)), population=True)
    assert_allclose(found, special.ndtr((0.4 * X - 1) / 2), atol=0.01)
