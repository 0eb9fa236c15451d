"""Means and modes of a model's arrays, over the effects' prior or their law given the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.likelihood.part import Part
from remarg.model.integrand import Integrand, Readout
from remarg.program.pytree import record, static
from remarg.program.steered import steered
from remarg.quadrature.laplace import Joint
from remarg.quadrature.task import Effort, Task, rounding

_DEPTHS = (20.0, 32.0, 48.0, 72.0, 110.0)


@record
class _Powers:
    """A readout's arrays less an origin, and perhaps their squares or their classes' indicators."""

    readout: Readout
    origin: Mapping[int, Array]
    classes: tuple[tuple[int, int], ...] = static()

    def _expand(self, arrays: Mapping[int, Array], power: Any, indicator: Any) -> dict[Any, Array]:
        classes = dict(self.classes)
        return {
            (i, k): indicator(array[..., None], classes[i]) if i in classes else power(i, array, k)
            for i, array in arrays.items()
            for k in ((1, 2) if i in self.origin else (1,))
        }

    def __call__(self, points: tuple[Any, ...]) -> dict[Any, Array]:
        return self._expand(
            self.readout(points),
            lambda i, array, k: (array.astype(float) - self.origin.get(i, 0.0)) ** k,
            lambda code, count: (code == jnp.arange(count)).astype(float),
        )

    def owners(self, depth: int) -> dict[Any, Array]:
        return self._expand(
            self.readout.owners(depth),
            lambda i, owner, k: owner,
            lambda owner, count: jnp.broadcast_to(owner, (*owner.shape[:-1], count)),
        )


@steered
def _average(integrand: Integrand, powers: _Powers, params: Any, effort: Effort) -> Any:
    task = Task(integrand.given(params), effort)
    powers = _Powers(powers.readout.given(params), powers.origin, powers.classes)
    (value, error, _), means = task.stage.average(task, powers)
    return (error <= effort.tol + 2 * rounding(value)) & jnp.isfinite(value), error, means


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
            layout = part.layout(roles, terms)
            peaks = part.proved.numbers(["peak" if role == "prior" else role for role in roles])
            return cls(part, layout.integrand(), layout.readout(terms), layout.integrand(peaks))

        return part.cached(("average", tuple(roles), tuple(terms)), make)

    @property
    def tol(self) -> float:
        return self.part.tolerance(self.integrand.stages)

    def at_mode(self, params: Mapping[str, Any]) -> dict[int, np.ndarray]:
        found = _modes(self.integrand, self.peaked, self.readout, params, Effort(self.tol))
        return jax.device_get(found)

    def efforts(self) -> list[Effort]:
        """Return ever finer and wider rules: one that fits the integrand may not fit its product."""
        stages = [stage for stage in self.integrand.stages if not isinstance(stage, Joint)]
        dim = sum(stage.dim for stage in stages)
        first, growth = {1: (33, 2.0), 2: (25, 1.5)}.get(dim, (15, 1.3))
        return [
            Effort(self.tol, True, True, int(first * growth**k), depth).dial()
            for k, depth in enumerate(_DEPTHS)
        ]

    def once(self, params: Any, effort: Effort, origin: Any = None, classes: Any = ()) -> dict:
        powers = _Powers(self.readout, origin or {}, tuple(classes))
        ok, error, means = jax.device_get(_average(self.integrand, powers, params, effort))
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
        for enough, effort in zip(efforts, efforts[1:], strict=False):  # noqa: B007
            means, settled = self.once(params, effort, origin, classes), {}
            for (i, k), mean in means.items():
                size = np.abs(np.nan_to_num(mean, posinf=0, neginf=0))
                spread = np.sqrt(means[i, 2]) if (i, 2) in means else size.mean() + 1e-9
                scale = size + (np.fmin(spread, 1 + size) if k == 1 else 0)
                settled[i, k] = np.isclose(mean, last[i, k], rtol=0, atol=3 * self.tol * scale)
            if all(map(np.all, settled.values())):
                break
            last = means
        return {key: np.where(settled[key], mean, np.nan) for key, mean in means.items()}, enough
