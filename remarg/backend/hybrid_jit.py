"""Run a JAX function with its control flow in Python and only its heavy steps compiled.

XLA takes about 10 ms for each fused step, however small its arrays, and an adaptive integrator
has hundreds of small steps round a few heavy ones. `hybrid_jit` takes a function, as `jax.jit`
does. Outside any JAX transformation the function that it returns interprets the traced program in
numpy, and compiles only what `kernel` has marked and what numpy cannot do. On an
accelerator it compiles the whole, so that the data stay there.
"""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import lru_cache, wraps
from math import prod
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxpr_as_fun
from jax.sharding import get_abstract_mesh, use_abstract_mesh

from remarg.backend import processes
from remarg.backend.devices import devices_for, is_accelerator
from remarg.errors import RemargError
from remarg.ir import host, jaxprs, primitives
from remarg.ir.jaxprs import type_of
from remarg.ir.pytree import is_traced
from remarg.ir.types import AnyArray, ArrayType, Params

_KERNEL = "remarg_kernel"
_RETYPING = ("broadcast_in_dim", "convert_element_type")  # these do nothing if the type is kept
_SMALL = 5000  # elements; numpy runs a kernel's steps on fewer about as fast as XLA would
_COPIED = 500_000  # elements; a longer vector is dear to copy from numpy into each kernel
_ON_ONE_CORE = {"xla_cpu_parallel_codegen_split_count": 1}  # the others are tracing or compiling
_PROGRAMS, _KERNELS = 256, 1024  # how many traced programs and compiled kernels are kept for reuse
_DEVICE: ContextVar[Any] = ContextVar("the device of the program being traced", default=None)
# A function, the slots of its arguments, and the slot or slots of its results.
type _Call = tuple[Callable[..., Any], Sequence[int], int | Sequence[int]]


def require_float64() -> None:
    if jax.dtypes.canonicalize_dtype(float) != np.float64:
        raise RemargError(
            "remarg needs float64, which has been turned off since it was imported. Call "
            "jax.config.update('jax_enable_x64', True)."
        )


def kernel[T](function: Callable[..., T]) -> Callable[..., T]:
    """Mark a function as heavy: worth compiling even where its caller is not."""

    def marked(*args: object) -> T:
        return function(*args)

    marked.__name__ = _KERNEL
    return jax.jit(marked)


def early_kernel[T](function: Callable[..., T]) -> Callable[..., T]:
    """Mark a kernel that is not differentiated, so that it can compile while the rest is traced."""

    def run(*args: object) -> T:
        if (device := _DEVICE.get()) is None:
            return kernel(function)(*args)
        closed, results = jax.make_jaxpr(kernel(function), return_shape=True)(*args)
        for eqn in filter(_is_heavy, closed.eqns):
            _compile(_Kernel.of(eqn, range(len(eqn.outvars)), device))
        outputs = jaxpr_as_fun(closed)(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(results), outputs)

    return run


def _is_marked(eqn: JaxprEqn) -> bool:
    return eqn.params.get("name") == _KERNEL


def _is_heavy(eqn: JaxprEqn) -> bool:
    """Tell whether an equation is a marked kernel that is worth compiling.

    It is not if numpy has every step, and all are small but for one that makes a vector.
    """
    if not _is_marked(eqn):
        return False
    steps = [step for step in jaxprs.with_nested(eqn) if jaxprs.inlined(step) is None]
    shapes = [type_of(var).shape for step in steps for var in step.outvars]
    large = [shape for shape in shapes if prod(shape) > _SMALL]
    few = not large or (len(large) == 1 == len(large[0]) and prod(large[0]) < _COPIED)
    return not (few and all(host.version(primitives.name_of(e), e.params) for e in steps))


@dataclass(frozen=True)
class _Kernel:
    """An equation and its used results, equal to any other that would compile to the same code."""

    eqn: JaxprEqn = field(compare=False)
    used: tuple[int, ...]
    device: Any
    text: str

    @classmethod
    def of(cls, eqn: JaxprEqn, used: Sequence[int], device: Any) -> _Kernel:
        text = jaxprs.describe([eqn.primitive.name, eqn.params, [str(v.aval) for v in eqn.invars]])
        return cls(eqn, tuple(used), device, text)


