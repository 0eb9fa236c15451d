"""The integrator for a chain of continuous scalar states, to a tolerance.

Each step has a lattice about the mode. Its reach is a multiple of the state's marginal sd under
Laplace's approximation, and its spacing is below the state's sd given both neighbours, which is the
narrowest that the integrand is along any axis. Each level is both wider and finer than the one
before, since Laplace's sd understates a skewed tail, and the verified rule stops when two agree.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.integrate import kalman, lattice_filter
from remarg.integrate.continuous import NEAR_MODE
from remarg.integrate.fisher import NEGLIGIBLE, Leaves, with_slope
from remarg.integrate.integrator import Flag, Integrable, Integral, Task, rounding
from remarg.integrate.kalman import Posterior, space_of
from remarg.integrate.lattice_filter import Filtered, Lattice
from remarg.integrate.node_sums import Quantities
from remarg.integrate.rule import Use
from remarg.integrate.steps import ChainIntegrator, weighed, zeros_for
from remarg.ir.pytree import record, static

# At level 0 a lattice reaches this many sds, and its spacing is one conditional sd. For a normal
# law each step then errs by 2 exp(-2π²) = 5e-9, and leaves out 8e-11 of the mass.
_REACH = 6.5
_GROWTH = 1.2  # of the reach and of the fineness at each level; it cuts the error at least tenfold
_CHEAP_LEVELS = (0, 1, 2, 4)  # offered without verification
# The most nodes of a lattice: what fits in this many cells for all steps and units, within limits.
_MOST_CELLS, _LEAST_BUDGET, _MOST_BUDGET = 2**24, 256, 1024
# A block has so many nodes that a pair of blocks is more work than a round of the loop over them.
_BLOCKS = ((16, 32), (64, 16), (np.inf, 8))  # by the number of units, below which it is used


def budget(length: int, size: int) -> int:
    return int(np.clip(_MOST_CELLS // (length * size), _LEAST_BUDGET, _MOST_BUDGET))


class LatticeSettings(NamedTuple):
    """The level of the lattices or, if they are to be verified, the one from which to refine."""

    verify: Flag
    level: int = 0


class _Summed(NamedTuple):
    level: Array
    lattice: Lattice
    filtered: Filtered
    error: Array


def _slope(
    task: Task, varied: Callable[[Leaves], Task], live: Leaves, summed: _Summed, cotangent: Array
) -> Leaves:
    """Apply Fisher's identity. The log density of a move has the slope z / sd in its mean."""
    lattice, told = summed.lattice, space_of(task).live
    weights, pulls, excess = lattice_filter.backward(lattice, summed.filtered)
    factor = jnp.where(told & jnp.isfinite(summed.filtered.value), cotangent, 0)

    def pulled(function: Callable[[Task], Any], cotangents: Any) -> Leaves:
        return jax.vjp(lambda live: function(varied(live)), live)[1](cotangents)[0]

    def add(j: Array, total: Leaves) -> Leaves:
        # Zero times an overflow is NaN, so a node of no weight is moved to the centre.
        counts = weights[:, j] > NEGLIGIBLE
        nodes = jnp.where(counts, lattice.of_block(j), lattice.centre[:, None])
        follows = jnp.concatenate([jnp.ones_like(counts[:1]), counts[:-1]])
        of_data = jnp.where(counts, weights[:, j] * factor[:, None], 0)
        of_means = jnp.where(follows, pulls[:, j] * (factor / lattice.sd)[:, None], 0)
        terms = lambda now: lattice_filter.terms(space_of(now), lattice, nodes)  # noqa: E731
        return jax.tree.map(jnp.add, total, pulled(terms, (of_data, of_means)))

    def sds(now: Task) -> Array:
        return jnp.abs(space_of(now).root(lattice.centre[..., None])[1][..., 0, 0])

    of_sds = jnp.where(factor == 0, 0, excess * factor / lattice.sd)
    return lax.fori_loop(0, lattice.blocks, add, pulled(sds, of_sds))


