"""Pictures of the quantile residuals: against the uniform law, the fitted value or a covariate.

`plot_residuals` takes what `residuals` does, and returns matplotlib axes.
"""

from __future__ import annotations  # so that `inspect.signature` evaluates no lazy import

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from remarg.errors import StructureError
from remarg.fitting.result import Fit, quantile
from remarg.frontend.arguments import is_table
from remarg.frontend.call import unknown_site
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.likelihood import Likelihood
from remarg.newdata.residual_rows import ResidualRows
from remarg.prediction.residuals import by_part
from remarg.prediction.sources import Source
from remarg.report import drawing
from remarg.report.drawing import BLUE, GREY, RED

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEVEL = 0.95  # of the bands
_QUARTILES = np.array([0.25, 0.5, 0.75])
_MOST_POINTS = 3_000  # more would hide one another; the curves use every row
_MOST_GROUPS = 12  # a number with no more values than this is drawn as a factor is
_GRID = 60  # points on a curve, enough for it to look smooth
# Times n ** -0.2, the sd of the kernel on a scale of ranks from 0 to 1. It is Silverman's rule.
_BANDWIDTH = 1.06 / 12**0.5
_JITTER, _HALF_BAR = 0.25, 0.35  # of the distance between two groups
_BAND_OPACITY = 0.25  # so that the points show through


def _by_row(values: object, shape: tuple[int, ...], site: str) -> np.ndarray:
    """Return a covariate for each element of a site. A table's may be by line or by column."""
    array = np.asarray(values)
    spare = (1,) * (len(shape) - array.ndim)
    views = {spare + array.shape, array.shape + spare} if 0 < array.ndim <= len(shape) else set()
    views = {v for v in views if all(n in (1, m) for n, m in zip(v, shape, strict=True))}
    if len(views) == 1:
        return np.broadcast_to(array.reshape(views.pop()), shape).ravel()
    if array.shape == (np.prod(shape),):
        return array
    raise StructureError(
        f"`against` has shape {array.shape}, but site {site!r} has shape {shape}. Give one value "
        "for each row; index a covariate of the subjects by each row's subject."
    )


def _argument(part: BoundModel, name: str) -> object:
    """Return an argument of the model, or a column of one that is a table."""
    arguments = part.call.by_name()
    columns = {c: table[c] for table in filter(is_table, arguments.values()) for c in table.columns}
    if name not in (known := columns | arguments):
        raise unknown_site(name, map(str, known), "argument")
    return known[name]


def _covariate(against: object, found: Sequence[tuple[BoundModel, str, ResidualRows]]) -> pd.Series:
    """Return the value to draw each residual against."""
    if isinstance(against, str) and against == "fitted":
        return pd.Series(np.concatenate([rows.fitted for *_, rows in found]))
    if not isinstance(against, str) and len(found) > 1:
        raise StructureError("For data in parts, `against` must name an argument of the model.")
    pieces = []
    for part, name, rows in found:
        values = _argument(part, against) if isinstance(against, str) else against
        pieces.append(_by_row(values, part.sites[name].shape, name)[rows.source])
    if isinstance(order := getattr(values, "dtype", None), pd.CategoricalDtype) and len(found) == 1:
        return pd.Series(pieces[0], dtype=order)
    return pd.Series(np.concatenate(pieces))


