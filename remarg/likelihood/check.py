"""A report on what a modeller should verify about a marginal likelihood.

`examine` takes a part and its parameters, and returns some numbers for each subject. `report`
judges those of all parts, and returns a `Check`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import numpy as np
import pandas as pd
from numpyro import handlers

from remarg.errors import RemargError
from remarg.frontend.sites import Aspect
from remarg.integrate.fixed_rules import Laplace
from remarg.integrate.rule import Rule, verified
from remarg.ir.types import AnyArray, Values
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.marginal import Marginal, evaluate
from remarg.likelihood.noted_table import NotedTable
from remarg.proof.units import Role

MOST_PATTERNS = 64  # the model is bound once for each; six binary outcomes have this many
# The finer rule divides the tolerance by 100. A wide tolerance is that of a costly rule, whose
# error falls slowly, so it is divided only by 3.
_WIDE_TOL, _FINER, _SLIGHTLY_FINER = 1e-4, 100, 3
_ROUNDING = 2e-14  # of a log likelihood, relative to its size: about 100 times float64's epsilon
_MASS_SLACK = 10  # times the tolerance: a mass that is wrong by design is off by far more


@dataclass(frozen=True)
class Finding:
    """One assumption: whether it holds, None if it was not tested, and the evidence."""

    claim: str
    holds: bool | None
    detail: str

    def __str__(self) -> str:
        verdict = {True: "ok", False: "FAILED", None: "note"}[self.holds]
        return f"[{verdict:^6}] {self.claim}: {self.detail}"


@dataclass(frozen=True)
class Check:
    """What `Likelihood.check` found.

    Attributes
    ----------
    findings : tuple of Finding
        One for each assumption, with its ``claim``, whether it ``holds`` (None if it was not
        tested), and the ``detail`` of the evidence.
    subjects : pandas.DataFrame
        Per subject: the log likelihood and its estimated error, the change under a finer rule and
        under Laplace's, and the total mass of the prior and of the outcome patterns.
    ok : bool
        Whether nothing failed.

    Examples
    --------
    >>> from remarg_models import environment
    >>> check = environment.likelihood().check({"alpha": -1.8, "beta": 0.2, "sigma": 2.9})
    >>> check.findings[0].claim, check.findings[0].holds
    ("The effects' density integrates to one", True)
    >>> check.subjects["pattern mass"].round(4).tolist()
    [1.0, 1.0, 1.0, 1.0]
    """

    findings: tuple[Finding, ...]
    subjects: NotedTable

    @property
    def ok(self) -> bool:
        """Whether nothing failed."""
        return all(finding.holds is not False for finding in self.findings)

    def __repr__(self) -> str:
        return "\n".join([*map(str, self.findings), "", repr(self.subjects)])

    def _repr_html_(self) -> str:
        items = "".join(f"<li>{escape(str(finding))}</li>" for finding in self.findings)
        return f"<ul>{items}</ul>{self.subjects._repr_html_()}"


def _prior_mass(part: BoundModel, params: Values) -> np.ndarray:
    """Integrate each subject's prior alone, which should give 1."""
    integrand = part.integrals.plan(part.table, [Role.PRIOR]).integrand()
    marginal = Marginal(integrand, np.ones(integrand.integrators[0].size))
    rule = verified(integrand.integrators, part.tol)
    logs = np.asarray(evaluate(marginal, params, rule)[0].value)
    # Crossed factors are independent under the prior, and are not integrated block by block.
    return np.exp(np.full(len(part.subjects), logs.sum()) if part.is_crossed else logs)


