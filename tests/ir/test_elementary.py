"""The stand-ins for elementary functions, against numpy and against derivatives in closed form."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from remarg.ir import elementary

FRACTIONS = np.concatenate([np.linspace(0, 1, 2000), np.logspace(-300, 0, 600), [np.nan]])
LOGS = np.log(FRACTIONS[1:])
POSITIVE = np.concatenate([3 * FRACTIONS, np.logspace(0, 300, 600), [np.inf, -2.0]])


@pytest.mark.parametrize(
    ("ours", "theirs", "x"),
    [
        (elementary.log, np.log, POSITIVE),
        (elementary.log1p, np.log1p, np.concatenate([POSITIVE, -FRACTIONS])),
        (elementary.exp, np.exp, np.concatenate([LOGS, -LOGS, [-np.inf, -800, 710, np.inf]])),
        (elementary.logistic, expit, np.concatenate([LOGS, -LOGS, [-np.inf, np.inf]])),
        (elementary.log1p_exp, lambda x: np.log1p(np.exp(x)), np.append(LOGS, -np.inf)),
    ],
)
def test_a_function_is_right_to_rounding(ours, theirs, x):
    with np.errstate(all="ignore"):
        assert_allclose(jax.jit(ours)(x), theirs(x), rtol=1e-15)


def test_logaddexp_and_its_derivatives_hold_at_ties_and_infinities():
    x = np.array([-np.inf, -800, -30, -1, 0, 1e-9, 2, 40, 800, np.inf])
    assert_allclose(elementary.logaddexp(x[:, None], x), np.logaddexp(x[:, None], x), rtol=1e-15)
    slope = jax.grad(lambda x: elementary.logaddexp(0.0, x))
    assert_allclose(jax.vmap(slope)(x), expit(x), rtol=1e-14)
    assert_allclose(jax.vmap(jax.grad(slope))(x), expit(x) * expit(-x), atol=1e-15)
