"""Immutable records that pass through JAX transformations.

`record` turns a class into one. `is_traced` and `form` take any pytree, and tell whether its values
can be read and which compiled code it needs.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any, dataclass_transform

import jax


def static(**options: Any) -> Any:
    """Declare a field that belongs to the compiled code, not to its arguments."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def record[T](cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a JAX pytree."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def is_traced(tree: object) -> bool:
    """Tell whether any leaf is a tracer, whose value cannot be read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def form(tree: object) -> Hashable:
    """Return a key that is equal for pytrees on which a function compiles to the same code."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(getattr(leaf, "shape", ()) for leaf in leaves)