def _pattern_mass(part: BoundModel, params: Values) -> np.ndarray:
    """Sum each subject's marginal probability over its outcome patterns, where they are few.

    All subjects take their k-th pattern together, so the model is bound once for each k. A
    subject's rows are the digits of k: a row's stride is the product of the numbers of states of
    the subject's earlier rows.
    """
    traced, size = part.traced, len(part.subjects)
    log_patterns, rows = np.zeros(size), {}
    for i, name in part.rows.sites.items():
        low, high = traced.known(Aspect.LOW, name), traced.known(Aspect.HIGH, name)
        owner = np.where(part.rows.counted[i], part.rows.owners[i], -1)
        if not (owner >= 0).any():
            continue
        if low is None or high is None or owner.shape != traced.sites[name].shape or name in rows:
            return np.full(size, np.nan)
        states = np.broadcast_to(high - low + 1, owner.shape)
        rows[name] = (owner, low, states, np.ones(owner.shape))
        log_patterns += np.bincount(owner[owner >= 0], np.log(states[owner >= 0]), size)
    few, patterns = np.round(np.exp(log_patterns)) <= MOST_PATTERNS, np.ones(size, int)
    for owner, _, states, stride in rows.values():
        for at in map(tuple, np.argwhere((owner >= 0) & few[owner])):
            stride[at] = patterns[owner[at]]
            patterns[owner[at]] *= states[at]
    mass = np.where(few, 0.0, np.nan)
    for k in range(patterns.max() if few.any() else 0):
        data = {
            name: (low + k // stride % states).astype(int)
            for name, (_, low, states, stride) in rows.items()
        }
        other = part.with_model(handlers.condition(part.call.model, data))
        mass += np.where(k < patterns, np.exp(other.integrals.evaluate(params)[0].value), 0)
    return mass


def _under_rule(part: BoundModel, params: Values, rule: Laplace | None) -> np.ndarray:
    """Return the log likelihoods by Laplace's method or the automatic rule; NaN if refused."""
    try:
        return part.with_rule(rule, part.options.tol).integrals.evaluate(params)[0].value
    except RemargError:
        return np.full(len(part.subjects), np.nan)


def examine(part: BoundModel, params: Values) -> dict[str, np.ndarray]:
    """Return the columns of the report's table."""
    integrals = part.integrals
    result = integrals.evaluate(params, integrals.rule.dynamic())[0]
    settings = tuple(integrator.refined(1) for integrator in integrals.integrators)
    finer = Rule(part.tol / (_FINER if part.tol < _WIDE_TOL else _SLIGHTLY_FINER), settings)
    refined, error = integrals.evaluate(params, finer.dynamic())[0].value, result.error
    if part.effects and part.options.rule is not None:  # a fixed rule has no estimate of its own
        refined = _under_rule(part, params, None)
        error = np.abs(refined - result.value)
    laplace = _under_rule(part, params, Laplace()) if part.effects else result.value
    return {
        "marginal": result.value,
        "error": error,
        "refined - marginal": refined - result.value,
        "laplace - marginal": laplace - result.value,
        "prior mass": _prior_mass(part, params) if part.effects else np.ones(len(part.subjects)),
        "pattern mass": _pattern_mass(part, params),
    }


def _within(claim: str, differences: pd.Series, bound: float, untested: str = "") -> Finding:
    """Judge some differences. NaN fails, unless there is a reason why some are `untested`."""
    gaps = differences.abs().dropna() if untested else differences.abs().fillna(np.inf)
    if gaps.empty:
        return Finding(claim, None, untested)
    detail = f"largest gap {gaps.max():.1e} over {len(gaps):,} subject{'s' * (len(gaps) > 1)}"
    return Finding(claim, bool(gaps.max() <= bound), detail)


def _accuracy(table: NotedTable, tol: float) -> Finding:
    claim, failed = "Each integral meets its tolerance", table["marginal"].isna()
    if table["error"].isna().all() and not failed.any():
        return Finding(claim, None, "unknown, since the rule is fixed and none is finer")
    bad = failed | (table["error"] > tol + _ROUNDING * table["marginal"].abs())
    detail = f"largest estimate {table['error'].max():.1e}, tol {tol:g}"
    if bad.any():
        detail += f"; not met by {bad.sum():,}, the first {table.index[bad.argmax()]}"
    return Finding(claim, not bad.any(), detail)


def report(table: NotedTable, multipliers: AnyArray, tol: float, structure: Sequence[str]) -> Check:
    """Judge the columns of `examine`."""
    accuracy, change, laplace = _accuracy(table, tol), table["refined - marginal"], "unknown"
    gap = (table["laplace - marginal"] - change.fillna(0)).to_numpy()
    if accuracy.holds is not None and not np.isnan(gap).any():
        total, most = np.sum(multipliers * gap), np.abs(gap).max()
        laplace = f"{total:+.3g} in total, at most {most:.2g} in a subject"
    prior, pattern, slack = table["prior mass"] - 1, table["pattern mass"] - 1, _MASS_SLACK * tol
    proof = "; ".join(["proved from the program", *structure])
    no_finer = "no finer rule is within reach"
    too_many = f"not tested, since no subject has a finite set of at most {MOST_PATTERNS} patterns"
    findings = (
        _within("The effects' density integrates to one", prior, slack),
        Finding("The subjects are independent", True, proof),
        accuracy,
        # Each of the two values may be off by the tolerance.
        _within("The value is stable as the rule is refined", change, 2 * tol, no_finer),
        Finding("Error of Laplace's approximation", None, laplace),
        _within("A subject's outcome probabilities sum to one", pattern, slack, too_many),
    )
    return Check(findings, table)
