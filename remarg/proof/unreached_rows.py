"""Rows that are a subject's although its effects do not reach them.

The zeros of a hurdle model, or the starting point of a subject's trajectory, do not depend on the
effect. They still belong with the subject's other rows when it is counted twice or left out.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from remarg.ir.graph import Graph, Op, Var
from remarg.proof import propagation
from remarg.proof.walk import Fact, Walk

_TOP = np.int32(2**31 - 1)
_ASSEMBLING = ("concatenate", "pad", "stack", "scatter", "dynamic_update_slice", "scan")


class _Generous(Walk):
    """Follows both branches of a selection, and fills the gaps in a table's rows."""

    def _step(self, graph: Graph, op: Op, inputs: list[Fact], facts: dict[Var, Fact]) -> list[Fact]:
        if op.name == "select_n" and any(fact.labels for fact in inputs):
            inputs = [Fact(inputs[0].labels), *inputs[1:]]
        outputs = super()._step(graph, op, inputs, facts)
        return list(map(_filled, outputs)) if op.name in _ASSEMBLING else outputs


def _filled(fact: Fact) -> Fact:
    labels = fact.labels
    if not labels or labels["high"].all():
        return fact
    shape = labels["high"].shape
    for axis in range(len(shape)):
        merged = {end: propagation.across(a, [axis], keepdims=True) for end, a in labels.items()}
        if np.all(_TOP - merged["low"] >= merged["high"] - 1):
            labels = {end: np.broadcast_to(a, shape) for end, a in merged.items()}
    return Fact(labels)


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
        merged = {"scatter": op.inputs[:1], "concatenate": op.inputs, "select_n": op.inputs[1:]}
        if op.outputs[0] in graph.varying and (
            op.name != "select_n" or op.inputs[0] in graph.values
        ):
            known = [graph.values[var] for var in merged.get(op.name, ()) if var in graph.values]
            if any(len(np.unique(value)) > 1 for value in known):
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
    seeds: dict[Var, Any] = {
        var: {"low": _TOP - owner, "high": owner + 1} for var, owner in subjects.items()
    }
    walk = _Generous(graph, seeds, terms)
    found = [walk.labels(var) for var in terms]
    return [
        np.where(_TOP - ends["low"] == ends["high"] - 1, ends["high"] - 1, -1) for ends in found
    ]
