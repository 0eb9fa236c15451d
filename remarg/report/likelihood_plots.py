"""Pictures of the sample's log likelihood: its variants, and the error of each rule.

Each takes a fit, or a likelihood with one value of each parameter, and returns matplotlib axes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from remarg.errors import StructureError
from remarg.fitting.result import Fit
from remarg.integrate.fixed_rules import GaussHermite
from remarg.likelihood.integrand_slice import dimension, node_count
from remarg.likelihood.likelihood import Likelihood
from remarg.prediction.sources import position
from remarg.report import drawing
from remarg.report.drawing import BLUE, GREEN, GREY, ORANGE, RED

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_VARIANTS = {
    "marginal": ("marginal", BLUE),
    "plug_in": ("plug-in at the prior mean", RED),
    "plug_in_posterior_mean": ("plug-in at the posterior means", "#CC79A7"),
    "plug_in_posterior_mode": ("plug-in at the posterior modes", ORANGE),
    "complete": ("complete-data at the posterior modes", GREEN),
    "expected_log": ("expected log likelihood", GREY),
    "shared": ("one shared effect", "black"),
}
_LEVEL, _POINTS = 0.999, 21  # the default range is wide, since the variants peak elsewhere
_LEAST_PEAK = 1e-6  # a maximum that is less above the ends may be the integrals' error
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
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the marginal log likelihood and its variants along one parameter, with the rest fixed.

    A dot marks each maximum that lies inside the range.

    Parameters
    ----------
    source : Fit or Likelihood
        The result of `fit_ml` or `fit_map`; or a likelihood, with `params`.
    parameter : str
        A scalar site, or one element such as "beta[age]".
    values : array_like, optional
        Where to evaluate. For a fit, by default, across the 99.9% Wald interval.
    params : dict, optional
        For a likelihood: one value of each parameter, by site.
    variants : sequence of str, optional
        Columns of `Likelihood.compare`; by default "marginal", "plug_in", "complete" and
        "expected_log". One that is undefined for the model is left out.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, a new figure.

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
    ['marginal', 'plug-in at the prior mean']
    >>> plt.close(ax.figure)
    """
    lik, point = drawing.one_point(source, params)
    names = lik.parts[0].naming.elements
    elements = {label: (site, at) for site in point for at, label in enumerate(names(site))}
    variants = [variants] if isinstance(variants, str) else variants
    for name in variants:
        position("variants", name, _VARIANTS)
    position("parameter", parameter, elements)
    if values is None and isinstance(source, Fit):
        limits = source.summary(_LEVEL).reindex([parameter]).iloc[0]
        values = np.linspace(limits["lower"], limits["upper"], _POINTS)
    values = np.asarray(values, float)
    if values.ndim != 1 or len(values) < 2 or not np.isfinite(values).all():
        raise StructureError(f"Give `values`: two or more finite values of {parameter!r}.")
    site, at = elements[parameter]
    moved, totals, values = np.array(point[site], float), [], np.sort(values)
    for value in values:
        moved.flat[at] = value
        table = lik.compare({**point, site: moved}, columns=variants)
        totals.append(table.iloc[-1][list(variants)])
    ax = drawing.axes(ax, parameter, "log likelihood")
    for name, curve in zip(variants, np.transpose(totals), strict=True):
        if np.isfinite(curve).any():
            (label, colour), best = _VARIANTS[name], int(np.nanargmax(curve))
            ax.plot(values, curve, color=colour, label=label)
            if curve[best] > max(curve[0], curve[-1]) + _LEAST_PEAK:
                ax.plot(values[best], curve[best], "o", color=colour)
    return drawing.legend(ax)


def plot_error(
    source: Fit | Likelihood,
    nodes: Sequence[int] | None = None,
    *,
    params: Mapping[str, ArrayLike] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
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
    errors = [error(using(rule=GaussHermite(n))) for n in (1, *sizes)]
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
