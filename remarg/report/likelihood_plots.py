"""Pictures of the sample's log likelihood: its variants, and the error of each rule.

Each takes a fit, or a likelihood with one value of each parameter, and returns matplotlib axes.
"""

from __future__ import annotations  # so that `inspect.signature` evaluates no lazy import

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from remarg.backend.progress import progress
from remarg.errors import StructureError
from remarg.fitting.profile import profile
from remarg.fitting.result import Fit, quantile
from remarg.frontend.sites import Support
from remarg.integrate.fixed_rules import GaussHermite
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.integrand_slice import dimension, node_count
from remarg.likelihood.likelihood import Likelihood
from remarg.prediction.sources import position
from remarg.report import drawing
from remarg.report.drawing import BLUE, GREEN, GREY, ORANGE, RED
from remarg.report.variant_curves import Curves

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_VARIANTS = {
    "marginal": ("marginal", BLUE),
    "plug_in": ("plug-in at the prior mean of {}", RED),
    "plug_in_posterior_mean": ("plug-in at the posterior means of {}", "#CC79A7"),
    "plug_in_posterior_mode": ("plug-in at the posterior modes of {}", ORANGE),
    "complete": ("complete-data at the posterior modes of {}", GREEN),
    "expected_log": ("expected log likelihood over {}", GREY),
    "shared": ("{} shared by all subjects", "black"),
}
_LEVEL, _POINTS = 0.999, 21  # the default range is wide, since the variants peak elsewhere
_WIDER = 1.4 ** np.arange(8)  # multiples of that range, out to 35 standard errors, to seek peaks in
_OFF_BOUND = 1e-3  # of a profile interval, whose ends may be bounds that the parameter cannot take
_LEAST_DEPTH = 0.1  # a marginal curve that falls by less is too level to set the scale
_MARGIN = 0.05  # of the view's depth, above and below, as matplotlib leaves
_MARKS = {-1: "<", 0: "o", 1: ">"}  # by `Peak.side`
_NODES = (2, 3, 4, 5, 7, 9, 11, 15, 21, 31, 51, 71, 101)  # about evenly spaced on a log axis
_MOST_NODES, _MOST_EFFECTS = 10_000, 3  # per subject; n nodes for each of d effects are n ** d
_REFERENCE = 1e-11  # the tolerance of the value that errors are measured from
_ROUNDING = 1e-14  # of a total, relative to its size


