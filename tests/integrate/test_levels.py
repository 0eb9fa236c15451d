"""Nested and crossed effects, many effects per subject, and unbounded counts."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import oracles
import pytest
from numpy.testing import assert_allclose
from numpyro import plate, sample
from oracles import assert_close, by_subject, derivative, logit, normal, poisson
from scipy import integrate, linalg, special, stats

import remarg

SDS = {"outer_sd": 0.9, "inner_sd": 0.6}
SCHOOL_OF = np.array([1, 0, 1, 2, 0, 1])  # per class
CLASS = np.array([3, 0, 5, 1, 1, 4, 2, 0, 5, 2, 3, 0])  # per row, as are the rest
SCHOOL = SCHOOL_OF[CLASS]
# Persons 0 to 2 are crossed with items 0 and 1, and persons 3 and 4 with items 2 to 4.
PERSON = np.array([0, 0, 1, 1, 2, 2, 3, 3, 3, 4, 4, 4])
ITEM = np.array([0, 1, 0, 1, 0, 1, 2, 3, 4, 2, 3, 4])
BLOCK = (PERSON > 2).astype(int)
COUNT = np.array([0, 2, 1, 4, 3, 0, 1, 5, 0, 2, 1, 3])
SCORE = np.random.default_rng(0).normal(0, 1.5, 12)


def two_factors(family, outer, inner, y):
    outer_sd, inner_sd = (sample(name, dist.HalfNormal()) for name in SDS)
    with plate("outer", outer.max() + 1):
        u = sample("u", dist.Normal(0, outer_sd))
    with plate("inner", inner.max() + 1):
        v = sample("v", dist.Normal(0, inner_sd))
    sample("y", family(u[outer] + v[inner]), obs=y)


def bind_two(*data, **options):
    return remarg.marginalize(two_factors, ["u", "v"], **options).bind(*data)


def gaussian(eta):
    return dist.Normal(eta, 0.7)


def log_link(eta):
    return dist.Poisson(jnp.exp(eta))


def loadings(outer, inner, outer_sd, inner_sd):
    one_hot = [np.eye(index.max() + 1)[index] for index in (outer, inner)]
    return np.hstack([outer_sd * one_hot[0], inner_sd * one_hot[1]])


def assert_gradient(lik, oracle):
    gradient = jax.grad(lik.total)(SDS)
    for name, value in SDS.items():
        expected = derivative(lambda sd, name=name: oracle(**{**SDS, name: sd}).sum(), value)
        assert_close(gradient[name], expected, 1e-5)


def assert_moments(effect, mean, sd):
    assert_close(effect.mean, mean, 1e-4)
    assert_close(effect.sd, sd, 1e-4)


def test_twenty_gaussian_effects_per_subject():
    rng = np.random.default_rng(1)
    design, y = rng.normal(size=(3, 8, 20)), rng.normal(0, 3, (3, 8))

    def model():
        with plate("subject", 3):
            b = sample("b", dist.Normal(0, 0.5).expand([20]).to_event(1))
        sample("y", gaussian(jnp.einsum("srk,sk->sr", design, b)), obs=y)

    lik = remarg.marginalize(model, "b").bind()
    joint = y.ravel(), 0.5 * linalg.block_diag(*design), 0.7
    assert_close(lik.marginal(), oracles.gaussian_marginal(*joint, np.arange(24) // 8), 1e-9)
    assert_moments(
        lik.effects()["b"], *0.5 * np.reshape(oracles.gaussian_effects(*joint), (2, 3, 20))
    )


@pytest.mark.parametrize(
    ("outer", "inner", "subject"),
    [(SCHOOL, CLASS, SCHOOL), (PERSON, ITEM, BLOCK), (PERSON, np.arange(12) % 3, 0 * BLOCK)],
    ids=["nested", "crossed in two blocks", "crossed in one block"],
)
def test_gaussian_factors_match_the_multivariate_normal(outer, inner, subject):
    def oracle(**sds):
        return oracles.gaussian_marginal(SCORE, loadings(outer, inner, **sds), 0.7, subject)

    lik = bind_two(gaussian, outer, inner, SCORE)
    assert_close(lik.marginal(SDS), oracle(**SDS), 1e-9)
    assert_gradient(lik, oracle)

    standard = np.array(oracles.gaussian_effects(SCORE, loadings(outer, inner, **SDS), 0.7))
    effects, size = lik.effects(SDS), outer.max() + 1
    assert_moments(effects["u"], *SDS["outer_sd"] * standard[:, :size])
    assert_moments(effects["v"], *SDS["inner_sd"] * standard[:, size:])


def test_counts_apply_to_the_top_level():
    counts = np.array([2, 1, 3])
    lik = bind_two(gaussian, SCHOOL, CLASS, SCORE, counts=counts)
    schools = oracles.gaussian_marginal(SCORE, loadings(SCHOOL, CLASS, **SDS), 0.7, SCHOOL)
    assert_close(lik.total(SDS), counts @ schools)


def test_reml_matches_the_analysis_of_variance():
    y = np.array([[1.0, 3, 2], [4, 5, 7], [2, 2, 5], [6, 8, 8]])

    def model():
        beta = sample("beta", dist.Normal())
        between, within = (sample(name, dist.HalfNormal()) for name in ("between", "within"))
        with plate("subject", 4, dim=-2):
            sample("y", dist.Normal(beta + sample("b", dist.Normal(0, between)), within), obs=y)

    fit = remarg.fit_ml(remarg.marginalize(model, "b").bind(), reml="beta")
    within = y.var(1, ddof=1).mean()
    expected = [y.mean(), np.sqrt(y.mean(1).var(ddof=1) - within / 3), np.sqrt(within)]
    assert_close([fit.params[name] for name in ("beta", "between", "within")], expected, 3e-3)


Z = np.linspace(-7.5, 7.5, 101)
LOG_WEIGHT = normal(Z) + np.log(Z[1] - Z[0])


def nested_grid(outer_sd, inner_sd):
    """Log masses by (school's node, class's node, class) and by (school's node, school)."""
    eta = outer_sd * Z[:, None, None] + inner_sd * Z[:, None]
    classes = by_subject(poisson(COUNT, eta), CLASS) + LOG_WEIGHT[:, None]
    return classes, by_subject(special.logsumexp(classes, axis=1), SCHOOL_OF) + LOG_WEIGHT[:, None]


def nested_counts(**sds):
    return special.logsumexp(nested_grid(**sds)[1], axis=0)


def grid_moments(values, probs):
    mean = values @ probs
    return mean, np.sqrt(values**2 @ probs - mean**2)


def test_nested_poisson_effects():
    lik = bind_two(log_link, SCHOOL, CLASS, COUNT)
    assert_close(lik.marginal(SDS), nested_counts(**SDS))
    assert_gradient(lik, nested_counts)

    classes, schools = nested_grid(**SDS)
    school_probs = special.softmax(schools, axis=0)
    class_probs = (special.softmax(classes, axis=1) * school_probs[:, None, SCHOOL_OF]).sum(0)
    effects = lik.effects(SDS)
    assert_moments(effects["u"], *grid_moments(SDS["outer_sd"] * Z, school_probs))
    assert_moments(effects["v"], *grid_moments(SDS["inner_sd"] * Z, class_probs))


def test_inner_effect_centred_on_the_outer_one():
    def model():
        u = sample("u", dist.Normal(0, SDS["outer_sd"]).expand([3]))
        v = sample("v", dist.Normal(u[SCHOOL_OF], SDS["inner_sd"]))
        sample("y", log_link(v[CLASS]), obs=COUNT)

    assert_close(remarg.marginalize(model, ["v", "u"]).bind().marginal(), nested_counts(**SDS))


def test_class_per_visit_inside_an_effect_per_patient():
    y = np.random.default_rng(2).poisson([[1.0], [4.0]], (2, 40))  # 2 ** 40 joint states each

    def model():
        with plate("patient", 2, dim=-2):
            b = sample("b", dist.Normal())
            with plate("visit", 40, dim=-1):
                flare = sample("flare", dist.Bernoulli(logits=b - 1))
                sample("y", log_link(0.5 * b + 1.2 * flare), obs=y)

    def visits(b, flare):
        return logit(flare, b[..., None] - 1) + poisson(y, 0.5 * b[..., None] + 1.2 * flare)

    def patients(b):
        return np.logaddexp(visits(b, 0), visits(b, 1)).sum(-1) + normal(b)

    lik = remarg.marginalize(model, ["b", "flare"]).bind()
    assert_close(lik.marginal(), oracles.integral(patients))

    effects, grid = lik.effects(), np.linspace(-7, 7, 281)[:, None]
    flare_given_b = special.expit(visits(grid, 1) - visits(grid, 0))
    flare = (special.softmax(patients(grid), axis=0)[..., None] * flare_given_b).sum(0)
    assert_moments(effects["b"], *np.array(oracles.moments(patients))[..., None])
    assert_close(effects["flare"].probs[..., 1], flare, 1e-4)


def test_six_logistic_effects_against_monte_carlo():
    rng = np.random.default_rng(3)
    design, y = rng.normal(size=(2, 20, 6)), rng.integers(2, size=(2, 20))
    sds = np.array([1.0, 0.7, 0.5, 0.5, 0.4, 0.3])

    def model():
        with plate("subject", 2):
            b = sample("b", dist.Normal(0, sds).to_event(1))
        sample("y", dist.Bernoulli(logits=0.3 + (design * b[:, None]).sum(-1)), obs=y)

    runs = [oracles.logistic_monte_carlo(y[i], 0.3, design[i] * sds) for i in range(2)]
    expected, error = np.transpose(runs)
    assert error.max() < 3e-4
    lik = remarg.marginalize(model, "b").bind()
    value = lik.marginal()
    assert_close(value, expected, 1e-3 + 3 * error.max())
    assert np.array_equal(lik.marginal(), value)


def five_effects(law, prior):
    """Return a likelihood whose integral is a product of five, and its value."""
    successes = np.array([[0, 0, 4, 4, 1], [0, 2, 3, 4, 0]])

    def model():
        b = sample("b", law.expand([2, 5]).to_event(1))
        sample("y", dist.Binomial(4, logits=b), obs=successes)

    def alone(y):
        return integrate.quad(
            lambda b: stats.binom.pmf(y, 4, special.expit(b)) * prior.pdf(b), -200, 200
        )

    expected = np.log([[alone(y)[0] for y in row] for row in successes]).sum(axis=1)
    return remarg.marginalize(model, "b").bind(), expected


@pytest.mark.parametrize(
    ("law", "prior"),
    [(dist.Normal(0, 2), stats.norm(0, 2)), (dist.StudentT(8), stats.t(8))],
    ids=["skewed", "heavy tails"],
)
def test_five_effects_far_from_gaussian_against_a_product_of_integrals(law, prior):
    lik, expected = five_effects(law, prior)
    assert_close(lik.marginal(), expected, 1e-3)


def test_five_effects_with_tails_beyond_the_node_budget_are_refused():
    lik, _ = five_effects(dist.StudentT(5), stats.t(5))
    with pytest.raises(remarg.AccuracyError, match="node budget"):
        lik.marginal()


def test_a_fit_of_four_effects_against_a_product_of_integrals():
    rng = np.random.default_rng(4)
    y = rng.binomial(6, special.expit(rng.normal(0.3, 0.8, (30, 4))))

    def model():
        mean, sd = sample("mean", dist.Normal()), sample("sd", dist.HalfNormal())
        b = sample("b", dist.Normal(mean, sd).expand(y.shape).to_event(1))
        sample("y", dist.Binomial(6, logits=b), obs=y)

    def total(at):
        return oracles.integral(lambda b: normal(b, *at) + logit(np.arange(7), b, 6))[y].sum()

    def slopes(f):
        return lambda at: np.array([derivative(lambda t, e=e: f(at + t * e), 0) for e in np.eye(2)])

    fit = remarg.fit_ml(remarg.marginalize(model, "b").bind())
    found = np.array([fit.params["mean"], fit.params["sd"]])
    covariance = np.linalg.inv(-slopes(slopes(total))(found))
    errors = np.sqrt(np.diag(covariance))
    assert_close(covariance @ slopes(total)(found) / errors, np.zeros(2), 0.01)
    assert_allclose([fit.se["mean"], fit.se["sd"]], errors, rtol=0.01)


ABUNDANCE = {
    "poisson": (dist.Poisson, stats.poisson.logpmf),
    "negative binomial": (
        lambda mean: dist.NegativeBinomial2(mean, 1.5),
        lambda n, mean: stats.nbinom.logpmf(n, 1.5, 1.5 / (1.5 + mean)),
    ),
}


@pytest.mark.parametrize("name", ABUNDANCE)
def test_n_mixture_matches_a_direct_sum(name):
    prior, log_pmf = ABUNDANCE[name]
    area = np.array([1.0, 1.0, 1.0, 100.0])
    y = np.array([[0, 0, 0], [1, 3, 2], [14, 9, 11], [85, 102, 96]])

    def model():
        density, detection = sample("density", dist.HalfNormal()), sample("p", dist.Uniform())
        with plate("site", 4):
            animals = sample("animals", prior(density * area))
        sample("y", dist.Binomial(animals[:, None], detection), obs=jnp.asarray(y))

    n = np.arange(3000)

    def terms(density):
        seen = stats.binom.logpmf(y, n[:, None, None], 0.3).sum(-1)
        return log_pmf(n[:, None], density * area) + seen

    lik, params = remarg.marginalize(model, "animals").bind(), {"density": 3.0, "p": 0.3}
    assert_close(lik.marginal(params), special.logsumexp(terms(3.0), axis=0))
    slope = derivative(lambda density: special.logsumexp(terms(density), axis=0).sum(), 3.0)
    assert_allclose(jax.grad(lik.total)(params)["density"], slope, rtol=1e-5)
    mean, sd = grid_moments(n, special.softmax(terms(3.0), axis=0))
    assert_moments(lik.effects(params)["animals"], mean, sd)


def test_crossed_logistic_effects_by_the_joint_laplace_approximation():
    y = COUNT % 2

    def oracle(**sds):
        design = loadings(PERSON, ITEM, **sds)
        mode, curvature = oracles.logistic_mode(y, 0.0, design)
        return logit(y, design @ mode).sum() - (mode @ mode + np.linalg.slogdet(curvature)[1]) / 2

    lik = bind_two(dist.BernoulliLogits, PERSON, ITEM, y, rule=remarg.Laplace())
    assert lik.marginal(SDS).shape == (2,)
    assert_close(lik.total(SDS), oracle(**SDS))
    assert_gradient(lik, oracle)
    mode, _ = oracles.logistic_mode(y, 0.0, loadings(PERSON, ITEM, **SDS))
    assert_close(lik.effects(SDS)["u"].mode, SDS["outer_sd"] * mode[:5], 1e-5)


@pytest.mark.parametrize("couple", [lambda u: u - u.mean(), jnp.cumsum], ids=["centred", "walk"])
def test_coupling_within_one_factor_is_still_refused(couple):
    def model():
        u, v = sample("u", dist.Normal().expand([3])), sample("v", dist.Normal().expand([6]))
        sample("score", gaussian(couple(u)[SCHOOL] + v[CLASS]), obs=SCORE)

    with pytest.raises(remarg.StructureError, match="score"):
        remarg.marginalize(model, ["u", "v"]).bind()
