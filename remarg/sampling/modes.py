"""The separate modes of a posterior, and the share of each point that belongs to each.

A chain runs in one mode's whitened coordinates at a time, on the posterior times that mode's share.
The shares add up to one everywhere, so a Metropolis move to the same coordinates about another mode
leaves the whole posterior invariant (Pompe, Holmes and Łatuszyński, 2020, Annals of Statistics).
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import log_softmax

from remarg.errors import FitError
from remarg.fitting.estimates import jacobian
from remarg.fitting.metric import shortened
from remarg.fitting.search import Failed, Search
from remarg.ir.pytree import record
from remarg.likelihood.parameters import Space
from remarg.likelihood.total import Point

_CONTENDING = 15.0  # a rough climb that ends this far below the best is not finished
_NEGLIGIBLE = 8.0  # the log of the ratio of masses past which a mode is left out
_APART = 3.0  # sds between two modes; nearer ones are within a trajectory's reach
_LEVEL = 0.05  # the difference in height that the search leaves between two relabellings
_MOST_AXES, _SCAN = 6, 24  # the coordinates that are searched one by one, and the points on each
_DEGREES = 5.0  # of the t densities behind the shares, whose tails keep the borders gentle


@dataclass(frozen=True)
class Mode:
    """A maximum of the log posterior, and a root of the inverse Hessian there."""

    point: Point
    basis: np.ndarray

    @property
    def log_mass(self) -> float:
        """Laplace's approximation, up to a constant."""
        return self.point.value + np.linalg.slogdet(self.basis)[1]

    def is_near(self, z: np.ndarray) -> bool:
        return bool(np.linalg.norm(np.linalg.solve(self.basis, z - self.point.z)) < _APART)


def finished(search: Search) -> Mode | None:
    """Return the mode that a search is climbing to. A funnel has none, and yet can be sampled."""
    with suppress(FitError, Failed):
        search.approach(0.1)
        if not search.pinned.any():
            return Mode(search.point, shortened(search.metric.basis, search.bounded, 2.0))
    return None


def mirrored(search: Search, sites: np.ndarray) -> list[Search]:
    """Return searches from a mode's mirror images, where a valley lies between.

    A loading, or the scale of a symmetric effect, fits as well with the other sign.
    """
    z, objective, found = search.point.z, search.objective, []
    flips = [~search.bounded, *(sites == name for name in dict.fromkeys(sites))]
    for flip in np.unique([*flips, *np.eye(len(z), dtype=bool)[:_MOST_AXES]], axis=0):
        image = objective(np.where(flip, -z, z), search.rule)
        if image.value > search.point.value - _CONTENDING:
            middle = objective(np.where(flip, 0, z), search.rule, gradient=False)
            found += [Search(search.problem, image, search.rung)] * bool(middle.value < image.value)
    return found


def _prior_range(space: Space, z: np.ndarray, j: int) -> np.ndarray:
    """Return evenly spaced values of a coordinate, over those that its prior leaves plausible."""
    reaches = np.geomspace(0.25, 64, 17)
    tried = z[j] + np.concatenate([-reaches[::-1], [0], reaches])
    points = [np.where(np.arange(len(z)) == j, value, z) for value in tried]
    logs = np.nan_to_num([space.log_prior(p) + space.log_jacobian(p) for p in points], nan=-np.inf)
    plausible = tried[logs >= logs.max() - _NEGLIGIBLE]
    return np.linspace(plausible.min(), plausible.max(), _SCAN)


def along_axes(search: Search, space: Space) -> list[Search]:
    """Return rough climbs from the highest other peaks on lines through a mode, as of a period."""
    z, objective, peaks = search.point.z, search.objective, []
    for j in range(min(len(z), _MOST_AXES)):
        line = np.sort(np.append(_prior_range(space, z, j), z[j]))
        points = np.where(np.arange(len(z)) == j, line[:, None], z)
        values = np.array([objective(p, search.rule, gradient=False).value for p in points])
        inner = (values[1:-1] > values[:-2]) & (values[1:-1] > values[2:]) & (line[1:-1] != z[j])
        peaks += [(values[k], points[k]) for k in 1 + np.flatnonzero(inner)]
    peaks.sort(key=lambda peak: -peak[0])
    starts = [objective(point, search.rule) for _, point in peaks[:_MOST_AXES]]
    found = [Search(search.problem, p, search.rung) for p in starts if np.isfinite(p.value)]
    for other in found:
        other.metric = search.metric
        other.ascend(1e-2, most=30)
    return found


def _is_relabelling(space: Space, mode: Mode, other: Mode) -> bool:
    """Tell whether two modes are equally high, and have the same values in another order."""

    def values(z: np.ndarray) -> np.ndarray:
        params = space.params(z)
        return np.concatenate([np.ravel(params[name]) for name in space.names])

    if abs(mode.point.value - other.point.value) > _LEVEL:
        return False
    ours, theirs = values(mode.point.z), values(other.point.z)
    slack = np.linalg.norm(jacobian(values, mode.point.z, mode.basis), axis=-1)[:, None] / 2 + 1e-9
    # Exchanging two classes turns a probability p into 1 - p, and its logit into minus that.
    equal = np.abs(ours[:, None] - theirs) < slack
    opposite = (np.abs(ours[:, None] + theirs) < slack) | (
        np.abs(ours[:, None] + theirs - 1) < slack
    )
    moved = ~np.diag(equal)
    exchanged = np.any(equal & moved & moved[:, None])
    return bool(exchanged and (equal | opposite).any(axis=1).all())


def distinct(space: Space, first: Mode, searches: Sequence[Search]) -> list[Mode]:
    """Return the modes of real mass that these searches lead to, the heaviest first."""
    modes, seen = [first], [first]
    for search in sorted(searches, key=lambda search: -search.point.value):
        known = any(mode.is_near(search.point.z) for mode in seen)
        if known or search.point.value < first.point.value - _CONTENDING:
            continue
        if (new := finished(search)) and not any(mode.is_near(new.point.z) for mode in seen):
            seen.append(new)
            if not any(_is_relabelling(space, mode, new) for mode in modes):
                modes.append(new)
    modes.sort(key=lambda mode: -mode.log_mass)
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass - _NEGLIGIBLE]


@record
class Shares:
    """Divides the space among modes, in proportion to a t density about each."""

    centres: Any
    whitening: Any
    log_heights: Any
    log_volumes: Any

    @classmethod
    def of(cls, modes: Sequence[Mode]) -> "Shares":
        bases = np.stack([mode.basis for mode in modes])
        heights = log_softmax([mode.point.value for mode in modes])
        centres = np.stack([mode.point.z for mode in modes])
        return cls(centres, np.linalg.inv(bases), heights, np.linalg.slogdet(bases)[1])

    def log_weight(self, k: Any, z: Any) -> Any:
        """Return what turns the log posterior into the log density of mode k's coordinates."""
        squares = jnp.sum(jnp.einsum("kij,kj->ki", self.whitening, z - self.centres) ** 2, axis=1)
        logs = self.log_heights - (_DEGREES + len(z)) / 2 * jnp.log1p(squares / _DEGREES)
        return (jax.nn.log_softmax(logs) + self.log_volumes)[k]
