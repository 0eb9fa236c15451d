"""Discrete chains, against sums over every path and against published fits."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from chains.paths import Paths
from jax.scipy.linalg import expm
from numpyro import factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from reference_models import DATA
from remarg_models import dipper, response_times
from remarg_models._files import read_table
from scipy import stats

import remarg

T, N = 4, 5
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(T, N)), RNG.poisson(2.0, (T, N))
PRESENT = np.arange(T)[:, None] < np.array([4, 1, 3, 2, 4])
GAPS = RNG.exponential(size=(T, N))
PARAMS = {"a": np.array(0.4), "b": np.array(-0.7)}
slow = pytest.mark.slow


def parameters():
    return sample("a", dist.Normal()), sample("b", dist.Normal())


def subjects():
    return plate("subject", N)


def first_state_and_ragged():
    a, b = parameters()

    def step(z, now):
        with subjects(), handlers.mask(mask=now[0]):
            z = sample("z", dist.Bernoulli(logits=a + b * z))
            sample("y", dist.Poisson(jnp.exp(a + z)), obs=now[1])
        return z, None

    with subjects():
        first = sample("first", dist.Bernoulli(logits=b))
        sample("y0", dist.Normal(first, 1), obs=X[0])
    scan(step, first, (PRESENT, Y))


def rate_matrix():
    a, b = parameters()
    up, out = jnp.exp(a), jnp.exp(b)
    rates = jnp.array([[-up - out, up, out], [0.3, -0.3 - out, out], [0, 0, 0]])

    def step(z, now):
        moves = jax.vmap(lambda gap: expm(rates * gap))(now[0])
        with subjects():
            z = sample("z", dist.Categorical(moves[jnp.arange(N), z]))
            sample("y", dist.Poisson(jnp.array([1.0, 4.0, 0.0])[z] * up), obs=now[1])
        return z, None

    scan(step, jnp.zeros(N, int), (GAPS, Y))


def lagged_outcome():
    a, b = parameters()

    def step(carry, y):
        with subjects():
            z = sample("z", dist.Bernoulli(logits=b * carry[0] + a * carry[1]))
            y = sample("y", dist.Poisson(1 + z + 0.3 * carry[1] + carry[0]), obs=y)
        return (z, y), None

    scan(step, (jnp.zeros(N, int), jnp.ones(N, int)), Y)


def two_sites():
    a, b = parameters()

    def step(carry, y):
        with subjects():
            w = sample("w", dist.Categorical(logits=a * jnp.eye(3)[carry[1]]))
            z = sample("z", dist.Bernoulli(logits=b * carry[0] + a * w))
            sample("y", dist.Poisson(1.0 + z + w), obs=y)
        return (z, w), None

    with subjects():
        first = sample("first", dist.Bernoulli(0.3))
    scan(step, (first, jnp.zeros(N, int)), Y[:3])


def second_order():
    a, b = parameters()

    def step(carry, y):
        with subjects():
            z = sample("z", dist.Bernoulli(logits=a * carry[0] + b * carry[1] * (1 + carry[0])))
            sample("y", dist.Poisson(1.0 + 2 * z), obs=y)
        return (carry[1], z), None

    with subjects():
        first = sample("first", dist.Bernoulli(0.3))
        second = sample("second", dist.Bernoulli(logits=a * first))
    scan(step, (first, second), Y, history=2)


def python_loop():
    a, b = parameters()
    z = 0
    with subjects():
        for t in range(T):
            with handlers.mask(mask=PRESENT[t]):
                z = sample(f"z{t}" if t else "z", dist.Bernoulli(logits=a * X[t] + b * z))
                sample(f"y{t}", dist.Poisson(jnp.exp(a + z)), obs=Y[t])


def one_series():
    a, b = parameters()

    def step(z, y):
        z = sample("z", dist.Categorical(logits=b * jnp.eye(3)[z]))
        factor("y", -((y - a * z) ** 2))
        return z, None

    scan(step, 0, X[:, 0])


def one_step():
    a, b = parameters()

    def step(z, y):
        with subjects():
            z = sample("z", dist.Bernoulli(logits=a + b * z))
            sample("y", dist.Poisson(jnp.exp(a + z)), obs=y)
        return z, None

    scan(step, jnp.ones(N, int), Y[:1])


def inside_a_class():
    a, b = parameters()

    def step(z, y):
        with subjects():
            z = sample("z", dist.Bernoulli(logits=a * kind + b * z))
            sample("y", dist.Poisson(1.0 + z + kind), obs=y)
        return z, None

    with subjects():
        kind = sample("kind", dist.Categorical(jnp.array([0.2, 0.3, 0.5])))
        sample("x", dist.Normal(kind, 1), obs=X[0])
    scan(step, jnp.zeros(N, int), Y)


def observed_after_the_scan():
    a, b = parameters()

    def step(z, _):
        with subjects():
            new = sample("z", dist.Bernoulli(logits=a + b * z))
        return new, z

    _, before = scan(step, jnp.zeros(N, int), None, length=T)
    with subjects():
        sample("y", dist.Poisson(jnp.exp(a + before)), obs=Y)


def two_scans():
    a, b = parameters()

    def step(name):
        def move(z, y):
            with subjects():
                z = sample(name, dist.Bernoulli(logits=a + b * z))
                sample(f"y of {name}", dist.Poisson(jnp.exp(a + z)), obs=y)
            return z, None

        return move

    scan(step("w"), scan(step("z"), jnp.zeros(N, int), Y)[0], Y[:3])


Z, ONE = {"z": (2, (T, 1))}, (2, (1,))
MODELS = {
    first_state_and_ragged: Z | {"first": ONE},
    rate_matrix: {"z": (3, (T, 1))},
    lagged_outcome: Z,
    two_sites: {"z": (2, (3, 1)), "w": (3, (3, 1)), "first": ONE},
    second_order: Z | {"first": ONE, "second": ONE},
    python_loop: dict.fromkeys(["z", "z1", "z2", "z3"], ONE),
    one_series: {"z": (3, (T,))},
    one_step: {"z": (2, (1, 1))},
    inside_a_class: Z | {"kind": (3, (1,))},
    observed_after_the_scan: Z,
    two_scans: Z | {"w": (2, (3, 1))},
}
QUICK = (first_state_and_ragged, second_order)


@pytest.mark.parametrize(
    "model", [pytest.param(m, id=m.__name__, marks=() if m in QUICK else slow) for m in MODELS]
)
def test_every_path(model):
    lik, paths = remarg.marginalize(model, MODELS[model]).bind(), Paths(model, MODELS[model], N)
    assert lik.parts[0].chain_sites.keys() == MODELS[model].keys() - {"kind"}
    np.testing.assert_allclose(lik.marginal(PARAMS), paths.marginal(PARAMS), rtol=1e-12)
    effects = lik.effects(PARAMS)
    np.testing.assert_allclose(effects["z"].mean, paths.mean(PARAMS, "z"), atol=1e-12)
    if model in (second_order, two_sites, rate_matrix):
        best = lik.complete(PARAMS, {name: effect.mode for name, effect in effects.items()})
        np.testing.assert_allclose(best, paths.log_joint(PARAMS).max(axis=0), rtol=1e-12)
    if model in (rate_matrix, two_sites):
        for name, slope in jax.grad(lik.total)(PARAMS).items():
            ends = [paths.marginal(PARAMS | {name: PARAMS[name] + h}) for h in (-1e-5, 1e-5)]
            assert slope == pytest.approx(np.sum(ends[1] - ends[0]) / 2e-5, abs=1e-7)


def hidden_markov(law, y, start=None):
    """Return a model that starts in state 0, or by `start`, from a function that gives its laws."""
    y = np.array(y, float).T

    def model():
        moves, outcome = law()

        def step(chances, y):
            with plate("subject", y.shape[0]), handlers.mask(mask=~jnp.isnan(y)):
                z = sample("z", dist.Categorical(chances))
                sample("y", outcome(z), obs=y)
            return moves[z], None

        scan(step, moves[0] if start is None else start(moves), y)

    return remarg.marginalize(model, "z").bind()


def test_impossible_moves_have_finite_gradients():
    def law():
        phi, p = sample("phi", dist.Uniform()), sample("p", dist.Uniform())
        seen = jnp.array([[1 - p, p], [1, 0]])
        return jnp.array([[phi, 1 - phi], [0, 1]]), lambda z: dist.Categorical(seen[z])

    lik = hidden_markov(law, [list(map(int, h)) for h in ("00000", "10100", "00001", "11111")])
    value, slope = jax.value_and_grad(lik.total)({"phi": 0.8, "p": 0.4})
    expected = [-14.342565973, 11.404130199, 8.136785846]
    np.testing.assert_allclose([value, slope["phi"], slope["p"]], expected, atol=1e-8)


def test_a_state_whose_probability_underflows_is_not_lost():
    def law():
        q = sample("q", dist.Uniform())
        return jnp.array([[1 - q, q], [0, 1]]), lambda z: dist.Normal(5.0 * z, 0.1)

    lik = hidden_markov(law, [[0.1, -0.1, 5, 0, 0.1, -0.1, 0]])
    value, slope = jax.value_and_grad(lik.total)({"q": 0.1})
    np.testing.assert_allclose([value, slope["q"]], [-1243.051997691, -7 / 0.9], atol=1e-8)


@slow
def test_padded_steps_add_nothing():
    def law():
        up, down = sample("up", dist.Uniform()), sample("down", dist.Uniform())
        return jnp.array([[1 - up, up], [down, 1 - down]]), lambda z: dist.Poisson(1.0 + 5 * z)

    def stationary(moves):
        return jnp.array([moves[1, 0], moves[0, 1]]) / (moves[1, 0] + moves[0, 1])

    gap = np.nan
    y = [[0, gap, gap, 7, 5], [2, 4, 1, gap, gap], [3, *[gap] * 4], [gap] * 5]
    lik, params = hidden_markov(law, y, stationary), {"up": 0.1, "down": 0.3}
    expected = [-7.072321, -6.908506, -2.683938, 0]
    np.testing.assert_allclose(lik.marginal(params), expected, atol=1e-6)
    slope = jax.grad(lik.total)(params)
    np.testing.assert_allclose([slope["up"], slope["down"]], [6.9275009, -0.705424647], atol=1e-8)


@slow
@pytest.mark.parametrize("padding", ["NaN", "negative", "held"])
def test_padding_need_not_have_a_law(padding):
    gaps = np.where(PRESENT, GAPS, {"NaN": np.nan, "negative": -3, "held": 1}[padding])

    def model(gaps, held):
        a, _ = parameters()

        def step(z, now):
            stay = jnp.exp(-a * now[1])[:, None]
            with subjects(), handlers.mask(mask=now[0]):
                new = sample("z", dist.Categorical(stay * jnp.eye(2)[z] + (1 - stay) / 2))
                sample("y", dist.Poisson(1.0 + 2 * new), obs=now[2])
            return jnp.where(now[0], new, z) if held else new, None

        scan(step, jnp.zeros(N, int), (PRESENT, gaps, Y))

    lik = remarg.marginalize(model, "z").bind(gaps, padding == "held")
    paths = Paths(lambda: model(GAPS, False), Z, N)
    np.testing.assert_allclose(lik.marginal(PARAMS), paths.marginal(PARAMS), rtol=1e-12)
    smoothed = lik.effects(PARAMS)["z"].mean
    np.testing.assert_allclose(smoothed[PRESENT], paths.mean(PARAMS, "z")[PRESENT], atol=1e-12)
    assert padding != "negative" or np.isfinite(jax.grad(lik.total)(PARAMS)["a"])


def survival(histories, own=False):
    """The Cormack-Jolly-Seber model with int32 states, and a mask that the carry updates."""
    count = len(histories)
    phi, p = sample("phi", dist.Uniform()), sample("p", dist.Uniform())
    if own:
        with plate("bird", count):
            phi = jax.nn.sigmoid(sample("u", dist.Normal(0.2, 0.8)))

    def year(carry, seen):
        marked, z = carry
        with plate("bird", count, dim=-1), handlers.mask(mask=marked):
            z = sample("z", dist.Bernoulli(dist.util.clamp_probs(marked * phi * z + 1 - marked)))
            sample("y", dist.Bernoulli(dist.util.clamp_probs(p * z)), obs=seen)
        return (marked | seen.astype(bool), z), None

    scan(year, (histories[:, 0].astype(bool), jnp.ones(count, jnp.int32)), histories[:, 1:].T)


HISTORIES = read_table("dipper").filter(like="y19").to_numpy().astype(np.int32)


def test_dipper_with_an_int32_carry():
    lik = remarg.marginalize(survival, "z", counts=dipper.COUNTS).bind(HISTORIES)
    assert lik.total({"phi": 0.6, "p": 0.8}) == pytest.approx(-337.925496, abs=1e-6)


@slow
def test_chain_inside_a_continuous_effect():
    lik = remarg.marginalize(survival, ["z", "u"], counts=dipper.COUNTS).bind(HISTORIES, True)
    params = {"phi": 0.5, "p": 0.85}
    assert lik.total(params) == pytest.approx(-336.248473, abs=2e-5)
    ends = [lik.total(params | {"p": 0.85 + h}) for h in (-1e-4, 1e-4)]
    assert jax.grad(lik.total)(params)["p"] == pytest.approx((ends[1] - ends[0]) / 2e-4, abs=1e-3)


@slow
def test_dynamic_occupancy_agrees_with_unmarked():
    table = pd.read_csv(DATA / "crossbill.csv")
    y = table.filter(regex=r"^y\d").to_numpy().reshape(-1, 9, 3).transpose(1, 2, 0)

    def model():
        b = sample("b", dist.Normal(0, 3).expand([5]).to_event(1))

        def year(logit, y):
            with plate("site", len(table)):
                z = sample("z", dist.Bernoulli(logits=logit))
                sample("y", dist.Bernoulli(z * jax.nn.sigmoid(b[4])).mask(~jnp.isnan(y)), obs=y)
            return jnp.where(z, -b[3], b[2]), None

        scan(year, b[0] + b[1] * table["forest"].to_numpy() / 100, y)

    lik = remarg.marginalize(model, "z").bind()
    assert lik.total({"b": [-1.5, 2.5, -2, -1.5, 0]}) == pytest.approx(-2583.030521, abs=1e-6)
    fit = remarg.fit_ml(lik)
    assert fit.log_likelihood == pytest.approx(-2580.850921, abs=1e-5)
    estimates = [-1.890024, 3.020666, -2.014535, -1.622087, 0.041353]
    np.testing.assert_allclose(fit.params["b"], estimates, atol=1e-3)
    errors = [0.293145, 0.617757, 0.116908, 0.156169, 0.057034]
    np.testing.assert_allclose(fit.se["b"], errors, rtol=2e-3)


@slow
def test_response_times_agree_with_depmixs4():
    fit = remarg.fit_ml(response_times.likelihood())
    assert fit.log_likelihood == pytest.approx(-84.341714, abs=1e-4)
    found = [*fit.params["mean"], *fit.params["sd"], *np.diag(fit.params["moves"])]
    expected = [5.51114, 6.38549, 0.19260, 0.24394, 0.89465, 0.91625]
    np.testing.assert_allclose(found, expected, atol=2e-4)
    assert list(fit.boundary) == ["start"]


@slow
def test_a_long_series_does_not_underflow():
    y = np.random.default_rng(1).poisson(3.0, 100_000)

    def model():
        stay = sample("stay", dist.Uniform())

        def step(z, y):
            z = sample("z", dist.Bernoulli(jnp.where(z, stay, 1 - stay)))
            sample("y", dist.Poisson(2.0 + 2 * z), obs=y)
            return z, None

        scan(step, 0, y)

    law, total, moves = np.array([1.0, 0]), 0, np.array([[0.8, 0.2], [0.2, 0.8]])
    for chances in stats.poisson.pmf(y[:, None], [2, 4]):
        law = law @ moves * chances
        total, law = total + np.log(law.sum()), law / law.sum()
    found = remarg.marginalize(model, "z").bind().total({"stay": 0.8})
    assert found == pytest.approx(total, rel=1e-12)
