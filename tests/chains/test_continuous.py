"""Continuous chains, against a forward pass on one fine grid and against dense normal laws."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from remarg_models import seizures
from scipy import stats

import remarg

slow = pytest.mark.slow
PARAMS = {"mean": 0.3, "sd": 0.8, "rho": 0.7}
OUTCOMES = {
    "counts": lambda h: dist.Poisson(jnp.exp(h)),
    "binary": lambda h: dist.Bernoulli(logits=h),
    "volatility": lambda h: dist.Normal(0, jnp.exp(h / 2)),
    "normal": lambda h: dist.Normal(h, 0.5),
}


def autoregression(y, outcome, form):
    mean, sd = sample("mean", dist.Normal()), sample("sd", dist.HalfNormal())
    rho = sample("rho", dist.Uniform(-1, 1))
    noise, subjects = sd * jnp.sqrt(1 - rho**2), plate("subject", y.shape[1])

    def step(h, y, t=""):
        with subjects, handlers.mask(mask=~jnp.isnan(y)):
            if form == "innovations":
                h = rho * h + noise * sample("h", dist.Normal())
            else:
                h = sample(f"h{t}", dist.Normal(rho * h, noise))
            sample(f"y{t}", OUTCOMES[outcome](mean + h), obs=y)
        return h, None

    with subjects:
        h = sample("first", dist.Normal(0, sd))
    if form == "loop":
        for t in range(len(y)):
            h, _ = step(h, y[t], t)
    else:
        scan(step, h, y)


def bound(y, outcome, form="states", **options):
    names = [f"h{t}" for t in range(len(y))] if form == "loop" else ["h"]
    return remarg.marginalize(autoregression, ["first", *names], **options).bind(y, outcome, form)


def simulated(outcome, shape, mean, sd, rho):
    rng = np.random.default_rng(0)
    h = [rng.normal(0, sd, shape[1])]
    for _ in range(shape[0] - 1):
        h.append(rng.normal(rho * h[-1], sd * np.sqrt(1 - rho**2)))
    y = np.array(OUTCOMES[outcome](mean + np.array(h)).sample(jax.random.key(0)), float)
    y[1, 0] = y[-2:, -1] = np.nan
    return y


def on_a_grid(y, outcome, mean, sd, rho):
    """Return each subject's log likelihood, and the smoothed means and sds of h."""
    grid = np.linspace(-10 * sd, 10 * sd, 501)
    moves = stats.norm.pdf(grid, rho * grid[:, None], sd * np.sqrt(1 - rho**2)) * np.diff(grid)[0]
    logs = OUTCOMES[outcome](mean + grid).log_prob(np.nan_to_num(y)[..., None])
    chances = np.where(np.isnan(y)[..., None], 1, np.exp(logs))
    laws, total = [stats.norm.pdf(grid, 0, sd) * np.diff(grid)[0]], 0
    for chance in chances:
        law = laws[-1] @ moves * chance
        laws.append(law / law.sum(axis=1, keepdims=True))
        total = total + np.log(law.sum(axis=1))
    later, smoothed = 1, []
    for law, chance in zip(laws[:0:-1], chances[::-1], strict=True):
        smoothed.insert(0, law * later / np.sum(law * later, axis=1, keepdims=True))
        later = (chance * later) @ moves.T
        later /= later.max(axis=1, keepdims=True)
    means = np.array(smoothed) @ grid
    return total, means, np.sqrt(np.array(smoothed) @ grid**2 - means**2)


def test_seizures_at_a_point():
    found = seizures.likelihood().total({"b": [0, 1, -0.3], "sd": 0.7, "rho": 0.6})
    assert found == pytest.approx(-632.227745, abs=2e-6)


@slow
def test_seizures_fit():
    fit = remarg.fit_ml(seizures.likelihood())
    assert fit.log_likelihood == pytest.approx(-628.512523, abs=1e-5)
    found = [
        np.hstack([each[name] for name in ("b", "sd", "rho")]) for each in (fit.params, fit.se)
    ]
    expected = [-0.046511, 1.019702, -0.344624, 0.599853, 0.696041]
    np.testing.assert_allclose(found[0], expected, atol=3e-4)
    np.testing.assert_allclose(found[1], [0.20132, 0.09549, 0.14355, 0.05202, 0.0751], rtol=3e-3)


