"""What the integrators of chains share: an integrand whose terms can be added up by step.

`StepSums` is `Summation` for the cells of a table of steps by units, and `ChainIntegrand` is an
integrand that also has its innermost terms in that form.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.backend import unrolled
from remarg.integrate.integrand import Integrand
from remarg.integrate.integrator import Integrator
from remarg.ir.graph import Shape
from remarg.ir.pytree import record, static
from remarg.ir.types import Values
from remarg.proof.unreached_rows import along


def cells(step: np.ndarray, unit: np.ndarray, length: int, size: int) -> np.ndarray:
    """Number each element's step and unit together. One that has none gets the number after all."""
    return np.where((step < 0) | (unit < 0), length * size, step * size + unit)


class _Grid(NamedTuple):
    """The axes of a term that run over steps, from the `first`, and over units; or None."""

    first: int
    steps: int | None
    units: int | None


def _counting_axis(index: np.ndarray, counted: np.ndarray) -> tuple[int, int | None] | None:
    """Return c and an axis if each counted index is c plus its position along that axis."""
    for axis in [None, *range(index.ndim)]:
        position = 0 if axis is None else along(np.arange(index.shape[axis]), axis, index.ndim)
        if np.ptp(offsets := (index - position)[counted]) == 0:
            return int(offsets[0]), axis
    return None


@record
class _Term:
    """How one term is added up: along its other axes if it has a `grid`, or else by its `cells`.

    Attributes
    ----------
    counted
        Which elements belong to the chain, or None if the others can do no harm.
    """

    shape: Shape = static()
    grid: _Grid | None = static()
    cells: np.ndarray | None
    counted: np.ndarray | None

    @classmethod
    def of(cls, step: np.ndarray, unit: np.ndarray, last: np.ndarray, length: int) -> _Term:
        shape, size, counted = step.shape, len(last), (step >= 0) & (unit >= 0)
        scattered = cls(shape, None, cells(step, unit, length, size).ravel(), None)
        found = [_counting_axis(index, counted) for index in (step, unit)] if counted.any() else []
        if not found or found[0] is None or found[1] is None:
            return scattered
        (first, steps), (offset, units) = found[0], found[1]
        count, width = (1 if axis is None else shape[axis] for axis in (steps, units))
        if offset or width != size or not 0 <= first <= length - count or steps == units != None:  # noqa: E711
            return scattered
        when = first if steps is None else along(first + np.arange(count), steps, step.ndim)
        live = when <= (last[0] if units is None else along(last, units, step.ndim))
        harmless = np.all(counted | ~live)
        return cls(shape, _Grid(first, steps, units), None, None if harmless else counted)

    def __call__(self, values: Array, length: int, size: int) -> Array:
        """Return the sums by step and unit. The second axis has length 1 if it had in `values`."""
        if self.grid is None:
            values = jnp.broadcast_to(values, self.shape).ravel()
            sums = jax.ops.segment_sum(values, jnp.asarray(self.cells), length * size)
            return sums.reshape(length, size)
        values = values if self.counted is None else jnp.where(self.counted, values, 0)
        _, steps, units = self.grid
        shape = [values.shape[a] if a == units else n for a, n in enumerate(self.shape)]
        kept = [axis for axis in (steps, units) if axis is not None]
        values = jnp.moveaxis(jnp.broadcast_to(values, shape), kept, range(-len(kept), 0))
        sides = [1 if axis is None else shape[axis] for axis in (steps, units)]
        return unrolled.total(values.reshape(-1, *sides))


@record
class StepSums:
    """Adds up some terms by step and unit."""

    length: int = static()
    size: int = static()
    terms: dict[int, _Term]

    @classmethod
    def of(
        cls, owners: Mapping[int, tuple[np.ndarray, np.ndarray]], last: np.ndarray, length: int
    ) -> StepSums:
        """Take the step and the unit of each element of each term."""
        terms = {i: _Term.of(step, unit, last, length) for i, (step, unit) in owners.items()}
        return cls(length, len(last), terms)

    def __call__(self, values: Mapping[int, Array]) -> Array:
        """Return the table, with one column for all units if no term differs between them."""
        blocks = defaultdict(list)
        for i, term in self.terms.items():
            sums = term(values[i], self.length, self.size)
            blocks[term.grid.first if term.grid else 0, len(sums)].append(sums)
        width = max((sums.shape[1] for same in blocks.values() for sums in same), default=1)
        # Blocks that do not overlap are joined end to end, as the many of a Python loop must be.
        layers: list[list[Array]] = [[]]
        end = 0
        for (first, count), same in [*sorted(blocks.items()), ((self.length, 0), [])]:
            if first < end:
                layers[-1].append(jnp.zeros((self.length - end, width)))
                layers, end = [*layers, []], 0
            block = sum(same, jnp.zeros((count, width)))
            layers[-1] += [jnp.zeros((first - end, width)), block]
            end = first + count
        tables = [jnp.concatenate([block for block in layer if len(block)]) for layer in layers]
        return sum(tables[1:], tables[0])


@record
class ChainIntegrand(Integrand):
    """An integrand whose last integrator is a chain's, with what that one evaluates."""

    by_step: Any

    def given(self, params: Values) -> ChainIntegrand:
        return replace(self, placed=self.placed.given(params), by_step=self.by_step.given(params))


@record
class ChainIntegrator(Integrator):
    """An integrator that takes each unit's coordinates one step after another.

    The owners of the quantities that it averages are `cells`.

    Attributes
    ----------
    length, last
        The number of steps, and each unit's last one that the data tell of.
    lagged
        Whether a quantity to be averaged reads more than one step.
    """

    length: int = static()
    lagged: bool = static()
    last: np.ndarray

    @property
    def live(self) -> Array:
        """Which steps of each unit bear on its likelihood."""
        return jnp.arange(self.length)[:, None] <= self.last


def weighed(totals: Any, values: Any, owners: Any, weights: Array, other: Array | float) -> Any:
    """Add quantities to their totals, each element by its cell's weight or else the `other`."""
    weights = jnp.append(weights.ravel(), other)

    def add(total: Array, value: Array, owner: Array) -> Array:
        return total + jnp.where(weights[owner] == 0, 0, weights[owner] * value)

    return jax.tree.map(add, totals, values, owners)


def zeros_for(owners: Any) -> Any:
    return jax.tree.map(lambda owner: jnp.zeros(owner.shape), owners)
