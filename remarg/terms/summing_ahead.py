"""Sum a term over each unit's rows before the effects come in, where algebra allows.

The sum of y (a + u) - exp(a + u) is Σ y a + u Σ y - exp(u) Σ exp(a). No effect reaches those three
sums, so they are taken once, and a node then costs as much as one row for each unit. Squares are
never expanded, because their parts would cancel. `sum_ahead` takes a term of a graph and its
owners, and adds to the graph a term with one element for each unit.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import repeat
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.ir.build import Builder
from remarg.ir.elementary import product_or_zero
from remarg.ir.graph import Graph, Op, Var
from remarg.ir.types import Scalar
from remarg.proof.propagation import ELEMENTWISE, PICKS
from remarg.terms.summation import Summation

_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "copy": (1,)}  # of each input in a sum
_MOST_STEPS = 200  # of the search, which would otherwise be exponential in a long formula
_SAFE_EXPONENT = 300.0  # short of this no shift is needed, and one would cost digits

# A variable, and its flat position for each row; None if the rows are its own elements.
_Read = tuple[Var, np.ndarray | None]


class _Inseparable(Exception):
    """Some step mixes rows and effects in a way that a sum cannot pass through."""


def _times_log(factor: Array, x: Array) -> Array:
    return factor * jnp.log(jnp.where((factor == 0) & ~((x > 0) & (x < jnp.inf)), 1, x))


def _take(array: Any, at: np.ndarray) -> Any:
    if array.size == 1:
        return array.reshape(())
    in_order = array.size == at.size and np.array_equal(at.ravel(), np.arange(at.size))
    return array.reshape(at.shape) if in_order else array.ravel()[at]


@dataclass(frozen=True)
class _Rows:
    """A term's elements, with the unit of each or -1, and the values of the graph's variables."""

    graph: Graph
    values: Mapping[Var, Array]
    owner: np.ndarray
    size: int
    steps: Iterator[bool]

    @cached_property
    def _summation(self) -> Summation:
        return Summation.of(self.owner, self.size)

    def _sum(self, values: Scalar) -> Array:
        return self._summation(jnp.broadcast_to(values, self.owner.shape))

    def _constant(self, read: _Read, known: bool = False) -> Any:
        array = (self.graph.values if known else self.values)[read[0]]
        return array if read[1] is None else _take(array, read[1])

    def _varies(self, read: _Read) -> bool:
        return read[0] in self.graph.varying

    def _step(self, read: _Read) -> tuple[Op, list[_Read]]:
        """Return the elementwise step behind a variable, and where the rows read its inputs."""
        graph, (var, at) = self.graph, read
        op = graph.producer.get(var) if next(self.steps, False) else None

        def positions(source: Var) -> np.ndarray:
            return np.arange(graph.size(source)).reshape(graph.shapes[source])

        def seen(moved: np.ndarray) -> np.ndarray:
            moved = np.broadcast_to(moved, graph.shapes[var])
            return moved if at is None else moved.ravel()[at]

        if op is not None and op.name in ELEMENTWISE and op.name != "mark":
            same = [graph.shapes[v] == graph.shapes[var] for v in op.inputs]
            pairs = zip(op.inputs, same, strict=True)
            return op, [(v, at if alike else seen(positions(v))) for v, alike in pairs]
        if op is None or op.name not in PICKS or not graph.values.keys() >= set(op.inputs[1:]):
            raise _Inseparable
        source, index = op.inputs[0], [graph.values[v] for v in op.inputs[1:]]
        filled = op.params | {"fill_value": -1} if index else op.params
        (moved,) = replace(op, params=filled).on_host([positions(source), *index])
        if moved.min(initial=0) < 0:
            raise _Inseparable
        return Op("copy", jnp.asarray, {}, (source,)), [(source, seen(moved))]

    def _by_unit(self, read: _Read) -> Array | None:
        """Return a variable's value for each unit, if all of a unit's rows see the same one."""
        var, at = read
        if self.graph.size(var) == 1:
            return self.values[var].reshape(())
        if at is not None:
            counted = self.owner >= 0
            place = np.arange(self.size) % self.graph.size(var)
            place[self.owner[counted]] = at[counted]
            if np.array_equal(place[self.owner[counted]], at[counted]):
                return _take(self.values[var], place)
        if not self._varies(read):
            return None
        op, reads = self._step(read)
        found = {}
        for each in sorted(reads, key=self._varies):
            if (value := self._by_unit(each)) is None:
                return None
            found[each[0]] = jnp.broadcast_to(value, (self.size,))
        return op.apply([found[v] for v in op.inputs])[0]

    def _apart(self, read: _Read) -> tuple[Scalar, Scalar]:
        """Write a variable as a sum: one value by row, constant in the effects, and one by unit."""
        if not self._varies(read):
            return self._constant(read), 0.0
        if (whole := self._by_unit(read)) is not None:
            return 0.0, whole
        op, reads = self._step(read)
        if op.name not in _SIGNS:
            raise _Inseparable
        signed = list(zip(_SIGNS[op.name], map(self._apart, reads), strict=True))
        return sum(s * parts[0] for s, parts in signed), sum(s * parts[1] for s, parts in signed)

    def _exponential(self, factor: Array, read: _Read) -> Array:
        by_row, by_unit = self._apart(read)
        owner, counted = np.maximum(self.owner, 0), self.owner >= 0
        by_row = jnp.where(counted, by_row, -jnp.inf)
        top = jax.ops.segment_max(lax.stop_gradient(by_row).ravel(), owner.ravel(), self.size)
        top = jnp.where(jnp.abs(top) < _SAFE_EXPONENT, 0, top)
        shifted = jnp.exp(by_row - jnp.where(jnp.isfinite(top), top, 0)[owner])
        return product_or_zero(self._sum(product_or_zero(factor, shifted)), jnp.exp(by_unit + top))

    def _logarithm(self, factor: Array, read: _Read) -> Array:
        if not self._varies(read):
            return self._sum(_times_log(factor, self._constant(read)))
        if (whole := self._by_unit(read)) is not None:
            return _times_log(self._sum(factor), whole)
        op, reads = self._step(read)
        if op.name == "copy" or (op.name == "mul" and any(map(self._is_positive, op.inputs))):
            return reduce(jnp.add, [self._logarithm(factor, each) for each in reads])
        raise _Inseparable

    def _is_positive(self, var: Var) -> bool:
        op = self.graph.made_by(var, "exp", "mark", *PICKS)
        return op is not None and (op.name == "exp" or self._is_positive(op.inputs[0]))

    def total(self, read: _Read, factor: Array) -> Array:
        """Return for each unit the sum of a variable times a factor that no effect reaches."""
        if not self._varies(read):
            return self._sum(product_or_zero(factor, self._constant(read)))
        if (whole := self._by_unit(read)) is not None:
            return product_or_zero(self._sum(factor), whole)
        op, reads = self._step(read)
        name, first, last = op.name, reads[0], reads[-1]
        if name in _SIGNS:
            signed = zip(_SIGNS[name], reads, strict=True)
            return reduce(jnp.add, [self.total(each, sign * factor) for sign, each in signed])
        if name == "exp":
            return self._exponential(factor, first)
        if name == "div" and not self._varies(last):
            return self.total(first, factor / self._constant(last))
        if name == "mul":
            for one, other in [(first, last), (last, first)]:
                if not self._varies(one):
                    return self.total(other, factor * self._constant(one))
            for one, other in [(first, last), (last, first)]:
                if (whole := self._by_unit(one)) is not None:
                    return product_or_zero(self.total(other, factor), whole)
        if name == "log":
            return self._logarithm(factor, first)
        if name == "xlogy" and not self._varies(first):
            return self._logarithm(factor * self._constant(first), last)
        if name == "select_n" and first[0] in self.graph.values:
            which = self._constant(first, known=True)
            owners = (np.where(which == i, self.owner, -1) for i in range(len(reads) - 1))
            cases = zip(owners, reads[1:], strict=True)
            return reduce(jnp.add, [replace(self, owner=o).total(c, factor) for o, c in cases])
        raise _Inseparable


def sum_ahead(graph: Graph, var: Var, owner: np.ndarray, size: int) -> Var | None:
    """Add to a graph each unit's sum of a term, if that leaves no work by row for the nodes."""
    if owner.size <= size:
        return None
    varying = [op for op in graph.needed([var]) if not graph.varying.isdisjoint(op.outputs)]
    variables = list(dict.fromkeys([var, *(v for op in varying for v in op.inputs)]))
    steps = repeat(True, _MOST_STEPS)

    def summed(*values: Array) -> Array:
        rows = _Rows(graph, dict(zip(variables, values, strict=True)), owner, size, steps)
        return rows.total((var, None), jnp.ones(()))

    try:
        return Builder(graph).inline(summed, *variables)
    except _Inseparable:
        return None
