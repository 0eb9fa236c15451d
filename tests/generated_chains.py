"""Short discrete chains made at random, whose sums over every path are written out in numpy.

A case has one formula for its log density, which numpy evaluates on all paths. The numpyro model
states the same chain in one of several ways.
"""

import itertools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import remarg

TOL, SLOPE_TOL, STEP = 1e-10, 1e-6, 1e-5


@dataclass(frozen=True)
class Case:
    seed: int
    steps: int
    subjects: int
    states: int
    order: int
    loop: bool
    first_state: bool
    zeros: bool
    ragged: bool
    classes: int
    narrow: bool  # whether the carry starts as int32

    def data(self):
        """Return the moves' base logits, which are possible, x, y, and the rows that count."""
        rng, shape = np.random.default_rng(self.seed), (self.steps, self.subjects)
        logits = rng.normal(size=(self.states,) * 3)
        possible = (rng.random(logits.shape[1:]) > 0.4 * self.zeros) | np.eye(
            self.states, dtype=bool
        )
        lengths = rng.integers(1, self.steps + 1, self.subjects) if self.ragged else self.steps
        present = (np.arange(self.steps)[:, None] < lengths) & (
            rng.random(shape) > 0.2 * self.ragged
        )
        present[0, 0] = True
        return logits, possible, rng.normal(size=shape), rng.poisson(3, shape), present

    def moves(self, xp, a, earlier, last, x, kind):
        logits, possible = map(xp.asarray, self.data()[:2])
        shift = (a * x + kind)[..., None] * xp.arange(self.states)
        weights = xp.exp(logits[earlier * (self.order - 1), last] + shift) * possible[last]
        return weights / weights.sum(axis=-1, keepdims=True)

    def model(self):
        a, b = sample("a", dist.Normal()), sample("b", dist.Normal())
        subjects, (*_, x, y, present) = plate("subject", self.subjects), self.data()
        start = jnp.zeros(self.subjects, jnp.int32 if self.narrow else int)
        with subjects:
            kind = sample("kind", dist.Categorical(logits=jnp.zeros(2))) if self.classes > 1 else 0
            law = dist.Categorical(logits=jnp.zeros(self.states))
            carry = start, sample("first", law) if self.first_state else start

        def step(carry, now, t=""):
            with subjects, handlers.mask(mask=now[2]):
                z = sample(f"z{t}", dist.Categorical(self.moves(jnp, a, *carry, now[0], kind)))
                sample(f"y{t}", dist.Poisson(jnp.exp(b * z + 0.3 * kind)), obs=now[1])
            return (carry[1], z), None

        rows = x, np.where(present, y, np.nan), present
        if not self.loop:
            scan(step, carry, rows)
        for t in range(self.steps * self.loop):
            carry, _ = step(carry, [column[t] for column in rows], t)

    def paths(self):
        ranges = [self.classes, self.states if self.first_state else 1, *[self.states] * self.steps]
        return np.array(list(itertools.product(*map(range, ranges))))

    def log_joint(self, a, b, paths, masked=False):
        """Return the log density of each path and subject; if `masked`, as numpyro counts it."""
        (*_, x, y, present), (kind, *z) = self.data(), paths.T[..., None]
        z = [0 * kind, *z]
        total = -np.log(self.classes) - self.first_state * np.log(self.states)
        for t in range(self.steps):
            moves = self.moves(np, a, z[t], z[t + 1], x[t], kind)
            with np.errstate(divide="ignore"):
                move = np.log(np.take_along_axis(moves, z[t + 2][..., None], -1)[..., 0])
            outcome = stats.poisson.logpmf(y[t], np.exp(b * z[t + 2] + 0.3 * kind))
            total = total + np.where(present[t], move + outcome, 0 if masked else move)
        return total


def generate(seed):
    rng = np.random.default_rng(seed)
    flags = rng.random(4) < [0.3, 0.5, 0.5, 0.5]
    sizes = [
        rng.integers(3 if flags[0] else 1, 6),
        rng.choice([1, 3, 4]),
        *rng.integers([2, 1], [4, 3]),
    ]
    return Case(seed, *map(int, sizes), *map(bool, flags), int(rng.integers(1, 3)), seed % 2 == 0)


def differences(seed):
    """Return a case, and each result's distance from the sum over paths, over its allowance."""
    case = generate(seed)
    paths, params = case.paths(), {"a": 0.6, "b": 0.8}
    steps = [f"z{t}" for t in range(case.steps)] if case.loop else ["z"]
    others = ["kind"] * (case.classes > 1) + ["first"] * case.first_state
    lik = remarg.marginalize(case.model, steps + others).bind()

    def exact(**changes):
        return special.logsumexp(case.log_joint(**params | changes, paths=paths), axis=0)

    gaps = {"marginal": np.abs(lik.marginal(params) - exact()).max() / TOL}
    for name, slope in jax.grad(lik.total)(params).items():
        low, high = (exact(**{name: params[name] + h}).sum() for h in (-STEP, STEP))
        gaps[f"slope in {name}"] = abs(slope - (high - low) / (2 * STEP)) / SLOPE_TOL
    path = paths[case.log_joint(**params, paths=paths)[:, 0].argmax()]
    values = np.repeat(path[:, None], case.subjects, axis=1)
    effects = dict(zip(steps, values[2:] if case.loop else [values[2:]], strict=True))
    effects |= {name: values[["kind", "first"].index(name)] for name in others}
    density = case.log_joint(**params, paths=path[None], masked=True)[0]
    gaps["density"] = np.abs(lik.complete(params, effects) - density).max() / TOL
    return case, gaps
