"""The densities that stand in for numpyro's, against exact arithmetic."""

from decimal import Decimal, localcontext

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from remarg.distributions.stable import stabilised


def log_prob(law, values):
    return stabilised(law, values).log_prob(jnp.asarray(values))


@pytest.mark.parametrize("cuts", [[0.5], [-1, 0.25, 2]])
def test_an_ordinal_density_holds_far_into_both_tails(cuts):
    def exact(eta, k):
        with localcontext(prec=80):
            below = [0, *(1 / (1 + (eta - Decimal(cut)).exp()) for cut in cuts), 1]
            return float((below[k + 1] - below[k]).ln())

    etas, categories = [-60, 0, 1, 60], np.arange(len(cuts) + 1)
    law = dist.OrderedLogistic(np.array(etas, float)[:, None], jnp.array(cuts))
    expected = [[exact(eta, k) for k in categories] for eta in etas]
    assert_allclose(log_prob(law, categories), expected, atol=1e-12)


def test_huge_and_small_counts_side_by_side():
    counts, trials = np.array([0, 3, 1500, 10**9 + 40_000]), np.array([5, 3, 4000, 3 * 10**9])
    means, p = np.array([0.5, 2.0, 1400, 1e9]), np.array([0.2, 0.9, 0.4, 1 / 3])
    # scipy's binomial is Boost's, which keeps its digits; a binomial tends to Poisson's law.
    limit = np.log(stats.binom.pmf(counts, 10**18, means / 1e18))
    assert_allclose(log_prob(dist.Poisson(means), counts), limit, atol=1e-7)
    expected = np.log(stats.binom.pmf(counts, trials, p))
    for law in dist.Binomial(trials, p), dist.Binomial(trials, logits=np.log(p / (1 - p))):
        assert_allclose(log_prob(law, counts), expected, atol=1e-7)
