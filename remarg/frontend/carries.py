"""Let the carry of a numpyro `scan` start in a narrower type than its body returns.

JAX requires one type throughout. A model written for float32 starts a state as int32, and under
float64 its draws are int64; and under funsor a scalar may start the states of a whole plate.
`MatchedCarries` is a handler that promotes the first carry, which changes no value.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

from remarg.frontend.origins import Message


class _Narrow(Exception):
    """The body returned a wider carry than it took. `types` has one that holds both."""

    def __init__(self, types: Any) -> None:
        self.types = types


def _common(old: jax.Array, new: jax.Array) -> jax.ShapeDtypeStruct:
    shape = jnp.broadcast_shapes(jnp.shape(old), jnp.shape(new))
    return jax.ShapeDtypeStruct(shape, jnp.result_type(old, new))


def _has_type(value: jax.Array, wanted: jax.ShapeDtypeStruct) -> bool:
    return (jnp.shape(value), jnp.result_type(value)) == (wanted.shape, wanted.dtype)


def _converted(value: jax.Array, wanted: jax.ShapeDtypeStruct) -> jax.Array:
    if _has_type(value, wanted):
        return value
    return jnp.broadcast_to(jnp.asarray(value, wanted.dtype), wanted.shape)


def _indexable(source: Mapping | Callable) -> Mapping | Callable:
    """Convert the series that a handler gives to a scan, which indexes them by a traced step."""
    if callable(source):
        return source
    return {name: jnp.asarray(a) if isinstance(a, np.ndarray) else a for name, a in source.items()}


def _matched(scan: Callable, body: Callable, first: Any, *args: Any, **kwargs: Any) -> Any:
    def checked(carry: Any, x: Any) -> tuple[Any, Any]:
        after, y = body(carry, x)
        if len({jax.tree.structure(after), jax.tree.structure(carry)}) > 1:
            return after, y  # JAX explains this mistake
        types = jax.tree.map(_common, carry, after)
        if not jax.tree.all(jax.tree.map(_has_type, carry, types)):
            raise _Narrow(types)
        return jax.tree.map(_converted, after, types), y

    kwargs["substitute_stack"] = [(how, _indexable(s)) for how, s in kwargs["substitute_stack"]]
    ranks = [jnp.ndim(leaf) for leaf in jax.tree.leaves(first)]
    while True:
        try:
            return scan(checked, first, *args, **kwargs)
        except _Narrow as narrow:
            now = [jnp.ndim(leaf) for leaf in jax.tree.leaves(first)]
            wanted = [leaf.ndim for leaf in jax.tree.leaves(narrow.types)]
            if any(a < b < c for a, b, c in zip(ranks, now, wanted, strict=True)):
                return scan(body, first, *args, **kwargs)  # it gains an axis at every step
            first = jax.tree.map(_converted, first, narrow.types)


class MatchedCarries(Messenger):
    """Gives each scan's first carry the type and the shape that its body returns."""

    def process_message(self, msg: Message) -> None:
        is_scan = msg["type"] == "control_flow" and "history" in msg["kwargs"]
        if is_scan and getattr(msg["fn"], "func", None) is not _matched:
            msg["fn"] = partial(_matched, msg["fn"])
