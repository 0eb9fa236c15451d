"""Means over several Gaussian effects, as means over one.

A linear predictor of Gaussian effects is Gaussian itself. So a row that sees them only through its
predictor needs that predictor's mean and variance, and then a rule on a line.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.backend import function
from remarg.backend.devices import on_device
from remarg.errors import StructureError
from remarg.frontend.sites import Aspect
from remarg.integrate.integrand import Integrand, Readout
from remarg.integrate.integrator import Integrator
from remarg.integrate.rule import Rule, candidates
from remarg.integrate.standard_normal import STANDARD_NORMAL
from remarg.ir.pytree import record
from remarg.ir.types import Values
from remarg.likelihood.averages import Average, Classes, Means, Moment, Origins, Powers, averaged
from remarg.likelihood.bound import BoundModel
from remarg.proof.predictors import predictor
from remarg.proof.units import Role

_PREDICTOR = "linear predictor"


@record
class _Links:
    """A readout at one standard normal, from each term's predictor's mean and mean square."""

    functions: dict[int, function.Function]
    moments: Means
    params: Any = None

    def given(self, params: Values) -> _Links:
        return replace(self, params=params)

    def __call__(self, points: tuple[Array, ...]) -> dict[int, Array]:
        found: dict[int, Array] = {}
        for i, link in self.functions.items():
            mean = self.moments[i, Moment.FIRST]
            variance = self.moments[i, Moment.SECOND] - mean**2  # NaN if the mean is infinite
            value = mean + jnp.sqrt(jnp.where(variance > 0, variance, 0)) * points[0][0, 0]
            found |= link({**self.params, _PREDICTOR: value})
        return found

    def owners(self, depth: int) -> dict[int, Array]:
        codes = {i: link.code for i, link in self.functions.items()}
        return {i: jnp.zeros(c.kinds[c.outputs[i]][0], np.int32) for i, c in codes.items()}


@dataclass(frozen=True)
class _Projected(Average):
    """An average that takes the moments of `predictors` under the law `gaussian` first."""

    gaussian: Integrand
    predictors: Readout
    links: dict[int, function.Function]

    @property
    def integrators(self) -> Sequence[Integrator]:
        return STANDARD_NORMAL.integrators

    def on_rule(self, params: Values, rule: Rule, origin: Origins, classes: Classes) -> Any:
        squares = Powers(self.predictors, dict.fromkeys(self.links, np.zeros(())), ())
        exact = candidates(self.gaussian.integrators, self.tol)[0]
        ok, error, moments = averaged(self.gaussian, squares, params, exact, self.tol)
        powers = Powers(_Links(self.links, moments), origin, classes)
        return ok, error, averaged(STANDARD_NORMAL, powers, params, rule, self.tol)[2]


def _project(general: Average, roles: Sequence[Role], terms: Sequence[int]) -> Average | None:
    part, table = general.part, general.table
    graph, sources = table.traced.graph, table.traced.select(Aspect.REAL, table.units).values()
    if sum(integrator.dim for integrator in general.integrand.integrators) == 1:
        return None
    found = {i: predictor(graph, sources, table.terms[i].var) for i in terms}
    cuts = {i: var for i, var in found.items() if var is not None}
    with suppress(StructureError):  # too large to take the factors jointly
        if (
            cuts == found
            and (plan := part.integrals.plan(table, roles, list(cuts.values()))).is_gaussian
        ):
            # Every unit has the same weights, so the first one's serve for all.
            owners = {i: np.zeros(graph.shapes[var], np.int32) for i, var in cuts.items()}
            predictors = Readout(plan.placed(cuts), (owners,) * len(plan.integrators))
            links = {
                i: table.function({_PREDICTOR: var}, {i: table.terms[i].var})
                for i, var in cuts.items()
            }
            own = on_device((plan.integrand(), predictors, links))
            return _Projected(*(getattr(general, f.name) for f in fields(general)), *own)
    return None


def settled(
    part: BoundModel, roles: Sequence[Role], terms: Sequence[int], params: Values
) -> tuple[Average, Means, Rule]:
    """Return the quickest way to average some terms, with what `Average.settle` gives by it."""
    general = Average.of(part, roles, terms)
    key = ("projected", tuple(roles), tuple(terms))
    for average in filter(
        None, [part.cached(key, lambda: _project(general, roles, terms)), general]
    ):
        means, enough = average.settle(params)
        # A jump defeats a lattice, but not the scattered points that the general rule may have.
        if not any(np.isnan(means[i, Moment.FIRST]).any() for i in terms):
            break
    return average, means, average.rules[enough]
