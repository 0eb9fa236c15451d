"""Long tables: batches, the start on a subsample, and the Hessian by Louis's identity."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import sample
from scipy import special, stats

import remarg
from remarg.likelihood.total import Total
from remarg.terms import batches

SUBJECTS, ROWS = 20_000, 100_000
NODES, WEIGHTS = special.roots_hermitenorm(40)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(batches, "_LEAST_WORK", 1)
    monkeypatch.setattr(batches, "_LEAST_ELEMENTS", 1)


def model(g, x, y):
    b, sd = sample("b", dist.Normal().expand([x.shape[1]])), sample("sd", dist.HalfNormal())
    u = sample("u", dist.Normal(0, sd).expand([SUBJECTS]))
    sample("y", dist.Bernoulli(logits=x @ b + u[g]), obs=y)
    numpyro.factor("penalty", -20 * jnp.sum(b**2))


def data(rare=False):
    """Return unsorted rows from another law than the model's, perhaps with one rare level."""
    rng = np.random.default_rng(0)
    g, x = rng.integers(SUBJECTS, size=ROWS), np.c_[np.ones(ROWS), rng.normal(size=ROWS)]
    eta = x[:, 1] + 0.4 * x[:, 1] ** 2 + rng.exponential(size=SUBJECTS)[g] - 1.5
    x = np.c_[x, np.isin(g, [1, 2, 3, 5])] if rare else x
    return g, x, rng.random(ROWS) < special.expit(eta)


def by_subject(theta, g, x, y):
    eta = (x @ theta[:-1])[:, None] + theta[-1] * NODES
    rows = special.log_expit(np.where(y[:, None], eta, -eta))
    sums = np.stack([np.bincount(g, column, SUBJECTS) for column in rows.T], axis=1)
    return special.logsumexp(sums, b=WEIGHTS / WEIGHTS.sum(), axis=1)


def assert_is_the_maximum(fit, rows, counts=1, prior=False):
    def height(theta):
        total = np.sum(counts * by_subject(theta, *rows)) - 20 * np.sum(theta[:-1] ** 2)
        return total + prior * stats.norm.logpdf(theta).sum()

    table = fit.summary()
    theta, errors = table["estimate"].to_numpy(), table["se"].to_numpy()
    steps = 0.1 * np.diag(errors)
    slopes = [(height(theta + a) - height(theta - a)) / 0.2 for a in steps]
    changes = [
        sum(s * t * height(theta + s * a + t * b) for s in (1, -1) for t in (1, -1)) / 0.04
        for a in steps
        for b in steps
    ]
    covariance = np.linalg.inv(-np.reshape(changes, steps.shape))
    assert_allclose(covariance @ slopes, 0, atol=0.02)
    assert_allclose(np.sqrt(np.diag(covariance)), 1, atol=0.01)
    return height(theta)


def test_a_misspecified_fit_takes_few_passes_and_has_the_observed_information(monkeypatch):
    sizes, run = [], Total._run
    monkeypatch.setattr(Total, "_run", lambda t, *a, **k: sizes.append(t.size) or run(t, *a, **k))
    lik = remarg.marginalize(model, "u").bind(*(rows := data()))
    fit = remarg.fit_ml(lik)
    assert sizes.count(max(sizes)) <= 5 and min(sizes) < max(sizes) / 4  # and one for the Hessian
    assert fit.log_likelihood == pytest.approx(assert_is_the_maximum(fit, rows), abs=1e-3)
    assert 0 < fit.error < 1e-3
    theta = fit.summary()["estimate"].to_numpy()
    assert_allclose(lik.marginal(fit.params), by_subject(theta, *rows), atol=1e-6)


@pytest.mark.slow
def test_the_prior_and_the_counts_enter_the_hessian_once():
    counts = 1 + np.arange(SUBJECTS) % 3
    lik = remarg.marginalize(model, "u", counts=counts).bind(*(rows := data()))
    assert_is_the_maximum(remarg.fit_map(lik), rows, counts, prior=True)


@pytest.mark.slow
def test_a_level_that_the_subsample_lacks_is_still_fitted():
    def unpenalised(*rows):
        numpyro.handlers.block(model, hide=["penalty"])(*rows)

    rows = data(rare=True)
    fit = remarg.fit_ml(remarg.marginalize(unpenalised, "u").bind(*rows))
    theta = fit.summary()["estimate"].to_numpy()
    nearby = [by_subject(theta + move * np.eye(4)[2], *rows).sum() for move in (-0.02, 0, 0.02)]
    assert np.argmax(nearby) == 1 and fit.log_likelihood == pytest.approx(nearby[1], abs=1e-3)
