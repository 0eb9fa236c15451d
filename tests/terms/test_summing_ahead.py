"""What the program's form allows to be skipped or regrouped leaves every value as it is."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import oracles
import pytest
from numpy.testing import assert_allclose
from numpyro import factor, handlers, sample
from oracles import assert_close, by_subject, derivative, logit, poisson
from scipy.special import gammaln

import remarg
from remarg.backend.lanes import side_by_side

RNG = np.random.default_rng(0)
SUBJECTS = 9
G = RNG.permutation(np.repeat([0, 1, 2, 3, 5, 6, 7, 8], [1, 2, 3, 4, 5, 6, 7, 8]))  # 4 has no rows
X, Y = RNG.normal(size=len(G)), RNG.poisson(1.5, len(G))
EVENT, TIME = Y > 1, RNG.uniform(0.2, 3, len(G)) * (Y > 0)
WIDE = RNG.poisson(2, (SUBJECTS, 4))


def bound(outcome, prior=None, **options):
    def model():
        beta = sample("beta", dist.Normal())
        outcome(beta, sample("u", (prior or dist.Normal(0, 0.8)).expand([SUBJECTS])))

    return remarg.marginalize(model, "u", **options).bind()


def agree(lik, expected, beta):
    assert_close(lik.marginal({"beta": beta}), expected(beta))
    slope = jax.grad(lambda beta: lik.total({"beta": beta}))
    for value in (slope(beta), jax.jit(slope)(beta)):
        assert_allclose(value, derivative(lambda b: expected(b).sum(), beta), rtol=1e-6, atol=1e-6)


def is_folded(lik):
    integrand = lik.parts[0].integrals.marginal.integrand
    return integrand.placed.function.inner.longest_vector == integrand.integrators[0].size < len(G)


def counts(rate, y=Y):
    sample("y", dist.Poisson(rate), obs=y)


def masked(beta, u):
    with handlers.mask(mask=EVENT):
        counts(jnp.exp(beta * np.where(EVENT, X, 5000) + u[G]))


SEPARABLE = {
    "counts": (lambda b, u: counts(jnp.exp(b * X + u[G])), lambda b, u: poisson(Y, b * X + u)),
    "an exposure that may be zero": (
        lambda b, u: counts(TIME * jnp.exp(b * X - u[G])),
        lambda b, u: np.where(Y > 0, poisson(Y, np.log(TIME + (Y == 0)) + b * X - u), 0),
    ),
    "exponents that overflow apart": (
        lambda b, u: counts(jnp.exp((b * X + 900) + jnp.minimum(u - 900, 0)[G])),
        lambda b, u: poisson(Y, b * X + u),
    ),
    "censored times": (
        lambda b, u: factor("y", jnp.where(EVENT, b * X + u[G], 0) - TIME * jnp.exp(b * X + u[G])),
        lambda b, u: EVENT * (b * X + u) - TIME * np.exp(b * X + u),
    ),
    "masked rows with wild covariates": (masked, lambda b, u: EVENT * poisson(Y, b * X + u)),
    "a coefficient that is zero here": (
        lambda b, u: factor("y", b * X * jnp.tanh(u[G]) - jnp.exp(u[G]) * jnp.cos(u)[G] ** 2 / 4),
        lambda b, u: b * X * np.tanh(u) - np.exp(u) * np.cos(u) ** 2 / 4,
    ),
}


@pytest.mark.parametrize("name", SEPARABLE)
def test_rows_are_summed_before_the_effect_comes_in(name):
    outcome, terms = SEPARABLE[name]
    lik = bound(outcome)
    assert is_folded(lik)

    def expected(beta):
        return oracles.expectation(lambda z: by_subject(terms(beta, 0.8 * z), G, SUBJECTS))

    agree(lik, expected, 0.0 if "coefficient" in name else 0.1)


def test_a_wide_table_is_summed_first_too():
    lik = bound(lambda b, u: counts(jnp.exp(u[:, None] + b * np.arange(4)), WIDE))
    assert is_folded(lik)

    def expected(beta):
        def terms(z):
            return poisson(WIDE, 0.8 * z[..., None] + beta * np.arange(4)).sum(-1)

        return oracles.expectation(terms)

    agree(lik, expected, 0.2)


@pytest.mark.parametrize("size", [1, 10**6])
def test_a_gamma_frailty_gives_the_negative_multinomial(size):
    y = np.random.default_rng(1).poisson(size * np.exp(0.3 * X))
    lik = bound(lambda b, u: counts(u[G] * size * jnp.exp(b * X), y), dist.Gamma(3.0, 3.0))
    assert is_folded(lik)

    def expected(beta):
        rate = size * np.exp(beta * X)
        n, mean, rows = by_subject(np.array([y, rate, y * np.log(rate) - gammaln(y + 1)]), G)
        return rows + gammaln(3 + n) - gammaln(3) + 3 * np.log(3) - (3 + n) * np.log(3 + mean)

    assert_close(lik.marginal({"beta": 0.3}), expected(0.3))


@pytest.mark.parametrize("sds", [0, 5, -40, 300])
def test_a_mode_is_found_however_far_it_is_from_the_prior(sds):
    y = 10**4 * (1 + Y)
    offset = np.log(10**4) - 0.1 * sds
    lik = bound(lambda b, u: counts(jnp.exp(offset + b * X + u[G]), y), dist.Normal(0, 0.1))
    assert is_folded(lik)

    def expected(beta):
        def log_f(z):
            terms = poisson(y, offset + beta * X + 0.1 * (z + sds * (np.bincount(G) > 0))[..., G])
            return by_subject(terms, G, SUBJECTS) + oracles.normal(z + sds * (np.bincount(G) > 0))

        return oracles.integral(log_f)

    agree(lik, expected, 0.1)


def test_a_slope_is_not_summed_first():
    lik = bound(lambda b, u: counts(jnp.exp(b + X * u[G])))
    assert not is_folded(lik)

    def expected(beta):
        return oracles.expectation(lambda z: by_subject(poisson(Y, beta + X * 0.8 * z), G))

    agree(lik, expected, 0.2)


SHAPES = {
    "Bernoulli": (lambda e: dist.Bernoulli(logits=e).log_prob(EVENT), True),
    "binomial": (lambda e: dist.Binomial(Y + 2, logits=e).log_prob(Y), True),
    "Poisson": (lambda e: dist.Poisson(jnp.exp(e)).log_prob(Y), True),
    "a softplus": (lambda e: -jnp.logaddexp(e, 0) - (e - Y) ** 2, True),
    "Student's t": (lambda e: dist.StudentT(3, e, 0.1).log_prob(Y), False),
    "a curved mean": (lambda e: dist.Normal(e**2, 0.3).log_prob(Y), False),
    "weights of both signs": (lambda e: X * dist.Bernoulli(logits=e).log_prob(EVENT), False),
    "a mixture": (lambda e: jnp.logaddexp(-((e - 3) ** 2), -((e + 3) ** 2)), False),
    "a choice by the effect": (lambda e: jnp.where(e > 0, -((e - 2) ** 2), -jnp.exp(e)), False),
    "half a softplus": (lambda e: -0.1 * jnp.maximum(e, 0) - jnp.log1p(jnp.exp(-abs(e))), False),
    "an exponential of a concave term": (lambda e: -jnp.exp(-(e**2)), False),
}


@pytest.mark.parametrize("name", SHAPES)
def test_only_a_concave_log_density_is_proved_to_be(name):
    terms, concave = SHAPES[name]
    second = np.diff(terms(np.linspace(-6, 6, 241)[:, None] + 0.3 * X), 2, axis=0)
    assert (second.max() < 1e-12) == concave
    lik = bound(lambda b, u: factor("y", terms(b * X + u[G])))
    assert lik.parts[0].integrals.marginal.integrators[0].concave == concave


@pytest.mark.parametrize("nodes", [2, 5, 15, 41])
def test_a_fixed_rule_has_the_gradient_of_its_own_value(nodes):
    def outcome(beta, u):
        sample("y", dist.Bernoulli(logits=X + beta * u[G]), obs=EVENT)

    lik = bound(outcome, rule=remarg.GaussHermite(nodes))
    expected = derivative(lambda beta: float(lik.total({"beta": beta})), 1.5)
    for scale in (1, 1e-12):
        slope = jax.grad(lambda beta, scale=scale: scale * lik.total({"beta": beta}))(1.5)
        assert_allclose(slope / scale, expected, atol=1e-7)


@pytest.mark.parametrize("rows", [12_000, 100_001])
def test_long_runs_of_one_subject(rows):
    rng = np.random.default_rng(2)
    g, x = np.sort(rng.integers(SUBJECTS, size=rows)), rng.integers(2, size=rows)
    y = rng.binomial(1, 0.4 + 0.02 * g)
    design = np.column_stack([x, np.ones(rows)])

    def outcome(beta, u):
        sample("y", dist.Bernoulli(logits=design @ (beta * np.array([1, -2])) + beta * u[g]), obs=y)

    def expected(beta):
        cells = [(a, b, by_subject((x == a) & (y == b), g)) for a in (0, 1) for b in (0, 1)]
        return oracles.expectation(
            lambda z: sum(n * logit(b, beta * (a - 2 + 0.8 * z)) for a, b, n in cells)
        )

    agree(bound(outcome), expected, 0.3)


def test_lanes_give_what_a_loop_does():
    def function(x, k):
        rows = jax.nn.sigmoid(x[G, 0] + X * x.T[1][G]) + jnp.where(EVENT, jnp.exp(x)[G].sum(1), 1)
        sums = jax.ops.segment_sum(rows, G, SUBJECTS), jnp.ones(SUBJECTS).at[G].add(x[0, 0])
        return sums, jnp.concatenate([x.ravel(), X])[k], x.at[k].add(1.0), X

    x, k = RNG.normal(size=(SUBJECTS, 2, 8)), np.arange(8)
    each = [function(jnp.asarray(x[..., i]), k[i]) for i in range(8)]
    expected = jax.tree.map(lambda *lanes: np.stack(lanes, -1), *each)
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-13), side_by_side(function, x, k), expected)
