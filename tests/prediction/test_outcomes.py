"""Every univariate distribution of numpyro, and the usual links, as the outcome.

Many outcomes share a model, each with two subjects of its own, to save compilations. The oracle
integrates numpyro's own density on a grid: what is under test is the integral, not the density.
"""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.nn import sigmoid, softmax, softplus
from jax.numpy import exp
from jax.scipy.special import erf, log_ndtr, ndtr
from numpyro import plate, sample
from numpyro.distributions.transforms import AffineTransform
from numpyro.distributions.truncated import TruncatedPolyaGamma
from oracles import apply_rule, by_subject, lattice, normal

import remarg

OWNER = np.array([0, 1, 0])
REAL, POSITIVE, UNIT = np.array([-0.7, 0.4, 1.3]), np.array([0.6, 1.1, 1.9]), np.r_[0.2, 0.5, 0.9]
COUNT, BINARY, WITH_ZERO = np.array([0, 2, 1]), np.array([0, 1, 1]), np.array([0.0, 0.7, 1.6])
INTERVALS = np.column_stack([REAL, REAL + 1])
NEVER = np.zeros(3, dtype=bool)


def three(b):
    return b[..., None] * np.array([-1.0, 0.0, 1.0])


def coin():
    return dist.Categorical(jnp.array([0.4, 0.6]))


