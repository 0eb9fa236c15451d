"""Names for the types that pass between the folders. Nothing here computes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

# An array that is numpy's outside a JAX transformation, and may be a tracer inside one.
type AnyArray = jax.Array | np.ndarray
# A number that is either fixed in the compiled code or one of its arguments.
type Scalar = jax.Array | np.ndarray | float
# Arrays by site, such as the parameters on their constrained scale.
type Values = Mapping[str, AnyArray]
# The lengths of an array's axes.
type Shape = tuple[int, ...]
# The parameters of a JAX primitive, such as the axes of a sum.
type Params = dict[str, Any]


class ArrayType(NamedTuple):
    """A shape and a dtype. For random keys the dtype is JAX's own, and not an `np.dtype`."""

    shape: Shape
    dtype: np.dtype