@slow
@pytest.mark.parametrize(
    ("outcome", "form", "shape", "changes"),
    [
        ("counts", "states", (40, 3), {"mean": -2.0, "sd": 2.0}),  # long runs of zeros
        ("binary", "innovations", (20, 2), {"rho": 0.99, "sd": 1.5}),
        ("volatility", "states", (200, 2), {"rho": 0.98}),
        ("normal", "loop", (5, 3), {"rho": -0.5}),
    ],
)
def test_against_a_grid(outcome, form, shape, changes):
    params = PARAMS | changes
    y = simulated(outcome, shape, **params)
    lik, (total, means, sds) = bound(y, outcome, form), on_a_grid(y, outcome, **params)
    np.testing.assert_allclose(lik.marginal(params), total, atol=1e-6, rtol=0)
    if outcome == "volatility":
        way, slopes = {"mean": 1.0, "sd": -0.7, "rho": 0.1}, jax.grad(lik.total)(params)
        ends = [{name: params[name] + h * way[name] for name in way} for h in (-1e-6, 1e-6)]
        low, high = (on_a_grid(y, outcome, **end)[0].sum() for end in ends)
        slope = sum(slopes[name] * way[name] for name in way)
        assert slope == pytest.approx((high - low) / 2e-6, abs=1e-4)
        return
    effects, rho = lik.effects(params), params["rho"]
    if form == "innovations":
        innovations = (means[1:] - rho * means[:-1]) / (params["sd"] * np.sqrt(1 - rho**2))
        np.testing.assert_allclose(effects["h"].mean[1:], innovations, atol=1e-5)
    else:
        step, found = (3, effects["h3"]) if form == "loop" else (..., effects["h"])
        np.testing.assert_allclose([found.mean, found.sd], [means[step], sds[step]], atol=1e-5)


def test_a_vague_random_walk_keeps_its_digits():
    def model(y):
        sd = sample("sd", dist.HalfNormal())

        def step(level, y):
            level = sample("level", dist.Normal(level, sd))
            sample("y", dist.Normal(level, 0.5), obs=y)
            return level, None

        first = sample("first", dist.Normal(0, 1e7))
        sample("y0", dist.Normal(first, 0.5), obs=y[0])
        scan(step, first, y[1:])

    y = 1e6 + np.array([0.25, -0.5, 1, 1.75, 0.5, 2])
    lik = remarg.marginalize(model, ["first", "level"]).bind(y)
    found = [lik.total({"sd": sd}) for sd in (0.7, 1e-4, 1e-7)]
    np.testing.assert_allclose(
        found, [-24.670049766, -27.983536743, -27.983537357], atol=2e-8, rtol=0
    )


TURN, ROOT = np.array([[0.9, 0.3], [-0.2, 0.7]]), np.array([[0.5, 0], [0.2, 0.4]])


def two_states(y, form, outcome="normal"):
    scale, subjects = sample("scale", dist.HalfNormal()), plate("subject", y.shape[1])
    root = scale * ROOT

    def step(x, y):
        with subjects:
            if form == "vector":
                x = sample("x", dist.MultivariateNormal(x @ TURN.T, scale_tril=root))
            elif form == "innovations":
                x = x @ TURN.T + sample("x", dist.Normal().expand([2]).to_event(1)) @ root.T
            else:
                mean = x @ TURN.T
                a = sample("x", dist.Normal(mean[:, 0], root[0, 0]))
                pull = (a - mean[:, 0]) * ROOT[1, 0] / ROOT[0, 0]
                x = jnp.stack([a, sample("w", dist.Normal(mean[:, 1] + pull, root[1, 1]))], -1)
            sample("y", OUTCOMES[outcome](x[:, 0] + x[:, 1]), obs=y)
        return x, None

    scan(step, jnp.zeros((y.shape[1], 2)), y)


