"""However an effect is declared, its marginal is the same integral."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, handlers, plate, sample
from numpyro.infer.reparam import LocScaleReparam, TransformReparam
from oracles import (
    SIGMA,
    G,
    N,
    X,
    Y,
    assert_close,
    by_subject,
    expectation,
    integral,
    normal,
    poisson,
    random_intercept,
    random_slope,
    study,
)
from scipy import special, stats

import remarg

TRIL = np.array([[1.0, 0.0], [0.4, 0.6]])
MEANS = np.array([-0.5, 0.0, 0.4, 1.0])
CASES = []


def gives(expected, effects="b"):
    """Register a function of sigma as a model, with the oracle for its marginal."""

    def register(body):
        CASES.append(pytest.param(body, effects, expected, id=body.__name__))
        return body

    return register


def with_sigma(body):
    return lambda: body(sample("sigma", dist.HalfNormal(2.0)))


def observe(log_rate):
    sample("y", dist.Poisson(jnp.exp(log_rate)), obs=Y)


def per_subject(name, prior, **options):
    with plate("subject", N):
        return sample(name, prior, **options)


def correlated():
    return random_slope(SIGMA * TRIL)


def independent():
    return random_slope(np.diag([SIGMA, 0.5]))


@gives(random_intercept)
def in_a_plate(sigma):
    observe(X + per_subject("b", dist.Normal(0, sigma))[G])


@gives(random_intercept)
def expanded(sigma):
    observe(X + sample("b", dist.Normal(0, sigma).expand([N]))[G])


@gives(random_intercept)
def sample_shape(sigma):
    observe(X + sample("b", dist.Normal(0, sigma), sample_shape=(N,))[G])


@gives(lambda: random_intercept(offset=X + MEANS[G]))
def shaped_by_broadcasting(sigma):
    observe(X + sample("b", dist.Normal(MEANS, sigma))[G])


@gives(random_intercept)
def event_over_subjects(sigma):
    observe(X + sample("b", dist.Normal(0, sigma).expand([N]).to_event(1))[G])


@gives(independent)
def event_over_coefficients(sigma):
    b = per_subject("b", dist.Normal(0, jnp.array([sigma, 0.5])).to_event(1))
    observe(b[G][..., 0] + b[G][..., 1] * X)


@gives(correlated)
def multivariate_normal(sigma):
    b = sample("b", dist.MultivariateNormal(jnp.zeros(2), sigma**2 * TRIL @ TRIL.T).expand([N]))
    observe(b[G, 0] + b[G, 1] * X)


@gives(correlated, "z")
def subjects_on_the_last_axis(sigma):
    b = (sigma * TRIL @ sample("z", dist.Normal(0, 1), sample_shape=(2, N))).T
    observe(b[G, 0] + b[G, 1] * X)


def two_subjects():
    def terms(z, w):
        return poisson(Y, SIGMA * (z + (0.4 * z + 0.6 * w) * X))

    return expectation(lambda z, w: by_subject(terms(z, w), G % 2), dim=2)


@gives(two_subjects, "z")
def as_many_subjects_as_coefficients(sigma):
    b = (sigma * TRIL @ sample("z", dist.Normal(0, 1).expand([2, 2]))).T
    observe(b[G % 2, 0] + b[G % 2, 1] * X)


@gives(correlated, "z")
def subjects_on_the_first_axis(sigma):
    b = sample("z", dist.Normal(0, 1).expand([N, 2]).to_event(2)) @ (sigma * TRIL).T
    observe(jnp.einsum("rk,rk->r", b[G], np.column_stack([np.ones(len(X)), X])))


@gives(random_intercept)
def decentred_by_reparam(sigma):
    handlers.reparam(in_a_plate, {"b": LocScaleReparam(0)})(sigma)


@gives(random_intercept, "b_decentered")
def reparam_with_a_learnable_centring(sigma):
    handlers.reparam(in_a_plate, {"b": LocScaleReparam()})(sigma)


@gives(random_intercept)
def transform_reparam(sigma):
    prior = dist.TransformedDistribution(dist.Normal(), dist.transforms.AffineTransform(0, sigma))
    with handlers.reparam(config={"b": TransformReparam()}):
        b = per_subject("b", prior)
    observe(X + b[G])


@gives(independent, ["a", "b"])
def two_scalar_sites(sigma):
    a, b = per_subject("a", dist.Normal(0, sigma)), per_subject("b", dist.Normal(0, 0.5))
    observe(a[G] + b[G] * X)


@gives(correlated, ["a", "b"])
def prior_depends_on_another_effect(sigma):
    a = per_subject("a", dist.Normal(0, sigma))
    observe(a[G] + per_subject("b", dist.Normal(0.4 * a, 0.6 * sigma))[G] * X)


def two_classes():
    low, high = random_intercept(offset=X - 2), random_intercept(offset=X + 1.5)
    return np.logaddexp(np.log(0.7) + low, np.log(0.3) + high)


@gives(two_classes, ["c", "b"])
def class_picks_the_prior(sigma):
    c = per_subject("c", dist.Categorical(jnp.array([0.7, 0.3])))
    observe(X + per_subject("b", dist.Normal(jnp.array([-2.0, 1.5])[c], sigma))[G])


def occupied_or_never_seen():
    seen = Y > 2
    if_present = np.exp(by_subject(stats.bernoulli.logpmf(seen, 0.4), G))
    return np.log(SIGMA * if_present + (by_subject(seen, G) == 0)) - np.log1p(SIGMA)


@gives(occupied_or_never_seen, "z")
def occupancy(sigma):
    z = per_subject("z", dist.Bernoulli(sigma / (1 + sigma)), infer={"enumerate": "parallel"})
    sample("y", dist.Bernoulli(0.4 * z[G]), obs=(Y > 2).astype(int))


@gives(lambda: np.logaddexp(np.log(0.25) + study(-0.5 * SIGMA), np.log(0.75) + study(1.5 * SIGMA)))
def finite_set_of_numbers(sigma):
    prior = remarg.Discrete(jnp.array([-0.5, 1.5]), jnp.array([0.25, 0.75]))
    observe(sigma * per_subject("b", prior)[G])


@gives(lambda: integral(lambda t: stats.loggamma.logpdf(t, 1 / SIGMA) + study(X + t)))
def gamma_effect(sigma):
    observe(X + jnp.log(per_subject("b", dist.Gamma(1 / sigma, 1.0)))[G])


@gives(random_intercept)
def log_normal_effect(sigma):
    sample("y", dist.Poisson(np.exp(X) * per_subject("b", dist.LogNormal(0, sigma))[G]), obs=Y)


@gives(lambda: stats.betabinom.logpmf(Y, 6, SIGMA, 2.0))
def beta_effect_per_row(sigma):
    with plate("row", len(Y)):
        sample("y", dist.Binomial(6, sample("b", dist.Beta(sigma, 2.0))), obs=Y)


@gives(lambda: integral(lambda b: stats.t.logpdf(b, 4, 0, SIGMA) + study(X + b)))
def student_t_effect(sigma):
    observe(X + per_subject("b", dist.StudentT(4, 0, sigma))[G])


@gives(lambda: normal(X, 0, np.hypot(SIGMA, Y + 0.5)))
def meta_analysis(sigma):
    with plate("trial", len(X)):
        sample("y", dist.Normal(sample("b", dist.Normal(0, sigma)), Y + 0.5), obs=X)


@gives(lambda: expectation(lambda z: poisson(Y[:6], SIGMA * z)))
def cells_of_two_plates(sigma):
    with plate("level", 2, dim=-2), plate("person", 3, dim=-1):
        b = sample("b", dist.Normal(0, sigma))
        sample("y", dist.Poisson(jnp.exp(b)), obs=Y[:6].reshape(2, 3))


def one_integral():
    return expectation(lambda z: poisson(Y, X + SIGMA * z).sum(1, keepdims=True))


@gives(one_integral)
def scalar_shared_by_every_row(sigma):
    observe(X + sample("b", dist.Normal(0, sigma)))


@gives(one_integral)
def single_subject(sigma):
    with plate("subject", 1):
        b = sample("b", dist.Normal(0, sigma))
    observe(X + b[0 * G])


@pytest.mark.parametrize(("body", "effects", "expected"), CASES)
def test_marginal_matches_brute_force(body, effects, expected):
    lik = remarg.marginalize(with_sigma(body), effects).bind()
    assert_close(lik.marginal({"sigma": SIGMA}), expected())


def test_marginalizing_twice_merges_the_sites():
    inner = remarg.marginalize(with_sigma(two_scalar_sites), "a")
    assert_close(remarg.marginalize(inner, "b").bind().marginal({"sigma": SIGMA}), independent())


def non_centred_by_hand():
    z = per_subject("z_raw", dist.Normal(0, 1))
    observe(X + deterministic("b", sample("sigma", dist.HalfNormal(2.0)) * z)[G])


def test_effect_may_precede_its_scale():
    lik = remarg.marginalize(non_centred_by_hand, "z_raw").bind()
    assert_close(lik.marginal({"sigma": SIGMA}), random_intercept())


def test_naming_a_deterministic_site_points_to_the_sample_site():
    with pytest.raises(remarg.StructureError, match="z_raw"):
        remarg.marginalize(non_centred_by_hand, "b").bind()


def test_imputed_covariate_is_integrated_under_its_observed_density():
    missing = np.array([1, 4, 6])

    def body(sigma):
        b = sample("b", dist.Normal(0, 5).expand([3]).mask(False))
        x = jnp.asarray(X).at[missing].set(b)
        sample("x", dist.Normal(0, sigma), obs=x)
        observe(x)

    lik = remarg.marginalize(with_sigma(body), "b").bind()
    imputed = expectation(lambda z: poisson(Y[missing], SIGMA * z))
    rows = normal(X, 0, SIGMA) + poisson(Y, X)  # a row with nothing to impute is a subject too
    rows[missing] = imputed
    assert_close(lik.marginal({"sigma": SIGMA}), rows)
    assert_close(lik.total({"sigma": SIGMA}), rows.sum(), 3e-6)


def test_oracle_agrees_with_the_gamma_poisson_closed_form():
    by_grid = integral(lambda t: stats.loggamma.logpdf(t, 0.5) + poisson(Y, t))
    ways = special.gammaln(Y + 0.5) - special.gammaln(0.5) - special.gammaln(Y + 1)
    assert_close(by_grid, ways - (Y + 0.5) * np.log(2), 1e-10)


def test_one_simplex_outside_any_plate_is_one_subject():
    def model():
        sample("y", dist.Categorical(sample("b", dist.Dirichlet(np.array([3.0, 4.0])))), obs=1)

    assert_close(remarg.marginalize(model, "b").bind().marginal(), np.log([4 / 7]))
