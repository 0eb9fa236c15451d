"""From a jaxpr to a graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Literal

from remarg.ir import jaxprs, primitives
from remarg.ir.graph import Graph, Op, Var
from remarg.ir.rewrite import Rewriter

_STEADY, _VARYING = "remarg steady ", "remarg varying "


def mark(value: Any, name: str, *, varying: bool = False) -> Any:
    """Name a traced value, so that the graph can later be cut there."""
    return checkpoint_name(value, (_VARYING if varying else _STEADY) + name)


def _identity(x: Any) -> Any:
    return x


def _transposing_broadcast(x: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    """Write a broadcast that also permutes its axes as two steps that the rules know."""
    ordered = x.transpose(np.argsort(broadcast_dimensions))
    return jax.lax.broadcast_in_dim(ordered, shape, sorted(broadcast_dimensions))


class Builder:
    """Copies jaxprs into one graph, calls flattened and unused equations dropped."""

    def __init__(self, graph: Graph | None = None, *, sparse: bool = False) -> None:
        self.graph = Graph() if graph is None else graph
        self._rewrite = Rewriter(self.graph, self.inline, sparse)
        self._constants: dict[Any, tuple[Any, Var]] = {}

    def inline(self, function: Callable[..., Any], *inputs: Var) -> Var:
        """Add a JAX function of variables that are already in the graph."""
        kinds = [jax.ShapeDtypeStruct(self.graph.shapes[v], self.graph.dtypes[v]) for v in inputs]
        return self.add(jax.make_jaxpr(function)(*kinds), inputs)[0]

    def add(self, closed: Any, inputs: Sequence[Var]) -> list[Var]:
        """Add a jaxpr applied to the inputs, and return its outputs."""
        jaxpr, constvars, values = jaxprs.parts(closed)
        given = dict(zip(constvars, values, strict=True))
        names = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Any) -> Var:
            if isinstance(var, Literal):
                return self._constant(var.val, var.aval)
            return self._constant(given[var], var.aval) if var in given else names[var]

        equations = jaxprs.live(jaxpr)[0]
        numerators = jaxprs.wrong_numerators(equations)
        for eqn in equations:
            operands = list(map(read, eqn.invars))
            if eqn.outvars[0] in numerators:
                operands[0] = self.graph.constant(np.ones((), eqn.invars[0].aval.dtype))
            outputs = self._equation(eqn, tuple(operands))
            names.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _constant(self, value: Any, aval: Any) -> Var:
        if id(value) not in self._constants:
            if isinstance(value, jax.core.Tracer) or not isinstance(aval.dtype, np.dtype):
                var = self.graph.variable(aval.shape, aval.dtype)
                self.graph.foreign[var] = value
            else:
                # A copy, so that a later change to the user's array cannot outdate the proof.
                var = self.graph.constant(np.array(value, dtype=aval.dtype))
            self._constants[id(value)] = (value, var)
        return self._constants[id(value)][1]

    def _equation(self, eqn: Any, inputs: tuple[Var, ...]) -> Sequence[Var]:
        graph, name, params = self.graph, primitives.name_of(eqn), dict(eqn.params)
        if (body := jaxprs.called(eqn.primitive.name, params)) is not None:
            outputs = self.add(body, inputs)
            if jaxprs.is_one_hot(params):
                graph.indicators[outputs[0]] = inputs[0]
            return outputs
        if name == "cond" and inputs[0] in graph.values:
            return self.add(params["branches"][int(graph.values[inputs[0]])], inputs[1:])
        if name == primitives.TRANSPOSING_BROADCAST:
            return [self.inline(partial(_transposing_broadcast, **params), *inputs)]
        kinds = [(var.aval.shape, var.aval.dtype) for var in eqn.outvars]
        if name == "name" and params["name"].startswith((_STEADY, _VARYING)):
            (var,) = graph.emit(Op("mark", _identity, params, inputs), kinds, fold=False)
            if params["name"].startswith(_VARYING):
                graph.varying.add(var)
            graph.marks[params["name"].split(" ", 2)[2]] = var
            return [var]
        op = Op(name, eqn.primitive, params, inputs, rules=jaxprs.describe_rules(eqn))
        if len(kinds) == 1 and inputs and (better := self._rewrite(op, *kinds[0])) is not None:
            return [better]
        return graph.emit(op, kinds)


def body_of(closed: Any) -> tuple[Graph, list[Var], list[Var]]:
    """Return the graph of a loop's or a branch's body, with its inputs and outputs."""
    builder = Builder()
    invars = jaxprs.parts(closed)[0].invars
    inputs = [builder.graph.variable(var.aval.shape, var.aval.dtype) for var in invars]
    return builder.graph, inputs, builder.add(closed, inputs)
