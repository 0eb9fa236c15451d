"""What the plots share: their axes, their colours, and choosing what to draw.

The functions here take a plot's arguments as the user gave them, and return them checked.
matplotlib is imported only when something is drawn.
"""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from remarg.errors import StructureError
from remarg.fitting.result import Fit
from remarg.frontend.call import unknown_site
from remarg.frontend.sites import OUTCOMES
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.likelihood import Likelihood
from remarg.prediction.sources import Params, Source, position

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# From Okabe and Ito's palette, which survives colour blindness.
BLUE, ORANGE, GREEN, RED, GREY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#777777"
_WIDTH, _HEIGHT = 6.8, 4.2  # of a new figure, in inches, to fit a page of text
_LEGEND_DROP = 34  # in points below the axes, which clears the ticks and the axis label
_LEGEND_COLUMNS = 4  # at most
_LEGEND_WIDTH = 1.15  # of the axes' width, since it may reach under the tick labels
_MOST_SITES = 3  # that one entry of a legend lists by name


def axes(ax: Axes | None, x: str, y: str, title: str = "", height: float = _HEIGHT) -> Axes:
    """Label some axes, or those of a new figure. A dollar sign in a label starts no formula."""
    if ax is None:
        import matplotlib.pyplot as plt

        _, ax = plt.subplots(figsize=(_WIDTH, height), layout="constrained")
    ax.set_xlabel(x, parse_math=False)
    ax.set_ylabel(y, parse_math=False)
    ax.set_title(title, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def legend(ax: Axes) -> Axes:
    """Put the legend under the axis label, where it can hide nothing, in columns that fit."""
    from matplotlib.transforms import offset_copy

    figure = ax.figure.figure  # the whole one, if the axes are in a subfigure
    below = offset_copy(ax.transAxes, figure, y=-_LEGEND_DROP, units="points")
    place: dict[str, Any] = {"bbox_to_anchor": (0.5, 0), "bbox_transform": below}
    for columns in range(_LEGEND_COLUMNS, 0, -1):
        box = ax.legend(loc="upper center", ncols=columns, frameon=False, fontsize="small", **place)
        for text in box.get_texts():
            text.set_parse_math(False)
        if box.get_window_extent().width <= _LEGEND_WIDTH * ax.bbox.width:
            break
    return ax


def _listed(names: Iterable[str], otherwise: str) -> str:
    names = list(names)
    return ", ".join(names) if 0 < len(names) <= _MOST_SITES else otherwise


def own_name(part: BoundModel, site: str) -> str:
    """Return what the model calls an effect whose sample site a reparametrisation has renamed."""
    return next((name for name, sampled in part.aliases.items() if sampled == site), site)


def effect_names(part: BoundModel) -> str:
    """Name the effects for a legend."""
    return _listed((own_name(part, site) for site in part.effects), "the effects")


def outcome_names(part: BoundModel) -> str:
    """Name the observed sites for a legend."""
    return _listed(part.named(*OUTCOMES), "data")


def one_point(source: Fit | Likelihood, params: object) -> tuple[Likelihood, Params]:
    """Return the likelihood, and the one value of each parameter at which to draw it."""
    known = Source.of(source, params)
    if known.point is None:
        raise StructureError(
            "This plot is drawn at one value of each parameter, not at posterior draws. Give a "
            "fit, or a dict of values such as the posterior means."
        )
    sites = known.lik.parts[0].sites
    return known.lik, {name: value for name, value in known.point.items() if name in sites}


def effect_site(part: BoundModel, site: str | None) -> str:
    """Return the sample site of the named effect, or by default of the first."""
    names, site = part.effects, part.aliases.get(site or "", site)
    if not names:
        raise StructureError("The model has no effects to draw. Name some in `marginalize`.")
    if site is not None and site not in names:
        raise unknown_site(site, names, "effect")
    return site or names[0]


class Entries(NamedTuple):
    """One element of a site for each of its units, which are usually the subjects.

    Attributes
    ----------
    flat, name
        The elements' positions in the flattened site, and their common name.
    labels, dim
        The units' labels, and what a unit is called.
    """

    flat: np.ndarray
    name: str
    labels: np.ndarray
    dim: str


def entries(part: BoundModel, site: str, component: object) -> Entries:
    """Choose the element with this label in each unit, or by default the first."""
    if site not in part.sites:
        raise unknown_site(site, part.sites)
    naming, subjects, shape = part.naming, part.subjects, part.sites[site].shape
    view, across = part.unit_axes(site)
    within = [axis for axis in range(len(view)) if axis not in across]

    def cells(chosen: Sequence[int]) -> np.ndarray:
        sides = [naming.labels(site, a) if view == shape else range(view[a]) for a in chosen]
        return np.array([", ".join(map(str, cell)) for cell in product(*sides)])

    labels, components = cells(across), cells(within)
    column = 0 if component is None else position("component", component, components)
    flat = np.arange(np.prod(shape, dtype=int)).reshape(view).transpose(*across, *within)
    name = f"{site}[{components[column]}]" if within else site
    dim = naming.dims[site][across[0]] if view == shape and len(across) == 1 else None
    if dim in (None, subjects.dim) and len(labels) == len(subjects):
        labels, dim = subjects.labels.astype(str), subjects.dim
    return Entries(flat.reshape(len(labels), -1)[:, column], name, labels, dim or "unit")
