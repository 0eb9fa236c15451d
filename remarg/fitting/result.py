"""The result of a fit: from the `Estimates` that a search found to the numbers that users read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from html import escape
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

from remarg.errors import StructureError
from remarg.fitting.estimates import Estimates, Function, jacobian
from remarg.fitting.satterthwaite import Satterthwaite
from remarg.integrate.rule import Rule
from remarg.ir.types import AnyArray
from remarg.likelihood.likelihood import Likelihood
from remarg.likelihood.noted_table import NotedTable
from remarg.likelihood.parameters import flatten, unflatten
from remarg.likelihood.total import Total

Method = Literal["ML", "REML", "MAP", "plug-in", "complete-data"]

_SHOWN_ERROR = 1e-3  # a smaller one would not reach the log likelihood's last printed digit


def quantile(level: float) -> float:
    """Return the normal quantile for a two-sided interval."""
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise StructureError(f"`level` must lie between 0 and 1, such as 0.95, not {level!r}.")
    return float(ndtri(0.5 + level / 2))


def t_quantile(level: float, df: np.ndarray) -> np.ndarray:
    """Return Student's quantiles for two-sided intervals: the normal one where `df` is infinite."""
    return np.where(np.isinf(df), quantile(level), stdtrit(df, 0.5 + level / 2))


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Estimates at a maximum, with standard errors from the observed information.

    `fit_ml`, `fit_map` and `fit_variant` return one. It prints as its `summary`.

    Attributes
    ----------
    likelihood : Likelihood
        What was fitted.
    method : {"ML", "REML", "MAP", "plug-in", "complete-data"}
        What was maximised.
    log_likelihood : float
        At the estimates, without the priors. Under REML, the restricted log likelihood.
    error : float
        The estimated bound on the error of `log_likelihood`. It is NaN under a fixed `rule`.
    robust : bool
        Whether the standard errors are the cluster-robust (sandwich) ones.
    reml : tuple of str
        The sites of the coefficients that REML integrated out.
    converged : bool
        Always true: a search that does not converge raises `FitError`.
    params, se : dict of str to numpy.ndarray
        The estimates and their standard errors, by site.
    cov : pandas.DataFrame
        The covariance of the estimates.
    boundary : tuple of str
        The sites with an estimate at a boundary.
    df : int
        The number of free parameters.
    aic, bic : float
        Akaike's and Schwarz's information criteria.

    Examples
    --------
    >>> import remarg
    >>> from remarg_models import environment
    >>> fit = remarg.fit_ml(environment.likelihood())
    >>> print(f"{fit.params['sigma']:.1f} ({fit.se['sigma']:.1f})")
    2.9 (0.2)
    >>> fit.df, round(fit.aic), fit.boundary
    (3, 2527, ())
    >>> list(fit.cov.columns)
    ['alpha', 'beta', 'sigma']
    """

    likelihood: Likelihood
    method: Method
    log_likelihood: float
    error: float
    robust: bool
    estimates: Estimates
    working_rule: Rule
    reml: tuple[str, ...] = ()
    converged: bool = True

    def __post_init__(self) -> None:
        # Processes evaluate together, and just one of them may go on to print the fit.
        if self.reml and self.likelihood.parts.distributed:
            _ = self._satterthwaite

    @cached_property
    def _satterthwaite(self) -> Satterthwaite | None:
        """None unless the standard errors are REML's own, which a sandwich's are not."""
        if not self.reml or self.robust:
            return None
        total = Total(self.likelihood.parts, self.estimates.space, None)
        return Satterthwaite.of(total, self.estimates, self.reml)

    @cached_property
    def _params(self) -> dict[str, np.ndarray]:
        return self.estimates.values(self.estimates.z)

    @cached_property
    def _se(self) -> Mapping[str, AnyArray]:
        errors = self.estimates.errors(lambda z: flatten(self.estimates.values(z).values()))
        return unflatten(errors, [(name, value.shape) for name, value in self._params.items()])

    @property
    def params(self) -> dict[str, np.ndarray]:
        """The estimates by site, on the constrained scale, as a copy.

        Deterministic sites are included if they depend on the parameters and on no effect.
        """
        return {name: np.array(value)[()] for name, value in self._params.items()}

    @property
    def se(self) -> dict[str, np.ndarray]:
        """The standard errors by site; NaN for an estimate on the boundary."""
        return {name: np.array(value)[()] for name, value in self._se.items()}

    @property
    def boundary(self) -> tuple[str, ...]:
        """The sites that have an estimate on the boundary of their support, or an infinite one."""
        estimates = self.estimates
        names = list(estimates.space.sites[estimates.at_boundary != 0])
        if estimates.limits:
            pairs = zip(
                estimates.entries.values(), estimates.infinite(estimates.shown), strict=True
            )
            names += [name for (name, _), sign in pairs if sign and name in estimates.fitted]
        return tuple(dict.fromkeys(names))

    @property
    def cov(self) -> pd.DataFrame:
        """The covariance of the parameters, labelled as in `summary`."""
        estimates = self.estimates
        own = [name in estimates.space.names for name, _ in estimates.entries.values()]
        slopes = jacobian(estimates.shown, estimates.z, estimates.root)
        labels = list(estimates.entries)
        return pd.DataFrame(slopes @ slopes.T, labels, labels).loc[own, own]

    @property
    def df(self) -> int:
        """The number of free parameters."""
        return len(self.estimates.z)

    @property
    def aic(self) -> float:
        """Akaike's criterion, ``-2 * log_likelihood + 2 * df``."""
        return -2 * self.log_likelihood + 2 * self.df

    @property
    def bic(self) -> float:
        """Schwarz's criterion, ``-2 * log_likelihood + log(n) * df``.

        Here n is the number of subjects that have an observation, after `counts`. A crossed design
        may be a single block, so there n counts the levels of the largest factor.
        """
        parts = self.likelihood.parts
        people = parts.people
        if parts[0].is_crossed:
            people = max(people, parts.add_up(sum(part.levels for part in parts)))
        return -2 * self.log_likelihood + float(np.log(people)) * self.df

    def degrees_of_freedom(self, slopes: ArrayLike) -> np.ndarray:
        """Return Satterthwaite's degrees of freedom for linear combinations of the parameters.

        `summary` and `derive` show them, and work out the slopes for you.

        Parameters
        ----------
        slopes : array_like
            Each combination's derivatives by the `df` unconstrained parameters, on the last axis.
            The sites are in the model's order, and a coefficient is its own unconstrained value.

        Returns
        -------
        numpy.ndarray
            One for each combination. It is infinite unless the fit is by REML, without robust
            standard errors, and the combination involves a coefficient.

        Raises
        ------
        StructureError
            If the last axis of `slopes` has another length.

        Examples
        --------
        >>> import remarg
        >>> from remarg_models import environment
        >>> remarg.fit_ml(environment.likelihood()).degrees_of_freedom([[0, 1, 0]])
        array([inf])
        """
        slopes = np.asarray(slopes, float)
        if slopes.shape[-1:] != (self.df,):
            raise StructureError(
                f"`slopes` has shape {slopes.shape}, but needs a last axis of {self.df}: one for "
                f"each free element of {self.estimates.space.names}."
            )
        return df_along_root(self, slopes @ self.estimates.root)

    def _table(self, function: Function, labels: list[str], level: float) -> NotedTable:
        estimates, df = self.estimates, np.full(len(labels), np.inf)
        errors, signs = estimates.errors(function), estimates.infinite(function)
        if self._satterthwaite is not None:
            df = self._satterthwaite(jacobian(function, estimates.z, estimates.root))
        lower, upper = estimates.interval(function, t_quantile(level, df)).T
        values = np.where(signs, np.copysign(np.inf, signs), function(estimates.z))
        columns = {"estimate": values, "se": errors, "lower": lower, "upper": upper}
        if self._satterthwaite is not None:
            columns["df"] = np.where(np.isnan(errors), np.nan, df)
        return NotedTable(columns, index=labels)

    def summary(self, level: float = 0.95) -> NotedTable:
        """Tabulate the estimates, their standard errors and their intervals.

        A Wald interval is taken on the unconstrained scale and mapped back. Under REML the
        coefficients have t intervals, on Satterthwaite's degrees of freedom, unless the standard
        errors are robust. Correlations stand in place of the entries of a Cholesky factor.

        Parameters
        ----------
        level : float, optional
            The confidence level, between 0 and 1.

        Returns
        -------
        pandas.DataFrame
            The columns "estimate", "se", "lower" and "upper", with a row for each element of each
            site. With t intervals there is also "df", which is infinite for a Wald interval. An
            estimate at a boundary has NaN in all but the first. Notes print below the table.

        Raises
        ------
        StructureError
            If `level` is out of range.

        Examples
        --------
        >>> import remarg
        >>> from remarg_models import environment
        >>> fit = remarg.fit_ml(environment.likelihood())
        >>> fit.summary().loc["sigma"].round(1).to_dict()
        {'estimate': 2.9, 'se': 0.2, 'lower': 2.5, 'upper': 3.3}
        """
        estimates = self.estimates
        table = self._table(estimates.shown, list(estimates.entries), level)
        robust = "; cluster-robust standard errors" * self.robust
        notes = [f"{100 * level:g}% Wald intervals{robust}."]
        if "df" in table:
            notes = [
                f"{100 * level:g}% intervals: t on Satterthwaite's df, or Wald where df is inf."
            ]
        if boundary := self.boundary:
            notes.append(f"On the boundary, so without a standard error: {', '.join(boundary)}.")
        if weak := dict.fromkeys(estimates.space.sites[estimates.weak]):
            notes.append(f"Weakly determined, so prefer remarg.profile: {', '.join(weak)}.")
        return table.noted(notes)

    def derive(
        self, function: Callable[[dict[str, np.ndarray]], Any], level: float = 0.95
    ) -> pd.DataFrame:
        """Tabulate a function of the parameters, with standard errors by the delta method.

        Under REML a function of the coefficients has a t interval, as in `summary`.

        Parameters
        ----------
        function : callable
            Takes a dict like `params`, and returns a number, an array or a dict of them.
        level : float, optional
            The confidence level, between 0 and 1.

        Returns
        -------
        pandas.DataFrame
            The columns of `summary`, with a row for each number that `function` returns.

        Raises
        ------
        StructureError
            If `function` gives NaN or no real number at the estimates, or `level` is out of range.

        Examples
        --------
        >>> import remarg
        >>> from remarg_models import environment
        >>> fit = remarg.fit_ml(environment.likelihood())
        >>> import numpy as np
        >>> table = fit.derive(lambda params: {"odds ratio": np.exp(params["beta"])})
        >>> table.loc["odds ratio"].round(1).to_dict()
        {'estimate': 1.2, 'se': 0.2, 'lower': 1.0, 'upper': 1.6}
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
            return flatten(named(z).values())

        at_estimates = flat(self.estimates.z)
        if at_estimates.dtype.kind != "f" or np.isnan(at_estimates).any():
            raise StructureError(
                f"The function must return numbers, but gives {at_estimates} at the estimates."
            )
        return self._table(flat, labels, level)

    def _heading(self) -> list[str]:
        error = f" ± {self.error:.2g}" if self.error > _SHOWN_ERROR else ""
        return [
            f"{self.method} fit: {'; '.join(self.likelihood.parts.describe())}",
            f"log likelihood {self.log_likelihood:.3f}{error}, "
            f"AIC {self.aic:.1f}, BIC {self.bic:.1f}",
        ]

    def __repr__(self) -> str:
        return "\n".join([*self._heading(), repr(self.summary())])

    def _repr_html_(self) -> str:
        return f"<p>{'<br>'.join(map(escape, self._heading()))}</p>{self.summary()._repr_html_()}"


def df_along_root(fit: Fit, slopes: np.ndarray) -> np.ndarray:
    """Return `Fit.degrees_of_freedom` from slopes along the root of the estimates' covariance."""
    if fit._satterthwaite is None:
        return np.full(slopes.shape[:-1], np.inf)
    return fit._satterthwaite(slopes)


def require_fit(fit: object) -> Fit:
    """Refuse anything but a fit of the marginal likelihood."""
    if not isinstance(fit, Fit) or fit.method not in ("ML", "REML", "MAP"):
        what = f"a {fit.method} fit" if isinstance(fit, Fit) else type(fit).__name__
        raise StructureError(f"Expected the result of fit_ml or fit_map, not {what}.")
    return fit