def plot_variants(
    source: Fit | Likelihood,
    parameter: str,
    values: ArrayLike | None = None,
    *,
    params: Mapping[str, ArrayLike] | None = None,
    variants: Sequence[str] = ("marginal", "plug_in", "complete", "expected_log"),
    relative: bool = True,
    ax: Axes | None = None,
    progress_bar: bool | None = None,
) -> Axes:
    """Draw the marginal log likelihood and its variants along one parameter, with the rest fixed.

    A dot marks each curve's maximum, which is found between the `values` too. A curve that is still
    rising at an end of the range is measured from that end, where it has an arrowhead instead.

    Parameters
    ----------
    source : Fit or Likelihood
        The result of `fit_ml` or `fit_map`; or a likelihood, with `params`.
    parameter : str
        A scalar site, or one element such as "beta[age]".
    values : array_like, optional
        Where to evaluate. For a fit, by default, across a 99.9% interval, and on to the other
        variants' maxima if they have any nearby.
    params : dict, optional
        For a likelihood: one value of each parameter, by site.
    variants : sequence of str, optional
        Columns of `Likelihood.compare`; by default "marginal", "plug_in", "complete" and
        "expected_log". One that is undefined for the model is left out.
    relative : bool, default True
        Whether to draw each curve from its own maximum, as far down as the marginal one falls.
        Otherwise they share one scale, which shows how far apart their values are.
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
        If a name is unknown, `params` holds draws, or there are not two or more finite `values`.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import remarg
    >>> from remarg_models import free_throws
    >>> lik, params = free_throws.likelihood(), {"alpha": 1.2, "sigma": 0.4}
    >>> names = ["marginal", "plug_in"]
    >>> ax = remarg.plot_variants(lik, "sigma", [0.2, 0.4, 0.8], params=params, variants=names)
    >>> ax.get_legend_handles_labels()[1]
    ['marginal', 'plug-in at the prior mean of u']
    >>> plt.close(ax.figure)
    """
    lik, point = drawing.one_point(source, params)
    names = lik.parts[0].naming.elements
    elements = {label: (site, at) for site in point for at, label in enumerate(names(site))}
    variants = [variants] if isinstance(variants, str) else variants
    for name in variants:
        position("variants", name, _VARIANTS)
    position("parameter", parameter, elements)
    (site, at), part = elements[parameter], lik.parts[0]
    chosen, outwards = values is not None, np.zeros((2, 0))
    if not chosen and isinstance(source, Fit) and parameter in source.estimates.entries:
        values, outwards = _default_range(source, parameter)
    values = np.asarray(values, float)
    if values.ndim != 1 or not np.isfinite(values).all() or len(values := np.unique(values)) < 2:
        raise StructureError(f"Give `values`: two or more finite values of {parameter!r}.")

    def totals(value: float, names: Sequence[str]) -> np.ndarray:
        bar.update()
        moved = _moved(part, site, point[site], at, value)
        return lik.compare({**point, site: moved}, columns=names).iloc[-1].to_numpy()

    with progress("drawing", progress_bar) as bar:
        curves = Curves(totals)
        heights = dict(zip(variants, curves(variants, values), strict=True))
        defined = [name for name, curve in heights.items() if np.isfinite(curve).any()]
        # The view is as deep as the marginal curve falls, since the others may fall much farther.
        marginal = heights.get("marginal", np.zeros(1))
        depth = np.ptp(marginal) if np.ptp(marginal) > _LEAST_DEPTH else np.inf
        for name in defined:
            if side := curves.peak(name, values).side:
                values = np.union1d(values, curves.past_peak(name, outwards[int(side > 0)]))
        y = "log likelihood" + "\nless each curve's maximum" * relative
        ax, rising = drawing.axes(ax, parameter, y), False
        for name in defined:
            peak, (label, colour) = curves.peak(name, values), _VARIANTS[name]
            points, top = (np.union1d(values, peak.at), peak.height) if relative else (values, 0)
            if relative and not chosen:
                points = curves.visible(name, points, top - depth)
            label = label.format(drawing.effect_names(part))
            ax.plot(points, curves([name], points)[0] - top, color=colour, label=label)
            if peak.side == 0 or (peak.side and relative):
                layer = 3 + (name == "marginal")  # above the lines, and above a mark in one place
                ax.plot(peak.at, peak.height - top, _MARKS[peak.side], color=colour, zorder=layer)
                rising |= peak.side != 0
        if rising:
            ax.plot([], [], "<", color="black", fillstyle="none", label="still rising at the edge")
    if relative and depth < np.inf:
        ax.set_ylim(-(1 + _MARGIN) * depth, _MARGIN * depth)
    return drawing.legend(ax)


def _default_range(fit: Fit, parameter: str) -> tuple[np.ndarray, np.ndarray]:
    """Return values across an interval, and a row of points that lead away from each end."""
    estimates = fit.estimates
    row, (site, _) = list(estimates.entries).index(parameter), estimates.entries[parameter]

    def value(z: np.ndarray) -> np.ndarray:
        return estimates.shown(z)[[row]]

    poor = site in estimates.space.sites[estimates.weak] or np.isnan(estimates.errors(value)).any()
    if poor and not fit.likelihood.parts.weighted:
        low, high = profile(fit, parameter, _LEVEL).loc[parameter, ["lower", "upper"]]
        shares = np.linspace(_OFF_BOUND, 1 - _OFF_BOUND, _POINTS)
        return (1 - shares) * low + shares * high, np.zeros((2, 0))
    outwards = np.vstack([estimates.interval(value, quantile(_LEVEL) * k) for k in _WIDER]).T
    return np.linspace(outwards[0, 0], outwards[1, 0], _POINTS), outwards


