"""What differs between JAX versions, and the identity of a nested jaxpr."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any
from uuid import uuid4

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

_CALLS = {"jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint", "eval_jaxpr"}
_DERIVATIVE_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
_HIGHEST_DERIVATIVE = 3  # the gradient of Laplace's approximation differentiates a Hessian
_STIRLING = 0.833333333333333e-01  # the first coefficient of the series in JAX's `betaln`


def parts(jaxpr: Any) -> tuple[Any, list[Any], list[Any]]:
    """Return the open jaxpr, the variables of its constants, and their values."""
    values = list(getattr(jaxpr, "consts", ()))
    opened = getattr(jaxpr, "jaxpr", jaxpr)
    return opened, list(opened.constvars), values


def called(name: str, params: dict[str, Any]) -> Any | None:
    """Return the body of an equation that does nothing but call it."""
    return params.get("jaxpr", params.get("call_jaxpr")) if name in _CALLS else None


def inlined(eqn: Any) -> Any | None:
    """Return the body that can replace an equation once nothing more is differentiated."""
    return called(eqn.primitive.name, eqn.params) or eqn.params.get("call_jaxpr")


def bind(primitive: Any, params: dict[str, Any], values: Sequence[Any]) -> list[Any]:
    """Apply an equation's primitive to other values."""
    result = primitive.bind(*values, **primitive.get_bind_params(params))
    return list(result) if primitive.multiple_results else [result]


def live(jaxpr: Any, wanted: Sequence[int] | None = None) -> tuple[list[Any], set[Any]]:
    """Return the equations and the variables that some or all of the outputs use."""
    outputs = jaxpr.outvars if wanted is None else [jaxpr.outvars[i] for i in wanted]
    used, kept = {var for var in outputs if not isinstance(var, Literal)}, []
    for eqn in reversed(jaxpr.eqns):
        if not used.isdisjoint(eqn.outvars):
            kept.append(eqn)
            used.update(var for var in eqn.invars if not isinstance(var, Literal))
    return kept[::-1], used


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """Return how many of a scan's inputs are constants and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def library_function(params: dict[str, Any]) -> str | None:
    """Return the name of the JAX function behind a custom derivative, if it is JAX's own."""
    info = parts(params["call_jaxpr"])[0].debug_info
    inside = "/jax/_src/" in (info.func_src_info or "").replace("\\", "/")
    return info.func_name if inside else None


def is_one_hot(params: dict[str, Any]) -> bool:
    """Tell whether a call is `jax.nn.one_hot`."""
    return params.get("name") == "_one_hot"


def wrong_numerators(equations: Sequence[Any]) -> set[Any]:
    """Return the quotients whose numerator should be 1, in the `betaln` of jax 0.10.

    Its series for log Γ(b) - log Γ(a + b) is in x = 1 / (1 + h), with h = a / b (DiDonato and
    Morris, 1992), but it computes h / (1 + h) twice. That leaves up to 1e-6 in each row of a
    negative binomial or beta-binomial outcome.
    """
    literals = (v.val for eqn in equations for v in eqn.invars if isinstance(v, Literal))
    if not any(np.ndim(value) == 0 and value == _STIRLING for value in literals):
        return set()
    sums = {eqn.outvars[0]: eqn.invars for eqn in equations if eqn.primitive.name == "add"}
    seen, found = set[Any](), set[Any]()
    for eqn in equations:
        if eqn.primitive.name == "div" and not any(isinstance(v, Literal) for v in eqn.invars):
            h, below = eqn.invars
            if any(addend is h for addend in sums.get(below, ())):
                found.update(eqn.outvars if h in seen else ())
                seen.add(h)
    return found


def nested(value: Any) -> list[Any]:
    """Return the jaxprs among an equation's parameters."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [j for item in value for j in nested(item)] if isinstance(value, tuple | list) else []


def equations_in(params: dict[str, Any]) -> Iterator[Any]:
    """Yield the equations of the nested jaxprs, at any depth."""
    for jaxpr in nested(params):
        for eqn in parts(jaxpr)[0].eqns:
            yield eqn
            yield from equations_in(eqn.params)


def uses(params: dict[str, Any], names: set[str]) -> bool:
    """Tell whether a nested jaxpr holds one of the named primitives, at any depth."""
    return any(eqn.primitive.name in names for eqn in equations_in(params))


def _has_own_rule(eqn: Any) -> bool:
    """Tell whether an equation has a derivative rule that is not JAX's or remarg's."""
    if _DERIVATIVE_RULES.isdisjoint(eqn.params):
        return False
    source = (parts(eqn.params["call_jaxpr"])[0].debug_info.func_src_info or "").replace("\\", "/")
    fixed = (
        "/jax/_src/",
        "/jax/experimental/ode.py",
        "/numpyro/distributions/",
        "/remarg/program/",
    )
    return not any(place in source for place in fixed)


def describe_rules(eqn: Any, order: int = _HIGHEST_DERIVATIVE) -> str:
    """Return text that is equal for two equations only if their custom derivatives are.

    A rule is a Python function, so it is described by the program that it traces to.
    """
    texts = []
    for inner in filter(_has_own_rule, [eqn, *equations_in(eqn.params)]) if order else ():
        try:
            derivative = _traced_derivative(inner)
        except Exception:  # a rule that cannot be compared is unlike any other
            return uuid4().hex
        texts.append(describe(derivative))
        texts += [describe_rules(step, order - 1) for step in parts(derivative)[0].eqns]
    return "".join(texts)


def _traced_derivative(eqn: Any) -> Any:
    real = [
        i for i, var in enumerate(eqn.invars) if jax.dtypes.issubdtype(var.aval.dtype, np.inexact)
    ]
    moved = [i for i in real if i >= eqn.params["num_consts"]]

    def derivative(*values: Any) -> Any:
        def apply(some: dict[int, Any]) -> list[Any]:
            results = bind(
                eqn.primitive, eqn.params, [some.get(*pair) for pair in enumerate(values)]
            )
            return [a for a in results if jax.dtypes.issubdtype(a.dtype, np.inexact)]

        results, pull = jax.vjp(apply, {i: values[i] for i in moved})
        return results, pull(results)

    kinds = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in eqn.invars]
    return jax.make_jaxpr(derivative)(*kinds)


def describe(value: Any) -> str:
    """Return text that is equal for two equation parameters only if they compute alike."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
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


def _describe_jaxpr(closed: Any) -> str:
    jaxpr, constvars, values = parts(closed)
    numbers: dict[Any, int] = {}

    def name(var: Any) -> str:
        if isinstance(var, Literal):
            return describe(var.val)
        return f"{numbers.setdefault(var, len(numbers))}:{var.aval}"

    lines = [describe(values), *map(name, [*constvars, *jaxpr.invars])]
    for eqn in jaxpr.eqns:
        lines += [eqn.primitive.name, describe(eqn.params), *map(name, eqn.invars + eqn.outvars)]
    return hashlib.sha256("|".join([*lines, *map(name, jaxpr.outvars)]).encode()).hexdigest()
