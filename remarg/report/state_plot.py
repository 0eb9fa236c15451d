"""The picture of one subject's latent states over time.

`plot_states` takes a fit, or a likelihood with its parameters, and returns matplotlib axes.
"""

from __future__ import annotations  # so that `inspect.signature` evaluates no lazy import

from typing import TYPE_CHECKING, Any

import numpy as np

from remarg.errors import StructureError
from remarg.fitting.result import Fit
from remarg.frontend.call import unknown_site
from remarg.likelihood import effects
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.likelihood import Likelihood
from remarg.prediction.sources import position
from remarg.report import drawing
from remarg.report.drawing import BLUE, ORANGE

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_STATES = 10  # the colours in matplotlib's cycle
_SDS = 2  # on each side of a continuous state's mean
_STRIP = (1.03, 1.09)  # the heights between which the likeliest path is drawn, above probability 1
_MOST_TICKS = 12


def _series(part: BoundModel, site: str | None) -> list[str]:
    """Return the sites that make up a series: one of a scan, or those of one line in a loop."""
    chain = part.chain_sites
    if not chain:
        raise StructureError(
            "The effects of this model are not a chain, so they have no states over time. Use "
            "plot_effects."
        )
    if site is not None and site not in chain:
        raise unknown_site(site, chain, "state")
    chosen = part.sites[site or max(chain, key=lambda name: chain[name].stop)]
    if chosen.scan:
        return [chosen.name]
    return [name for name in chain if part.sites[name].line == chosen.line]


def _discrete(ax: Axes, probs: np.ndarray, mode: np.ndarray, least: int) -> None:
    edges, ends = np.arange(len(probs) + 1) - 0.5, np.cumsum(probs, axis=1)
    for k, (end, share) in enumerate(zip(ends.T, probs.T, strict=True)):
        style: dict[str, Any] = {"fill": True, "color": f"C{k}", "linewidth": 0}
        ax.stairs(end, edges, baseline=end - share, label=f"state {least + k}", **style)
        heights = np.where(mode == least + k, _STRIP[1], _STRIP[0])
        ax.stairs(heights, edges, baseline=_STRIP[0], **style)
    ax.set_yticks([0, 0.5, 1, np.mean(_STRIP)], ["0", "0.5", "1", "likeliest path"])
    ax.set(xlim=edges[[0, -1]], ylim=(0, _STRIP[1]))


def plot_states(
    source: Fit | Likelihood,
    subject: object,
    site: str | None = None,
    *,
    component: int = 0,
    params: object = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the law of one subject's state at each step, given all its data, and the likeliest path.

    A discrete state is drawn as the probability of each value. A continuous one is drawn as its
    mean, with two sds on each side. Neither allows for the uncertainty in the parameters.

    Parameters
    ----------
    source : Fit or Likelihood
        The result of `fit_ml` or `fit_map`; or a likelihood, with `params`.
    subject : label
        One of ``lik.subjects``.
    site : str, optional
        A state inside a scan, or any step of a Python loop. By default, the one that runs longest.
    component : int, default 0
        For a state that is a vector, the position of one element.
    params : dict, optional
        For a likelihood: the parameters' values by site.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    StructureError
        If the effects are not a chain, a name or a label is unknown, the data are in several parts,
        or a state has over 10 values.
    AccuracyError
        If an integral over the effects does not reach its tolerance.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import remarg
    >>> from remarg_models import dipper
    >>> ax = remarg.plot_states(dipper.likelihood(), 1, params={"phi": 0.56, "p": 0.9})
    >>> ax.get_xlabel(), ax.get_ylabel()
    ('year', 'probability of alive')
    >>> plt.close(ax.figure)
    """
    lik, point = drawing.one_point(source, params)
    part = lik.parts.only("plot_states")
    names, who = _series(part, site), position("subject", subject, part.subjects.labels)
    laws, first = effects.effects(part, part.params(point)), part.sites[names[0]]

    def over_time(summary: str) -> np.ndarray:
        found = np.concatenate([getattr(laws[n], summary)[part.owners(n) == who] for n in names])
        found = found.reshape(first.shape[0] if first.scan else len(names), -1, *found.shape[1:])
        return found[:, position("component", component, range(found.shape[1]))]

    dim, labels, name = "step", np.arange(len(names)), f"{names[0]} to {names[-1]}"
    if first.scan:
        name = first.name
        dim, labels = part.naming.dims[name][0] or dim, part.naming.labels(name, 0)
    title, mode = f"{part.subjects.dim} {part.subjects.labels[who]}", over_time("mode")
    if first.is_discrete:
        probs = over_time("probs")
        if probs.shape[1] > _MOST_STATES:
            raise StructureError(
                f"{name!r} has {probs.shape[1]} states, and over {_MOST_STATES} cannot be told "
                "apart by colour. Take their probabilities from lik.effects()."
            )
        ax = drawing.axes(ax, dim, f"probability of {name}", title)
        least = over_time("mean")[0] - probs[0] @ np.arange(probs.shape[1])
        _discrete(ax, probs, mode, round(np.nan_to_num(least)))
    else:
        ax, mean, reach = (
            drawing.axes(ax, dim, name, title),
            over_time("mean"),
            _SDS * over_time("sd"),
        )
        steps, band = np.arange(len(mean)), f"± {_SDS} sd"
        ax.fill_between(steps, mean - reach, mean + reach, color=BLUE, alpha=0.25, lw=0, label=band)
        ax.plot(mean, color=BLUE, label=f"mean given {drawing.outcome_names(part)}")
        ax.plot(mode, "--", color=ORANGE, label="likeliest path")
    ticks = np.arange(0, len(labels), -(-len(labels) // _MOST_TICKS))
    ax.set_xticks(ticks, list(map(str, labels[ticks])), parse_math=False)
    return drawing.legend(ax)
