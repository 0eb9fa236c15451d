"""The integrator for the smaller factors of a crossed design: importance sampling.

Given those factors, the levels of the largest are independent, and the integrators nested in this
one take them. What is left has many rows for each effect, so it is nearly Gaussian, and few points
of a `Proposal` are needed. Independent replicates of them give each block's standard error, and
the points are doubled until that is small enough. The cheapest rule is the mode alone.

Its units are the blocks. The integrand takes its point as a tuple, with an array for each factor.
"""

from collections.abc import Callable, Sequence
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp

from remarg.backend.hybrid_jit import kernel
from remarg.integrate import sobol
from remarg.integrate.bordered import Design, Points
from remarg.integrate.fisher import with_shares
from remarg.integrate.integrator import Flag, Integrable, Integral, Integrator, Task, pick
from remarg.integrate.mode_search import START
from remarg.integrate.node_sums import MOST_ERROR, Quantities, add_weighted
from remarg.integrate.outer_laplace import OuterLaplace
from remarg.integrate.proposal import BITS, MOST_POINTS, Cubic, Proposal
from remarg.integrate.rule import Use
from remarg.integrate.small_rules import SmallRule
from remarg.integrate.sobol import REPLICATES, STANDARD_ERRORS, SobolSettings
from remarg.ir.pytree import record, static

_TOL_PER_EFFECT = 1e-3  # the default tolerance of a block, for each effect of its smaller factors
# Of the widest block's default tolerance. All blocks take the same points, so without this a stray
# level would set their number.
_LEAST_SHARE = 0.1
INNER_SHARE = 1 / 4  # of the tolerance, for the integrals over the largest factor
# Whatever the tolerance. This much error is about 100 effective points, and with fewer the
# replicates may all have missed the points that matter.
_MOST_TRUSTED = 0.5
# The budget of points is bounded by their product with the rows, which takes a minute, and with the
# blocks, which is held in memory. It is never below the third number.
_MOST_WORK, _MOST_CELLS, _LEAST_BUDGET = 2**28, 2**22, 2048
# The first rule with more than one point takes about `_SPARE_WORK` rows in all, which costs as
# much as placing them, within these bounds.
_SPARE_WORK, _FEWEST_POINTS, _MOST_FIRST_POINTS = 2**18, 16, 128
_ENTRIES_PER_ROW = 100  # of a root, which cost a point as much as one row at all its inner nodes
_CHEAP_RULES = 8  # each twice the last: one for each cheap rule of the inner quadrature
_VERIFIED_TIMES = 8  # times the first rule's points, which gives each replicate at least 4 pairs
_REFINED_TIMES = (1, 2, 4, 16, 64)  # times those, for means
# Where fewer than this share of so many points are effective, the integrand is far from Gaussian,
# and more points add few effective ones. Any rule then gives up.
_LEAST_EFFICIENCY, _TELLING_POINTS = 1 / 64, 256
_BLENDED = 0.4  # the last part of the tolerance, over which the next doubling gains its weight
# The error falls no faster than these powers of the points: as for random ones while a few weights
# dominate, and as for a Sobol sequence in few coordinates afterwards.
_RANDOM_RATE, _BEST_RATE = 0.5, 1.0
# A draw is chosen by weight from at least the first number of points, and from as many more as make
# the second number effective. Its law is then within about 1% of the integrand's.
_DRAW_POINTS, _EFFECTIVE_DRAW_POINTS = 32, 24
_FEW_ROWS = 5000  # with fewer, an inner integral spends most of its time between its kernels


def _power_of_two(count: float, least: int, most: int) -> int:
    return 1 << int(np.log2(np.clip(count, least, most)))


def _compiled_whole[T](function: Callable[..., T]) -> Callable[..., T]:
    """Mark a loop over inner integrals as one kernel.

    It is traced in an empty context, so that the kernels in it are not compiled by themselves too.
    """
    return partial(Context().run, kernel(function))


def _interpreted[T](function: Callable[..., T]) -> Callable[..., T]:
    return function


def _log_weight(proposal: Proposal, k: Array, counts: Array) -> Array:
    return proposal.log_weight(k, counts)[0]


