"""Crossed designs drawn at random, whose log likelihood and stated error meet an exact sum.

The items lie in a row, and each person answers a few neighbouring ones. Summing the items out in
order on a fine grid is then exact, however many there are.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import plate, sample
from scipy import special, stats

import remarg


@dataclass(frozen=True)
class Layout:
    """Each run of `window` items has `people` of its own, with `rows` each."""

    items: int
    window: int
    people: int
    rows: int
    family: str = "binary"
    person: str = "normal"
    item: str = "normal"

    def codes(self, rng):
        runs = self.items - self.window + 1
        person = np.repeat(np.arange(runs * self.people), self.rows)
        within = rng.integers(self.window, size=(runs, self.people, self.rows))
        within[:, 0] = np.arange(self.rows) % self.window  # which joins all into one block
        return person, person // self.people + within.ravel()


# Designs of one layout share their compiled code.
LAYOUTS = (
    Layout(3, 3, 6, 3),
    Layout(12, 3, 2, 3),
    Layout(40, 2, 2, 2),
    Layout(8, 3, 10, 6),
    Layout(100, 2, 4, 4),
    Layout(2, 2, 30, 2),
    Layout(15, 2, 3, 3, "counts"),
    Layout(10, 3, 4, 4, person="student"),
    Layout(10, 2, 5, 4, person="classes"),
    Layout(6, 2, 8, 4, item="student"),
)
DEGREES, SHARE = 5, 0.3  # of a Student-t effect, and of the upper of two classes


def model(layout, person, item, x, y):
    mean, slope = sample("mean", dist.Normal(0, 3)), sample("slope", dist.Normal(0, 3))
    person_sd, item_sd = (sample(name, dist.HalfNormal(2)) for name in ("person_sd", "item_sd"))

    def effect(name, kind, sd):
        if kind == "classes":
            return 2 * sd * sample(name, dist.Bernoulli(SHARE))
        return sample(
            name, dist.Normal(0, sd) if kind == "normal" else dist.StudentT(DEGREES, 0, sd)
        )

    with plate("person", person.max() + 1):
        u = effect("u", layout.person, person_sd)
    with plate("item", layout.items):
        v = effect("v", layout.item, item_sd)
    eta = mean + slope * x + u[person] + v[item]
    binary = layout.family == "binary"
    sample("y", dist.Bernoulli(logits=eta) if binary else dist.Poisson(jnp.exp(eta)), obs=y)


def grid(kind, size):
    """Return the nodes and weights of an effect of scale 1."""
    if kind == "classes":
        return np.array([0.0, 2.0]), np.array([1 - SHARE, SHARE])
    if kind == "normal":
        z, step = np.linspace(-7, 7, size, retstep=True)
        return z, step * stats.norm.pdf(z)
    t, step = np.linspace(-4, 4, size, retstep=True)
    return 3 * np.sinh(t), 3 * np.cosh(t) * step * stats.t.pdf(3 * np.sinh(t), DEGREES)


def exact(layout, person, item, x, y, mean, slope, person_sd, item_sd):
    """Return the log likelihood by summing out each item once its last person has been counted."""
    u, u_weights = grid(layout.person, 301)
    v, v_weights = grid(layout.item, 301 if layout.window == 2 else 71)
    eta = (mean + slope * x)[:, None, None] + item_sd * v[:, None] + person_sd * u
    y = y[:, None, None]
    if layout.family == "binary":
        rows = y * eta - np.logaddexp(0, eta)
    else:
        rows = y * eta - np.exp(eta) - special.gammaln(y + 1)
    total, joint = 0.0, v_weights if layout.window == 2 else np.outer(v_weights, v_weights)
    for i in range(person.max() + 1):
        if i % layout.people == 0:
            joint = (joint.sum(axis=0) if i else joint)[..., None] * v_weights
        seen = [(person == i) & (item == i // layout.people + j) for j in range(layout.window)]
        *first, last = [np.exp(rows[which].sum(axis=0)) for which in seen]
        first = first[0] if len(first) == 1 else first[0][:, None] * first[1]
        joint = joint * (first @ (last * u_weights).T)
        total += np.log(joint.sum())
        joint /= joint.sum()
    return total


def drawn(seed):
    """Return a layout, data, and the parameters that made them."""
    rng, layout = np.random.default_rng(seed), LAYOUTS[seed % len(LAYOUTS)]
    person, item = layout.codes(rng)
    sds = np.exp(rng.uniform(np.log(0.2), np.log(3 if layout.family == "binary" else 1.2), 2))
    params = {"mean": rng.uniform(-2.5, 1), "slope": rng.normal(0, 0.5)}
    params |= {"person_sd": sds[0], "item_sd": sds[1]}

    def effects(kind, count):
        z, weights = grid(kind, 301)
        return rng.choice(z, count, p=weights / weights.sum())

    x = rng.normal(size=len(person))
    eta = params["mean"] + params["slope"] * x + sds[1] * effects(layout.item, layout.items)[item]
    eta += sds[0] * effects(layout.person, person.max() + 1)[person]
    y = (
        rng.binomial(1, special.expit(eta))
        if layout.family == "binary"
        else rng.poisson(np.exp(eta))
    )
    return (layout, person, item, x, y), params


def differences(seed):
    """Return the case, and the true error over the stated bound."""
    data, params = drawn(seed)
    part = remarg.marginalize(model, ["u", "v"]).bind(*data).parts[0]
    result, total = part.integrals.evaluate(part.params(params))
    part.require(result.ok, result.error)
    return (data[0], params), {"error": abs(total - exact(*data, **params)) / result.error.sum()}
