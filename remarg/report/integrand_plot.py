"""A picture of one subject's integral.

`plot_integrand` takes a fit and a subject, chooses a range of one effect, and draws the curves that
a `Slice` gives over it.
"""

from __future__ import annotations  # so that `inspect.signature` evaluates no lazy import

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from scipy.integrate import cumulative_trapezoid

from remarg.errors import StructureError
from remarg.fitting.result import Fit
from remarg.likelihood.integrand_slice import Slice, relative
from remarg.likelihood.likelihood import Likelihood
from remarg.prediction.sources import position
from remarg.report import drawing
from remarg.report.drawing import BLUE, GREY, ORANGE, RED

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The effect's scale is unknown, so look at distances from the mode over 16 orders of magnitude.
# They are multiples of the mode's own size, or of a least size if it is near 0.
_DISTANCES, _LEAST_SIZE = np.geomspace(1e-8, 1e8, 130), 1e-2
_FEWEST_VALID = 60  # of those points; with fewer, only moves as small as rounding are allowed
_BISECTIONS = 12  # place an edge of the support more finely than the picture shows
_PRIOR_TAIL, _INTEGRAND_TAIL = 0.01, 0.001  # the mass left out of view on each side
# A heavy tail, or a pole at an edge, would squeeze the rest of the picture flat. So the view ends
# so many interquartile ranges beyond a quartile, or where the log density is so far above theirs.
_MOST_RANGES, _MOST_RISE = 4, 2
_POINTS = 120  # for each of the two curves, enough to look smooth
_SKEWED = 10  # the axis is logarithmic if the view ends so many times above the upper quartile
_BAR_WIDTH = 0.2  # of the least gap between values, so that three bars fit with a space
_MOST_TICKS = 12  # whose labels fit side by side


def _trial_points(line: Slice) -> np.ndarray:
    """Return a few points at every scale, closing in on each edge of the support."""
    steps = _DISTANCES * max(abs(line.mode), _LEAST_SIZE)
    points = line.mode + np.concatenate([-steps[::-1], steps])
    valid = np.isfinite(line(points)[0])
    if valid.sum() < _FEWEST_VALID:
        raise StructureError(
            f"One element of {line.site!r} cannot move without the others, as in a simplex. "
            "Use plot_effects instead."
        )
    found = list(points[valid])
    for k in np.flatnonzero(valid[1:] != valid[:-1]):
        inside, outside = points[k : k + 2] if valid[k] else points[k : k + 2][::-1]
        for _ in range(_BISECTIONS):
            middle = (inside + outside) / 2
            if np.isfinite(line(np.array([middle]))[0, 0]):
                found.append(inside := middle)
            else:
                outside = middle
    return np.sort(found)


def _view(line: Slice) -> tuple[np.ndarray, str]:
    """Return points over the bulk of the prior and of the integrand, and an axis scale for them."""
    points, pieces = _trial_points(line), []
    prior, likelihood = line(points)
    for logs, tail in ((prior, _PRIOR_TAIL), (prior + likelihood, _INTEGRAND_TAIL)):
        mass = cumulative_trapezoid(relative(logs), points, initial=0)
        low, first, third, high = np.interp([tail, 0.25, 0.75, 1 - tail], mass / mass[-1], points)
        reach = _MOST_RANGES * (third - first)
        bounded = points[logs <= np.interp([first, third], points, logs).max() + _MOST_RISE]
        low, high = max(low, first - reach, bounded[0]), min(high, third + reach, bounded[-1])
        pieces.append(np.linspace(low, high, _POINTS))
    points = np.unique(np.concatenate(pieces))
    if points[0] > 0 and third < points[-1] / _SKEWED:
        return np.geomspace(points[0], points[-1], 2 * _POINTS), "log"
    return points, "linear"


