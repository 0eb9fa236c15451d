"""Rules that a user may ask for by name, in place of the automatic one.

They are plain descriptions. `plan.py` turns them into the integrators of `laplace.py`
and `hermite.py`.
"""

from dataclasses import dataclass, field
from numbers import Integral

from remarg.errors import StructureError

_MOST_NODES = 300  # past this the outer weights underflow


@dataclass(frozen=True)
class GaussHermite:
    """Adaptive Gauss-Hermite quadrature with `n` nodes per effect, as ``nAGQ=n`` in lme4.

    The nodes are centred at each subject's mode and scaled by the exact Hessian there. No
    tolerance is promised.

    Parameters
    ----------
    n : int
        The number of nodes along each effect, from 1 to 300. One is Laplace's method.

    Raises
    ------
    StructureError
        If `n` is not such a number.

    Examples
    --------
    >>> import numpyro, numpyro.distributions as dist, remarg
    >>> def model():
    ...     b = numpyro.sample("b", dist.Normal(0, 4))
    ...     numpyro.sample("y", dist.Binomial(7, logits=b), obs=0)
    >>> rules = [remarg.GaussHermite(3), remarg.GaussHermite(71), None]
    >>> [f"{remarg.marginalize(model, 'b', rule=rule).bind().total():.3f}" for rule in rules]
    ['-1.323', '-1.268', '-1.268']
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

    Examples
    --------
    >>> import numpyro, numpyro.distributions as dist, remarg
    >>> def model():
    ...     b = numpyro.sample("b", dist.Normal(0, 4))
    ...     numpyro.sample("y", dist.Binomial(7, logits=b), obs=0)
    >>> rules = [remarg.Laplace(), None]
    >>> [f"{remarg.marginalize(model, 'b', rule=rule).bind().total():.3f}" for rule in rules]
    ['-1.325', '-1.268']
    """

    n: int = field(default=1, init=False, repr=False)
