"""Rules that a user may ask for by name, in place of the automatic one."""

from dataclasses import dataclass, field
from numbers import Integral

from remarg.errors import StructureError

_MOST_NODES = 300


@dataclass(frozen=True)
class GaussHermite:
    """Adaptive Gauss-Hermite quadrature with `n` nodes per effect, as ``nAGQ=n`` in lme4.

    The nodes are centred at each subject's mode and scaled by the exact Hessian there. No
    tolerance is promised.
    """

    n: int

    def __post_init__(self) -> None:
        if not isinstance(self.n, Integral) or not 1 <= self.n <= _MOST_NODES:
            raise StructureError(
                f"GaussHermite needs a whole number of nodes from 1 to {_MOST_NODES}, not "
                f"{self.n!r}."
            )


@dataclass(frozen=True)
class Laplace(GaussHermite):
    """Laplace's approximation with the exact Hessian, jointly over all grouping factors.

    It is the value that glmmTMB reports. No tolerance is promised.
    """

    n: int = field(default=1, init=False, repr=False)
