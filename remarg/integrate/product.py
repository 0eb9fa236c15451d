"""Product rules about a mode: Gauss-Hermite, and the trapezoid rule on a sinh-stretched lattice.

A `Product` gives each node's point and weight, and the statistics from which the rule's error is
estimated. docs/methods.md has the formulas.
"""

from functools import cache
from itertools import combinations
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.special import roots_hermitenorm

from remarg.backend import unrolled
from remarg.integrate.discrete import digits
from remarg.ir.pytree import record, static
from remarg.ir.types import AnyArray

HERMITE_SIZES = (3, 5, 7, 9, 13, 19, 27)  # past these, a lattice does better
# Just short of the lattice's highest frequency, where an error cannot hide in its phase.
_PHASES = 0.875 * np.pi * np.arange(16)
_WAVES = np.array([np.cos(_PHASES), np.sin(_PHASES)])


@cache
def hermite_table(size: int, width: int | None = None) -> np.ndarray:
    """Return rows of nodes and of weights for ∫ f(z) dz, exact if f is a polynomial times φ."""
    nodes, weights = roots_hermitenorm(size)
    return np.pad([nodes, weights * np.exp(nodes**2 / 2)], [(0, 0), (0, (width or size) - size)])


def hermite_rows(size: int | Array) -> AnyArray:
    """Look up one of the standard tables, by a size that may be traced."""
    width = HERMITE_SIZES[-1]
    tables = np.stack([hermite_table(n, width) for n in HERMITE_SIZES])
    if isinstance(size, int):
        return hermite_table(size)
    return jnp.asarray(tables)[sum((size > n).astype(int) for n in HERMITE_SIZES[:-1])]


def _parities(dim: int) -> np.ndarray:
    """Return the sets of axes whose alternating sums compare a lattice with its sublattices."""
    sets = {axes for k in (1, 2, dim) for axes in combinations(range(dim), k)}
    return np.array([[axis in axes for axis in range(dim)] for axes in sorted(sets)], dtype=int)


@record
class Product:
    """`size` nodes along each axis z of x = centre + root z.

    They come from `table`, or, on a lattice, are z = stretch sinh(t) for t evenly spaced between
    the two `ends`.
    """

    centre: Array
    root: Array
    size: int | Array
    table: AnyArray | None
    lattice: Any = None
    ends: Any = None
    stretch: Any = None
    checked: bool = static(default=False)

    @property
    def count(self) -> int | Array:
        return self.size ** len(self.centre)

    @property
    def step(self) -> Array:
        return (self.ends[1] - self.ends[0]) / (self.size - 1)

    def _digits(self, k: Array) -> Array:
        return digits(k, [jnp.asarray(self.size)] * len(self.centre))

    def _tabled(self, index: Array) -> Array:
        return jnp.asarray(self.table).at[:, index].get(mode="clip")

    def node(self, k: Array) -> tuple[Array, Array]:
        index = self._digits(k)[:, None]

        def placed(z: Array, weight: Array) -> tuple[Array, Array]:
            weight = unrolled.over_first(jnp.multiply, weight)
            if self.ends is not None:
                weight = jnp.broadcast_to(weight, self.centre.shape[1:])
            return self.centre + unrolled.times(self.root, z), weight

        def on_lattice() -> tuple[Array, Array]:
            step, half = self.step, self.stretch / 2
            grown = jnp.exp(self.ends[0] + step * index)
            shrunk = 1 / (grown + 1e-300)  # XLA would turn 1 / exp into a second exp
            return placed(half * (grown - shrunk), half * step * (grown + shrunk))

        def from_table() -> tuple[Array, Array]:
            return placed(*self._tabled(index))

        if self.ends is None or self.table is None:
            return from_table() if self.ends is None else on_lattice()
        return lax.cond(self.lattice, on_lattice, from_table)

    def statistics(self, k: Array) -> Array:
        """Return what `errors` reads: waves, the two ends and alternating signs.

        On Gauss-Hermite nodes the waves give way to z and z², scaled so that an error in their
        means compares with one in the log sum.
        """
        if not self.checked:
            return jnp.zeros(0)
        index = self._digits(k)
        waves = jnp.asarray(_WAVES).at[:, index & 15].get(mode="clip").ravel()
        if self.table is not None:
            z = self._tabled(index)[0]
            waves = jnp.where(self.lattice, waves, jnp.concatenate([z / 3, z * z / 10]))
        signs = 1 - 2 * (unrolled.total(_parities(len(index)).T * index[:, None]) & 1)
        return jnp.concatenate([waves, index == 0, index == self.size - 1, signs])

    def moments(self, statistics: Array) -> Array:
        """Return the scaled first and second moments from a Gauss-Hermite sweep."""
        return statistics[: 2 * len(self.centre)]

    def errors(self, statistics: Array) -> tuple[Array, Array]:
        """Return a lattice's error from its spacing, and the mass beyond each of its ends.

        The trapezoid rule's error is the integrand's spectrum at twice the highest frequency that
        the lattice can see. The spectrum near that highest frequency bounds it, even for a kink.
        """
        q = len(self.centre)
        waves, faces = statistics[: 4 * q].reshape(2, 2, q, -1)
        amplitude = unrolled.largest(jnp.sqrt(waves[0] ** 2 + waves[1] ** 2))
        spacing = 2 * jnp.maximum(amplitude, unrolled.largest(jnp.abs(statistics[4 * q :])))
        return spacing, faces / jnp.minimum(self.step, 1)
