"""Carry labels from a program's inputs to every element of every array that they reach.

`Walk` takes a graph and *seeds*: labels for the elements of some variables, on any number of
independent channels. It returns the labels of every variable on the way to some outputs. The rules
for single steps are in `propagation`; this module follows calls, branches and loops.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
from jax.extend.core import Jaxpr

from remarg.ir import host, jaxprs
from remarg.ir.build import body_of
from remarg.ir.graph import Graph, Op, Var
from remarg.ir.types import Params, Shape
from remarg.proof import propagation
from remarg.proof.propagation import NONE

Labels = dict[Hashable, np.ndarray]  # by channel
_MOST_UNROLLED = 300_000  # steps of a scan that are followed one by one, each by a call to numpy


@dataclass(frozen=True)
class Fact:
    """What is known of an array: its labels by channel, and perhaps its value."""

    labels: Labels = field(default_factory=dict)
    value: np.ndarray | None = None

    def map(self, change: Callable[[np.ndarray], np.ndarray]) -> Fact:
        """Change the labels of every channel, and forget the value."""
        return Fact({channel: change(labels) for channel, labels in self.labels.items()})

    def at(self, t: int) -> Fact:
        """Take one entry along the first axis."""
        value = None if self.value is None else self.value[t, ...]
        return Fact(self.map(lambda labels: labels[t, ...]).labels, value)


class Facts(dict[Var, Fact]):
    """The facts of a graph's variables. One that is not listed has no labels."""

    def __init__(self, graph: Graph, known: Mapping[Var, Fact]) -> None:
        super().__init__(known)
        self.graph = graph

    def __missing__(self, var: Var) -> Fact:
        return Fact({}, self.graph.values.get(var))


def merge(facts: Sequence[Fact], shape: Shape) -> Fact:
    """Return the labels of an array that may depend on any of several others."""
    channels = {channel for fact in facts for channel in fact.labels}
    joined = {c: propagation.join(*(fact.labels.get(c, NONE) for fact in facts)) for c in channels}
    return Fact(joined).map(lambda labels: np.broadcast_to(labels, shape))


def _same(a: Fact, b: Fact) -> bool:
    return a.labels.keys() == b.labels.keys() and all(
        np.array_equal(labels, b.labels[channel]) for channel, labels in a.labels.items()
    )


def _fixed_point(advance: Callable, carry: list[Fact], shapes: Sequence[Shape]) -> list[Fact]:
    """Return labels that hold for a loop's state after any number of rounds.

    Labels only grow, and are bounded, so this ends.
    """
    carry = [Fact(fact.labels) for fact in carry]
    while True:
        after = list(map(merge, zip(carry, advance(carry), strict=False), shapes, strict=True))
        if all(map(_same, after, carry, strict=True)):
            return after
        carry = after


