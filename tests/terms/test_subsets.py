"""Cutting the table by subject: subsets, identical subjects, hard subjects and shared sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import oracles
import pytest
from numpy.testing import assert_allclose
from numpyro import factor, handlers, plate, sample
from oracles import assert_close, by_subject, derivative, logit

import remarg
from remarg.likelihood.marginal import evaluate
from remarg.terms import identical, sizes
from remarg.terms.row_sets import row_sets
from remarg.terms.subsets import take

RNG = np.random.default_rng(0)
SUBJECTS = 9
G = RNG.permutation(np.repeat([0, 1, 2, 3, 5, 6, 7, 8], [1, 2, 3, 4, 5, 6, 7, 8]))  # 4 has no rows
X, Y = RNG.normal(size=(len(G), 2)), RNG.poisson(1.5, len(G))
WIDE, AGE = RNG.poisson(2, (4, SUBJECTS)), RNG.normal(size=SUBJECTS)
VISIT = RNG.integers(len(G), size=50)


def effect(name="u", shape=()):
    return sample(name, dist.Normal(0, 0.7).expand([SUBJECTS, *shape]))


def counts(eta, y=Y):
    sample("y", dist.Poisson(jnp.exp(eta)), obs=y)


def slopes(beta):
    with plate("subject", SUBJECTS):
        u = sample("u", dist.MultivariateNormal(jnp.zeros(2), beta * jnp.eye(2) + 0.1))
    counts(u[G, 0] + u[G, 1] * X[:, 0])


def classes(beta):
    kind = sample("kind", dist.Bernoulli(0.3).expand([SUBJECTS]))
    counts((effect()[:, None] * beta * np.array([1, -1]))[G, kind[G]])


def masked(beta):
    u = effect()
    with handlers.mask(mask=X[:, 1] > -0.5):
        counts(beta * X[:, 0] + u[G])


def hurdle(beta):
    rate = jnp.exp(beta + effect()[G])
    factor("y", jnp.where(Y == 0, -beta, dist.Poisson(rate).log_prob(Y)))


def nested(beta):
    school = sample("school", dist.Normal(0, beta).expand([5]))
    counts(school[G // 2] + effect()[G])


CUT = {
    "a design matrix": lambda beta: counts(X @ (beta * np.array([1, -1])) + effect()[G]),
    "a covariate of the subject": lambda beta: counts((beta * AGE + effect())[G]),
    "subjects in columns": lambda beta: counts(beta * np.arange(4)[:, None] + effect(), WIDE),
    "rows that share a visit": lambda beta: counts((beta + effect()[G])[VISIT], Y[VISIT]),
    "a summed factor": lambda beta: factor("y", -jnp.sum((Y - beta * effect()[G]) ** 4) / 50),
    "slopes": slopes,
    "an index that is partly an effect": classes,
    "masked rows": masked,
    "rows that no effect reaches": hurdle,
    "nested": nested,
}
UNCUT = {
    "a scan": lambda beta: counts(beta * jax.lax.map(jnp.tanh, effect())[G]),
    "a merging reshape": lambda beta: counts((beta * WIDE / 4 + effect()).ravel(), WIDE.ravel()),
    "a sum over rows": lambda beta: counts(
        jax.ops.segment_sum(beta * X[:, 0] * effect()[G], G, SUBJECTS), WIDE[0]
    ),
}


def integrals(outcome):
    def model():
        outcome(sample("beta", dist.HalfNormal()))

    sites = handlers.trace(handlers.seed(model, 0)).get_trace()
    effects = [name for name in sites if name in ("u", "kind", "school")]
    return remarg.marginalize(model, effects).bind().parts[0].integrals


@pytest.mark.parametrize("name", CUT)
def test_a_subset_has_the_likelihoods_of_its_subjects(name):
    own, params, chosen = integrals(CUT[name]), {"beta": np.array(0.4)}, np.array([1, 2, 4])
    whole = own.marginal_on(own.table, np.ones(own.table.subjects))
    table = take(row_sets(own.table, own.terms), chosen, sizes.doubled)
    found = evaluate(own.marginal_on(table, np.ones(3)), params, own.rule)[0].value
    assert_close(found[:3], evaluate(whole, params, own.rule)[0].value[chosen], 2e-6)
    assert_close(found[3:], np.zeros(len(found) - 3), 2e-6)


@pytest.mark.parametrize("name", UNCUT)
def test_a_step_along_the_subjects_is_not_cut(name):
    own = integrals(UNCUT[name])
    assert row_sets(own.table, own.terms) is None


def binary(g, x, y, scale):
    beta, sd = sample("beta", dist.Normal()), sample("sd", dist.HalfNormal())
    u = sample("u", dist.Normal(0, sd * scale))
    sample("y", dist.Bernoulli(logits=beta * x + u[g]), obs=y)


def panel(subjects, covariate, seed=1):
    """Four shuffled binary rows for each subject."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(4 * subjects)
    g, x = np.repeat(np.arange(subjects), 4)[order], covariate(rng, 4 * subjects)[order]
    return {"g": g, "x": x, "y": rng.integers(2, size=len(g)), "scale": np.ones(subjects)}


