"""A proof, by the rules for composing convex functions, that a log density has one mode.

`is_concave` takes a graph, the effects' variables and the log densities. False means only that no
proof was found. The rules are those of Boyd and Vandenberghe, Convex Optimization, section 3.2.
"""

from collections.abc import Iterable
from functools import reduce
from math import nan, prod

import numpy as np

from remarg.ir import host
from remarg.ir.graph import Graph, Op, Var
from remarg.proof.degree import degrees
from remarg.proof.propagation import PICKS

_MOVES = (*PICKS, "copy")
_SUMS = (*_MOVES, "add", "concatenate", "mark", "reduce_sum", "select_n")
_DEPTH = 8  # of the search for a multiplier's sign, which can branch at every product


def _joined(a: float, b: float) -> float:
    """Return the curvature of a sum, from those of its addends."""
    return a if a == b or b == 0 else b if a == 0 else nan


def _sign(graph: Graph, var: Var, depth: int = _DEPTH) -> float:
    """Return 1 if no element can be negative, -1 if none can be positive, and otherwise NaN."""
    if var in graph.values:
        value = host.compact(graph.values[var])
        return 1 if (value >= 0).all() else -1 if (value <= 0).all() else nan
    if graph.made_by(var, "exp"):
        return 1
    op = graph.made_by(var, "mul", "div", *_MOVES)
    if op is None or not depth or (op.params.get("fill_value") or 0) < 0:
        return nan
    operands = op.inputs[:1] if op.name in _MOVES else op.inputs
    return prod(_sign(graph, operand, depth - 1) for operand in operands)


def _softplus(graph: Graph, op: Op) -> Var | None:
    """Recognise k max(x, 0) + k log(1 + exp(-|x|)), with k at least 0, and return x."""
    kink, rest, left, right = *op.inputs, np.ones(()), np.ones(())  # the last two are k
    if (scaled := graph.made_by(kink, "mul")) and scaled.inputs[0] in graph.values:
        left, kink = graph.values[scaled.inputs[0]], scaled.inputs[1]
    inner = graph.origin(rest, "log1p_exp", "neg", "abs")
    if (scaled := graph.made_by(rest, "xlog1py")) and scaled.inputs[0] in graph.values:
        right = graph.values[scaled.inputs[0]]
        inner = graph.origin(scaled.inputs[1], "exp", "neg", "abs")
    if not (largest := graph.made_by(kink, "max")):
        return None
    x, floor = largest.inputs
    zero = floor in graph.values and not graph.values[floor].any()
    return x if x == inner and zero and np.all(left == right) and np.all(left >= 0) else None


def is_concave(graph: Graph, sources: Iterable[Var], outputs: Iterable[Var]) -> bool:
    """Tell whether every element of the outputs is sure to be concave in the sources."""
    degree, outputs = degrees(graph, sources), list(outputs)
    curvatures: dict[Var, float] = {}

    def curvature(var: Var) -> float:
        """Return 1 if convex, -1 if concave, 0 if linear, and NaN if none is known to hold."""
        return 0 if degree.get(var, 0) <= 1 else curvatures.get(var, nan)

    def step(op: Op) -> float:
        name, first, last = op.name, op.inputs[0], op.inputs[-1]
        chooser = {"select_n": first, "gather": last}.get(name, -1)
        if name == "add" and (x := _softplus(graph, op)) is not None:
            return 1 if curvature(x) >= 0 else nan
        tested = name == "select_n" and graph.made_by(first, "is_finite")
        if tested and degree.get(tested.inputs[0]) == 1:
            return curvature(last)  # a linear function is finite everywhere or nowhere
        if name in _SUMS and not degree.get(chooser, 0):
            return reduce(_joined, map(curvature, op.inputs))
        if name in ("neg", "sub"):
            return _joined(0 if name == "neg" else curvature(first), -curvature(last))
        if name in ("mul", "div") and not degree.get(last, 0):
            return curvature(first) * _sign(graph, last)
        if name == "mul" and not degree.get(first, 0):
            return curvature(last) * _sign(graph, first)
        if name in ("exp", "logaddexp"):
            return 1 if all(curvature(var) >= 0 for var in op.inputs) else nan
        squares = name == "square" or (name == "integer_pow" and op.params["y"] == 2)
        return 1 if squares and curvature(first) == 0 else nan

    for op in graph.needed(outputs):
        if degree.get(op.outputs[0], 0) > 1:
            curvatures[op.outputs[0]] = step(op)
    return all(curvature(var) <= 0 for var in outputs)
