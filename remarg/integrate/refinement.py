"""A product rule that is enlarged until each unit's estimated error is below the tolerance.

Given where the integrands lie, this guesses the nodes that they need, sums, and repeats with more
while some unit fails. A lattice tells its own error (`Product.errors`). Gauss-Hermite is compared
with the size before it, and gives way to a lattice if it converges slowly. All units share one
size, so a few that need far more nodes than the rest are given up where the task allows that.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.backend import unrolled
from remarg.integrate import blocks
from remarg.integrate.blocks import Block
from remarg.integrate.extent import ModesAndExtent
from remarg.integrate.integrator import Flag, Task, pick, rounding
from remarg.integrate.node_sums import Sum, sum_nodes
from remarg.integrate.passes import is_tiny, lanes
from remarg.integrate.product import HERMITE_SIZES, Product, hermite_rows

# The first guess, in nodes per unit of t at a tolerance of exp(-14), about 1e-6. A Gaussian needs
# them in proportion to the stretch, and a long tail needs a fixed number.
_USUAL_DIGITS, _GAUSSIAN_DENSITY, _TAIL_DENSITY = 14, 2.3, 13
_LEAST_LATTICE = 9
_CAUTION = 1.28  # that guess is about so many times too large
_NEARLY_GAUSSIAN = 1.7  # times a Gaussian's reach; beyond it Gauss-Hermite is not tried
_TIGHT_TOL, _TIGHT_HERMITE, _LOOSE_HERMITE = 1e-5, 9, 5  # the first size, by the tolerance
_HERMITE_SAFETY = 10  # times the change between two sizes, which can both be wrong alike
_HERMITE_GAIN = 20.0  # by which each further size may be hoped to cut the error
_GROWTH_SAFETY, _LEAST_GROWTH, _MOST_GROWTH = 1.1, 1.2, 3  # of a lattice's size, in one round
_WIDENING = 1.25  # of an end that leaves too much mass beyond it
_HARD = 1.5  # times the usual unit's nodes; for fewer, a second pass would not repay its set-up
_DEAR = 10**8  # evaluations of a row, which take as long as that second pass does to compile


class _Start(NamedTuple):
    """The first rule, the least lattice to fall back on, and the units that it can resolve."""

    lattice: Flag
    size: Array
    least: Array
    resolvable: Array


class _Attempt(NamedTuple):
    """The next grid to try, and what the last one gave."""

    going: Array
    lattice: Array
    size: Array
    ends: Array
    value: Array
    error: Array
    moments: Array
    last: Block | None


def _most_nodes(task: Task) -> int:
    """Return the budget along each coordinate."""
    return int(task.integrator.budget ** (1 / task.integrator.dim) + 1e-9)


def _in_whole_passes(task: Task, guess: Array) -> Array:
    """Round a guess at a lattice's size to fill the last pass over the rows."""
    if is_tiny(task):
        return jnp.where(guess <= _CAUTION * blocks.width(task), blocks.width(task), guess)
    step = lanes(task) if task.integrator.dim == 1 else 1
    return guess if step == 1 else step * jnp.ceil((jnp.floor(guess) - 2) / step)


def _start(task: Task, found: ModesAndExtent, grid: Product, depth: Array) -> _Start:
    settings, span, most = task.settings, grid.ends[1] - grid.ends[0], _most_nodes(task)
    digits = jnp.maximum(-jnp.log(task.tol) / _USUAL_DIGITS, 0.5)
    density = jnp.maximum(_GAUSSIAN_DENSITY * grid.stretch * digits**0.5, _TAIL_DENSITY * digits)
    for_main = unrolled.largest(span * density)
    # Far out the nodes are apart in proportion to their distance, and must still hit each mode.
    for_others = unrolled.largest(span) * found.farthest / found.narrowest
    alive = jnp.isfinite(found.peak.height)
    usual = jnp.sum(jnp.where(alive, for_main, 0)) / jnp.sum(alive)
    hard = task.given_up(alive & (jnp.maximum(for_main, for_others) > _HARD * usual))
    alive &= ~hard
    main, others = (
        2 + jnp.max(jnp.where(alive, n, _LEAST_LATTICE)) for n in (for_main, for_others)
    )
    least = jnp.maximum(jnp.maximum(_in_whole_passes(task, main), others), settings.nodes)
    least = jnp.clip(least, _LEAST_LATTICE, most).astype(int)
    reach = unrolled.largest(jnp.maximum(*found.reach))
    gaussian = (reach < _NEARLY_GAUSSIAN * jnp.sqrt(2 * depth)) & (found.farthest == 0)
    # With one coordinate, a verified lattice costs no more than two Gauss-Hermite rules.
    needs_lattice = task.integrator.dim == 1 or ~jnp.all(gaussian | ~alive)
    lattice = settings.lattice | (settings.verify & needs_lattice)
    hermite = jnp.where(task.rule.tol < _TIGHT_TOL, _TIGHT_HERMITE, _LOOSE_HERMITE)
    size = pick(settings.verify, jnp.where(lattice, least, hermite), settings.nodes)
    return _Start(lattice, size, least, (for_others <= most) & ~hard)


