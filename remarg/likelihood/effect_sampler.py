"""Draws of the effects given the data, one for each draw of the parameters.

An `EffectSampler` takes a bound model and the keys of some of its arrays. Called on draws of the
parameters, it returns those arrays at the drawn effects, and each subject's log likelihood.
"""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from tqdm.auto import tqdm

from remarg.backend import processes
from remarg.backend.devices import on_device, placed
from remarg.errors import AccuracyError
from remarg.frontend.sites import Key
from remarg.integrate.integrator import Task
from remarg.integrate.rule import Rule, Use, candidates, cheapest, verified
from remarg.ir.pytree import record, static
from remarg.ir.types import Values
from remarg.likelihood.bound import TINY, BoundModel
from remarg.likelihood.hazards import check_hazards
from remarg.likelihood.integrals import unpadded
from remarg.likelihood.marginal import Evaluation, Marginal, evaluate

# The error in a subject's log likelihood that is allowed at the draws that are checked. It is a
# quarter of the 1e-3 that docs/accuracy.md promises for all, since the others may be harder.
_ERROR = 2.5e-4
# The error allowed in a sum that only makes a draw. A randomly shifted rule is unbiased, so the
# error in the law of a node drawn from it is about the square of this.
_DRAW_ERROR = 0.01
# Draws are made in blocks, to spread the cost of a call. These bound the draws in a block, so that
# a short run wastes little, and the elements of its results, so that they fit in memory.
_MOST_DRAWS, _MOST_ELEMENTS = 100, 2_000_000
_EXTREMES = 6  # the draws at which a rule is checked; each costs a verified evaluation
_SCALES_FIRST = 100  # added to the z-scores of positive parameters, to rank them above the rest

type Draws = Mapping[str, np.ndarray]
type Seed = int | Sequence[int]


class Recovered(NamedTuple):
    """The results of an `EffectSampler`, each with the draws on its first axis.

    Attributes
    ----------
    log_likelihood
        Each subject's marginal log likelihood.
    unowned
        By site, the terms of no subject.
    arrays
        The arrays that were asked for, at the drawn effects.
    """

    log_likelihood: np.ndarray
    unowned: dict[str, np.ndarray]
    arrays: dict[Key, np.ndarray]


@record
class _OnRule:
    marginal: Marginal
    rule: Rule


@record
class _Program:
    """One draw of the effects, on the rule `drawing`.

    `valuing` gives the log likelihood where the sum that makes the draw is not accurate enough.

    `arrays` is a function of the parameters and of the drawn points, if there are any. `start` is
    where the first integrator begins its search for the modes.
    """

    arrays: Any
    start: Any
    copies: tuple[int, ...] = static()
    drawing: _OnRule
    valuing: _OnRule | None = None

    def __call__(self, params: Draws, noise: Any) -> tuple[jax.Array, Values, Any]:
        """Return the fields of `Recovered` for one draw, still padded."""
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


@partial(jax.jit, compiler_options=processes.COMPILER_OPTIONS)
def _block(program: _Program, params: Draws, noise: Any) -> Recovered:
    # Copies share their parameters, so the search and the choice of nodes are done once for all.
    each = jax.vmap(program, (None, 0)) if program.copies else program
    return Recovered(*lax.map(lambda pair: each(*pair), (params, noise)))


def one(draws: Draws, index: int) -> dict[str, np.ndarray]:
    """Return one draw of every site."""
    return {name: values[index] for name, values in draws.items()}


def extremes(draws: Draws, most: int = _EXTREMES) -> list[dict[str, np.ndarray]]:
    """Return a few draws, each with some parameter as far from its usual values as any."""
    columns = np.hstack(
        [np.reshape(values, (len(values), -1)) for values in draws.values()] or [np.zeros((1, 1))]
    )
    scores = np.abs(columns - columns.mean(axis=0)) / (columns.std(axis=0) + TINY)
    positive = (columns > 0).all(axis=0)  # scales change the integrand's shape the most
    order = np.argsort(-scores.max(axis=0) - _SCALES_FIRST * positive)
    chosen = [int(pick(columns[:, j])) for j in order for pick in (np.argmax, np.argmin)]
    return [one(draws, index) for index in list(dict.fromkeys(chosen))[:most]]


