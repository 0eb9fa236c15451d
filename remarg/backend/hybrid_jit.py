"""Run a JAX function with its control flow in Python and only its heavy steps compiled.

XLA takes about 10 ms for each fused step, however small its arrays, and an adaptive integrator
has hundreds of small steps round a few heavy ones. So outside any JAX transformation the traced
program is interpreted in numpy, and only the parts marked by `kernel` are compiled.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxpr_as_fun
from jax.sharding import get_abstract_mesh, use_abstract_mesh

from remarg.backend import processes
from remarg.errors import RemargError
from remarg.ir import host, jaxprs, primitives
from remarg.ir.pytree import is_traced

_KERNEL = "remarg_kernel"
_RETYPING = ("broadcast_in_dim", "convert_element_type")
_SMALL = 5000  # elements; numpy runs a kernel's steps on fewer about as fast as XLA would
_COPIED = 500_000  # elements; a longer vector is dear to copy from numpy into each kernel
COMPILER_OPTIONS = {"xla_cpu_prefer_vector_width": 512}  # a fifth faster where the CPU has it
_ON_ONE_CORE = {"xla_cpu_parallel_codegen_split_count": 1}  # the others are tracing or compiling
_PLANS, _KERNELS = 256, 1024
_DEVICE: ContextVar[Any] = ContextVar("the device of the plan being traced", default=None)
Step = tuple[Callable[..., Any], Sequence[int], int | Sequence[int]]


def require_float64() -> None:
    if jax.dtypes.canonicalize_dtype(float) != np.float64:
        raise RemargError(
            "remarg needs float64, which has been turned off since it was imported. Call "
            "jax.config.update('jax_enable_x64', True)."
        )


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function as heavy: worth compiling even where its caller is not."""

    def marked(*args: Any) -> Any:
        return function(*args)

    marked.__name__ = _KERNEL
    return jax.jit(marked)


