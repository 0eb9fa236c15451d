"""However the data reach the model, the marginal is that of the data now given."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from numpyro import plate, sample
from oracles import SIGMA, G, X, Y, assert_close, by_subject, expectation, poisson, random_intercept

import remarg

COLUMNS = {"g": G, "x": X, "y": Y}
FRAME = pd.DataFrame(COLUMNS, index=np.arange(len(G))[::-1])  # labels are not positions


def model(g, x, y=None):
    with plate("subject", int(np.asarray(g).max()) + 1):
        b = sample("b", dist.Normal(0, SIGMA))
    sample("y", dist.Poisson(jnp.exp(x + b[g])), obs=y)


def from_labels(labels):
    model(np.unique(labels, return_inverse=True)[1], X, Y)


class Study:
    def __init__(self, columns):
        self.columns = columns

    def model(self):
        model(**self.columns)


ROUTES = {
    "positional": (model, (G, X, Y), {}),
    "keywords": (model, (), COLUMNS),
    "jax arrays": (model, tuple(map(jnp.asarray, (G, X, Y))), {}),
    "dict": (lambda data: model(**data), (COLUMNS,), {}),
    "closure": (lambda: model(G, X, Y), (), {}),
    "self": (Study(COLUMNS).model, (), {}),
    "np.unique on strings": (from_labels, (np.array(list("abcd"))[G],), {}),
    "data frame": (lambda df: model(df.g.values, df.x.values, df.y.values), (FRAME,), {}),
    "pandas columns": (model, (FRAME.g, FRAME.x), {"y": FRAME.y}),
    "polars columns": (model, (pl.Series(G), pl.Series(X)), {"y": pl.Series(Y)}),
}


@pytest.mark.parametrize("route", ROUTES)
def test_route_of_the_data(route):
    fn, args, kwargs = ROUTES[route]
    lik = remarg.marginalize(fn, "b").bind(*args, **kwargs)
    assert_close(lik.marginal(), random_intercept())


@pytest.mark.parametrize("library", [pd, pl])
def test_a_table_may_be_a_design_matrix_whose_columns_are_found_by_name(library):
    def regression(g, design, y=None):
        model(g, design @ sample("beta", dist.Normal().expand([2])), y)

    design, params = library.DataFrame({"x": X, "high": X > 0}), {"beta": [1.0, 0.0]}
    lik = remarg.marginalize(regression, "b").bind(G, design, Y)
    assert_close(lik.marginal(params), random_intercept())

    def average(design):
        return remarg.predict(lik, "y", {"design": design}, params=params, population=True)

    assert_close(average(design[["high", "x"]])["estimate"].to_numpy(), np.exp(X + SIGMA**2 / 2))
    with pytest.raises(remarg.StructureError, match=r"lacks the columns \['high'\]"):
        average(design[["x"]])


def test_numpy_on_a_sampled_value_is_refused_with_the_remedy():
    def in_numpy():
        model(G, np.exp(sample("a", dist.Normal())), Y)

    with pytest.raises(remarg.StructureError, match=r"sampled value: use jax\.numpy"):
        remarg.marginalize(in_numpy, "b").bind()


def test_new_data_of_the_same_shape_get_their_own_subjects():
    marginal = remarg.marginalize(model, "b")
    first, second = marginal.bind(G, X, Y), marginal.bind(G[::-1], X, Y)
    regrouped = expectation(lambda z: by_subject(poisson(Y, X + SIGMA * z), G[::-1]))
    assert_close(second.marginal(), regrouped)
    assert_close(first.marginal(), random_intercept())


def test_closed_over_data_changed_in_place_are_read_again():
    g = G.copy()
    marginal = remarg.marginalize(lambda: model(g, X, Y), "b")
    assert_close(marginal.bind().marginal(), random_intercept())
    g[:] = 3 - g
    assert_close(marginal.bind().marginal(), random_intercept()[::-1])


def test_proof_for_one_design_is_not_reused_for_another():
    def with_design(design):
        b = sample("b", dist.Normal(0, SIGMA).expand([4]))
        sample("visits", dist.Poisson(jnp.exp(X + design @ b)), obs=Y)

    marginal = remarg.marginalize(with_design, "b")
    marginal.bind(np.eye(4)[G])
    with pytest.raises(remarg.StructureError, match="visits"):
        marginal.bind(np.eye(4)[G] + np.eye(4)[G[::-1]])
