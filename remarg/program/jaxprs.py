"""What differs between JAX versions, and the identity of a nested jaxpr."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

_CALLS = {"jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint", "eval_jaxpr"}
_DERIVATIVE_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}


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


def nested(value: Any) -> list[Any]:
    """Return the jaxprs among an equation's parameters."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [j for item in value for j in nested(item)] if isinstance(value, tuple | list) else []


def uses(params: dict[str, Any], names: set[str]) -> bool:
    """Tell whether a nested jaxpr holds one of the named primitives, at any depth."""
    return any(
        eqn.primitive.name in names or uses(eqn.params, names)
        for jaxpr in nested(params)
        for eqn in parts(jaxpr)[0].eqns
    )


def describe(value: Any) -> str:
    """Return text that is equal for two equation parameters only if they compute alike."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return _describe_jaxpr(value)
    if isinstance(value, dict):
        return repr([(k, describe(v)) for k, v in value.items() if k not in _DERIVATIVE_RULES])
    if isinstance(value, tuple | list):
        return f"({','.join(map(describe, value))})"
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
