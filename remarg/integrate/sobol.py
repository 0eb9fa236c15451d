"""The integrator for many continuous coordinates: randomised quasi-Monte Carlo about each mode.

It is importance sampling on scrambled Sobol points (Owen, 1997). Independent replicates of the
sequence give each unit's standard error, and points are added until that is small enough.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import gamma
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from remarg.backend import unrolled
from remarg.backend.hybrid_jit import kernel
from remarg.integrate import blocks
from remarg.integrate.continuous import Continuous
from remarg.integrate.integrator import Flag, Task, pick, rounding
from remarg.integrate.node_sums import Summed, sum_nodes
from remarg.integrate.product import Product, hermite_table
from remarg.integrate.rule import Settings, Use
from remarg.ir.pytree import record
from remarg.ir.types import AnyArray

REPLICATES = 16  # enough for a usable standard error
_BITS = 15  # of a point's number within its replicate
PRECISION = 30  # bits of each coordinate
STANDARD_ERRORS = 5  # make up the reported error
_ROTATIONS = 4096  # distinct ones, which the units take in turn
_PILOT = 512  # points that only place those of a larger rule
# Powers of two, at which a Sobol sequence is balanced.
_CHEAP_POINTS = {
    Use.SEARCH: (64, 512, 1024, 2048, 8192),
    Use.DRAW: (256, 1024, 4096),
    Use.VALUE: tuple(2**k for k in range(10, 20)),
}
_LEAST_VERIFIED = 2048  # with fewer, the replicates understate the error
_REFINED_POINTS = (2**13, 2**14, 2**16, 2**17, 2**18)
_HERMITE_SIZES, _MOST_HERMITE = range(4, 9), 4096  # past that many nodes, Sobol's do as well
_DOUBTFUL = 0.2  # the relative error of a sweep whose moments get half the weight


@cache
def generators(dim: int, bits: int = _BITS) -> np.ndarray:
    """Return, per replicate, a scrambled sequence's first point and its direction numbers."""
    from scipy.stats import qmc  # slow to import, and few models need it

    steps = 2 ** np.arange(bits)
    tables = []
    for seed in range(REPLICATES):
        points = qmc.Sobol(dim, bits=PRECISION, rng=seed).random_base2(bits)
        codes = (points * 2**PRECISION).astype(np.int64)
        tables.append(np.vstack([codes[:1], codes[steps] ^ codes[steps - 1]]))
    return np.stack(tables)


def uniforms(tables: AnyArray, k: Array, replicates: int | Array, shift: int | AnyArray) -> Array:
    """Return the point behind the k-th node, where pairs of nodes take the replicates in turn.

    `tables` is from `generators`. The integers `shift` flip bits, which keeps a sequence balanced.
    """
    table, number = jnp.asarray(tables)[(k >> 1) % replicates], k // (2 * replicates)
    used = ((2 * (number ^ (number >> 1)) + 1) >> jnp.arange(len(table))) & 1
    code = lax.reduce(table * used[:, None], np.int64(0), lax.bitwise_xor, (0,)) ^ shift
    return (code + 0.5) / 2**PRECISION


def _rotated(root: Array) -> Array:
    """Rotate each unit's axes its own way, so that errors in the directions cancel in a total."""
    from scipy.stats import ortho_group

    q, _, n = root.shape
    rotations = jnp.asarray(ortho_group.rvs(q, _ROTATIONS, random_state=0))
    return jnp.einsum("ijn,njk->ikn", root, rotations[jnp.arange(n) % _ROTATIONS])


@record
class SobolPoints:
    """Antithetic pairs from independently scrambled Sobol sequences, interleaved.

    One coordinate of a sequence gives the distance from the centre, and the rest the direction.
    What is the same in all directions is then integrated almost exactly. That matters because the
    units share the points, so that errors common to them add up.
    """

    centre: Array
    root: Array
    log_volume: Array
    count: Array
    replicates: int | Array = REPLICATES
    shift: int | Array = 0

    def _standard(self, k: Array) -> tuple[Array, Array]:
        q = len(self.centre)
        uniform = uniforms(generators(q + 1), k, self.replicates, self.shift)
        power = 1 / np.sqrt(2 * q)
        u, normal = uniform[0], ndtri(uniform[1:]) * (1 - 2 * (k & 1))
        # The distance is log-logistic, and its log is 1.8 times as spread out as under a normal.
        radius = np.sqrt(q) * (u / (1 - u)) ** power
        sphere = 2 * np.pi ** (q / 2) / gamma(q / 2)
        return radius * normal / jnp.linalg.norm(normal), sphere * radius**q * power / (u - u * u)

    def node(self, k: Array) -> tuple[Array, Array]:
        z, weight = self._standard(k)
        return self.centre + unrolled.times(self.root, z[:, None]), weight / self.count

    def statistics(self, k: Array) -> Array:
        z = kernel(self._standard)(k)[0]
        replicate = (k >> 1) % REPLICATES == jnp.arange(REPLICATES)
        return jnp.concatenate([replicate, z, (z @ z)[None]])

    def standard_error(self, statistics: Array) -> Array:
        return jnp.std(statistics[:REPLICATES], axis=0, ddof=1) * np.sqrt(REPLICATES)

    def refitted(self, statistics: Array) -> SobolPoints:
        """Move towards the integrand's mean and spread, as far as a sweep can be trusted.

        A skewed integrand is much wider than its curvature at the mode suggests.
        """
        q, mean = len(self.centre), statistics[REPLICATES:-1]
        variance = (statistics[-1] - unrolled.total(mean * mean)) / q
        trust = (variance > 0) / (1 + (self.standard_error(statistics) / _DOUBTFUL) ** 2)
        scale = jnp.sqrt(1 + trust * (variance - 1))
        centre = self.centre + unrolled.times(self.root, trust * mean)
        log_volume = self.log_volume + q * jnp.log(scale)
        return replace(self, centre=centre, root=scale * self.root, log_volume=log_volume)


