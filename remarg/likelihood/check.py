"""A report on what a modeller should verify about a marginal likelihood."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np
from numpyro import handlers

from remarg.errors import RemargError
from remarg.frontend.sites import Aspect
from remarg.integrate.fixed_rules import Laplace
from remarg.integrate.rule import Rule, verified
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.marginal import Marginal, evaluate
from remarg.likelihood.noted_table import NotedTable
from remarg.proof.units import Role

MOST_PATTERNS = 64
_ACCURATE = "Each integral meets its tolerance"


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
    subjects
        Per subject: the log likelihood and its estimated error, the change under a finer rule and
        under Laplace's, and the total mass of the prior and of the outcome patterns.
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


def _prior_mass(part: BoundModel, params: Mapping[str, Any]) -> np.ndarray:
    integrand = part.integrals.plan(part.table, [Role.PRIOR]).integrand()
    marginal = Marginal(integrand, np.ones(integrand.integrators[0].size))
    rule = verified(integrand.integrators, part.tol)
    logs = np.asarray(evaluate(marginal, params, rule)[0].value)
    # Crossed factors are independent under the prior, and are not integrated block by block.
    return np.exp(np.full(len(part.subjects), logs.sum()) if part.is_crossed else logs)


def _pattern_mass(part: BoundModel, params: Mapping[str, Any]) -> np.ndarray:
    """Sum each subject's marginal probability over its outcome patterns, where they are few.

    All subjects take their k-th pattern together, so the model is bound once for each k.
    """
    traced, size = part.traced, len(part.subjects)
    patterns, rows = np.ones(size), {}
    for i in part.table.numbers([Role.DATA]):
        name = part.table.terms[i].site
        low, high = traced.known(Aspect.LOW, name), traced.known(Aspect.HIGH, name)
        owner = np.where(part.rows.counted[i], part.rows.owners[i], -1)
        if not (owner >= 0).any():
            continue
        if low is None or high is None or owner.shape != traced.sites[name].shape or name in rows:
            return np.full(size, np.nan)
        states = np.broadcast_to(high - low + 1, owner.shape)
        rows[name] = (owner, low, states, np.ones(owner.shape))
        patterns = patterns * np.exp(
            np.bincount(owner[owner >= 0], np.log(states[owner >= 0]), size)
        )
    few = np.round(patterns) <= MOST_PATTERNS
    strides = np.ones(size, int)
    for owner, _, states, stride in rows.values():
        for at in zip(*np.nonzero((owner >= 0) & few[owner]), strict=True) if owner.ndim else [()]:
            stride[at], strides[owner[at]] = strides[owner[at]], strides[owner[at]] * states[at]
    mass = np.where(few, 0.0, np.nan)
    for k in range(strides.max() if few.any() else 0):
        data = {
            name: (low + k // step % states).astype(int)
            for name, (_, low, states, step) in rows.items()
        }
        other = part.with_model(handlers.condition(part.call.model, data))
        mass += np.where(k < strides, np.exp(other.integrals.evaluate(params)[0].value), 0)
    return mass


def examine(part: BoundModel, params: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return the columns of the report's table."""
    size, integrals = len(part.subjects), part.integrals
    result = integrals.evaluate(params, integrals.rule.dynamic())[0]
    columns = {"marginal": result.value, "error": result.error}
    settings = tuple(integrator.refined(1) for integrator in integrals.marginal.integrators)
    # A loose tolerance is that of a dear rule, whose error falls slowly.
    finer = Rule(part.tol / (100 if part.tol < 1e-4 else 3), settings)
    refined = integrals.evaluate(params, finer.dynamic())[0].value
    laplace, prior = columns["marginal"], np.ones(size)
    if part.effects:
        prior = _prior_mass(part, params)

        def by_rule(rule: Laplace | None) -> np.ndarray:
            try:
                return part.with_rule(rule, part.options.tol).integrals.evaluate(params)[0].value
            except RemargError:
                return np.full(size, np.nan)

        laplace = by_rule(Laplace())
        if part.options.rule is not None:
            refined = by_rule(None)
            columns["error"] = np.abs(refined - columns["marginal"])
    return columns | {
        "refined - marginal": refined - columns["marginal"],
        "laplace - marginal": laplace - columns["marginal"],
        "prior mass": prior,
        "pattern mass": _pattern_mass(part, params),
    }


def report(
    table: NotedTable, multipliers: np.ndarray, tol: float, structure: Sequence[str]
) -> Check:
    """Judge the columns of `examine`."""

    def within(claim: str, column: str, target: float, bound: float, missing: str) -> Finding:
        gaps = np.abs(table[column].to_numpy() - target)
        if np.isnan(gaps).all() and missing:
            return Finding(claim, None, missing)
        tested = gaps[~np.isnan(gaps)] if missing else np.nan_to_num(gaps, nan=np.inf)
        detail = f"largest gap {tested.max():.1e} over {len(tested):,} subject"
        detail += "s" * (len(tested) > 1)
        return Finding(claim, bool(tested.max() <= bound), detail)

    error, failed = table["error"].to_numpy(), table["marginal"].isna().to_numpy()
    accuracy = Finding(_ACCURATE, None, "unknown, since the rule is fixed and none is finer")
    laplace = "unknown"
    if failed.any() or not np.isnan(error).all():
        bad = failed | (error > tol + 2e-14 * np.abs(table["marginal"].to_numpy()))
        detail = f"largest estimate {table['error'].max():.1e}, tol {tol:g}"
        if bad.any():
            detail += f"; not met by {bad.sum():,}, the first {table.index[bad.argmax()]}"
        accuracy = Finding(_ACCURATE, not bad.any(), detail)
        gap = (table["laplace - marginal"] - table["refined - marginal"].fillna(0)).to_numpy()
        if not np.isnan(gap).any():
            total, most = np.sum(multipliers * gap), np.abs(gap).max()
            laplace = f"{total:+.3g} in total, at most {most:.2g} in a subject"
    findings = (
        within("The effects' density integrates to one", "prior mass", 1, 10 * tol, ""),
        Finding(
            "The subjects are independent", True, f"proved from the program; {'; '.join(structure)}"
        ),
        accuracy,
        within(
            "The value is stable as the rule is refined",
            "refined - marginal",
            0,
            2 * tol,
            "no finer rule is within reach",
        ),
        Finding("Error of Laplace's approximation", None, laplace),
        within(
            "A subject's outcome probabilities sum to one",
            "pattern mass",
            1,
            10 * tol,
            f"not tested, since no subject has a finite set of at most {MOST_PATTERNS} patterns",
        ),
    )
    return Check(findings, table)
