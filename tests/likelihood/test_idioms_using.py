"""However an effect reaches the rows, each row is given to the right subject."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from numpyro import deterministic, factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.ops.indexing import Vindex
from oracles import (
    SIGMA,
    G,
    N,
    X,
    Y,
    assert_close,
    by_subject,
    expectation,
    normal,
    poisson,
    random_intercept,
    random_slope,
    study,
)

import remarg

ONE_HOT = np.eye(N)[G]
TABLE = np.array([[0, 1, 0, 2], [3, 5, 2, 4], [1, 1, 0, 0], [2, 0, 6, 1]])  # subject by visit
TIMES = np.array([0.0, 0.5, 1.0, 2.0])
KEPT = np.array([1, 1, 0, 1, 0, 1, 1, 1, 0], dtype=bool)
ROW_WEIGHT = np.linspace(0.5, 2.5, len(Y))
OTHER = np.array([0.4, -0.9, 1.3, 0.2])
CASES = []


def gives(expected, shape=(N,), **params):
    """Register a function of the effect as a model, with the oracle for its marginal."""

    def register(body):
        CASES.append(pytest.param(body, shape, params, expected, id=body.__name__))
        return body

    return register


def counts(log_rate):
    return dist.Poisson(jnp.exp(log_rate))


def observe(log_rate):
    sample("y", counts(log_rate), obs=Y)


def table(log_rate=lambda b: b):
    return expectation(lambda z: poisson(TABLE, log_rate(SIGMA * z[..., None])).sum(-1))


@gives(lambda: np.r_[0.0, random_intercept(), 0.0], shape=(N + 2,))
def one_based_index_and_subjects_with_no_rows(b):
    observe(X + b[G + 1])


@gives(random_intercept)
def index_of_a_plate(b):
    with plate("row", len(Y)) as i:
        sample("y", counts(jnp.asarray(X)[i] + b[jnp.asarray(G)[i]]), obs=jnp.asarray(Y)[i])


@gives(table)
def square_table_with_subjects_in_columns(b):
    sample("y", counts(b), obs=TABLE.T)


@gives(lambda: expectation(lambda z, w: study(SIGMA * np.where(X > 0, w, z)), 2), shape=(N, 2))
def row_touches_one_coordinate(b):
    observe(b[G, (X > 0).astype(int)])


@gives(random_intercept)
def take_and_its_relatives(b):
    along = jnp.take_along_axis(b, G, axis=0)
    observe(X + 0.5 * jnp.take(b, G) + 0.3 * along + 0.2 * Vindex(b)[..., G])


@gives(random_intercept)
def one_hot_design(b):
    observe(X + ONE_HOT @ b)


@gives(lambda: random_slope(SIGMA * np.eye(2)), shape=(2 * N,))
def flat_effect_with_a_block_design(b):
    observe(np.stack([ONE_HOT, ONE_HOT * X[:, None]], axis=-1).reshape(len(X), -1) @ b)


@gives(random_intercept)
def einsum_with_a_one_hot_design(b):
    observe(X + jnp.einsum("rs,s->r", ONE_HOT, b))


@gives(random_intercept)
def selected_by_where(b):
    observe(X + jnp.where(ONE_HOT == 1, b, 0.0).sum(1))


@gives(lambda: expectation(lambda z: poisson(Y, X + SIGMA * z)[:, ::-1]), shape=Y.shape)
def literal_negative_index(b):
    sample("first", counts(X[0] + b[-1]), obs=Y[0])
    sample("rest", counts(X[1:] + b[-2::-1]), obs=Y[1:])


@gives(random_intercept)
def terms_summed_by_segment(b):
    factor("y", jax.ops.segment_sum(counts(X + b[G]).log_prob(Y), G, num_segments=N))


@gives(lambda: random_intercept(weight=KEPT))
def mask_handler(b):
    with handlers.mask(mask=KEPT):
        sample("y", counts(X + b[G]), obs=np.where(KEPT, Y, np.nan))


@gives(lambda: random_intercept(weight=KEPT))
def masked_rows_may_have_any_index(b):
    sample("y", counts(X + b[np.where(KEPT, G, -1)]).mask(KEPT), obs=Y)


def completed():
    return expectation(lambda z: by_subject(normal(np.where(KEPT, Y, X), SIGMA * z, 1.5), G))


@gives(completed, y_unobserved=X)
def obs_mask(b):
    with plate("row", len(Y)):
        sample("y", dist.Normal(b[G], 1.5), obs=Y.astype(float), obs_mask=KEPT)


@gives(lambda: random_intercept(weight=ROW_WEIGHT))
def row_scale_acts_inside_the_integral(b):
    with handlers.scale(scale=ROW_WEIGHT):
        observe(X + b[G])


@gives(random_intercept)
def vector_factor(b):
    factor("y", counts(X + b[G]).log_prob(Y))


@gives(random_intercept)
def summed_factor(b):
    factor("y", counts(X + b[G]).log_prob(Y).sum())


@gives(random_intercept)
def event_over_all_rows(b):
    sample("y", counts(X + b[G]).to_event(1), obs=Y)


def with_a_marker(marker, weight=1):
    return expectation(lambda z: study(X + SIGMA * z) + weight * normal(marker, SIGMA * z, 0.5))


@gives(lambda: with_a_marker(OTHER, np.array([0, 1, 0, 1])))
def observed_sites_of_different_lengths(b):
    observe(X + b[G])
    sample("marker", dist.Normal(b[np.array([3, 1])], 0.5), obs=OTHER[[3, 1]])


@gives(lambda: with_a_marker(OTHER), latent=OTHER)
def latent_site_whose_prior_depends_on_the_effect(b):
    observe(X + b[G])
    sample("latent", dist.Normal(b, 0.5))


def geometric_growth():
    return table(lambda b: b * np.array([1, 1.5, 1.75, 1.875]))


@gives(geometric_growth)
def numpyro_scan_over_time(b):
    def visit(level, y):
        level = 0.5 * level + b
        sample("y", counts(level), obs=y)
        return level, None

    scan(visit, jnp.zeros(N), jnp.asarray(TABLE.T))


@gives(geometric_growth)
def vmap_of_lax_scan(b):
    def path(effect):
        return jax.lax.scan(lambda level, _: (0.5 * level + effect,) * 2, 0.0, length=4)[1]

    sample("y", counts(jax.vmap(path)(b)), obs=TABLE)


@gives(lambda: table(lambda b: b * -np.expm1(-TIMES)))
def differential_equation_per_subject(b):
    def path(target):
        return odeint(lambda level, _, a: a - level, 0.0, TIMES, target, rtol=1e-9, atol=1e-9)

    sample("y", counts(jax.vmap(path)(b)), obs=TABLE)


@gives(random_intercept)
def deterministic_sites_may_mix_subjects(b):
    deterministic("centred", b - b.mean())
    observe(deterministic("log_rate", X + b[G]))


@gives(lambda: random_intercept(offset=OTHER[Y % 4]), item=OTHER)
def one_crossed_factor_given_the_other(b):
    observe(b[G] + sample("item", dist.Normal(0, 1).expand([4]))[Y % 4])


@pytest.mark.parametrize(("body", "shape", "params", "expected"), CASES)
def test_marginal_matches_brute_force(body, shape, params, expected):
    def model():
        prior = dist.Normal(0, sample("sigma", dist.HalfNormal(2.0)))
        with plate("subject", shape[0]):
            b = sample("b", prior.expand(shape[1:]).to_event())
        body(b)

    lik = remarg.marginalize(model, "b").bind()
    assert_close(lik.marginal({"sigma": SIGMA, **params}), expected())


def test_square_table_in_nested_plates():
    def model():
        with plate("subject", N, dim=-2):
            b = sample("b", dist.Normal(0, SIGMA))
            with plate("visit", N, dim=-1):
                sample("y", counts(b), obs=TABLE)

    lik = remarg.marginalize(model, "b").bind()
    assert_close(lik.marginal(), table())
    assert lik.effects()["b"].mean.shape == (N, 1)


def test_one_nested_level_given_the_other():
    school_of, schools = np.array([0, 1, 1, 0]), np.array([0.3, -0.6])

    def model():
        school = sample("school", dist.Normal(0, 1).expand([2]))
        observe(sample("pupil", dist.Normal(school[school_of], SIGMA))[G])

    inner = remarg.marginalize(model, "pupil").bind()
    assert_close(
        inner.marginal({"school": schools}), random_intercept(offset=schools[school_of][G])
    )

    outer = remarg.marginalize(model, "school").bind()
    pupils = expectation(lambda z: by_subject(normal(OTHER, z, SIGMA), school_of))
    assert_close(outer.total({"pupil": OTHER}), pupils.sum() + study(OTHER[G]).sum(), 2e-6)
