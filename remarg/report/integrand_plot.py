"""A picture of one subject's integral."""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.integrate import cumulative_trapezoid

from remarg.backend.hybrid_jit import hybrid_jit
from remarg.errors import StructureError
from remarg.fitting.result import Fit
from remarg.frontend.sites import Aspect
from remarg.integrate.integrand import Integrand, Readout
from remarg.integrate.integrator import Task
from remarg.integrate.product import Product
from remarg.integrate.rule import Rule
from remarg.likelihood import effects, variants
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.likelihood import Likelihood
from remarg.prediction.sources import Params
from remarg.proof.units import Role
from remarg.report import drawing
from remarg.report.drawing import BLUE, GREY, ORANGE, RED

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@hybrid_jit
def _grid(integrand: Integrand, params: Params, rule: Rule) -> Product:
    task = Task(integrand.given(params), rule)
    return task.integrator.nodes(task)


@hybrid_jit
def _at_node(readout: Readout, grid: Product, params: Params, k: Any) -> Any:
    return readout.given(params)((grid.node(k)[0],))


def rule_grid(part: BoundModel, params: Params) -> Product | None:
    """Return the nodes that the marginal likelihood is summed over, if they are one product."""
    marginal = part.integrals.marginal_on(part.table, part.subjects.multipliers)
    if len(marginal.integrators) > 1:
        return None
    return _grid(marginal.integrand, params, part.integrals.rule)


class _Line:
    """One subject's densities along one element of its effects, with the others at their modes."""

    def __init__(
        self, part: BoundModel, params: Params, subject: int, site: str, component: Any
    ) -> None:
        table, self._part, self._params = part.table, part, params
        self._subject, self._site = subject, site
        numbers = [i for i in table.numbers([Role.VALUE]) if table.terms[i].site in table.units]
        (self._term,) = [i for i in numbers if table.terms[i].site == site]
        flat, self.name, _, _ = drawing.entries(part, site, component)
        own = flat[table.owners[self._term].ravel()[flat] == subject]
        if len(own) != 1:
            raise StructureError(
                f"This subject has {len(own)} units of {site!r}, and the picture needs one. Name "
                "an outermost effect as `site`, or use plot_effects."
            )
        self._at = own[0]
        self.alone = sum(np.sum(table.owners[i] == subject) for i in numbers) == 1
        self._modes = effects.modes(part, params)
        self.mode = self.pick(self._modes[site])
        outputs: dict[Any, int] = {i: table.terms[i].var for i in table.numbers([Role.DENSITY])}
        outputs["valid"] = part.traced.vars[Aspect.VALID, site]
        self._prior = part.function(part.traced.select(Aspect.VALUE, table.units), outputs)

    def pick(self, values: Any) -> float:
        return np.ravel(values)[self._at]

    def __call__(self, points: Any) -> np.ndarray:
        """Return a row of log priors and one of log likelihoods; both -inf off the support."""
        part, logs = self._part, np.full((2, len(points)), -np.inf)
        values = {name: np.array(self._modes[name]) for name in part.effects}
        for k, point in enumerate(points):
            values[self._site].flat[self._at] = point
            terms = self._prior.on_host({**self._params, **values})
            if terms.pop("valid").all():
                own = [a[part.table.owners[i] == self._subject].sum() for i, a in terms.items()]
                given = np.asarray(variants.conditional(part, self._params, values))
                logs[:, k] = sum(own), given[self._subject]
        return np.where(logs < np.inf, logs, -np.inf)

    def support(self) -> np.ndarray:
        """Return a discrete effect's values; of a count, those that have any weight."""
        part, site, variables = self._part, self._site, self._part.traced.vars
        probs = effects.effects(part, self._params)[site].probs
        value = part.function(
            {"code": variables[Aspect.CODE, site]}, {site: variables[Aspect.VALUE, site]}
        )
        assert probs is not None
        shape = probs.shape[:-1]
        codes = [np.full(shape, code) for code in range(probs.shape[-1])]
        found = np.unique(
            [self.pick(value.on_host({**self._params, "code": c})[site]) for c in codes]
        )
        if part.traced.known(Aspect.STATES, site) is None:
            prior, likelihood = self(found)
            found = found[np.maximum(_scaled(prior), _scaled(prior + likelihood)) > 1e-3]
        return found

    def _survey(self) -> np.ndarray:
        """Return a few points at every scale, closing in on each edge of the support."""
        # The scale is unknown, so look at distances from the mode that span 16 orders of magnitude.
        steps = np.geomspace(1e-8, 1e8, 130) * max(abs(self.mode), 1e-2)
        points = self.mode + np.concatenate([-steps[::-1], steps])
        valid = np.isfinite(self(points)[0])
        if valid.sum() < 60:
            raise StructureError(
                f"One element of {self._site!r} cannot move without the others, as in a simplex. "
                "Use plot_effects instead."
            )
        found = list(points[valid])
        for k in np.flatnonzero(valid[1:] != valid[:-1]):
            inside, outside = points[k : k + 2] if valid[k] else points[k : k + 2][::-1]
            for _ in range(12):
                middle = (inside + outside) / 2
                if np.isfinite(self([middle])[0, 0]):
                    found.append(inside := middle)
                else:
                    outside = middle
        return np.sort(found)

    def span(self) -> tuple[np.ndarray, str]:
        """Return points over the bulk of the prior and of the integrand, and a scale for them."""
        points, pieces = self._survey(), []
        prior, likelihood = self(points)
        for logs, tail in ((prior, 0.01), (prior + likelihood, 0.001)):
            mass = cumulative_trapezoid(_scaled(logs), points, initial=0)
            low, first, third, high = np.interp(
                [tail, 0.25, 0.75, 1 - tail], mass / mass[-1], points
            )
            # A heavy tail, or a pole at an edge, would squeeze the rest of the picture flat.
            reach = 4 * (third - first)
            calm = points[logs <= np.interp([first, third], points, logs).max() + 2]
            low, high = max(low, first - reach, calm[0]), min(high, third + reach, calm[-1])
            pieces.append(np.linspace(low, high, 120))
        points = np.unique(np.concatenate(pieces))
        if points[0] > 0 and third < points[-1] / 10:
            return np.geomspace(points[0], points[-1], 240), "log"
        return points, "linear"

    def nodes(self) -> np.ndarray:
        part, params = self._part, self._params
        grid = rule_grid(part, params) if self.alone else None
        if grid is None:
            return np.zeros(0)
        readout = part.integrals.plan(part.table).readout([self._term])
        values = [_at_node(readout, grid, params, k)[self._term] for k in range(int(grid.count))]
        return np.array(list(map(self.pick, values)))

    def prior_mean(self) -> float | None:
        try:
            means = variants.plug_in_values(self._part, self._params, "prior_mean")
        except StructureError:
            return None
        return self.pick(means[self._site])