# Each entry maps a class to (the observed values, the distribution given the effect). The effect
# enters where the density is smooth in it.
ON_THE_LINE = {
    "AsymmetricLaplace": (REAL, lambda b: dist.AsymmetricLaplace(0, exp(b), 0.7)),
    "AsymmetricLaplaceQuantile": (REAL, lambda b: dist.AsymmetricLaplaceQuantile(0, exp(b), 0.3)),
    "Cauchy": (REAL, lambda b: dist.Cauchy(b, 1)),
    "Delta": (REAL, lambda b: dist.Delta(REAL, log_density=-exp(b))),
    "Gumbel": (REAL, lambda b: dist.Gumbel(b, 1)),
    "Laplace": (REAL, lambda b: dist.Laplace(0, exp(b))),
    "Logistic": (REAL, lambda b: dist.Logistic(b, 1)),
    "Normal": (REAL, lambda b: dist.Normal(b, exp(b))),
    "SoftLaplace": (REAL, lambda b: dist.SoftLaplace(b, 1)),
    "StudentT": (REAL, lambda b: dist.StudentT(2 + exp(b), b, 1)),
    "VonMises": (REAL, lambda b: dist.VonMises(b, exp(b))),
    "Beta": (UNIT, lambda b: dist.Beta(exp(b), 2)),
    "BetaProportion": (UNIT, lambda b: dist.BetaProportion(sigmoid(b), 4)),
    "Kumaraswamy": (UNIT, lambda b: dist.Kumaraswamy(2, exp(b))),
    "LogUniform": (UNIT, lambda b: dist.LogUniform(0.1, 2 + exp(b))),
    "RelaxedBernoulliLogits": (UNIT, lambda b: dist.RelaxedBernoulliLogits(0.7, b)),
    "Uniform": (UNIT, lambda b: dist.Uniform(0, 1 + exp(b))),
}
ON_THE_HALF_LINE = {
    "Chi2": (POSITIVE, lambda b: dist.Chi2(2 * exp(b))),
    "Dagum": (POSITIVE, lambda b: dist.Dagum(1.5, 2, exp(b))),
    "Exponential": (POSITIVE, lambda b: dist.Exponential(exp(b))),
    "FoldedDistribution": (POSITIVE, lambda b: dist.FoldedDistribution(dist.Normal(b, 1))),
    "Gamma": (POSITIVE, lambda b: dist.Gamma(2 * exp(b), 2)),
    "Gompertz": (POSITIVE, lambda b: dist.Gompertz(exp(b), 0.5)),
    "HalfCauchy": (POSITIVE, lambda b: dist.HalfCauchy(exp(b))),
    "HalfNormal": (POSITIVE, lambda b: dist.HalfNormal(exp(b))),
    "InverseGamma": (POSITIVE, lambda b: dist.InverseGamma(3, exp(b))),
    "Levy": (POSITIVE, lambda b: dist.Levy(0.1, exp(b))),
    "LogNormal": (POSITIVE, lambda b: dist.LogNormal(b, 1)),
    "Pareto": (POSITIVE, lambda b: dist.Pareto(0.5, exp(b))),
    "Weibull": (POSITIVE, lambda b: dist.Weibull(exp(b), 1.5)),
    "TransformedDistribution": (
        UNIT,
        lambda b: dist.TransformedDistribution(
            TruncatedPolyaGamma((3,)), AffineTransform(0, 1 + sigmoid(b))
        ),
    ),
}
DISCRETE = {
    "BernoulliLogits": (BINARY, lambda b: dist.Bernoulli(logits=b)),
    "BernoulliProbs": (BINARY, lambda b: dist.Bernoulli(sigmoid(b))),
    "BetaBinomial": (COUNT, lambda b: dist.BetaBinomial(exp(b), 2, 4)),
    "BetaNegativeBinomial": (COUNT, lambda b: dist.BetaNegativeBinomial(exp(b), 2, 1.5)),
    "BinomialLogits": (COUNT, lambda b: dist.Binomial(4, logits=b)),
    "BinomialProbs": (COUNT, lambda b: dist.Binomial(4, sigmoid(b))),
    "CategoricalLogits": (COUNT, lambda b: dist.Categorical(logits=three(b))),
    "CategoricalProbs": (COUNT, lambda b: dist.Categorical(softmax(three(b)))),
    "DiscreteUniform": (COUNT, lambda b: dist.DiscreteUniform(0, 4 + (b > 50))),
    "GammaPoisson": (COUNT, lambda b: dist.GammaPoisson(2, exp(b))),
    "GeometricLogits": (COUNT, lambda b: dist.Geometric(logits=b)),
    "GeometricProbs": (COUNT, lambda b: dist.Geometric(sigmoid(b))),
    "NegativeBinomial2": (COUNT, lambda b: dist.NegativeBinomial2(exp(b), 2)),
    "NegativeBinomialLogits": (COUNT, lambda b: dist.NegativeBinomialLogits(2, b)),
    "NegativeBinomialProbs": (COUNT, lambda b: dist.NegativeBinomialProbs(2, sigmoid(b))),
    "OrderedLogistic": (COUNT, lambda b: dist.OrderedLogistic(b, jnp.array([-1.0, 1.0]))),
    "Poisson": (COUNT, lambda b: dist.Poisson(exp(b))),
}
MIXED = {
    "HurdleGamma": (WITH_ZERO, lambda b: dist.HurdleGamma(sigmoid(b), 2.0, exp(b))),
    "HurdleLogNormal": (WITH_ZERO, lambda b: dist.HurdleLogNormal(sigmoid(b), b, 1.0)),
    "HurdleLogits": (COUNT, lambda b: dist.HurdleLogits(dist.Poisson(exp(b)), b)),
    "HurdlePoisson": (COUNT, lambda b: dist.HurdlePoisson(0.3, exp(b))),
    "HurdleProbs": (COUNT, lambda b: dist.HurdleNegativeBinomial2(0.3, exp(b), 2.0)),
    "MixtureGeneral": (
        REAL,
        lambda b: dist.MixtureGeneral(coin(), [dist.Normal(b, 1), dist.Cauchy(-b, 2)]),
    ),
    "MixtureSameFamily": (
        REAL,
        lambda b: dist.MixtureSameFamily(coin(), dist.Normal(three(b)[..., :2], 1)),
    ),
    "ZeroInflatedLogits": (
        COUNT,
        lambda b: dist.ZeroInflatedNegativeBinomial2(exp(b), 2.0, gate_logits=b),
    ),
    "ZeroInflatedPoisson": (COUNT, lambda b: dist.ZeroInflatedPoisson(0.3, exp(b))),
    "ZeroInflatedProbs": (
        COUNT,
        lambda b: dist.ZeroInflatedDistribution(dist.Poisson(exp(b)), gate=sigmoid(b)),
    ),
}
CUT_OFF = {
    "DoublyTruncatedPowerLaw": (
        POSITIVE,
        lambda b: dist.DoublyTruncatedPowerLaw(-1.5 - sigmoid(b), 0.5, 3.0),
    ),
    "LowerTruncatedPowerLaw": (POSITIVE, lambda b: dist.LowerTruncatedPowerLaw(-2 - exp(b), 0.5)),
    "LeftTruncatedDistribution": (REAL, lambda b: dist.TruncatedNormal(b, 1, low=-1)),
    "RightTruncatedDistribution": (REAL, lambda b: dist.TruncatedCauchy(b, 1, high=2)),
    "TwoSidedTruncatedDistribution": (REAL, lambda b: dist.TruncatedNormal(b, 1, low=-1, high=2)),
    "LeftTruncatedGamma": (POSITIVE, lambda b: dist.TruncatedGamma(2.0, exp(b), low=0.5)),
    "RightTruncatedGamma": (POSITIVE, lambda b: dist.TruncatedGamma(2.0, exp(b), high=3.0)),
    "TwoSidedTruncatedGamma": (
        POSITIVE,
        lambda b: dist.TruncatedGamma(2.0, exp(b), low=0.5, high=3.0),
    ),
    "IntervalCensoredDistribution": (
        INTERVALS,
        lambda b: dist.IntervalCensoredDistribution(dist.Normal(b, 1), NEVER, NEVER),
    ),
    "LeftCensoredDistribution": (
        REAL,
        lambda b: dist.LeftCensoredDistribution(dist.Normal(b, 1), BINARY == 1),
    ),
    "RightCensoredDistribution": (
        POSITIVE,
        lambda b: dist.RightCensoredDistribution(dist.Weibull(exp(b), 1.5), BINARY == 1),
    ),
}
LINKS = {
    "probit": (BINARY, lambda b: dist.Bernoulli(ndtr(b))),
    "probit by cdf": (BINARY, lambda b: dist.Bernoulli(dist.Normal().cdf(b))),
    "probit by erf": (BINARY, lambda b: dist.Bernoulli(0.5 + 0.5 * erf(b / np.sqrt(2)))),
    "probit by logs": (BINARY, lambda b: dist.Bernoulli(logits=log_ndtr(b) - log_ndtr(-b))),
    "cloglog": (BINARY, lambda b: dist.Bernoulli(-jnp.expm1(-exp(b)))),
    "loglog": (BINARY, lambda b: dist.Bernoulli(exp(-exp(-b)))),
    "cauchit": (BINARY, lambda b: dist.Bernoulli(0.5 + jnp.arctan(b) / np.pi)),
    "tanh": (BINARY, lambda b: dist.Bernoulli(0.5 + 0.5 * jnp.tanh(b))),
    "softplus": (COUNT, lambda b: dist.Poisson(softplus(b))),
    "square root": (COUNT, lambda b: dist.Poisson(0.1 + (b + 1) ** 2)),
}
GROUPS = {
    "line": ON_THE_LINE,
    "half line": ON_THE_HALF_LINE,
    "discrete": DISCRETE,
    "mixed": MIXED,
    "cut off": CUT_OFF,
    "links": LINKS,
}

