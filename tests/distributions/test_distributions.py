"""Discrete and EventTime against closed forms and adaptive quadrature."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import integrate, special, stats

from remarg.distributions.discrete import Discrete
from remarg.distributions.event_time import EventTime

KEY = jax.random.key(0)


def weibull(shape, scale=1.0, slope=0.0):
    """The log of a Weibull hazard times exp(slope * t / scale)."""
    return lambda t: jnp.log(shape / scale) + (shape - 1) * jnp.log(t / scale) + slope * t / scale


def test_discrete_adds_up_repeated_values():
    effect = Discrete([-1.0, 2.0, -1.0], [0.2, 0.5, 0.3], validate_args=False)
    assert_allclose(np.exp(effect.log_prob(np.array([-1.0, 2.0, 0.0]))), [0.5, 0.5, 0.0])
    assert_allclose([effect.mean, effect.variance], [0.5, 2.25])
    assert effect.is_discrete
    assert_array_equal(effect.support(np.array([2.0, 0.0])), [True, False])


def test_discrete_draws_follow_each_row_of_a_batch():
    effect = Discrete([[0, 1], [10, 20]], [[0.9, 0.1], [0.25, 0.75]])
    draws = effect.sample(KEY, (20_000,))
    assert draws.dtype.kind == "i"
    assert effect.support(draws).all()
    assert_allclose((draws == np.array([1, 20])).mean(axis=0), [0.1, 0.75], atol=0.01)


@pytest.mark.parametrize(
    ("values", "compact_shape"), [([0.0, 1.0], (2, 1, 1)), ([[0.0, 1.0], [2.0, 3.0]], (2, 1, 2))]
)
def test_discrete_enumerates_after_expansion(values, compact_shape):
    effect = Discrete(values, [0.3, 0.7]).expand((3, 2))
    assert effect.values.shape == effect.probs.shape == (3, 2, 2)
    assert effect.enumerate_support(expand=False).shape == compact_shape
    probs = np.exp(effect.log_prob(effect.enumerate_support()))
    assert_allclose(np.moveaxis(probs, 0, -1), effect.probs)


def test_discrete_takes_traced_parameters_under_plate_and_mask():
    def model(high, p):
        with numpyro.plate("subject", 3), handlers.mask(mask=np.array([True, True, False])):
            numpyro.sample("b", Discrete([0.0, high], [1 - p, p]), obs=np.array([0, 2, np.nan]))

    value, slope = jax.jit(jax.value_and_grad(lambda p: log_density(model, (2.0, p), {}, {})[0]))(
        0.2
    )
    assert_allclose([value, slope], [np.log(0.8 * 0.2), 1 / 0.2 - 1 / 0.8])


def test_discrete_is_a_pytree():
    rows = jax.vmap(lambda high: Discrete([0.0, high], [0.5, 0.5]))(jnp.array([2.0, 4.0]))
    assert_allclose(jax.jit(jax.vmap(lambda row: row.mean))(rows), [1.0, 2.0])


@pytest.mark.parametrize(
    ("values", "probs", "error", "message"),
    [
        (1.0, 1.0, ValueError, "last axis"),
        ([], [], ValueError, "one or more points"),
        ([1, 2, 3], [0.5, 0.5], ValueError, r"\(3,\) and \(2,\)"),
        (np.ones((3, 2)), np.full((4, 2), 0.5), ValueError, "do not broadcast"),
        ([1, 2], [0.5, 0.6], ValueError, "sum to 1; got 1.1"),
        ([1, 2], [1.5, -0.5], ValueError, "got -0.5 at index 1"),
        ([1, np.nan], [0.5, 0.5], ValueError, "finite"),
        (["a", "b"], [0.5, 0.5], TypeError, "must hold numbers"),
    ],
)
def test_discrete_refuses_bad_arguments_even_inside_a_trace(values, probs, error, message):
    with pytest.raises(error, match=message):
        jax.make_jaxpr(lambda: Discrete(values, probs).mean)()


@pytest.mark.parametrize("unit", [1e-9, 1.0, 3e7])
def test_cumulative_hazard_of_weibull_times_exponential(unit):
    shape, slope, entry = np.array(
        list(
            itertools.product(
                [0.2, 0.3, 0.5, 1.0, 1.5, 3.0, 5.0],
                [-10.0, -3.0, 0.0, 3.0, 10.0],
                [0.0, 1e-60, 1e-20, 1e-6, 1e-2, 0.5],
            )
        )
    ).T

    def from_zero(t):
        return t**shape * special.hyp1f1(shape, shape + 1, slope * t)

    time = EventTime(weibull(shape, unit, slope), entry=entry * unit)
    assert_allclose(time.cumulative_hazard(unit), from_zero(1.0) - from_zero(entry), rtol=1e-8)


def test_cumulative_hazard_of_a_curved_trajectory():
    def log_hazard(t):
        return -0.4 * jnp.log(t) + jnp.sin(t) - 0.05 * t**2

    exact, _ = integrate.quad(
        lambda t: np.exp(np.sin(t) - 0.05 * t**2), 0, 4, weight="alg", wvar=(-0.4, 0)
    )
    assert_allclose(EventTime(log_hazard).cumulative_hazard(4.0), exact, rtol=1e-6)
    assert_allclose(EventTime(log_hazard, nodes=64).cumulative_hazard(4.0), exact, rtol=1e-10)


# Exact, right-censored twice over, interval-censored, left-censored and censored at zero.
TIME = np.array([1.5, 1.5, 1.5, 1.5, 0.0, 0.0])
CENSORING = {
    "event": np.array([1, 0, 1, 1, 1, 0]),
    "entry": np.array([0.5, 0.0, 0.2, 1.0, 0.0, 0.0]),
    "upper": np.array([1.5, np.nan, np.inf, 4.0, 0.7, np.inf]),
}


def censored_weibull(shape):
    law = stats.weibull_min(shape, scale=2.0)
    chance = [law.pdf(1.5), law.sf(1.5), law.sf(1.5), law.sf(1.5) - law.sf(4.0), law.cdf(0.7), 1.0]
    return np.log(chance) - law.logsf(CENSORING["entry"])


@pytest.mark.parametrize("shape", [0.4, 1.0, 3.0])
def test_every_kind_of_censoring_and_its_gradient(shape):
    def log_prob(shape):
        return EventTime(weibull(shape, 2.0), **CENSORING).log_prob(TIME)

    slope = (censored_weibull(shape + 1e-5) - censored_weibull(shape - 1e-5)) / 2e-5
    assert_allclose(log_prob(shape), censored_weibull(shape), atol=1e-9)
    assert_allclose(jax.jit(jax.jacrev(log_prob))(shape), slope, atol=1e-7)


def test_a_narrow_interval_far_in_the_tail_keeps_its_digits():
    upper = 500.0 + 1e-9
    log_prob = EventTime(lambda t: 0.0, upper=upper).log_prob(500.0)
    assert_allclose(log_prob, -500 + np.log(-np.expm1(500 - upper)), atol=1e-8)


def test_survival_is_conditional_on_entry():
    time, law = EventTime(weibull(0.7), entry=1.0), stats.weibull_min(0.7)
    grid = np.array([0.0, 0.5, 1.0, 2.0, 30.0])
    expected = np.minimum(law.logsf(grid) - law.logsf(1.0), 0.0)
    assert_allclose(time.log_survival(grid), expected, atol=1e-9)
    assert_allclose(time.cdf(grid), -np.expm1(expected), atol=1e-9)
    assert_allclose(jax.grad(time.cumulative_hazard)(2.0), 0.7 * 2.0**-0.3)


def test_impossible_times_have_no_probability():
    with pytest.warns(UserWarning, match="Out-of-support"):
        log_prob = EventTime(weibull(2.0), entry=1.0, upper=2.0).log_prob([0.5, 3.0, np.nan])
    assert_array_equal(log_prob, -np.inf)


def test_breaks_make_a_piecewise_hazard_exact_and_their_absence_is_noticed():
    knots, rates = np.array([1.0, 3.0]), jnp.array([0.2, 1.0, 0.5])

    def log_hazard(t):
        return jnp.log(rates[jnp.searchsorted(knots, t)])

    time, entry = np.array([0.5, 1.0, 2.0, 5.0, 5.0]), np.array([0.0, 0.0, 0.0, 0.0, 2.0])
    exact = np.array([0.1, 0.2, 1.2, 3.2, 2.0])
    aware = EventTime(log_hazard, event=0, entry=entry, breaks=knots)
    assert_allclose(aware.log_prob(time), -exact, atol=1e-10)
    assert aware.integration_error(time).max() < 1e-10

    unaware = EventTime(log_hazard, event=0, entry=entry)
    error = np.abs(unaware.log_prob(time) + exact)[2:]
    assert (error > 1e-3).all()
    assert (unaware.integration_error(time)[2:] > error / 2).all()


def test_breaks_may_differ_between_subjects():
    switch = np.array([1.0, 2.5, np.inf])
    time = EventTime(lambda t: jnp.log(2.0) * (t > switch), breaks=switch[:, None])
    assert_allclose(time.cumulative_hazard(3.0), [5.0, 3.5, 3.0], rtol=1e-10)


def test_integration_error_notices_a_shape_too_small_for_the_rule():
    time = EventTime(weibull(np.array([0.05, 0.5])), event=0)
    error = np.abs(time.log_prob(1.0) + 1.0)
    assert error[0] > 1e-3
    assert_allclose(time.integration_error(1.0), error, rtol=1e-3, atol=1e-12)


def test_draws_invert_the_cumulative_hazard_in_any_unit():
    shape, scale = np.array([0.2, 1.0, 5.0, 0.7]), np.array([1.0, 1e-9, 3e7, 2.0])
    entry = np.array([0.0, 0.0, 1e7, 3.0])
    draws = EventTime(weibull(shape, scale), event=0, entry=entry).sample(KEY, (500,))
    accumulated = (draws / scale) ** shape - (entry / scale) ** shape
    assert_allclose(accumulated, jax.random.exponential(KEY, (500, 4)), rtol=1e-8, atol=1e-12)


def test_a_fading_hazard_leaves_some_without_an_event():
    draws = EventTime(lambda t: -t).sample(KEY, (500,))
    target = np.asarray(jax.random.exponential(KEY, (500,)))
    cured = target > 1
    assert_array_equal(np.isposinf(draws), cured)
    assert_allclose(draws[~cured], -np.log1p(-target[~cured]), rtol=1e-7)


def test_a_nan_hazard_gives_nan_draws():
    draws = EventTime(lambda t: jnp.array([0.0, jnp.nan])).sample(KEY)
    assert_array_equal(np.isnan(draws), [False, True])


def test_event_time_in_a_model_under_plate_mask_and_tracing():
    def model(time=None):
        with numpyro.plate("subject", 3):
            b = numpyro.sample("b", dist.Normal())
            with numpyro.plate("spell", 2), handlers.mask(mask=np.array([True, True, False])):
                numpyro.sample("T", EventTime(lambda t: b, event=[[1], [0]]), obs=time)

    def log_joint(b):
        return log_density(model, (time,), {}, {"b": b})[0]

    time, b = np.array([[1.0, 2.0, np.nan], [0.0, 0.5, np.nan]]), np.array([0.3, -0.2, 0.1])
    exposure, events = np.array([1.0, 2.5, 0.0]), np.array([1, 1, 0])
    expected = (stats.norm.logpdf(b) + events * b - exposure * np.exp(b)).sum()
    assert_allclose(jax.jit(log_joint)(b), expected)
    assert_allclose(jax.grad(log_joint)(b), events - b - exposure * np.exp(b))
    program = str(jax.make_jaxpr(log_joint)(b))
    assert not any(f"{name}[" in program for name in ("while", "scan", "cond"))
    assert handlers.trace(handlers.seed(model, 0)).get_trace()["T"]["value"].shape == (2, 3)


def test_event_time_keeps_its_methods_through_expand_and_jit():
    time = EventTime(weibull(2.0), entry=1.0).expand((3,))
    assert_allclose(jax.jit(lambda time: time.log_survival(2.0))(time), [-3.0] * 3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"log_hazard": 0.3}, TypeError, "function of time"),
        ({"event": [1, 2]}, ValueError, "got 2 at index 1"),
        ({"event": ["dead", "alive"]}, TypeError, "must hold numbers"),
        ({"entry": -1.0}, ValueError, "`entry` must be finite and not negative"),
        ({"upper": [1.0, np.nan]}, ValueError, "`upper` must be a time"),
        ({"breaks": [2.0, 1.0]}, ValueError, "increasing order"),
        ({"breaks": np.nan}, ValueError, "NaN"),
        ({"nodes": 0}, ValueError, "positive integer"),
        ({"event": [1, 0], "entry": [0, 0, 0]}, ValueError, r"`event` \(2,\), `entry` \(3,\)"),
    ],
)
def test_event_time_refuses_bad_arguments_even_inside_a_trace(arguments, error, message):
    with pytest.raises(error, match=message):
        jax.make_jaxpr(lambda: EventTime(**{"log_hazard": jnp.log, **arguments}).entry)()


def test_an_infinite_observed_time_is_refused():
    with pytest.raises(ValueError, match="censor it"):
        EventTime(jnp.log).log_prob([1.0, np.inf])
