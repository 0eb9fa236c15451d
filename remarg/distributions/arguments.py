"""Conversion of a distribution's arguments, so that known values can be checked.

Takes what the user gave, and returns arrays, or raises with the argument and the offending entry.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from remarg.ir.types import AnyArray

ArrayLike = jax.typing.ArrayLike | Sequence


def as_numbers(value: ArrayLike, name: str) -> AnyArray:
    """Return a numpy array where the value is known, and a JAX array where it is traced.

    Inside a trace every ``jax.numpy`` call returns a tracer, so data can be checked only for
    as long as they stay in numpy.
    """
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"`{name}` must hold numbers, but its dtype is {array.dtype}.")
    return array


def require(holds: AnyArray | np.bool_, values: AnyArray, message: str) -> None:
    """Raise `ValueError` with the first offending element, unless the condition is traced."""
    if isinstance(holds, jax.Array) or holds.all():
        return
    position = tuple(int(i) for i in np.argwhere(~np.asarray(holds))[0])
    place = f" at index {', '.join(map(str, position))}" if position else ""
    raise ValueError(f"{message}; got {np.broadcast_to(values, holds.shape)[position]}{place}.")


def common_shape(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Broadcast the shapes of named arguments, naming them if that is impossible."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"`{name}` {shape}" for name, shape in shapes.items())
        raise ValueError(f"These shapes do not broadcast together: {listed}.") from None
