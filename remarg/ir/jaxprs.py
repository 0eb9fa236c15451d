"""Reading jaxprs, so that no other module depends on how JAX lays them out.

A jaxpr is JAX's record of a traced function: a list of equations, each applying one primitive. The
functions here take a jaxpr or an equation, and run it on values of any kind (`interpret`), find the
jaxprs nested in it, or return text that identifies what it computes (`describe`).
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from uuid import uuid4

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var, jaxprs_in_params

from remarg.ir.types import AnyArray, ArrayType, Params

_CALLS = {"jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint", "eval_jaxpr"}
_DERIVATIVE_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
# A custom derivative that is defined in one of these places is always the same for one function.
_LIBRARIES = ("/jax/_src/", "/jax/experimental/ode.py", "/numpyro/distributions/", "/remarg/ir/")
_HIGHEST_DERIVATIVE = 3  # the gradient of Laplace's approximation differentiates a Hessian


def type_of(var: Var | Literal) -> ArrayType:
    aval: Any = var.aval  # JAX declares a base class, which has neither attribute
    return ArrayType(aval.shape, aval.dtype)


def placeholders(eqn: JaxprEqn) -> list[jax.ShapeDtypeStruct]:
    """Return abstract inputs on which to trace an equation again."""
    return [jax.ShapeDtypeStruct(*type_of(var)) for var in eqn.invars]


def called(eqn: JaxprEqn) -> Jaxpr | None:
    """Return the body of an equation that does nothing but call it."""
    body = eqn.params.get("jaxpr", eqn.params.get("call_jaxpr"))
    return body if eqn.primitive.name in _CALLS else None


def inlined(eqn: JaxprEqn) -> Jaxpr | None:
    """Return the body that can replace an equation once nothing more is differentiated."""
    return called(eqn) or eqn.params.get("call_jaxpr")


def bind(primitive: Primitive, params: Params, values: Sequence[AnyArray]) -> list[jax.Array]:
    """Apply an equation's primitive to other values."""
    result = primitive.bind(*values, **primitive.get_bind_params(params))
    return list(result) if primitive.multiple_results else [result]


def live(jaxpr: Jaxpr, outputs: Sequence[Var | Literal]) -> list[tuple[JaxprEqn, list[int]]]:
    """Return the equations that the outputs need, each with the positions of its used results."""
    needed, kept = {var for var in outputs if isinstance(var, Var)}, []
    for eqn in reversed(jaxpr.eqns):
        if used := [i for i, var in enumerate(eqn.outvars) if var in needed]:
            kept.append((eqn, used))
            needed.update(var for var in eqn.invars if isinstance(var, Var))
    return kept[::-1]


def interpret[T](
    jaxpr: Jaxpr,
    inputs: Sequence[T],
    constant: Callable[[AnyArray, ArrayType], T],
    equation: Callable[[JaxprEqn, list[T], list[int]], Sequence[T]],
    wanted: Sequence[int] | None = None,
) -> list[T]:
    """Run a jaxpr on values of any kind, and return the outputs at the `wanted` positions, or all.

    `constant` turns an array that the jaxpr holds into such a value. `equation` takes an equation,
    its inputs and the positions of the results that are used, and returns those results.
    """
    outputs = jaxpr.outvars if wanted is None else [jaxpr.outvars[i] for i in wanted]
    held = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))
    values = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Var | Literal) -> T:
        if isinstance(var, Literal):
            return constant(var.val, type_of(var))
        if var not in values:
            values[var] = constant(held[var], type_of(var))
        return values[var]

    for eqn, used in live(jaxpr, outputs):
        results = equation(eqn, list(map(read, eqn.invars)), used)
        values.update(zip([eqn.outvars[i] for i in used], results, strict=True))
    return list(map(read, outputs))


def scan_inputs[T](params: Params, inputs: list[T]) -> tuple[list[T], list[T], list[T]]:
    """Split a scan's inputs into constants, the first carry, and the arrays that it runs along."""
    fixed, carried, _ = map(len, params["ft_in"].unpack())
    return inputs[:fixed], inputs[fixed : fixed + carried], inputs[fixed + carried :]


def while_inputs[T](params: Params, inputs: list[T]) -> tuple[list[T], list[T], list[T]]:
    """Split a loop's inputs into the constants of its test and of its body, and the first carry."""
    middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return inputs[:middle], inputs[middle:end], inputs[end:]


