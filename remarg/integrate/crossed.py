"""The integrator for the smaller factors of a crossed design: importance sampling.

Given those factors, the levels of the largest are independent, and the integrators nested in this
one take them. What is left has many rows for each effect, so it is nearly Gaussian. The points are
antithetic Sobol points from the Gaussian of `outer_laplace.py`. Independent replicates of the
sequence give each block's standard error, and the points are doubled until that is small enough.

Its units are the blocks. The integrand takes its point as a tuple, with an array for each factor.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp, ndtri

from remarg.backend.hybrid_jit import kernel
from remarg.integrate import sobol
from remarg.integrate.bordered import Design, Points
from remarg.integrate.fisher import NEGLIGIBLE, with_shares
from remarg.integrate.integrator import Flag, Integrable, Integral, Integrator, Task, pick
from remarg.integrate.mode_search import START
from remarg.integrate.node_sums import Quantities, inner_means
from remarg.integrate.outer_laplace import Gaussian, OuterLaplace
from remarg.integrate.rule import Use
from remarg.integrate.small_rules import SmallRule
from remarg.integrate.sobol import REPLICATES, STANDARD_ERRORS, SobolSettings
from remarg.ir.pytree import record, static
from remarg.ir.types import AnyArray

TOL_PER_EFFECT = 1e-3  # the default tolerance of a block, for each effect of its smaller factors
INNER_SHARE = 1 / 4  # of the tolerance, for the integrals over the largest factor
_BITS = 11
_MOST_POINTS = 2 * REPLICATES * 2**_BITS
_MOST_WORK, _MOST_CELLS = 2**29, 2**22
_LEAST_BUDGET = 1024
_SPARE_WORK = 2**19
_FEWEST_POINTS, _MOST_FIRST_POINTS = 16, 128
_CHEAP_RULES = 8
_VERIFIED_TIMES = 8
_REFINED_TIMES = (1, 2, 4, 16, 64)
_MOST_ERROR = 0.5
_BLENDED = 0.4
_BEST_RATE = 0.75
_INNER_CAP = 1e3


def _power_of_two(count: float, least: int, most: int) -> int:
    return 1 << int(np.log2(np.clip(count, least, most)))


@record
class _Proposal:
    """Numbered points from a Gaussian, and the task whose integrand they weigh."""

    task: Task
    gaussian: Gaussian
    shift: AnyArray
    replicates: Array
    central: Array
    inner_start: Array | None

    def point(self, k: Array, moved: Array | bool = True) -> tuple[Points, Array]:
        """Return the k-th point and the log of its density, but for the root's volume."""
        crossed: Any = self.task.integrator
        uniform = sobol.uniforms(crossed.generators, k, self.replicates, self.shift).T
        filled = 1 - crossed.laplace.design.vacant.T
        z = jnp.where(moved & ~self.central, filled * ndtri(uniform) * (1 - 2 * (k & 1)), 0)
        log_density = -jnp.sum(z * z + filled * np.log(2 * np.pi), axis=0) / 2
        return crossed.laplace.by_factor(self.gaussian.mode + self.gaussian.colour(z)), log_density

    def log_weight(self, k: Array, moved: Array | bool = True) -> tuple[Array, Array]:
        task = self.task
        x, log_density = kernel(self.point)(k, moved)
        inner = replace(task.below(x), start=self.inner_start).integrate()
        value = task.integrand.log_density((x,)) + task.lift(inner.value) - log_density
        return value, task.lift(inner.error)

    def weigh(self, first: Array, last: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        def each(k: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
            pairs = zip(found, self.log_weight(k), strict=True)
            return tuple(lax.dynamic_update_index_in_dim(a, b, k, 0) for a, b in pairs)

        return lax.fori_loop(first, last, each, found)


def _log_weight(proposal: _Proposal, k: Array, counts: Array) -> Array:
    return proposal.log_weight(k, counts)[0]


class _Doubling(NamedTuple):
    done: Array
    count: Array
    found: tuple[Array, Array]
    pending: Array
    mixture: Array
    error: Array
    last: Array


@record
class Crossed(Integrator):
    """Importance sampling."""

    laplace: OuterLaplace
    generators: np.ndarray
    shift: np.ndarray
    first_points: int = static()
    concave: bool = static()

    @classmethod
    def of(
        cls, design: Design, small: SmallRule, rows: int, concave: bool, by_default: bool
    ) -> Crossed:
        size, width = design.border_shape
        effects = np.maximum(width - design.vacant.sum(axis=1), 1)
        most = min(_MOST_WORK / rows, _MOST_CELLS / size)
        return cls(
            size=size,
            dim=width,
            budget=_power_of_two(most, _LEAST_BUDGET, _MOST_POINTS),
            parent=None,
            share=effects / width if by_default else np.ones(size),
            laplace=OuterLaplace(design, small),
            generators=sobol.generators(width, _BITS),
            shift=np.random.default_rng(0).integers(2**sobol.PRECISION, size=(size, width)),
            first_points=_power_of_two(_SPARE_WORK / rows, _FEWEST_POINTS, _MOST_FIRST_POINTS),
            concave=concave,
        )

    @property
    def default_tol(self) -> float:
        return TOL_PER_EFFECT * self.dim

    def candidates(self, use: Use) -> Sequence[SobolSettings]:
        counts = [min(self.first_points << k, self.budget) for k in range(_CHEAP_RULES)]
        cheap = [SobolSettings(False, count) for count in counts]
        verified = SobolSettings(True, _VERIFIED_TIMES * self.first_points)
        return [SobolSettings(False, 1), *cheap, verified]

    def start(self) -> np.ndarray:
        return np.full((self.dim, self.size), START)

    def _place(self, task: Task) -> tuple[_Proposal, Array]:
        frozen = lax.stop_gradient(task)
        start = jnp.full((self.dim, self.size), START) if task.start is None else frozen.start
        near, _, found = self.laplace.search(frozen, start)
        nodes = self.laplace.small(frozen, self.laplace.by_factor(near.mode))
        gaussian, settings = self.laplace.last_step(task, near, nodes), task.settings
        replicates = pick(settings.verify, REPLICATES, jnp.maximum(settings.points >> _BITS + 1, 1))
        middle = nodes.points[0][len(nodes.log_weights) // 2]
        start = middle if jnp.issubdtype(middle.dtype, jnp.floating) else None
        central = jnp.asarray(settings.points == 1)
        return _Proposal(task, gaussian, self.shift, replicates, central, start), found

    def _sum(self, proposal: _Proposal) -> tuple[Array, Array, Array]:
        task, settings = proposal.task, proposal.task.settings
        capacity = settings.points if settings.verify is False else self.budget
        numbers = jnp.arange(capacity)[:, None]
        limit = jnp.minimum(task.tol, _MOST_ERROR)

        def double(state: _Doubling) -> _Doubling:
            heights, errors = found = proposal.weigh(state.done, state.count, state.found)
            shares = jnp.nan_to_num(jax.nn.softmax(heights, axis=0))
            error = jnp.sum(shares * jnp.minimum(errors, _INNER_CAP), axis=0)
            more = jnp.zeros(self.size)
            last = more
            if settings.verify is not False:
                sums = shares.reshape(-1, REPLICATES, 2, self.size).sum(axis=(0, 2))
                last = STANDARD_ERRORS * jnp.std(sums, axis=0, ddof=1) * np.sqrt(REPLICATES)
                last = jnp.where(settings.verify, jnp.maximum(last, state.last / 2), 0)
                best = error + last * (state.count / self.budget) ** _BEST_RATE
                error += last
                t = jnp.clip((error / limit - 1) / _BLENDED + 1, 0, 1)
                hopeful = settings.verify & (state.count < self.budget) & (best <= limit)
                more = jnp.where(hopeful, t * t * (3 - 2 * t), 0)
            weight = state.pending * (1 - more)
            mixture = state.mixture + (numbers < state.count) * weight / state.count
            total = state.error + jnp.where(weight > 0, weight * error, 0)
            return _Doubling(
                state.count, 2 * state.count, found, state.pending * more, mixture, total, last
            )

        zeros, table = jnp.zeros(self.size), jnp.zeros((capacity, self.size))
        counts = jnp.zeros((), int), jnp.asarray(settings.points, int)
        state = _Doubling(*counts, (table - jnp.inf, table), zeros + 1, table, zeros, zeros)
        state = lax.while_loop(lambda state: jnp.any(state.pending > 0), double, state)
        heights = state.found[0] + jnp.log(state.mixture)
        value = logsumexp(heights, axis=0)
        return value, state.error, jnp.exp(heights - value)

    def integrate(self, task: Task) -> Integral:
        proposal, found = self._place(task)
        value, error, shares = self._sum(lax.stop_gradient(proposal))
        value = with_shares(_log_weight, proposal, value, shares) + proposal.gaussian.log_volume
        error = jnp.where(found, error, jnp.inf)
        return Integral(value, error, lax.stop_gradient(proposal.gaussian.mode))
