"""What a fitter sees: a smooth function of one vector, on a rule of its choice."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from remarg.inference.space import Space
from remarg.likelihood.hazards import check_hazards
from remarg.likelihood.marginal import Marginal
from remarg.likelihood.part import Part
from remarg.likelihood.parts import Parts
from remarg.program.function import on_device
from remarg.program.processes import in_threads
from remarg.program.steered import steered
from remarg.quadrature.continuous import Continuous, cheap_efforts
from remarg.quadrature.laplace import Joint
from remarg.quadrature.task import Effort

_CROWD = 300_000  # subjects, whose errors would surely add up to more than a total is allowed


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


class Objective(Protocol):
    """A function to maximise.

    Attributes
    ----------
    efforts
        Rules in order of cost. The last is verified.
    size
        The number of independent pieces of information, roughly.
    """

    efforts: Sequence[Effort]
    size: int

    def __call__(
        self, z: np.ndarray, effort: Effort, near: Point | None = None, gradient: bool = True
    ) -> Point: ...


def log_density(
    marginal: Marginal, space: Space, z: Any, effort: Effort, start: Any, weights: Any
) -> tuple[Any, Any]:
    """Return a part's total, plus the log prior and the log Jacobian if `weights` are given."""
    result = marginal(space.params(z), effort, start)
    value = total = result.total(marginal.multipliers)
    if weights is not None:
        value = total + weights[0] * space.log_prior(z) + weights[1] * space.log_jacobian(z)
    return value, (total, result)


@steered
def _evaluate(
    marginal: Marginal, space: Space, z: Any, effort: Effort, start: Any, weights: Any, slope: Any
) -> tuple[Any, Any]:
    at = partial(log_density, marginal, space, effort=effort, start=start, weights=weights)
    value, pull, (total, result) = jax.vjp(at, z, has_aux=True)
    failures = jnp.sum(~result.ok & (marginal.multipliers > 0))
    error = jnp.sum(marginal.multipliers * result.error)
    return jnp.concatenate([jnp.stack([value, total, failures, error]), pull(slope)[0]]), result


class Total:
    """The log likelihood of all parts, alone or as a log posterior.

    Parameters
    ----------
    weights
        Of the log prior and of the log Jacobian, or None for neither.
    """

    def __init__(self, parts: Parts, space: Space, weights: tuple[float, float] | None) -> None:
        self.parts, self.space = parts, space
        # A crossed design may be one block, and yet hold as much information as it has units.
        levels = 0 if parts.distributed else sum(part.levels for part in parts)
        self.size = max(parts.people, levels, 1)
        self._weights = None if weights is None else np.array(weights, float)
        devices = jax.local_devices()
        self._devices = [
            devices[i % len(devices)] if len(parts) > 1 else None for i in range(len(parts))
        ]
        self._space = on_device(space) if len(parts) == 1 else space
        self._dials: dict[Effort, Effort] = {}
        self.efforts: Sequence[Effort] = [parts[0].effort]
        if dims := [stage.dim for stage in parts[0].stages if isinstance(stage, Continuous)]:
            self.efforts = [*cheap_efforts(parts[0].effort.tol, max(dims)), parts[0].effort]
        self._crowded = bool(dims) and self.size > _CROWD and parts[0].effort.tol > 1e-10

    def _run(
        self, number: int, z: np.ndarray, effort: Effort, near: Point | None, slope: float
    ) -> Any:
        part, device = self.parts[number], self._devices[number]
        marginal = part.marginal if device is None else part.on(device)
        # The prior counts once, however many parts and processes there are.
        first = number == 0 and self.parts.offset == 0
        weights = self._weights if self._weights is None else self._weights * first
        start = cold_start(part, device)
        if start is not None and near is not None and np.isfinite(near.value):
            start = near.details[number].centre
        sums, result = _evaluate(
            marginal, self._space, z, effort, start, weights, slope, device=device
        )
        return np.asarray(sums), result

    def __call__(
        self, z: np.ndarray, effort: Effort, near: Point | None = None, gradient: bool = True
    ) -> Point:
        if self._crowded and effort == self.efforts[-1]:
            effort = Effort(effort.tol / 10)
        if effort not in self._dials:
            self._dials[effort] = effort.dial()
        run = partial(self._run, z=z, effort=self._dials[effort], near=near, slope=float(gradient))
        # The first evaluation compiles, which threads would do once each.
        mapped = map if near is None else in_threads
        sums, results = zip(*mapped(run, range(len(self.parts))), strict=True)
        value, total, failures, error, *slope = self.parts.add_up(np.sum(sums, axis=0))
        if (
            effort.verify
            and not failures
            and error > 1e3 * self.efforts[-1].tol >= effort.tol > 1e-10
        ):
            # Errors add up over subjects, and the total has a promise of its own.
            return self(z, Effort(effort.tol / 10), near, gradient)
        sound = not failures and np.isfinite(value) and (not gradient or np.isfinite(slope).all())
        return Point(z, value if sound else -np.inf, np.array(slope), total, results)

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
            idle = np.asarray(part.marginal.multipliers) == 0
            part.require(np.asarray(result.ok) | idle, result.error)
            check_hazards(part, self.space.params(point.z), jax.device_get(result.centre))

    def contributions(self, point: Point) -> tuple[np.ndarray, np.ndarray]:
        """Return the independent terms of the total, and what each one's square counts for."""
        terms, times = [], []
        for part, result in zip(self.parts, point.details, strict=True):
            subjects, loose = part.subjects, list(result.loose.values())
            weights = 1 if subjects.weights is None else subjects.weights
            terms += [np.asarray(result.value)[: len(subjects)], *loose]
            times += [subjects.present * subjects.multipliers * weights, *map(np.ones_like, loose)]
        return np.concatenate(terms), np.concatenate(times)


def cold_start(part: Part, device: Any = None) -> Any:
    """Return where the first stage's mode search starts, or None if it has no search."""
    stage = part.stages[0] if part.stages else None
    if isinstance(stage, Continuous) or (isinstance(stage, Joint) and not stage.gaussian):
        return part.cached(("start", device), lambda: jax.device_put(stage.start(), device))
    return None
