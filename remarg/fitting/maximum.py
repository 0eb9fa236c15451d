"""Maximum likelihood and posterior modes: the steps of a fit, in order.

It takes a `Likelihood`, and gives a `Fit` or raises an error that says why there is none.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress

import numpy as np
from jax.typing import ArrayLike

from remarg.errors import FitError, StructureError
from remarg.fitting.convergence import NEAR, approach, finish, repeat
from remarg.fitting.estimates import Estimates, jacobian
from remarg.fitting.highest import maximise
from remarg.fitting.objective import MOST_NAMED, Objective
from remarg.fitting.restricted import Restricted
from remarg.fitting.result import Fit, Method
from remarg.fitting.search import Search
from remarg.frontend.call import unknown_site
from remarg.frontend.sites import FITTED, Support
from remarg.likelihood import form
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.covariance import covariances
from remarg.likelihood.likelihood import Likelihood
from remarg.likelihood.parameters import Space, starting_point
from remarg.likelihood.total import Total

_HIGHER = 0.01  # than a fit's log likelihood, which no error of the search or the rule explains


def require_likelihood(lik: object) -> BoundModel:
    """Return the first part of what should be a bound likelihood."""
    if not isinstance(lik, Likelihood):
        raise StructureError(
            f"Expected a Likelihood, not {type(lik).__name__}. Bind the data first: "
            "marginalize(model, effects).bind(*args, **kwargs)."
        )
    return lik.parts[0]


def _refuse_separation(estimates: Estimates, costly: np.ndarray) -> None:
    """Refuse a fit in which half of the estimates are infinite, if that is for separation.

    It is not if they are logs of sds, or the `costly` parameters of a count's law.
    """
    if not (running := set(estimates.limits) - set(np.flatnonzero(costly).tolist())):
        return
    start = starting_point(estimates.part, estimates.space)
    for covariance in covariances(estimates.part, estimates.space, start):
        running -= set(np.flatnonzero(covariance.columns).tolist())
    if running and np.mean(infinite := estimates.infinite(estimates.shown) != 0) >= 1 / 2:
        rising = ", ".join(np.array(list(estimates.entries))[infinite][:MOST_NAMED])
        raise FitError(
            f"The likelihood keeps rising as {rising} grows without bound, which leaves little to "
            "estimate. The outcomes are probably separated by a covariate: drop it, or use fit_map "
            "with a proper prior."
        )


def _sandwich(search: Search) -> np.ndarray:
    """Return a root of the cluster-robust covariance V (sum of s s') V.

    V is the model-based covariance, and s is the score of one subject.
    """
    total, point, root = search.objective.total, search.point, search.curvature.root
    for site in total.parts.unplaced:
        raise site.refusal("the sandwich estimate of the standard errors")

    def terms(z: np.ndarray) -> np.ndarray:
        return total.contributions(total(z, search.working_rule, point, gradient=False))[0]

    _, times = total.contributions(point)
    if (count := int(total.parts.add_up(np.count_nonzero(times)))) <= root.shape[1]:
        raise FitError(
            f"Robust standard errors need more independent subjects than parameters, but there are "
            f"{count} for {root.shape[1]}. Pass robust=False."
        )
    scores = jacobian(terms, point.z, root)[times > 0] * np.sqrt(times[times > 0, None])
    values, vectors = np.linalg.eigh(total.parts.add_up(scores.T @ scores))
    return root @ vectors * np.sqrt(np.maximum(values, 0))


def _reml_sites(part: BoundModel, space: Space, reml: str | Iterable[str]) -> tuple[str, ...]:
    names = (reml,) if isinstance(reml, str) else tuple(reml)
    for name in names:
        if name not in space.names:
            raise StructureError(f"In `reml`: {unknown_site(name, space.names, 'parameter')}")
    real = all(part.sites[name].support == Support.REAL for name in names)
    if not (real and form.is_gaussian_in(part, names)):
        raise StructureError(
            f"REML needs a Gaussian model whose mean is linear in unconstrained {list(names)}. "
            "Leave `reml` out to fit by maximum likelihood."
        )
    return names


def fit(
    lik: Likelihood,
    method: Method,
    start: object = None,
    robust: bool = False,
    reml: str | Iterable[str] = (),
    names: tuple[str, ...] | None = None,
    progress_bar: bool | None = None,
) -> Fit:
    """Fit the named sites, or all that there are."""
    part = require_likelihood(lik)
    names = part.visible(*FITTED) if names is None else names
    space = Space.of(part, names)
    if method == "ML":
        form.require_integrated(part, names)
    fixed = _reml_sites(part, space, reml) if reml else ()
    objective = objective_of(lik, space, method, fixed)
    search = maximise(objective, start, progress_bar)
    point, root = search.point, search.curvature.root
    if robust:
        root = _sandwich(search)
    elif objective.restricted:
        root = Restricted.of_mean(objective.total, fixed, point.z, search.free).decoupled(
            point, root
        )
    estimates = Estimates(
        part, names, point.z, root, search.at_boundary, lik.parts.per_part, search.limits
    )
    _refuse_separation(estimates, objective.costly)
    value = float(point.log_likelihood + search.remaining)
    error, rule = objective.total.error(point), search.working_rule
    return Fit(lik, "REML" if fixed else method, value, error, robust, estimates, rule, fixed)


def objective_of(lik: Likelihood, space: Space, method: Method, reml: tuple[str, ...]) -> Objective:
    """Return what a method maximises. MAP has a prior and no Jacobian."""
    return Objective(Total(lik.parts, space, (1, 0) if method == "MAP" else None), reml)


def require_no_higher(height: float, top: float, where: str) -> None:
    """Refuse to go on from a fit whose objective is `top`, if some point is clearly higher."""
    if height > top + _HIGHER:
        raise FitError(
            f"{where} meets a log likelihood {height - top:.3g} above the fit's, so the fit is at "
            "a local maximum. Fit again with other values for `start`."
        )


def require_highest(earlier: Fit, points: Iterable[np.ndarray], where: str) -> None:
    """Refuse a fit if its objective is clearly higher at one of some other points."""
    estimates, rule = earlier.estimates, earlier.working_rule
    objective = objective_of(earlier.likelihood, estimates.space, earlier.method, earlier.reml)
    top = objective(estimates.z, rule)
    remaining = max(earlier.log_likelihood - top.log_likelihood, 0)  # on the way to a limit
    for z in points:
        # A cheap rule may be far off away from the estimates, so the verified one decides.
        if (point := objective(z, rule, top, gradient=False)).value > top.value + remaining:
            height = objective(z, objective.rules[-1], point, gradient=False).value
            require_no_higher(height, top.value + remaining, where)


def refit(earlier: Fit, lik: Likelihood) -> np.ndarray:
    """Return the estimate for data like those of an earlier fit, starting from what it learnt."""
    estimates, rule = earlier.estimates, earlier.working_rule
    space = Space.of(lik.parts[0], estimates.fitted)
    objective = objective_of(lik, space, earlier.method, earlier.reml)
    if not estimates.at_boundary.any():
        with suppress(FitError):
            search = Search(objective, objective(estimates.z, rule), rule)
            # A robust or REML covariance is not the inverse of the objective's curvature.
            if earlier.robust or earlier.reml or not repeat(search, estimates.root):
                approach(search, NEAR)
                finish(search)
            return search.point.z
    return maximise(objective).point.z


def fit_ml(
    lik: Likelihood,
    *,
    start: Mapping[str, ArrayLike] | None = None,
    robust: bool | None = None,
    reml: str | Iterable[str] = (),
    progress_bar: bool | None = None,
) -> Fit:
    """Maximise the marginal likelihood.

    The priors give the parameters' supports, and have no other bearing on the estimates.

    Parameters
    ----------
    lik : Likelihood
        A marginal model, bound to its data.
    start : dict of str to array_like, optional
        Constrained starting values for some or all sites. None are needed.
    robust : bool, optional
        Whether to give cluster-robust (sandwich) standard errors. By default, only under `weights`.
    reml : str or iterable of str, optional
        For a Gaussian model, the sites of the fixed coefficients: integrate them out too, under a
        flat prior, as ``lmer`` does by default.
    progress_bar : bool, optional
        Whether to show one. By default, only on a terminal or in a notebook.

    Returns
    -------
    Fit
        The estimates, with their standard errors and the log likelihood.

    Raises
    ------
    FitError
        If there is no maximum, or no single one, or a random effect is not integrated out.
    AccuracyError
        If an integral cannot be verified at the maximum.
    StructureError
        If `lik` is not a bound likelihood, or `start` or `reml` does not suit the model.

    See Also
    --------
    fit_map : The posterior mode, which exists even where the outcomes are separated.
    profile : Intervals that suit variances.

    Examples
    --------
    >>> import remarg
    >>> from remarg_models import environment
    >>> fit = remarg.fit_ml(environment.likelihood())
    >>> print(f"{fit.params['beta']:.2f} ({fit.se['beta']:.2f})")
    0.21 (0.13)
    """
    require_likelihood(lik)
    robust = lik.parts.weighted if robust is None else robust
    return fit(lik, "ML", start, robust, reml, progress_bar=progress_bar)


def fit_map(
    lik: Likelihood,
    *,
    start: Mapping[str, ArrayLike] | None = None,
    progress_bar: bool | None = None,
) -> Fit:
    """Find the posterior mode on the constrained scale, with no Jacobian, as `AutoDelta` does.

    Parameters
    ----------
    lik : Likelihood
        A marginal model, bound to its data.
    start : dict of str to array_like, optional
        Constrained starting values for some or all sites. None are needed.
    progress_bar : bool, optional
        Whether to show one. By default, only on a terminal or in a notebook.

    Returns
    -------
    Fit
        The mode, with standard errors from the curvature of the log posterior.

    Raises
    ------
    FitError
        If there is no mode, or no single one.
    AccuracyError
        If an integral cannot be verified at the mode.
    StructureError
        If `lik` is not a bound likelihood, or `start` does not suit the model.

    Examples
    --------
    >>> import remarg
    >>> from remarg_models import environment
    >>> fit = remarg.fit_map(environment.likelihood())
    >>> print(fit.method, f"{fit.params['beta']:.2f}")
    MAP 0.21
    """
    return fit(lik, "MAP", start, progress_bar=progress_bar)