class SobolSettings(NamedTuple):
    """How many points to take or, if they are to be verified, the least number."""

    verify: Flag
    points: int


@jax.tree_util.register_static
@dataclass(frozen=True)
class _HermiteSettings:
    """A small Gauss-Hermite product, which often gives a value as well from far fewer points."""

    nodes: int
    verify: bool = False


@record
class Sobol(Continuous):
    """Adds points until the replicates agree. The seeds are fixed, so calls repeat."""

    @property
    def default_tol(self) -> float:
        return 1e-3

    def candidates(self, use: Use) -> Sequence[Settings]:
        cheap = [SobolSettings(False, points) for points in _CHEAP_POINTS[use]]
        if use is Use.DRAW:  # a draw may be rough, and the error bound costs far more points
            return cheap
        sizes = [n for n in _HERMITE_SIZES if n**self.dim <= _MOST_HERMITE and use is Use.VALUE]
        return [*map(_HermiteSettings, sizes), *cheap, SobolSettings(True, _LEAST_VERIFIED)]

    def refined(self, level: int) -> SobolSettings:
        return SobolSettings(True, _REFINED_POINTS[level])

    def adapt(self, task: Task) -> Summed:
        settings, found = task.settings, self.find_extent(task, False)
        peak = found.peak
        if isinstance(settings, _HermiteSettings):
            product = Product(peak.centre, peak.root, settings.nodes, hermite_table(settings.nodes))
            sums = sum_nodes(task, product)
            return Summed(product, sums.value, sums.error, peak.centre, sums.last, peak.log_volume)
        target = task.tol + rounding(peak.height)
        alive, single = jnp.isfinite(peak.height), found.farthest == 0
        least = jnp.minimum(settings.points, self.budget)

        def attempt(state: tuple[Array, SobolPoints, Summed]) -> tuple[Array, SobolPoints, Summed]:
            # One long sequence is far more accurate than several, but cannot tell its own error.
            checked = settings.verify | (state[1].count < least)
            fewest = jnp.maximum(state[1].count >> (_BITS + 1), 1)
            grid = replace(state[1], replicates=jnp.where(checked, REPLICATES, fewest))
            result = sum_nodes(task, grid)
            error = STANDARD_ERRORS * grid.standard_error(result.statistics)
            error = pick(settings.verify, jnp.where(single, error, jnp.inf), 0.0)
            worst = jnp.max(jnp.where(alive & single, error / target, 0))
            going = (grid.count < least) | ((worst > 1) & (grid.count < self.budget))
            more = jnp.clip(grid.count * jnp.where(worst > 2, 4, 2), least, self.budget)
            following = replace(grid.refitted(result.statistics), count=more)
            value = jnp.where(alive, result.value, -jnp.inf)
            error = jnp.where(alive, error + result.error, 0)
            summed = Summed(grid, value, error, peak.centre, result.last, grid.log_volume)
            return going, following, summed

        first = jnp.where(least < 4 * _PILOT, least, _PILOT)
        grid = SobolPoints(peak.centre, _rotated(peak.root), peak.log_volume, first)
        zeros = jnp.zeros(self.size)
        blank = Summed(grid, zeros, zeros, peak.centre, blocks.blank(task, grid), zeros)
        return lax.while_loop(lambda state: state[0], attempt, (jnp.array(True), grid, blank))[2]

    def shift(self, grid: SobolPoints, uniform: Array) -> SobolPoints:
        # Random signs keep the units from sharing their candidate points.
        signs = jnp.where((uniform * 2**20) % 1 < 0.5, -1, 1)
        numbers = jnp.append(uniform[:, 0], (uniform[0, 0] * 2**PRECISION) % 1)
        shift = (numbers * 2**PRECISION).astype(int)
        return replace(grid, root=grid.root * signs, shift=shift)