@lru_cache(_KERNELS)
def _compile(job: _Kernel) -> Future[jax.stages.Compiled]:
    """Start to compile a kernel on another thread."""

    def apply(*values: jax.Array) -> list[jax.Array]:
        results = jaxprs.bind(job.eqn.primitive, job.eqn.params, values)
        return [results[i] for i in job.used]

    with jax.core.eval_context(), jax.default_device(job.device):
        lowered = jax.jit(apply).lower(*jaxprs.placeholders(job.eqn))
    return processes.in_background(lowered.compile, processes.COMPILER_OPTIONS | _ON_ONE_CORE)


class _Program:
    """A jaxpr as a list of Python calls, which read and write numbered slots.

    The first slots hold the inputs. A slot that has a value before any call is a constant.
    """

    def __init__(self, closed: Jaxpr, device: Any) -> None:
        self._device = device
        self._slots: list[Any] = []
        self._calls: list[_Call] = []
        self._large: set[int] = set()  # numpy's temporaries that are worth freeing early
        # The slots of each scalar, step and copy to numpy so far, so that none is made twice.
        self._seen: dict[Hashable, list[int]] = {}
        self._on_device: set[int] = set()  # these may hold JAX arrays, which kernels need not copy
        self._outputs = self._add(closed, self._device_slots(len(closed.invars)))
        self._free_early()

    def __call__(self, *values: AnyArray) -> list[AnyArray]:
        slots = [*values, *self._slots[len(values) :]]
        for function, inputs, outputs in self._calls:
            result = function(*[slots[i] for i in inputs])
            if isinstance(outputs, int):
                slots[outputs] = result
            else:
                for output, value in zip(outputs, result, strict=True):
                    slots[output] = value
        return [slots[i] for i in self._outputs]

    def _slot(self, value: np.ndarray | None = None) -> int:
        self._slots.append(value)
        return len(self._slots) - 1

    def _constant(self, value: AnyArray, array_type: ArrayType) -> int:
        value = np.asarray(value, array_type.dtype)
        if value.ndim:
            return self._slot(value)
        if (key := (value.dtype, value.tobytes())) not in self._seen:
            self._seen[key] = [self._slot(value)]
        return self._seen[key][0]

    def _device_slots(self, count: int) -> list[int]:
        slots = [self._slot() for _ in range(count)]
        self._on_device.update(slots)
        return slots

    def _on_host(self, slot: int) -> int:
        """Return a slot that holds the same value as a numpy array."""
        if slot in self._on_device and slot not in self._seen:
            self._seen[slot] = [self._slot()]
            self._calls.append((np.asarray, [slot], self._seen[slot][0]))
        return self._seen.get(slot, [slot])[0]

    def _add(self, body: Jaxpr, slots: list[int], used: list[int] | None = None) -> list[int]:
        return jaxprs.interpret(body, slots, self._constant, self._equation, used)

    def _equation(self, eqn: JaxprEqn, inputs: list[int], used: list[int]) -> list[int]:
        """Add the calls for an equation, and return the slots of the results that are used."""
        name, params, body = primitives.name_of(eqn), eqn.params, jaxprs.inlined(eqn)
        if body is not None and not _is_heavy(eqn):
            return self._add(body, inputs, used)
        if name == "cond" and (which := self._slots[inputs[0]]) is not None:
            return self._add(params["branches"][which], inputs[1:], used)
        if function := host.version(name, params):
            same = name in _RETYPING and type_of(eqn.invars[0]) == type_of(eqn.outvars[0])
            if function is np.asarray or same:
                return inputs
            key = (name, repr(params), *inputs)
            if key not in self._seen:
                self._seen[key] = self._in_numpy(eqn, function, list(map(self._on_host, inputs)))
            return [self._seen[key][i] for i in used]
        outputs = self._device_slots(len(eqn.outvars))
        kept = [outputs[i] for i in used]
        if name in ("while", "scan") and any(map(_is_marked, jaxprs.equations_in(params))):
            loop = self._while(params) if name == "while" else self._scan(params)
            self._calls.append((loop, inputs, outputs))
        elif name == "cond":
            branches = [_Program(branch, self._device) for branch in params["branches"]]
            self._calls.append((lambda i, *a: branches[int(i)](*a), inputs, outputs))
        else:
            compiled = _compile(_Kernel.of(eqn, used, self._device))
            self._calls.append((lambda *a: compiled.result()(*a), inputs, kept))
        return kept

    def _in_numpy(self, eqn: JaxprEqn, function: Callable, inputs: list[int]) -> list[int]:
        several, known = eqn.primitive.multiple_results, [self._slots[i] for i in inputs]
        if not several and all(value is not None for value in known):
            return [self._slot(function(*known))]
        outputs = [self._slot() for _ in eqn.outvars]
        self._calls.append((function, inputs, outputs if several else outputs[0]))
        self._large.update(outputs if prod(type_of(eqn.outvars[0]).shape) > _SMALL else ())
        return outputs

    def _free_early(self) -> None:
        """Drop each large temporary after its last use, so that its memory is used again."""
        later, calls = set(self._outputs), list[_Call]()
        for function, inputs, outputs in reversed(self._calls):
            calls += [(lambda: None, (), slot) for slot in self._large.intersection(inputs) - later]
            calls.append((function, inputs, outputs))
            later.update(inputs)
        self._calls = calls[::-1]

    def _while(self, params: Params) -> Callable[..., list[AnyArray]]:
        test, body = (_Program(params[key], self._device) for key in ("cond_jaxpr", "body_jaxpr"))

        def loop(*values: AnyArray) -> list[AnyArray]:
            of_test, of_body, carry = jaxprs.while_inputs(params, list(values))
            while test(*of_test, *carry)[0]:
                carry = body(*of_body, *carry)
            return carry

        return loop

    def _scan(self, params: Params) -> Callable[..., list[AnyArray]]:
        body, way = _Program(params["jaxpr"], self._device), -1 if params["reverse"] else 1

        def loop(*values: AnyArray) -> list[AnyArray]:
            constants, carry, xs = jaxprs.scan_inputs(params, list(values))
            xs, rows = list(map(np.asarray, xs)), []
            for t in range(params["length"])[::way]:
                results = body(*constants, *carry, *(x[t] for x in xs))
                carry = results[: len(carry)]
                rows.append(results[len(carry) :])
            return [*carry, *map(np.stack, zip(*rows[::way], strict=True))]

        return loop


