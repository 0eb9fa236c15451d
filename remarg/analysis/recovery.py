"""For each draw of the parameters: a draw of the effects, and each subject's log likelihood."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from remarg.analysis import ladders
from remarg.analysis.ladders import Ladder, Rule
from remarg.errors import AccuracyError
from remarg.likelihood.averages import unpadded
from remarg.likelihood.hazards import check_hazards
from remarg.likelihood.marginal import Marginal, evaluate
from remarg.likelihood.part import Part
from remarg.program import processes
from remarg.program.function import on_device
from remarg.program.graph import Var
from remarg.program.pytree import record, static
from remarg.program.steered import COMPILER_OPTIONS
from remarg.quadrature.continuous import Continuous
from remarg.quadrature.discrete import Finite
from remarg.quadrature.task import Effort, Task

_ERROR = 2.5e-4  # allowed at the draws that are checked, a quarter of what is promised for all
_ELEMENTS = 2_000_000  # of a block's results
Draws = Mapping[str, np.ndarray]


@record
class _Program:
    """`drawing` draws the effects. `valuing` gives the likelihood where that sweep cannot.

    That is if the user has fixed the rule, or if it is Sobol's, whose error changes with its shift.
    """

    arrays: Any
    start: Any
    copies: tuple[int, ...] = static()
    drawing: Rule
    valuing: Rule | None = None

    def __call__(self, params: Any, noise: Any) -> tuple[Any, Any, Any]:
        exact, effort = self.drawing.marginal, self.drawing.effort
        (value, loose), integrand = exact.unreached(params), exact.integrand
        if integrand is None:
            return value + jnp.zeros(len(exact.multipliers)), loose, self.arrays(params)
        integral, points = Task(integrand.given(params), effort, (), self.start).draw(noise)
        value += integral
        if (rule := self.valuing) is not None:
            value = rule.marginal(params, rule.effort).value
        return value, loose, self.arrays.given(params)(points)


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


class Recovery:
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
        part: Part,
        arrays: Mapping[Any, Var],
        effects: bool = True,
        likelihood: bool = True,
        copies: int | None = None,
    ) -> None:
        self._copies = () if copies is None else (copies,)
        self._part, self._exact = part, part.marginal
        self._shapes = {key: part.traced.graph.shapes[var] for key, var in arrays.items()}
        self._arrays: Any = part.function({}, arrays)
        if not effects:
            self._exact = Marginal(
                None, replace(part.unreached, attached={}, loose={}), on_device(np.zeros(0))
            )
        elif part.proved.units:
            layout = part.layout()
            self._arrays = layout.placed(arrays)
            if part.options.rule is not None:
                self._exact = Marginal(
                    layout.integrand(), part.unreached, part.marginal.multipliers
                )
        self._stages = self._exact.stages
        size = len(part.subjects) + sum(map(part.traced.graph.size, arrays.values()))
        self._length = int(np.clip(_ELEMENTS // (size * (copies or 1)), 1, 100))
        tol = max(_ERROR, part.tolerance(self._stages))
        self._ladders = [ladders.for_draws(self._exact, tol)]
        if likelihood and self._stages and part.options.rule:
            self._ladders.append(Ladder([Rule(part.marginal, Effort(tol, True, True))], np.inf))
        elif likelihood and ladders.is_scattered(self._exact):
            self._ladders.append(ladders.for_scattered_values(self._exact, tol))
        elif likelihood:
            self._ladders = [ladders.lattices(self._exact, tol)]
        self._start = None

    @property
    def work(self) -> int:
        """Roughly how many terms one draw evaluates."""
        nodes = [15 ** min(stage.dim, 3) for stage in self._stages if isinstance(stage, Continuous)]
        nodes += [prod(stage.states) for stage in self._stages if isinstance(stage, Finite)]
        return prod(nodes) * sum(owner.size for owner in self._part.proved.owners)

    def _choose(self, hard: Sequence[Draws], strict: bool) -> _Program:
        """Drop the rules that are too coarse for some of these parameters."""
        part, verified = self._part, Effort(min(ladder.bound for ladder in self._ladders) / 2)
        for params in hard if self._stages else ():
            truth, _ = evaluate(self._exact, params, verified.dial())
            if strict:
                part.require(truth.ok, truth.error)
                check_hazards(part, params, truth.centre if self._exact is part.marginal else None)
            for ladder in self._ladders:
                ladder.prune(params, truth)
            if self._start is None and isinstance(self._stages[0], Continuous):
                self._start = truth.centre
        rules = [ladder.rules[0] for ladder in self._ladders]
        return on_device(_Program(self._arrays, self._start, self._copies, *rules))

    def _noise(self, rng: np.random.Generator) -> list[Any]:
        shape = (self._length, *self._copies)
        noise = [stage.noise(rng, prod(shape)) for stage in self._stages] or [np.zeros(prod(shape))]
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
        value, loose, arrays = results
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
        return value, loose, arrays
