"""A part of a graph as a JAX function whose data are arguments and whose code is shared."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from remarg.backend import runs
from remarg.backend.hybrid_jit import kernel
from remarg.ir import host, jaxprs
from remarg.ir.graph import Graph, Op, Shape, Var, needed
from remarg.ir.pytree import record, static

# Any other number may be a statistic of the data, and so is passed in at run time.
_LITERALS = frozenset({0, 1, -1, 2, -2, 0.5, -0.5, np.inf, -np.inf})


@dataclass(frozen=True)
class Code:
    """Steps that are equal to another's when they would compile to the same thing."""

    digest: str
    ops: tuple[Op, ...] = field(compare=False, repr=False)
    inputs: dict[Any, Var] = field(compare=False, repr=False)
    outputs: dict[Any, Var] = field(compare=False, repr=False)
    arguments: tuple[Var, ...] = field(compare=False, repr=False)
    literals: dict[Var, Any] = field(compare=False, repr=False)
    kinds: dict[Var, tuple[Shape, Any]] = field(compare=False, repr=False)


@record
class Function:
    """Maps a dict of inputs to a dict of outputs. A mark left out keeps its traced value."""

    code: Code = static()
    arguments: tuple[Any, ...]

    def __call__(
        self, inputs: Mapping[Any, Any], wanted: Iterable[Any] | None = None
    ) -> dict[Any, Any]:
        return self._run(inputs, wanted, jnp, Op.apply)

    def _run(self, inputs: Mapping[Any, Any], wanted: Any, xp: Any, apply: Any) -> dict[Any, Any]:
        code = self.code
        outputs = code.outputs if wanted is None else {key: code.outputs[key] for key in wanted}
        given = {code.inputs[key]: value for key, value in inputs.items() if key in code.inputs}
        values = {
            **code.literals,
            **dict(zip(code.arguments, self.arguments, strict=True)),
            **given,
        }

        def read(var: Var) -> Any:
            value, (shape, dtype) = values[var], code.kinds[var]
            if xp is np:
                return host.conform(value, shape, dtype)
            return value if shape == value.shape else jnp.broadcast_to(value, shape)

        for op in needed(code.ops, outputs.values(), given):
            results = apply(op, [read(var) for var in op.inputs])
            values.update(zip(op.outputs, results, strict=True))
        return {key: read(var) for key, var in outputs.items()}

    def on_host(self, inputs: Mapping[Any, Any], wanted: Iterable[Any] | None = None) -> dict:
        """Evaluate in numpy, which is quicker than compiling for work that is done once."""
        return self._run(inputs, wanted, np, Op.on_host)

    @property
    def bulk(self) -> float:
        """The length of the largest array, or inf unless this is plain arithmetic on vectors."""
        largest = max((shape for shape, _ in self.code.kinds.values()), key=prod, default=())
        steps = [op for op in self.code.ops if hasattr(op.how, "bind")]
        plain = all(op.name != "lgamma" and host.version(op.name, op.params) for op in steps)
        return prod(largest) if plain and prod(largest) == max(largest, default=1) else np.inf

    @property
    def reverse_only(self) -> bool:
        """Whether a step, such as an ODE solver, has no forward-mode derivative."""
        names = {"custom_vjp_call"}
        return any(op.name in names or jaxprs.uses(op.params, names) for op in self.code.ops)


@record
class Hoisted:
    """A function of early and late inputs, with the early work done apart."""

    early: Function
    late: Function

    def given(self, inputs: Mapping[Any, Any]) -> Function:
        """Do the early work, and return the function of the late inputs."""
        hoisted = kernel(self.early)(inputs)
        arguments = [hoisted.get(i, value) for i, value in enumerate(self.late.arguments)]
        return replace(self.late, arguments=tuple(arguments))


def extract(
    graph: Graph, inputs: Mapping[Any, Var], outputs: Mapping[Any, Var], cut: Iterable[Var] = ()
) -> Function:
    """Return the outputs as a function of the inputs; those in `cut` must be given."""
    return _function(graph, graph.needed(outputs.values(), cut), inputs, outputs)[0]


def hoist(
    graph: Graph, early: Mapping[Any, Var], late: Mapping[Any, Var], outputs: Mapping[Any, Var]
) -> Hoisted:
    """Return the outputs as a function whose early inputs change less often than its late."""
    moving = graph.reached(late.values())
    inner, used = [], set(outputs.values())
    for op in reversed(graph.needed(outputs.values(), early.values())):
        # A broadcast is free inside a loop, and its gradient is cheaper to accumulate there.
        late_step = op.name == "broadcast_in_dim" or not moving.isdisjoint(op.outputs)
        if late_step and not used.isdisjoint(op.outputs):
            inner.append(runs.deal_gather(graph, op))
            used.update(op.inputs)
    after, hoisted = _function(graph, inner[::-1], late, outputs)
    return Hoisted(extract(graph, early, hoisted, early.values()), after)


def _function(
    graph: Graph, ops: Sequence[Op], inputs: Mapping[Any, Var], outputs: Mapping[Any, Var]
) -> tuple[Function, dict[int, Var]]:
    """Return the function, and by position the arguments that other steps must supply."""
    numbers: dict[Var, int] = {}
    for var in [*(v for op in ops for v in op.inputs + op.outputs), *outputs.values()]:
        numbers.setdefault(var, len(numbers))
    made = {var for op in ops for var in op.outputs}
    literals, missing = {}, {}
    arguments: dict[Var, Any] = {}
    kinds = {var: (graph.shapes[var], graph.dtypes[var]) for var in numbers}
    for var in numbers:
        if var in graph.values:
            value = host.compact(graph.values[var])
            if value.size == 1 and (value.dtype.kind != "f" or value.item() in _LITERALS):
                literals[var] = value.copy()
            else:
                arguments[var] = np.ascontiguousarray(value).reshape(value.shape)
        elif var in graph.foreign:
            arguments[var] = graph.foreign[var]
        elif var not in made and var not in inputs.values():
            missing[len(arguments)] = var
            arguments[var] = None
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
    return Function(code, tuple(arguments.values())), missing


def _closure(graph: Graph, op: Op) -> str:
    """Describe the data that a custom derivative closes over, since its rule bakes them in."""
    closed_over = op.inputs[: op.params["num_consts"]] if "call_jaxpr" in op.params else ()
    return jaxprs.describe([graph.values.get(var) for var in closed_over])


def on_device(tree: Any) -> Any:
    """Move a pytree's numpy arrays to the default device, even inside someone else's trace."""
    with jax.core.eval_context():
        return jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, tree)
