"""Many continuous coordinates: randomised quasi-Monte Carlo about the Laplace fit."""

from dataclasses import replace
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from remarg.program.pytree import record
from remarg.quadrature import blocks, small
from remarg.quadrature.continuous import Continuous
from remarg.quadrature.sweep import Summed, sweep
from remarg.quadrature.task import Task, pick, rounding

_REPLICATES = 16
_BITS = 15  # of a point's number within its replicate
_PRECISION = 30
_STANDARD_ERRORS = 5  # make up the reported error
_STRETCH = 4.0  # z = 4 sinh(w / 4) gives the normal proposal heavier tails than the integrand


@cache
def _generators(dim: int) -> np.ndarray:
    """Return, per replicate, a scrambled sequence's first point and its direction numbers."""
    from scipy.stats import qmc  # slow to import, and few models need it

    steps = 2 ** np.arange(_BITS)
    tables = []
    for seed in range(_REPLICATES):
        points = qmc.Sobol(dim, bits=_PRECISION, rng=seed).random_base2(_BITS)
        codes = (points * 2**_PRECISION).astype(np.int64)
        tables.append(np.vstack([codes[:1], codes[steps] ^ codes[steps - 1]]))
    return np.stack(tables)


@record
class Scatter:
    """Antithetic pairs from independently scrambled Sobol sequences, interleaved."""

    centre: Array
    root: Array
    count: Any
    shift: Any = 0

    def node(self, k: Array) -> tuple[Array, Array]:
        table = jnp.asarray(_generators(len(self.centre)))[(k >> 1) % _REPLICATES]
        number = k // (2 * _REPLICATES)
        used = ((2 * (number ^ (number >> 1)) + 1) >> jnp.arange(_BITS + 1)) & 1
        code = lax.reduce(table * used[:, None], np.int64(0), lax.bitwise_xor, (0,)) ^ self.shift
        w = ndtri((code + 0.5) / 2**_PRECISION) * (1 - 2 * (k & 1))
        weight = jnp.prod(np.sqrt(2 * np.pi) * jnp.exp(w * w / 2) * jnp.cosh(w / _STRETCH))
        z = _STRETCH * jnp.sinh(w / _STRETCH)
        return self.centre + small.times(self.root, z[:, None]), weight / self.count

    def signature(self, k: Array) -> Array:
        return ((k >> 1) % _REPLICATES == jnp.arange(_REPLICATES)).astype(float)


@record
class Sobol(Continuous):
    """Doubles the points until the replicates agree. The seeds are fixed, so calls repeat."""

    def adapt(self, task: Task) -> Summed:
        effort, found = task.effort, self.survey(task, False)
        peak = found.peak
        placement = (peak.centre, peak.shape.root)
        target = task.tol + rounding(peak.height)
        alive, single = jnp.isfinite(peak.height), found.far == 0

        def attempt(state: tuple[Any, ...]) -> tuple[Any, ...]:
            count = state[1]
            result = sweep(task, Scatter(*placement, count))
            spread = jnp.std(result.signature, axis=0, ddof=1) * np.sqrt(_REPLICATES)
            error = pick(effort.verify, jnp.where(single, _STANDARD_ERRORS * spread, jnp.inf), 0.0)
            worst = jnp.max(jnp.where(alive & single, error / target, 0))
            going = (worst > 1) & (count < self.budget)
            more = jnp.minimum(count * jnp.where(worst > 2, 4, 2), self.budget)
            error = jnp.where(alive, error + result.error, 0)
            return going, jnp.where(going, more, count), result.value, error, result.heights

        asked = jnp.maximum(
            jnp.asarray(effort.nodes, float) ** 3 * 3, pick(effort.verify, 2048, 64)
        )
        count = jnp.minimum(1 << jnp.round(jnp.log2(asked)).astype(int), self.budget)
        zeros, heights = jnp.zeros(self.size), blocks.blank(task, Scatter(*placement, count))
        state = (jnp.array(True), count, zeros, zeros, heights)
        _, count, value, error, heights = lax.while_loop(lambda state: state[0], attempt, state)
        grid = Scatter(*placement, count)
        value = jnp.where(alive, value, -jnp.inf)
        return Summed(grid, value, error, peak.centre, heights, peak.shape.log_volume)

    def shift(self, grid: Scatter, luck: Array) -> Scatter:
        # Random signs keep the units from sharing their candidate points.
        signs = jnp.where((luck * 2**20) % 1 < 0.5, -1, 1)
        return replace(grid, root=grid.root * signs, shift=(luck[:, 0] * 2**_PRECISION).astype(int))
