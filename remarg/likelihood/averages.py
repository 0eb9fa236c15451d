"""Means and modes of a model's arrays, over the effects' prior or their law given the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.likelihood.part import Part
from remarg.model.integrand import Integrand, Readout
from remarg.program.pytree import is_traced, record, static
from remarg.program.steered import steered
from remarg.quadrature.continuous import Continuous, cheap_efforts
from remarg.quadrature.task import Effort, Task, rounding

_DEPTHS = (20.0, 32.0, 48.0, 72.0, 110.0)
_KINKED = 0.05  # the relative change allowed in a mean absolute value, which converges slowly
_ROUGH = 1e-4  # the relative error allowed in a mean at one of many draws


def unpadded(array: Any, shape: Sequence[int]) -> Any:
    """Return the model's own elements of an array from compiled code, which may have more."""
    return array[(*map(slice, shape), ...)]


@record
class Powers:
    """A readout's arrays less an origin, by power, or else their classes' indicators.

    The square comes with an origin. "Power" 0 is the absolute value, which tells if a mean exists.
    """

    readout: Any
    origin: Mapping[int, Any]
    classes: tuple[tuple[int, int], ...] = static()

    def _expand(self, arrays: Mapping[int, Array], power: Any, indicator: Any) -> dict[Any, Array]:
        classes = dict(self.classes)
        return {
            (i, k): indicator(array[..., None], classes[i]) if i in classes else power(i, array, k)
            for i, array in arrays.items()
            for k in ((1,) if i in classes else (0, 1, 2) if i in self.origin else (0, 1))
        }

    def __call__(self, points: tuple[Any, ...]) -> dict[Any, Array]:
        def power(i: int, array: Array, k: int) -> Array:
            offset = array.astype(float) - self.origin.get(i, 0.0)
            return offset**k if k else jnp.abs(offset)

        return self._expand(
            self.readout(points),
            power,
            lambda code, count: (code == jnp.arange(count)).astype(float),
        )

    def owners(self, depth: int) -> dict[Any, Array]:
        return self._expand(
            self.readout.owners(depth),
            lambda i, owner, k: owner,
            lambda owner, count: jnp.broadcast_to(owner, (*owner.shape[:-1], count)),
        )


@steered
def averaged(integrand: Any, powers: Powers, params: Any, effort: Effort, tol: Any) -> Any:
    """Return whether each subject's integral is sound, its error, and the means."""
    task = Task(integrand.given(params), effort)
    powers = Powers(powers.readout.given(params), powers.origin, powers.classes)
    (value, error, _), means = task.stage.average(task, powers)
    return (error <= tol + 2 * rounding(value)) & jnp.isfinite(value), error, means


@steered
def _modes(
    integrand: Integrand, peaked: Integrand, readout: Readout, params: Any, effort: Any
) -> Any:
    return readout.given(params)(Task(integrand.given(params), effort).mode(peaked.given(params)))


