"""Hidden Markov models with three Poisson states, beside a pass by hand, funsor and hmmlearn."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan

import remarg
from benchmarks.fresh import timed

TRUTH = {"start": np.full(3, 1 / 3), "moves": 0.7 * np.eye(3) + 0.1, "rates": np.array([1.0, 4, 9])}
_EM_TOL, _EM_STEPS = 1e-4, 10_000  # EM then ends within about 0.01 of the maximum


def model(y):
    start = numpyro.sample("start", dist.Dirichlet(np.ones(3)))
    moves = numpyro.sample("moves", dist.Dirichlet(np.ones((3, 3))).to_event(1))
    rates = numpyro.sample("rates", dist.LogNormal(1, 1).expand([3]).to_event(1))

    def step(carry, count):
        z, t = carry
        chances = jnp.where(t == 0, start, moves[z])
        with numpyro.plate("subject", y.shape[1]):
            z = numpyro.sample("z", dist.Categorical(chances), infer={"enumerate": "parallel"})
            numpyro.sample("y", dist.Poisson(rates[z]), obs=count)
        return (z, t + 1), None

    scan(step, (jnp.zeros(y.shape[1], int), 0), y)


def simulated(subjects, steps):
    """Return counts by step and subject, from a seed that is new at every call."""
    rng = np.random.default_rng()
    moved, fresh = rng.random((steps, subjects)) < 0.3, rng.integers(3, size=(steps, subjects))
    latest = np.maximum.accumulate(moved * np.arange(steps)[:, None], axis=0)
    return rng.poisson(TRUTH["rates"][np.take_along_axis(fresh, latest, axis=0)])


def _by_hand(y):
    def step(predicted, chances, moves):
        weights = predicted * chances
        mass = weights.sum(axis=1, keepdims=True)
        return weights / mass @ moves, jnp.log(mass).sum()

    def total(params):
        chances = jnp.exp(dist.Poisson(params["rates"]).log_prob(y[..., None]))
        first = jnp.tile(params["start"], (y.shape[1], 1))
        return jax.lax.scan(lambda a, b: step(a, b, params["moves"]), first, chances)[1].sum()

    return total


def _by_funsor(y):
    from numpyro.contrib.funsor import enum, log_density

    return lambda params: log_density(enum(model, -2), (jnp.asarray(y),), {}, params)[0]


def _by_remarg(y):
    return remarg.marginalize(model, "z").bind(y).total


def _gradient(method, subjects, steps):
    y = simulated(subjects, steps)

    def first():
        evaluate = jax.jit(jax.value_and_grad(method(y)))
        return evaluate(TRUTH), lambda: evaluate(TRUTH)

    seconds, (_, again) = timed(first)
    return {"first s": seconds, "later ms": 1e3 * np.median([timed(again)[0] for _ in range(20)])}


def gradients(runner):
    """The log likelihood and its gradient."""
    methods = {"remarg": _by_remarg, "a scaled pass by hand": _by_hand, "funsor": _by_funsor}
    cases = {
        f"{subjects:,} x {steps:,}, {name}": (method, subjects, steps)
        for subjects, steps in ((200, 20), (5000, 100), (1, 100), (1, 100_000))
        for name, method in methods.items()
    }
    for name, case in runner.chosen(cases):
        yield name, runner.median(_gradient, *case)


def _fit_remarg(y):
    seconds, fit = timed(lambda: remarg.fit_ml(remarg.marginalize(model, "z").bind(y)))
    return {"s": seconds, "log likelihood": fit.log_likelihood}


def _fit_hmmlearn(y):
    from hmmlearn.hmm import PoissonHMM

    rows = y.T.reshape(-1, 1), [len(y)] * y.shape[1]
    fitter = PoissonHMM(3, n_iter=_EM_STEPS, tol=_EM_TOL, random_state=0, implementation="scaling")
    return {"s": timed(fitter.fit, *rows)[0], "log likelihood": fitter.score(*rows)}


def fits(runner):
    """A whole fit. hmmlearn's has one start, and no standard errors."""
    methods = {"remarg": _fit_remarg}
    if importlib.util.find_spec("hmmlearn"):
        methods["hmmlearn"] = _fit_hmmlearn
    shapes = {f"{n:,} x {steps:,}": (n, steps) for n, steps in ((1000, 100), (1, 100_000))}
    for size, shape in runner.chosen(shapes):
        y = simulated(*shape)
        for name, method in methods.items():
            yield f"{size}, {name}", runner.median(method, y)