@lru_cache(_PROGRAMS)
def _translate(function: Callable, tree: Any, types: tuple, device: Any) -> tuple[_Program, Any]:
    """Trace a function on leaves of these types; return its program and its results' structure.

    This sets `_DEVICE`, so call it in a context of its own.
    """
    _DEVICE.set(device)
    arguments = tree.unflatten([jax.ShapeDtypeStruct(*each) for each in types])
    # Backward passes set the mesh, and would miss JAX's caches if it were not set already.
    with processes.garbage_collector_paused(), use_abstract_mesh(get_abstract_mesh()):
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
        return _Program(jaxpr, device), jax.tree.structure(results)


def hybrid_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `jax.jit`, but quicker to start. Results are numpy or JAX arrays, on `device`."""
    whole = jax.jit(function)

    @wraps(function)
    def run(*args: object, device: Any = None) -> Any:
        require_float64()
        leaves, tree = jax.tree.flatten(args)
        if is_traced(leaves):
            return whole(*args)
        leaves = [leaf if hasattr(leaf, "dtype") else np.asarray(leaf) for leaf in leaves]
        device = device or devices_for(leaves)[0]
        if is_accelerator(device):
            with jax.core.eval_context(), jax.default_device(device):
                return whole(*jax.tree.unflatten(tree, leaves))
        types = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        with jax.core.eval_context(), np.errstate(all="ignore"):
            program, results = copy_context().run(_translate, function, tree, types, device)
            return results.unflatten(program(*leaves))

    return run