class EffectSampler:
    """Draws the effects of one part, and evaluates some of the model's arrays at them.

    A node of a randomly shifted lattice, chosen by its weight, has the continuous law of the
    integrand up to the lattice's error. The same sum gives the log likelihood, but only roughly
    unless `likelihood` is set.

    Parameters
    ----------
    part, keys
        The bound model, and the arrays of its sites to evaluate.
    effects
        Whether to integrate at all. If not, no effect may reach the arrays.
    likelihood
        Whether the log likelihoods must be accurate too.
    copies
        How many independent draws of the effects to make for each of the parameters, on an axis
        of their own. By default one, without that axis.
    """

    def __init__(
        self,
        part: BoundModel,
        keys: Collection[Key],
        effects: bool = True,
        likelihood: bool = True,
        copies: int | None = None,
    ) -> None:
        self._copies = () if copies is None else (copies,)
        integrals, self._part = part.integrals, part
        arrays = {key: part.traced.vars[key] for key in keys}
        size = len(part.subjects) + sum(prod(part.shape(key)) for key in keys)
        self._length = int(np.clip(_MOST_ELEMENTS // (size * (copies or 1)), 1, _MOST_DRAWS))
        # Draws come from the accurate integrand. The log likelihood is that of the user's rule.
        self._accurate = self._reported = Marginal(integrand=None, multipliers=np.zeros(0))
        self._arrays: Any = part.function({}, arrays)
        if effects:
            table = integrals.padded(integrals.terms, arrays.values())
            self._accurate = self._reported = integrals.marginal_on(table, integrals.multipliers)
            self._arrays = table.function({}, arrays)
        if effects and part.effects:
            plan = integrals.plan(table)
            self._arrays = plan.placed(arrays)
            if integrals.fixed_rule is not None:
                self._accurate = replace(self._reported, integrand=plan.integrand())
        self._integrators = self._accurate.integrators
        self._tol = max(_ERROR, integrals.tolerance(self._integrators))
        self._likelihood, self._start = likelihood, None
        uses = (Use.DRAW, Use.VALUE)
        self._rules = {use: candidates(self._integrators, self._tol, use) for use in uses}

    @property
    def work(self) -> int:
        """Roughly how many terms one draw evaluates."""
        nodes = prod(integrator.cost for integrator in self._integrators)
        return nodes * sum(owner.size for owner in self._part.table.owners)

    def _truth(self, params: Draws, strict: bool) -> Evaluation:
        """Return the verified likelihood. If `strict`, raise an error where it cannot be had."""
        rule, count = verified(self._integrators, self._tol / 2), len(self._part.subjects)
        truth = jax.device_get(evaluate(self._accurate, params, rule.dynamic())[0])
        if strict:
            self._part.require(truth.ok[:count], truth.error[:count])
            check_hazards(self._part, params)
        if self._start is None and self._integrators[0].start() is not None:
            self._start = truth.centre
        return truth

    def _cheapest(self, use: Use, bound: float, cases: Sequence[tuple[Draws, Evaluation]]) -> Rule:
        """Return the cheapest rule that errs by less than a bound, and forget the cheaper ones.

        So the rule that `compile_ahead` chose is kept, unless the draws turn out to need more.
        """

        def is_good_enough(rule: Rule) -> bool:
            for params, truth in cases:
                value = evaluate(self._accurate, params, rule.dynamic())[0].value
                if not np.all((np.abs(value - truth.value) < bound) | ~truth.ok):
                    return False
            return True

        rules = self._rules[use]
        self._rules[use] = rules[rules.index(cheapest(rules, is_good_enough)) :]
        return self._rules[use][0]

    def _choose(self, hard: Sequence[Draws], strict: bool) -> _Program:
        """Return the program on rules that are fine enough for all of these parameters."""
        cases = [(params, self._truth(params, strict)) for params in hard if self._integrators]
        # A rough rule could overlook a second mode, and with it some of the draws.
        one_mode = all(integrator.sees_all_mass for integrator in self._integrators)
        draw_bound, valuing = max(self._tol, _DRAW_ERROR) if one_mode else self._tol, None
        # Sobol points make good draws long before they give a good value.
        separate_rules = self._rules[Use.DRAW][-1] != self._rules[Use.VALUE][-1]
        if self._likelihood and self._integrators and self._part.options.rule is not None:
            valuing = _OnRule(self._reported, verified(self._reported.integrators, self._tol))
        elif self._likelihood and separate_rules:
            valuing = _OnRule(self._accurate, self._cheapest(Use.VALUE, self._tol, cases))
        elif self._likelihood:  # the sum that makes the draw gives the likelihood too
            draw_bound = self._tol
        drawing = _OnRule(self._accurate, self._cheapest(Use.DRAW, draw_bound, cases))
        return on_device(_Program(self._arrays, self._start, self._copies, drawing, valuing))

    def _noise(self, rng: np.random.Generator) -> list[Any]:
        shape = (self._length, *self._copies)
        noise = [integrator.noise(rng, prod(shape)) for integrator in self._integrators]
        noise = noise or [np.zeros(prod(shape))]  # `vmap` needs an array to count the copies by
        return jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]), noise)

    def compile_ahead(self, hard: Sequence[Draws]) -> Future:
        """Start compiling for parameters like these."""
        params = {name: np.stack([value] * self._length) for name, value in hard[0].items()}
        noise = self._noise(np.random.default_rng())
        lowered = placed(_block.lower)(self._choose(hard, False), params, noise)
        return processes.in_background(lowered.compile)

    def __call__(self, draws: Draws, count: int, seed: Seed, bar: tqdm | None = None) -> Recovered:
        """Draw the effects for each of `count` draws of the parameters."""
        program, length = self._choose(extremes(draws), True), self._length
        firsts = range(0, count, length)
        rngs = np.random.default_rng(seed).spawn(len(firsts))
        results: Any = None

        def run(number: int) -> None:
            nonlocal results
            # The last block repeats its last draw, so that all blocks share one compilation.
            index = np.minimum(firsts[number] + np.arange(length), count - 1)
            params = {name: values[index] for name, values in draws.items()}
            block = placed(_block)(program, params, self._noise(rngs[number]))
            if results is None:
                results = jax.tree.map(lambda a: np.empty((count, *a.shape[1:]), a.dtype), block)
            for whole, piece in zip(jax.tree.leaves(results), jax.tree.leaves(block), strict=True):
                whole[index] = piece
            if bar is not None:
                bar.update(len(set(index)))

        run(0)  # alone, since it compiles the program and makes room for the results
        processes.in_threads(run, range(1, len(firsts)))
        subjects, lead = self._part.subjects, (count, *self._copies)
        value = results.log_likelihood[..., : len(subjects)]
        if (failed := np.isnan(value).any(axis=tuple(range(len(lead))))).any():
            who = subjects.describe(failed)
            raise AccuracyError(f"The likelihood of {who} is NaN at some of the draws.")
        arrays = {k: unpadded(a, lead + self._part.shape(k)) for k, a in results.arrays.items()}
        return Recovered(value, results.unowned, arrays)
