"""Random mixed models, each with an independent value for every subject's integral.

`python tests/generated.py --models 200` counts the integrals that miss the tolerance in silence.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import oracles
from jax.scipy.special import log_ndtr
from numpyro import handlers, plate, sample
from scipy import special, stats

import remarg

TOL = 1e-6
SHAPES = [(10, 4), (12, 10)]  # subjects and visits; few, so that compiled code is reused
LAYOUTS = ["long", "wide", "one-hot"]
COUPLINGS = {
    "centred": lambda b: b - b.mean(0),
    "random walk": lambda b: jnp.cumsum(b, axis=0),
    "neighbour": lambda b: b + 1e-9 * jnp.roll(b, 1, axis=0),
    "one pair": lambda b: b.at[3].add(b[7]),
    "threshold": lambda b: jnp.where(b[0] > 1e3, 0.0, b),
}


class Law(NamedTuple):
    """One distribution, written in numpyro and again in numpy."""

    distribution: Callable
    log_density: Callable
    draw: Callable


def _rate(eta):
    return np.exp(np.clip(eta, -8, 6))


# Given the linear predictor: distribution(eta), log_density(y, eta) and draw(rng, eta).
FAMILIES = {
    "logit": Law(
        dist.BernoulliLogits, oracles.logit, lambda rng, eta: rng.binomial(1, special.expit(eta))
    ),
    "binomial": Law(
        lambda eta: dist.Binomial(20, logits=eta),
        lambda y, eta: oracles.logit(y, eta, 20),
        lambda rng, eta: rng.binomial(20, special.expit(eta)),
    ),
    "probit": Law(
        lambda eta: dist.Bernoulli(logits=log_ndtr(eta) - log_ndtr(-eta)),
        lambda y, eta: special.log_ndtr((2 * y - 1) * eta),
        lambda rng, eta: rng.binomial(1, special.ndtr(eta)),
    ),
    "poisson": Law(
        lambda eta: dist.Poisson(jnp.exp(eta)),
        oracles.poisson,
        lambda rng, eta: rng.poisson(_rate(eta)),
    ),
    "geometric": Law(
        dist.GeometricLogits,
        lambda y, eta: special.log_expit(eta) + y * special.log_expit(-eta),
        lambda rng, eta: rng.geometric(1 / (1 + _rate(-eta))) - 1,
    ),
    "exponential": Law(
        lambda eta: dist.Exponential(jnp.exp(eta)),
        lambda y, eta: eta - y * np.exp(eta),
        lambda rng, eta: rng.exponential(1 / _rate(eta)),
    ),
    "normal": Law(dist.Normal, oracles.normal, lambda rng, eta: rng.normal(eta)),
    "student": Law(
        lambda eta: dist.StudentT(4, eta),
        lambda y, eta: np.log(3 / 8) - 2.5 * np.log1p((y - eta) ** 2 / 4),
        lambda rng, eta: eta + rng.standard_t(4, eta.shape),
    ),
}


def _mixture(scale):
    components = dist.Normal(scale[..., None] * np.array([-1.0, 2.0]), 0.4 * scale[..., None])
    return dist.MixtureSameFamily(dist.Categorical(jnp.array([0.7, 0.3])), components)


def _mixture_density(z):
    low, high = oracles.normal(z, -1, 0.4), oracles.normal(z, 2, 0.4)
    return np.logaddexp(np.log(0.7) + low, np.log(0.3) + high)


# distribution(scale) is the site's prior; log_density(z) and draw(rng, shape) are at unit scale,
# on the real line.
EFFECTS = {
    "normal": Law(lambda s: dist.Normal(0, s), oracles.normal, lambda rng, n: rng.normal(size=n)),
    "student": Law(
        lambda s: dist.StudentT(3, 0, s), stats.t(3).logpdf, lambda rng, n: rng.standard_t(3, n)
    ),
    "gumbel": Law(
        lambda s: dist.Gumbel(0, s), stats.gumbel_r.logpdf, lambda rng, n: rng.gumbel(size=n)
    ),
    "laplace": Law(
        lambda s: dist.Laplace(0, s),
        lambda z: -np.abs(z) - np.log(2),
        lambda rng, n: rng.laplace(size=n),
    ),
    "mixture": Law(
        _mixture,
        _mixture_density,
        lambda rng, n: rng.normal(rng.choice([-1, 2], n, p=[0.7, 0.3]), 0.4),
    ),
    "gamma": Law(
        lambda s: dist.Gamma(0.7, jnp.ones_like(s)),
        stats.loggamma(0.7).logpdf,
        lambda rng, n: np.log(rng.gamma(0.7, size=n)),
    ),
    "beta": Law(
        lambda s: dist.Beta(2.0, jnp.full_like(s, 1.5)),
        lambda z: 2 * special.log_expit(z) + 1.5 * special.log_expit(-z) - special.betaln(2, 1.5),
        lambda rng, n: special.logit(rng.beta(2, 1.5, n)),
    ),
}
# Bounded effects reach the predictor through a link and have no centred form.
LINKS = {"gamma": jnp.log, "beta": jax.scipy.special.logit}


@dataclass(frozen=True)
class Case:
    """A model and its data, which are tables of subject by visit whatever the layout.

    With `slope`, a subject also has a normal slope, correlated with its intercept.
    """

    family: str
    effect: str
    layout: str
    slope: bool
    centred: bool
    params: dict
    x: np.ndarray = field(repr=False)
    y: np.ndarray = field(repr=False)
    seen: np.ndarray = field(repr=False)
    order: np.ndarray = field(repr=False)
    coupling: str | None = None

    def model(self):
        alpha, beta = sample("alpha", dist.Normal()), sample("beta", dist.Normal())
        sigma = jnp.asarray(sample("sigma", dist.HalfNormal()))
        subjects, visits = self.y.shape
        prior = EFFECTS[self.effect].distribution
        with plate("subject", subjects):
            if self.centred and self.effect not in LINKS:
                b = sample("b", prior(sigma))
            else:
                b = sigma * LINKS.get(self.effect, jnp.asarray)(sample("b", prior(jnp.ones(()))))
            slope = sample("c", dist.Normal(0.3 * b, 0.5 * sigma)) if self.slope else 0.0
        coefficients = jnp.stack(jnp.broadcast_arrays(alpha + b, beta + slope), axis=-1)
        if self.coupling:
            coefficients = COUPLINGS[self.coupling](coefficients)

        if self.layout == "wide":
            x, y, seen, rows = self.x, self.y, self.seen, coefficients[:, None]
        else:
            x, y, seen = (table.ravel()[self.order] for table in (self.x, self.y, self.seen))
            g = self.order // visits
            rows = coefficients[g] if self.layout == "long" else np.eye(subjects)[g] @ coefficients
        with handlers.mask(mask=seen):
            sample("y", FAMILIES[self.family].distribution(rows[..., 0] + rows[..., 1] * x), obs=y)

    def bind(self):
        return remarg.marginalize(self.model, ["b", "c"] if self.slope else "b").bind()

    def integrand(self, i, alpha, beta, sigma):
        x, y = self.x[i, self.seen[i]], self.y[i, self.seen[i]]

        def log_f(z, w=None):
            eta, prior = alpha + beta * x + sigma * z, EFFECTS[self.effect].log_density(z)
            if w is not None:
                eta, prior = eta + sigma * (0.3 * z + 0.5 * w) * x, prior + oracles.normal(w)
            return prior + FAMILIES[self.family].log_density(y, eta).sum(1, keepdims=True)

        return log_f

    def oracle(self, direction):
        """Each subject's log marginal, and the total's derivative along `direction`."""
        step, rows = 1e-5, []
        points = [
            {name: value + t * direction[name] for name, value in self.params.items()}
            for t in (0, -step, step)
        ]
        for i in range(len(self.y)):
            integrands = [self.integrand(i, **point) for point in points]
            rule = oracles.converged_rule(integrands[0], 1 + self.slope, kinks=[0.0])
            rows.append([oracles.apply_rule(log_f, rule)[0] for log_f in integrands])
        values, below, above = np.transpose(rows)
        return values, (above - below).sum() / (2 * step)

    def shuffled(self, rng):
        """The same data with rows and subjects in a new order, and each subject's old label."""
        old, visits = (rng.permutation(size) for size in self.y.shape)
        tables = {name: getattr(self, name)[old][:, visits] for name in ("x", "y", "seen")}
        return replace(self, order=rng.permutation(self.order), **tables), old


