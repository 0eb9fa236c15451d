"""The degree of a program's outputs as polynomials in some of its inputs.

`degrees` takes a graph and some variables, and returns an upper bound for every other. A log
density of degree 2 in the effects is Gaussian, so its integral needs no quadrature.
"""

from collections.abc import Iterable, Sequence
from math import inf

import numpy as np
from jax.extend.core import Jaxpr

from remarg.ir import host, jaxprs
from remarg.ir.build import body_of
from remarg.ir.graph import Graph, Op, Var
from remarg.proof import propagation

_SUMS = {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "mark", "name", "copy"}
# Linear in the inputs at these positions, and no polynomial in the others.
_LINEAR_IN = {
    "div": slice(0, 1),
    "dynamic_slice": slice(0, 1),
    "dynamic_update_slice": slice(0, 2),
    "gather": slice(0, 1),
    "scatter": slice(0, 3, 2),
    "scatter-add": slice(0, 3, 2),
    "select_n": slice(1, None),
    "triangular_solve": slice(1, 2),
}
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})


def degrees(graph: Graph, sources: Iterable[Var]) -> dict[Var, float]:
    """Return each variable's degree in the sources: absent for 0, inf for no polynomial."""
    return _run(graph, dict.fromkeys(sources, 1.0))


def _run(graph: Graph, found: dict[Var, float]) -> dict[Var, float]:
    for op in graph.ops:
        inputs = [found.get(var, 0.0) for var in op.inputs]
        if any(inputs):
            for var, degree in zip(op.outputs, _step(graph, op, inputs), strict=True):
                found.setdefault(var, degree)
    return found


def _call(jaxpr: Jaxpr, inputs: Sequence[float]) -> list[float]:
    graph, variables, outputs = body_of(jaxpr)
    found = _run(graph, dict(zip(variables, inputs, strict=True)))
    return [found.get(var, 0.0) for var in outputs]


def _step(graph: Graph, op: Op, inputs: list[float]) -> list[float]:
    if op.name == "custom_jvp_call":
        return _call(op.params["call_jaxpr"], inputs)
    if op.name == "cond" and not inputs[0]:
        return list(np.max([_call(branch, inputs[1:]) for branch in op.params["branches"]], axis=0))
    if op.name == "scan":
        constants, carry, xs = jaxprs.scan_inputs(op.params, inputs)
        while True:
            results = _call(op.params["jaxpr"], constants + carry + xs)
            # No caller asks about a degree above 2, and giving up there ends the loop.
            after = [d if d <= 2 else inf for d in map(max, carry, results, strict=False)]
            if after == carry:
                return carry + results[len(carry) :]
            carry = after
    return [_straight(graph, op, inputs)] * len(op.outputs)


def _straight(graph: Graph, op: Op, inputs: list[float]) -> float:
    """Return the degree of a step that holds no other program, from those of its inputs."""
    name = op.name
    if name in _LINEAR_IN:
        others = list(inputs)
        del others[_LINEAR_IN[name]]
        return inf if any(others) else max(inputs)
    to_real = name == "convert_element_type" and op.params["new_dtype"] == np.float64
    if name in _SUMS or name in propagation.MOVES or to_real:
        return max(inputs)
    if name in ("mul", "dot_general"):
        return sum(inputs)
    known = [host.compact(graph.values[var]) for var in op.inputs if var in graph.values]
    squared = name == "pow" and not inputs[1] and known and (known[0] == 2).all()
    if name == "square" or squared:
        return 2 * inputs[0]
    if name == "integer_pow" and op.params["y"] > 0:
        return op.params["y"] * inputs[0]
    # numpyro's checks that a value is a real number hold wherever the integrand matters.
    trivial = len(set(op.inputs)) == 1 or (known and np.isinf(known[0]).all())
    validation = name == "is_finite" or (name in _COMPARISONS and trivial)
    return 0.0 if validation and max(inputs) < inf else inf