def _source(params: Params) -> str:
    """Return where a function with a custom derivative is defined."""
    return (params["call_jaxpr"].debug_info.func_src_info or "").replace("\\", "/")


def library_function(params: Params) -> str | None:
    """Return the name of the JAX function behind a custom derivative, if it is JAX's own."""
    name = params["call_jaxpr"].debug_info.func_name
    return name if "/jax/_src/" in _source(params) else None


def is_one_hot(params: Params) -> bool:
    """Tell whether a call is `jax.nn.one_hot`."""
    return params.get("name") == "_one_hot"


def equations_in(params: Params) -> Iterator[JaxprEqn]:
    """Yield the equations of the jaxprs among an equation's parameters, at any depth."""
    for jaxpr in jaxprs_in_params(params):
        for eqn in jaxpr.eqns:
            yield from with_nested(eqn)


def with_nested(eqn: JaxprEqn) -> list[JaxprEqn]:
    return [eqn, *equations_in(eqn.params)]


def uses(params: Params, names: set[str]) -> bool:
    """Tell whether a nested jaxpr holds one of the named primitives, at any depth."""
    return any(eqn.primitive.name in names for eqn in equations_in(params))


def _has_own_rule(eqn: JaxprEqn) -> bool:
    """Tell whether an equation has a derivative rule that the user wrote."""
    custom = not _DERIVATIVE_RULES.isdisjoint(eqn.params)
    return custom and not any(place in _source(eqn.params) for place in _LIBRARIES)


def describe_rules(eqn: JaxprEqn, order: int = _HIGHEST_DERIVATIVE) -> str:
    """Return text that is equal for two equations only if their custom derivatives are.

    A rule is a Python function, so it is described by the program that it traces to.
    """
    texts = []
    for inner in filter(_has_own_rule, with_nested(eqn)) if order else ():
        try:
            derivative = _traced_derivative(inner)
        except Exception:  # a rule that cannot be compared is unlike any other
            return uuid4().hex
        texts.append(describe(derivative))
        texts += [describe_rules(step, order - 1) for step in derivative.eqns]
    return "".join(texts)


def _traced_derivative(eqn: JaxprEqn) -> Jaxpr:
    """Trace an equation's results and their pull-back to the real inputs that it differentiates."""

    def is_real(array: jax.Array) -> bool:
        return jax.dtypes.issubdtype(array.dtype, np.inexact)

    def derivative(*values: jax.Array) -> object:
        def apply(some: dict[int, jax.Array]) -> list[jax.Array]:
            inputs = [some.get(i, value) for i, value in enumerate(values)]
            return list(filter(is_real, bind(eqn.primitive, eqn.params, inputs)))

        own = range(eqn.params["num_consts"], len(values))
        results, pull_back = jax.vjp(apply, {i: values[i] for i in own if is_real(values[i])})
        return results, pull_back(results)

    return jax.make_jaxpr(derivative)(*placeholders(eqn))


def describe(value: object) -> str:
    """Return text that is equal for two equation parameters only if they compute alike."""
    if isinstance(value, Jaxpr):
        return _describe_jaxpr(value)
    if isinstance(value, dict):
        return repr([(k, describe(v)) for k, v in value.items() if k not in _DERIVATIVE_RULES])
    if isinstance(value, tuple | list):
        return f"({','.join(map(describe, value))})"
    if isinstance(value, jax.core.Tracer):
        return uuid4().hex  # its value is unknown
    if isinstance(value, jax.Array) and not isinstance(value.dtype, np.dtype):
        return describe(jax.random.key_data(value))
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        return f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"
    return repr(value)


def _describe_jaxpr(jaxpr: Jaxpr) -> str:
    """Hash a jaxpr, with its variables numbered in the order of their first appearance."""
    numbers = dict[Var, int]()

    def name(var: Var | Literal) -> str:
        if isinstance(var, Literal):
            return describe(var.val)
        return f"{numbers.setdefault(var, len(numbers))}:{var.aval}"

    lines = [describe(jaxpr.consts), *map(name, [*jaxpr.constvars, *jaxpr.invars])]
    for eqn in jaxpr.eqns:
        lines += [eqn.primitive.name, describe(eqn.params), *map(name, eqn.invars + eqn.outvars)]
    return hashlib.sha256("|".join([*lines, *map(name, jaxpr.outvars)]).encode()).hexdigest()
