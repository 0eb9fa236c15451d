"""For each draw of the parameters: a draw of the effects, and each subject's log likelihood."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import starmap
from math import prod
from typing import Any

import jax
import numpy as np
from jax import lax

from remarg.backend import processes
from remarg.backend.function import on_device
from remarg.backend.hybrid_jit import COMPILER_OPTIONS
from remarg.errors import AccuracyError
from remarg.integrate.integrator import Task
from remarg.integrate.rule import Rule, Use, candidates, cheapest, verified
from remarg.ir.graph import Var
from remarg.ir.pytree import record, static
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.hazards import check_hazards
from remarg.likelihood.integrals import unpadded
from remarg.likelihood.marginal import Evaluation, Marginal, evaluate

_ERROR = 2.5e-4  # allowed at the draws that are checked, a quarter of what is promised for all
# A shifted rule is unbiased, so the error in the law of a node drawn from it is about the square
# of this error in its sum.
_ROUGH = 0.01
_USES = (Use.DRAW, Use.VALUE)
_MOST_DRAWS = 100  # in a block
_ELEMENTS = 2_000_000  # of a block's results
Draws = Mapping[str, np.ndarray]


@record
class _OnRule:
    marginal: Marginal
    rule: Rule


@record
class _Program:
    """One draw: `drawing` draws the effects, and `valuing` gives the likelihood if that cannot."""

    arrays: Any
    start: Any
    copies: tuple[int, ...] = static()
    drawing: _OnRule
    valuing: _OnRule | None = None

    def __call__(self, params: Any, noise: Any) -> tuple[Any, Any, Any]:
        marginal = self.drawing.marginal
        value, unowned = marginal.without_integral(params)
        if marginal.integrand is None:
            return value, unowned, self.arrays(params)
        task = Task(marginal.integrand.given(params), self.drawing.rule, (), self.start)
        integral, points = task.draw(noise)
        value += integral
        if self.valuing is not None:
            value = self.valuing.marginal(params, self.valuing.rule).value
        return value, unowned, self.arrays.given(params)(points)


@partial(jax.jit, compiler_options=COMPILER_OPTIONS)
def _block(program: _Program, params: Any, noise: Any) -> Any:
    # Copies share their parameters, so the search and the choice of nodes are done once for all.
    each = jax.vmap(program, (None, 0)) if program.copies else program
    return lax.map(lambda pair: each(*pair), (params, noise))


def one(draws: Draws, index: int) -> dict[str, np.ndarray]:
    return {name: values[index] for name, values in draws.items()}


def extremes(draws: Draws, most: int = 6) -> list[dict[str, np.ndarray]]:
    """Return a few draws, each with some parameter as far from its usual values as any."""
    columns = np.hstack(
        [np.reshape(values, (len(values), -1)) for values in draws.values()] or [np.zeros((1, 1))]
    )
    scores = np.abs(columns - columns.mean(axis=0)) / (columns.std(axis=0) + 1e-300)
    positive = (columns > 0).all(axis=0)  # scales strain a rule the most
    order = np.argsort(-scores.max(axis=0) - 100 * positive)
    chosen = [int(pick(columns[:, j])) for j in order for pick in (np.argmax, np.argmin)]
    return [one(draws, index) for index in list(dict.fromkeys(chosen))[:most]]


class EffectSampler:
    """Draws the effects of one part, and evaluates some of the model's arrays at them.

    A node of a randomly shifted lattice, chosen by its weight, has the continuous law of the
    integrand up to the lattice's error. The same sweep gives the log likelihood, but only roughly
    unless `likelihood` is set.

    Parameters
    ----------
    copies
        How many independent draws of the effects to make for each of the parameters, on an axis
        of their own. By default one, without that axis.
    """

    def __init__(
        self,
        part: BoundModel,
        arrays: Mapping[Any, Var],
        effects: bool = True,
        likelihood: bool = True,
        copies: int | None = None,
    ) -> None:
        self._copies = () if copies is None else (copies,)
        integrals, self._part = part.integrals, part
        self._shapes = {key: part.table.graph.shapes[var] for key, var in arrays.items()}
        size = len(part.subjects) + sum(map(part.table.graph.size, arrays.values()))
        self._length = int(np.clip(_ELEMENTS // (size * (copies or 1)), 1, _MOST_DRAWS))
        self._exact = self._users = Marginal(None, np.zeros(0))
        self._arrays: Any = part.function({}, arrays)
        if effects:
            table = integrals.padded(integrals.terms, arrays.values())
            self._exact = self._users = integrals.marginal_on(table, integrals.multipliers)
            self._arrays = table.function({}, arrays)
        if effects and part.effects:
            plan = integrals.plan(table)
            self._arrays = plan.placed(arrays)
            if integrals.fixed_rule is not None:
                self._exact = replace(self._users, integrand=plan.integrand())
        self._integrators = self._exact.integrators
        self._tol = max(_ERROR, integrals.tolerance(self._integrators))
        self._likelihood, self._start = likelihood, None
        self._rules = {use: candidates(self._integrators, self._tol, use) for use in _USES}

    @property
    def work(self) -> int:
        """Roughly how many terms one draw evaluates."""
        nodes = prod(integrator.cost for integrator in self._integrators)
        return nodes * sum(owner.size for owner in self._part.table.owners)

    def _truth(self, params: Draws, strict: bool) -> Evaluation:
        """Return the verified likelihood. If `strict`, raise an error where it cannot be had."""
        rule, count = verified(self._integrators, self._tol / 2), len(self._part.subjects)
        truth = jax.device_get(evaluate(self._exact, params, rule.dynamic())[0])
        if strict:
            self._part.require(truth.ok[:count], truth.error[:count])
            check_hazards(self._part, params)
        if self._start is None and self._integrators[0].start() is not None:
            self._start = truth.centre
        return truth

    def _cheapest(self, use: Use, bound: float, cases: Sequence[tuple[Draws, Evaluation]]) -> Rule:
        """Return the cheapest rule that errs by less than a bound, and forget the cheaper ones."""

        def is_good_enough(rule: Rule) -> bool:
            def is_close(params: Draws, truth: Evaluation) -> bool:
                value = evaluate(self._exact, params, rule.dynamic())[0].value
                return bool(np.all((np.abs(value - truth.value) < bound) | ~truth.ok))

            return all(starmap(is_close, cases))

        rules = self._rules[use]
        self._rules[use] = rules[rules.index(cheapest(rules, is_good_enough)) :]
        return self._rules[use][0]

    def _choose(self, hard: Sequence[Draws], strict: bool) -> _Program:
        """Return the program on rules that are fine enough for all of these parameters."""
        cases = [(params, self._truth(params, strict)) for params in hard if self._integrators]
        rough = all(integrator.sees_all_mass for integrator in self._integrators)
        draw_bound, valuing = max(self._tol, _ROUGH * rough), None
        if self._likelihood and self._users is not self._exact:
            valuing = _OnRule(self._users, verified(self._users.integrators, self._tol))
        elif self._likelihood and self._rules[Use.DRAW][-1] != self._rules[Use.VALUE][-1]:
            valuing = _OnRule(self._exact, self._cheapest(Use.VALUE, self._tol, cases))
        elif self._likelihood:  # the sum that makes the draw gives the likelihood too
            draw_bound = self._tol
        drawing = _OnRule(self._exact, self._cheapest(Use.DRAW, draw_bound, cases))
        return on_device(_Program(self._arrays, self._start, self._copies, drawing, valuing))

    def _noise(self, rng: np.random.Generator) -> list[Any]:
        shape = (self._length, *self._copies)
        noise = [integrator.noise(rng, prod(shape)) for integrator in self._integrators] or [
            np.zeros(prod(shape))
        ]
        return jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]), noise)

    def compile_ahead(self, hard: Sequence[Draws]) -> Future:
        """Start compiling for parameters like these."""
        params = {name: np.stack([value] * self._length) for name, value in hard[0].items()}
        lowered = _block.lower(
            self._choose(hard, False), params, self._noise(np.random.default_rng())
        )
        return processes.in_background(lowered.compile)

    def __call__(
        self, draws: Draws, count: int, seed: Any, bar: Any = None
    ) -> tuple[Any, Any, Any]:
        """Return the log likelihoods, the terms of no subject, and the arrays, all by draw."""
        program, length = self._choose(extremes(draws), True), self._length
        firsts = range(0, count, length)
        rngs = np.random.default_rng(seed).spawn(len(firsts))
        results: Any = None

        def run(number: int) -> None:
            nonlocal results
            index = np.minimum(firsts[number] + np.arange(length), count - 1)
            block = _block(
                program, {k: v[index] for k, v in draws.items()}, self._noise(rngs[number])
            )
            if results is None:
                results = jax.tree.map(lambda a: np.empty((count, *a.shape[1:]), a.dtype), block)
            for whole, piece in zip(jax.tree.leaves(results), jax.tree.leaves(block), strict=True):
                whole[index] = piece
            if bar is not None:
                bar.update(len(set(index)))

        run(0)
        processes.in_threads(run, range(1, len(firsts)))
        value, unowned, arrays = results
        value, shapes = value[..., : len(self._part.subjects)], self._shapes
        arrays = {
            key: unpadded(array, (count, *self._copies, *shapes[key]))
            for key, array in arrays.items()
        }
        if np.isnan(value).any():
            who = self._part.subjects.describe(
                np.isnan(value).reshape(-1, value.shape[-1]).any(axis=0)
            )
            raise AccuracyError(f"The likelihood of {who} is NaN at some of the draws.")
        return value, unowned, arrays
