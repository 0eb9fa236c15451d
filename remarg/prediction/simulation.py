"""New data from a model, and the parametric bootstrap.

`simulate` takes a fit or draws, and returns arrays by site. `bootstrap` takes a fit, and returns a
table of the estimates from data simulated at it.
"""

import sys
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from remarg.backend.progress import progress
from remarg.errors import FitError, RemargError, StructureError
from remarg.fitting.maximum import refit, require_highest
from remarg.fitting.result import Fit, require_fit
from remarg.frontend.sites import Kind
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.handler import marginalize
from remarg.likelihood.likelihood import Likelihood
from remarg.likelihood.noted_table import NotedTable
from remarg.likelihood.parts import Parts
from remarg.newdata.arguments import Changes
from remarg.newdata.design import bound_to_design
from remarg.newdata.feedback import feedback
from remarg.newdata.replicates import drawn_outcomes, rebinder, redraw, require_simulable
from remarg.prediction.sources import Source, require_whole


def _held(part: BoundModel, effects: Mapping[str, ArrayLike] | None) -> dict[str, np.ndarray]:
    """Check the values at which the user holds some effects."""
    units = part.effects
    held = part.values("effects", effects, units, ())
    if len(held) < len(units) and (others := [name for name in effects or () if name not in held]):
        raise StructureError(
            f"`effects` can hold only the integrated sample sites {units}, not {others}."
        )
    return held


def simulate(
    source: Fit | Likelihood | marginalize,
    params: object = None,
    *,
    seed: int,
    data: Changes = None,
    draws: int | None = None,
    effects: Mapping[str, ArrayLike] | None = None,
) -> dict[str, np.ndarray]:
    """Draw new effects and outcomes, on the bound design or on one that has no outcomes yet.

    Event times are not censored, and `counts` play no part. Outcomes are drawn in order, so one
    that the model takes from an earlier `sample` is the drawn one.

    Parameters
    ----------
    source : Fit, Likelihood or marginalize
        A fit, whose estimates are used; a likelihood, with `params`; or a model that has not been
        bound, with `params` and `data`.
    params : dict or arviz container, optional
        Without a fit: the parameters' values by site, or posterior draws of them, either in a
        container or in a dict with the draws on each first axis.
    seed : int
        The same seed gives the same draws.
    data : dict or DataFrame, optional
        For a model that has not been bound: its arguments by name, with the outcomes left out or
        None.
    draws : int, optional
        How many sets to draw, on a first axis. By default one set, without that axis, or one for
        each posterior draw.
    effects : dict, optional
        Hold these effects at these values, by site.

    Returns
    -------
    dict of numpy.ndarray
        By site: the true effects, the outcomes, and the deterministic sites that the effects reach.

    Raises
    ------
    StructureError
        If an argument is invalid, or a site's law is computed from observed outcomes, which the
        draws would not replace.

    Examples
    --------
    >>> import remarg
    >>> from remarg_models import free_throws
    >>> params = {"alpha": 1.2, "sigma": 0.4}
    >>> drawn = remarg.simulate(free_throws.likelihood(), params, seed=0, draws=3)
    >>> sorted(drawn), drawn["made"].shape
    (['made', 'p', 'u'], (3, 20))

    Before there are any outcomes:

    >>> from remarg_models import environment
    >>> marginal = remarg.marginalize(environment.model, "u")
    >>> design = {"person": np.repeat(np.arange(50), 2), "taxes": np.tile([1, 0], 50)}
    >>> params = {"alpha": -1.8, "beta": 0.2, "sigma": 2.9}
    >>> remarg.simulate(marginal, params, data=design, seed=0)["y"].shape
    (100,)
    """
    if isinstance(source, marginalize):
        given = getattr(params, "posterior", params if isinstance(params, Mapping) else ())
        source = Likelihood(Parts((bound_to_design(source, data, given),)))
    elif data is not None:
        raise StructureError(
            "`data` is for a model that has not been bound. For another design, call "
            "simulate(marginalize(model, effects), fit.params, data=...)."
        )
    known = replace(Source.of(source, params), fit=None)  # so that every draw is at the estimates
    parts, every = known.lik.parts, 1 if known.samples is None else sys.maxsize
    values, count = known.draws(every if draws is None else draws, seed)
    results = []
    for number, (part, held) in enumerate(zip(parts, parts.split(effects), strict=True)):
        held = {k: np.broadcast_to(v, (count, *v.shape)) for k, v in _held(part, held).items()}
        sites = part.named(Kind.EFFECT, Kind.DETERMINISTIC, Kind.OBSERVED)
        wanted = [name for name in sites if name in part.hidden or name in feedback(part).laws]
        seeds = [seed, parts.offset, number]
        results.append(redraw(part, {**values, **held}, count, seeds, wanted))
    joined = {name: parts.joined(name, [r[name] for r in results], 1) for name in results[0]}
    single = draws is None and known.samples is None
    return {name: value[0] if single else value for name, value in joined.items()}


def bootstrap(
    fit: Fit, replicates: int = 200, *, seed: int, progress_bar: bool | None = None
) -> pd.DataFrame:
    """Refit a model to data simulated from its own estimates.

    Parameters
    ----------
    fit : Fit
        The result of `fit_ml` or `fit_map`. Each replicate is fitted by the same method.
    replicates : int, default 200
        How many data sets to draw.
    seed : int
        The same seed gives the same data sets.
    progress_bar : bool, optional
        Whether to show a progress bar. By default only on a terminal or in a notebook.

    Returns
    -------
    pandas.DataFrame
        A row for each replicate, with a column for each row of ``fit.summary()``. A replicate that
        has no estimate is NaN.

    Raises
    ------
    StructureError
        If the model does not say how to draw its data, as with censoring, a `numpyro.factor`,
        `counts` or `weights`, or if the data are in several parts.
    FitError
        If no replicate has an estimate.

    Examples
    --------
    >>> import remarg
    >>> from remarg_models import free_throws
    >>> fit = remarg.fit_ml(free_throws.likelihood())
    >>> estimates = remarg.bootstrap(fit, 3, seed=0)
    >>> len(estimates), list(estimates.columns)
    (3, ['alpha', 'sigma'])
    """
    part = require_fit(fit).likelihood.parts.only("The bootstrap")
    require_whole(replicates=replicates, seed=seed)
    require_simulable(part)
    rows, failures = np.full((replicates, len(fit.estimates.entries)), np.nan), []
    params = fit.estimates.space.params(fit.estimates.z)
    point, rebind = {name: np.asarray(value)[None] for name, value in params.items()}, None
    found = []
    for i in progress("bootstrap", progress_bar, range(replicates)):
        drawn = redraw(part, point, 1, [seed, i], drawn_outcomes(part))
        outcomes = {name: values[0] for name, values in drawn.items()}
        rebind = rebind or rebinder(part, outcomes)
        try:
            found.append(refit(fit, Likelihood(Parts((rebind(outcomes),)))))
            rows[i] = fit.estimates.shown(found[-1])
        except RemargError as error:
            failures.append(error)
    if len(failures) == replicates:
        raise FitError(f"No replicate could be fitted: {failures[0]}") from failures[0]
    require_highest(fit, found, "The bootstrap")
    count = len(failures)
    notes = [f"{count} replicates have no estimate; the first because: {e}" for e in failures[:1]]
    return NotedTable(rows, columns=list(fit.estimates.entries)).noted(notes)
