"""The parameters as one unconstrained vector."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from remarg.backend import function
from remarg.errors import FitError
from remarg.frontend.sites import Aspect, Kind, Support
from remarg.ir.pytree import record, static
from remarg.likelihood.bound import BoundModel


@record
class Space:
    """Maps a vector to the parameters, their log prior and the log Jacobian.

    Attributes
    ----------
    layout
        The name and unconstrained shape of each site in the vector, in order.
    """

    layout: tuple[tuple[str, tuple[int, ...]], ...] = static()
    function: function.Function

    @classmethod
    def of(cls, part: BoundModel, names: Sequence[str]) -> "Space":
        """Return the space of some sites; any others keep their initial values."""
        traced = part.traced
        for name in names:
            if traced.sites[name].is_discrete:
                raise FitError(
                    f"Site {name!r} is discrete, so it cannot be fitted. Add it to the effects "
                    "that are integrated out or, if it is an outcome, pass its observations."
                )
        free = traced.select(Aspect.FREE, names)
        # A prior that an effect reaches is inside the integral.
        priors = [
            n for n in (*names, *traced.named(Kind.FIXED)) if not traced.varies(Aspect.PRIOR, n)
        ]
        found = {
            Aspect.VALUE: part.table.inputs,
            Aspect.PRIOR: traced.select(Aspect.PRIOR, priors),
            Aspect.JACOBIAN: traced.select(Aspect.JACOBIAN, names),
            Aspect.STAND_IN: traced.select(Aspect.STAND_IN, names),
        }
        outputs = {(what, name): var for what, some in found.items() for name, var in some.items()}
        layout = tuple((name, traced.graph.shapes[var]) for name, var in free.items())
        return cls(layout, function.extract(traced.graph, free, outputs, free.values()))

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.layout]

    @property
    def sites(self) -> np.ndarray:
        """The site of each coordinate."""
        sizes = [np.prod(shape, dtype=int) for _, shape in self.layout]
        return np.repeat(np.array(self.names, object), np.array(sizes, int))

    def bounded(self, part: BoundModel) -> np.ndarray:
        """Tell which coordinates belong to a constrained parameter."""
        return np.array(
            [part.traced.sites[name].support != Support.REAL for name in self.sites], bool
        )

    def split(self, z: Any) -> dict[str, Any]:
        pieces, start = {}, 0
        for name, shape in self.layout:
            size = int(np.prod(shape, dtype=int))
            pieces[name], start = z[start : start + size].reshape(shape), start + size
        return pieces

    def join(self, pieces: Mapping[str, Any]) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(np.ravel(pieces[name]) for name in self.names)])

    def _arrays(self, z: Any, what: Aspect) -> dict[str, Any]:
        wanted = [key for key in self.function.code.outputs if key[0] == what]
        run = self.function.on_host if isinstance(z, np.ndarray) else self.function
        return {name: array for (_, name), array in run(self.split(z), wanted).items()}

    def params(self, z: Any) -> dict[str, Any]:
        """Return the inputs of the likelihood."""
        return self._arrays(z, Aspect.VALUE)

    def log_prior(self, z: Any) -> Any:
        return sum(a.sum() for a in self._arrays(z, Aspect.PRIOR).values()) + self.log_stand_in(z)

    def log_stand_in(self, z: Any) -> Any:
        """Return the part of the log prior that numpyro lacks: that of unused imputations."""
        return sum(array.sum() for array in self._arrays(z, Aspect.STAND_IN).values())

    def log_jacobian(self, z: Any) -> Any:
        return sum(self._arrays(z, Aspect.JACOBIAN).values())


def unremarkable(size: int) -> np.ndarray:
    """Return an unconstrained point with no zero and no tie, where no identity holds by chance."""
    return 0.3 + np.cos(np.arange(size)) / 5


def unconstrain(
    part: BoundModel, space: Space, values: Mapping[str, Any], others: np.ndarray
) -> np.ndarray:
    """Return the vector with these constrained values, and with `others` where none is given."""
    params = part.params({**site_values(part, space, others, space.names), **values})
    inverse = part.function({}, part.traced.select(Aspect.INVERSE, space.names)).on_host(params)
    return np.nan_to_num(space.join(inverse), posinf=20, neginf=-20)


def site_values(
    part: BoundModel, space: Space, z: np.ndarray, names: Sequence[str]
) -> dict[str, Any]:
    """Return the values of sites that no effect reaches, deterministic ones included."""

    def make() -> function.Function:
        free, values = (
            part.traced.select(Aspect.FREE, space.names),
            part.traced.select(Aspect.VALUE, names),
        )
        return function.extract(part.traced.graph, free, values, free.values())

    return part.cached(("sites", space.layout, tuple(names)), make).on_host(space.split(z))
