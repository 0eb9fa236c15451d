"""Names for the kinds of array that pass between the layers."""

from collections.abc import Mapping
from typing import TypeAlias

import jax
import numpy as np

# An array that is numpy's outside a JAX transformation, and may be a tracer inside one.
AnyArray: TypeAlias = jax.Array | np.ndarray
# A number that is either fixed in the compiled code or one of its arguments.
Scalar: TypeAlias = jax.Array | np.ndarray | float
# Arrays by site, such as the parameters on their constrained scale.
Values: TypeAlias = Mapping[str, AnyArray]
