"""The separate modes of a posterior, and the share of each point that belongs to each.

A chain runs in one mode's whitened coordinates at a time, on the posterior times that mode's share.
The shares add up to one everywhere, so a Metropolis move to the same coordinates about another mode
leaves the whole posterior invariant (Pompe, Holmes and Łatuszyński, 2020, Annals of Statistics).

`find_modes` takes the log posterior and gives its modes, from which `Shares` are made.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import log_softmax

from remarg.errors import FitError
from remarg.fitting.ascent import ROUGH_GAIN
from remarg.fitting.convergence import approach
from remarg.fitting.curvature import shortened
from remarg.fitting.estimates import jacobian
from remarg.fitting.objective import Objective
from remarg.fitting.search import NEAR_STEPS, NotFinite, Search
from remarg.fitting.starts import rough_searches
from remarg.ir.pytree import record
from remarg.ir.types import AnyArray
from remarg.likelihood import form
from remarg.likelihood.parameters import Space, starting_point
from remarg.likelihood.total import Point, Total

_CLOSE = 0.1  # sds from a mode, which only has to centre the chains
_CONTENDING = 15.0  # a rough search that ends this far below the best is not finished
_NEGLIGIBLE = 8.0  # the log of the ratio of masses past which a mode is left out
_APART = 3.0  # sds between two modes; nearer ones are within a trajectory's reach
_LEVEL = 0.05  # the difference in height that the search leaves between two relabellings
_ROUNDING = 1e-9  # lets two values be equal where neither has any uncertainty
_MOST_AXES, _SCAN = 6, 24  # the coordinates that are searched one by one, and the points on each
_REACHES = np.geomspace(0.25, 64, 17)  # from a mode, to find the range of a narrow or a vague prior
_DEGREES = 5.0  # of the t densities behind the shares, whose tails keep the borders gentle


class Mode(NamedTuple):
    """A maximum of the log posterior, and a root of the inverse of the negative Hessian there."""

    point: Point
    root: np.ndarray

    @property
    def log_mass(self) -> float:
        """Laplace's approximation, up to a constant."""
        return self.point.value + np.linalg.slogdet(self.root).logabsdet

    def is_near(self, z: np.ndarray) -> bool:
        return bool(np.linalg.norm(np.linalg.solve(self.root, z - self.point.z)) < _APART)


def _finished(search: Search) -> Mode | None:
    """Return the mode that a search leads to. A funnel has none, and yet can be sampled."""
    with suppress(FitError):
        approach(search, _CLOSE)
        if search.free.all():
            return Mode(search.point, shortened(search.curvature.root, search.bounded, 2))
    return None


def _mirrored(search: Search) -> Iterator[Search]:
    """Yield searches from a mode's mirror images, where a valley lies between.

    A loading, or the scale of a symmetric effect, fits as well with the other sign.
    """
    z, objective, sites = search.point.z, search.objective, search.objective.space.sites
    flips = [~search.bounded, *(sites == name for name in dict.fromkeys(sites))]
    for flip in np.unique([*flips, *np.eye(len(z), dtype=bool)[:_MOST_AXES]], axis=0):
        image = search.branch(np.where(flip, -z, z))
        if image and image.point.value > search.point.value - _CONTENDING:
            middle = objective(np.where(flip, 0, z), search.rule, gradient=False)
            if middle.value < image.point.value:
                yield image


def _prior_range(space: Space, z: np.ndarray, j: int) -> np.ndarray:
    """Return evenly spaced values of a coordinate, over those that its prior leaves plausible."""
    tried = z[j] + np.concatenate([-_REACHES[::-1], [0], _REACHES])
    points = np.where(np.arange(len(z)) == j, tried[:, None], z)
    logs = np.nan_to_num([space.log_density(point) for point in points], nan=-np.inf)
    plausible = tried[logs >= logs.max() - _NEGLIGIBLE]
    return np.linspace(plausible.min(), plausible.max(), _SCAN)


