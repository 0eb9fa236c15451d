"""Many continuous coordinates: randomised quasi-Monte Carlo about each unit's peak."""

from dataclasses import replace
from functools import cache
from math import gamma
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from remarg.program.pytree import record
from remarg.program.steered import kernel
from remarg.quadrature import blocks, small
from remarg.quadrature.continuous import Continuous
from remarg.quadrature.sweep import Summed, sweep
from remarg.quadrature.task import Task, pick, rounding

_REPLICATES = 16
_BITS = 15  # of a point's number within its replicate
_PRECISION = 30
_STANDARD_ERRORS = 5  # make up the reported error
_ROTATIONS = 4096
_PILOT = 512  # points that only place those of a larger rule
_DOUBTFUL = 0.2  # the relative error of a sweep whose moments get half the weight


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


def _turned(root: Array) -> Array:
    """Rotate each unit's axes its own way, so that errors in the directions cancel in a total."""
    from scipy.stats import ortho_group

    q, _, n = root.shape
    rotations = jnp.asarray(ortho_group.rvs(q, _ROTATIONS, random_state=0))
    return jnp.einsum("ijn,njk->ikn", root, rotations[jnp.arange(n) % _ROTATIONS])


@record
class Scatter:
    """Antithetic pairs from independently scrambled Sobol sequences, interleaved.

    One coordinate of a sequence gives the distance from the centre, and the rest the direction.
    What is the same in all directions is then integrated almost exactly. That matters because the
    units share the points, so that errors common to them add up.
    """

    centre: Array
    root: Array
    log_volume: Array
    count: Any
    replicates: Any = _REPLICATES
    shift: Any = 0

    def _standard(self, k: Array) -> tuple[Array, Array]:
        q = len(self.centre)
        table = jnp.asarray(_generators(q + 1))[(k >> 1) % self.replicates]
        number = k // (2 * self.replicates)
        used = ((2 * (number ^ (number >> 1)) + 1) >> jnp.arange(_BITS + 1)) & 1
        code = lax.reduce(table * used[:, None], np.int64(0), lax.bitwise_xor, (0,)) ^ self.shift
        uniform, power = (code + 0.5) / 2**_PRECISION, 1 / np.sqrt(2 * q)
        u, normal = uniform[0], ndtri(uniform[1:]) * (1 - 2 * (k & 1))
        # The distance is log-logistic, and its log is 1.8 times as spread out as under a normal.
        radius = np.sqrt(q) * (u / (1 - u)) ** power
        sphere = 2 * np.pi ** (q / 2) / gamma(q / 2)
        return radius * normal / jnp.linalg.norm(normal), sphere * radius**q * power / (u - u * u)

    def node(self, k: Array) -> tuple[Array, Array]:
        z, weight = self._standard(k)
        return self.centre + small.times(self.root, z[:, None]), weight / self.count

    def signature(self, k: Array) -> Array:
        z = kernel(self._standard)(k)[0]
        replicate = (k >> 1) % _REPLICATES == jnp.arange(_REPLICATES)
        return jnp.concatenate([replicate, z, (z @ z)[None]])

    def standard_error(self, signature: Array) -> Array:
        return jnp.std(signature[:_REPLICATES], axis=0, ddof=1) * np.sqrt(_REPLICATES)

    def refitted(self, signature: Array) -> "Scatter":
        """Move towards the integrand's mean and spread, as far as a sweep can be trusted.

        A skewed integrand is much wider than its curvature at the mode suggests.
        """
        q, mean = len(self.centre), signature[_REPLICATES:-1]
        variance = (signature[-1] - small.total(mean * mean)) / q
        trust = (variance > 0) / (1 + (self.standard_error(signature) / _DOUBTFUL) ** 2)
        scale = jnp.sqrt(1 + trust * (variance - 1))
        centre = self.centre + small.times(self.root, trust * mean)
        log_volume = self.log_volume + q * jnp.log(scale)
        return replace(self, centre=centre, root=scale * self.root, log_volume=log_volume)


@record
class Sobol(Continuous):
    """Adds points until the replicates agree. The seeds are fixed, so calls repeat."""

    def adapt(self, task: Task) -> Summed:
        effort, found = task.effort, self.survey(task, False)
        peak = found.peak
        target = task.tol + rounding(peak.height)
        alive, single = jnp.isfinite(peak.height), found.far == 0
        asked = jnp.maximum(
            jnp.asarray(effort.nodes, float) ** 3 * 3, pick(effort.verify, 2048, 64)
        )
        least = jnp.minimum(1 << jnp.round(jnp.log2(asked)).astype(int), self.budget)

        def attempt(state: tuple[Array, Scatter, Summed]) -> tuple[Array, Scatter, Summed]:
            # One long sequence is far more accurate than several, but cannot tell its own error.
            checked = effort.verify | (state[1].count < least)
            fewest = jnp.maximum(state[1].count >> (_BITS + 1), 1)
            grid = replace(state[1], replicates=jnp.where(checked, _REPLICATES, fewest))
            result = sweep(task, grid)
            error = _STANDARD_ERRORS * grid.standard_error(result.signature)
            error = pick(effort.verify, jnp.where(single, error, jnp.inf), 0.0)
            worst = jnp.max(jnp.where(alive & single, error / target, 0))
            going = (grid.count < least) | ((worst > 1) & (grid.count < self.budget))
            more = jnp.clip(grid.count * jnp.where(worst > 2, 4, 2), least, self.budget)
            following = replace(grid.refitted(result.signature), count=more)
            value = jnp.where(alive, result.value, -jnp.inf)
            error = jnp.where(alive, error + result.error, 0)
            summed = Summed(grid, value, error, peak.centre, result.last, grid.log_volume)
            return going, following, summed

        first = jnp.where(least < 4 * _PILOT, least, _PILOT)
        grid = Scatter(peak.centre, _turned(peak.root), peak.log_volume, first)
        zeros = jnp.zeros(self.size)
        blank = Summed(grid, zeros, zeros, peak.centre, blocks.blank(task, grid), zeros)
        return lax.while_loop(lambda state: state[0], attempt, (jnp.array(True), grid, blank))[2]

    def shift(self, grid: Scatter, luck: Array) -> Scatter:
        # Random signs keep the units from sharing their candidate points.
        signs = jnp.where((luck * 2**20) % 1 < 0.5, -1, 1)
        numbers = jnp.append(luck[:, 0], (luck[0, 0] * 2**_PRECISION) % 1)
        shift = (numbers * 2**_PRECISION).astype(int)
        return replace(grid, root=grid.root * signs, shift=shift)
