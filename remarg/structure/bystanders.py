"""Rows that are a subject's although its effects do not reach them.

The zeros of a hurdle model, or the starting point of a subject's trajectory, do not depend on the
effect. They still belong with the subject's other rows when it is counted twice or left out.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from remarg.program.graph import Graph, Op, Var
from remarg.structure import rules
from remarg.structure.walk import Fact, Walk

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
        merged = {end: rules.across(a, [axis], keepdims=True) for end, a in labels.items()}
        if np.all(_TOP - merged["low"] >= merged["high"] - 1):
            labels = {end: np.broadcast_to(a, shape) for end, a in merged.items()}
    return Fact(labels)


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
