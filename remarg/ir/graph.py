"""A traced program as a flat list of steps over numbered arrays.

`Builder` fills a `Graph` from jaxprs. A step whose inputs are all known is evaluated as it is added
(constant folding), so whatever the data alone decide is a numpy array that the proof can read. The
methods answer questions about the flow of data: what made a variable, needs it or depends on it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from numpy.typing import ArrayLike

from remarg.ir import host, jaxprs
from remarg.ir.types import AnyArray, ArrayType, Shape

Var = int  # the number of an array in its graph


@dataclass(frozen=True, eq=False)
class Op:
    """One step: a JAX primitive, or a function of arrays that stands in for one.

    Attributes
    ----------
    name
        The name under which the step's rules are looked up.
    how
        The primitive, or the function.
    rules
        Identifies the custom derivative rules inside the step.
    """

    name: str
    how: Primitive | Callable[..., jax.Array]
    params: dict[str, Any]
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...] = ()
    rules: str = ""

    @cached_property
    def signature(self) -> str:
        """What the step computes, whatever it is applied to."""
        stand_in = getattr(self.how, "__name__", "")
        return f"{self.name}/{stand_in}{jaxprs.describe(self.params)}{self.rules}"

    def apply(self, values: Sequence[AnyArray]) -> list[jax.Array]:
        """Run the step in JAX."""
        if isinstance(self.how, Primitive):
            return jaxprs.bind(self.how, self.params, values)
        return [self.how(*values)]

    def on_host(self, values: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run the step on numpy arrays, even inside someone else's trace."""
        if (results := host.evaluate(self.name, self.params, values)) is not None:
            return results
        with jax.core.eval_context():
            return [
                host.conform(result, result.shape, result.dtype) for result in self.apply(values)
            ]


