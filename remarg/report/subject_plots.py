"""Pictures of all the subjects: their effects, their shrinkage and their curves.

Each takes a fit, or a likelihood with values or draws of its parameters, and returns matplotlib
axes.
"""

from __future__ import annotations  # so that `inspect.signature` evaluates no lazy import

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from remarg.backend.progress import progress
from remarg.errors import StructureError
from remarg.fitting.result import Fit
from remarg.frontend.sites import Support
from remarg.likelihood import effects
from remarg.likelihood.effect_sampler import one
from remarg.likelihood.likelihood import Likelihood
from remarg.newdata.arguments import Changes
from remarg.newdata.estimand import Estimand
from remarg.prediction.predict import predict
from remarg.prediction.sources import Params, Source, position
from remarg.report import drawing
from remarg.report.drawing import BLUE, GREY, ORANGE, RED

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NAMED, _MOST_CURVES = 50, 100  # subjects, beyond which labels or lines run together
_MOST_CLASSES = 10  # the colours in matplotlib's cycle
_DRAWS = 50  # of a posterior, for a mean that is only to be looked at
# In inches: a figure's least height, its margins, one named row, and its height with none named.
_LEAST_HEIGHT, _MARGINS, _ROW_HEIGHT, _UNNAMED_HEIGHT = 3, 1.4, 0.16, 4.5
# In points: what the legend will take from the axes, and the legible sizes of a row's label.
_LEGEND_HEIGHT, _SMALLEST_FONT, _LARGEST_FONT = 30, 5, 9


def _points(known: Source) -> list[Params]:
    """Return the values of the parameters to average over."""
    if known.point is not None:
        return [known.point]
    values, count = known.draws(_DRAWS, 0)
    return [one(values, i) for i in range(count)]


def _rows(ax: Axes | None, x: str, dim: str, labels: np.ndarray) -> tuple[Axes, bool]:
    """Return axes with a row per label, and whether the rows are few enough to be named."""
    named = len(labels) <= _MOST_NAMED
    height = max(_LEAST_HEIGHT, _MARGINS + _ROW_HEIGHT * len(labels)) if named else _UNNAMED_HEIGHT
    ax = drawing.axes(ax, x, f"{dim}, by rank", height=height)
    room = (ax.bbox.height * 72 / ax.figure.dpi - _LEGEND_HEIGHT) / len(labels)  # in points
    if named := named and room >= _SMALLEST_FONT:
        ax.set_ylabel(dim)
        size = min(room, _LARGEST_FONT)
        ax.set_yticks(np.arange(len(labels)), list(labels), parse_math=False, size=size)
        ax.set_ylim(-0.7, len(labels) - 0.3)
    return ax, named


def plot_effects(
    source: Fit | Likelihood,
    site: str | None = None,
    *,
    component: str | int | None = None,
    params: object = None,
    level: float = 0.95,
    ax: Axes | None = None,
    progress_bar: bool | None = None,
) -> Axes:
    """Draw each subject's effect given the data, in order, with the intervals of `predict`.

    A class label is drawn as the probability of each class. Up to 50 subjects are named, if the
    axes have room.

    Parameters
    ----------
    source : Fit or Likelihood
        The result of `fit_ml` or `fit_map`; or a likelihood, with `params`.
    site : str, optional
        An effect, by default the first, or a deterministic site with an entry per subject.
    component : str or int, optional
        For a vector, the label of one element. By default, the first.
    params : dict or arviz container, optional
        For a likelihood: the parameters' values by site, or posterior draws of them, either in a
        container or in a dict with the draws on each first axis.
    level : float, default 0.95
        The coverage of the intervals.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, a new figure.
    progress_bar : bool, optional
        Whether to show progress. By default, only on a terminal or in a notebook.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    StructureError
        If a name is unknown, the data are in several parts, or a class label has over 10 classes.
    AccuracyError
        If an integral over the effects does not reach its tolerance.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import remarg
    >>> from remarg_models import free_throws
    >>> lik, params = free_throws.likelihood(), {"alpha": 1.2, "sigma": 0.4}
    >>> ax = remarg.plot_effects(lik, "p", params=params)
    >>> ax.get_xlabel(), ax.get_ylabel()
    ('p', 'player')
    >>> plt.close(ax.figure)
    """
    known = Source.of(source, params)
    part = known.lik.parts.only("plot_effects")
    if site is None:
        site = drawing.own_name(part, drawing.effect_site(part, None))
    flat, name, labels, dim = drawing.entries(part, site, component)
    rows = np.arange(len(flat))
    if site in part.effects and part.sites[site].support == Support.LABEL:
        drawn = np.array([effects.effects(part, point)[site].probs for point in _points(known)])
        probs = drawn.mean(axis=0).reshape(-1, drawn.shape[-1])[flat]
        if probs.shape[1] > _MOST_CLASSES:
            raise StructureError(
                f"{site!r} has {probs.shape[1]} classes, and over {_MOST_CLASSES} cannot be told "
                "apart by colour. Take their probabilities from lik.effects()."
            )
        order = np.argsort(probs @ np.arange(probs.shape[1]), kind="stable")
        ax, _ = _rows(ax, f"probability of each class of {name}", dim, labels[order])
        edges, ends = np.arange(len(rows) + 1) - 0.5, np.cumsum(probs[order], axis=1)
        for k, (end, share) in enumerate(zip(ends.T, probs[order].T, strict=True)):
            style: dict[str, Any] = {"orientation": "horizontal", "label": f"class {k} of {name}"}
            ax.stairs(end, edges, baseline=end - share, fill=True, **style)
        ax.set_xlim(0, 1)
        return drawing.legend(ax)
    table = predict(source, site, params=params, level=level, progress_bar=progress_bar).iloc[flat]
    order = np.argsort(table["estimate"].to_numpy(), kind="stable")
    table = table.iloc[order]
    ax, named = _rows(ax, name, dim, labels[order])
    style = {"color": BLUE, "label": f"{100 * level:g}% interval"}
    if named:
        ax.hlines(rows, table["lower"], table["upper"], alpha=0.6, **style)
    else:
        ax.fill_betweenx(rows, table["lower"], table["upper"], alpha=0.3, linewidth=0, **style)
    shape = "o" if named else "-"
    label = f"mean of {name} given {drawing.outcome_names(part)}"
    ax.plot(table["estimate"], rows, shape, markersize=4, color=BLUE, label=label)
    return drawing.legend(ax)


