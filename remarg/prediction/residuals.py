"""Randomised quantile residuals, which are uniform under the model whatever the outcome's law.

`residuals` takes a fit or draws and an observed site, and returns a labelled series.
"""

import sys

import numpy as np
import pandas as pd

from remarg.backend.progress import progress
from remarg.fitting.result import Fit
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.effect_sampler import one
from remarg.likelihood.likelihood import Likelihood
from remarg.newdata.residual_rows import ResidualRows, observed_site, residual_rows
from remarg.prediction.sources import Source, axis_name, require_whole

# Joined to the seed. Data that were simulated from the same seed, by numpy or by `simulate`, would
# otherwise share their random numbers with their own residuals.
_STREAM = 1996


def by_part(
    known: Source, site: str, population: bool, draws: int, seed: int, progress_bar: bool | None
) -> list[tuple[BoundModel, str, ResidualRows]]:
    """Return each part that has the site's rows, their site's name, and their residuals."""
    require_whole(draws=draws, seed=seed)
    parts, params = known.lik.parts, known.typical
    if known.samples is not None:
        samples, count = known.draws(sys.maxsize, seed)
        params = one(samples, int(np.random.default_rng([seed, _STREAM]).integers(count)))
    found = []
    with progress("residuals", progress_bar) as bar:
        for number, part in enumerate(parts):
            name, seeds = observed_site(part, site), [seed, _STREAM, parts.offset, number]
            # Rows of no subject, such as outside studies, may be the same in every part.
            if not (number and name in part.repeated):
                rows = residual_rows(part, name, params, population, draws, seeds, bar)
                found.append((part, name, rows))
    return found


def _labelled(part: BoundModel, name: str, rows: ResidualRows) -> pd.Series:
    naming, shape = part.naming, part.sites[name].shape
    places = np.unravel_index(rows.source, shape or (1,))
    labels = [naming.labels(name, axis)[at] if shape else at for axis, at in enumerate(places)]
    dims = enumerate(naming.dims[name] or [None])
    names = [axis_name(axis, dim) for axis, dim in dims]
    if part.subjects.counts is not None:
        labels, names = [*labels, rows.copy], [*names, "copy"]
    if len(names) == 1:
        return pd.Series(rows.residual, pd.Index(labels[0], name=names[0]))
    return pd.Series(rows.residual, pd.MultiIndex.from_arrays(labels, names=names))


def residuals(
    source: Fit | Likelihood,
    site: str,
    *,
    seed: int,
    params: object = None,
    population: bool = False,
    draws: int = 500,
    progress_bar: bool | None = None,
) -> pd.Series:
    """Return an outcome's randomised quantile residuals, which are uniform under the model.

    A row's residual is the probability of a smaller outcome than was observed. Where the outcome
    is discrete or censored, it is drawn from the range of probabilities that the row allows. By
    default the effects are drawn once, given the data, which makes the residuals independent too.

    Parameters
    ----------
    source : Fit or Likelihood
        A fit, whose estimates are used; or a likelihood, with `params`.
    site : str
        An observed site.
    seed : int
        The same seed gives the same residuals.
    params : dict or arviz container, optional
        For a likelihood: the parameters' values by site, or posterior draws of them, either in a
        container or in a dict with the draws on each first axis. One draw is taken, at random.
    population : bool, default False
        Compare each row with those of new subjects, whose effects are drawn afresh. This sees more
        of a misfit between subjects, and less of one within them. A subject's residuals are then
        correlated.
    draws : int, default 500
        How many simulated outcomes a row is ranked among, with `population` or where its
        distribution function is not known.
    progress_bar : bool, optional
        Whether to show one. By default, only on a terminal or in a notebook.

    Returns
    -------
    pandas.Series
        A number between 0 and 1 for each element of the site, labelled as by `predict`, and NaN
        where it is masked. With `counts`, each person has their own, under a last level "copy".
        Data in several parts have a first level "part".

    Raises
    ------
    StructureError
        If an argument is invalid, or the site's distribution may not be the whole law of its rows,
        as under a `scale` or beside a `numpyro.factor`.
    AccuracyError
        If an integral over the effects does not reach its tolerance.

    Examples
    --------
    >>> import remarg
    >>> from remarg_models import free_throws
    >>> lik, params = free_throws.likelihood(), {"alpha": 1.2, "sigma": 0.4}
    >>> found = remarg.residuals(lik, "made", params=params, seed=0)
    >>> len(found), bool(found.between(0, 1).all())
    (20, True)
    """
    found = by_part(Source.of(source, params), site, population, draws, seed, progress_bar)
    pieces = [_labelled(*piece) for piece in found]
    whole = pieces[0] if len(pieces) == 1 else pd.concat(dict(enumerate(pieces)), names=["part"])
    return whole.rename(site)
