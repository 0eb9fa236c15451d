"""Adding up an array's elements by their owners.

`Summation.of` looks at the owners once, and picks the quickest way to sum any array of their shape.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.backend import runs, unrolled
from remarg.ir.pytree import record, static


@record
class Summation:
    """Sums by owner: along the other axes if `axis` numbers the owners, or else by scattering.

    Attributes
    ----------
    counted
        Which elements have an owner, or None if all have.
    """

    size: int = static()
    axis: int | None = static()
    owner: np.ndarray | None
    counted: np.ndarray | None

    @classmethod
    def of(cls, owner: np.ndarray, size: int) -> Summation:
        absent = owner < 0
        counted = ~absent if absent.any() else None
        for axis in range(owner.ndim):
            along = np.arange(size).reshape([-1] + [1] * (owner.ndim - axis - 1))
            if owner.shape[axis] == size and np.all((owner == along) | absent):
                return cls(size, axis, None, counted)
        return cls(size, None, runs.dealt(owner.ravel(), size), counted)

    def kept(self, values: Array) -> Array:
        return values if self.counted is None else jnp.where(self.counted, values, 0)

    def __call__(self, values: Array) -> Array:
        values = self.kept(values)
        if self.owner is not None:
            size = self.size * runs.copies(values.size, self.size)
            sums = jax.ops.segment_sum(values.ravel(), self.owner, size, mode="promise_in_bounds")
            return unrolled.total(sums.reshape(-1, self.size))
        return unrolled.total(jnp.moveaxis(values, self.axis or 0, -1).reshape(-1, self.size))
