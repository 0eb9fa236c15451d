"""Some of a graph's steps as a JAX function whose data are arguments and whose code is shared.

`extract` and `hoist` take a graph with named inputs and outputs, and return a pytree that can be
called. Its leaves are the data, and its static `Code` compares equal for graphs of the same
structure, so new data of the same shape compile nothing.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from remarg.backend import runs
from remarg.backend.hybrid_jit import kernel
from remarg.ir import host, jaxprs
from remarg.ir.graph import Graph, Op, Var, needed
from remarg.ir.pytree import record, static
from remarg.ir.types import AnyArray, ArrayType, Scalar

# Variables, and values for them, under keys of the caller's choice.
type Vars = Mapping[Any, Var]
type Inputs = Mapping[Any, Scalar]

# These are compiled into the code. Any other number may be a statistic of the data, and so is
# passed in at run time.
_LITERALS = frozenset({0, 1, -1, 2, -2, 0.5, -0.5, np.inf, -np.inf})


@dataclass(frozen=True)
class Code:
    """Steps that are equal to another's when they would compile to the same thing.

    Attributes
    ----------
    digest
        A hash of all that the compiled code depends on.
    arguments
        The variables whose values the `Function` holds.
    literals
        The values that are compiled in.
    kinds
        The type of each variable.
    """

    digest: str
    ops: tuple[Op, ...] = field(compare=False, repr=False)
    inputs: Vars = field(compare=False, repr=False)
    outputs: Vars = field(compare=False, repr=False)
    arguments: tuple[Var, ...] = field(compare=False, repr=False)
    literals: dict[Var, np.ndarray] = field(compare=False, repr=False)
    kinds: dict[Var, ArrayType] = field(compare=False, repr=False)


@record
class Function:
    """Maps a dict of inputs to a dict of outputs. A mark left out keeps its traced value."""

    code: Code = static()
    arguments: tuple[AnyArray | None, ...]  # None for one that `Hoisted.given` will supply

    def __call__(self, inputs: Inputs, wanted: Iterable | None = None) -> dict[Any, jax.Array]:
        """Evaluate in JAX the outputs that are `wanted`, or all."""
        return self._run(inputs, wanted, on_host=False)

    def on_host(self, inputs: Inputs, wanted: Iterable | None = None) -> dict[Any, np.ndarray]:
        """Evaluate in numpy, which is quicker than compiling for work that is done once."""
        return self._run(inputs, wanted, on_host=True)

    def _run(self, inputs: Inputs, wanted: Iterable | None, on_host: bool) -> dict:
        code, apply = self.code, Op.on_host if on_host else Op.apply
        outputs = code.outputs if wanted is None else {key: code.outputs[key] for key in wanted}
        given = {code.inputs[key]: value for key, value in inputs.items() if key in code.inputs}
        held = dict(zip(code.arguments, self.arguments, strict=True))
        values: dict[Var, Any] = code.literals | held | given

        def read(var: Var) -> Any:
            value, (shape, dtype) = values[var], code.kinds[var]
            if on_host:
                return host.conform(value, shape, dtype)
            return value if shape == value.shape else jnp.broadcast_to(value, shape)

        for op in needed(code.ops, outputs.values(), given):
            values.update(zip(op.outputs, apply(op, list(map(read, op.inputs))), strict=True))
        return {key: read(var) for key, var in outputs.items()}

    @property
    def longest_vector(self) -> float:
        """The length of the largest array, or inf unless this is plain arithmetic on vectors."""
        largest = max((shape for shape, _ in self.code.kinds.values()), key=prod, default=())
        steps = [op for op in self.code.ops if isinstance(op.how, Primitive)]
        plain = all(op.name != "lgamma" and host.version(op.name, op.params) for op in steps)
        return prod(largest) if plain and prod(largest) == max(largest, default=1) else np.inf

    @property
    def largest_varying(self) -> int:
        """The size of the largest array that a step makes."""
        made = (var for op in self.code.ops for var in op.outputs)
        return max((prod(self.code.kinds[var].shape) for var in made), default=0)

    @property
    def reverse_only(self) -> bool:
        """Whether a step, such as an ODE solver, has no forward-mode derivative."""
        names = {"custom_vjp_call"}
        return any(op.name in names or jaxprs.uses(op.params, names) for op in self.code.ops)


@record
class Hoisted:
    """A function whose work on the parameters alone is moved out of the loop over nodes.

    Attributes
    ----------
    outer
        Maps the parameters to the arrays that are constant in the effects.
    inner
        Maps the effects to the outputs, once it has those arrays as arguments.
    """

    outer: Function
    inner: Function

    def given(self, inputs: Inputs) -> Function:
        """Do the work on the parameters, and return the function of the effects."""
        hoisted = kernel(self.outer)(inputs)
        arguments = [hoisted.get(i, value) for i, value in enumerate(self.inner.arguments)]
        return replace(self.inner, arguments=tuple(arguments))


def extract(graph: Graph, inputs: Vars, outputs: Vars, cut: Iterable[Var] = ()) -> Function:
    """Return the outputs as a function of the inputs; those in `cut` must be given."""
    return _function(graph, graph.needed(outputs.values(), cut), inputs, outputs)


def hoist(graph: Graph, parameters: Vars, effects: Vars, outputs: Vars) -> Hoisted:
    """Return the outputs as a function of parameters, and of effects that change more often."""
    varying = graph.reached(effects.values())
    steps, used = [], set(outputs.values())
    for op in reversed(graph.needed(outputs.values(), parameters.values())):
        # A broadcast is free inside a loop, and its gradient is cheaper to accumulate there.
        in_loop = op.name == "broadcast_in_dim" or not varying.isdisjoint(op.outputs)
        if in_loop and not used.isdisjoint(op.outputs):
            steps.append(runs.deal_gather(graph, op))
            used.update(op.inputs)
    inner = _function(graph, steps[::-1], effects, outputs)
    missing = {i: var for i, var in enumerate(inner.code.arguments) if inner.arguments[i] is None}
    return Hoisted(extract(graph, parameters, missing, parameters.values()), inner)


def _function(graph: Graph, ops: Sequence[Op], inputs: Vars, outputs: Vars) -> Function:
    """Return some steps as a function, with None for each argument that other steps must supply."""
    # Variables are numbered afresh, so that the digest does not depend on the rest of the graph.
    order = dict.fromkeys([*(v for op in ops for v in op.inputs + op.outputs), *outputs.values()])
    numbers = {var: number for number, var in enumerate(order)}
    made = {var for op in ops for var in op.outputs}
    literals, arguments = {}, dict[Var, AnyArray | None]()
    kinds = {var: graph.type_of(var) for var in numbers}
    for var in numbers:
        if var in graph.values:
            value = host.compact(graph.values[var])
            if value.size == 1 and (value.dtype.kind != "f" or value.item() in _LITERALS):
                literals[var] = value.copy()
            else:
                arguments[var] = np.ascontiguousarray(value).reshape(value.shape)
        elif var not in made and var not in inputs.values():
            arguments[var] = graph.opaque.get(var)
    text = [
        [(op.signature, [numbers[v] for v in op.inputs], _closure(graph, op)) for op in ops],
        list(kinds.values()),
        [(numbers[var], value.item()) for var, value in literals.items()],
        [numbers[var] for var in arguments],
        [[(key, numbers.get(var)) for key, var in ends.items()] for ends in (inputs, outputs)],
    ]
    digest = hashlib.sha256(repr(text).encode()).hexdigest()
    used = {key: var for key, var in inputs.items() if var in numbers}
    code = Code(digest, tuple(ops), used, dict(outputs), tuple(arguments), literals, kinds)
    return Function(code, tuple(arguments.values()))


def _closure(graph: Graph, op: Op) -> str:
    """Describe the data that a custom derivative closes over, since its rule bakes them in."""
    closed_over = op.inputs[: op.params["num_consts"]] if "call_jaxpr" in op.params else ()
    return jaxprs.describe([graph.values.get(var) for var in closed_over])