def early_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a kernel that is not differentiated, so that it can compile while the rest is traced."""

    def run(*args: Any) -> Any:
        if (device := _DEVICE.get()) is None:
            return kernel(function)(*args)
        closed, results = jax.make_jaxpr(kernel(function), return_shape=True)(*args)
        for eqn in filter(_is_marked, jaxprs.parts(closed)[0].eqns):
            if not _is_light(eqn):
                _compile(_Keyed(eqn, range(len(eqn.outvars)), device))
        outputs = jaxpr_as_fun(closed)(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(results), outputs)

    return run


@contextmanager
def _planning_for(device: Any) -> Iterator[None]:
    token = _DEVICE.set(device)
    try:
        yield
    finally:
        _DEVICE.reset(token)


def _equations(eqn: Any) -> list[Any]:
    return [eqn, *jaxprs.equations_in(eqn.params)]


def _is_marked(eqn: Any) -> bool:
    return eqn.params.get("name") == _KERNEL


def _is_light(eqn: Any) -> bool:
    """Tell whether numpy has every step, and all are small but for one that makes a vector."""
    steps = [e for e in _equations(eqn) if jaxprs.inlined(e) is None]
    large = [var.aval for e in steps for var in e.outvars if var.aval.size > _SMALL]
    few = not large or (len(large) == 1 == large[0].ndim and large[0].size < _COPIED)
    return few and all(host.version(primitives.name_of(e), e.params) for e in steps)


class _Keyed:
    """An equation, equal to any other that would compile to the same code."""

    def __init__(self, eqn: Any, wanted: Sequence[int], device: Any) -> None:
        self.eqn, self.wanted, self.device = eqn, wanted, device
        kinds = [str(var.aval) for var in eqn.invars]
        self._key = (eqn.primitive.name, jaxprs.describe(eqn.params), *kinds, *wanted, device)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: Any) -> bool:
        return self._key == other._key


@lru_cache(_KERNELS)
def _compile(keyed: _Keyed) -> Future:
    eqn = keyed.eqn

    def apply(*values: Any) -> list[Any]:
        results = jaxprs.bind(eqn.primitive, eqn.params, values)
        return [results[i] for i in keyed.wanted]

    kinds = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in eqn.invars]
    with jax.core.eval_context(), jax.default_device(keyed.device):
        lowered = jax.jit(apply).lower(*kinds)
    return processes.in_background(lowered.compile, COMPILER_OPTIONS | _ON_ONE_CORE)


def _run(steps: Sequence[Step], slots: list[Any]) -> None:
    for function, inputs, outputs in steps:
        result = function(*[slots[i] for i in inputs])
        if isinstance(outputs, int):
            slots[outputs] = result
        else:
            for output, value in zip(outputs, result, strict=True):
                slots[output] = value


class _Plan:
    """A jaxpr as a list of Python calls on numbered slots."""

    def __init__(self, closed: Any, device: Any) -> None:
        self._device = device
        self._slots: list[Any] = []
        self._steps: list[Step] = []
        self._constant: set[int] = set()
        self._large: set[int] = set()
        self._seen: dict[Any, list[int]] = {}
        self._host_of: dict[int, int | None] = {}
        self._inputs = [self._on_device() for _ in jaxprs.parts(closed)[0].invars]
        self._outputs = self._add(closed, self._inputs)
        self._release_early()

    def __call__(self, *values: Any) -> list[Any]:
        slots = [*values, *self._slots[len(values) :]]
        _run(self._steps, slots)
        return [slots[i] for i in self._outputs]

    def _slot(self, value: Any = None) -> int:
        self._slots.append(value)
        if value is not None:
            self._constant.add(len(self._slots) - 1)
        return len(self._slots) - 1

    def _literal(self, value: np.ndarray) -> int:
        key = (value.dtype, value.shape, value.tobytes())
        if key not in self._seen:
            self._seen[key] = [self._slot(value)]
        return self._seen[key][0]

    def _on_device(self) -> int:
        """Return a slot that may hold a JAX array, which kernels then take without a copy."""
        slot = self._slot()
        self._host_of[slot] = None
        return slot

    def _on_host(self, slot: int) -> int:
        if self._host_of.get(slot, slot) is None:
            self._host_of[slot] = self._slot()
            self._steps.append((np.asarray, [slot], len(self._slots) - 1))
        return self._host_of.get(slot) or slot

    def _add(self, closed: Any, inputs: Sequence[int], wanted: Any = None) -> list[Any]:
        jaxpr, constvars, values = jaxprs.parts(closed)
        names = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(constvars, values, strict=True):
            names[var] = self._slot(np.asarray(value, var.aval.dtype))

        def read(var: Any) -> Any:
            literal = isinstance(var, Literal)
            return self._literal(np.asarray(var.val, var.aval.dtype)) if literal else names.get(var)

        equations, live = jaxprs.live(jaxpr, wanted)
        for eqn in equations:
            used = [i for i, var in enumerate(eqn.outvars) if var in live]
            outputs = self._equation(eqn, list(map(read, eqn.invars)), used)
            names.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, eqn: Any, inputs: list[int], used: list[int]) -> list[Any]:
        name, body = primitives.name_of(eqn), jaxprs.inlined(eqn)
        if body is not None and (not _is_marked(eqn) or _is_light(eqn)):
            return self._add(body, inputs, used)
        if name == "cond" and inputs[0] in self._constant:
            return self._add(eqn.params["branches"][self._slots[inputs[0]]], inputs[1:], used)
        if function := host.version(name, eqn.params):
            kinds = [(var.aval.shape, var.aval.dtype) for var in (eqn.invars + eqn.outvars)[:2]]
            if function is np.asarray or (name in _RETYPING and kinds[0] == kinds[1]):
                return inputs
            key = (name, repr(eqn.params), *inputs)
            if key not in self._seen:
                self._seen[key] = self._on_numpy(eqn, function, list(map(self._on_host, inputs)))
            return self._seen[key]
        outputs = [self._on_device() for _ in eqn.outvars]
        if name in ("while", "scan") and any(map(_is_marked, _equations(eqn))):
            loop = self._while(eqn.params) if name == "while" else self._scan(eqn.params)
            self._steps.append((loop, inputs, outputs))
        elif name == "cond":
            branches = [_Plan(branch, self._device) for branch in eqn.params["branches"]]
            self._steps.append((lambda i, *a: branches[int(i)](*a), inputs, outputs))
        else:
            compiled = _compile(_Keyed(eqn, used, self._device))
            self._steps.append(
                (lambda *a: compiled.result()(*a), inputs, [outputs[i] for i in used])
            )
        return outputs

    def _on_numpy(self, eqn: Any, function: Callable[..., Any], inputs: list[int]) -> list[int]:
        several = eqn.primitive.multiple_results
        if self._constant.issuperset(inputs) and not several:
            return [self._slot(function(*(self._slots[i] for i in inputs)))]
        outputs = [self._slot() for _ in eqn.outvars]
        self._steps.append((function, inputs, outputs if several else outputs[0]))
        self._large.update(outputs if eqn.outvars[0].aval.size > _SMALL else ())
        return outputs

    def _release_early(self) -> None:
        """Drop each large temporary after its last use, so that its memory is used again."""
        later = set(self._outputs)
        steps: list[Step] = []
        for step in reversed(self._steps):
            for slot in self._large.intersection(step[1]) - later:
                steps.append((type(None), (), slot))
            later.update(step[1])
            steps.append(step)
        self._steps = steps[::-1]

    def _while(self, params: dict[str, Any]) -> Callable[..., Any]:
        test, body = (_Plan(params[key], self._device) for key in ("cond_jaxpr", "body_jaxpr"))
        middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def loop(*values: Any) -> Sequence[Any]:
            carry: Sequence[Any] = values[end:]
            while test(*values[:middle], *carry)[0]:
                carry = body(*values[middle:end], *carry)
            return carry

        return loop

    def _scan(self, params: dict[str, Any]) -> Callable[..., Any]:
        body, (fixed, carried) = _Plan(params["jaxpr"], self._device), jaxprs.scan_counts(params)
        way = -1 if params["reverse"] else 1

        def loop(*values: Any) -> Sequence[Any]:
            carry, rows = list(values[fixed:][:carried]), []
            xs = list(map(np.asarray, values[fixed + carried :]))
            for t in range(params["length"])[::way]:
                results = body(*values[:fixed], *carry, *(x[t] for x in xs))
                carry = results[:carried]
                rows.append(results[carried:])
            return [*carry, *map(np.stack, zip(*rows[::way], strict=True))]

        return loop


@lru_cache(_PLANS)
def _plan(function: Any, tree: Any, kinds: tuple[Any, ...], device: Any) -> tuple[_Plan, Any]:
    arguments = tree.unflatten([jax.ShapeDtypeStruct(*kind) for kind in kinds])
    # Backward passes set the mesh, and would miss JAX's caches if it were not set already.
    with processes.uncollected(), use_abstract_mesh(get_abstract_mesh()), _planning_for(device):
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
        return _Plan(jaxpr, device), jax.tree.structure(results)


def hybrid_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `jax.jit`, but quicker to start. Results are numpy or JAX arrays, on `device`."""
    whole = jax.jit(function)

    @wraps(function)
    def run(*args: Any, device: Any = None) -> Any:
        require_float64()
        leaves, tree = jax.tree.flatten(args)
        if is_traced(leaves):
            return whole(*args)
        leaves = [leaf if hasattr(leaf, "dtype") else np.asarray(leaf) for leaf in leaves]
        kinds = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        with jax.core.eval_context(), np.errstate(all="ignore"):
            plan, results = _plan(function, tree, kinds, device or jax.local_devices()[0])
            return results.unflatten(plan(*leaves))

    return run