def plot_integrand(
    source: Fit | Likelihood,
    subject: object,
    *,
    params: Mapping[str, ArrayLike] | None = None,
    site: str | None = None,
    component: str | int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw one subject's prior, conditional likelihood and their product, along its effect.

    The plug-in likelihood is one point of the likelihood curve, and the marginal likelihood is that
    curve's average under the prior. Ticks mark the nodes that the integral used. If the subject has
    several effects, the picture is a slice of the three curves, with the others at their modes.

    Parameters
    ----------
    source : Fit or Likelihood
        The result of `fit_ml` or `fit_map`; or a likelihood, with `params`.
    subject : label
        One of ``lik.subjects``.
    params : dict, optional
        For a likelihood: one value of each parameter, by site.
    site : str, optional
        The effect. By default, the first.
    component : str or int, optional
        For a vector, the label of one element. By default, the first.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    StructureError
        If a label is unknown, `params` holds draws, or the subject has not just one element of the
        effect that can move by itself.
    AccuracyError
        If an integral over the effects does not reach its tolerance.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import remarg
    >>> from remarg_models import free_throws
    >>> lik, params = free_throws.likelihood(), {"alpha": 1.2, "sigma": 0.4}
    >>> ax = remarg.plot_integrand(lik, "Davis", params=params)
    >>> ax.get_title(), ax.get_xlabel()
    ('player Davis', 'u')
    >>> plt.close(ax.figure)
    """
    lik, point = drawing.one_point(source, params)
    index = overall = position("subject", subject, lik.subjects)
    for part in lik.parts:
        if index < len(part.subjects):
            break
        index -= len(part.subjects)
    inputs, site = part.params(point), drawing.effect_site(part, site)
    marginal = lik.marginal(point)[overall]
    entries, discrete = drawing.entries(part, site, component), part.sites[site].is_discrete
    line = Slice(part, inputs, index, site, entries.flat)
    points, scale = (line.support(), "linear") if discrete else _view(line)
    prior, likelihood = line(points)

    name = entries.name + ", with the other effects at their modes" * (not line.is_whole)
    ax = drawing.axes(ax, name, "height, relative to each peak", f"{lik.subjects.name} {subject}")
    g, f = f"g({entries.name})", f"f({drawing.outcome_names(part)} | {entries.name})"
    curves = [
        (f"prior {g}", prior, GREY),
        (f"likelihood {f}", likelihood, ORANGE),
        (f"integrand {f} {g}", prior + likelihood, BLUE),
    ]
    if discrete:
        width = _BAR_WIDTH * min(np.diff(points), default=1)
        for shift, (label, logs, colour) in enumerate(curves, -1):
            ax.bar(points + shift * width, relative(logs), width, color=colour, label=label)
        ax.set_xticks(points[:: 1 + len(points) // _MOST_TICKS])
    else:
        for label, logs, colour in curves:
            ax.plot(points, relative(logs), color=colour, label=label)
        ax.fill_between(points, relative(prior + likelihood), color=BLUE, alpha=0.15, linewidth=0)
        ax.set(xscale=scale, xlim=(points[0], points[-1]))
        if len(nodes := line.nodes()):
            inside = np.sum((nodes >= points[0]) & (nodes <= points[-1]))
            label = f"nodes: {len(nodes)}" + f", {inside} in view" * int(inside < len(nodes))
            ax.plot(nodes, np.full(len(nodes), -0.04), "|", color="black", label=label)
    if line.is_whole:
        top, label = likelihood.max(), f"marginal: log L = {marginal:.3f}"
        ax.axhline(np.exp(marginal - top), color=ORANGE, linestyle="--", label=label)
        if (mean := line.prior_mean()) is not None:
            plugged = lik.plug_in(point)[overall]
            label = f"plug-in at the prior mean of {entries.name}: log L = {plugged:.3f}"
            ax.plot(mean, np.exp(plugged - top), "o", color=RED, label=label)
    ax.set_ylim(top=1.05)
    return drawing.legend(ax)