def _quantiles(residual: np.ndarray, weight: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return weighted quantiles of residuals that are in increasing order."""
    residual, weight = residual[weight > 0], weight[weight > 0]
    return np.interp(shares, (np.cumsum(weight) - weight / 2) / weight.sum(), residual)


def _effective_size(weight: np.ndarray) -> float:
    """Return how many equal rows would give a mean of the same variance (Kish, 1965)."""
    return float(weight.sum() ** 2 / (weight**2).sum())


def _shade(ax: Axes, x: np.ndarray, y: np.ndarray | float, gap: np.ndarray, label: str) -> None:
    ax.fill_between(x, y - gap, y + gap, label=label, color=GREY, alpha=_BAND_OPACITY, linewidth=0)


def _against_uniform(ax: Axes, residual: np.ndarray, weight: np.ndarray, band: bool) -> None:
    count = min(len(residual), _MOST_POINTS)
    shares = (np.arange(count) + 0.5) / count
    ax.plot(shares, _quantiles(residual, weight, shares), ".", ms=3, color=BLUE, label="residuals")
    ax.plot([0, 1], [0, 1], "--", color="black", linewidth=1, label="uniform")
    if band:  # Kolmogorov's, which holds for all the points at once
        gap, ends = stats.kstwo.ppf(_LEVEL, round(_effective_size(weight))), np.array([0, 1])
        _shade(ax, ends, ends, gap, f"{_LEVEL:.0%} band")


def _against_covariate(
    ax: Axes, x: pd.Series, residual: np.ndarray, weight: np.ndarray, band: bool, ranked: bool
) -> None:
    """Draw the residuals, and their quartiles in each group or under a kernel in x's rank."""
    rng = np.random.default_rng(0)
    if x.dtype.kind not in "iufM" or x.nunique() <= _MOST_GROUPS:
        codes, groups = pd.factorize(x, sort=True)
        names = [f"{group:.4g}" if isinstance(group, float) else str(group) for group in groups]
        ax.set_xticks(range(len(groups)), names, parse_math=False)
        place = codes + rng.uniform(-_JITTER, _JITTER, len(x))
        kernels = (codes == code for code in range(len(groups)))
        # Each group has a bar, which a NaN parts from the next.
        grid = (np.arange(len(groups))[:, None] + [-_HALF_BAR, _HALF_BAR, np.nan]).ravel()
    else:
        rank = (x.rank().to_numpy() - 0.5) / len(x)
        place = rank if ranked else x.to_numpy()
        ax.set_xlabel(ax.get_xlabel() + ", by rank" * ranked, parse_math=False)
        knots = np.argsort(rank)[np.linspace(0, len(x) - 1, _GRID).astype(int)]
        width = _BANDWIDTH * _effective_size(weight) ** -0.2
        kernels = (np.exp(-0.5 * ((rank - rank[knot]) / width) ** 2) for knot in knots)
        grid = place[knots]
    local = (weight * kernel for kernel in kernels)
    table = np.array([[*_quantiles(residual, w, _QUARTILES), _effective_size(w)] for w in local])
    *curves, size = np.repeat(table, len(grid) // len(table), axis=0).T

    shown = rng.permutation(len(x))[:_MOST_POINTS]
    some = f"{len(shown):,} of {len(x):,} " * (len(shown) < len(x))
    opacity = min(0.7, 12 / len(shown) ** 0.5)  # fainter as they grow many, but still visible
    ax.plot(place[shown], residual[shown], ".", ms=4, mew=0, color=BLUE, alpha=opacity)
    ax.lines[-1].set_label(f"{some}residuals")
    for share, curve in zip(_QUARTILES.tolist(), curves, strict=True):
        hide = "_" * (share != 0.5)  # the legend leaves out a label that starts so
        ax.plot(grid, curve, color=RED, linewidth=2, zorder=3, label=f"{hide}their quartiles")
        ax.axhline(share, linestyle="--", color="black", linewidth=1, label=f"{hide}uniform")
        if band:
            gap = quantile(_LEVEL) * np.sqrt(share * (1 - share) / size)
            _shade(ax, grid, share, gap, f"{hide}{_LEVEL:.0%} pointwise band")


def plot_residuals(
    source: Fit | Likelihood,
    site: str,
    against: str | ArrayLike | None = None,
    *,
    seed: int = 0,
    params: object = None,
    population: bool = False,
    draws: int = 500,
    progress_bar: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the quantile plot of `residuals`, or draw them against the fitted value or a covariate.

    Under the model the quantile plot is the diagonal, and the residuals' smooth quartiles are level
    at 0.25, 0.5 and 0.75. Bands show how far chance would move them, if the residuals are
    independent. Sampling `weights` count in the quantiles and the bands.

    Parameters
    ----------
    source : Fit or Likelihood
        A fit, whose estimates are used; or a likelihood, with `params`.
    site : str
        An observed site.
    against : str or array_like, optional
        "fitted", the name of an argument of the model or of a table's column, or a value for each
        of the site's rows. By default, draw the quantile plot. The fitted value is the mean at the
        residuals' own effects; for an `EventTime`, the hazard at the median observed time.
    seed, params, population, draws, progress_bar
        As for `residuals`.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    StructureError
        As for `residuals`, or if `against` has no value for each row.
    AccuracyError
        If an integral over the effects does not reach its tolerance.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import remarg
    >>> from remarg_models import free_throws
    >>> lik, params = free_throws.likelihood(), {"alpha": 1.2, "sigma": 0.4}
    >>> ax = remarg.plot_residuals(lik, "made", params=params)
    >>> ax.get_legend_handles_labels()[1]
    ['residuals', 'uniform', '95% band']
    >>> plt.close(ax.figure)
    """
    found = by_part(Source.of(source, params), site, population, draws, seed, progress_bar)
    residual = np.concatenate([rows.residual for *_, rows in found])
    weight = np.concatenate([rows.weight for *_, rows in found])
    x = pd.Series(residual) if against is None else _covariate(against, found)
    kept = np.flatnonzero(~np.isnan(residual) & (weight > 0) & x.notna().to_numpy())
    if not kept.size:
        raise StructureError(
            f"No row of site {site!r} has both a residual and a value to draw it against. If its "
            "distribution gives no mean, pass a covariate as `against`."
        )
    kept = kept[np.argsort(residual[kept])]
    residual, weight, band = residual[kept], weight[kept], found[0][2].independent
    label = f"quantile residual of {site}" + ", for the population" * bool(population)
    if against is None:
        ax = drawing.axes(ax, "quantile of the uniform distribution", label)
        _against_uniform(ax, residual, weight, band)
    else:
        name = against if isinstance(against, str) else getattr(against, "name", "covariate")
        if ranked := name == "fitted":  # fitted values are often too skewed to draw as they are
            part, held, _ = found[0]
            name = f"fitted {'hazard' if part.sites[held].family == 'EventTime' else site}"
        ax = drawing.axes(ax, str(name or "covariate"), label)
        _against_covariate(ax, x.iloc[kept], residual, weight, band, ranked)
    ax.set_ylim(-0.02, 1.02)  # with room for the points at either end
    return drawing.legend(ax)
