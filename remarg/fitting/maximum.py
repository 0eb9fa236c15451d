"""Maximum likelihood and posterior modes."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from remarg.errors import FitError, StructureError
from remarg.fitting.estimates import Estimates, jacobian
from remarg.fitting.metric import LARGE
from remarg.fitting.objective import Objective
from remarg.fitting.restarts import Restarts
from remarg.fitting.restricted import Restricted
from remarg.fitting.result import Fit
from remarg.fitting.search import CLOSE, Failed, Problem, Search
from remarg.fitting.starts import climbs, prior_centre
from remarg.frontend.call import unknown_site
from remarg.frontend.sites import FITTED, Aspect, Support
from remarg.integrate.rule import Rule
from remarg.likelihood import form
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.covariance import covariances
from remarg.likelihood.likelihood import Likelihood
from remarg.likelihood.parameters import Space, unconstrain
from remarg.likelihood.total import Point, Total

MOST_PARAMETERS = 2000
_QUIET_SECONDS = 5


class _Watched:
    """An objective that shows its progress once a search has taken a while."""

    def __init__(self, objective: Objective, bar: Any) -> None:
        self._objective, self._bar = objective, bar
        self.rules, self.size = objective.rules, objective.size

    def __call__(
        self, z: np.ndarray, rule: Rule, near: Point | None = None, gradient: bool = True
    ) -> Point:
        point = self._objective(z, rule, near, gradient)
        self._bar.set_postfix_str(f"log likelihood {point.log_likelihood:.3f}", refresh=False)
        self._bar.update()
        return point


def require_likelihood(lik: Any) -> BoundModel:
    """Return the first part of what should be a bound likelihood."""
    if not isinstance(lik, Likelihood):
        raise StructureError(
            f"Expected a Likelihood, not {type(lik).__name__}. Bind the data first: "
            "marginalize(model, effects).bind(*args, **kwargs)."
        )
    return lik.parts[0]


def problem(part: BoundModel, space: Space, objective: Objective) -> Problem:
    sites = space.sites
    if len(sites) > MOST_PARAMETERS:
        largest = max(space.layout, key=lambda entry: np.prod(entry[1]))[0]
        raise FitError(
            f"The model has {len(sites):,} parameters, most in {largest!r}, and the limit is "
            f"{MOST_PARAMETERS:,}. Integrate that site out too, or use numpyro's own NUTS or SVI."
        )
    labels: list[str] = []
    for name, free in space.layout:
        elementwise = free == part.traced.sites[name].shape
        labels += part.naming.elements(name) if elementwise else [name] * int(np.prod(free))

    def describe(which: np.ndarray) -> str:
        names = list(dict.fromkeys(np.array(labels)[which]))
        return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")

    return Problem(objective, space.bounded(part), describe)


def starting_point(part: BoundModel, space: Space, start: Mapping[str, Any] | None) -> np.ndarray:
    """Return the user's values where given, a param's initial value, and otherwise zero."""
    free = part.function({}, part.traced.select(Aspect.FREE, space.names)).on_host({})
    z = space.join(free)
    if start is None:
        return z
    return unconstrain(part, space, part.values("start", start, space.names, ()), z)


def _require_influence(task: Problem, total: Total, z: np.ndarray) -> None:
    """Refuse the parameters that change nothing, such as the coefficient of a column of zeros."""
    points = [total(z + size * np.cos(np.arange(len(z))), total.rules[0]) for size in (1e-9, 0.1)]
    slopes = [point.gradient for point in points if np.isfinite(point.value)]
    if slopes and (idle := ~np.any(slopes, axis=0)).any():
        raise FitError(
            f"The data do not identify {task.describe(idle)}: nothing in the likelihood depends on "
            "it, as when its column is all zeros or no row has its level. Drop it."
        )


def _refuse_separation(estimates: Estimates) -> None:
    """Refuse a fit in which half of the estimates are infinite, unless they are logs of sds."""
    if not (running := set(estimates.limits)):
        return
    start = starting_point(estimates.part, estimates.space, None)
    for covariance in covariances(estimates.part, estimates.space, start):
        running -= set(np.flatnonzero(covariance.coordinates(start)).tolist())
    if running and np.mean(infinite := estimates.infinite(estimates.shown) != 0) >= 0.5:
        rising = ", ".join(np.array(list(estimates.rows))[infinite][:8])
        raise FitError(
            f"The likelihood keeps rising as {rising} grows without bound, which leaves little to "
            "estimate. The outcomes are probably separated by a covariate: drop it, or use fit_map "
            "with a proper prior."
        )


def maximise(
    part: BoundModel, space: Space, objective: Objective, total: Any, start: Any
) -> Search:
    """Return a finished search, or raise `FitError` or `AccuracyError`."""
    z = starting_point(part, space, start)
    with tqdm(desc="fitting", unit=" evaluations", delay=_QUIET_SECONDS, leave=False) as bar:
        task = problem(part, space, _Watched(objective, bar))
        try:
            restarts = Restarts(total.parts, space, z)
            close = 0.05 if objective.size < LARGE else 2.0
            tries = form.starts(part)
            search = climbs(task, z, tries, prior_centre(space) if tries > 1 else None)[0]
            if not search.point.gradient.all():
                _require_influence(task, total, z)
            search = search if start else restarts.whitened(search)
            search.approach(close)
            search = restarts.highest(search, close)
            search.finish()
        except Failed as failure:
            _require_influence(task, total, z)
            total.require(failure.point)
            raise FitError(
                "The log likelihood or its gradient is not finite at any starting point that was "
                f"tried for {space.names}. Give starting values with `start=`."
            ) from None
    total.require(search.point)
    if search.distance > CLOSE / 10:
        step = search.metric.step(search.point.gradient)
        search.point = total.extrapolated(search.point, step, search.distance**2 / 2)
    return search


def sandwich(total: Total, search: Search, basis: np.ndarray) -> np.ndarray:
    """Return a root of the cluster-robust covariance, from a root of the model-based one."""
    point, rule = search.point, search.working
    for site in total.parts.unplaced:
        raise site.refusal("the sandwich estimate of the standard errors")

    def terms(z: np.ndarray) -> np.ndarray:
        return total.contributions(total(z, rule, point, gradient=False))[0]

    times = total.contributions(point)[1]
    if (count := int(total.parts.add_up(np.count_nonzero(times)))) <= basis.shape[1]:
        raise FitError(
            f"Robust standard errors need more independent subjects than parameters, but there are "
            f"{count} for {basis.shape[1]}. Pass robust=False."
        )
    scores = jacobian(terms, point.z, basis)
    scores = scores[times > 0] * np.sqrt(times[times > 0, None])
    values, vectors = np.linalg.eigh(total.parts.add_up(scores.T @ scores))
    return basis @ vectors * np.sqrt(np.maximum(values, 0))


def _reml_sites(part: BoundModel, space: Space, reml: str | Iterable[str]) -> tuple[str, ...]:
    names = (reml,) if isinstance(reml, str) else tuple(reml)
    for name in names:
        if name not in space.names:
            raise StructureError(f"In `reml`: {unknown_site(name, space.names, 'parameter')}")
    real = all(part.traced.sites[name].support == Support.REAL for name in names)
    if not (real and form.is_gaussian_in(part, names)):
        raise StructureError(
            f"REML needs a Gaussian model whose mean is linear in unconstrained {list(names)}. "
            "Leave `reml` out to fit by maximum likelihood."
        )
    return names


def fit(
    lik: Likelihood,
    method: str,
    start: Mapping[str, Any] | None = None,
    robust: bool = False,
    reml: str | Iterable[str] = (),
    names: tuple[str, ...] | None = None,
) -> Fit:
    """Fit the named sites, or all that there are."""
    part = lik.parts[0]
    names = part.visible(*FITTED) if names is None else names
    space = Space.of(part, names)
    if method == "ML":
        form.require_integrated(part, names)
    fixed = _reml_sites(part, space, reml) if reml else ()
    objective, total = objectives(lik, space, method, fixed)
    search = maximise(part, space, objective, total, start)
    point, basis = search.point, search.metric.basis
    if robust:
        basis = sandwich(total, search, basis)
    elif isinstance(objective, Restricted):
        basis = objective.decoupled(point, basis)
    estimates = Estimates(
        part, names, point.z, basis, search.pinned, lik.parts.per_part, search.limits
    )
    _refuse_separation(estimates)
    method, value = "REML" if fixed else method, float(point.log_likelihood)
    return Fit(lik, method, value, robust, estimates, search.working, fixed)


def objectives(
    lik: Likelihood, space: Space, method: str, reml: tuple[str, ...]
) -> tuple[Any, Total]:
    """Return what a method maximises, and the total inside it."""
    total = Total(lik.parts, space, (1, 0) if method == "MAP" else None)
    return Restricted(total, np.isin(space.sites, reml)) if reml else total, total


def refit(earlier: Fit, lik: Likelihood) -> np.ndarray:
    """Return the estimate for data like those of an earlier fit, starting from what it learnt."""
    estimates, part = earlier.estimates, lik.parts[0]
    space = Space.of(part, estimates.fitted)
    objective, total = objectives(lik, space, earlier.method, earlier.reml)
    if not estimates.pinned.any():
        with suppress(FitError, Failed):
            start = objective(estimates.z, earlier.working)
            rung = objective.rules.index(earlier.working)
            search = Search(problem(part, space, objective), start, rung)
            if earlier.robust or earlier.reml or not search.repeat(estimates.basis):
                search.approach(0.05)
                search.finish()
            return search.point.z
    return maximise(part, space, objective, total, None).point.z


def fit_ml(
    lik: Likelihood,
    *,
    start: Mapping[str, Any] | None = None,
    robust: bool | None = None,
    reml: str | Iterable[str] = (),
) -> Fit:
    """Maximise the marginal likelihood. The priors give the parameters' supports and nothing else.

    Parameters
    ----------
    start
        Constrained starting values for some or all sites. None are needed.
    robust
        Whether to give cluster-robust (sandwich) standard errors. By default, only under `weights`.
    reml
        For a Gaussian model, the sites of the fixed coefficients: integrate them out too, under a
        flat prior, as ``lmer`` does by default.

    Raises
    ------
    FitError
        If there is no maximum, or no single one, or a random effect is not integrated out.
    AccuracyError
        If an integral cannot be verified at the maximum.
    """
    require_likelihood(lik)
    return fit(lik, "ML", start, lik.parts.weighted if robust is None else robust, reml)


def fit_map(lik: Likelihood, *, start: Mapping[str, Any] | None = None) -> Fit:
    """Find the posterior mode on the constrained scale, with no Jacobian, as `AutoDelta` does.

    The standard errors come from the curvature of the log posterior.
    """
    require_likelihood(lik)
    return fit(lik, "MAP", start)
