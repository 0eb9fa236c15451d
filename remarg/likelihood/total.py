"""The log likelihood or log posterior of all parts, as a function of the unconstrained parameters.

This is all that a fit or a sampler evaluates. `Total` is called from Python, and `Total.traceable`
gives the same function for use inside a compiled sampler.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from remarg.backend.devices import devices_for, on_device
from remarg.backend.hybrid_jit import hybrid_jit
from remarg.backend.processes import in_threads
from remarg.integrate.rule import Rule, candidates
from remarg.ir.pytree import form, record
from remarg.likelihood import hessian
from remarg.likelihood.hazards import check_hazards
from remarg.likelihood.integrals import Integrals
from remarg.likelihood.marginal import Evaluation, Marginal
from remarg.likelihood.parameters import Space
from remarg.likelihood.parts import Parts

_TOTAL_ERROR = 1e3  # times `tol`: what the subjects' errors may add up to
_LEAST_TOL = 1e-10  # below this, rounding is much of the estimated error


@dataclass(frozen=True)
class Point:
    """An objective at `z`. The value is -inf wherever it or its gradient could not be had.

    Attributes
    ----------
    details
        For each part, whatever its evaluation gave.
    """

    z: np.ndarray
    value: float
    gradient: np.ndarray
    log_likelihood: float
    details: Sequence[Any] = ()

    @classmethod
    def outside(cls, z: np.ndarray) -> Point:
        """Return a point at which nothing is evaluated."""
        return cls(z, -np.inf, np.zeros_like(z), -np.inf)


@hybrid_jit
def _evaluate(
    marginal: Marginal, space: Space, z: Any, rule: Rule, start: Any, weights: Any, slope: Any
) -> tuple[Evaluation, Array]:
    """Return a part's evaluation, and its value, log likelihood and `slope` times its gradient."""

    def log_density(z: Array) -> tuple[Array, Any]:
        result = marginal(space.params(z), rule, start)
        total = marginal.total(result)
        return total + space.weighted_prior(z, weights), (total, result)

    value, pull, (total, result) = jax.vjp(log_density, z, has_aux=True)
    return result, jnp.concatenate([jnp.stack([value, total]), pull(slope)[0]])


def _total_error(multipliers: np.ndarray, result: Evaluation) -> float:
    counted = multipliers > 0
    return multipliers[counted] @ result.error[counted]


@record
class TraceableTotal:
    """The log likelihood of parts on one device.

    Attributes
    ----------
    groups
        The parts' likelihoods and their warm starts, with those of one shape stacked.
    """

    space: Space
    groups: tuple[tuple[Marginal, Any], ...]

    def __call__(self, z: Array, rule: Rule) -> tuple[Array, Array]:
        """Return the value, which is NaN if an integral fails, and the gradient."""

        def one(part: tuple[Marginal, Any]) -> tuple[Array, Array]:
            def total(z: Array) -> Array:
                result = part[0](self.space.params(z), rule, part[1])
                sound = jnp.all(result.ok | (part[0].multipliers == 0))
                return part[0].total(result) * jnp.where(sound, 1, jnp.nan)

            return jax.value_and_grad(total)(z)

        def summed(group: tuple[Marginal, Any]) -> Any:
            if len(group[0].multipliers) == 1:
                return one(jax.tree.map(lambda leaf: leaf[0], group))
            return tuple(a.sum(axis=0) for a in lax.map(one, group))

        return jax.tree.map(lambda *terms: sum(terms), *map(summed, self.groups))