def _next_attempt(
    task: Task, height: Array, start: _Start, state: _Attempt, grid: Product, result: Sum
) -> _Attempt:
    """Estimate each unit's error in a sum, and choose the grid to follow it."""
    dim, most, verify = task.integrator.dim, _most_nodes(task), task.settings.verify
    alive, target = jnp.isfinite(height), task.tol + rounding(height)
    spacing, beyond = grid.errors(result.statistics)
    # NaN nodes were dropped. The jump that this leaves measures the mass beside them.
    spacing = jnp.where(result.broken, spacing * 4 / grid.step[0], spacing)
    moments = jnp.concatenate([result.value[None], grid.moments(result.statistics)])
    change = _HERMITE_SAFETY * unrolled.largest(jnp.abs(moments - state.moments))
    error = jnp.where(state.lattice, spacing + unrolled.total(beyond[0] + beyond[1]), change)
    failing = alive & start.resolvable & ~(error <= target)

    # A lattice's error falls exponentially with its size, which tells what size is needed.
    growth = _GROWTH_SAFETY * jnp.log(target / 2) / jnp.log(jnp.minimum(spacing, 0.5))
    growth = jnp.clip(jnp.max(jnp.where(failing, growth, 0)), _LEAST_GROWTH, _MOST_GROWTH)
    finer = jnp.minimum(jnp.ceil(state.size * growth), most).astype(int)
    short = failing & state.lattice & (beyond > target / (4 * dim))

    sizes = np.array([n for n in HERMITE_SIZES if n <= most])
    left, worst = jnp.sum(sizes > state.size), jnp.max(jnp.where(failing, error / target, 0))
    uncompared = ~state.lattice & jnp.all(state.moments[0] == jnp.inf)
    hermite = ~state.lattice & (left > 0) & (uncompared | (worst < _HERMITE_GAIN**left))
    following = jnp.min(jnp.where(sizes > state.size, sizes, sizes[-1]))

    size = jnp.where(state.lattice, finer, jnp.where(hermite, following, start.least))
    dear = ~uncompared & ((size > _HARD * state.size) | (size**dim * task.rows > _DEAR))
    going = verify & jnp.any(failing & ~(dear & task.given_up(failing)))
    going &= ~state.lattice | (finer > state.size)
    error = pick(verify, jnp.where(start.resolvable, error, jnp.inf), 0.0)
    return _Attempt(
        going,
        jnp.where(going, ~hermite, state.lattice),
        jnp.where(going, size, state.size),
        jnp.where(going & short, _WIDENING * state.ends, state.ends),
        result.value,
        jnp.where(alive, error + result.error, 0),
        moments,
        result.last,
    )


def refine(
    task: Task, found: ModesAndExtent, base: Product, depth: Array
) -> tuple[Product, Array, Array, Block]:
    """Return the final grid, each unit's log sum on it and error, and the sum's last block."""
    start = _start(task, found, base, depth)

    def grid_of(state: _Attempt) -> Product:
        # Where it is a lattice for good, XLA may drop all that concerns Gauss-Hermite.
        table = None if start.lattice is True else hermite_rows(state.size)
        rule = {"size": state.size, "lattice": state.lattice, "ends": state.ends}
        return replace(base, **rule, table=table, checked=True)

    def attempt(state: _Attempt) -> _Attempt:
        state = state._replace(lattice=jnp.array(True)) if start.lattice is True else state
        grid = grid_of(state)
        return _next_attempt(task, found.peak.height, start, state, grid, sum_nodes(task, grid))

    zeros, lattice = jnp.zeros(task.integrator.size), jnp.asarray(start.lattice)
    unknown = jnp.full((1 + 2 * task.integrator.dim, len(zeros)), jnp.inf)
    first = _Attempt(jnp.array(True), lattice, start.size, base.ends, zeros, zeros, unknown, None)
    first = first._replace(last=blocks.blank(task, grid_of(first)))
    state = lax.while_loop(lambda state: state.going, attempt, first)
    assert state.last is not None
    return grid_of(state), state.value, state.error, state.last
