"""The parameters as one unconstrained vector z, on which fits and samplers work.

A `Space` is made from a bound model and some of its sites. It takes z, and gives the constrained
parameters, their log prior and the log Jacobian: in numpy for a numpy z, and otherwise in JAX.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from remarg.backend.function import Function, extract
from remarg.errors import FitError
from remarg.frontend.sites import FITTED, Aspect, Kind, Support
from remarg.ir.pytree import record, static
from remarg.ir.types import AnyArray, Scalar
from remarg.likelihood.bound import BoundModel

_NEAR_BOUNDARY = 20  # on a log or logit scale; stands for a starting value that is on a boundary


def flatten(arrays: Iterable[ArrayLike]) -> np.ndarray:
    """Return the elements of some arrays, which may be none, as one vector."""
    return np.concatenate([np.zeros(0), *map(np.ravel, arrays)])


def unflatten(z: AnyArray, layout: Iterable[tuple[str, tuple[int, ...]]]) -> dict[str, AnyArray]:
    """Cut a vector into arrays with these names and shapes."""
    pieces, start = {}, 0
    for name, shape in layout:
        pieces[name] = z[start : start + prod(shape)].reshape(shape)
        start += prod(shape)
    return pieces


@record
class Space:
    """Maps a vector to the parameters, their log prior and the log Jacobian.

    Attributes
    ----------
    layout
        The name and unconstrained shape of each site in the vector, in order.
    """

    layout: tuple[tuple[str, tuple[int, ...]], ...] = static()
    function: Function

    @classmethod
    def of(cls, part: BoundModel, names: Sequence[str]) -> Space:
        """Return the space of some sites; any others keep their initial values."""
        traced = part.traced
        for name in names:
            if part.sites[name].is_discrete:
                raise FitError(
                    f"Site {name!r} is discrete, so it cannot be fitted. Add it to the effects "
                    "that are integrated out or, if it is an outcome, pass its observations."
                )
        free = traced.select(Aspect.FREE, names)
        # A prior that an effect reaches is inside the integral.
        with_prior = (*names, *part.named(Kind.FIXED))
        priors = [name for name in with_prior if not traced.varies(Aspect.PRIOR, name)]
        found = {
            Aspect.VALUE: part.table.inputs,
            Aspect.PRIOR: traced.select(Aspect.PRIOR, priors),
            Aspect.JACOBIAN: traced.select(Aspect.JACOBIAN, names),
            Aspect.UNUSED_PRIOR: traced.select(Aspect.UNUSED_PRIOR, names),
        }
        outputs = {(what, name): var for what, some in found.items() for name, var in some.items()}
        layout = tuple((name, traced.graph.shapes[var]) for name, var in free.items())
        return cls(layout, extract(traced.graph, free, outputs, free.values()))

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.layout]

    @property
    def sites(self) -> np.ndarray:
        """The site of each coordinate."""
        return np.array([name for name, shape in self.layout for _ in range(prod(shape))], object)

    def bounded(self, part: BoundModel) -> np.ndarray:
        """Tell which coordinates belong to a constrained parameter."""
        return np.array([part.sites[name].support != Support.REAL for name in self.sites], bool)

    def split(self, z: AnyArray) -> dict[str, AnyArray]:
        """Return each site's unconstrained coordinates."""
        return unflatten(z, self.layout)

    def join(self, pieces: Mapping[str, ArrayLike]) -> np.ndarray:
        return flatten(pieces[name] for name in self.names)

    def _arrays(self, z: AnyArray, what: Aspect) -> dict[str, Any]:
        wanted = [(aspect, name) for aspect, name in self.function.code.outputs if aspect == what]
        run = self.function.on_host if isinstance(z, np.ndarray) else self.function
        return {name: array for (_, name), array in run(self.split(z), wanted).items()}

    def params(self, z: AnyArray) -> dict[str, Any]:
        """Return the inputs of the likelihood."""
        return self._arrays(z, Aspect.VALUE)

    def log_prior(self, z: AnyArray) -> Scalar:
        """Return the log prior density of the constrained parameters."""
        return sum(a.sum() for a in self._arrays(z, Aspect.PRIOR).values()) + self.log_stand_in(z)

    def log_stand_in(self, z: AnyArray) -> Any:
        """Return the part of the log prior that numpyro lacks: that of unused imputations."""
        return sum(array.sum() for array in self._arrays(z, Aspect.UNUSED_PRIOR).values())

    def log_jacobian(self, z: AnyArray) -> Scalar:
        return sum(self._arrays(z, Aspect.JACOBIAN).values())

    def weighted_prior(self, z: AnyArray, weights: AnyArray | None) -> Scalar:
        """Return the log prior and the log Jacobian, each times its weight, or 0 with none."""
        if weights is None:
            return 0.0
        return weights[0] * self.log_prior(z) + weights[1] * self.log_jacobian(z)

    def log_density(self, z: AnyArray) -> Scalar:
        """Return the log prior density of z itself."""
        return self.log_prior(z) + self.log_jacobian(z)


def unremarkable(size: int) -> np.ndarray:
    """Return an unconstrained point with no zero and no tie, where no identity holds by chance."""
    return 0.3 + np.cos(np.arange(size)) / 5


def starting_point(part: BoundModel, space: Space, start: object = None) -> np.ndarray:
    """Return z at the user's values where given, a param's initial value, and otherwise zero."""
    z = space.join(part.function({}, part.traced.select(Aspect.FREE, space.names)).on_host({}))
    if start is None:
        return z
    given = part.values("start", start, space.names, ())
    params = part.params(site_values(part, space, z, space.names) | given)
    inverse = part.function({}, part.traced.select(Aspect.INVERSE, space.names)).on_host(params)
    return np.nan_to_num(space.join(inverse), posinf=_NEAR_BOUNDARY, neginf=-_NEAR_BOUNDARY)


def derived_sites(part: BoundModel, fitted: Iterable[str]) -> list[str]:
    """Return the deterministic sites that depend on nothing but the data and these parameters."""
    traced, others = part.traced, set(part.visible(*FITTED)) - set(fitted)
    unknown = traced.graph.reached(traced.select(Aspect.VALUE, others).values())
    derived = traced.select(Aspect.VALUE, part.visible(Kind.DETERMINISTIC))
    return [name for name, var in derived.items() if var not in unknown]


def site_values(
    part: BoundModel, space: Space, z: np.ndarray, names: Sequence[str]
) -> dict[str, np.ndarray]:
    """Return the values of sites that no effect reaches, deterministic ones included."""

    def make() -> Function:
        traced = part.traced
        free = traced.select(Aspect.FREE, space.names)
        return extract(traced.graph, free, traced.select(Aspect.VALUE, names), free.values())

    return part.cached(("sites", space.layout, tuple(names)), make).on_host(space.split(z))
