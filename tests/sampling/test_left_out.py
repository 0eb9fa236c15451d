"""`loo` against the closed-form density of a subject given the others."""

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import plate, sample
from scipy import special, stats

import remarg
from remarg import StructureError
from remarg.sampling.left_out import bridge

pytestmark = pytest.mark.filterwarnings("ignore:Estimated shape parameter")

# The third subject has most of the covariate. The last has none, so its likelihood is constant.
G = np.repeat(np.arange(5), 2)
X = np.array([0.3, -0.2, 0.1, 0.4, 9.0, -7.0, -0.5, 0.2, 0.0, 0.0])
Y = np.array([0.9, -0.4, 1.3, 1.8, -29.0, 24.0, -2.1, 0.3, 0.6, 1.0])
LABELS = np.array(["d", "b", "e", "a", "c"])


def model(g, x, y, spread=2.0):
    b = sample("b", dist.Normal(0, spread))
    with plate("subject", g.max() + 1):
        u = sample("u", dist.Normal())
    sample("y", dist.Normal(b * x + u[g], 1), obs=y)


def log_evidence(people):
    """Return the density of these subjects' outcomes, with the slope integrated out too."""
    rows = np.concatenate([np.flatnonzero(i == G) for i in people])
    within = np.kron(np.eye(len(people)), np.ones((2, 2))) + np.eye(len(rows))
    return stats.multivariate_normal.logpdf(Y[rows], cov=within + 4 * np.outer(X[rows], X[rows]))


def exact(people):
    whole = log_evidence(people)
    return np.array([whole - log_evidence(np.delete(people, i)) for i in range(len(people))])


def totals(result):
    return [result.elpd, result.p, result.se]


@pytest.fixture(scope="module")
def lik():
    return remarg.marginalize(model, "u", coords={"subject": LABELS}).bind(G, X, Y)


@pytest.fixture(scope="module")
def idata(lik):
    return remarg.nuts(lik, seed=0)


def test_the_bridge_gives_a_ratio_of_normal_constants_and_its_error():
    rng, shift = np.random.default_rng(0), 3.0  # q1 / q0 = exp(shift x), so Z1 / Z0 = exp(4.5)
    found = [
        bridge(*(shift * rng.normal(m, 1, n) for m, n in [(0, 200), (shift, 800)]))
        for _ in range(200)
    ]
    ratios, variances = np.transpose(found)
    assert ratios.mean() == pytest.approx(shift**2 / 2, abs=4 * stats.sem(ratios))
    assert ratios.std() == pytest.approx(np.sqrt(variances.mean()), rel=0.2)


def test_refits_match_the_closed_form_and_compile_nothing(lik, idata):
    compiled, before = [], idata.log_likelihood["marginal"].to_numpy().copy()

    def listener(event, *_, **__):
        compiled.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        result = remarg.loo(lik, idata, seed=0)
        assert compiled == []
        jax.jit(lambda x: x + 1)(1.0)
        assert compiled  # so the listener does hear
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    expected = exact(np.arange(5))[np.argsort(LABELS)]
    assert list(result.elpd_i["subject"].values) == list("abcde")
    assert_allclose(result.elpd_i[:4], expected[:4], atol=0.01)
    assert_allclose(result.elpd_i[4], expected[4], atol=0.3)
    assert_array_equal(result.pareto_k.sel(subject=["c", "e"]), 0)
    assert not result.warning
    assert totals(result)[0] == pytest.approx(result.elpd_i.sum().item())
    assert_array_equal(idata.log_likelihood["marginal"], before)
    assert "elpd_loo" in str(result)


