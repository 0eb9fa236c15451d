"""Undo a final sum, such as that of ``factor(terms.sum())``, to recover its terms.

`split` takes a variable, and returns arrays whose elements add up to the same total as its own.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp

from remarg.ir.graph import Graph, Var

_KEEP_THE_SUM = ("reduce_sum", "reshape", "squeeze", "transpose", "broadcast_in_dim")
_SCALINGS: dict[str, Callable] = {"mul": jnp.multiply, "div": jnp.divide}


@dataclass(frozen=True)
class Addend:
    """An array whose elements, once scaled by each primitive and scalar in `steps`, join a sum."""

    var: Var
    steps: tuple[tuple[str, Var], ...] = ()

    def emit(self, graph: Graph) -> Var:
        """Add the scaled array to the graph."""
        var = self.var
        for name, scalar in self.steps:
            var = graph.elementwise(name, _SCALINGS[name], var, scalar)
        return var


def summands(graph: Graph, var: Var) -> list[Var]:
    """Return the arrays behind a term: itself or, if it is a sum taken to the end, its rows."""
    found = split(graph, var, lambda inner: graph.size(inner) > 1)
    return [addend.var for addend in found]


def split(graph: Graph, var: Var, is_single: Callable[[Var], bool]) -> list[Addend]:
    """Write the sum of an array's elements as a sum over arrays that pass `is_single`.

    An array that fails the test and is not linear in anything is returned as it is.
    """

    def scaled(inner: Var, *steps: tuple[str, Var]) -> list[Addend]:
        return [Addend(a.var, a.steps + steps) for a in split(graph, inner, is_single)]

    def repeats(inner: Var) -> tuple[tuple[str, Var], ...]:
        """Return the step that counts an operand as often as a broadcast repeats it."""
        times = graph.size(var) / graph.size(inner)
        return () if times <= 1 else (("mul", graph.constant(times)),)

    op = graph.producer.get(var)
    if op is None or not op.inputs or is_single(var):
        return [Addend(var)]
    first, last = op.inputs[0], op.inputs[-1]
    if op.name in _KEEP_THE_SUM:
        return scaled(first, *repeats(first))
    if op.name in ("add", "sub", "neg"):
        sign = () if op.name == "add" else (("mul", graph.constant(-1.0)),)
        left = [] if op.name == "neg" else scaled(first, *repeats(first))
        return left + scaled(last, *repeats(last), *sign)
    if op.name in _SCALINGS:
        for scalar, inner in [(last, first), (first, last)][: 2 if op.name == "mul" else 1]:
            if scalar not in graph.varying and graph.shapes[scalar] == ():
                return scaled(inner, (op.name, scalar))
    return [Addend(var)]