class Walk:
    """One pass over a graph.

    Attributes
    ----------
    obstacles
        Why a label may have spread further than the true dependence does.
    """

    def __init__(self, graph: Graph, seeds: Mapping[Var, Labels], outputs: Sequence[Var]) -> None:
        self.obstacles: set[str] = set()
        self._body = cache(body_of)
        known = {var: Fact(labels, graph.values.get(var)) for var, labels in seeds.items()}
        self._facts = self._run(Facts(graph, known), outputs)

    def labels(self, var: Var) -> Labels:
        return self._facts[var].labels

    def _steps(self, graph: Graph, outputs: Sequence[Var]) -> Sequence[Op]:
        return graph.needed(outputs)

    def _run(self, facts: Facts, outputs: Sequence[Var]) -> Facts:
        for op in self._steps(facts.graph, outputs):
            results = self._step(op, [facts[var] for var in op.inputs], facts)
            for var, fact in zip(op.outputs, results, strict=True):
                seeded = var in facts
                facts[var] = merge([facts[var], fact], facts.graph.shapes[var]) if seeded else fact
        return facts

    def _step(self, op: Op, inputs: list[Fact], facts: Facts) -> list[Fact]:
        graph, values = facts.graph, [fact.value for fact in inputs]
        shapes = [graph.shapes[var] for var in op.outputs]
        channels = {channel for fact in inputs for channel in fact.labels}
        if not channels:
            return _evaluate(graph, op, values)
        if (loops := self._control_flow(op, inputs, shapes)) is not None:
            return loops
        rule = propagation.RULES.get(op.name, propagation.mix_everything)
        if op.name not in propagation.RULES:
            self.obstacles.add(f"it has no rule for the JAX primitive {op.name!r}")
        index = index_components(graph, op, values[1], facts) if op.name == "gather" else ()
        blanks = [np.broadcast_to(NONE, graph.shapes[var]) for var in op.inputs]
        outputs = [Fact() for _ in shapes]
        for channel in channels:
            labels = [f.labels.get(channel, blank) for f, blank in zip(inputs, blanks, strict=True)]
            results = rule(propagation.Step(op, labels, values, shapes, index))
            for fact, result, shape in zip(outputs, results, shapes, strict=True):
                # Passing on the very same object lets `join` skip it when two branches meet again.
                same = [a for a in labels if a.shape == shape and _is_view(result, a)]
                fact.labels[channel] = same[0] if same else np.broadcast_to(result, shape)
        return outputs

    def _call(self, jaxpr: Jaxpr, inputs: Sequence[Fact]) -> list[Fact]:
        graph, variables, outputs = self._body(jaxpr)
        facts = self._run(Facts(graph, dict(zip(variables, inputs, strict=True))), outputs)
        return [facts[var] for var in outputs]

    def _control_flow(self, op: Op, inputs: list[Fact], shapes: list[Shape]) -> list[Fact] | None:
        """Follow a step that holds other programs, or return None if it holds none."""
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
            results = [self._call(branch, inputs[1:]) for branch in params["branches"]]
            return [merge([inputs[0], *each], s) for s, *each in zip(shapes, *results, strict=True)]
        if op.name == "while":
            return self._while(params, inputs, shapes)
        return self._scan(params, inputs, shapes) if op.name == "scan" else None

    def _while(self, params: Params, inputs: list[Fact], shapes: list[Shape]) -> list[Fact]:
        of_test, of_body, first = jaxprs.while_inputs(params, inputs)

        def advance(carry: list[Fact]) -> list[Fact]:
            # Under vmap the predicate has the batch's shape, and each member stops by itself.
            (going,) = self._call(params["cond_jaxpr"], of_test + carry)
            tests = [going.map(partial(propagation.leading, shape=shape)) for shape in shapes]
            after = self._call(params["body_jaxpr"], of_body + carry)
            return list(map(merge, zip(after, tests, strict=True), shapes, strict=True))

        return _fixed_point(advance, first, shapes)

    def _scan(self, params: Params, inputs: list[Fact], shapes: list[Shape]) -> list[Fact]:
        """Follow a scan round by round, which keeps apart what different rounds read."""
        body, *_ = self._body(params["jaxpr"])
        if not 0 < params["length"] * len(body.ops) <= _MOST_UNROLLED:
            return self._long_scan(params, inputs, shapes)
        constants, carry, xs = jaxprs.scan_inputs(params, inputs)
        carried, stacked = len(carry), [Fact() for _ in shapes[len(carry) :]]
        for t in range(params["length"])[:: -1 if params["reverse"] else 1]:
            results = self._call(params["jaxpr"], constants + carry + [x.at(t) for x in xs])
            carry = results[:carried]
            for whole, y, shape in zip(stacked, results[carried:], shapes[carried:], strict=True):
                for channel, labels in y.labels.items():
                    if channel not in whole.labels:
                        whole.labels[channel] = np.zeros(shape, np.int32)
                    whole.labels[channel][t] = labels
        return carry + stacked

    def _long_scan(self, params: Params, inputs: list[Fact], shapes: list[Shape]) -> list[Fact]:
        """Follow a scan as if each round could read the inputs of all."""
        jaxpr, length = params["jaxpr"], params["length"]
        self.obstacles.add(f"a scan of {length} rounds is too long to follow round by round")
        constants, carry, xs = jaxprs.scan_inputs(params, inputs)
        xs = [x.map(lambda labels: propagation.across(labels, [0])) for x in xs]
        carried = shapes[: len(carry)]
        carry = _fixed_point(lambda c: self._call(jaxpr, constants + c + xs), carry, carried)
        ys = zip(self._call(jaxpr, constants + carry + xs), shapes, strict=True)
        return carry + [merge([y], shape) for y, shape in ys][len(carry) :]


def _evaluate(graph: Graph, op: Op, values: Sequence[np.ndarray | None]) -> list[Fact]:
    """Work out a step that no label reaches, if it can be: a loop's counter may be an index."""
    known = [value for value in values if value is not None]
    whole = len(known) == len(values) and op.name != "mark"
    if not whole or not (results := host.evaluate(op.name, op.params, known)):
        return [Fact() for _ in op.outputs]
    pairs = zip(results, op.outputs, strict=True)
    return [Fact({}, host.conform(result, *graph.type_of(var))) for result, var in pairs]


def _is_view(result: np.ndarray, labels: np.ndarray) -> bool:
    """Tell whether a rule passed an input's labels on untouched."""
    return result.__array_interface__ == host.compact(labels).__array_interface__


def index_components(
    graph: Graph, op: Op, value: np.ndarray | None, facts: Mapping[Var, Fact]
) -> list[np.ndarray | None]:
    """Return each component of a gather's index, or None for one that is not known."""
    pieces = op.inputs[1:]
    # An index such as that of x[known, unknown] is concatenated from its components.
    joined = graph.made_by(op.inputs[1], "concatenate") if value is None else None
    if joined and joined.params["dimension"] == len(graph.shapes[op.inputs[1]]) - 1:
        pieces = joined.inputs
    components: list[np.ndarray | None] = []
    for var in pieces:
        piece = facts[var].value if var in facts else graph.values.get(var)
        count = graph.shapes[var][-1]
        components += [None] * count if piece is None else list(np.moveaxis(piece, -1, 0))
    return components