def generate(seed, **fixed):
    """Draw a case. Keywords fix its family, effect, layout, slope, centred or shape."""
    rng = np.random.default_rng(seed)
    design = {
        "family": str(rng.choice(list(FAMILIES))),
        "effect": str(rng.choice(list(EFFECTS))),
        "layout": str(rng.choice(LAYOUTS)),
        "slope": bool(rng.random() < 0.3),
        "centred": bool(rng.random() < 0.5),
        "shape": SHAPES[rng.integers(len(SHAPES))],
        **fixed,
    }
    subjects, visits = shape = design.pop("shape")
    if design["slope"] and "effect" not in fixed:
        design["effect"] = "normal"  # the oracle's plane is too small for heavier tails
    sigma = np.exp(rng.uniform(np.log(0.05), np.log(3 if design["slope"] else 8)))
    alpha, beta = rng.normal(0, [1.5, 0.7])

    x = rng.uniform(-1.5, 1.5, shape)
    b = sigma * EFFECTS[design["effect"]].draw(rng, (subjects, 1))
    slope = design["slope"] * rng.normal(0.3 * b, 0.5 * sigma)
    y = FAMILIES[design["family"]].draw(rng, alpha + b + (beta + slope) * x)
    seen = np.arange(visits) < rng.integers(1, visits + 1, (subjects, 1))
    # A search evaluates the likelihood away from the parameters that made the data.
    params = {
        "alpha": float(alpha + rng.normal(0, 0.5)),
        "beta": float(beta + rng.normal(0, 0.2)),
        "sigma": float(sigma * rng.lognormal(0, 0.3)),
    }
    return Case(**design, params=params, x=x, y=y, seen=seen, order=rng.permutation(y.size))


