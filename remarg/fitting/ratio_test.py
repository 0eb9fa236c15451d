"""The likelihood-ratio test: from two fits to a statistic, its reference law and its p-value."""

from dataclasses import dataclass
from math import comb

import numpy as np
from scipy.special import chdtrc

from remarg.errors import StructureError
from remarg.fitting.result import Fit
from remarg.likelihood.comparison import active_effects, discrete_states, outcome_moments

_SAME_SUMS = 1e-9  # relative; the same rows in another order differ only by rounding
# The searches' errors explain a statistic down to the first, and one up to the second is 0.
_LEAST_STATISTIC, _ZERO_STATISTIC = -1e-2, 1e-4


@dataclass(frozen=True)
class RatioTest:
    """The result of `lr_test`.

    Attributes
    ----------
    statistic : float
        Twice the gain in log likelihood.
    df : int
        The number of parameters that the larger model adds.
    p_value : float
        The probability of a statistic at least as large, under the reference law.
    mixture : dict of int to float
        The reference law, as the weight of each chi-squared law by its degrees of freedom.

    Examples
    --------
    >>> RatioTest(2.706, 1, 0.05, {0: 0.5, 1: 0.5})
    LR = 2.706, df = 1, p = 0.05, against 0.5 chi2(0) + 0.5 chi2(1)
    """

    statistic: float
    df: int
    p_value: float
    mixture: dict[int, float]

    def __repr__(self) -> str:
        law = " + ".join(f"{f'{w:g} ' * (w < 1)}chi2({df})" for df, w in self.mixture.items())
        return f"LR = {self.statistic:.3f}, df = {self.df}, p = {self.p_value:.3g}, against {law}"


def _moments(fit: Fit) -> np.ndarray:
    return np.sum([outcome_moments(part) for part in fit.likelihood.parts], axis=0)


def _require_comparable(null: Fit, full: Fit) -> None:
    for fit in (null, full):
        if not isinstance(fit, Fit) or fit.method not in ("ML", "REML"):
            raise StructureError("lr_test takes two results of fit_ml.")
        if fit.likelihood.parts.weighted:
            raise StructureError("A weighted likelihood has no ratio test. Use the Wald intervals.")
    if len({sum(np.size(fit.params[name]) for name in fit.reml) for fit in (null, full)}) > 1:
        raise StructureError(
            "REML fits compare only if their fixed coefficients are the same. Fit both without "
            "`reml`."
        )
    first, second = _moments(null), _moments(full)
    if not np.isnan(first + second).any() and not np.allclose(first, second, rtol=_SAME_SUMS):
        raise StructureError(
            f"The fits are not to the same observations: one has {first[0]:,.0f} that add up to "
            f"{first[1]:.6g}, and the other {second[0]:,.0f} that add up to {second[1]:.6g}. Fit "
            "both to the same rows, with the same `counts`."
        )
    if discrete_states(null.likelihood.parts[0]) != discrete_states(full.likelihood.parts[0]):
        raise StructureError(
            "The fits differ in their latent classes, and then the statistic has no chi-squared "
            "law. Compare their BIC, or simulate the statistic with remarg.simulate."
        )


def lr_test(null: Fit, full: Fit, *, variances: int | None = None) -> RatioTest:
    """Test a model against a larger one that contains it.

    A variance of zero lies on the boundary, so the statistic then follows a mixture of chi-squared
    laws (Self and Liang, 1987; Stram and Lee, 1994). For several correlated effects added at once,
    the p-value is an upper bound.

    Parameters
    ----------
    null, full : Fit
        Two results of `fit_ml` on the same observations, in either order.
    variances : int, optional
        How many of the added parameters are on a boundary under the null. By default, the number
        of continuous effects that the larger model adds.

    Returns
    -------
    RatioTest
        With the attributes `statistic`, `df`, `p_value` and `mixture`.

    Raises
    ------
    StructureError
        If neither model can contain the other; if the fits differ in their observations, their
        latent classes or their REML coefficients; if one is weighted or is not from `fit_ml`; or
        if `variances` is out of range.

    Examples
    --------
    >>> import remarg
    >>> from remarg_models import environment
    >>> fit = remarg.fit_ml(environment.likelihood())
    >>> from numpyro.handlers import substitute
    >>> model = substitute(environment.model, {"beta": 0.0})
    >>> null = remarg.marginalize(model, "u", counts=environment.COUNTS).bind(**environment.data())
    >>> test = remarg.lr_test(remarg.fit_ml(null), fit)
    >>> print(f"{test.statistic:.1f} on {test.df} df, p = {test.p_value:.2f}")
    2.6 on 1 df, p = 0.11
    """
    _require_comparable(null, full)
    null, full = sorted((null, full), key=lambda fit: fit.df)
    df, statistic = full.df - null.df, 2 * (full.log_likelihood - null.log_likelihood)
    if df == 0 or statistic < _LEAST_STATISTIC:
        raise StructureError(
            "Neither model contains the other: the larger must have more parameters, and a log "
            "likelihood at least as high. Compare their AIC instead."
        )
    effects = active_effects(full.likelihood.parts[0]) - active_effects(null.likelihood.parts[0])
    added = int(np.clip(effects, 0, df)) if variances is None else variances
    if added not in range(df + 1):
        raise StructureError(f"`variances` must be from 0 to {df}, the number of added parameters.")
    # Independent variances give a binomial mixture. With covariances too, the law for one added
    # effect is an equal mixture of df - 1 and df, which bounds the law for several.
    bounds = added if added == df else min(added, 1)
    mixture = {df - bounds + k: comb(bounds, k) / 2**bounds for k in range(bounds + 1)}
    statistic = statistic if statistic > _ZERO_STATISTIC else 0.0
    tails = [w * (chdtrc(k, statistic) if k else statistic == 0) for k, w in mixture.items()]
    return RatioTest(statistic, df, float(sum(tails)), mixture)
