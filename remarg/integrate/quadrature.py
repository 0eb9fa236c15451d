"""The integrator for a few continuous coordinates: product rules about each unit's mode.

It offers Gauss-Hermite rules and trapezoid lattices of fixed sizes, and a verified rule that
`refinement` enlarges until every unit meets the tolerance. docs/methods.md has the formulas.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.backend import unrolled
from remarg.integrate.continuous import NEAR_MODE, Continuous
from remarg.integrate.extent import ModesAndExtent
from remarg.integrate.integrator import Flag, Task, pick
from remarg.integrate.node_sums import Summed, sum_nodes
from remarg.integrate.product import HERMITE_SIZES, Product, hermite_rows
from remarg.integrate.refinement import refine
from remarg.integrate.rule import Use
from remarg.ir.pytree import record

_LATTICE_SIZES = (7, 9, 11, 13, 17, 23, 31, 43, 61)  # nodes along each coordinate, unverified
_LEAST_SEARCH_LATTICE = 17  # with fewer nodes, a search does better on Gauss-Hermite
_MOST_CHEAP_NODES = 30_000  # in all; a verified rule seldom takes more
# An unverified lattice reaches as far down the log integrand as its spacing is accurate.
_LEAST_DEPTH, _DEPTH_PER_NODE, _MOST_DEPTH = 5.5, 0.45, 25.0
# By the number of coordinates: the nodes along each at the first refined level, and their growth.
_REFINED_SIZES = {1: (33, 2.0), 2: (25, 1.5), 3: (15, 1.3)}
_REFINED_DEPTHS = (20.0, 32.0, 48.0, 72.0, 110.0)
# The stretch c in z = c sinh(t): small for long tails, and so large for a Gaussian that the nodes
# are nearly even.
_LONG_TAIL_STRETCH, _GAUSSIAN_STRETCH = 2.5, 12.5
_OFF_AXIS = 1.08  # widens a lattice of several coordinates, whose probes follow only the axes
_ROUGHLY_NEAR_MODE = 0.03  # serves for `NEAR_MODE` where probes set a lattice's two ends


class ProductSettings(NamedTuple):
    """One product rule or, if it is to be verified, the least from which to refine.

    Attributes
    ----------
    lattice, nodes
        A trapezoid lattice, or else Gauss-Hermite, with this many nodes along each coordinate.
    depth
        A lattice reaches at least this far down the log integrand.
    """

    verify: Flag
    lattice: Flag = False
    nodes: int = 0
    depth: float = 0.0


@record
class Quadrature(Continuous):
    """Product rules: Gauss-Hermite while it promises to converge, and otherwise the lattice."""

    def candidates(self, use: Use) -> Sequence[ProductSettings]:
        lattices = [
            ProductSettings(False, True, n, min(_LEAST_DEPTH + _DEPTH_PER_NODE * n, _MOST_DEPTH))
            for n in _LATTICE_SIZES
            if n ** min(self.dim, 4) < _MOST_CHEAP_NODES
        ]
        if use is not Use.SEARCH:  # only a lattice can be shifted, as a draw needs
            return [*lattices, ProductSettings(True, True)]
        # In one dimension three nodes save too little to be worth a try.
        hermite = [ProductSettings(False, False, n) for n in HERMITE_SIZES[(self.dim == 1) : 5]]
        larger = [settings for settings in lattices if settings.nodes >= _LEAST_SEARCH_LATTICE]
        return [*hermite, *larger, ProductSettings(True)]

    def refined(self, level: int) -> ProductSettings:
        first, growth = _REFINED_SIZES[min(self.joint_dim, 3)]
        return ProductSettings(True, True, int(first * growth**level), _REFINED_DEPTHS[level])

    def nodes(self, task: Task) -> Product:
        return self.adapt(task).grid

    def depth(self, task: Task) -> Array:
        return jnp.maximum(task.settings.depth, super().depth(task))

    def _lattice(self, found: ModesAndExtent, depth: Array) -> tuple[Array, Array]:
        """Return each unit's two ends in t, and its stretch."""
        sds = unrolled.diagonal(found.peak.root)
        reach = jnp.maximum(found.reach, self.dim * found.farthest / sds)
        gaussian_reach = jnp.sqrt(2 * depth)
        # Where one side falls off sooner than a Gaussian, that side sets the unit of length.
        unit = jnp.minimum(1, jnp.minimum(*reach) / gaussian_reach)
        likeness = jnp.minimum(1, unit * gaussian_reach / jnp.maximum(*reach)) ** 4
        stretch = unit * (_LONG_TAIL_STRETCH + (_GAUSSIAN_STRETCH - _LONG_TAIL_STRETCH) * likeness)
        z = reach * (1 if self.dim == 1 else _OFF_AXIS) / stretch
        arcsinh = jnp.log(z + jnp.sqrt(1 + z * z))
        return arcsinh * np.array([-1, 1])[:, None, None], stretch

    def adapt(self, task: Task) -> Summed:
        settings, depth = task.settings, self.depth(task)
        tolerance = pick(settings.verify & (self.dim == 1), _ROUGHLY_NEAR_MODE, NEAR_MODE)
        found = self.find_extent(task, settings.lattice | settings.verify, tolerance)
        peak = found.peak
        ends, stretch = self._lattice(found, depth)
        grid = Product(peak.centre, peak.root, settings.nodes, None, None, ends, stretch)
        if settings.verify is False:
            if not settings.lattice:
                grid = replace(grid, table=hermite_rows(settings.nodes), ends=None, stretch=None)
            result = sum_nodes(task, grid)
            value, last = result.value, result.last
            error = jnp.where(value < jnp.inf, result.error, jnp.inf)
        else:
            grid, value, error, last = refine(task, found, grid, depth)
        value = jnp.where(peak.height > -jnp.inf, value, -jnp.inf)
        return Summed(grid, value, error, peak.centre, last, peak.log_volume)

    def shift(self, grid: Product, uniform: Array) -> Product:
        return replace(grid, ends=grid.ends + (uniform - 0.5) * grid.step)