def test_what_cannot_be_left_out_is_refused(lik, idata):
    marginal = remarg.marginalize(model, "u")
    for other in (marginal.bind(G, X, Y + 1), marginal.bind(G, X, Y, spread=3.0)):
        with pytest.raises(StructureError, match="another model or other data"):
            remarg.loo(other, idata, seed=0)
    weighted = remarg.marginalize(model, "u", weights=np.arange(5) + 0.5).bind(G, X, Y)
    with pytest.raises(StructureError, match="`weights`"):
        remarg.loo(weighted, idata, seed=0)
    with pytest.raises(StructureError, match="per_subject=True"):
        remarg.loo(lik, {}, seed=0)
    with pytest.raises(StructureError, match="needs 100 draws"):
        remarg.loo(lik, idata.isel(draw=slice(10)), seed=0)


@pytest.mark.slow
def test_with_no_high_k_it_is_arviz_s_result_and_codings_pair_up():
    results, x = [], np.tile([1.0, -0.5], 5)
    for code in (np.arange(5), np.array([3, 0, 4, 2, 1])):
        labels = LABELS[np.argsort(code)]
        lik = remarg.marginalize(model, "u", coords={"subject": labels}).bind(code[G], x, X / 9)
        idata = remarg.nuts(lik, seed=0)
        results.append(remarg.loo(lik, idata, seed=0))
        assert_allclose(totals(results[-1]), totals(az.loo(idata, pointwise=True)))
    assert az.compare(dict(zip("ab", results, strict=True)))["dse"].max() < 0.05


@pytest.mark.slow
def test_one_person_is_left_out_of_counts_in_parts():
    def part(subjects, counts):
        rows = np.isin(G, subjects)
        marginal = remarg.marginalize(model, "u", counts=counts)
        return marginal.bind(G[rows] - subjects[0], X[rows], Y[rows])

    lik = remarg.combine([part([0, 1], [3, 0]), part([2, 3, 4], [1, 2, 1])])
    idata = remarg.nuts(lik, seed=0)
    result = remarg.loo(lik, idata, seed=0)
    assert_allclose(result.elpd_i, exact(np.array([0, 0, 0, 2, 3, 3, 4])), atol=0.3)
    assert result.pareto_k[3] == 0


@pytest.mark.slow
def test_an_outlier_that_sets_the_variance_matches_a_grid():
    y = np.array([0.1, -0.2, 0.15, 0.0, -0.1, 0.05, 0.2, -0.15, 9.0])

    def studies():
        mu, tau = sample("mu", dist.Normal(0, 1)), sample("tau", dist.HalfNormal(1))
        with plate("study", len(y)):
            sample("y", dist.Normal(sample("u", dist.Normal(mu, tau)), 0.2), obs=y)

    mu, tau = np.meshgrid(np.linspace(-5, 5, 501), np.arange(0.005, 8, 0.01))
    each = stats.norm.logpdf(y[:, None], mu.ravel(), np.hypot(tau.ravel(), 0.2))
    joint = each.sum(0) - (mu**2 + tau**2).ravel() / 2
    expected = special.logsumexp(joint) - special.logsumexp(joint - each, 1)
    lik = remarg.marginalize(studies, "u").bind()
    result = remarg.loo(lik, remarg.nuts(lik, seed=0), seed=0)
    assert_allclose(result.elpd_i, expected, atol=0.3)
    assert not result.warning


@pytest.mark.parametrize(
    ("slope", "message"),
    [
        (lambda: sample("b", dist.ImproperUniform(dist.constraints.real, (), ())), "'b'.*improper"),
        (lambda: sample("b", dist.Normal().mask(False)), "'b'.*improper"),
        (
            lambda: [b := sample("b", dist.Normal()), numpyro.factor("ridge", -(b**2))][0],
            "'ridge'.*factor",
        ),
    ],
)
def test_a_prior_that_cannot_be_drawn_is_refused(slope, message):
    def flat():
        sample("y", dist.Normal(slope() * X + sample("u", dist.Normal().expand([5]))[G]), obs=Y)

    with pytest.raises(StructureError, match=message):
        remarg.nuts(remarg.marginalize(flat, "u").bind(), seed=0, prior=True)