def plot_shrinkage(
    source: Fit | Likelihood,
    site: str,
    raw: ArrayLike | pd.Series,
    *,
    component: str | int | None = None,
    params: object = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw how far the model moves each subject's own estimate towards the population average.

    Parameters
    ----------
    source : Fit or Likelihood
        The result of `fit_ml` or `fit_map`; or a likelihood, with `params`.
    site : str
        An effect, or a deterministic site with an entry per subject.
    raw : array_like or Series
        Each subject's estimate of the same quantity from its own data alone, such as a sample
        proportion: an array in the subjects' order, or a Series indexed by their labels. One that
        is not finite is left out.
    component : str or int, optional
        For a vector, the label of one element. By default, the first.
    params : dict or arviz container, optional
        For a likelihood: the parameters' values by site, or posterior draws of them, either in a
        container or in a dict with the draws on each first axis.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    StructureError
        If a name is unknown, `raw` has not one entry per subject, or the data are in several parts.
    AccuracyError
        If an integral over the effects does not reach its tolerance.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import remarg
    >>> from remarg_models import free_throws
    >>> lik, params = free_throws.likelihood(), {"alpha": 1.2, "sigma": 0.4}
    >>> shots = free_throws.data()
    >>> ax = remarg.plot_shrinkage(lik, "p", shots["made"] / shots["attempts"], params=params)
    >>> ax.get_legend_handles_labels()[1]
    ['own data alone', 'mean under the model', 'population average']
    >>> plt.close(ax.figure)
    """
    known = Source.of(source, params)
    part = known.lik.parts.only("plot_shrinkage")
    flat, name, labels, dim = drawing.entries(part, site, component)
    if isinstance(raw, pd.Series) and set(raw.index.astype(str)) == set(labels):
        raw = raw.set_axis(raw.index.astype(str)).loc[labels]
    raw = np.asarray(raw, float)
    if raw.shape != flat.shape:
        raise StructureError(
            f"`raw` has shape {raw.shape}, but {name!r} has {len(flat)} entries. Give one estimate "
            f"for each {dim}."
        )
    call = part.working_call
    shrunk, average = (
        _mean(known, Estimand(part, site, call, given)).ravel()[flat] for given in (call, None)
    )
    raw = np.where(np.isfinite(raw), raw, np.nan)
    order = np.argsort(np.where(np.isnan(raw), shrunk, raw), kind="stable")
    raw, shrunk, average, rows = raw[order], shrunk[order], average[order], np.arange(len(raw))
    ax, named = _rows(ax, name, dim, labels[order])
    size = 5 if named else 1.5
    if named:
        ax.hlines(rows, raw, shrunk, color=GREY, linewidth=1)
    ax.plot(raw, rows, "o", ms=size, color=ORANGE, markerfacecolor="white", label="own data alone")
    ax.plot(shrunk, rows, "o", ms=size, color=BLUE, label="mean under the model")
    line = "--" if np.allclose(average, average[0]) else "|"
    ax.plot(average, rows, line, color="black", linewidth=1, label="population average")
    return drawing.legend(ax)


def _mean(known: Source, estimand: Estimand) -> np.ndarray:
    mean = estimand.mean(known.typical)
    return np.mean([mean(point) for point in _points(known)], axis=0)


def _at_prior_mean(known: Source, estimand: Estimand) -> np.ndarray:
    """Return the quantity at the effects' prior mean, or NaN if they have none."""
    try:
        return np.mean([estimand.at_prior_mean(point) for point in _points(known)], axis=0)
    except StructureError:
        return np.full(estimand.shape, np.nan)


def _by_subject(
    estimand: Estimand, values: np.ndarray, at_most: int | None, size: int
) -> np.ndarray:
    """Average a prediction over each subject's rows; NaN for a subject that has none."""
    owners = estimand.owners
    if estimand.classes != (at_most is not None):
        raise StructureError(
            "A categorical outcome, and no other, needs `at_most`: the curves are then the "
            "probability of that class or a lower one."
        )
    if at_most is not None:
        last = position("at_most", at_most, range(values.shape[-1]))
        values, owners = values[..., : last + 1].sum(axis=-1), owners.max(axis=-1)
    if owners.max() < 0:
        return np.full(size, values.mean())
    owned = owners >= 0
    counts = np.bincount(owners[owned], minlength=size)
    return np.bincount(owners[owned], values[owned], size) / np.where(counts, counts, np.nan)


def plot_curves(
    source: Fit | Likelihood,
    site: str,
    along: Mapping[str, ArrayLike],
    data: Changes = None,
    *,
    at_most: int | None = None,
    params: object = None,
    ax: Axes | None = None,
    progress_bar: bool | None = None,
) -> Axes:
    """Draw each subject's mean along a covariate, with the population average.

    At each value the covariate is set to it in every row, and a subject's curve is the mean over
    its rows, given its data. The curve at the effects' prior mean is drawn too: under a nonlinear
    link it is not the average. Of over 100 subjects, 100 are drawn, evenly spaced by their level.

    Parameters
    ----------
    source : Fit or Likelihood
        The result of `fit_ml` or `fit_map`; or a likelihood, with `params`.
    site : str
        An observed or a deterministic site.
    along : dict
        One argument of the model and its values, such as ``{"dose": np.linspace(0, 10, 15)}``.
    data : dict, optional
        Other arguments to change, by name, such as ``{"drug": 1}``.
    at_most : int, optional
        For a categorical outcome, draw the probability of this class or a lower one.
    params : dict or arviz container, optional
        For a likelihood: the parameters' values by site, or posterior draws of them, either in a
        container or in a dict with the draws on each first axis.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, a new figure.
    progress_bar : bool, optional
        Whether to show progress. By default, only for a long call on a terminal or in a notebook.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    StructureError
        If a name is unknown, `along` has not one argument with two or more values, `at_most` does
        not suit the site, or the data are in several parts.
    AccuracyError
        If an integral over the effects does not reach its tolerance.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import remarg
    >>> from remarg_models import environment
    >>> lik, params = environment.likelihood(), {"alpha": -1.9, "beta": 0.2, "sigma": 2.9}
    >>> ax = remarg.plot_curves(lik, "y", {"taxes": [0, 1]}, params=params)
    >>> ax.get_legend_handles_labels()[1]
    ['subjects, each at its own u', 'population average', 'at the prior mean of u']
    >>> plt.close(ax.figure)
    """
    known = Source.of(source, params)
    part = known.lik.parts.only("plot_curves")
    drawing.effect_site(part, None)
    grids = [np.asarray(grid) for grid in along.values()] if isinstance(along, Mapping) else []
    if len(grids) != 1 or grids[0].ndim != 1 or len(grids[0]) < 2:
        raise StructureError(
            '`along` must give one argument two or more values, such as {"dose": [0, 1, 2]}.'
        )
    (argument,), values, size = along, np.sort(grids[0]), len(part.subjects)
    call, columns = part.working_call, []
    for value in progress("drawing", progress_bar, values):
        new = call.changed(data).changed({argument: value})
        fitted, population = (Estimand(part, site, new, given) for given in (call, None))
        means = [_mean(known, fitted), _mean(known, population), _at_prior_mean(known, population)]
        columns.append([_by_subject(fitted, mean, at_most, size) for mean in means])
    own, averaged, plugged = np.transpose(columns, (1, 2, 0))
    present = np.flatnonzero(np.isfinite(own).all(axis=1) & (part.subjects.multipliers > 0))
    weights = part.subjects.multipliers[present] / part.subjects.multipliers[present].sum()
    ranked = present[np.argsort(own[present].mean(axis=1), kind="stable")]
    shown = ranked[np.linspace(0, len(ranked) - 1, min(len(ranked), _MOST_CURVES)).astype(int)]

    name = f"mean of {site}" if at_most is None else f"P({site} ≤ {at_most})"
    ax = drawing.axes(ax, argument, name)
    opacity = 3 / (3 + len(shown) ** 0.4)  # fainter as they grow many, but still visible
    lines = ax.plot(values, own[shown].T, color=GREY, linewidth=0.8, alpha=opacity)
    some = f" ({len(shown)} of {len(ranked):,})" * (len(shown) < len(ranked))
    names = drawing.effect_names(part)
    lines[0].set_label(f"subjects{some}, each at its own {names}")
    ax.plot(values, weights @ averaged[present], color=BLUE, lw=2.5, label="population average")
    if np.isfinite(plugged[present]).all():
        label = f"at the prior mean of {names}"
        ax.plot(values, weights @ plugged[present], "--", color=RED, label=label)
    return drawing.legend(ax)