class _Doubling(NamedTuple):
    """A verified sum so far. It is a mixture of the means of the first n, 2n, 4n, ... points.

    Attributes
    ----------
    done, points
        How many points have been weighed, and how many the next mean takes.
    log_weights, inner_errors, mixture
        By point and block. The last is what each point counts for.
    pending
        The part of the mixture that is left to later means.
    error, sampling_error
        That of the mixture so far, and that of the last mean from its choice of points.
    """

    done: Array
    points: Array
    log_weights: Array
    inner_errors: Array
    mixture: Array
    pending: Array
    error: Array
    sampling_error: Array


class _Running(NamedTuple):
    """Sums over some points of their weights and squared weights, over exp(top)."""

    points: Array
    top: Array
    mass: Array
    squares: Array

    @classmethod
    def empty(cls, size: int) -> _Running:
        zeros = jnp.zeros(size)
        return cls(jnp.zeros((), int), zeros - 1e300, zeros, zeros)

    def added(self, log_weight: Array) -> tuple[_Running, Array]:
        """Return the sums with one more point, and that point's share of them. NaN counts as 0."""
        log_weight = jnp.where(log_weight < jnp.inf, log_weight, -jnp.inf)
        top = jnp.maximum(self.top, log_weight)
        shrink, weight = jnp.exp(self.top - top), jnp.exp(log_weight - top)
        mass, squares = self.mass * shrink + weight, self.squares * shrink**2 + weight**2
        return _Running(self.points + 1, top, mass, squares), weight / (mass + 1e-300)

    @property
    def value(self) -> Array:
        return self.top + jnp.log(self.mass / self.points)

    @property
    def effective(self) -> Array:
        """Kish's effective number of points."""
        return self.mass**2 / self.squares

    def wants_more(self, least: int | Array, effective: float | Array, most: int) -> Array:
        """Tell whether to go on. A Sobol sequence is balanced only at a power of two."""
        short = jnp.any(self.effective < effective) & (self.points < most)
        return (self.points < least) | (self.points & (self.points - 1) > 0) | short