@slow
@pytest.mark.parametrize("form", ["vector", "innovations", "two sites"])
def test_vector_states_against_the_dense_normal(form):
    y, steps = np.random.default_rng(0).normal(size=(7, 3)), range(7)
    power = np.linalg.matrix_power
    paths = np.block([[power(TURN, t - s) @ ROOT * (t >= s) for s in steps] for t in steps])
    seen = np.kron(np.eye(7), [1, 1]) @ paths

    def law(scale):
        return stats.multivariate_normal(cov=scale**2 * seen @ seen.T + 0.25 * np.eye(7))

    lik = remarg.marginalize(two_states, ["x", "w"][: 1 + (form == "two sites")]).bind(y, form)
    assert lik.parts[0].chain_sites
    np.testing.assert_allclose(lik.marginal({"scale": 1.0}), law(1).logpdf(y.T), rtol=1e-12)
    slope = np.sum(law(1 + 1e-6).logpdf(y.T) - law(1 - 1e-6).logpdf(y.T)) / 2e-6
    assert jax.grad(lik.total)({"scale": 1.0})["scale"] == pytest.approx(slope, abs=1e-7)
    gain, read = np.linalg.solve(law(1).cov, seen).T, np.eye(14) if form == "innovations" else paths
    effect = lik.effects({"scale": 1.0})["x"]
    means, sds = (a if form == "two sites" else a[..., 0] for a in (effect.mean, effect.sd))
    np.testing.assert_allclose(means, (read @ gain @ y)[::2], atol=1e-10)
    variances = np.diag(read @ (np.eye(14) - gain @ seen) @ read.T)
    np.testing.assert_allclose(sds[:, 0], np.sqrt(variances[::2]), atol=1e-10)


@slow
def test_vector_states_under_counts_need_laplace():
    y = np.random.default_rng(0).poisson(1.5, (4, 3))
    with pytest.raises(remarg.StructureError, match=r"'x'.*not linear Gaussian.*Laplace"):
        remarg.marginalize(two_states, "x").bind(y, "vector", "counts").total({"scale": 1.0})

    def dense():
        scale, x, rates = sample("scale", dist.HalfNormal()), jnp.zeros((3, 2)), []
        with plate("subject", 3):
            e = sample("e", dist.Normal().expand([4, 2]).to_event(2))
        for t in range(4):
            x = x @ TURN.T + scale * e[:, t] @ ROOT.T
            rates.append(jnp.exp(x.sum(axis=1)))
        sample("y", dist.Poisson(jnp.stack(rates)), obs=y)

    lik = remarg.marginalize(two_states, "x", rule=remarg.Laplace()).bind(y, "vector", "counts")
    other = remarg.marginalize(dense, "e", rule=remarg.Laplace()).bind()
    found, expected = (jax.value_and_grad(each.total)({"scale": 0.9}) for each in (lik, other))
    np.testing.assert_allclose(jax.tree.leaves(found), jax.tree.leaves(expected), rtol=1e-7)


@slow
def test_chain_inside_a_subjects_level():
    y = simulated("counts", (5, 3), **PARAMS)

    def model():
        with plate("subject", 3):
            u = sample("u", dist.Normal(0.3, 0.5))
        sd = sample("sd", dist.HalfNormal())

        def step(h, y):
            with plate("subject", 3):
                h = sample("h", dist.Normal(0.7 * h, sd * np.sqrt(0.51)))
                sample("y", dist.Poisson(jnp.exp(u + h)).mask(~jnp.isnan(y)), obs=y)
            return h, None

        with plate("subject", 3):
            first = sample("first", dist.Normal(0, sd))
        scan(step, first, y)

    nodes, weights = np.polynomial.hermite_e.hermegauss(31)
    given = np.exp([on_a_grid(y, "counts", 0.3 + 0.5 * x, 0.8, 0.7)[0] for x in nodes])
    lik = remarg.marginalize(model, ["u", "first", "h"]).bind()
    assert list(lik.parts[0].chain_sites) == ["first", "h"]
    expected = np.log(weights @ given / weights.sum())
    np.testing.assert_allclose(lik.marginal({"sd": 0.8}), expected, atol=1e-6, rtol=0)
