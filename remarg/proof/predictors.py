"""A proof that each element of an array sees the effects through one linear predictor."""

from collections.abc import Collection

import numpy as np

from remarg.ir.graph import Graph, Var
from remarg.proof.degree import degrees
from remarg.proof.walk import Labels, Walk


def _takes_one_each(graph: Graph, var: Var, output: Var) -> bool:
    """Tell whether the first and the last element of `var` behind each output are the same."""
    size = graph.size(var)
    rising = np.arange(1, size + 1, dtype=np.int32).reshape(graph.shapes[var])
    seeds: Labels = {"last": rising, "first": np.asarray(size + 1 - rising)}
    labels = Walk(graph, {var: seeds}, [output]).labels(output)
    return bool(np.all(labels["last"] + labels["first"] <= size + 1))


def predictor(graph: Graph, sources: Collection[Var], output: Var) -> Var | None:
    """Return a linear function of the sources through which alone they reach a nonlinear output.

    Each element of the output must depend on at most one of its elements.
    """
    degree, moving, live = degrees(graph, sources), graph.reached(sources), {output}
    for op in reversed(graph.needed([output], sources)) if degree.get(output, 0) > 1 else ():
        if not live.isdisjoint(op.outputs):
            live = (live - set(op.outputs)) | (moving & set(op.inputs))
            var = min(live)
            if len(live) == 1 == degree.get(var) and _takes_one_each(graph, var, output):
                return var
    return None