@record
class Crossed(Integrator):
    """Importance sampling over each block's smaller factors. The seeds are fixed, so calls repeat.

    Attributes
    ----------
    generators, shift
        As in `Proposal`.
    first_points
        The points of the cheapest rule that has more than one.
    few_rows
        Whether it pays to compile a whole inner integral.
    concave, heavy_tails
        Whether the joint log density is proved concave, and whether the priors' is not.
    """

    laplace: OuterLaplace
    generators: np.ndarray
    shift: np.ndarray
    first_points: int = static()
    few_rows: bool = static()
    concave: bool = static()
    heavy_tails: bool = static()

    @classmethod
    def of(
        cls, design: Design, small: SmallRule, rows: int, default_tol: bool, **shape: bool
    ) -> Crossed:
        """Return the integrator. Under the `default_tol`, a block's is by its own effects."""
        size, width = design.border_shape
        work = rows + size * width**2 / _ENTRIES_PER_ROW
        most = min(_MOST_WORK / work, _MOST_CELLS / size)
        return cls(
            size=size,
            dim=width,
            budget=_power_of_two(most, _LEAST_BUDGET, MOST_POINTS),
            parent=None,
            share=np.maximum(design.filled / width, _LEAST_SHARE) if default_tol else np.ones(size),
            laplace=OuterLaplace(design, small),
            generators=sobol.generators(width, BITS),
            shift=np.random.default_rng(0).integers(2**sobol.PRECISION, size=(size, width)),
            first_points=_power_of_two(_SPARE_WORK / work, _FEWEST_POINTS, _MOST_FIRST_POINTS),
            few_rows=rows < _FEW_ROWS,
            **shape,
        )

    @property
    def default_tol(self) -> float:
        return _TOL_PER_EFFECT * self.dim

    @property
    def cost(self) -> int:
        return _DRAW_POINTS

    @property
    def sees_all_mass(self) -> bool:
        return self.concave

    @property
    def tightening(self) -> float:
        return 1.0

    @property
    def _compiled(self) -> Callable[[Callable], Callable]:
        return _compiled_whole if self.few_rows else _interpreted

    def candidates(self, use: Use) -> Sequence[SobolSettings]:
        verified = self.refined(0)
        if use is Use.DRAW:  # `draw` chooses its own points, and these only judge the inner rule
            return [verified._replace(verify=False)]
        counts = [min(self.first_points << k, self.budget) for k in range(_CHEAP_RULES)]
        return [*(SobolSettings(False, count) for count in (1, *counts)), verified]

    def refined(self, level: int) -> SobolSettings:
        return SobolSettings(True, self.first_points * _VERIFIED_TIMES * _REFINED_TIMES[level])

    def start(self) -> np.ndarray:
        return np.full((self.dim, self.size), START)

    def _propose(self, task: Task, interleaved: Flag = False) -> tuple[Proposal, Array]:
        """Return the points, which move with the parameters, and whether they have one mode."""
        frozen, laplace, settings = lax.stop_gradient(task), self.laplace, task.settings
        near, found = laplace.main_mode(frozen, not self.concave and settings.verify)
        nodes = laplace.small(frozen, laplace.by_factor(near.mode))
        central = settings.points == 1
        mean = lax.cond(central, lambda: 0 * near.mode, lambda: laplace.mean(frozen, near, nodes))
        cubic = Cubic.of(mean, laplace.design.filled, self.heavy_tails)
        middle = nodes.points[0][len(nodes.log_weights) // 2]
        start = middle if jnp.issubdtype(middle.dtype, jnp.floating) else None
        gaussian, numbers = laplace.last_step(task, near, nodes), (self.generators, self.shift)
        proposal = Proposal(task, laplace, gaussian, cubic, *numbers, interleaved, central, start)
        return proposal, found

    def _weighed(self, proposal: Proposal, state: _Doubling) -> _Doubling:
        """Fill in the points from `done` to `points`."""

        def weigh(k: Array, tables: tuple[Array, ...]) -> tuple[Array, ...]:
            pairs = zip(tables, proposal.log_weight(k), strict=True)
            return tuple(lax.dynamic_update_index_in_dim(table, row, k, 0) for table, row in pairs)

        loop = self._compiled(partial(lax.fori_loop, state.done, state.points, weigh))
        log_weights, errors = loop((state.log_weights, state.inner_errors))
        return state._replace(log_weights=log_weights, inner_errors=errors)

    def _judged(self, task: Task, state: _Doubling) -> _Doubling:
        """Estimate the error of the latest mean, and give it its part in the mixture.

        That part falls smoothly to 0 as its error nears the tolerance, so the value does not jump
        where the number of points changes.
        """
        verify, limit = task.settings.verify, jnp.minimum(task.tol, _MOST_TRUSTED)
        shares = jnp.nan_to_num(jax.nn.softmax(state.log_weights, axis=0))
        error = jnp.sum(shares * jnp.minimum(state.inner_errors, MOST_ERROR), axis=0)
        efficiency = 1 / (state.points * jnp.sum(shares**2, axis=0))
        hopeless = (state.points >= _TELLING_POINTS) & (efficiency < _LEAST_EFFICIENCY)
        error, sampling = jnp.where(hopeless, jnp.inf, error), jnp.zeros(self.size)
        passed_on = jnp.zeros(self.size)
        if verify is not False:
            sums = shares.reshape(-1, REPLICATES, 2, self.size).sum(axis=(0, 2))
            sampling = STANDARD_ERRORS * jnp.std(sums, axis=0, ddof=1) * np.sqrt(REPLICATES)
            # An estimate that more than halves has done so by chance.
            sampling = pick(verify, jnp.maximum(sampling, state.sampling_error / 2), 0.0)
            rate = jnp.where(sampling > _MOST_TRUSTED, _RANDOM_RATE, _BEST_RATE)
            at_best = error + sampling * (state.points / self.budget) ** rate
            hopeful = verify & (state.points < self.budget) & (at_best <= limit)
            error += sampling
            t = jnp.clip((error / limit - 1) / _BLENDED + 1, 0, 1)
            passed_on = jnp.where(hopeful, t * t * (3 - 2 * t), 0)
        part = state.pending * (1 - passed_on)
        taken = jnp.arange(len(shares))[:, None] < state.points
        return state._replace(
            done=state.points,
            points=2 * state.points,
            mixture=state.mixture + taken * part / state.points,
            pending=state.pending * passed_on,
            error=state.error + jnp.where(part > 0, part * error, 0),
            sampling_error=sampling,
        )

    def _sum(self, proposal: Proposal) -> tuple[Array, Array, Array]:
        """Return the log of the mean weight, its error, and each point's share of it."""
        task, settings = proposal.task, proposal.task.settings
        capacity = settings.points if settings.verify is False else self.budget
        zeros, table = jnp.zeros(self.size), jnp.zeros((capacity, self.size))
        counts = jnp.zeros((), int), jnp.minimum(settings.points, self.budget).astype(int)
        state = lax.while_loop(
            lambda state: jnp.any(state.pending > 0),
            lambda state: self._judged(task, self._weighed(proposal, state)),
            _Doubling(*counts, table - jnp.inf, table, table, zeros + 1, zeros, zeros),
        )
        addends = jnp.where(state.mixture > 0, state.log_weights + jnp.log(state.mixture), -jnp.inf)
        value, error = logsumexp(addends, axis=0), state.error
        # A block may miss its own limit and yet be within the rule's tolerance. It has failed too.
        missed = (error > jnp.minimum(task.tol, _MOST_TRUSTED)) & (error <= task.rule.tol)
        error = jnp.where((missed & settings.verify) | jnp.isnan(value), jnp.inf, error)
        return value, error, jnp.exp(addends - value)

    def integrate(self, task: Task) -> Integral:
        proposal, found = self._propose(task, task.settings.verify)
        value, error, shares = self._sum(lax.stop_gradient(proposal))
        value = with_shares(_log_weight, self._compiled, proposal, value, shares)
        mode, _, log_volume = proposal.gaussian
        error = jnp.where(found, error, jnp.inf)
        return Integral(value + log_volume, error, lax.stop_gradient(mode))

    def average(self, task: Task, quantities: Quantities) -> tuple[Integral, Any]:
        """Return the means, from enough points that half of the rule's number are effective.

        The error is that of the inner integrals. The caller compares two rules for the rest.
        """
        (proposal, found), owners = self._propose(task), quantities.owners(0)
        points, verify = task.settings.points, task.settings.verify
        effective = pick(verify, points / 2, 0.0)

        def add(state: tuple[_Running, Array, Any]) -> tuple[_Running, Array, Any]:
            running, error, means = state
            below, rest = proposal.below(running.points)
            inner, values = below.integrator.average(below, quantities)
            running, share = running.added(rest + task.lift(inner.value))
            error += share * (jnp.minimum(task.lift(inner.error), MOST_ERROR) - error)

            def mixed(share: Array, means: Any, values: Any) -> Any:
                means = jax.tree.map(lambda mean, owner: mean * (1 - share[owner]), means, owners)
                return add_weighted(means, share, values, owners)

            return running, error, kernel(mixed)(share, means, values)

        zeros = jax.tree.map(lambda owner: jnp.zeros(owner.shape), owners)
        loop = partial(lax.while_loop, lambda s: s[0].wants_more(points, effective, self.budget))
        first = (_Running.empty(self.size), jnp.zeros(self.size), zeros)
        running, error, means = self._compiled(partial(loop, add))(first)
        trusted = running.effective >= pick(verify, (STANDARD_ERRORS / _MOST_TRUSTED) ** 2 / 2, 0)
        value = running.value + proposal.gaussian.log_volume
        return Integral(value, jnp.where(found & trusted, error, jnp.inf)), means

    def noise(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        shifts = rng.integers(2**sobol.PRECISION, size=(count, self.size, self.dim))
        return shifts, rng.integers(2**32, size=(count, 2), dtype=np.uint32)

    def draw(self, task: Task, noise: tuple[Array, Array]) -> tuple[Array, Points]:
        """Let each of some randomly shifted points replace the one kept, by its share so far."""
        proposal = replace(self._propose(task)[0], shift=noise[0])
        key = jax.random.wrap_key_data(noise[1], impl="threefry2x32")

        def offer(state: tuple[_Running, Array]) -> tuple[_Running, Array]:
            k = state[0].points
            running, share = state[0].added(proposal.log_weight(k)[0])
            uniform = jax.random.uniform(jax.random.fold_in(key, k), (self.size,))
            return running, jnp.where(uniform < share, k, state[1])

        running, kept = lax.while_loop(
            lambda state: state[0].wants_more(_DRAW_POINTS, _EFFECTIVE_DRAW_POINTS, self.budget),
            offer,
            (_Running.empty(self.size), jnp.zeros(self.size, int)),
        )
        return running.value + proposal.gaussian.log_volume, proposal.point(kept)[0]

    def mode(self, task: Task, peaked: Integrable) -> Points:
        near, _ = self.laplace.main_mode(replace(task, integrand=peaked), False)
        return self.laplace.by_factor(near.mode)
