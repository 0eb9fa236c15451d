"""Rows that are a subject's although its effects do not reach them.

The zeros of a hurdle model, or the starting point of a subject's trajectory, do not depend on the
effect. They still belong with the subject's other rows when it is counted twice or left out.
`nominal_owners` takes the subjects of the effects, and returns those of such rows.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from remarg.ir.graph import Graph, Op, Var
from remarg.proof import propagation, spans
from remarg.proof.walk import Fact, Facts, Walk

# The steps that put a table together from pieces, of which some may have no labels.
_ASSEMBLING = ("concatenate", "pad", "stack", "scatter", "dynamic_update_slice", "scan")


class _NominalWalk(Walk):
    """Follows both branches of a selection, and fills the gaps in a table's rows."""

    def _step(self, op: Op, inputs: list[Fact], facts: Facts) -> list[Fact]:
        if op.name == "select_n" and any(fact.labels for fact in inputs):
            inputs = [Fact(inputs[0].labels), *inputs[1:]]
        outputs = super()._step(op, inputs, facts)
        return list(map(_filled, outputs)) if op.name in _ASSEMBLING else outputs


def _filled(fact: Fact) -> Fact:
    """Spread the labels along each axis on which no line holds two subjects."""
    reached = spans.decode(fact.labels).high >= 0
    for axis in range(0 if reached.all() else reached.ndim):
        merged = fact.map(partial(propagation.across, axes=[axis], keepdims=True))
        if not spans.decode(merged.labels).mixed.any():
            fact = merged.map(lambda labels: np.broadcast_to(labels, reached.shape))
    return fact


def by_line(owner: np.ndarray, axis: int) -> np.ndarray | None:
    """Return the subject at each index along an axis, or -1; or None if some index has two."""
    if owner.ndim == 1:
        return owner
    lines = np.moveaxis(owner, axis, 0).reshape(owner.shape[axis], -1)
    found = lines.max(axis=1)
    return found if np.all((lines == found[:, None]) | (lines < 0)) else None


def along(lines: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """Shape a vector to broadcast along one axis of an array."""
    return lines.reshape([-1 if a == axis else 1 for a in range(rank)])


def imputes(graph: Graph, term: Var) -> bool:
    """Tell whether effects fill the gaps in a column of data on their way to a term."""
    for op in graph.needed([term]):
        by_data = op.name != "select_n" or op.inputs[0] in graph.values
        if op.outputs[0] in graph.varying and by_data:
            merged = {"scatter": op.inputs[:1], "concatenate": op.inputs, "select_n": op.inputs[1:]}
            known = [graph.values[var] for var in merged.get(op.name, ()) if var in graph.values]
            if any(len(np.unique(value)) > 1 for value in known):  # a column, and not a filler
                return True
    return False


def nominal_owners(
    graph: Graph, subjects: Mapping[Var, np.ndarray], terms: Sequence[Var]
) -> list[np.ndarray]:
    """Return the one subject that each element is written in terms of, or -1.

    Parameters
    ----------
    subjects
        The subject of each element of each variable that is integrated over.
    """
    walk = _NominalWalk(graph, {var: spans.encode(owner) for var, owner in subjects.items()}, terms)
    found = [spans.decode(walk.labels(var)) for var in terms]
    return [np.where(span.low == span.high, span.high, -1) for span in found]
