"""The exact integrator for a chain of discrete states.

The sites of one step are numbered together as one state. In a chain of order 1, put every even
step in state a and every odd one in state b: one run of the model then gives the entry (a, b) or
(b, a) of every step's table, so K² runs give them all. Order r takes steps modulo r + 1 alike.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.backend.unrolled import largest
from remarg.frontend.sites import Key
from remarg.integrate import forward_backward
from remarg.integrate.forward_backward import Reduce, finite, log_total
from remarg.integrate.integrand import Placed, Points
from remarg.integrate.integrator import Integrable, Integral, Task
from remarg.integrate.node_sums import Quantities
from remarg.integrate.steps import ChainIntegrator, StepSums, weighed, zeros_for
from remarg.ir.pytree import record, static
from remarg.ir.types import AnyArray, Values


@record
class Numbering:
    """The state of a step as one number, whose digits are the codes of its coordinates.

    Attributes
    ----------
    steps, strides, sizes
        For each coordinate: its step, the place value of its digit, and its number of values.
    counts
        The number of states at each step, of which `states` is the largest.
    """

    states: int = static()
    order: int = static()
    steps: np.ndarray
    strides: np.ndarray
    sizes: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, steps: np.ndarray, sizes: np.ndarray, order: int) -> Numbering:
        strides, counts = np.ones_like(sizes), [1] * (steps.max() + 1)
        for row, (step, size) in enumerate(zip(steps.tolist(), sizes.tolist(), strict=True)):
            strides[row] = counts[step]
            counts[step] *= size
        return cls(max(counts), order, steps, strides, sizes, np.array(counts))

    def codes(self, states: AnyArray) -> Any:
        """Turn states by step into codes by coordinate. Both have a second axis."""
        return states[self.steps] // self.strides[:, None] % self.sizes[:, None]

    def patterns(self, period: int) -> np.ndarray:
        """Return every way to give states to the steps that repeats with some period, by column."""
        ways = np.indices((self.states,) * period).reshape(period, -1)
        return ways[np.arange(len(self.counts)) % period]


@record
class PatternTerms:
    """Some terms, added up by step, at each of some patterns of states that all units share."""

    placed: Placed
    codes: Mapping[Key, np.ndarray]
    sums: StepSums
    patterns: int = static()

    def __call__(self, points: Points) -> Array:
        outer = {slot.key: slot.read(points) for slot in self.placed.slots}

        def at(codes: Mapping[Key, AnyArray]) -> Array:
            return self.sums(self.placed.function({**outer, **codes}))

        return jax.vmap(at, out_axes=1, axis_size=self.patterns)(self.codes)


@record
class StepTables:
    """The terms that read one step, and those that read several."""

    single: PatternTerms
    joint: PatternTerms

    def given(self, params: Values) -> StepTables:
        both = (self.single, self.joint)
        return StepTables(*(replace(each, placed=each.placed.given(params)) for each in both))


@record
class DiscreteChain(ChainIntegrator):
    """Sums over all paths, in time linear in their length. See `Chain` for `forgetful`."""

    numbering: Numbering
    forgetful: bool = static()

    @property
    def cost(self) -> int:
        return self.numbering.states ** (self.numbering.order + 1)

    @property
    def enumerates(self) -> bool:
        return True

    def _rotated(self, table: Array, way: int) -> Array:
        """Turn axes of states by step modulo the period into axes by age, or with -1 back again."""
        period = self.numbering.order + 1
        table = table.reshape(self.length, *[self.numbering.states] * period, -1)
        phase = (jnp.arange(self.length) % period).reshape(-1, *[1] * (period + 1))
        turns = [np.roll(np.arange(period), -way * (k + 1)) + 1 for k in range(period)]
        turned = [table.transpose(0, *axes, period + 1) for axes in turns]
        return lax.select_n(jnp.broadcast_to(phase, table.shape).astype(jnp.int32), *turned)

    def _tables(self, task: Task) -> tuple[Array, Array]:
        """Return `single` and `joint` of `forward_backward`."""
        tables: StepTables = task.integrand.by_step  # type: ignore[attr-defined]
        states, joint = self.numbering.states, self._rotated(tables.joint(task.points), 1)
        single = jnp.broadcast_to(tables.single(task.points), (self.length, states, self.size))
        exists = jnp.arange(states)[:, None] < self.numbering.counts[:, None, None]
        joint = joint.reshape(self.length, states, -1, states, joint.shape[-1])
        return jnp.where(exists, single, -jnp.inf), joint

    def _filtered(self, task: Task, reduce: Reduce) -> tuple[Array, Array, Array, Array]:
        """Run `log_filter` through all steps, and return its results and the one table of terms.

        The steps after a unit's last are normalised, so that nothing in its padding, which may
        have no valid law, can bear on the earlier ones.
        """
        single, joint = self._tables(task)
        joint = joint + single[:, None, None]
        later = jnp.moveaxis(jnp.where(joint < jnp.inf, joint, -jnp.inf), 3, 0)
        first_state = jnp.where(jnp.arange(len(later)) == 0, 0, -jnp.inf).reshape(-1, 1, 1, 1, 1)
        mass = reduce(later)
        later = jnp.moveaxis(jnp.where(mass > -jnp.inf, later - finite(mass), first_state), 0, 3)
        joint = jnp.where(self.live[:, None, None, None], joint, later)
        everywhere = jnp.ones((self.length, self.size), bool)
        nothing = jnp.zeros((self.length, 1, 1))
        return *forward_backward.log_filter(nothing, joint, everywhere, reduce), joint

    def _integral(self, value: Array) -> Integral:
        return Integral(value, jnp.where(value < jnp.inf, 0, jnp.inf))

    def integrate(self, task: Task) -> Integral:
        def log_sum(task: Task) -> Array:
            return forward_backward.log_sum(*self._tables(task), self.live)

        return self._integral(task.heavy(log_sum)(task))

    def average(self, task: Task, quantities: Quantities) -> tuple[Integral, Any]:
        value, means = task.heavy(self._average)(task, quantities)
        return self._integral(value), means

    def _average(self, task: Task, quantities: Quantities) -> tuple[Array, Any]:
        value, last, alphas, joint = self._filtered(task, log_total)
        everywhere = jnp.ones((self.length, self.size), bool)
        weights, of_joint = forward_backward.smoothed(last, alphas, joint, everywhere, True)
        period = self.numbering.order + 1 if self.lagged else 1
        if self.lagged:
            weights = self._rotated(of_joint, -1).reshape(self.length, -1, self.size)
        if not self.forgetful:
            weights = jnp.where(self.live[:, None], weights, jnp.nan)
        owners, codes = quantities.owners(len(task.points)), self.numbering.patterns(period)

        def add(totals: Any, pattern: tuple[Array, Array]) -> tuple[Any, None]:
            values = quantities((*task.points, self.for_all(pattern[0][:, None])))
            return weighed(totals, values, owners, pattern[1], 1 / weights.shape[1]), None

        patterns = self.numbering.codes(jnp.asarray(codes)).T, jnp.moveaxis(weights, 1, 0)
        return value, lax.scan(add, zeros_for(owners), patterns)[0]

    def noise(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.random((count, self.length + 1, self.size))

    def _path(self, reduce: Reduce, task: Task, noise: Array | None) -> tuple[Array, Array]:
        value, last, alphas, joint = self._filtered(task, reduce)
        return value, self.numbering.codes(forward_backward.path(last, alphas, joint, noise))

    def draw(self, task: Task, noise: Array) -> tuple[Array, Array]:
        return self._path(log_total, task, noise)

    def mode(self, task: Task, peaked: Integrable) -> Array:
        """Return the likeliest path, which need not pass through each step's likeliest state."""
        return task.heavy(partial(self._path, largest))(task, None)[1]
