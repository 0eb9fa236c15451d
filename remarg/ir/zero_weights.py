"""Derivatives in which an element of no weight adds nothing, even where its slope is infinite.

An impossible state has the log density log 0 and the posterior weight 0, and the chain rule would
multiply that weight by 1 / 0. `guard` takes a graph and changes the steps at which that can happen.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from remarg.ir.graph import Graph, Op

_SINGULAR = frozenset("div lgamma log log1p logit mul pow rsqrt sqrt xlog1py xlogy".split())  # noqa: SIM905


def _guarded(op: Op) -> Callable[..., Array]:
    def plain(*inputs: Array) -> Array:
        return op.apply(inputs)[0]

    def pull_back(inputs: tuple[Array, ...], weight: Array) -> tuple[Array, ...]:
        slopes = jax.vjp(plain, *inputs)[1](weight)
        return tuple(jnp.where(weight == 0, 0, slope) for slope in slopes)

    step = jax.custom_vjp(plain)
    step.defvjp(lambda *inputs: (plain(*inputs), inputs), pull_back)

    def guarded(*inputs: Array) -> Array:
        return step(*jnp.broadcast_arrays(*inputs))

    guarded.__name__ = f"guarded {op.signature}"
    return guarded


def guard(graph: Graph) -> None:
    """Guard the steps whose slope can be infinite. They then have only a reverse derivative."""
    for i, op in enumerate(graph.ops):
        # A product with data has a finite slope, and so has a quotient by them.
        by_data = op.name in ("mul", "div") and op.inputs[-1] in graph.values
        by_data |= op.name == "mul" and op.inputs[0] in graph.values
        if op.name in _SINGULAR and not by_data and all(map(graph.is_real, op.inputs)):
            graph.ops[i] = replace(op, how=_guarded(op))
