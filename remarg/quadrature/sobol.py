"""Many continuous coordinates: randomised quasi-Monte Carlo about a Gaussian fit."""

from dataclasses import replace
from functools import cache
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
_STRETCH = 4.0  # z = 4 sinh(w / 4) gives the normal proposal heavier tails than the integrand
_PILOT = 512  # points that only place those of a larger rule
_WIDER = 1.08  # than the integrand, since too narrow a proposal costs far more than too wide a one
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


@record
class Scatter:
    """Antithetic pairs from independently scrambled Sobol sequences, interleaved."""

    centre: Array
    root: Array
    log_volume: Array
    count: Any
    shift: Any = 0

    def _standard(self, k: Array) -> tuple[Array, Array]:
        table = jnp.asarray(_generators(len(self.centre)))[(k >> 1) % _REPLICATES]
        number = k // (2 * _REPLICATES)
        used = ((2 * (number ^ (number >> 1)) + 1) >> jnp.arange(_BITS + 1)) & 1
        code = lax.reduce(table * used[:, None], np.int64(0), lax.bitwise_xor, (0,)) ^ self.shift
        w = ndtri((code + 0.5) / 2**_PRECISION) * (1 - 2 * (k & 1))
        weight = jnp.prod(np.sqrt(2 * np.pi) * jnp.exp(w * w / 2) * jnp.cosh(w / _STRETCH))
        return _STRETCH * jnp.sinh(w / _STRETCH), weight

    def node(self, k: Array) -> tuple[Array, Array]:
        z, weight = self._standard(k)
        return self.centre + small.times(self.root, z[:, None]), weight / self.count

    def signature(self, k: Array) -> Array:
        z = kernel(self._standard)(k)[0]
        replicate = (k >> 1) % _REPLICATES == jnp.arange(_REPLICATES)
        return jnp.concatenate([replicate, z, jnp.outer(z, z).ravel()])

    def standard_error(self, signature: Array) -> Array:
        return jnp.std(signature[:_REPLICATES], axis=0, ddof=1) * np.sqrt(_REPLICATES)

    def refitted(self, signature: Array) -> "Scatter":
        """Move towards the integrand's mean and covariance, as far as a sweep can be trusted.

        A skewed integrand is much wider than its curvature at the mode suggests.
        """
        q = len(self.centre)
        mean, squares = jnp.split(signature[_REPLICATES:], [q])
        trust = 1 / (1 + (self.standard_error(signature) / _DOUBTFUL) ** 2)
        covariance = squares.reshape(q, q, -1) - mean * mean[:, None]
        covariance = _WIDER**2 * (trust * covariance + (1 - trust) * np.eye(q)[..., None])
        inverse, log_volume, definite = small.inverse_root(covariance)
        root = jnp.einsum("ijn,jkn,kln->iln", self.root, covariance, inverse)
        centre = self.centre + small.times(self.root, trust * mean)
        old, new = (
            (self.centre, self.root, self.log_volume),
            (centre, root, self.log_volume - log_volume),
        )
        return Scatter(
            *(jnp.where(definite, *pair) for pair in zip(new, old, strict=True)), self.count
        )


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
            grid = state[1]
            result = sweep(task, grid)
            error = _STANDARD_ERRORS * grid.standard_error(result.signature)
            error = pick(effort.verify, jnp.where(single, error, jnp.inf), 0.0)
            worst = jnp.max(jnp.where(alive & single, error / target, 0))
            going = (grid.count < least) | ((worst > 1) & (grid.count < self.budget))
            more = jnp.clip(grid.count * jnp.where(worst > 2, 4, 2), least, self.budget)
            following = replace(kernel(grid.refitted)(result.signature), count=more)
            value = jnp.where(alive, result.value, -jnp.inf)
            error = jnp.where(alive, error + result.error, 0)
            summed = Summed(grid, value, error, peak.centre, result.heights, grid.log_volume)
            return going, following, summed

        first = jnp.where(least < 4 * _PILOT, least, _PILOT)
        grid = Scatter(peak.centre, peak.shape.root, peak.shape.log_volume, first)
        zeros = jnp.zeros(self.size)
        blank = Summed(grid, zeros, zeros, peak.centre, blocks.blank(task, grid), zeros)
        return lax.while_loop(lambda state: state[0], attempt, (jnp.array(True), grid, blank))[2]

    def shift(self, grid: Scatter, luck: Array) -> Scatter:
        # Random signs keep the units from sharing their candidate points.
        signs = jnp.where((luck * 2**20) % 1 < 0.5, -1, 1)
        return replace(grid, root=grid.root * signs, shift=(luck[:, 0] * 2**_PRECISION).astype(int))