def _moved(part: BoundModel, site: str, array: ArrayLike, at: int, value: float) -> np.ndarray:
    """Set one element. As in a summary, a correlation stands for its Cholesky factor's entry."""
    moved = np.array(array, float)
    if part.sites[site].support != Support.CORRELATION:
        moved.flat[at] = value
        return moved
    moved, index = moved @ moved.mT, np.unravel_index(at, moved.shape)
    moved[index] = moved.mT[index] = value
    try:
        return np.linalg.cholesky(moved)
    except np.linalg.LinAlgError:
        raise StructureError(
            f"With the others fixed, no correlation matrix {site!r} has this entry at {value:.3g}. "
            "Give a narrower range of `values`."
        ) from None


def plot_error(
    source: Fit | Likelihood,
    nodes: Sequence[int] | None = None,
    *,
    params: Mapping[str, ArrayLike] | None = None,
    ax: Axes | None = None,
    progress_bar: bool | None = None,
) -> Axes:
    """Draw the error of the sample's log likelihood against the number of nodes per subject.

    It shows Laplace's method, adaptive Gauss-Hermite and the default rule. The reference is the
    default rule at ``tol=1e-11``, and an error too small for that to resolve is drawn at its limit.

    Parameters
    ----------
    source : Fit or Likelihood
        The result of `fit_ml` or `fit_map`; or a likelihood, with `params`.
    nodes : sequence of int, optional
        The sizes of Gauss-Hermite rule to try, per effect. By default from 2 to 101, as far as they
        give at most 10,000 nodes per subject.
    params : dict, optional
        For a likelihood: one value of each parameter, by site.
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
        Unless each subject has 1 to 3 continuous effects, neither nested nor crossed; or if
        `params` holds draws.
    AccuracyError
        If the reference does not reach its tolerance.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import remarg
    >>> from remarg_models import free_throws
    >>> lik, params = free_throws.likelihood(), {"alpha": 1.2, "sigma": 0.4}
    >>> ax = remarg.plot_error(lik, [3, 7], params=params)
    >>> ax.get_legend_handles_labels()[1][:3]
    ['Laplace', 'adaptive Gauss-Hermite', 'default']
    >>> plt.close(ax.figure)
    """
    lik, point = drawing.one_point(source, params)
    drawing.effect_site(lik.parts[0], None)
    if not 1 <= (dim := dimension(lik.parts[0])) <= _MOST_EFFECTS:
        raise StructureError(
            f"plot_error compares rules for 1 to {_MOST_EFFECTS} continuous effects per subject, "
            "not nested or crossed. For this model, lik.check() gives each subject's error."
        )

    def using(rule: GaussHermite | None = None, tol: float | None = None) -> Likelihood:
        parts = tuple(part.with_rule(rule, tol) for part in lik.parts)
        return Likelihood(replace(lik.parts, local=parts))

    exact = using(tol=_REFERENCE).total(point)
    floor = max(_REFERENCE, _ROUNDING * abs(exact))

    def error(other: Likelihood) -> float:
        return max(abs(other.total(point) - exact), floor)

    sizes = sorted(nodes) if nodes is not None else [n for n in _NODES if n**dim <= _MOST_NODES]
    rules = [GaussHermite(n) for n in (1, *sizes)]
    errors = [error(using(rule=rule)) for rule in progress("drawing", progress_bar, rules)]
    default = using()
    count = max(node_count(part, part.params(point)) for part in default.parts)

    ax = drawing.axes(ax, "nodes per subject", "absolute error of the log likelihood")
    ax.set(xscale="log", yscale="log")
    ax.plot(1, errors[0], "s", color=RED, label="Laplace")
    ax.plot(np.power(sizes, dim), errors[1:], "o-", color=ORANGE, label="adaptive Gauss-Hermite")
    if count:
        ax.plot(count, error(default), "*", markersize=13, color=BLUE, label="default")
    else:
        ax.axhline(error(default), color=BLUE, label="default")
    if min(*errors, error(default)) == floor:
        ax.axhline(floor, color=GREY, linestyle=":", label="limit of the reference")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter("")
    return drawing.legend(ax)
