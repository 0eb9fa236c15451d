"""One subject's integrand along one of its effects, and the nodes at which the rule sums it.

A `Slice` takes a bound model, its parameters, a subject and an element of an effect, and gives the
log prior and the log likelihood at any values of that element.
"""

import jax
import numpy as np

from remarg.backend.hybrid_jit import hybrid_jit
from remarg.errors import StructureError
from remarg.frontend.sites import Aspect
from remarg.integrate.integrand import Integrand, Readout
from remarg.integrate.integrator import Task
from remarg.integrate.product import Product
from remarg.integrate.rule import Rule
from remarg.ir.types import AnyArray, Values
from remarg.likelihood import effects, variants
from remarg.likelihood.bound import BoundModel
from remarg.proof.units import Role

_NEGLIGIBLE = 1e-3  # of a curve's peak: a count with less weight would not show in a picture


@hybrid_jit
def _grid(integrand: Integrand, params: Values, rule: Rule) -> Product:
    task = Task(integrand.given(params), rule)
    return task.integrator.nodes(task)


@hybrid_jit
def _at_node(readout: Readout, grid: Product, params: Values, k: jax.Array) -> dict[int, jax.Array]:
    return readout.given(params)((grid.node(k)[0],))


def _rule_grid(part: BoundModel, params: Values) -> Product | None:
    marginal = part.integrals.marginal_on(part.table, part.subjects.multipliers)
    if len(marginal.integrators) > 1:
        return None
    return _grid(marginal.integrand, params, part.integrals.rule)


def node_count(part: BoundModel, params: Values) -> int:
    """Return how many nodes each subject's integral takes, or 0 if they are not one product."""
    grid = _rule_grid(part, params)
    return 0 if grid is None else int(grid.count)


def dimension(part: BoundModel) -> int:
    """Return how many continuous effects each subject has, or 0 if they are nested or crossed."""
    real = part.traced.select(Aspect.REAL, part.effects).values()
    size = sum(map(part.traced.graph.size, real))
    return 0 if len(part.table.grouping.factors) > 1 else size // len(part.subjects)


def relative(logs: np.ndarray) -> np.ndarray:
    """Return a curve as a share of its peak, from its logarithm."""
    return np.exp(logs - logs.max())


class Slice:
    """One subject's densities along one element of its effects, with the others at their modes.

    Parameters
    ----------
    flat
        Positions in the flattened `site`, of which just one must be this subject's.

    Attributes
    ----------
    is_whole
        Whether the subject has no other effect, so that the slice is its whole integrand.
    mode
        The element's value at the integrand's mode.
    """

    def __init__(
        self, part: BoundModel, params: Values, subject: int, site: str, flat: np.ndarray
    ) -> None:
        table, self._part, self._params = part.table, part, params
        self._subject, self.site = subject, site
        numbers = [i for i in table.numbers([Role.VALUE]) if table.terms[i].site in table.units]
        (self._term,) = [i for i in numbers if table.terms[i].site == site]
        own = flat[table.owners[self._term].ravel()[flat] == subject]
        if len(own) != 1:
            raise StructureError(
                f"This subject has {len(own)} units of {site!r}, and the picture needs one. Name "
                "an outermost effect as `site`, or use plot_effects."
            )
        self._at = own[0]
        self.is_whole = sum(np.sum(table.owners[i] == subject) for i in numbers) == 1
        self._modes = effects.modes(part, params)
        self.mode = self._pick(self._modes[site])
        densities = {i: table.terms[i].var for i in table.numbers([Role.DENSITY])}
        outputs = densities | part.traced.select(Aspect.VALID, [site])
        self._prior = part.function(part.traced.select(Aspect.VALUE, part.effects), outputs)

    def _pick(self, values: AnyArray) -> float:
        return np.ravel(values)[self._at]

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Return a row of log priors and one of log likelihoods; both -inf off the support."""
        part, logs = self._part, np.full((2, len(points)), -np.inf)
        values = {name: np.array(self._modes[name]) for name in part.effects}
        for k, point in enumerate(points):
            values[self.site].flat[self._at] = point
            terms = self._prior.on_host({**self._params, **values})
            if terms.pop(self.site).all():
                own = [a[part.table.owners[i] == self._subject].sum() for i, a in terms.items()]
                given = np.asarray(variants.conditional(part, self._params, values))
                logs[:, k] = sum(own), given[self._subject]
        return np.where(logs < np.inf, logs, -np.inf)

    def support(self) -> np.ndarray:
        """Return a discrete effect's values; of a count, those that have any weight."""
        part, site, params = self._part, self.site, self._params
        *shape, states = np.asarray(effects.effects(part, params)[site].probs).shape
        code, variables = (Aspect.CODE, site), part.traced.vars
        value = part.function({code: variables[code]}, {site: variables[Aspect.VALUE, site]})
        values = [value.on_host({**params, code: np.full(shape, k)})[site] for k in range(states)]
        found = np.unique(list(map(self._pick, values)))
        if part.traced.known(Aspect.STATES, site) is None:
            prior, likelihood = self(found)
            found = found[np.maximum(relative(prior), relative(prior + likelihood)) > _NEGLIGIBLE]
        return found

    def nodes(self) -> np.ndarray:
        """Return the element's value at each node of the rule; none unless the slice is whole."""
        part, params = self._part, self._params
        if not self.is_whole or (grid := _rule_grid(part, params)) is None:
            return np.zeros(0)
        readout = part.integrals.plan(part.table).readout([self._term])
        values = [_at_node(readout, grid, params, k)[self._term] for k in range(int(grid.count))]
        return np.array(list(map(self._pick, values)))

    def prior_mean(self) -> float | None:
        """Return the element's mean under the prior, if that is a value which it can be given."""
        try:
            means = variants.plug_in_values(self._part, self._params, "prior_mean")
        except StructureError:
            return None
        return self._pick(means[self.site])
