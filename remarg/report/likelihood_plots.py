"""Pictures of the sample's log likelihood: its variants, and the error of each rule."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from remarg.errors import StructureError
from remarg.fitting.result import Fit
from remarg.frontend.sites import Aspect
from remarg.integrate.fixed_rules import GaussHermite
from remarg.likelihood.likelihood import Likelihood
from remarg.report import drawing
from remarg.report.drawing import BLUE, GREEN, GREY, ORANGE, RED
from remarg.report.integrand_plot import rule_grid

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
_NODES = (2, 3, 4, 5, 7, 9, 11, 15, 21, 31, 51, 71, 101)
_MOST_NODES, _MOST_EFFECTS = 10_000, 3
_REFERENCE = 1e-11


def plot_variants(
    source: Fit | Likelihood,
    parameter: str,
    values: Any = None,
    *,
    params: Any = None,
    variants: Sequence[str] = ("marginal", "plug_in", "complete", "expected_log"),
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the marginal log likelihood and its variants along one parameter, with the rest fixed.

    A dot marks each maximum that lies inside the range.

    Parameters
    ----------
    source, params, ax
        As for `plot_integrand`.
    parameter
        A scalar site, or one element such as "beta[age]".
    values
        Where to evaluate. For a fit, by default, across the 99.9% Wald interval.
    variants
        Columns of `Likelihood.compare`. One that is undefined for the model is left out.
    """
    lik, point = drawing.one_point(source, params)
    naming = lik.parts[0].naming
    elements = {
        label: (site, at) for site in point for at, label in enumerate(naming.elements(site))
    }
    variants = [variants] if isinstance(variants, str) else variants
    for name in variants:
        drawing.position("variants", name, list(_VARIANTS))
    drawing.position("parameter", parameter, list(elements))
    if values is None and isinstance(source, Fit):
        limits = source.summary(0.999).reindex([parameter]).iloc[0]
        values = np.linspace(limits["lower"], limits["upper"], 21)
    values = np.asarray(values, float)
    if values.ndim != 1 or len(values) < 2 or not np.isfinite(values).all():
        raise StructureError(f"Give `values`: two or more finite values of {parameter!r}.")
    site, at = elements[parameter]
    moved, totals, values = np.array(point[site], float), [], np.sort(values)
    for value in values:
        moved.flat[at] = value
        totals.append(
            lik.compare({**point, site: moved}, columns=variants).iloc[-1][list(variants)]
        )
    ax = drawing.axes(ax, parameter, "log likelihood")
    for name, curve in zip(variants, np.transpose(totals), strict=True):
        if np.isfinite(curve).any():
            (label, colour), best = _VARIANTS[name], int(np.nanargmax(curve))
            ax.plot(values, curve, color=colour, label=label)
            if curve[best] > max(curve[0], curve[-1]) + 1e-6:
                ax.plot(values[best], curve[best], "o", color=colour)
    return drawing.legend(ax)


def plot_error(
    source: Fit | Likelihood,
    nodes: Sequence[int] | None = None,
    *,
    params: Any = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the error of the sample's log likelihood against the number of nodes per subject.

    It shows Laplace's method, adaptive Gauss-Hermite and the default rule. The reference is the
    default rule at ``tol=1e-11``, and an error too small for that to resolve is drawn at its limit.

    Parameters
    ----------
    source, params, ax
        As for `plot_integrand`.
    nodes
        The sizes of Gauss-Hermite rule to try, per effect.
    """
    lik, point = drawing.one_point(source, params)
    first = lik.parts[0]
    drawing.effect_site(first, None)
    traced, factors = first.traced, first.table.grouping.factors
    real = traced.select(Aspect.REAL, first.table.units).values()
    dim = sum(map(traced.graph.size, real)) // len(first.subjects)
    if len(factors) > 1 or not 1 <= dim <= _MOST_EFFECTS:
        raise StructureError(
            f"plot_error compares rules for 1 to {_MOST_EFFECTS} continuous effects per subject, "
            "not nested or crossed. For this model, lik.check() gives each subject's error."
        )

    def using(rule: GaussHermite | None = None, tol: float | None = None) -> Likelihood:
        parts = tuple(part.with_rule(rule, tol) for part in lik.parts)
        return Likelihood(replace(lik.parts, local=parts))

    exact = using(tol=_REFERENCE).total(point)
    floor = max(_REFERENCE, 1e-14 * abs(exact))

    def error(other: Likelihood) -> float:
        return max(abs(other.total(point) - exact), floor)

    sizes = sorted(nodes) if nodes is not None else [n for n in _NODES if n**dim <= _MOST_NODES]
    errors = [error(using(rule=GaussHermite(n))) for n in (1, *sizes)]
    default = using()
    grids = [rule_grid(part, part.params(point)) for part in default.parts]

    ax = drawing.axes(ax, "nodes per subject", "absolute error of the log likelihood")
    ax.set(xscale="log", yscale="log")
    ax.plot(1, errors[0], "s", color=RED, label="Laplace")
    ax.plot(np.power(sizes, dim), errors[1:], "o-", color=ORANGE, label="adaptive Gauss-Hermite")
    if counts := [int(grid.count) for grid in grids if grid is not None]:
        ax.plot(max(counts), error(default), "*", markersize=13, color=BLUE, label="default")
    else:
        ax.axhline(error(default), color=BLUE, label="default")
    if min(*errors, error(default)) == floor:
        ax.axhline(floor, color=GREY, linestyle=":", label="limit of the reference")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter("")
    return drawing.legend(ax)
