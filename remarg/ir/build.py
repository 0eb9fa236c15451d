"""Copy jaxprs into a `Graph`.

The input is a traced function, in which `mark` has named the values of interest. The output is one
flat graph: calls are inlined, unused equations are dropped, and `Rewriter` simplifies each step.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, JaxprEqn
from jax.typing import ArrayLike

from remarg.ir import jaxprs, primitives, scans
from remarg.ir.graph import Graph, Op, Var
from remarg.ir.rewrite import Rewriter
from remarg.ir.types import AnyArray, ArrayType, Params

# Prefixes of a mark's name: whether its value is constant in the effects, or varies with them.
_CONSTANT, _VARYING = "remarg constant ", "remarg varying "


def mark(value: ArrayLike, name: str, *, varying: bool = False) -> jax.Array:
    """Name a traced value, so that the graph can later be cut there."""
    return checkpoint_name(value, (_VARYING if varying else _CONSTANT) + name)


def _transposing_broadcast(params: Params, x: jax.Array) -> jax.Array:
    """Write a broadcast that also permutes its axes as two steps that the rules know."""
    axes = params["broadcast_dimensions"]
    return jax.lax.broadcast_in_dim(x.transpose(np.argsort(axes)), params["shape"], sorted(axes))


class Builder:
    """Adds jaxprs to a new graph, or to the one given. See `Rewriter` for `sparse`.

    With `stacking`, a scan that an effect reaches is written as steps on whole arrays.
    """

    def __init__(
        self, graph: Graph | None = None, *, sparse: bool = False, stacking: bool = False
    ) -> None:
        self.graph = Graph() if graph is None else graph
        self._stacking = stacking
        self._rewrite = Rewriter(self.graph, self.inline, sparse)
        # By the id of each array, which is held too so that no other array can take its id.
        self._constants: dict[int, tuple[AnyArray, Var]] = {}
        self._equal: dict[str, Var] = {}
        self._within_scan = False

    def inline(self, function: Callable[..., ArrayLike], *inputs: Var) -> Var:
        """Add a JAX function of variables that are already in the graph."""
        types = [jax.ShapeDtypeStruct(*self.graph.type_of(var)) for var in inputs]
        return self.add(jax.make_jaxpr(function)(*types), inputs)[0]

    def add(self, closed: Jaxpr, inputs: Sequence[Var]) -> list[Var]:
        """Add a jaxpr applied to the inputs, and return its outputs."""

        def equation(eqn: JaxprEqn, operands: list[Var], used: list[int]) -> list[Var]:
            outputs = self._equation(eqn, tuple(operands))
            return [outputs[i] for i in used]

        return jaxprs.interpret(closed, inputs, self._constant, equation)

    def _known(self, value: np.ndarray) -> Var:
        """Add a constant. Equal ones are shared if `stacking`, so that equal recursions are too."""
        if not self._stacking:
            return self.graph.constant(value)
        if (key := jaxprs.describe(value)) not in self._equal:
            self._equal[key] = self.graph.constant(value)
        return self._equal[key]

    def _constant(self, value: AnyArray, array_type: ArrayType) -> Var:
        if id(value) not in self._constants:
            if isinstance(value, jax.core.Tracer) or not isinstance(array_type.dtype, np.dtype):
                var = self.graph.variable(*array_type)
                self.graph.opaque[var] = value
            else:
                # A copy, so that a later change to the user's array cannot outdate the proof.
                var = self._known(np.array(value, array_type.dtype))
            self._constants[id(value)] = (value, var)
        _, var = self._constants[id(value)]
        return var

    def _equation(self, eqn: JaxprEqn, inputs: tuple[Var, ...]) -> Sequence[Var]:
        graph, name, params = self.graph, primitives.name_of(eqn), dict(eqn.params)
        if (body := jaxprs.called(eqn)) is not None:
            outputs = self.add(body, inputs)
            if jaxprs.is_one_hot(params):
                graph.indicators[outputs[0]] = inputs[0]
            return outputs
        if name == "cond" and inputs[0] in graph.values:
            return self.add(params["branches"][int(graph.values[inputs[0]])], inputs[1:])
        forward = name == "scan" and params["length"] and not params["reverse"]
        if forward and self._stacking and not self._within_scan and graph.varying & {*inputs}:
            self._within_scan = True  # the scans that are left of it stay as they are
            outputs = scans.stacked(graph, self.add, params, inputs)
            self._within_scan = False
            return outputs
        if name == primitives.TRANSPOSING_BROADCAST:
            return [self.inline(partial(_transposing_broadcast, params), *inputs)]
        types = list(map(jaxprs.type_of, eqn.outvars))
        if name == "name" and params["name"].startswith((_CONSTANT, _VARYING)):
            (var,) = graph.emit(Op("mark", lambda x: x, params, inputs), types)
            if params["name"].startswith(_VARYING):
                graph.varying.add(var)
            graph.marks[params["name"].split(" ", 2)[2]] = var
            return [var]
        op = Op(name, eqn.primitive, params, inputs, rules=jaxprs.describe_rules(eqn))
        if len(types) == 1 and inputs and (better := self._rewrite(op, types[0])) is not None:
            return [better]
        return graph.emit(op, types)


def body_of(closed: Jaxpr) -> tuple[Graph, list[Var], list[Var]]:
    """Return the graph of a loop's or a branch's body, with its inputs and outputs."""
    builder = Builder()
    inputs = [builder.graph.variable(*jaxprs.type_of(var)) for var in closed.invars]
    return builder.graph, inputs, builder.add(closed, inputs)
