"""Maximum likelihood and posterior modes: the steps of a fit, in order.

It takes a `Likelihood`, and gives a `Fit` or raises an error that says why there is none.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress

import numpy as np
from jax.typing import ArrayLike

from remarg.backend.progress import progress
from remarg.errors import FitError, StructureError
from remarg.fitting.convergence import NEAR, approach, finish, repeat
from remarg.fitting.estimates import Estimates, jacobian
from remarg.fitting.objective import MOST_NAMED, Objective
from remarg.fitting.restarts import Restarts
from remarg.fitting.restricted import Restricted
from remarg.fitting.result import Fit, Method
from remarg.fitting.scaling_up import scaled_up
from remarg.fitting.search import CLOSE, NotFinite, Search
from remarg.fitting.starts import prior_centre, rough_searches
from remarg.fitting.whitened import whitened_search
from remarg.frontend.call import unknown_site
from remarg.frontend.sites import FITTED, Support
from remarg.likelihood import form
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.covariance import covariances
from remarg.likelihood.likelihood import Likelihood
from remarg.likelihood.parameters import Space, starting_point
from remarg.likelihood.total import Total

_NEAR_IF_LARGE = 2.0  # standard errors; a large objective is still quadratic that far out
_NEGLIGIBLE_STEP = CLOSE / 10  # standard errors; a shorter last step is not worth taking
_CEILING = 8.0  # above the start, on a log scale: sums over some thousands of counts are quick
_PROBES = (1e-9, 0.1)  # moves off the start, where a gradient may vanish by symmetry alone


def require_likelihood(lik: object) -> BoundModel:
    """Return the first part of what should be a bound likelihood."""
    if not isinstance(lik, Likelihood):
        raise StructureError(
            f"Expected a Likelihood, not {type(lik).__name__}. Bind the data first: "
            "marginalize(model, effects).bind(*args, **kwargs)."
        )
    return lik.parts[0]


def _require_influence(objective: Objective, z: np.ndarray) -> None:
    """Refuse the parameters that change nothing, such as the coefficient of a column of zeros."""
    way = np.cos(np.arange(len(z)))
    points = [objective.total(z + size * way, objective.rules[0]) for size in _PROBES]
    slopes = [point.gradient for point in points if np.isfinite(point.value)]
    if slopes and (idle := ~np.any(slopes, axis=0)).any():
        raise FitError(
            f"The data do not identify {objective.describe(idle)}: nothing in the likelihood "
            "depends on it, as when its column is all zeros or no row has its level. Drop it."
        )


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


def _converged(search: Search, restarts: Restarts, start: np.ndarray, close: float) -> Search:
    """Take a rough search to the highest maximum."""
    awkward = restarts.awkward(start) or restarts.awkward(search.point.z)
    if not awkward:
        search = restarts.whitened(search)
        approach(search, close)
    if awkward := awkward or restarts.awkward(search.point.z):
        search, finished = whitened_search(search, awkward)
        if finished:
            return search
        approach(search, close)
    search = restarts.highest(search, close)
    finish(search)
    return search


def _searched(objective: Objective, z: np.ndarray, centre: np.ndarray | None, tries: int) -> Search:
    """Return a finished search from `z`: by way of a subsample, if the subjects are many."""
    restarts, close = Restarts(objective.total, z), _NEAR_IF_LARGE if objective.is_large else NEAR
    sample = _on_subsample(objective, z, centre, tries)
    if sample and not restarts.awkward(sample.point.z):
        search, finished = scaled_up(sample, objective)
        return search if finished else _converged(search, restarts, sample.point.z, close)
    search = rough_searches(objective, z, tries, centre)[0]
    if not search.point.gradient.all():
        _require_influence(objective, z)
    return _converged(search, restarts, z, close)


def _on_subsample(
    objective: Objective, z: np.ndarray, centre: np.ndarray | None, tries: int
) -> Search | None:
    """Return a finished search of a subsample, if there is one and its maximum is an inner one."""
    if (total := objective.total.subsample()) is None:
        return None
    # A sample may lack a rare level, or be separated where the whole is not.
    with suppress(FitError):
        search = _searched(Objective(total, objective.reml), z, centre, tries)
        return search if search.free.all() else None
    return None


def _maximise(
    objective: Objective, start: object = None, progress_bar: bool | None = False
) -> Search:
    """Return a finished search, or raise `FitError` or `AccuracyError`."""
    total, space = objective.total, objective.space
    z, tries = starting_point(objective.part, space, start), form.starts(objective.part)
    objective.ceiling = _CEILING + z[objective.costly].max(initial=0)
    objective.bar = progress("fitting", progress_bar)
    try:
        search = _searched(objective, z, prior_centre(space) if tries > 1 else None, tries)
    except NotFinite as failure:
        _require_influence(objective, z)
        total.require(failure.point)
        raise FitError(
            "The log likelihood or its gradient is not finite at any starting point that was "
            f"tried for {space.names}. Give starting values with `start=`."
        ) from None
    finally:
        objective.bar.close()
    total.require(search.point)
    if search.distance > _NEGLIGIBLE_STEP:
        search.point = total.extrapolated(search.point, search.step, search.distance**2 / 2)
    return search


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
    search = _maximise(objective, start, progress_bar)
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
    return _maximise(objective).point.z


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
