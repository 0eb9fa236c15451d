"""A model means to remarg what it means to numpyro: its arguments, its names and its handlers."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density
from oracles import G, N, X, Y, assert_close, gaussian_marginal, normal

import remarg
from remarg import StructureError

GAPPED = np.where(np.arange(len(X)) == 3, np.nan, X)
AT = {"a": 0.3, "b": 0.4}


def exact(mean, y=Y):
    return gaussian_marginal(y - mean, np.eye(N)[G], 1.0, G)


def observe(mean, y=Y, g=G):
    with plate("subject", N):
        u = sample("u", dist.Normal())
    sample("y", dist.Normal(mean + u[g]), obs=y)


def regression(x=X, y=Y):
    observe(sample("a", dist.Normal()) + sample("b", dist.Normal()) * x, y)


def bound(model, *data):
    return remarg.marginalize(model, "u").bind(*data)


BY_GROUP = pd.Series(X).groupby(G).transform("mean").to_numpy()
FILLED = np.where(np.isnan(GAPPED), np.nanmean(GAPPED), GAPPED)
COLUMNS = {
    "sd of a column": (pd.Series(X), lambda x: x / x.std(), X / X.std(ddof=1)),
    "sd in polars": (pl.Series(X), lambda x: x / x.std(), X / X.std(ddof=1)),
    "after numpy": (pd.Series(X), lambda x: x / np.exp(x).std(), X / np.exp(X).std(ddof=1)),
    "gaps": (pd.Series(GAPPED), lambda x: x.fillna(x.mean()), FILLED),
    "nulls": (pl.Series(GAPPED, nan_to_null=True), lambda x: x.fill_null(x.mean()), FILLED),
    "masked array": (
        np.ma.masked_invalid(GAPPED),
        lambda x: np.where(np.isnan(x), x.mean(), x),
        FILLED,
    ),
    "group means": (pd.Series(X), lambda x: x.groupby(G).transform("mean"), BY_GROUP),
    "labels": (pd.Series(X, np.arange(9)[::-1]), lambda x: x - x[0], X - X[-1]),
    "of a table": (
        pd.DataFrame({"x": X, "id": "a"}),
        lambda t: t.x / t["x"].std(),
        X / X.std(ddof=1),
    ),
    "dates": (
        pd.Series(pd.date_range("2020", periods=9)),
        lambda day: (day - day.min()).dt.days,
        np.arange(9),
    ),
    "into jnp": (pd.Series(X), lambda x: jnp.tanh(x / x.var()), np.tanh(X / X.var(ddof=1))),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_column_keeps_its_methods_and_multiplies_a_parameter(name):
    column, prepare, right = COLUMNS[name]
    assert_close(
        bound(lambda x: regression(prepare(x)), column).marginal(AT), exact(0.3 + 0.4 * right)
    )


def test_a_table_is_standardised_by_column_and_is_then_a_matrix():
    def model(table):
        observe((table - table.mean()) / table.std() @ sample("beta", dist.Normal().expand([2])))

    design = np.c_[X, 5 * X**2]
    scaled = (design - design.mean(0)) / design.std(0, ddof=1)
    assert_close(
        bound(model, pd.DataFrame(design)).marginal({"beta": [1.0, 0.5]}), exact(scaled @ [1, 0.5])
    )


class Study:
    def __init__(self, x):
        self.x = x

    def model(self):
        regression(self.x)


HOLDERS = {
    "table": lambda x: (
        lambda t: regression(t["x"].to_numpy()),
        pd.DataFrame({"x": x}, copy=False),
    ),
    "dict": lambda x: (lambda data: regression(**data), {"x": x}),
    "namespace": lambda x: (lambda data: regression(data.x), SimpleNamespace(x=x)),
    "closure": lambda x: (lambda: regression(x),),
    "self": lambda x: (Study(x).model,),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_editing_the_data_after_bind_changes_no_result(holder):
    x, counts = X.copy(), np.arange(1.0, N + 1)
    model, *data = HOLDERS[holder](x)
    lik = remarg.marginalize(model, "u", counts=counts).bind(*data)
    x[:], counts[:] = 7, 1
    assert_close(
        remarg.predict(lik, "y", population=True, params=AT)["estimate"].to_numpy(), 0.3 + 0.4 * X
    )
    assert_close(lik.total(AT), exact(0.3 + 0.4 * X) @ np.arange(1, N + 1))


def test_a_bound_model_pickles():
    assert_close(pickle.loads(pickle.dumps(bound(regression))).marginal(AT), exact(0.3 + 0.4 * X))


def test_bind_is_safe_from_several_threads():
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda k: bound(regression, k * X).marginal(AT), range(12)))
    assert_close(np.array(found), np.array([exact(0.3 + 0.4 * k * X) for k in range(12)]))


def test_a_site_named_like_a_product_of_reparam_is_not_taken_for_one():
    def model():
        with plate("subject", N):
            u = numpyro.deterministic("u", 2 * sample("u_decentered", dist.Normal()))
        sample("y", dist.Normal(u[G]), obs=Y)

    with pytest.raises(StructureError, match="'u' is deterministic"):
        bound(model)


def test_what_reparam_made_is_found_under_any_name_and_is_not_fitted():
    model = handlers.scope(handlers.reparam(regression, {"u": LocScaleReparam()}), "arm", ".")
    fit = remarg.fit_ml(remarg.marginalize(model, "arm.u").bind())
    assert list(fit.params) == ["arm.a", "arm.b"]
    assert_close(fit.log_likelihood, exact(fit.params["arm.a"] + fit.params["arm.b"] * X).sum())


@pytest.mark.parametrize("handler", [handlers.substitute, handlers.condition, handlers.do])
def test_a_handler_holds_a_parameter_in_a_simulation_and_a_prediction(handler):
    lik, params = bound(handler(regression, {"b": 2.0})), {"a": 0.3}
    params |= {"b": -5.0} if handler is handlers.do else {}  # which leaves the site, cut off
    drawn = remarg.simulate(lik, params, seed=0, draws=4000)["y"]
    assert_close(drawn.mean(0), 0.3 + 2 * X, 0.1)
    assert_close(drawn.std(0), np.full(9, np.sqrt(2)), 0.07)
    table = remarg.predict(lik, "y", {"x": 1.0}, population=True, params=params)
    assert_close(table["estimate"].to_numpy(), np.full(9, 2.3))


def test_a_substituted_site_still_informs_its_prior_in_the_posterior():
    def model():
        observe(sample("b", dist.Normal(sample("mean", dist.Normal()), 1)) * X)

    lik = bound(handlers.substitute(model, {"b": 2.0}))
    assert_close(remarg.fit_map(lik).params["mean"], 1.0, 1e-3)
    with pytest.raises(StructureError, match="fixes it at another"):
        lik.total({"mean": 0.0, "b": 1.0})


def test_substitute_reaches_a_site_in_a_scan():
    def model():
        steps = scan(lambda last, _: (sample("step", dist.Normal(last)),) * 2, 0.0, None, length=9)
        observe(steps[1])

    assert_close(bound(handlers.substitute(model, {"step": jnp.asarray(X)})).marginal(), exact(X))


def test_a_latent_site_under_block_is_refused():
    with pytest.raises(StructureError, match="under `block`"):
        bound(handlers.block(regression, hide=["b"]))


def test_a_param_of_several_arrays_is_refused():
    with pytest.raises(StructureError, match="'net' holds several arrays"):
        bound(lambda: observe(numpyro.param("net", {"w": 1.0})["w"] * X))


def density(model, params=AT):
    return log_density(model, (), {}, params)[0]


PRIOR = normal(0.3) + normal(0.4)
OUTSIDE = {
    "substitute": (lambda m: handlers.substitute(m, {"y": Y + 1.0}), exact(0.3 + 0.4 * X, Y + 1)),
    "by a function": (
        lambda m: handlers.substitute(
            m, substitute_fn=lambda s: Y + 1.0 if s.get("name") == "y" else None
        ),
        exact(0.3 + 0.4 * X, Y + 1),
    ),
    "do": (lambda m: handlers.do(m, {"b": 2.0}), exact(0.3 + 2 * X)),
    "unit scale": (lambda m: handlers.scale(m, 1.0), exact(0.3 + 0.4 * X)),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_an_outer_handler_acts(name):
    wrap, right = OUTSIDE[name]
    assert_close(density(wrap(remarg.marginalize(regression, "u"))), right.sum() + PRIOR)


def test_an_outer_scope_renames_what_the_handlers_outside_it_see():
    scoped = handlers.scope(remarg.marginalize(regression, "u"), "arm")
    found = density(scoped, {"arm/a": 0.3, "arm/b": 0.4, "arm/y": Y + 1.0})
    assert_close(found, exact(0.3 + 0.4 * X, Y + 1).sum() + PRIOR)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: handlers.substitute(m, {"u": np.ones(N)}),
        lambda m: handlers.do(m, {"u": np.ones(N)}),
        lambda m: handlers.block(m, hide=["y"]),
        lambda m: handlers.scale(m, 2.0),
        lambda m: handlers.mask(m, np.arange(N) > 0),
        handlers.uncondition,
    ],
)
def test_an_outer_handler_that_cannot_act_is_refused(wrap):
    with pytest.raises(StructureError, match="outside marginalize"):
        density(wrap(remarg.marginalize(regression, "u")))


@pytest.mark.parametrize("rule", ["jvp", "vjp", "in a scan"])
def test_compiled_code_is_not_shared_between_derivative_rules(rule):
    def slope(k):
        if rule == "vjp":
            f = jax.custom_vjp(lambda v: 2 * v)
            f.defvjp(lambda v: (2 * v, None), lambda _, cotangent: (k * cotangent,))
        else:
            f = jax.custom_jvp(lambda v: 2 * v)
            f.defjvps(lambda tangent, *_: k * tangent)
        apply = (lambda v: jax.lax.map(f, v * np.ones(9))) if rule == "in a scan" else f
        lik = bound(lambda: observe(apply(sample("a", dist.Normal()))))
        return jax.grad(lik.total)({"a": 0.1})["a"]

    assert_close(slope(6.0), 3 * slope(2.0))


@pytest.mark.parametrize("column", ["outcome", "mean"])
def test_a_column_does_not_broadcast_to_a_square(column):
    x, y = (X, Y[:, None]) if column == "outcome" else (X[:, None], Y)
    with pytest.raises(StructureError, match=r"'y' .* would count 9 times"):
        bound(regression, x, y)