def errors(case, seed):
    """Each subject's absolute error, and the error of the gradient along a random direction.

    The second is relative where the derivative exceeds 1.
    """
    direction = dict(zip(case.params, np.random.default_rng(seed).normal(size=3), strict=True))
    direction["sigma"] *= case.params["sigma"]
    lik = case.bind()
    values, gradient = lik.marginal(case.params), jax.grad(lik.total)(case.params)
    expected, slope = case.oracle(direction)
    along = sum(float(gradient[name]) * direction[name] for name in direction)
    return np.abs(np.asarray(values) - expected), abs(along - slope) / max(1, abs(slope))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="the first model's seed")
    options = parser.parse_args()

    value_errors, gradient_errors, refusals = [], [], 0
    for seed in range(options.seed, options.seed + options.models):
        case = generate(seed)
        try:
            values, gradient = errors(case, seed)
        except remarg.AccuracyError as error:
            refusals += 1
            print(f"seed {seed}: refused {case}\n  {error}", flush=True)
            continue
        value_errors.extend(values)
        gradient_errors.append(gradient)
        if not (np.all(values <= TOL) and gradient <= 100 * TOL):
            wrong = {int(i): float(values[i]) for i in np.flatnonzero(~(values <= TOL))}
            print(f"seed {seed}: WRONG {case}\n  subjects {wrong}, gradient {gradient}", flush=True)
        if seed % 25 == 24:
            jax.clear_caches()  # hundreds of compiled models would exhaust the memory

    silent = np.sum(~(np.array(value_errors) <= TOL))
    wrong_gradients = np.sum(~(np.array(gradient_errors) <= 100 * TOL))
    print(f"models: {options.models}")
    print(f"models refused with AccuracyError: {refusals}")
    print(f"subjects' integrals checked: {len(value_errors)}")
    print(f"silent errors above {TOL:g}: {silent} (worst {np.max(value_errors, initial=0):.1e})")
    worst = np.max(gradient_errors, initial=0)
    print(f"gradients off by more than {100 * TOL:g}: {wrong_gradients} (worst {worst:.1e})")
    return int(silent + wrong_gradients > 0)


if __name__ == "__main__":
    sys.exit(main())