class Total:
    """The log likelihood of all parts, alone or as a log posterior.

    Parameters
    ----------
    weights
        Of the log prior and of the log Jacobian, or None for neither.
    sample
        The integrals of some subjects of a single part, to take in place of them all.

    Attributes
    ----------
    rules
        In order of cost. The last is verified.
    size
        The number of independent pieces of information, roughly.
    sees_all_mass
        Whether even the cheapest rule can overlook no second mode of an integrand.
    """

    def __init__(
        self,
        parts: Parts,
        space: Space,
        weights: tuple[float, float] | None,
        sample: Integrals | None = None,
    ) -> None:
        self.parts, self.space = parts, space
        self._integrals = [sample] if sample else [part.integrals for part in parts]
        # A crossed design may be one block, and yet hold as much information as it has units.
        levels = 0 if parts.distributed else sum(part.levels for part in parts)
        self.size = max(parts.people, levels, 1)
        self.size //= len(parts[0].integrals.batches) if sample else 1
        self._weights = None if weights is None else np.array(weights, float)
        devices = devices_for(parts[0].table.graph.values) if len(parts) > 1 else [None]
        self._devices = [devices[i % len(devices)] for i in range(len(parts))]
        self._space = on_device(space) if len(parts) == 1 else space
        chains = [integrals.integrators for integrals in self._integrals]
        self.rules: Sequence[Rule] = candidates(chains[0], parts[0].tol)
        self.sees_all_mass = all(each.sees_all_mass for chain in chains for each in chain)
        self._dynamic: dict[Rule, Rule] = {}

    def subsample(self) -> Total | None:
        """Return the same function of a systematic sample of the subjects, if they are many."""
        batches = self._integrals[0].batches
        if not batches or len(self.parts) > 1 or self.parts.distributed:
            return None
        weights = None if self._weights is None else tuple(self._weights / len(batches))
        return Total(self.parts, self.space, weights, batches[0][1])

    def _run(
        self, number: int, z: np.ndarray, rule: Rule, near: Point | None, slope: float
    ) -> tuple[Evaluation, np.ndarray]:
        integrals, device = self._integrals[number], self._devices[number]
        start = near.details[number].centre if near and np.isfinite(near.value) else None
        if rule not in self._dynamic:
            self._dynamic[rule] = rule.dynamic()

        def evaluate(marginal: Marginal, start: Any, is_first: bool) -> tuple[Evaluation, Any]:
            # The prior counts once, however many parts, processes and passes there are.
            counts = is_first and number == 0 and self.parts.offset == 0
            weights = None if self._weights is None else self._weights * counts
            settings = (self._dynamic[rule], start, weights, slope)
            return _evaluate(marginal, self._space, z, *settings, device=device)

        result, sums = integrals.run(evaluate, rule.verify, start, device)
        failures = np.count_nonzero((integrals.multipliers > 0) & ~result.ok)
        error = _total_error(integrals.multipliers, result) if rule.verify else 0
        return result, np.append([failures, error], sums)

    def __call__(
        self, z: np.ndarray, rule: Rule, near: Point | None = None, gradient: bool = True
    ) -> Point:
        run = partial(self._run, z=z, rule=rule, near=near, slope=float(gradient))
        # The first evaluation compiles, which threads would do once each.
        mapped = map if near is None else in_threads
        results, sums = zip(*mapped(run, range(len(self.parts))), strict=True)
        failures, error, value, total, *slope = self.parts.add_up(np.sum(sums, axis=0))
        if not failures and error > _TOTAL_ERROR * self.rules[-1].tol >= rule.tol > _LEAST_TOL:
            return self(z, replace(rule, tol=rule.tol / 10), near, gradient)
        sound = not failures and np.isfinite(value) and (not gradient or np.isfinite(slope).all())
        return Point(z, value if sound else -np.inf, np.array(slope), total, results)

    @property
    def has_hessian(self) -> bool:
        """Whether `hessian` can be had: for a single part, or a sample of it."""
        integrals = self._integrals[0]
        marginal = (integrals.batches[0][1] if integrals.batches else integrals).marginal
        is_single = len(self.parts) == 1 and not self.parts.distributed
        return is_single and hessian.has_hessian(marginal, self.space)

    def hessian(self, point: Point, rule: Rule, root: np.ndarray) -> np.ndarray:
        """Return the Hessian along the columns of a root, from one pass on an unverified rule."""

        def evaluate(marginal: Marginal, start: Any, is_first: bool) -> tuple[Evaluation, Any]:
            weights = None if self._weights is None else self._weights * is_first
            settings = (root, rule.dynamic(), start, weights)
            return hessian.evaluate(marginal, self._space, point.z, *settings)

        return np.asarray(self._integrals[0].run(evaluate, False, point.details[0].centre)[1])

    def of_part(self, number: int, z: np.ndarray, tol: float) -> Evaluation:
        """Return one part's log likelihoods by subject, verified to `tol` or to a looser own."""
        verified = self.rules[-1]
        return self._run(number, z, replace(verified, tol=max(verified.tol, tol)), None, 0.0)[0]

    def traceable(self, near: Point) -> TraceableTotal | None:
        """Return the log likelihood for use under `jit`, unless it takes several devices."""
        if self.parts.distributed or len(set(self._devices)) > 1:
            return None
        groups = defaultdict(list)
        for part, result in zip(self.parts, near.details, strict=True):
            chain = part.integrals.integrators
            start = result.centre if chain and chain[0].start() is not None else None
            groups[form((part.integrals.marginal, start))].append((part.integrals.marginal, start))
        stacked = [jax.tree.map(lambda *xs: np.stack(xs), *group) for group in groups.values()]
        return TraceableTotal(self.space, on_device(tuple(stacked)))

    def extrapolated(self, point: Point, step: np.ndarray, gain: float) -> Point:
        """Return the point a short Newton step away, without evaluating it."""
        priors = [0.0, 0.0]
        if self._weights is not None:
            priors = [self._weights[0] * self.space.log_prior(z) for z in (point.z, point.z + step)]
        total = point.log_likelihood + gain - (priors[1] - priors[0])
        return Point(point.z + step, point.value + gain, 0 * step, total, point.details)

    def require(self, point: Point) -> None:
        """Raise `AccuracyError` if an integral failed at a verified point."""
        for part, result in zip(self.parts, point.details, strict=True):
            part.require(result.ok | (part.subjects.multipliers == 0), result.error)
            check_hazards(part, self.space.params(point.z), result.centre)

    def error(self, point: Point) -> float:
        """Return the sum of the subjects' estimated errors at a verified point.

        It is NaN under a fixed rule, whose distance from the integral nothing measures.
        """
        if self.parts[0].options.rule is not None:
            return np.nan
        pairs = zip(self._integrals, point.details, strict=True)
        errors = [_total_error(integrals.multipliers, result) for integrals, result in pairs]
        return float(self.parts.add_up(sum(errors)))

    def contributions(self, point: Point) -> tuple[np.ndarray, np.ndarray]:
        """Return the independent terms of the total, and what each one's square counts for."""
        terms, times = [], []
        for part, result in zip(self.parts, point.details, strict=True):
            subjects, unowned = part.subjects, list(result.unowned.values())
            weights = 1 if subjects.weights is None else subjects.weights
            terms += [result.value, *unowned]
            times += [
                subjects.present * subjects.multipliers * weights,
                *map(np.ones_like, unowned),
            ]
        return np.concatenate(terms), np.concatenate(times)