MULTIVARIATE = {
    *("CAR", "CirculantNormal", "Dirichlet", "DirichletMultinomial", "EulerMaruyama"),
    *("GaussianCopula", "GaussianCopulaBeta", "GaussianRandomWalk", "GaussianStateSpace"),
    *("InverseWishart", "InverseWishartCholesky", "LKJ", "LKJCholesky", "MatrixNormal"),
    *("LowRankMultivariateNormal", "MultinomialLogits", "MultinomialProbs", "MultivariateNormal"),
    *("MultivariateStudentT", "ProjectedNormal", "SineBivariateVonMises", "SineSkewed"),
    *("Wishart", "WishartCholesky", "ZeroSumNormal"),
}
# These have no parameter for an effect to reach. TruncatedPolyaGamma is scaled by one above.
WITHOUT_PARAMETERS = {"Distribution", "ImproperUniform", "TruncatedPolyaGamma"}
TESTED_AS_IDIOMS = {"ExpandedDistribution", "Independent", "MaskedDistribution", "Unit"}


def test_the_walk_covers_numpyro():
    classes = inspect.getmembers(dist, inspect.isclass)
    installed = {name for name, cls in classes if issubclass(cls, dist.Distribution)}
    walked = set().union(*GROUPS.values())
    assert installed - walked - MULTIVARIATE - WITHOUT_PARAMETERS - TESTED_AS_IDIOMS == set()


def brute_force(outcomes):
    def log_probs(b):
        terms = []
        for name, (y, given) in outcomes.items():
            outcome = given(jnp.full(3, b))
            assert name in LINKS or type(outcome).__name__ == name
            terms.append(outcome.log_prob(jnp.asarray(y)))
        return jnp.stack(terms)

    def log_f(b):
        terms = np.asarray(jax.jit(jax.vmap(log_probs))(b.ravel()))
        return by_subject(terms, OWNER).reshape(len(b), -1) + normal(b, 0, 0.5)

    return apply_rule(log_f, lattice(1, 0.02, 4.0))


@pytest.mark.parametrize("group", GROUPS)
def test_marginal_matches_brute_force(group):
    outcomes = GROUPS[group]

    def model():
        with plate("subject", 2 * len(outcomes)):
            b = sample("b", dist.Normal(0, 0.5))
        for k, (name, (y, given)) in enumerate(outcomes.items()):
            sample(name, given(b[2 * k + OWNER]), obs=jnp.asarray(y))

    errors = np.abs(remarg.marginalize(model, "b").bind().marginal() - brute_force(outcomes))
    worst = dict(zip(outcomes, np.reshape(errors, (-1, 2)).max(1), strict=True))
    assert {name: error for name, error in worst.items() if not error < 1e-6} == {}
