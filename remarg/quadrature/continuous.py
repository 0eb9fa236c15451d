"""Continuous coordinates, integrated by a rule that is placed on the integrand and refined."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.program.pytree import record, static
from remarg.quadrature import blocks, curvature, small
from remarg.quadrature.blocks import Block
from remarg.quadrature.climb import START, Local, climb, dash
from remarg.quadrature.passes import is_tiny, lanes
from remarg.quadrature.probes import Peak
from remarg.quadrature.product import HERMITE_SIZES, Product, hermite_rows
from remarg.quadrature.survey import Survey, survey
from remarg.quadrature.sweep import Summed, SumStage, sweep
from remarg.quadrature.task import Effort, Integrand, Task, pick, rounding

_PLACED = 1e-3  # the squared distance from the mode, in sds, that is near enough to place a rule


@record
class Continuous(SumStage):
    """What the rules for continuous coordinates share: finding where the integrand is.

    Attributes
    ----------
    concave
        Whether the log integrand is proved concave, so that there is no second mode to look for.
    """

    reverse_only: bool = static()
    concave: bool = static()

    def start(self) -> np.ndarray:
        """Return where the mode search starts if it is told nothing."""
        return np.full((self.dim, self.size), START)

    def ascend(self, task: Task, start: Array, tolerance: Any) -> Peak:
        def look(x: Array, root: Array) -> Local:
            if task.innermost and not self.reverse_only:
                value, gradient, shape = curvature.exact(task.log_density, x, False, frozen=True)
            else:
                width = small.diagonal(root)
                value, gradient, shape = curvature.differenced(
                    task.heavy(task.log_density), x, width
                )
            return Local(value, *shape.newton(gradient), shape.definite, shape.root)

        unit = jnp.broadcast_to(jnp.eye(self.dim)[..., None], (self.dim, *start.shape))

        def safely() -> tuple[Array, Array, Array]:
            centre, local, _ = climb(look, start, self.size, tolerance, unit)
            return centre, local.value, local.kept

        if self.concave and is_tiny(task) and task.start is None:
            found, arrived = dash(look, start, tolerance, unit)
            centre, height, root = lax.cond(arrived, lambda: found, safely)
        else:
            centre, height, root = safely()
        return Peak(centre, root, small.total(jnp.log(small.diagonal(root))), height)

    def depth(self, task: Task) -> Array:
        effort = task.effort
        return jnp.maximum(effort.depth, pick(effort.verify, 5 - jnp.log(task.tol), 1.0))

    def survey(self, task: Task, wanted: Any, tolerance: Any = _PLACED) -> Survey:
        start = jnp.full((self.dim, self.size), START) if task.start is None else task.start
        return survey(
            task,
            lambda x: self.ascend(task, x, tolerance),
            start,
            self.depth(task),
            wanted,
            not self.concave and task.effort.verify,
        )

    def mode(self, task: Task, peaked: Integrand) -> Array:
        tolerance = 1e-7 if task.innermost else 1e-4
        unproved = replace(self, concave=False)
        return unproved.survey(replace(task, integrand=peaked), False, tolerance).peak.centre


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

    @property
    def _most(self) -> int:
        return int(self.budget ** (1 / self.dim) + 1e-9)

    def _lattice(self, found: Survey, depth: Array) -> tuple[Array, Array]:
        """Return the ends and the stretch: evenly spaced for a Gaussian, less so for long tails."""
        sds = small.diagonal(found.peak.root)
        reach = jnp.maximum(found.reach, self.dim * found.far / sds)
        gaussian = jnp.sqrt(2 * depth)
        unit = jnp.minimum(1, jnp.minimum(*reach) / gaussian)
        stretch = unit * (2.5 + 10 * jnp.minimum(1, unit * gaussian / jnp.maximum(*reach)) ** 4)
        z = reach * (1 if self.dim == 1 else 1.08) / stretch
        return np.array([-1, 1])[:, None, None] * jnp.log(z + jnp.sqrt(1 + z * z)), stretch

    def adapt(self, task: Task) -> Summed:
        effort = task.effort
        # A lattice on a line takes its extent from probes, and so needs the mode only roughly.
        tolerance = pick(effort.verify & (self.dim == 1), 0.03, _PLACED)
        found = self.survey(task, effort.lattice | effort.verify, tolerance)
        peak = found.peak
        ends, stretch = self._lattice(found, self.depth(task))
        grid = Product(peak.centre, peak.root, effort.nodes, None, None, ends, stretch)
        if effort.verify is False:
            if not effort.lattice:
                grid = replace(grid, table=hermite_rows(effort.nodes), ends=None, stretch=None)
            result = sweep(task, grid)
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

    def _first(self, task: Task, found: Survey, grid: Product, alive: Array) -> tuple[Any, ...]:
        """Choose the first rule, and the least lattice that resolves every known peak."""
        effort, span = task.effort, grid.ends[1] - grid.ends[0]
        digits = jnp.maximum(-jnp.log(task.tol) / 14, 0.5)
        smooth = small.largest(span * jnp.maximum(2.3 * grid.stretch * digits**0.5, 13 * digits))
        resolved = small.largest(span) * found.far / found.narrow
        smooth, least = (2 + jnp.max(jnp.where(alive, count, 9)) for count in (smooth, resolved))
        least = jnp.maximum(self._filling(task, smooth), least)
        least = jnp.clip(jnp.maximum(least, effort.nodes), 9, self._most).astype(int)
        reach = small.largest(jnp.maximum(*found.reach))
        gentle = (reach < 1.7 * jnp.sqrt(2 * self.depth(task))) & (found.far == 0)
        # With one coordinate, a checked lattice costs no more than two Gauss-Hermite rules.
        lattice = effort.lattice | (effort.verify & (self.dim == 1 or ~jnp.all(gentle | ~alive)))
        hermite = jnp.where(effort.tol < 1e-5, 9, 5)
        size = pick(effort.verify, jnp.where(lattice, least, hermite), effort.nodes)
        return lattice, size, least, resolved <= self._most

    def _refine(
        self, task: Task, found: Survey, base: Product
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
            result = sweep(task, grid)
            spacing, beyond = grid.errors(result.signature)
            # NaN nodes were dropped. The jump that this leaves measures the mass beside them.
            spacing = jnp.where(result.broken, spacing * 4 / grid.step[0], spacing)
            moments = jnp.concatenate([result.value[None], grid.moments(result.signature)])
            gap = 10 * small.largest(jnp.abs(moments - state.moments))
            error = jnp.where(state.lattice, spacing + small.total(beyond[0] + beyond[1]), gap)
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
            going = task.effort.verify & jnp.any(failing) & (~state.lattice | (finer > state.size))
            error = pick(task.effort.verify, jnp.where(resolvable, error, jnp.inf), 0.0)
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


def cheap_efforts(tol: float, dim: int) -> list[Effort]:
    """Return unchecked rules in order of cost, for searches and trajectories."""
    hermite = [Effort(tol, False, False, n) for n in HERMITE_SIZES[(dim == 1) : 5]]
    return hermite + cheap_lattices(tol, dim, least=17)


def cheap_lattices(tol: float, dim: int, least: int = 7) -> list[Effort]:
    """Return unchecked lattices in order of cost, each reaching as deep as it is accurate."""
    sizes = [n for n in (7, 9, 11, 13, 17, 23, 31, 43, 61) if n >= least and n ** min(dim, 4) < 3e4]
    return [Effort(tol, False, True, n, min(5.5 + 0.45 * n, 25.0)) for n in sizes]
