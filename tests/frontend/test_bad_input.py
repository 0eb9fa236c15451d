"""Bad input raises `StructureError`, with the name of what is wrong."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from oracles import G, N, X, Y

import remarg

PARAMS = {"slope": 0.5, "spread": 0.8}


def model(g, x, y=None, subsample_size=None):
    slope, spread = sample("slope", dist.Normal()), sample("spread", dist.HalfNormal())
    with plate("patient", N):
        frailty = sample("frailty", dist.Normal(0, spread))
    log_rate = slope * x + frailty[g]
    if subsample_size is None:
        sample("visits", dist.Poisson(jnp.exp(log_rate)), obs=y)
        return
    with plate("row", len(g), subsample_size=subsample_size) as i:
        sample("visits", dist.Poisson(jnp.exp(log_rate[i])), obs=jnp.asarray(y)[i])


def evaluate(effects="frailty", data=(G, X, Y), params=PARAMS, **options):
    return remarg.marginalize(model, effects, **options).bind(*data).total(params)


def with_row_7(column, value):
    return np.where(np.arange(len(column)) == 7, value, column)


CASES = {
    "unknown site": ("frailty", {"effects": "frality"}),
    "observed site": ("visits", {"effects": "visits"}),
    "no params": ("slope|spread", {"params": {}}),
    "missing param": ("spread", {"params": {"slope": 0.5}}),
    "misshapen param": ("slope", {"params": {**PARAMS, "slope": np.ones(len(X))}}),
    "param outside its support": ("spread", {"params": {**PARAMS, "spread": -1.0}}),
    "short counts": ("counts", {"counts": np.ones(N - 1, int)}),
    "counts per row": ("counts", {"counts": lambda g, x, y: np.ones_like(y)}),
    "negative count": ("counts", {"counts": np.array([1, -1, 2, 1])}),
    "misshapen weights": ("weights", {"weights": np.ones((N, 2))}),
    "missing weight": ("weights", {"weights": np.array([1, np.nan, 2, 1])}),
    "short coords": ("coords|patient", {"coords": {"patient": ["a", "b"]}}),
    "NaN outcome": ("(?s)visits.*mask", {"data": (G, X, with_row_7(Y, np.nan))}),
    "NaN covariate": ("(?i)nan", {"data": (G, with_row_7(X, np.nan), Y)}),
    "negative outcome": ("visits", {"data": (G, X, with_row_7(Y, -1))}),
    "fractional outcome": ("visits", {"data": (G, X, with_row_7(Y, 1.5))}),
    "index past the end": (r"\b7\b", {"data": (with_row_7(G, N), X, Y)}),
    "one-based index": (r"\b2\b", {"data": (G + 1, X, Y)}),
    "missing id coded as -1": (r"\b7\b", {"data": (with_row_7(G, -1), X, Y)}),
    "subsampled rows": ("subsampl", {"data": (G, X, Y, 4)}),
    "outcome left as None": ("visits|observed", {"data": (G, X)}),
    "empty data": ("(?i)visits|empty", {"data": (G[:0], X[:0], Y[:0])}),
}


@pytest.mark.parametrize("name", CASES)
def test_error_names_the_cause(name):
    match, changes = CASES[name]
    with pytest.raises(remarg.StructureError, match=match):
        evaluate(**changes)


def test_the_same_call_succeeds_on_good_input():
    options = {"counts": np.ones(N, int), "coords": {"patient": list("abcd")}}
    assert np.isfinite(evaluate(**options))


def test_take_past_the_end():
    def taken():
        frailty = sample("frailty", dist.Normal().expand([N]))
        sample("visits", dist.Poisson(jnp.exp(jnp.take(frailty, with_row_7(G, N)))), obs=Y)

    with pytest.raises(remarg.StructureError, match=r"\b7\b"):
        remarg.marginalize(taken, "frailty").bind()


@pytest.mark.parametrize(
    "prior",
    [
        lambda: dist.Multinomial(500, jnp.full(40, 1 / 40)),
        lambda: dist.Bernoulli(0.5).expand([40]).to_event(1),
    ],
    ids=["support that cannot be summed", "too many joint states"],
)
def test_discrete_effect_that_cannot_be_enumerated(prior):
    def tangled():
        with plate("patient", N):
            genes = sample("genes", prior())
        sample("visits", dist.Poisson(1 + genes @ np.linspace(0, 1, 40)), obs=Y[:N])

    with pytest.raises(remarg.StructureError, match="genes"):
        remarg.marginalize(tangled, "genes").bind().total()


def test_errors_share_a_base_class():
    assert issubclass(remarg.StructureError, ValueError)
    for error in (remarg.StructureError, remarg.AccuracyError, remarg.FitError):
        assert issubclass(error, remarg.RemargError)
