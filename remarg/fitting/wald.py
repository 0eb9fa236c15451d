"""The Wald test that several functions of a fit's parameters are all zero.

It needs only the fit's estimates and their covariance, and so serves sandwich errors too.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import chdtrc, fdtrc

from remarg.errors import StructureError
from remarg.fitting.estimates import jacobian
from remarg.fitting.result import Fit, df_along_root, require_fit
from remarg.frontend.call import unknown_site

_REDUNDANT = 1e-6  # a singular value of the standardised slopes, below their own rounding error


@dataclass(frozen=True)
class WaldTest:
    """The result of `wald_test`.

    Attributes
    ----------
    statistic : float
        The chi-squared statistic or, under REML, that divided by `df`, which is F.
    df : int
        The number of hypotheses, less any that the others imply.
    denominator_df : float
        Satterthwaite's, under REML. Otherwise infinite.
    p_value : float
        The chance of so large a statistic if the hypotheses hold.
    """

    statistic: float
    df: int
    denominator_df: float
    p_value: float

    def __repr__(self) -> str:
        exact = np.isfinite(self.denominator_df)
        law = f"F({self.df}, {self.denominator_df:.1f})" if exact else f"chi2({self.df})"
        return f"Wald {law} = {self.statistic:.3f}, p = {self.p_value:.3g}"


def named_entries(fit: Fit, names: str | Iterable[str]) -> dict[str, int]:
    """Return the label and the position of each row of `fit.summary()` that the names select."""
    entries = fit.estimates.entries
    asked = [str(names)] if isinstance(names, str) or not np.iterable(names) else list(names)
    known = dict.fromkeys([*(site for site, _ in entries.values()), *entries])
    for name in asked:
        if name not in known:
            raise unknown_site(name, known, "parameter")
    rows = enumerate(entries.items())
    return {label: row for row, (label, (site, _)) in rows if label in asked or site in asked}


def _denominator_df(each: np.ndarray) -> float:
    """Match the mean of F to that of a mean of squared t's (Fai and Cornelius, 1996)."""
    if np.isinf(each).all() or each.min() <= 2:  # then the mean is 1, or does not exist
        return float(each.min())
    mean = np.mean(1 / (1 - 2 / each))
    return float(2 * mean / (mean - 1))


def wald_test(
    fit: Fit, hypothesis: str | Iterable[str] | Callable[[dict[str, np.ndarray]], ArrayLike]
) -> WaldTest:
    """Test that several coefficients, or functions of the parameters, are all zero.

    Parameters
    ----------
    fit : Fit
        The result of `fit_ml` or `fit_map`. Under REML the test is an F test, as in lmerTest.
    hypothesis : str, iterable of str or callable
        Sites, or rows of ``fit.summary()`` such as "beta[age]". Or a function that takes a dict
        like ``fit.params``, and returns the numbers that are zero under the null hypothesis.

    Returns
    -------
    WaldTest
        With the attributes `statistic`, `df`, `denominator_df` and `p_value`.

    Raises
    ------
    StructureError
        If a name is unknown, or is that of a bounded parameter such as an sd, or if a number has no
        standard error. Use `lr_test` for those.

    Examples
    --------
    >>> import remarg
    >>> from remarg_models import environment
    >>> test = remarg.wald_test(remarg.fit_ml(environment.likelihood()), "beta")
    >>> print(f"{test.statistic:.1f} on {test.df} df, p = {test.p_value:.2f}")
    2.6 on 1 df, p = 0.11
    """
    estimates = require_fit(fit).estimates
    named = {} if callable(hypothesis) else named_entries(fit, hypothesis)
    for site in (estimates.entries[label][0] for label in named):
        if site in estimates.space.sites[estimates.space.bounded(estimates.part)]:
            raise StructureError(
                f"Site {site!r} is bounded, and a Wald test of it would mislead. Use lr_test."
            )

    def tested(z: np.ndarray) -> np.ndarray:
        if callable(hypothesis):
            return np.ravel(np.asarray(hypothesis(estimates.values(z)), float))
        return estimates.shown(z)[list(named.values())]

    errors = estimates.errors(tested)
    if not (errors.size and np.all(errors > 0)):
        raise StructureError(
            "The hypothesis must give numbers that depend on the parameters, and none at a "
            f"boundary, but their standard errors are {errors}. Use lr_test at a boundary."
        )
    slopes = jacobian(tested, estimates.z, estimates.root)
    axes, lengths, _ = np.linalg.svd(slopes / errors[:, None], full_matrices=False)
    count = int(np.sum(lengths > _REDUNDANT))
    uncorrelated = (tested(estimates.z) / errors) @ axes[:, :count] / lengths[:count]
    squares = float(np.sum(uncorrelated**2))
    # As in lmerTest, each principal component of the hypotheses has its own degrees of freedom.
    components = np.linalg.svd(slopes, full_matrices=False)[2][:count]
    denominator = _denominator_df(df_along_root(fit, components))
    if np.isinf(denominator):
        return WaldTest(squares, count, denominator, float(chdtrc(count, squares)))
    ratio = squares / count
    return WaldTest(ratio, count, denominator, float(fdtrc(count, denominator, ratio)))
