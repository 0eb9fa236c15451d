"""The likelihood-ratio test."""

from dataclasses import dataclass
from math import comb

import numpy as np
from scipy.special import chdtrc

from remarg.errors import StructureError
from remarg.fitting.result import Fit
from remarg.frontend.sites import Aspect, Kind

_UNMOVED = 1e-4  # of a row's log density by one sd of an effect; users write 1e-6 for an sd of 0


@dataclass(frozen=True)
class RatioTest:
    """Twice the gain in log likelihood, and its p-value.

    Attributes
    ----------
    mixture
        The reference law, as the weight of each chi-squared law by its degrees of freedom.
    """

    statistic: float
    df: int
    p_value: float
    mixture: dict[int, float]

    def __repr__(self) -> str:
        law = " + ".join(f"{f'{w:g} ' * (w < 1)}chi2({df})" for df, w in self.mixture.items())
        return f"LR = {self.statistic:.3f}, df = {self.df}, p = {self.p_value:.3g}, against {law}"


def _classes(fit: Fit) -> int:
    """Count the states of a unit's discrete effects, over all grouping factors."""
    traced = fit.likelihood.parts[0].traced
    discrete = [name for name in traced.named(Kind.EFFECT) if traced.sites[name].is_discrete]
    return sum(int(traced.known(Aspect.STATES, name) or 1) for name in discrete)


def _variances(fit: Fit) -> int:
    """Count a unit's continuous effects that move the data: not one whose sd is fixed at 0."""
    part = fit.likelihood.parts[0]
    traced, terms = part.traced, {i: part.table.terms[i].var for i in part.rows.owners}
    marks = {
        (Aspect.REAL, name): var for name, var in traced.select(Aspect.REAL, part.effects).items()
    }
    point, before, count = traced.somewhere(marks), traced.somewhere(terms), 0
    for step in part.table.unit_steps(part.effects):
        after = traced.somewhere(terms, given={key: point[key] + step[key] for key in point})
        count += not all(np.allclose(after[i], before[i], _UNMOVED, _UNMOVED, True) for i in terms)
    return count


def _observations(fit: Fit) -> np.ndarray | None:
    """Return the number, sum and sum of squares of the outcomes that count, if all are known."""
    sums = np.zeros(3)
    for part in fit.likelihood.parts:
        traced, rows = part.traced, part.rows
        for i, site in rows.sites.items():
            values, owner = traced.known(Aspect.VALUE, site), rows.owners[i]
            if (
                traced.sites[site].kind != Kind.OBSERVED
                or values is None
                or values.shape != owner.shape
            ):
                return None
            times = np.append(part.subjects.multipliers, site not in part.repeated)[owner]
            times = times * rows.counted[i]
            sums += [np.sum(times * np.where(times > 0, values, 0.0) ** k) for k in range(3)]
    return sums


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
    first, second = _observations(null), _observations(full)
    if first is not None and second is not None and not np.allclose(first, second, rtol=1e-9):
        raise StructureError(
            f"The fits are not to the same observations: one has {first[0]:,.0f} that add up to "
            f"{first[1]:.6g}, and the other {second[0]:,.0f} that add up to {second[1]:.6g}. Fit "
            "both to the same rows, with the same `counts`."
        )
    if _classes(null) != _classes(full):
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
    variances
        How many of the added parameters are on a boundary under the null. By default, the number
        of continuous effects that the larger model adds.
    """
    _require_comparable(null, full)
    null, full = sorted((null, full), key=lambda fit: fit.df)
    df, statistic = full.df - null.df, 2 * (full.log_likelihood - null.log_likelihood)
    if df == 0 or statistic < -1e-2:
        raise StructureError(
            "Neither model contains the other: the larger must have more parameters, and a log "
            "likelihood at least as high. Compare their AIC instead."
        )
    effects = int(np.clip(_variances(full) - _variances(null), 0, df))
    added = effects if variances is None else variances
    if added not in range(df + 1):
        raise StructureError(f"`variances` must be from 0 to {df}, the number of added parameters.")
    edges = added if added == df else min(added, 1)
    mixture = {df - edges + k: comb(edges, k) / 2**edges for k in range(edges + 1)}
    statistic = statistic if statistic > 1e-4 else 0.0
    tails = [w * (chdtrc(k, statistic) if k else statistic == 0) for k, w in mixture.items()]
    return RatioTest(statistic, df, float(sum(tails)), mixture)
