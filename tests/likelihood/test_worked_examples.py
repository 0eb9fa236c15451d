"""Marginal likelihoods small enough to work out by hand."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from reference_models import REFERENCE

import remarg


def normal(y, mean=0.0, sd=1.0, noise=1.0):
    def model(y):
        with numpyro.plate("subject", len(y)):
            b = numpyro.sample("b", dist.Normal(mean, sd))
            numpyro.sample("y", dist.Normal(b, noise), obs=y)

    return remarg.marginalize(model, "b").bind(np.array(y))


def one_success(values, probs):
    def model():
        b = numpyro.sample("b", remarg.Discrete(values, probs))
        numpyro.sample("y", dist.Bernoulli(logits=b), obs=1)

    return remarg.marginalize(model, "b").bind()


EXAMPLES = {
    "gaussian": lambda: normal([8.0], mean=6.0, sd=2.0, noise=1.5).total(),
    "two_point_symmetric": lambda: one_success([-1, 1], [0.5, 0.5]).total(),
    "two_point_shifted": lambda: one_success([-0.5, 1.5], [0.5, 0.5]).total(),
    "two_point_plug_in": lambda: one_success([-0.5, 1.5], [0.5, 0.5]).plug_in()[0],
    "three_point": lambda: one_success([-1, 0, 2], [0.25, 0.5, 0.25]).total(),
    "subject_1": lambda: normal([0.0, 1.0]).marginal()[0],
    "subject_2": lambda: normal([0.0, 1.0]).marginal()[1],
    "two_subjects_independent": lambda: normal([0.0, 1.0]).total(),
    "two_subjects_one_effect": lambda: normal([0.0, 1.0]).shared(),
}


@pytest.mark.parametrize("name", REFERENCE["worked_examples"])
def test_worked_example(name):
    expected = REFERENCE["worked_examples"][name]["loglik"]
    assert_allclose(EXAMPLES[name](), expected, rtol=0, atol=1e-10)
