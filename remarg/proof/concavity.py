"""A proof, by the rules for composing convex functions, that a log density has one mode."""

from collections.abc import Iterable
from functools import reduce
from math import nan

import numpy as np

from remarg.ir import host
from remarg.ir.graph import Graph, Op, Var
from remarg.proof.degree import degrees
from remarg.proof.propagation import PICKS

_MOVES = (*PICKS, "copy")
_SUMS = (*_MOVES, "add", "concatenate", "mark", "reduce_sum", "select_n")
_DEPTH = 8  # of the search for a factor's sign


def _joined(a: float, b: float) -> float:
    return a if a == b or b == 0 else b if a == 0 else nan


def _sign(graph: Graph, var: Var, depth: int = _DEPTH) -> float:
    """Return 1 if no element can be negative, -1 if none can be positive, and otherwise NaN."""
    if var in graph.values:
        value = host.compact(graph.values[var])
        return 1 if (value >= 0).all() else -1 if (value <= 0).all() else nan
    op = graph.made_by(var, "exp", "mul", "div", *_MOVES)
    if op is not None and (op.params.get("fill_value") or 0) < 0:
        return nan
    if op is None or op.name == "exp" or not depth:
        return 1 if op and op.name == "exp" else nan
    factors = op.inputs[:1] if op.name in _MOVES else op.inputs
    return float(np.prod([_sign(graph, factor, depth - 1) for factor in factors]))


def _softplus(graph: Graph, op: Op) -> Var | None:
    """Recognise k max(x, 0) + k log(1 + exp(-|x|)), with k at least 0, and return x."""
    kink, rest, factors = *op.inputs, [np.ones(()), np.ones(())]
    if (scaled := graph.made_by(kink, "mul")) and scaled.inputs[0] in graph.values:
        factors[0], kink = graph.values[scaled.inputs[0]], scaled.inputs[1]
    path = ["log1p_exp", "neg", "abs"]
    if (scaled := graph.made_by(rest, "xlog1py")) and scaled.inputs[0] in graph.values:
        factors[1], rest, path[0] = graph.values[scaled.inputs[0]], scaled.inputs[1], "exp"
    if not (largest := graph.made_by(kink, "max")) or not graph.made_through(rest, *path):
        return None
    x, floor = largest.inputs
    same = x == reduce(lambda var, _: graph.producer[var].inputs[0], path, rest)
    zero = floor in graph.values and not graph.values[floor].any()
    fits = same and zero and np.all(factors[0] == factors[1]) and np.all(factors[0] >= 0)
    return x if fits else None


def is_concave(graph: Graph, sources: Iterable[Var], outputs: Iterable[Var]) -> bool:
    """Tell whether every element of the outputs is sure to be concave in the sources."""
    degree, outputs = degrees(graph, sources), list(outputs)
    bends: dict[Var, float] = {}

    def bend(var: Var) -> float:
        """Return 1 if convex, -1 if concave, 0 if linear, and NaN if none is known to hold."""
        return 0 if degree.get(var, 0) <= 1 else bends.get(var, nan)

    def step(op: Op) -> float:
        name, first, last = op.name, op.inputs[0], op.inputs[-1]
        chooser = {"select_n": first, "gather": last}.get(name, -1)
        if name == "add" and (x := _softplus(graph, op)) is not None:
            return 1 if bend(x) >= 0 else nan
        tested = name == "select_n" and graph.made_by(first, "is_finite")
        if tested and degree.get(tested.inputs[0]) == 1:
            return bend(last)  # a linear function is finite everywhere or nowhere
        if name in _SUMS and not degree.get(chooser, 0):
            return reduce(_joined, map(bend, op.inputs))
        if name in ("neg", "sub"):
            return _joined(0 if name == "neg" else bend(first), -bend(last))
        if name in ("mul", "div") and not degree.get(last, 0):
            return bend(first) * _sign(graph, last)
        if name == "mul" and not degree.get(first, 0):
            return bend(last) * _sign(graph, first)
        if name in ("exp", "logaddexp"):
            return 1 if all(bend(var) >= 0 for var in op.inputs) else nan
        squares = name == "square" or (name == "integer_pow" and op.params["y"] == 2)
        return 1 if squares and bend(first) == 0 else nan

    for op in graph.needed(outputs):
        if degree.get(op.outputs[0], 0) > 1:
            bends[op.outputs[0]] = step(op)
    return all(bend(var) <= 0 for var in outputs)