class Graph:
    """Steps in the order they run, with constants folded and repeats shared.

    Attributes
    ----------
    producer
        The step that made each variable, even if constant folding has removed it from `ops`.
    values
        The arrays that are known.
    opaque
        Values that numpy cannot hold: an enclosing transformation's tracers, and keys.
    marks
        Named variables, at which the program can be cut and given other values.
    varying
        The variables that depend on the effects, and so change from node to node.
    indicators
        The codes behind each result of `one_hot`.
    recursions
        For a scan's carry that reads itself, stacked over time: the same array, computed from its
        own values one step earlier.
    """

    def __init__(self) -> None:
        self.shapes: list[Shape] = []
        self.dtypes: list[np.dtype] = []
        self.ops: list[Op] = []
        self.producer: dict[Var, Op] = {}
        self.values: dict[Var, np.ndarray] = {}
        self.opaque: dict[Var, AnyArray] = {}
        self.marks: dict[str, Var] = {}
        self.varying: set[Var] = set()
        self.indicators: dict[Var, Var] = {}
        self.recursions: dict[Var, Var] = {}
        self._seen: dict[tuple[str, tuple[Var, ...]], tuple[Var, ...]] = {}

    def copy(self) -> Graph:
        """Return a graph to which steps can be added without changing this one."""
        other = Graph()
        vars(other).update({name: each.copy() for name, each in vars(self).items()})
        return other

    def without_steps(self) -> Graph:
        """Return a graph with the same variables, to which other steps can be appended."""
        other = self.copy()
        other.ops, other._seen = [], {}
        return other

    def append(self, op: Op) -> None:
        """Add a step whose results are variables of the graph already."""
        self.ops.append(op)
        self.producer.update(dict.fromkeys(op.outputs, op))

    def variable(self, shape: Sequence[int], dtype: np.dtype) -> Var:
        self.shapes.append(tuple(map(int, shape)))
        self.dtypes.append(dtype)
        return len(self.shapes) - 1

    def constant(self, value: ArrayLike) -> Var:
        value = np.asarray(value)
        var = self.variable(value.shape, value.dtype)
        self.values[var] = value
        return var

    def size(self, var: Var) -> int:
        return prod(self.shapes[var])

    def type_of(self, var: Var) -> ArrayType:
        return ArrayType(self.shapes[var], self.dtypes[var])

    def is_real(self, var: Var) -> bool:
        return jax.dtypes.issubdtype(self.dtypes[var], np.floating)

    def made_by(self, var: Var, *names: str) -> Op | None:
        """Return the step that made a variable, if it has one of these names."""
        op = self.producer.get(var)
        return op if op is not None and op.name in names else None

    def origin(self, var: Var, *names: str) -> Var | None:
        """Return x if a variable is f(g(...(x))) for the steps of these names, outermost first."""
        if not names:
            return var
        op = self.made_by(var, names[0])
        return None if op is None else self.origin(op.inputs[0], *names[1:])

    def emit(self, op: Op, types: Sequence[ArrayType]) -> tuple[Var, ...]:
        """Add a step whose results have these types, unless the graph has it already."""
        key = (op.signature, op.inputs)
        if key in self._seen:
            return self._seen[key]
        outputs = self._seen[key] = tuple(self.variable(*each) for each in types)
        op = replace(op, outputs=outputs)
        self.producer.update(dict.fromkeys(outputs, op))
        # A mark may be given another value later, and numpy cannot hold random keys.
        foldable = op.name != "mark" and all(isinstance(dtype, np.dtype) for _, dtype in types)
        if foldable and all(var in self.values for var in op.inputs):
            results = op.on_host([self.values[var] for var in op.inputs])
            for var, result in zip(outputs, results, strict=True):
                self.values[var] = host.conform(result, *self.type_of(var))
        else:
            self.ops.append(op)
            if not self.varying.isdisjoint(op.inputs):
                self.varying.update(outputs)
        return outputs

    def elementwise(self, name: str, function: Callable[..., jax.Array], *inputs: Var) -> Var:
        """Add a broadcasting function whose result has the dtype of its last input."""
        shape = np.broadcast_shapes(*(self.shapes[var] for var in inputs))
        dtype = self.dtypes[inputs[-1]]
        return self.emit(Op(name, function, {}, inputs), [ArrayType(shape, dtype)])[0]

    def needed(self, outputs: Iterable[Var], inputs: Iterable[Var] = ()) -> list[Op]:
        """Return the steps that lead to the outputs, going no further back than the inputs."""
        return needed(self.ops, outputs, inputs)

    def history(self, outputs: Iterable[Var]) -> list[Op]:
        """Return the steps that lead to the outputs, those that constant folding removed too."""
        return needed(list(dict.fromkeys(self.producer.values())), outputs)

    def known_zeros(self, var: Var) -> np.ndarray:
        """Return elements that are 0 at all parameter values, as those of a masked row are."""
        found = np.zeros((), bool)
        if var in self.values:
            found = host.compact(self.values[var]) == 0
        elif op := self.made_by(var, "mul"):
            found = self.known_zeros(op.inputs[0]) | self.known_zeros(op.inputs[1])
        elif (op := self.made_by(var, "select_n")) and op.inputs[0] in self.values:
            cases = [self.known_zeros(case) for case in op.inputs[1:]]
            found = np.choose(self.values[op.inputs[0]].astype(int), cases)
        elif op := self.made_by(var, "broadcast_in_dim", "neg", "reshape", "squeeze", "transpose"):
            found = self.known_zeros(op.inputs[0])
            found = found if op.name == "neg" else op.on_host([found])[0]
        return np.broadcast_to(found, self.shapes[var])

    def reached(self, sources: Iterable[Var]) -> set[Var]:
        """Return every variable that depends on one of the sources."""
        found = set(sources)
        for op in self.ops:
            if not found.isdisjoint(op.inputs):
                found.update(op.outputs)
        return found


def needed(ops: Sequence[Op], outputs: Iterable[Var], inputs: Iterable[Var] = ()) -> list[Op]:
    """Drop the steps that the outputs do not use."""
    given = set(inputs)
    live, kept = set(outputs) - given, []
    for op in reversed(ops):
        if not live.isdisjoint(op.outputs):
            kept.append(op)
            live.update(var for var in op.inputs if var not in given)
    return kept[::-1]
