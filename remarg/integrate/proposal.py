"""The importance points for the smaller factors of a crossed design, and their weights.

A point is x = mode + root z, for the `Gaussian` of `outer_laplace.py`. Each coordinate of z is a
cubic in a standard normal e, which comes from a Sobol sequence, with its negative after it:

    z = a + e + k (e² - 1) + c e³.

If the log density has a third derivative t along that coordinate, its mean is a = t / 2 and its
quantiles are those of k = t / 6, by the Cornish-Fisher expansion. The term in c keeps the cubic
increasing, and the tails wider than the integrand's. Any such points give the right integral: the
shape only makes their weights more alike, by ten times or more where the data are sparse.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri

from remarg.backend.hybrid_jit import kernel
from remarg.integrate import sobol
from remarg.integrate.bordered import Points
from remarg.integrate.integrator import Flag, Task
from remarg.integrate.outer_laplace import Gaussian, OuterLaplace
from remarg.integrate.sobol import REPLICATES
from remarg.ir.pytree import record
from remarg.ir.types import AnyArray

BITS = 11  # of a point's number within its replicate
MOST_POINTS = 2 * REPLICATES * 2**BITS
_MOST_SKEW = 0.3  # of k; the expansion holds only for a small one
_CUBIC_PER_SKEW = 2  # c over k². Above 1/3 the cubic increases, and 2 did best in trials.
# A common c adds 42 d c² to the variance of the log weights in d coordinates. So these are values
# of c √d: where the vector k is much longer than `_SKEWED`; for one coordinate in any case; and
# for one coordinate whose prior may have heavy tails. The last two fall as d grows.
_SKEWED_TAIL, _SKEWED, _LEAST_TAIL, _HEAVY_TAIL = 0.03, 0.5, 0.015, 0.15


class Cubic(NamedTuple):
    """The coefficients a, k and c, by coordinate and block."""

    shift: Array
    skew: Array
    tail: Array

    @classmethod
    def of(cls, mean: Array, effects: AnyArray, heavy_tails: bool) -> Cubic:
        """Return the cubics for a law with this mean, in sds from its mode."""
        skew = _MOST_SKEW * jnp.tanh(jnp.nan_to_num(mean) / 3 / _MOST_SKEW)
        length = jnp.sqrt(jnp.sum(skew**2, axis=0))
        least = _HEAVY_TAIL / effects**0.25 if heavy_tails else _LEAST_TAIL / effects
        common = (least + _SKEWED_TAIL * length / jnp.hypot(length, _SKEWED)) / jnp.sqrt(effects)
        return cls(3 * skew, skew, _CUBIC_PER_SKEW * skew**2 + common)

    def __call__(self, e: Array) -> tuple[Array, Array]:
        """Return z, and the log of its density."""
        z = self.shift + e + self.skew * (e * e - 1) + self.tail * e**3
        slope = 1 + 2 * self.skew * e + 3 * self.tail * e * e
        return z, -(e * e + np.log(2 * np.pi)) / 2 - jnp.log(slope)


@record
class Proposal:
    """Numbered points, and the task whose integrand they weigh.

    Attributes
    ----------
    generators, shift
        As `sobol.uniforms` takes them. Each block has a shift of its own.
    interleaved
        Whether the points take the replicates in turn. If not, they exhaust one before the next,
        which is more accurate but cannot tell its own error.
    central
        Whether every point is the mode, with the Gaussian's density, as in Laplace's method.
    inner_start
        Where the next integrator's search for its modes begins, or None.
    """

    task: Task
    laplace: OuterLaplace
    gaussian: Gaussian
    cubic: Cubic
    generators: AnyArray
    shift: AnyArray
    interleaved: Flag
    central: Flag
    inner_start: Array | None

    def point(self, k: Array, counts: Array | bool = True) -> tuple[Points, Array]:
        """Return the k-th point, and the log of its density but for the root's volume.

        A block may have a `k` of its own. One for which `counts` is false gets its mode.
        """
        replicate, number = divmod(k >> 1, 2**BITS)
        k = jnp.where(self.interleaved, k, 2 * (number * REPLICATES + replicate) + (k & 1))
        k = jnp.broadcast_to(k, len(self.shift))
        uniforms = jax.vmap(sobol.uniforms, (None, 0, None, 0), 1)
        normal = ndtri(uniforms(self.generators, k, REPLICATES, self.shift)) * (1 - 2 * (k & 1))
        z, log_density = self.cubic(normal)
        moved, filled = jnp.where(self.central, False, counts), self.laplace.design.vacant.T == 0
        log_density = jnp.where(moved, log_density, -np.log(2 * np.pi) / 2)
        x = self.gaussian.mode + self.gaussian.colour(jnp.where(moved & filled, z, 0))
        return self.laplace.by_factor(x), jnp.sum(jnp.where(filled, log_density, 0), axis=0)

    def below(self, k: Array, counts: Array | bool = True) -> tuple[Task, Array]:
        """Return the inner task at the k-th point, and the rest of that point's log weight."""

        def outer(k: Array, counts: Array) -> tuple[Points, Array]:
            x, log_density = self.point(k, counts)
            return x, self.task.integrand.log_density((x,)) - log_density

        x, rest = kernel(outer)(k, counts)
        return replace(self.task.below(x), start=self.inner_start), rest

    def log_weight(self, k: Array, counts: Array | bool = True) -> tuple[Array, Array]:
        """Return the log of the k-th point's weight, and the error of its inner integrals."""
        below, rest = self.below(k, counts)
        inner = below.integrate()
        return rest + self.task.lift(inner.value), self.task.lift(inner.error)
