"""What the plots share: their axes, their colours, and choosing what to draw."""

from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from remarg.errors import StructureError
from remarg.fitting.result import Fit
from remarg.frontend.call import unknown_site
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.likelihood import Likelihood
from remarg.prediction.sources import Params, Source

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# From Okabe and Ito's palette, which survives colour blindness.
BLUE, ORANGE, GREEN, RED, GREY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#777777"


def axes(ax: "Axes | None", x: str, y: str, title: str = "", height: float = 4.2) -> "Axes":
    """Label some axes, or those of a new figure. A dollar sign in a label starts no formula."""
    if ax is None:
        import matplotlib.pyplot as plt

        _, ax = plt.subplots(figsize=(6.8, height), layout="constrained")
    ax.set_xlabel(x, parse_math=False)
    ax.set_ylabel(y, parse_math=False)
    ax.set_title(title, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def legend(ax: "Axes") -> "Axes":
    """Put the legend under the axis label, where it can hide nothing, in columns that fit."""
    from matplotlib.transforms import offset_copy

    below = offset_copy(ax.transAxes, ax.get_figure().figure, y=-34, units="points")  # type: ignore
    place: dict[str, Any] = {"bbox_to_anchor": (0.5, 0), "bbox_transform": below}
    for columns in range(4, 0, -1):
        box = ax.legend(loc="upper center", ncols=columns, frameon=False, fontsize="small", **place)
        if box.get_window_extent().width <= 1.15 * ax.bbox.width:  # with the tick labels
            break
    return ax


def one_point(source: Fit | Likelihood, params: Any) -> tuple[Likelihood, Params]:
    """Return the likelihood, and the one value of each parameter at which to draw it."""
    known = Source.of(source, params)
    if known.point is None:
        raise StructureError(
            "This plot is drawn at one value of each parameter, not at posterior draws. Give a "
            "fit, or a dict of values such as the posterior means."
        )
    sites = known.lik.parts[0].traced.sites
    return known.lik, {name: value for name, value in known.point.items() if name in sites}


def effect_site(part: BoundModel, site: str | None) -> str:
    """Return the sample site of the named effect, or by default of the first."""
    names, site = list(part.table.units), part.traced.choices.aliases.get(site or "", site)
    if not names:
        raise StructureError("The model has no effects to draw. Name some in `marginalize`.")
    if site is not None and site not in names:
        raise unknown_site(site, names, "effect")
    return site or names[0]


def position(argument: str, wanted: Any, labels: Sequence[Any]) -> int:
    """Find a label; a number and its text are the same."""
    names = [str(label) for label in labels]
    if str(wanted) not in names:
        more = f" and {len(names) - 8:,} more" * (len(names) > 8)
        raise StructureError(f"`{argument}` must be one of {names[:8]}{more}, not {wanted!r}.")
    return names.index(str(wanted))


def entries(part: BoundModel, site: str, component: Any) -> tuple[np.ndarray, str, np.ndarray, str]:
    """Choose one element of a site for each of its units, which are usually the subjects.

    Returns
    -------
    Their flat positions and their common name; the units' labels, and what a unit is called.
    """
    naming, subjects, shape = part.naming, part.subjects, part.traced.sites[site].shape
    units, dims = part.table.units.get(site), naming.dims[site]
    if units is not None:
        view, across = units.view, units.axes
    elif subjects.dim in dims:
        view, across = shape, (dims.index(subjects.dim),)
    else:
        view, across = shape, (0,) * bool(shape)
    within = [axis for axis in range(len(view)) if axis not in across]

    def cells(chosen: Sequence[int]) -> np.ndarray:
        sides = [naming.labels(site, a) if view == shape else range(view[a]) for a in chosen]
        return np.array([", ".join(map(str, cell)) for cell in product(*sides)])

    labels, components = cells(across), cells(within)
    column = 0 if component is None else position("component", component, list(components))
    flat = np.arange(np.prod(shape, dtype=int)).reshape(view).transpose(*across, *within)
    name = f"{site}[{components[column]}]" if within else site
    dim = dims[across[0]] if view == shape and len(across) == 1 else None
    if dim in (None, subjects.dim) and len(labels) == len(subjects):
        labels, dim = subjects.labels.astype(str), subjects.dim
    return flat.reshape(len(labels), -1)[:, column], name, labels, dim or "unit"
