"""Carry labels from a program's inputs to every element of every array that they reach."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from remarg.ir import host, jaxprs
from remarg.ir.build import body_of
from remarg.ir.graph import Graph, Op, Shape, Var
from remarg.proof import propagation
from remarg.proof.propagation import NONE

Labels = dict[Hashable, np.ndarray]
MOST_UNROLLED = 300_000  # steps of a scan that are followed one by one


@dataclass(frozen=True)
class Fact:
    """What is known of an array: its labels by channel, and perhaps its value."""

    labels: Labels = field(default_factory=dict)
    value: np.ndarray | None = None


def _merge(facts: Sequence[Fact], shape: Shape) -> Fact:
    channels = {channel for fact in facts for channel in fact.labels}
    return Fact(
        {
            channel: np.broadcast_to(
                propagation.join(*(f.labels.get(channel, NONE) for f in facts)), shape
            )
            for channel in channels
        }
    )


def _same(a: Fact, b: Fact) -> bool:
    return a.labels.keys() == b.labels.keys() and all(
        np.array_equal(labels, b.labels[channel]) for channel, labels in a.labels.items()
    )


def _each(fact: Fact, change: Any) -> Fact:
    return Fact({channel: change(labels) for channel, labels in fact.labels.items()})


class Walk:
    """One pass over a graph.

    Attributes
    ----------
    obstacles
        Why a label may have spread further than the true dependence does.
    """

    def __init__(self, graph: Graph, seeds: Mapping[Var, Labels], outputs: Sequence[Var]) -> None:
        self.obstacles: set[str] = set()
        self._bodies: dict[int, tuple[Graph, list[Var], list[Var]]] = {}
        facts = {var: Fact(labels, graph.values.get(var)) for var, labels in seeds.items()}
        self._facts = self._run(graph, self._steps(graph, outputs), facts)

    def _steps(self, graph: Graph, outputs: Sequence[Var]) -> Sequence[Op]:
        return graph.needed(outputs)

    def labels(self, var: Var) -> Labels:
        return self._facts.get(var, Fact()).labels

    def _run(self, graph: Graph, ops: Sequence[Op], facts: dict[Var, Fact]) -> dict[Var, Fact]:
        for op in ops:
            inputs = [facts.get(var) or Fact({}, graph.values.get(var)) for var in op.inputs]
            for var, fact in zip(op.outputs, self._step(graph, op, inputs, facts), strict=True):
                facts[var] = _merge([facts[var], fact], graph.shapes[var]) if var in facts else fact
        return facts

    def _step(self, graph: Graph, op: Op, inputs: list[Fact], facts: dict[Var, Fact]) -> list[Fact]:
        shapes = [graph.shapes[var] for var in op.outputs]
        values = [fact.value for fact in inputs]
        channels = {channel for fact in inputs for channel in fact.labels}
        if not channels:
            known = [value for value in values if value is not None]
            whole = len(known) == len(values) and op.name != "mark"
            results = host.evaluate(op.name, op.params, known) if whole else None
            return [
                Fact(
                    {}, host.conform(results[i], shapes[i], graph.dtypes[var]) if results else None
                )
                for i, var in enumerate(op.outputs)
            ]
        if (loops := self._control_flow(op, inputs, shapes)) is not None:
            return loops
        rule = propagation.RULES.get(op.name)
        if rule is None:
            self.obstacles.add(f"it has no rule for the JAX primitive {op.name!r}")
        index = index_components(graph, op, values[1], facts) if op.name == "gather" else ()
        outputs = [Fact() for _ in shapes]
        for channel in channels:
            whole_shape: dict[Var, np.ndarray] = {
                var: fact.labels.get(channel, np.broadcast_to(NONE, graph.shapes[var]))
                for var, fact in zip(op.inputs, inputs, strict=True)
            }
            labels = [whole_shape[var] for var in op.inputs]
            if rule is None:
                results = [propagation.everything(labels)] * len(shapes)
            else:
                results = rule(propagation.Step(op, labels, values, shapes, index))
            for fact, result, shape in zip(outputs, results, shapes, strict=True):
                same = [a for a in labels if a.shape == shape and _is_view(result, a)]
                fact.labels[channel] = same[0] if same else np.broadcast_to(result, shape)
        return outputs

    def _body(self, jaxpr: Any) -> tuple[Graph, list[Var], list[Var]]:
        if id(jaxpr) not in self._bodies:
            self._bodies[id(jaxpr)] = body_of(jaxpr)
        return self._bodies[id(jaxpr)]

    def _call(self, jaxpr: Any, inputs: Sequence[Fact]) -> list[Fact]:
        graph, variables, outputs = self._body(jaxpr)
        facts = self._run(
            graph, self._steps(graph, outputs), dict(zip(variables, inputs, strict=True))
        )
        return [facts.get(var) or Fact({}, graph.values.get(var)) for var in outputs]

    def _control_flow(self, op: Op, inputs: list[Fact], shapes: list[Shape]) -> list[Fact] | None:
        params = op.params
        if "call_jaxpr" in params:
            return self._call(params["call_jaxpr"], inputs)
        if op.name == "custom_linear_solve":
            lengths = params["const_lengths"]
            first = lengths.matvec + lengths.vecmat
            given = inputs[first : first + lengths.solve] + inputs[sum(lengths) :]
            return self._call(params["jaxprs"].solve, given)
        if op.name == "cond" and inputs[0].value is not None and not inputs[0].labels:
            return self._call(params["branches"][int(inputs[0].value)], inputs[1:])
        if op.name == "cond":
            branches = [self._call(branch, inputs[1:]) for branch in params["branches"]]
            return [
                _merge([inputs[0], *(branch[i] for branch in branches)], shape)
                for i, shape in enumerate(shapes)
            ]
        if op.name == "while":
            return self._while(params, inputs, shapes)
        return self._scan(params, inputs, shapes) if op.name == "scan" else None

    def _settle(self, advance: Any, carry: list[Fact], shapes: Sequence[Shape]) -> list[Fact]:
        """Return labels that hold for a loop's state after any number of rounds."""
        carry = [Fact(fact.labels) for fact in carry]
        while True:
            after = [
                _merge([old, new], shape)
                for old, new, shape in zip(carry, advance(carry), shapes, strict=False)
            ]
            if all(map(_same, after, carry)):
                return after
            carry = after

    def _while(self, params: dict[str, Any], inputs: list[Fact], shapes: list[Shape]) -> list[Fact]:
        middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def advance(carry: list[Fact]) -> list[Fact]:
            # Under vmap the predicate has the batch's shape, and each member stops by itself.
            (going,) = self._call(params["cond_jaxpr"], inputs[:middle] + carry)
            after = self._call(params["body_jaxpr"], inputs[middle:end] + carry)
            return [
                _merge([fact, _each(going, lambda a, s=shape: _lead(a, len(s)))], shape)
                for fact, shape in zip(after, shapes, strict=True)
            ]

        return self._settle(advance, inputs[end:], shapes)

    def _scan(self, params: dict[str, Any], inputs: list[Fact], shapes: list[Shape]) -> list[Fact]:
        fixed, carried = jaxprs.scan_counts(params)
        constants, carry, xs = inputs[:fixed], inputs[fixed:][:carried], inputs[fixed + carried :]
        jaxpr, length = params["jaxpr"], params["length"]
        if not 0 < length * len(self._body(jaxpr)[0].ops) <= MOST_UNROLLED:
            self.obstacles.add(f"a scan of {length} rounds is too long to follow round by round")
            xs = [_each(x, lambda labels: propagation.across(labels, [0])) for x in xs]
            carry = self._settle(lambda c: self._call(jaxpr, constants + c + xs), carry, shapes)
            ys = self._call(jaxpr, constants + carry + xs)[carried:]
            return carry + [_merge([y], s) for y, s in zip(ys, shapes[carried:], strict=True)]
        stacked = [Fact() for _ in shapes[carried:]]
        for t in reversed(range(length)) if params["reverse"] else range(length):
            now = [
                Fact(
                    {channel: labels[t, ...] for channel, labels in x.labels.items()},
                    None if x.value is None else x.value[t, ...],
                )
                for x in xs
            ]
            results = self._call(jaxpr, constants + carry + now)
            carry = results[:carried]
            for whole, y, shape in zip(stacked, results[carried:], shapes[carried:], strict=True):
                for channel, labels in y.labels.items():
                    if channel not in whole.labels:
                        whole.labels[channel] = np.zeros(shape, np.int32)
                    whole.labels[channel][t] = labels
        return carry + stacked


def _lead(labels: np.ndarray, rank: int) -> np.ndarray:
    return labels.reshape(labels.shape + (1,) * (rank - labels.ndim))


def _is_view(result: np.ndarray, labels: np.ndarray) -> bool:
    """Tell whether a rule passed an input's labels on untouched."""
    whole = host.compact(labels)
    return result.__array_interface__ == whole.__array_interface__


def index_components(
    graph: Graph, op: Op, value: np.ndarray | None, facts: dict[Var, Fact]
) -> list[np.ndarray | None]:
    """Return each component of a gather's index, or None for one that is not known."""
    index = op.inputs[1]
    if value is not None:
        return list(np.moveaxis(value, -1, 0))
    joined = graph.made_by(index, "concatenate")
    if joined is None or joined.params["dimension"] != len(graph.shapes[index]) - 1:
        return [None] * graph.shapes[index][-1]
    components: list[np.ndarray | None] = []
    for var in joined.inputs:
        part = facts[var].value if var in facts else graph.values.get(var)
        count = graph.shapes[var][-1]
        components += [None] * count if part is None else list(np.moveaxis(part, -1, 0))
    return components
