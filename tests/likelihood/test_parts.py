"""Data in parts, and the padding that lets parts of unequal size share compiled code."""

import clinics
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import oracles
import pytest
from numpy.testing import assert_allclose
from numpyro import plate, sample
from oracles import assert_close

import remarg

PARAMS = {"beta": np.array([-0.3, 0.9]), "sigma": 1.4}


@pytest.fixture(scope="module")
def liks():
    return clinics.in_parts(), clinics.pooled()


@pytest.mark.slow
def test_likelihoods_and_effects_are_those_of_the_pooled_data(liks):
    split, pooled = liks
    assert split.subjects.equals(pooled.subjects)
    assert_allclose(split.compare(PARAMS).iloc[:, :-1], pooled.compare(PARAMS).iloc[:, :-1], 1e-6)
    ours, theirs = (vars(lik.effects(PARAMS)["u"]) for lik in liks)
    for summary in ("mean", "sd", "mode"):
        assert_close(ours[summary], theirs[summary], 1e-5)
    assert split.check(PARAMS).ok


@pytest.mark.parametrize("fitter", [remarg.fit_ml, remarg.fit_map])
def test_fits_are_those_of_the_pooled_data(liks, fitter):
    ours, theirs = map(fitter, liks)
    assert_allclose(ours.summary(), theirs.summary(), atol=1e-6)
    assert_close(ours.bic, theirs.bic)


def test_nuts_gives_every_subject_its_effect_and_likelihood(liks):
    split, pooled = liks
    idata = remarg.nuts(split, seed=0, num_chains=2, num_samples=300, progress_bar=False)
    posterior, fit = idata.posterior, remarg.fit_map(pooled)
    assert list(posterior["u"]["patient"].values) == list(pooled.subjects)
    assert_close(posterior["beta"].mean(["chain", "draw"]).values, fit.params["beta"], 0.06)
    draw = {name: posterior[name].values[1, 7] for name in PARAMS}
    assert_close(idata.log_likelihood["marginal"].values[1, 7], pooled.marginal(draw), 1e-3)
    effect = pooled.effects(fit.params)["u"]
    assert np.abs((posterior["u"].values.mean(axis=(0, 1)) - effect.mean) / effect.sd).max() < 0.4


@pytest.mark.slow
def test_compilations_do_not_grow_with_the_number_of_parts(caplog):
    def compilations(sizes):
        caplog.clear()
        lik = remarg.combine([clinics.MARGINAL.bind(**clinics.clinic(n, n)) for n in sizes])
        with jax.log_compiles():
            lik.effects(remarg.fit_ml(lik).params)
        return sum(record.message.startswith("Compiling") for record in caplog.records)

    assert 0 < compilations(range(1000, 1400, 20)) <= compilations([1500, 1600])


def long(index, x, y, size):
    sigma = sample("sigma", dist.HalfNormal())
    with plate("subject", size):
        b = sample("b", dist.MultivariateNormal(jnp.zeros(2), sigma * jnp.eye(2) + 0.1))
    sample("y", dist.Poisson(jnp.exp(b[index, 0] + b[index, 1] * x)), obs=y)


def wide(index, x, y, size):
    sigma = sample("sigma", dist.HalfNormal())
    with plate("subject", size, dim=-2):
        kind = sample("kind", dist.Bernoulli(0.3))
        b = sample("b", dist.Normal(kind, sigma))
        sample(
            "y", dist.Normal(b + x[: 3 * size].reshape(size, 3)), obs=y[: 3 * size].reshape(-1, 3)
        )


def nested(index, x, y, size):
    sigma = sample("sigma", dist.HalfNormal())
    with plate("school", (size + 1) // 2):
        u = sample("u", dist.Normal(0, sigma))
    with plate("subject", size):
        b = sample("b", dist.Normal(0, 0.5))
    sample("y", dist.Poisson(jnp.exp(u[index // 2] + b[index])), obs=y)


def awkward(index, x, y, size):
    """A scan over the subjects, and an outcome that no effect reaches."""
    sigma = sample("sigma", dist.HalfNormal())
    b = sample("b", dist.Normal(0, sigma).expand([size]))
    bent = jax.lax.map(jnp.tanh, b)
    sample("y", dist.Poisson(jnp.exp(bent[index] + sigma * x)), obs=y)
    sample("x", dist.Normal(0, sigma), obs=x)


@pytest.mark.parametrize(
    ("model", "effects"), [(long, "b"), (wide, ["kind", "b"]), (nested, ["u", "b"]), (awkward, "b")]
)
def test_padding_changes_no_value_and_no_gradient(model, effects):
    rng, parts = np.random.default_rng(0), []
    for size, rows in [(5, 17), (8, 25)]:
        index = rng.permutation(np.arange(rows) % size)
        data = index, rng.normal(size=rows), rng.poisson(2, rows), size
        parts.append(remarg.marginalize(model, effects).bind(*data))
    lik, params = remarg.combine(parts), {"sigma": 0.8}
    assert_close(lik.marginal(params), np.concatenate([p.marginal(params) for p in parts]), 2e-6)
    slope = oracles.derivative(lambda sigma: sum(p.total({"sigma": sigma}) for p in parts), 0.8)
    assert_close(jax.grad(lik.total)(params)["sigma"], slope, 1e-4)


def test_a_long_odd_table_is_padded_without_a_trace():
    y = np.random.default_rng(0).normal(size=(10_001, 3))

    def model():
        with plate("subject", len(y), dim=-2):
            sample("y", dist.Normal(sample("b", dist.Normal(0, 2))), obs=y)

    lik = remarg.marginalize(model, "b").bind()
    exact = dist.MultivariateNormal(0.0, np.eye(3) + 4).log_prob(y)
    assert_close(lik.marginal(), exact, 1e-9)
    assert_close(lik.total(), exact.sum(), 1e-7)
    assert_close(lik.effects()["b"].mean, 4 / 13 * y.sum(axis=1, keepdims=True), 1e-9)


def test_a_subject_in_two_parts_is_refused():
    with pytest.raises(remarg.StructureError, match=r"Subject 1-0 is in parts \[1, 2\]"):
        clinics.in_parts([0, 1, 1])


def test_parts_that_disagree_on_a_shape_are_refused():
    def model(level):
        means = sample("means", dist.Normal().expand([level.max() + 1]))
        sample("y", dist.Normal(means[level] + sample("b", dist.Normal())), obs=np.ones(len(level)))

    parts = [remarg.marginalize(model, "b").bind(np.arange(levels)) for levels in (3, 2)]
    with pytest.raises(
        remarg.StructureError, match=r"'means' has shape \(3,\) in part 0 but \(2,\)"
    ):
        remarg.combine(parts)


def test_too_many_parts_that_cannot_be_padded_are_refused():
    marginal = remarg.marginalize(awkward, "b")
    parts = [marginal.bind(np.arange(n), np.zeros(n), np.ones(n), n) for n in range(3, 40)]
    with pytest.raises(remarg.StructureError, match="separate compilations"):
        remarg.combine(parts)
