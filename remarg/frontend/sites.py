"""The records that describe a model's sites, and the names of the arrays that each site has.

The recorder fills these in while it traces a model, and every later layer reads them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto

from jax import Array

from remarg.ir.build import mark


class Kind(StrEnum):
    """What a site is to the likelihood."""

    PARAMETER = auto()  # a latent sample site that is not integrated out
    EFFECT = auto()  # a latent sample site that is integrated out
    OBSERVED = auto()
    FACTOR = auto()  # numpyro.factor
    DETERMINISTIC = auto()
    PARAM = auto()  # numpyro.param, which has no prior
    FIXED = auto()  # a latent site that a handler gives a value


FITTED = (Kind.PARAMETER, Kind.PARAM)
OUTCOMES = (Kind.OBSERVED, Kind.FACTOR)


class Support(StrEnum):
    """The set in which a site's values lie."""

    REAL = auto()
    BOUNDED = auto()
    CORRELATION = auto()  # the Cholesky factor of a correlation matrix
    DISCRETE = auto()
    LABEL = auto()  # discrete, and a class rather than a number


class Aspect(StrEnum):
    """One of the arrays that a site may have in the traced program."""

    VALUE = auto()
    VALID = auto()  # whether the value is in the support
    MASK = auto()
    WEIGHT = auto()  # the factor of numpyro's `scale`
    PRIOR = auto()  # the log density of a parameter's value, or of an effect's coordinates

    # Of a parameter
    FREE = auto()  # its unconstrained coordinates
    INVERSE = auto()  # those coordinates, as a function of its value
    JACOBIAN = auto()  # the log Jacobian of the map from them to the value
    GIVEN = auto()  # whether `params` has a value for it, if it may go without
    UNUSED_PRIOR = auto()  # a proper log density for its unused elements

    # Of an effect
    REAL = auto()  # the continuous coordinates over which it is integrated
    CODE = auto()  # the discrete ones, which count from 0
    STATES = auto()  # how many values a code takes, if finitely many
    DENSITY = auto()  # the log density of its value
    PEAK = auto()  # a log density that peaks at the effect's mode, if PRIOR does not
    VOLUME = auto()  # the log Jacobian of the map from its coordinates to its value
    SCALE = auto()  # the scale, or the root of the covariance, that standardises it
    MEAN = auto()  # under its prior
    LOCATION = auto()  # of a normal or lognormal state in a scan, given the steps before
    UNMASKED = auto()  # of a masked effect: DENSITY without the mask
    NEEDED_PRIOR = auto()  # of a masked state: PRIOR, but 0 once no later step counts

    # Of an outcome
    DATA = auto()  # its log likelihood, by row
    LOW = auto()  # the ends of a support that is a range of integers
    HIGH = auto()
    EVENT = auto()  # whether an event time is an event, and not censored
    ERROR = auto()  # of the quadrature of an event time's cumulative hazard


COORDINATES = (Aspect.REAL, Aspect.CODE)

type Key = tuple[Aspect, str]  # one array of the site with this name


def marked(array: Array, aspect: Aspect, name: str, varying: bool = False) -> Array:
    """Mark a site's array, so that the graph can be given other values for it.

    It is `varying` if it depends on the effects.
    """
    return mark(array, f"{aspect} {name}", varying=varying)


def key_of_mark(label: str) -> Key:
    """Return the aspect and the site that `marked` wrote into one of a graph's marks."""
    aspect, name = label.split(" ", 1)
    return Aspect(aspect), name


@dataclass(frozen=True)
class Site:
    """A site as the model declares it.

    Attributes
    ----------
    plates
        The plate on each axis that has one.
    batch, free
        How many leading axes are batch axes, and how many are independent under the site's law.
    family
        The name of its distribution's class.
    conditioned
        Whether a handler gave an observed site its value.
    auxiliary
        Whether `reparam` made the site.
    line
        The file and the instruction at which the model declares it.
    scan
        The number of the `scan` that declares it, if one does. Its first axis is then time.
    """

    name: str
    kind: Kind
    shape: tuple[int, ...]
    plates: Mapping[int, str] = field(default_factory=dict)
    batch: int = 0
    free: int = 0
    support: Support = Support.REAL
    family: str = ""
    conditioned: bool = False
    auxiliary: bool = False
    line: tuple[str, int] | None = None
    scan: int | None = None

    @property
    def is_discrete(self) -> bool:
        return self.support in (Support.DISCRETE, Support.LABEL)
