"""Means and modes of a model's arrays, over the effects' prior or their law given the data.

An `Average` is built for some terms of a bound model. It returns their means in the model's own
shapes, on ever finer rules until two agree, since a rule that fits a density may not fit a moment.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.backend.hybrid_jit import hybrid_jit
from remarg.integrate.integrand import Integrand, Readout
from remarg.integrate.integrator import Coordinates, Integrator, Task, rounding
from remarg.integrate.rule import Rule, candidates, cheapest, refinements
from remarg.ir.pytree import is_traced, record, static
from remarg.ir.types import AnyArray, Values
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.integrals import unpadded
from remarg.proof.units import Role
from remarg.terms.table import TermTable

_KINKED = 0.05  # the relative change allowed in a mean absolute value, which converges slowly
_AGREEMENT = 3  # times the tolerance: each of two rules may err by it, and in its norm too
_ROUGH = 1e-4  # the relative error allowed in a mean at one of many draws


class Moment(IntEnum):
    """Which mean of a term, about its origin. For a code, FIRST is each class's probability."""

    ABSOLUTE = 0  # which tells whether the first exists
    FIRST = 1
    SECOND = 2


type Origins = Mapping[int, np.ndarray]  # by term, for those whose second moment is wanted
type Classes = tuple[tuple[int, int], ...]  # terms that are codes, with their numbers of classes
type Means = dict[tuple[int, Moment], np.ndarray]


@record
class Powers:
    """The arrays whose means are the moments of a readout's terms, by term and `Moment`."""

    readout: Any
    origin: Origins
    classes: Classes = static()

    def _expand(
        self, arrays: Mapping[int, Array], power: Callable, indicator: Callable
    ) -> dict[Any, Array]:
        classes = dict(self.classes)
        return {
            (i, k): indicator(array[..., None], classes[i]) if i in classes else power(i, array, k)
            for i, array in arrays.items()
            for k in ([Moment.FIRST] if i in classes else list(Moment)[: 2 + (i in self.origin)])
        }

    def __call__(self, points: tuple[Coordinates, ...]) -> dict[Any, Array]:
        def power(i: int, array: Array, k: int) -> Array:
            offset = array.astype(float) - self.origin.get(i, 0.0)
            return offset**k if k else jnp.abs(offset)

        return self._expand(
            self.readout(points),
            power,
            lambda code, count: (code == jnp.arange(count)).astype(float),
        )

    def owners(self, depth: int) -> dict[Any, Array]:
        return self._expand(
            self.readout.owners(depth),
            lambda i, owner, k: owner,
            lambda owner, count: jnp.broadcast_to(owner, (*owner.shape[:-1], count)),
        )


@hybrid_jit
def averaged(integrand: Any, powers: Powers, params: Values, rule: Rule, tol: float) -> Any:
    """Return whether each subject's integral is sound, its error, and the means."""
    task = Task(integrand.given(params), rule)
    powers = Powers(powers.readout.given(params), powers.origin, powers.classes)
    (value, error, _), means = task.integrator.average(task, powers)
    return (error <= tol + 2 * rounding(value)) & jnp.isfinite(value), error, means


@hybrid_jit
def _modes(
    integrand: Integrand, peaked: Integrand, readout: Readout, params: Values, rule: Rule
) -> dict[int, Array]:
    return readout.given(params)(Task(integrand.given(params), rule).mode(peaked.given(params)))