def _scaled(logs: np.ndarray) -> np.ndarray:
    return np.exp(logs - logs.max())


def plot_integrand(
    source: Fit | Likelihood,
    subject: Any,
    *,
    params: Any = None,
    site: str | None = None,
    component: Any = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw one subject's prior, conditional likelihood and their product, along its effect.

    The plug-in likelihood is one point of the likelihood curve, and the marginal likelihood is that
    curve's average under the prior. Ticks mark the nodes that the integral used. If the subject has
    several effects, the picture is a slice of the three curves, with the others at their modes.

    Parameters
    ----------
    source, params
        A fit; or a likelihood, with plain values of its parameters.
    subject
        One of ``lik.subjects``.
    site, component
        The effect, and for a vector the label of one element. By default, the first.
    ax
        Where to draw. By default, a new figure.
    """
    lik, point = drawing.one_point(source, params)
    index = overall = drawing.position("subject", subject, list(lik.subjects))
    for part in lik.parts:
        if index < len(part.subjects):
            break
        index -= len(part.subjects)
    inputs, site = part.params(point), drawing.effect_site(part, site)
    marginal = lik.marginal(point)[overall]
    line, discrete = (
        _Line(part, inputs, index, site, component),
        part.traced.sites[site].is_discrete,
    )
    points, scale = (line.support(), "linear") if discrete else line.span()
    prior, likelihood = line(points)

    name = line.name + ", with the other effects at their modes" * (not line.alone)
    ax = drawing.axes(ax, name, "height, relative to each peak", f"{lik.subjects.name} {subject}")
    curves = [
        ("prior g(b)", prior, GREY),
        ("likelihood f(data | b)", likelihood, ORANGE),
        ("integrand f(data | b) g(b)", prior + likelihood, BLUE),
    ]
    if discrete:
        width = 0.2 * np.diff(points, append=np.inf).min() if len(points) > 1 else 0.2
        for shift, (label, logs, colour) in enumerate(curves, -1):
            ax.bar(points + shift * width, _scaled(logs), width, color=colour, label=label)
        ax.set_xticks(points[:: 1 + len(points) // 12])
    else:
        for label, logs, colour in curves:
            ax.plot(points, _scaled(logs), color=colour, label=label)
        ax.fill_between(points, _scaled(prior + likelihood), color=BLUE, alpha=0.15, linewidth=0)
        ax.set(xscale=scale, xlim=(points[0], points[-1]))
        if len(nodes := line.nodes()):
            inside = np.sum((nodes >= points[0]) & (nodes <= points[-1]))
            label = f"nodes: {len(nodes)}" + f", {inside} in view" * int(inside < len(nodes))
            ax.plot(nodes, np.full(len(nodes), -0.04), "|", color="black", label=label)
    if line.alone:
        top, label = likelihood.max(), f"marginal: log L = {marginal:.3f}"
        ax.axhline(np.exp(marginal - top), color=ORANGE, linestyle="--", label=label)
        if (mean := line.prior_mean()) is not None:
            plugged = lik.plug_in(point)[overall]
            label = f"plug-in at the prior mean: log L = {plugged:.3f}"
            ax.plot(mean, np.exp(plugged - top), "o", color=RED, label=label)
    ax.set_ylim(top=1.05)
    return drawing.legend(ax)