@dataclass(frozen=True)
class Average:
    """Some of a model's terms, by number, ready to be averaged over the effects."""

    part: Part
    integrand: Integrand
    readout: Readout
    peaked: Integrand

    @classmethod
    def of(cls, part: Part, roles: Sequence[str], terms: Sequence[int]) -> "Average":
        def make() -> Average:
            layout = part.layout(roles, [part.proved.terms[i].var for i in terms])
            peaks = part.proved.numbers(["peak" if role == "prior" else role for role in roles])
            return cls(part, layout.integrand(), layout.readout(terms), layout.integrand(peaks))

        return part.cached(("average", tuple(roles), tuple(terms)), make)

    @property
    def tol(self) -> float:
        return self.part.tolerance(self.integrand.stages)

    def _own(self, term: int, array: Any) -> np.ndarray:
        part = self.part
        return unpadded(
            array if is_traced(array) else np.asarray(array),
            part.traced.graph.shapes[part.proved.terms[term].var],
        )

    def on_rule(self, params: Any, effort: Effort, origin: Any, classes: Any) -> Any:
        powers = Powers(self.readout, origin, classes)
        return averaged(self.integrand, powers, params, effort, self.tol)

    def _means(self, params: Any, effort: Effort, origin: Any = None, classes: Any = ()) -> Any:
        padded = {i: np.zeros(self.readout.owners(0)[i].shape) for i in origin or {}}
        for i, array in padded.items():
            unpadded(array, origin[i].shape)[...] = origin[i]
        ok, error, means = self.on_rule(params, effort, padded, tuple(classes))
        return ok, error, {key: self._own(key[0], mean) for key, mean in means.items()}

    def at_mode(self, params: Mapping[str, Any]) -> dict[int, Any]:
        found = _modes(self.integrand, self.peaked, self.readout, params, Effort(self.tol))
        return {i: self._own(i, array) for i, array in found.items()}

    @property
    def dim(self) -> int:
        return sum(stage.dim for stage in self.integrand.stages if isinstance(stage, Continuous))

    def efforts(self) -> list[Effort]:
        """Return ever finer and wider rules: one may fit the integrand and not its product."""
        first, growth = {1: (33, 2.0), 2: (25, 1.5)}.get(self.dim, (15, 1.3))
        # Heavy tails need more nodes than these anyway; then only a tighter `tol` changes the step.
        tighter = 1 if self.dim > 2 else 10
        return [
            Effort(max(self.tol / tighter**k, 1e-13), True, True, int(first * growth**k), d).dial()
            for k, d in enumerate(_DEPTHS)
        ]

    def once(self, params: Any, effort: Effort, origin: Any = None, classes: Any = ()) -> dict:
        ok, error, means = self._means(params, effort, origin, classes)
        self.part.require(ok, error)
        return means

    def settle(
        self, params: Any, origin: Any = None, classes: Any = ()
    ) -> tuple[dict[tuple[int, int], np.ndarray], Effort]:
        """Return means by (term, power), NaN where they do not settle, and a rule that was enough.

        Parameters
        ----------
        origin
            For the terms whose second moment is wanted too, the point that moments are about.
        classes
            Pairs of a term that is a code, and how many of its values' probabilities are wanted.
        """
        efforts = self.efforts()
        last = self.once(params, efforts[0], origin, classes)
        for enough, effort in pairwise(efforts):  # noqa: B007
            means, settled = self.once(params, effort, origin, classes), {}
            for (i, k), mean in means.items():
                size = np.abs(np.nan_to_num(mean, posinf=0, neginf=0))
                spread = np.sqrt(means[i, 2]) if (i, 2) in means else _size(mean)
                allowed = 3 * self.tol * (size + (np.fmin(spread, 1 + size) if k == 1 else 0))
                allowed = allowed if k else _KINKED * size + 1e-12
                settled[i, k] = np.isclose(mean, last[i, k], rtol=0, atol=allowed)
                if k == 1:
                    settled[i, k] &= settled.get((i, 0), True)
            if all(map(np.all, settled.values())):
                break
            last = means
        return {key: np.where(settled[key], mean, np.nan) for key, mean in means.items()}, enough

    def quickest(self, points: Sequence[Any]) -> Effort:
        """Return the cheapest rule that gives nearly the settled means at all these parameters."""
        truths, enough = zip(*map(self.settle, points), strict=True)
        bound = max(_ROUGH, 2 * self.tol)

        def suffices(effort: Effort, params: Any, truth: Mapping[Any, np.ndarray]) -> bool:
            means = self._means(params, effort)[2]
            return all(
                np.allclose(means[key], mean, bound, bound * _size(mean) / 10, equal_nan=True)
                for key, mean in truth.items()
                if key[1]
            )

        for effort in (effort.dial() for effort in cheap_efforts(self.tol, self.dim)):
            if all(suffices(effort, *pair) for pair in zip(points, truths, strict=True)):
                return effort
        return max(enough, key=lambda effort: int(effort.nodes))


def _size(mean: np.ndarray) -> float:
    return float(np.abs(np.nan_to_num(mean, posinf=0, neginf=0)).mean()) + 1e-9