@dataclass(frozen=True)
class Average:
    """Some of a model's terms, by number, ready to be averaged over the effects."""

    part: BoundModel
    table: TermTable
    integrand: Integrand
    readout: Readout
    peaked: Integrand

    @classmethod
    def of(cls, part: BoundModel, roles: Sequence[Role], terms: Sequence[int]) -> Average:
        def make() -> Average:
            peaks = part.table.numbers([Role.PEAK if r is Role.PRIOR else r for r in roles])
            table = part.integrals.padded([*part.table.numbers(roles), *peaks, *terms])
            plan = part.integrals.plan(table, roles, [table.terms[i].var for i in terms])
            return cls(part, table, plan.integrand(), plan.readout(terms), plan.integrand(peaks))

        return part.cached(("average", tuple(roles), tuple(terms)), make)

    @property
    def tol(self) -> float:
        return self.part.integrals.tolerance(self.integrand.integrators)

    def _own(self, term: int, array: AnyArray) -> np.ndarray:
        part = self.part
        return unpadded(
            array if is_traced(array) else np.asarray(array),
            part.traced.graph.shapes[part.table.terms[term].var],
        )

    def on_rule(self, params: Values, rule: Rule, origin: Origins, classes: Classes) -> Any:
        powers = Powers(self.readout, origin, classes)
        return averaged(self.integrand, powers, params, rule, self.tol)

    def _means(
        self, params: Values, rule: Rule, origin: Origins | None = None, classes: Classes = ()
    ) -> Any:
        origin = origin or {}
        padded = {i: np.zeros(self.readout.owners(0)[i].shape) for i in origin}
        for i, array in padded.items():
            unpadded(array, origin[i].shape)[...] = origin[i]
        ok, error, means = self.on_rule(params, rule, padded, tuple(classes))
        return ok, error, {key: self._own(key[0], mean) for key, mean in means.items()}

    def at_mode(self, params: Values) -> dict[int, np.ndarray]:
        rule = self.part.integrals.verified(self.integrand.integrators)
        found = _modes(self.integrand, self.peaked, self.readout, params, rule)
        return {i: self._own(i, array) for i, array in found.items()}

    @property
    def integrators(self) -> Sequence[Integrator]:
        """Those whose rule decides how accurate the means are."""
        return self.integrand.integrators

    @cached_property
    def rules(self) -> list[Rule]:
        return [rule.dynamic() for rule in refinements(self.integrators, self.tol)]

    def once(
        self, params: Values, rule: Rule, origin: Origins | None = None, classes: Classes = ()
    ) -> Means:
        ok, error, means = self._means(params, rule, origin, classes)
        self.part.require(*(np.asarray(a)[: len(self.part.subjects)] for a in (ok, error)))
        return means

    def settle(
        self, params: Values, origin: Origins | None = None, classes: Classes = ()
    ) -> tuple[Means, int]:
        """Return the means, NaN where they do not settle, and which of `rules` was enough."""
        last = self.once(params, self.rules[0], origin, classes)
        for enough, rule in enumerate(self.rules[1:]):  # noqa: B007
            means, settled = self.once(params, rule, origin, classes), {}
            for (i, k), mean in means.items():
                size = np.abs(np.nan_to_num(mean, posinf=0, neginf=0))
                spread = (
                    np.sqrt(means[i, Moment.SECOND])
                    if (i, Moment.SECOND) in means
                    else _typical_size(mean)
                )
                allowed = (
                    _AGREEMENT
                    * self.tol
                    * (size + (np.fmin(spread, 1 + size) if k is Moment.FIRST else 0))
                )
                allowed = allowed if k else _KINKED * size + 1e-12
                settled[i, k] = np.isclose(mean, last[i, k], rtol=0, atol=allowed)
                if k is Moment.FIRST:
                    settled[i, k] &= settled.get((i, Moment.ABSOLUTE), True)
            if all(map(np.all, settled.values())):
                break
            last = means
        return {key: np.where(settled[key], mean, np.nan) for key, mean in means.items()}, enough

    def quickest(self, points: Sequence[Values]) -> Rule:
        """Return the cheapest rule that gives nearly the settled means at all these parameters."""
        truths, enough = zip(*map(self.settle, points), strict=True)
        bound = max(_ROUGH, 2 * self.tol)

        def suffices(rule: Rule, params: Values, truth: Means) -> bool:
            means = self._means(params, rule)[2]
            return all(
                np.allclose(
                    means[key], mean, bound, bound * _typical_size(mean) / 10, equal_nan=True
                )
                for key, mean in truth.items()
                if key[1]
            )

        cheap = [rule.dynamic() for rule in candidates(self.integrators, self.tol)[:-1]]
        cases = list(zip(points, truths, strict=True))
        return cheapest(
            [*cheap, self.rules[max(enough)]], lambda rule: all(suffices(rule, *c) for c in cases)
        )


def _typical_size(mean: np.ndarray) -> float:
    return float(np.abs(np.nan_to_num(mean, posinf=0, neginf=0)).mean()) + 1e-9
