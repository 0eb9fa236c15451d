"""An index out of range is an error by every route, unless its row is masked."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from oracles import G, N, X, Y, assert_close, gaussian_marginal

import remarg
from remarg import StructureError

W = jnp.linspace(0, 1, N)
SEEN = np.arange(len(G)) != 7
# Each gives the effects of the rows, plus something of the same codes.
ROUTES = {
    "vmap": lambda u, b, g: jax.vmap(lambda i: u[i])(g),
    "map": lambda u, b, g: lax.map(lambda i: u[i], jnp.asarray(g)),
    "numpyro's scan": lambda u, b, g: scan(lambda c, i: (c, u[i]), 0, jnp.asarray(g))[1],
    "dynamic slice": lambda u, b, g: jax.vmap(lambda i: lax.dynamic_slice(u, (i,), (1,))[0])(g),
    "take_along_axis": lambda u, b, g: jnp.take_along_axis(u, jnp.asarray(g), 0),
    "one_hot": lambda u, b, g: jax.nn.one_hot(g, N) @ u,
    "one_hot, summed": lambda u, b, g: (jax.nn.one_hot(g, N) * u).sum(1),
    "a parameter": lambda u, b, g: u[G] + jax.vmap(lambda i: b[i])(g),
    "a covariate": lambda u, b, g: u[G] + W[g] - np.asarray(W)[G],
    "integers": lambda u, b, g: u[G] + jnp.take(jnp.arange(N), g) - G,
    "under jit": lambda u, b, g: jax.jit(lambda u, g: u[g])(u, g),
}


def bound(body):
    def model():
        with plate("subject", N):
            u = sample("u", dist.Normal())
        body(u, sample("b", dist.Normal().expand([N])))

    return remarg.marginalize(model, "u").bind()


def rows(route, g, seen=True):
    return bound(lambda u, b: sample("y", dist.Normal(ROUTES[route](u, b, g)).mask(seen), obs=Y))


def exact(seen):
    return gaussian_marginal(Y[seen], np.eye(N)[G[seen]], 1.0, G[seen])


@pytest.mark.parametrize("code", [N, -1, -N - 1])
@pytest.mark.parametrize("route", ROUTES)
def test_a_bad_code_is_refused_with_its_row(route, code):
    with pytest.raises(StructureError, match=r"'y', row 7, .* out of range for an axis of size 4"):
        rows(route, np.where(SEEN, G, code))


@pytest.mark.parametrize("route", ROUTES)
def test_a_masked_row_may_have_any_code(route):
    assert_close(rows(route, np.where(SEEN, G, N), SEEN).marginal({"b": np.zeros(N)}), exact(SEEN))


@pytest.mark.parametrize(
    "addend",
    [
        lambda u, b: b[np.array([0, -1])].sum() + u[G],
        lambda u, b: u[G - N] + jnp.asarray(X)[np.arange(9) - 1] - np.roll(X, 1),
        lambda u, b: u[G] + jax.nn.one_hot(G - 1, N - 1) @ b[1:],
        lambda u, b: (
            u[G] + jnp.take(b, G + 1, mode="clip") + b.at[G + 1].get(mode="fill", fill_value=0)
        ),
        lambda u, b: u[G] + jnp.repeat(b, np.array([4, 5, 0, 0]), total_repeat_length=9),
    ],
    ids=["first and last", "negative", "reference level", "the user's own rule", "repeat"],
)
def test_valid_indices_are_allowed(addend):
    lik = bound(lambda u, b: sample("y", dist.Normal(addend(u, b)), obs=Y))
    assert_close(lik.marginal({"b": np.zeros(N)}), exact(G >= 0))


@pytest.mark.parametrize("add", [jax.ops.segment_sum, lambda x, g, n: jnp.zeros(n).at[g].add(x)])
def test_a_sum_by_subject_drops_only_masked_rows(add):
    def lik(seen):
        def body(u, b):
            terms = jnp.where(seen, dist.Normal(u[G]).log_prob(Y), 0)
            numpyro.factor("y", add(terms, np.where(SEEN, G, N), N))

        return bound(body)

    assert_close(lik(SEEN).marginal({"b": np.zeros(N)}), exact(SEEN))
    with pytest.raises(StructureError, match="the index 4, which is out of range"):
        lik(G >= 0)


def test_a_scan_too_long_to_follow_is_checked_at_its_extreme_codes():
    codes = jnp.arange(200_000) % (N + 1)

    def body(u, b):
        sample("y", dist.Normal(u[G] + lax.map(lambda i: b[i], codes).mean()), obs=Y)

    with pytest.raises(StructureError, match="the index 4, which is out of range"):
        bound(body)


def test_a_discrete_effect_cannot_pick_past_the_end():
    def model():
        with plate("subject", N):
            kind = sample("kind", dist.Categorical(jnp.ones(3) / 3))
        sample("y", dist.Normal(sample("means", dist.Normal().expand([2]))[kind][G]), obs=Y)

    with pytest.raises(StructureError, match="an entry for each value of the discrete effect"):
        remarg.marginalize(model, "kind").bind()
