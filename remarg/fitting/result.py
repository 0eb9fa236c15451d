"""The result of a fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from remarg.errors import StructureError
from remarg.fitting.estimates import Estimates, jacobian
from remarg.integrate.rule import Rule
from remarg.likelihood.likelihood import Likelihood
from remarg.likelihood.noted_table import NotedTable


def quantile(level: float) -> float:
    """Return the normal quantile for a two-sided interval."""
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise StructureError(f"`level` must lie between 0 and 1, such as 0.95, not {level!r}.")
    return float(ndtri(0.5 + level / 2))


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Estimates at a maximum, with standard errors from the observed information.

    Attributes
    ----------
    likelihood
        What was fitted.
    method
        "ML", "REML", "MAP", "plug-in" or "complete-data".
    log_likelihood
        At the estimates, without the priors. Under REML, the restricted log likelihood.
    robust
        Whether the standard errors are the cluster-robust (sandwich) ones.
    converged
        Always true: a search that does not converge raises `FitError`.
    """

    likelihood: Likelihood
    method: str
    log_likelihood: float
    robust: bool
    estimates: Estimates = field(repr=False)
    working: Rule = field(repr=False)
    reml: tuple[str, ...] = ()
    converged: bool = True

    @cached_property
    def _params(self) -> dict[str, np.ndarray]:
        return self.estimates.values(self.estimates.z)

    @cached_property
    def _se(self) -> dict[str, np.ndarray]:
        def flat(z: np.ndarray) -> np.ndarray:
            return np.concatenate([np.zeros(0), *map(np.ravel, self.estimates.values(z).values())])

        ends = np.cumsum([value.size for value in self._params.values()], dtype=int)
        pieces = zip(
            self._params.items(), np.split(self.estimates.errors(flat), ends), strict=False
        )
        return {name: errors.reshape(value.shape) for (name, value), errors in pieces}

    @property
    def params(self) -> dict[str, Any]:
        """The estimates by site, on the constrained scale, as a copy."""
        return {name: np.array(value)[()] for name, value in self._params.items()}

    @property
    def se(self) -> dict[str, Any]:
        """The standard errors by site; NaN for an estimate on the boundary."""
        return {name: np.array(value)[()] for name, value in self._se.items()}

    @property
    def boundary(self) -> tuple[str, ...]:
        """The sites that have an estimate on the edge of their support, or an infinite one."""
        estimates = self.estimates
        names = list(estimates.space.sites[estimates.pinned != 0])
        if estimates.limits:
            pairs = zip(estimates.rows.values(), estimates.infinite(estimates.shown), strict=True)
            names += [name for (name, _), sign in pairs if sign and name in estimates.fitted]
        return tuple(dict.fromkeys(names))

    @property
    def cov(self) -> pd.DataFrame:
        """The covariance of the parameters, labelled as in `summary`."""
        estimates = self.estimates
        own = [name in estimates.space.names for name, _ in estimates.rows.values()]
        slopes = jacobian(estimates.shown, estimates.z, estimates.basis)
        labels = list(estimates.rows)
        return pd.DataFrame(slopes @ slopes.T, labels, labels).loc[own, own]

    @property
    def df(self) -> int:
        """The number of free parameters."""
        return len(self.estimates.z)

    @property
    def aic(self) -> float:
        return -2 * self.log_likelihood + 2 * self.df

    @property
    def bic(self) -> float:
        """With n the number of subjects that have an observation, after `counts`.

        A crossed design may be a single block, so there n counts the levels of the largest factor.
        """
        parts = self.likelihood.parts
        people = parts.people
        if parts[0].table.grouping.crossed:
            people = max(people, parts.add_up(sum(part.levels for part in parts)))
        return -2 * self.log_likelihood + float(np.log(people)) * self.df

    def _table(self, function: Any, labels: Any, level: float) -> NotedTable:
        estimates, limits = self.estimates, self.estimates.interval(function, quantile(level))
        signs = estimates.infinite(function)
        values = np.where(signs, np.copysign(np.inf, signs), function(estimates.z))
        columns = {"estimate": values, "se": estimates.errors(function)}
        return NotedTable(columns | {"lower": limits[:, 0], "upper": limits[:, 1]}, index=labels)

    def summary(self, level: float = 0.95) -> NotedTable:
        """Tabulate the estimates, their standard errors and Wald intervals.

        An interval is taken on the unconstrained scale and mapped back. Correlations stand in
        place of the entries of a Cholesky factor.
        """
        estimates = self.estimates
        table = self._table(estimates.shown, list(estimates.rows), level)
        robust = "; cluster-robust standard errors" * self.robust
        notes = [f"{100 * level:g}% Wald intervals{robust}."]
        if self.boundary:
            notes.append(
                f"On the boundary, so without a standard error: {', '.join(self.boundary)}."
            )
        if weak := dict.fromkeys(estimates.space.sites[estimates.weak]):
            notes.append(f"Weakly determined, so prefer remarg.profile: {', '.join(weak)}.")
        return table.noted(notes)

    def derive(
        self, function: Callable[[dict[str, Any]], Any], level: float = 0.95
    ) -> pd.DataFrame:
        """Tabulate a function of the parameters, with standard errors by the delta method.

        The function takes a dict like `params`, and returns a number, an array or a dict of them.
        """

        def named(z: np.ndarray) -> Mapping[str, Any]:
            result = function(self.estimates.values(z))
            return dict(result) if isinstance(result, Mapping | pd.Series) else {"value": result}

        labels = [
            f"{name}[{', '.join(map(str, at))}]" if at else name
            for name, value in named(self.estimates.z).items()
            for at in np.ndindex(np.shape(value))
        ]

        def flat(z: np.ndarray) -> np.ndarray:
            return np.concatenate([np.zeros(0), *map(np.ravel, named(z).values())])

        at_estimates = flat(self.estimates.z)
        if at_estimates.dtype.kind != "f" or np.isnan(at_estimates).any():
            raise StructureError(
                f"The function must return numbers, but gives {at_estimates} at the estimates."
            )
        return self._table(flat, labels, level)

    def _heading(self) -> list[str]:
        criteria = (
            f"log likelihood {self.log_likelihood:.3f}, AIC {self.aic:.1f}, BIC {self.bic:.1f}"
        )
        return [f"{self.method} fit: {'; '.join(self.likelihood.parts.describe())}", criteria]

    def __repr__(self) -> str:
        return "\n".join([*self._heading(), repr(self.summary())])

    def _repr_html_(self) -> str:
        return f"<p>{'<br>'.join(map(escape, self._heading()))}</p>{self.summary()._repr_html_()}"


def require_fit(fit: Any) -> Fit:
    """Refuse anything but a fit of the marginal likelihood."""
    if not isinstance(fit, Fit) or fit.method not in ("ML", "REML", "MAP"):
        what = f"a {fit.method} fit" if isinstance(fit, Fit) else type(fit).__name__
        raise StructureError(f"Expected the result of fit_ml or fit_map, not {what}.")
    return fit