@record
class ScalarChain(ChainIntegrator):
    """Sums over a lattice of each step's state.

    Attributes
    ----------
    concave
        Whether the log integrand is proved concave. If not, a lattice reaches at least as many sds
        of a move, so that it covers a second mode that the step before allows.
    """

    concave: bool = static()

    @property
    def cost(self) -> int:
        return int(2 * _REACH) ** 2

    @property
    def sees_all_mass(self) -> bool:
        return self.concave

    def candidates(self, use: Use) -> Sequence[LatticeSettings]:
        return [*(LatticeSettings(False, level) for level in _CHEAP_LEVELS), LatticeSettings(True)]

    def refined(self, level: int) -> LatticeSettings:
        return LatticeSettings(True, level)

    def _adapt(self, task: Task) -> _Summed:
        space, settings = space_of(task), task.settings
        mode = kalman.find_mode(space, NEAR_MODE)[0]
        model = kalman.concave(space.linearised(mode))
        sd, slope = jnp.abs(model.root[..., 0, 0]), model.transition[..., 0, 0]
        width = jnp.sqrt(Posterior.of(model).marginal_covariance()[..., 0, 0])
        if not self.concave:  # the first state may have a vague law, which the second step bounds
            width = jnp.maximum(width, sd.at[0].min(sd[min(1, self.length - 1)]))
        onwards = jnp.concatenate([(slope / sd)[1:], jnp.zeros_like(sd[:1])])
        precision = sd**-2 + onwards**2 + model.curvature[..., 0, 0]
        ratio = jnp.max(width * jnp.sqrt(precision), axis=0)
        block = next(nodes for units, nodes in _BLOCKS if self.size < units)
        room, lawless = self.budget // block, space.lawless(mode)

        def finer(before: _Summed) -> _Summed:
            level = before.level + 1
            reach = _REACH * _GROWTH**level
            needed = 2 * reach * ratio * _GROWTH**level / block
            fits = needed <= room
            least = jnp.ceil(before.lattice.blocks * _GROWTH**2)
            blocks = jnp.maximum(jnp.ceil(jnp.max(jnp.where(fits, needed, 1))), least)
            blocks = jnp.minimum(blocks, room).astype(int)
            spacing = 2 * reach * width / (blocks * block)
            lattice = replace(before.lattice, spacing=spacing, blocks=blocks)
            filtered = lattice_filter.forward(space, lattice)
            change = jnp.abs(filtered.value - before.filtered.value)
            error = jnp.where(settings.verify, jnp.where(change >= 0, change, jnp.inf), 0)
            # With no room to be finer than the last, agreement would show nothing.
            error = jnp.where(
                fits & (blocks >= before.lattice.blocks * _GROWTH**1.5), error, jnp.inf
            )
            return _Summed(level, lattice, filtered, error)

        def unfinished(state: _Summed) -> Array:
            value = state.filtered.value
            rough = (state.error > task.tol + rounding(value)) & jnp.isfinite(value)
            has_room = 2 * _REACH * ratio * _GROWTH ** (2 * state.level + 2) <= room * block
            more = jnp.any(rough & has_room) & (state.lattice.blocks < room)
            return (state.level < settings.level) | (settings.verify & more)

        lattice = Lattice(mode[..., 0], sd, sd, lawless, jnp.zeros((), int), block, room)
        kinds = jax.eval_shape(lattice_filter.forward, space, lattice)
        blank = jax.tree.map(lambda kind: jnp.zeros(kind.shape), kinds)
        blank = blank._replace(value=blank.value + jnp.inf)
        first = _Summed(jnp.asarray(settings.level - 1, int), lattice, blank, blank.value)
        return lax.while_loop(unfinished, finer, first)

    def integrate(self, task: Task) -> Integral:
        summed = task.heavy(self._adapt)(lax.stop_gradient(task))
        return Integral(with_slope(_slope, task, summed.filtered.value, summed), summed.error)

    def average(self, task: Task, quantities: Quantities) -> tuple[Integral, Any]:
        summed = task.heavy(self._adapt)(task)
        means = task.heavy(self._means)(task, quantities, summed)
        return Integral(summed.filtered.value, summed.error), means

    def _means(self, task: Task, quantities: Quantities, summed: _Summed) -> Any:
        """Put all steps at one node or, for quantities of two steps, even and odd ones at two."""
        space, lattice, count = space_of(task), summed.lattice, summed.lattice.count
        arrays = (*summed.filtered[1:4], lattice_filter.backward(lattice, summed.filtered).weights)
        means, before, predicted, weights = (a.reshape(self.length, -1, self.size) for a in arrays)
        owners, steps = quantities.owners(len(task.points)), jnp.arange(self.length)
        patterns = count**2 if self.lagged else count

        def add(k: Array, totals: Any) -> Any:
            nodes = jnp.array([k % count, k // count if self.lagged else k])
            own, earlier = nodes[steps % 2], nodes[1 - steps % 2]
            x, weight = lattice.at(own[:, None]), weights[steps, own]
            if self.lagged:
                z = (x - means[steps, earlier]) / lattice.sd
                logs = before[steps, earlier], z, predicted[steps, own]
                weight = lattice_filter.pair_weight(*logs, weight)
            weight = jnp.where(space.live | space.forgetful, weight, jnp.nan)
            values = quantities((*task.points, space.point(x[..., None])))
            return weighed(totals, values, owners, weight, 1 / patterns)

        return lax.fori_loop(0, patterns, add, zeros_for(owners))

    def noise(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.random((count, self.length, 3, self.size))

    def draw(self, task: Task, noise: Array) -> tuple[Array, Array]:
        """Draw from lattices that are shifted at random, which gives a path a continuous law."""
        space, summed = space_of(task), self._adapt(task)
        centre = summed.lattice.centre + (noise[:, 0] - 0.5) * summed.lattice.spacing
        lattice = replace(summed.lattice, centre=centre)
        states = lattice_filter.path(lattice, lattice_filter.forward(space, lattice), noise[:, 1:])
        value = jnp.where(summed.error < jnp.inf, summed.filtered.value, jnp.nan)
        return value, space.point(states[..., None])

    def mode(self, task: Task, peaked: Integrable) -> Array:
        def highest(task: Task) -> Array:
            return space_of(task).point(kalman.find_mode(space_of(task), kalman.AT_MODE)[0])

        return task.heavy(highest)(task)
