"""The integrator for a few continuous coordinates: product rules, refined to a tolerance.

It places Gauss-Hermite nodes or a trapezoid lattice on each unit's integrand, and adds nodes until
every unit's estimated error is small enough. docs/methods.md has the formulas.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.backend import unrolled
from remarg.integrate import blocks
from remarg.integrate.blocks import Block
from remarg.integrate.continuous import PLACED, Continuous
from remarg.integrate.extent import ModesAndExtent
from remarg.integrate.integrator import Task, pick, rounding
from remarg.integrate.node_sums import Summed, sum_nodes
from remarg.integrate.passes import is_tiny, lanes
from remarg.integrate.product import HERMITE_SIZES, Product, hermite_rows
from remarg.integrate.rule import Use
from remarg.ir.pytree import record

# Nodes along each coordinate of the unverified lattices. Below the second size, a search does
# better with Gauss-Hermite.
_LATTICE_SIZES, _SEARCH_FROM = (7, 9, 11, 13, 17, 23, 31, 43, 61), 17
_MOST_CHEAP_NODES = 30_000  # in all; a verified rule seldom takes more
# By the number of coordinates: the nodes along each at the first refined level, and their growth.
_REFINED_SIZES = {1: (33, 2.0), 2: (25, 1.5), 3: (15, 1.3)}
_REFINED_DEPTHS = (20.0, 32.0, 48.0, 72.0, 110.0)
_HARD = 1.5  # times the usual unit's nodes; a second pass for fewer would not repay its set-up
_DEAR = 10**8  # evaluations of a row, which take as long as that second pass does to compile


class ProductSettings(NamedTuple):
    """One product rule or, if it is to be verified, the least from which to refine.

    Attributes
    ----------
    lattice, nodes
        A trapezoid lattice, or else Gauss-Hermite, with this many nodes along each coordinate.
    depth
        A lattice reaches at least this far down the log integrand.
    """

    verify: Any
    lattice: Any = False
    nodes: Any = 0
    depth: Any = 0.0


class _Attempt(NamedTuple):
    """The next grid to try, and what the last one gave."""

    going: Array
    lattice: Array
    size: Array
    ends: Array
    value: Array
    error: Array
    moments: Array
    last: Any


@record
class Quadrature(Continuous):
    """Product rules: Gauss-Hermite while it promises to converge, and otherwise the lattice."""

    def candidates(self, use: Use) -> Sequence[ProductSettings]:
        # Each lattice reaches as far down the log integrand as its spacing is accurate.
        lattices = [
            ProductSettings(False, True, n, min(5.5 + 0.45 * n, 25.0))
            for n in _LATTICE_SIZES
            if n ** min(self.dim, 4) < _MOST_CHEAP_NODES
        ]
        if use is not Use.SEARCH:  # only a lattice can be shifted, as a draw needs
            return [*lattices, ProductSettings(True, True)]
        hermite = [ProductSettings(False, False, n) for n in HERMITE_SIZES[(self.dim == 1) : 5]]
        return [*hermite, *(s for s in lattices if s.nodes >= _SEARCH_FROM), ProductSettings(True)]

    def refined(self, level: int) -> ProductSettings:
        first, growth = _REFINED_SIZES[min(self.joint_dim, 3)]
        return ProductSettings(True, True, int(first * growth**level), _REFINED_DEPTHS[level])

    def nodes(self, task: Task) -> Product:
        return self.adapt(task).grid

    def depth(self, task: Task) -> Array:
        return jnp.maximum(task.settings.depth, super().depth(task))

    @property
    def _most(self) -> int:
        return int(self.budget ** (1 / self.dim) + 1e-9)

    def _lattice(self, found: ModesAndExtent, depth: Array) -> tuple[Array, Array]:
        """Return the ends and the stretch: evenly spaced for a Gaussian, less so for long tails."""
        sds = unrolled.diagonal(found.peak.root)
        reach = jnp.maximum(found.reach, self.dim * found.far / sds)
        gaussian = jnp.sqrt(2 * depth)
        unit = jnp.minimum(1, jnp.minimum(*reach) / gaussian)
        stretch = unit * (2.5 + 10 * jnp.minimum(1, unit * gaussian / jnp.maximum(*reach)) ** 4)
        z = reach * (1 if self.dim == 1 else 1.08) / stretch
        return np.array([-1, 1])[:, None, None] * jnp.log(z + jnp.sqrt(1 + z * z)), stretch

    def adapt(self, task: Task) -> Summed:
        settings = task.settings
        # A lattice on a line takes its extent from probes, and so needs the mode only roughly.
        tolerance = pick(settings.verify & (self.dim == 1), 0.03, PLACED)
        found = self.find_extent(task, settings.lattice | settings.verify, tolerance)
        peak = found.peak
        ends, stretch = self._lattice(found, self.depth(task))
        grid = Product(peak.centre, peak.root, settings.nodes, None, None, ends, stretch)
        if settings.verify is False:
            if not settings.lattice:
                grid = replace(grid, table=hermite_rows(settings.nodes), ends=None, stretch=None)
            result = sum_nodes(task, grid)
            value, last = result.value, result.last
            error = jnp.where(value < jnp.inf, result.error, jnp.inf)
        else:
            grid, value, error, last = self._refine(task, found, grid)
        value = jnp.where(peak.height > -jnp.inf, value, -jnp.inf)
        return Summed(grid, value, error, peak.centre, last, peak.log_volume)

    def _filling(self, task: Task, guess: Array) -> Array:
        """Round a guess at a lattice's size, which errs on the safe side, to fill whole passes."""
        if is_tiny(task):
            return jnp.where(guess <= 1.28 * blocks.width(task), blocks.width(task), guess)
        step = lanes(task) if self.dim == 1 else 1
        return guess if step == 1 else step * jnp.ceil((jnp.floor(guess) - 2) / step)

    def _first(
        self, task: Task, found: ModesAndExtent, grid: Product, alive: Array
    ) -> tuple[Any, ...]:
        """Choose the first rule, and the least lattice that resolves every known peak."""
        settings, span = task.settings, grid.ends[1] - grid.ends[0]
        digits = jnp.maximum(-jnp.log(task.tol) / 14, 0.5)
        smooth = unrolled.largest(span * jnp.maximum(2.3 * grid.stretch * digits**0.5, 13 * digits))
        resolved = unrolled.largest(span) * found.far / found.narrow
        usual = jnp.sum(jnp.where(alive, smooth, 0)) / jnp.sum(alive) if task.spare else 0
        hard = task.given_up(alive & (jnp.maximum(smooth, resolved) > _HARD * usual))
        alive &= ~hard
        smooth, least = (2 + jnp.max(jnp.where(alive, count, 9)) for count in (smooth, resolved))
        least = jnp.maximum(self._filling(task, smooth), least)
        least = jnp.clip(jnp.maximum(least, settings.nodes), 9, self._most).astype(int)
        reach = unrolled.largest(jnp.maximum(*found.reach))
        gentle = (reach < 1.7 * jnp.sqrt(2 * self.depth(task))) & (found.far == 0)
        # With one coordinate, a checked lattice costs no more than two Gauss-Hermite rules.
        lattice = settings.lattice | (
            settings.verify & (self.dim == 1 or ~jnp.all(gentle | ~alive))
        )
        hermite = jnp.where(task.rule.tol < 1e-5, 9, 5)
        size = pick(settings.verify, jnp.where(lattice, least, hermite), settings.nodes)
        return lattice, size, least, (resolved <= self._most) & ~hard

    def _refine(
        self, task: Task, found: ModesAndExtent, base: Product
    ) -> tuple[Product, Array, Array, Block]:
        alive = jnp.isfinite(found.peak.height)
        target = task.tol + rounding(found.peak.height)
        lattice, size, least, resolvable = self._first(task, found, base, alive)
        sizes = np.array([n for n in HERMITE_SIZES if n <= self._most])

        def grid_of(state: _Attempt) -> Product:
            rule = {"size": state.size, "lattice": state.lattice, "ends": state.ends}
            return replace(
                base,
                **rule,
                table=None if lattice is True else hermite_rows(state.size),
                checked=True,
            )

        def attempt(state: _Attempt) -> _Attempt:
            if lattice is True:  # for good, so XLA may drop all that concerns Gauss-Hermite
                state = state._replace(lattice=jnp.array(True))
            grid = grid_of(state)
            result = sum_nodes(task, grid)
            spacing, beyond = grid.errors(result.statistics)
            # NaN nodes were dropped. The jump that this leaves measures the mass beside them.
            spacing = jnp.where(result.broken, spacing * 4 / grid.step[0], spacing)
            moments = jnp.concatenate([result.value[None], grid.moments(result.statistics)])
            gap = 10 * unrolled.largest(jnp.abs(moments - state.moments))
            error = jnp.where(state.lattice, spacing + unrolled.total(beyond[0] + beyond[1]), gap)
            failing = alive & resolvable & ~(error <= target)
            worst = jnp.max(jnp.where(failing, error / target, 0))
            # The error falls exponentially with the node count, which tells how many are needed.
            growth = 1.1 * jnp.log(target / 2) / jnp.log(jnp.minimum(spacing, 0.5))
            growth = jnp.clip(jnp.max(jnp.where(failing, growth, 0)), 1.2, 3)
            finer = jnp.minimum(jnp.ceil(state.size * growth), self._most).astype(int)
            short = failing & state.lattice & (beyond > target / (4 * self.dim))
            ends = jnp.where(short, 1.25 * state.ends, state.ends)
            left = jnp.sum(sizes > state.size)
            untested = jnp.all(state.moments[0] == jnp.inf)
            hermite = ~state.lattice & (left > 0) & (untested | (worst < 20.0**left))
            following = jnp.min(jnp.where(sizes > state.size, sizes, sizes[-1]))
            size = jnp.where(state.lattice, finer, jnp.where(hermite, following, least))
            going = (
                task.settings.verify & jnp.any(failing) & (~state.lattice | (finer > state.size))
            )
            dear = (size > _HARD * state.size) | (size**self.dim * task.rows > _DEAR)
            going &= ~(dear & ~(untested & ~state.lattice) & jnp.any(task.given_up(failing)))
            error = pick(task.settings.verify, jnp.where(resolvable, error, jnp.inf), 0.0)
            return _Attempt(
                going,
                jnp.where(going, ~hermite, state.lattice),
                jnp.where(going, size, state.size),
                jnp.where(going, ends, state.ends),
                result.value,
                jnp.where(alive, error + result.error, 0),
                moments,
                result.last,
            )

        zeros = jnp.zeros(self.size)
        unknown = jnp.full((1 + 2 * self.dim, self.size), jnp.inf)
        state = _Attempt(
            jnp.array(True), jnp.asarray(lattice), size, base.ends, zeros, zeros, unknown, None
        )
        state = state._replace(last=blocks.blank(task, grid_of(state)))
        state = lax.while_loop(lambda state: state.going, attempt, state)
        return grid_of(state), state.value, state.error, state.last

    def shift(self, grid: Product, luck: Array) -> Product:
        return replace(grid, ends=grid.ends + (luck - 0.5) * grid.step)
