"""A proof that each element of an array sees the effects through one linear predictor.

`predictor` takes a graph, the effects' variables and an output, and returns the variable that holds
that predictor. A mean over several Gaussian effects is then an integral in one dimension.
"""

from collections.abc import Collection

import numpy as np

from remarg.ir.graph import Graph, Var
from remarg.proof import spans
from remarg.proof.degree import degrees
from remarg.proof.walk import Walk


def _takes_one_each(graph: Graph, var: Var, output: Var) -> bool:
    """Tell whether each element of the output depends on at most one element of `var`."""
    positions = np.arange(graph.size(var), dtype=np.int32).reshape(graph.shapes[var])
    walk = Walk(graph, {var: spans.encode(positions)}, [output])
    return not spans.decode(walk.labels(output)).mixed.any()


def predictor(graph: Graph, sources: Collection[Var], output: Var) -> Var | None:
    """Return a linear function of the sources through which alone they reach a nonlinear output.

    Each element of the output must depend on at most one element of that predictor. Return None if
    there is no such function, or if the output is itself linear.
    """
    degree, varying, live = degrees(graph, sources), graph.reached(sources), {output}
    if degree.get(output, 0) <= 1:
        return None
    # Going back from the output, `live` holds the variables through which the sources reach it.
    for op in reversed(graph.needed([output], sources)):
        if not live.isdisjoint(op.outputs):
            live = (live - set(op.outputs)) | (varying & set(op.inputs))
            if len(live) == 1:
                (var,) = live
                if degree.get(var) == 1 and _takes_one_each(graph, var, output):
                    return var
    return None
