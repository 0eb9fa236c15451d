"""The small study of counts under each kind of effect, with its law written out on many nodes.

Every model has one parameter ``a``, an effect ``u``, a deterministic ``rate`` and an outcome ``y``.
"""

from dataclasses import dataclass
from functools import cache

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from oracles import G, N, X, Y, by_subject, poisson
from scipy import special, stats

import remarg

A = 0.3
PARAMS = {"a": A}
HALF = (X > 0).astype(int)
TRIL = np.array([[0.6, 0.0], [0.2, 0.4]])
LEVELS, SHARES = np.array([-0.5, 0.2, 1.0]), np.array([0.3, 0.5, 0.2])


def _outcome(log_rate, y):
    a = numpyro.sample("a", dist.Normal(0, 1))
    numpyro.sample("y", dist.Poisson(numpyro.deterministic("rate", jnp.exp(a + log_rate))), obs=y)


def _each(g, name, law):
    with numpyro.plate("subject", g.max() + 1):
        return numpyro.sample(name, law)[g]


def _waves(x):
    return 0.3 * np.cos(np.outer(x, np.arange(5)))


def scalar(g, x, y=None):
    _outcome(x + _each(g, "u", dist.Normal(0, 0.8)), y)


def vector(g, x, y=None):
    u = _each(g, "u", dist.MultivariateNormal(jnp.zeros(2), scale_tril=TRIL))
    _outcome(u[:, 0] + u[:, 1] * x, y)


def constrained(g, x, y=None):
    _outcome(x + jnp.log(_each(g, "u", dist.Gamma(2.0, 2.0))), y)


def discrete(g, x, y=None):
    _outcome(x + _each(g, "u", remarg.Discrete(LEVELS, SHARES)), y)


def mixed(g, x, y=None):
    _outcome(x * _each(g, "c", dist.Bernoulli(0.3)) + _each(g, "u", dist.Normal(0, 0.8)), y)


def count(g, x, y=None):
    _outcome(x + jnp.log((1 + _each(g, "u", dist.Poisson(3.0))) / 4), y)


def nested(g, x, y=None):
    with numpyro.plate("half", 2 * g.max() + 2):
        v = numpyro.sample("v", dist.Normal(0, 0.4))
    _outcome(_each(g, "u", dist.Normal(0, 0.6)) + v[2 * g + (x > 0)], y)


def many(g, x, y=None):
    _outcome((_each(g, "u", dist.Normal().expand([5]).to_event(1)) * _waves(x)).sum(1), y)


def _hermite(dim, size):
    z, weights = special.roots_hermitenorm(size)
    index = np.indices([size] * dim).reshape(dim, -1).T
    return z[index], weights[index].prod(1)


def _nodes(kind):
    """Return one subject's prior weights, its ``u`` and every row's log rate, all by node."""
    if kind in ("scalar", "mixed"):
        z, weights = _hermite(1, 250)
        if kind == "scalar":
            return weights, 0.8 * z[:, 0], X + 0.8 * z
        log_rate = np.vstack([0 * X + 0.8 * z, X + 0.8 * z])
        return np.append(0.7 * weights, 0.3 * weights), np.tile(0.8 * z[:, 0], 2), log_rate
    if kind == "vector":
        z, weights = _hermite(2, 120)
        return weights, z @ TRIL.T, z @ TRIL.T @ np.stack([np.ones(len(X)), X])
    if kind == "constrained":
        u = np.exp(np.arange(-25, 4, 0.02))
        return u * stats.gamma.pdf(u, 2, scale=0.5), u, X + np.log(u)[:, None]
    if kind == "discrete":
        return SHARES, LEVELS, X + LEVELS[:, None]
    if kind == "count":
        u = np.arange(80)
        return stats.poisson.pmf(u, 3), u, X + np.log((1 + u[:, None]) / 4)
    if kind == "nested":
        z, weights = _hermite(3, 50)
        return weights, 0.6 * z[:, 0], 0.6 * z[:, :1] + 0.4 * z[:, 1 + HALF]
    z, weights = _hermite(5, 13)
    return weights, z, z @ _waves(X).T


@dataclass(frozen=True)
class Kind:
    """A likelihood, and weights on nodes: `prior` by node, `posterior` by node and subject."""

    lik: remarg.Likelihood
    tol: float
    u: np.ndarray
    rate: np.ndarray
    conditional: np.ndarray
    prior: np.ndarray
    posterior: np.ndarray


KINDS = {
    "scalar": (scalar, ["u"]),
    "vector": (vector, ["u"]),
    "constrained": (constrained, ["u"]),
    "discrete": (discrete, ["u"]),
    "mixed": (mixed, ["u", "c"]),
    "count": (count, ["u"]),
    "nested": (nested, ["u", "v"]),
    "many": (many, ["u"]),
}


@cache
def kind(name):
    prior, u, log_rate = _nodes(name)
    prior, conditional = prior / prior.sum(), by_subject(poisson(Y, A + log_rate), G, N)
    posterior = prior[:, None] * np.exp(conditional)
    lik = remarg.marginalize(*KINDS[name]).bind(G, X, Y)
    tol = 5e-3 if name == "many" else 2e-5
    return Kind(lik, tol, u, np.exp(A + log_rate), conditional, prior, posterior / posterior.sum(0))