def visits(rng, rows):
    return np.arange(rows) % 4.0


def exact(data, subjects, beta=0.3, sd=1.2):
    """Return some subjects' log likelihoods, on a dense grid."""
    rows = np.isin(data["g"], subjects)
    g, scale = np.searchsorted(subjects, data["g"][rows]), data["scale"][subjects]
    x, y = data["x"][rows], data["y"][rows]
    return oracles.expectation(lambda z: by_subject(logit(y, beta * x + sd * scale[g] * z), g))


PARAMS = {"beta": 0.3, "sd": 1.2}
SOME = np.arange(0, 3000, 97)


def test_identical_subjects_are_integrated_once_and_reported_one_by_one():
    data, weights = panel(3000, visits), np.linspace(0, 2, 3000)
    data["scale"][97] = 2.0
    lik = remarg.marginalize(binary, "u", weights=weights).bind(**data)
    assert len(lik.parts[0].integrals.marginal.multipliers) == 32  # 17 kinds, padded
    values = lik.marginal(PARAMS)
    assert_close(values[SOME], exact(data, SOME))
    assert_allclose(lik.total(PARAMS), weights @ values)
    assert_close(jax.jit(lik.marginal)(PARAMS), values)
    slope = derivative(lambda beta: lik.total(PARAMS | {"beta": beta}), 0.3)
    assert_allclose(jax.grad(lik.total)(PARAMS)["beta"], slope, rtol=1e-6)


def test_kinds_are_exactly_the_distinct_sets_of_rows():
    data = panel(3000, lambda rng, rows: rng.integers(3, size=rows))
    data["g"][:200] = data["g"][200:400]  # so the subjects are of unequal size
    own = remarg.marginalize(binary, "u").bind(**data).parts[0].integrals
    kinds = identical.kinds(row_sets(own.table, own.terms))
    tallies = np.zeros((3000, 6))
    np.add.at(tallies, (data["g"], 2 * data["x"] + data["y"]), 1)
    expected = np.unique(tallies, axis=0, return_inverse=True)[1]
    assert len(set(zip(kinds, expected, strict=True))) == len(set(kinds)) == len(set(expected))


def test_a_fit_of_merged_subjects_is_that_of_their_counts():
    data = panel(3000, visits)
    data["y"] = data["y"] * (data["g"] % 3 > 0)
    patterns = np.bincount(np.bincount(data["g"], data["y"] * 2 ** data["x"]).astype(int))
    g, x = np.divmod(np.arange(64), 4)
    short = remarg.marginalize(binary, "u", counts=patterns).bind(g, x, g >> x & 1, np.ones(16))
    long = remarg.marginalize(binary, "u").bind(**data)
    ours, theirs = (remarg.fit_ml(lik, robust=True) for lik in (long, short))
    assert_allclose(ours.summary(), theirs.summary(), atol=1e-4)


def test_hard_subjects_get_a_pass_of_their_own():
    data = panel(3000, lambda rng, rows: rng.normal(size=rows))
    data["scale"][SOME[:3]], data["y"][np.isin(data["g"], SOME[:2])] = 30, 0
    lik = remarg.marginalize(binary, "u").bind(**data)
    own, passes = lik.parts[0].integrals, []

    def counted(marginal, *_):
        passes.append(len(marginal.multipliers))
        return evaluate(marginal, lik.parts[0].params(PARAMS), own.rule)

    own.run(counted, True, None)
    assert len(passes) == 2 and passes[1] < 100
    values = lik.marginal(PARAMS)
    assert_close(values[SOME], exact(data, SOME))
    assert_allclose(lik.total(PARAMS), values.sum())
    fit = remarg.fit_map(lik)
    assert_close(fit.log_likelihood, lik.total(fit.params), 1e-3)
    slope = jax.grad(lik.total)(fit.params)
    assert all(abs(slope[name] - fit.params[name]) * fit.se[name] < 0.01 for name in PARAMS)


def test_data_of_like_size_share_their_compiled_code(caplog):
    def fit(subjects):
        data = panel(subjects, lambda rng, rows: rng.normal(size=rows))
        data["y"] = data["y"] * (data["g"] % 3 > 0)
        return remarg.fit_ml(remarg.marginalize(binary, "u").bind(**data))

    fit(97)
    with jax.log_compiles():
        fits = [fit(subjects) for subjects in (99, 104, 110)]
    assert [record for record in caplog.records if "Compiling" in record.message] == []
    assert len({fit.log_likelihood for fit in fits}) == 3
