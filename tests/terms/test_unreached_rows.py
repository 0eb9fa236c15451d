"""Rows that no effect reaches still have their subject, or are known to have none."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers, plate, sample
from oracles import G, N, X, Y, assert_close, by_subject, gaussian_marginal, normal
from scipy import special, stats

import remarg
from remarg import StructureError

COUNTS = np.array([3, 1, 4, 2])
OUTCOME = gaussian_marginal(Y - 0.3, np.eye(N)[G], 1.0, G)
SEEN = np.arange(len(X)) % 3 > 0


def with_site(extra, **options):
    def model():
        a = sample("a", dist.Normal())
        with plate("subject", N):
            u = sample("u", dist.Normal(a))
        with plate("row", len(G)):
            sample("y", dist.Normal(u[G]), obs=Y)
        extra(a)

    return remarg.marginalize(model, "u", **options).bind()


def loose(a):
    sample("x", dist.Normal(a), obs=X)


def test_a_row_takes_its_subject_from_a_plate_or_from_the_user():
    def in_plate(a):
        with handlers.block(hide_fn=lambda site: site["type"] == "plate"), plate("row", len(G)):
            loose(a)

    right = OUTCOME + by_subject(normal(X, 0.3), G)
    for lik in (with_site(in_plate), with_site(loose, subjects={"x": G})):
        assert_close(lik.marginal({"a": 0.3}), right)
    nobody = with_site(loose, subjects={"x": None}, counts=COUNTS)
    assert_close(nobody.total({"a": 0.3}), COUNTS @ OUTCOME + normal(X, 0.3).sum())


def test_a_column_of_a_table_takes_its_subjects_from_the_other_columns():
    y = np.arange(8.0).reshape(N, 2) / 4

    def model():
        u = sample("u", dist.Normal().expand([N]))
        sample("y", dist.Normal(jnp.zeros((N, 2)).at[:, 1].add(u)), obs=y)

    lik = remarg.marginalize(model, "u", counts=COUNTS).bind()
    assert_close(lik.total(), COUNTS @ (normal(y[:, 0]) + normal(y[:, 1], 0, np.sqrt(2))))


@pytest.mark.parametrize(
    "extra", [loose, lambda a: numpyro.factor("x", dist.Normal(a).log_prob(X).sum())]
)
@pytest.mark.parametrize(
    "use",
    [
        lambda extra: with_site(extra, counts=COUNTS),
        lambda extra: with_site(extra, weights=COUNTS / 2),
        lambda extra: remarg.fit_ml(with_site(extra), robust=True),
        lambda extra: remarg.nuts(with_site(extra), seed=0),
    ],
    ids=["counts", "weights", "sandwich", "loo"],
)
def test_where_nothing_tells_and_it_matters_the_user_is_asked(use, extra):
    with pytest.raises(StructureError, match=r"subjects=\{'x'"):
        use(extra)


def test_subjects_that_contradict_the_effects_are_refused():
    with pytest.raises(StructureError, match="Use the codes that index the effects"):
        with_site(loose, subjects={"y": N - 1 - G})


@pytest.mark.parametrize("named", ["x", "x_unobserved"])
@pytest.mark.parametrize("law", ["normal", "categorical"])
def test_a_covariate_imputed_by_obs_mask(law, named):
    x = X if law == "normal" else np.arange(9) % 3 * 1.0
    probs = np.array([0.2, 0.3, 0.5])

    def model(x, y=None):
        with plate("row", len(x)):
            fn = dist.Normal() if law == "normal" else dist.Categorical(probs)
            x = sample("x", fn, obs=x, obs_mask=~np.isnan(x))
            sample("y", dist.Normal(2 * x), obs=y)

    if law == "normal":
        seen, missed, mean = normal(x), normal(Y, 0, np.sqrt(5)), 0.0
    else:
        seen, mean = np.log(probs[x.astype(int)]), 2.6
        missed = special.logsumexp(normal(Y[:, None], 2 * np.arange(3)), 1, probs)
    lik = remarg.marginalize(model, named).bind(np.where(SEEN, x, np.nan), Y)
    assert_close(lik.marginal(), np.where(SEEN, seen + normal(Y, 2 * x), missed))
    for new, right in [([np.nan, 1.0], [mean, 2]), ([1.0], [2.0])]:
        assert_close(
            remarg.predict(lik, "y", {"x": new}, draws=2)["estimate"].to_numpy(), np.array(right)
        )


@pytest.mark.parametrize("missing", [[0], [0, 3, 5, 7], [0, 1, 2, 3]])
def test_a_covariate_is_imputed_inside_its_subject(missing):
    gaps = np.isin(np.arange(9), missing)

    def model():
        with plate("subject", N):
            u = sample("u", dist.Normal())
        with plate("row", 9):
            x = sample("x", dist.Normal(), obs=np.where(gaps, np.nan, X), obs_mask=~gaps)
            sample("y", dist.Normal(x + u[G]), obs=Y)

    loadings = np.c_[np.eye(N)[G], np.diag(gaps)]
    right = gaussian_marginal(Y - X * ~gaps, loadings, 1.0, G) + by_subject(normal(X) * ~gaps, G)
    assert_close(remarg.marginalize(model, ["u", "x"]).bind().marginal(), right)


def test_an_imputation_that_is_left_to_the_sampler_keeps_its_prior():
    def model():
        with plate("row", len(X)):
            x = sample("x", dist.Normal(), obs=np.where(SEEN, X, np.nan), obs_mask=SEEN)
            sample("y", dist.Normal(x + sample("u", dist.Normal())), obs=Y)

    fit = remarg.fit_map(remarg.marginalize(model, "u").bind())
    assert_close(fit.params["x_unobserved"][~SEEN], Y[~SEEN] / 3, 1e-3)


def clinics(prepare):
    def model(g, x, y):
        b = sample("b", dist.Normal().expand([3]))
        with plate("subject", g.max() + 1):
            u = sample("u", dist.Normal())
        sample("y", dist.Normal(u[g] + prepare(b, x, g)), obs=y)

    rng, marginal = np.random.default_rng(0), remarg.marginalize(model, "u")
    g = np.repeat(np.arange(8), 3)

    def table():
        columns = {"dose": rng.normal(size=24), "age": rng.integers(20, 30, 24)}
        columns["day"] = pd.Timestamp("2020") + pd.to_timedelta(rng.integers(99, size=24), "D")
        return pd.DataFrame(columns | {"arm": rng.choice(list("abc"), 24), "unused": 1})

    return [marginal.bind(g, table(), rng.normal(size=24)) for _ in range(2)]


STATISTICS = {
    "mean": lambda b, x, g: b[0] * (x.dose - x.dose.mean()),
    "largest": lambda b, x, g: b[0] * x.dose / x.dose.max(),
    "least integer": lambda b, x, g: b[0] * (x.age - x.age.min()),
    "first day": lambda b, x, g: b[0] * (x.day - x.day.min()).dt.days.to_numpy(),
    "in JAX": lambda b, x, g: jnp.std(b[0] * x.dose),
    "levels": lambda b, x, g: b[pd.factorize(x.arm)[0]],
}


@pytest.mark.parametrize("name", STATISTICS)
def test_parts_of_a_model_that_takes_a_statistic_are_refused(name):
    with pytest.raises(StructureError, match="'y' depends on a statistic of the rows"):
        remarg.combine(clinics(STATISTICS[name]))


def test_a_statistic_within_each_subject_is_the_same_in_parts():
    parts = clinics(lambda b, x, g: b[0] * x.dose.groupby(g).transform("mean") + b[1] * x.age)
    at = {"b": np.array([0.5, 0.1, 0])}
    assert_close(remarg.combine(parts).total(at), sum(part.total(at) for part in parts))


def test_a_prior_that_differs_between_parts_is_refused():
    def model(y):
        a = sample("a", dist.Normal(y.mean(), 5))
        sample("y", dist.Normal(sample("u", dist.Normal(a).expand([len(y)]))), obs=y)

    with pytest.raises(StructureError, match="The prior of 'a' differs"):
        remarg.combine([remarg.marginalize(model, "u").bind(y) for y in (X, X + 1)])


def test_a_test_of_a_slope_whose_sd_the_null_fixes_at_zero():
    rng = np.random.default_rng(1)
    t = np.arange(4.0) - 1.5
    y = rng.normal(size=(30, 1)) + 0.4 * rng.normal(size=(30, 1)) * t + rng.normal(size=(30, 4))

    def model():
        sd = jnp.stack([sample(name, dist.HalfNormal()) for name in ("level", "slope")])
        u = sd * sample("u", dist.Normal().expand([30, 2]).to_event(1))
        sample("y", dist.Normal(u[:, :1] + u[:, 1:] * t), obs=y)

    models = handlers.substitute(model, {"slope": 0.0}), model
    test = remarg.lr_test(*(remarg.fit_ml(remarg.marginalize(m, "u").bind()) for m in models))
    assert test.p_value == pytest.approx(stats.chi2.sf(test.statistic, 1) / 2)