def _along_axes(search: Search) -> Iterator[Search]:
    """Yield searches from the highest other peaks on lines through a mode, as a period has."""
    z, objective, peaks = search.point.z, search.objective, []
    for j in range(min(len(z), _MOST_AXES)):
        line = np.sort(np.append(_prior_range(objective.space, z, j), z[j]))
        points = np.where(np.arange(len(z)) == j, line[:, None], z)
        line_points = [objective(point, search.rule, gradient=False) for point in points]
        values = np.array([point.value for point in line_points])
        inner = (values[1:-1] > values[:-2]) & (values[1:-1] > values[2:]) & (line[1:-1] != z[j])
        peaks += [line_points[k] for k in 1 + np.flatnonzero(inner)]
    for peak in sorted(peaks, key=lambda peak: -peak.value)[:_MOST_AXES]:
        if other := search.branch(peak.z):
            other.curvature = search.curvature
            other.ascend(ROUGH_GAIN, NEAR_STEPS)
            yield other


def _is_relabelling(space: Space, mode: Mode, other: Mode) -> bool:
    """Tell whether two modes are equally high, and have the same values in another order."""

    def values(z: np.ndarray) -> np.ndarray:
        return space.join(space.params(z))

    if abs(mode.point.value - other.point.value) > _LEVEL:
        return False
    ours, theirs = values(mode.point.z), values(other.point.z)
    sds = np.linalg.norm(jacobian(values, mode.point.z, mode.root), axis=-1)
    ours, slack = ours[:, None], sds[:, None] / 2 + _ROUNDING
    equal = np.abs(ours - theirs) < slack
    # Exchanging two classes turns a probability p into 1 - p, and its logit into minus that.
    opposite = (np.abs(ours + theirs) < slack) | (np.abs(ours + theirs - 1) < slack)
    moved = ~np.diag(equal)
    exchanged = np.any(equal & moved & moved[:, None])
    return bool(exchanged and (equal | opposite).any(axis=1).all())


def _distinct(space: Space, first: Mode, searches: Sequence[Search]) -> list[Mode]:
    """Return the modes of real mass that these searches lead to, the heaviest first."""
    modes, seen = [first], [first]
    for search in sorted(searches, key=lambda search: -search.point.value):
        known = any(mode.is_near(search.point.z) for mode in seen)
        if known or search.point.value < first.point.value - _CONTENDING:
            continue
        if (new := _finished(search)) and not any(mode.is_near(new.point.z) for mode in seen):
            seen.append(new)
            if not any(_is_relabelling(space, mode, new) for mode in modes):
                modes.append(new)
    modes.sort(key=lambda mode: -mode.log_mass)
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass - _NEGLIGIBLE]


def find_modes(total: Total, start: object) -> tuple[list[Mode], bool]:
    """Return the posterior's modes or, failing that, a plain start; and whether they are modes."""
    objective, part = Objective(total), total.parts[0]
    z = starting_point(part, total.space, start)
    try:
        best, *others = rough_searches(objective, z, form.posterior_starts(part))
    except NotFinite as failure:
        total.require(failure.point)
        raise FitError(
            "The log posterior or its gradient is not finite at any starting point that was tried. "
            "Give starting values with `start=`."
        ) from None
    if (first := _finished(best)) is None:
        return [Mode(best.first, objective.axes)], False
    if others:  # the model's form allows several modes
        others += _along_axes(best)
    return _distinct(total.space, first, [*others, *_mirrored(best)]), True


@record
class Shares:
    """Divides the space among modes, in proportion to a t density about each.

    Attributes
    ----------
    whitening, log_volumes
        The inverse of each mode's root, and the log of that root's determinant.
    """

    centres: np.ndarray
    whitening: np.ndarray
    log_heights: np.ndarray
    log_volumes: np.ndarray

    @classmethod
    def of(cls, modes: Sequence[Mode], centres: np.ndarray, roots: np.ndarray) -> Shares:
        heights = log_softmax([mode.point.value for mode in modes])
        return cls(centres, np.linalg.inv(roots), heights, np.linalg.slogdet(roots).logabsdet)

    def log_weight(self, k: int | jax.Array, z: AnyArray) -> jax.Array:
        """Return what turns the log posterior into the log density of mode k's coordinates."""
        squares = jnp.sum(jnp.einsum("kij,kj->ki", self.whitening, z - self.centres) ** 2, axis=1)
        logs = self.log_heights - (_DEGREES + len(z)) / 2 * jnp.log1p(squares / _DEGREES)
        return (jax.nn.log_softmax(logs) + self.log_volumes)[k]
