"""A point in the unconstrained space with its uncertainty, and functions of it.

`Estimates` holds what a search found. It takes any function of the unconstrained parameters, and
gives its standard errors by the delta method, and its Wald intervals.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from math import prod

import numpy as np

from remarg.fitting.curvature import TINY
from remarg.frontend.sites import Kind, Support
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.parameters import Space, derived_sites, site_values, unremarkable

# The step of a difference, in standard errors. It shrinks along a long column, by up to the second.
_STEP, _MOST_SHRINKAGE = 1e-3, 100
_LARGEST_SHOWN = 50  # elements of a deterministic site that a summary still lists
_WEAK = 0.5  # a standard error on the log or logit scale, past which a normal law misleads
_INSIDE = 0.3  # keeps a point inside the support off the round numbers, where a change may cancel
_HELD = 1e-4  # of a value's change on leaving a boundary: a smaller standard error is none
_FOLLOWING = 0.1  # a value that moves by more of its standard error goes to the limit too
# A value diverges if its next step is at least this share of its last, and this share of itself.
# The steps towards a finite limit shrink faster.
_KEPT, _GROWING = 0.9, 1e-3
Function = Callable[[np.ndarray], np.ndarray]


def jacobian(function: Function, z: np.ndarray, root: np.ndarray) -> np.ndarray:
    """Return the derivative of a function along each column of a root, on a last axis."""
    steps = _STEP / np.clip(np.abs(root).max(axis=0, initial=0), 1, _MOST_SHRINKAGE)
    changes = [
        (np.asarray(function(z + h * column), float) - function(z - h * column)) / (2 * h)
        for h, column in zip(steps, root.T, strict=True)
    ]
    return np.stack(changes, axis=-1) if changes else np.zeros((*np.shape(function(z)), 0))


@dataclass(frozen=True)
class Estimates:
    """An estimate `z` of the sites `fitted`, with `root` a root of its covariance.

    Attributes
    ----------
    at_boundary, limits
        As in `Search`.
    per_part
        The deterministic sites that have no one value, since it differs from part to part.
    """

    part: BoundModel
    fitted: tuple[str, ...]
    z: np.ndarray
    root: np.ndarray
    at_boundary: np.ndarray
    per_part: tuple[str, ...]
    limits: Mapping[int, np.ndarray]

    def __getstate__(self) -> dict[str, object]:
        """Leave out the cached properties, since a `Space` cannot be pickled."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def space(self) -> Space:
        return Space.of(self.part, self.fitted)

    @cached_property
    def names(self) -> list[str]:
        """The sites with an estimate: the parameters, then what is computed from them alone."""
        derived = derived_sites(self.part, self.fitted)
        return [*self.fitted, *(name for name in derived if name not in self.per_part)]

    @property
    def weak(self) -> np.ndarray:
        """Which coordinates belong to a constrained parameter that the data say little about."""
        return self.space.bounded(self.part) & (np.linalg.norm(self.root, axis=1) > _WEAK)

    def values(self, z: np.ndarray) -> dict[str, np.ndarray]:
        return site_values(self.part, self.space, z, self.names)

    def errors(self, function: Function) -> np.ndarray:
        """Return a function's standard errors, NaN where an estimate at a boundary decides it."""
        errors = np.linalg.norm(jacobian(function, self.z, self.root), axis=-1)

        def change(z: np.ndarray) -> np.ndarray:
            return np.abs(np.asarray(function(z), float) - function(self.z))

        if (signs := self._alone_at_boundary).any():
            inside = np.where(signs, signs - _INSIDE, self.z)
            errors = np.where(errors < _HELD * change(inside), np.nan, errors)
        for back in self.limits.values():
            errors = np.where(change(self.z + back) > _FOLLOWING * errors, np.nan, errors)
        return errors

    @property
    def _alone_at_boundary(self) -> np.ndarray:
        """`at_boundary`, for the coordinates that reach theirs without the help of others."""
        return np.where(np.isin(np.arange(len(self.z)), list(self.limits)), 0, self.at_boundary)

    def infinite(self, function: Function) -> np.ndarray:
        """Return the sign of each of a function's values that grows without bound, and else 0."""
        here, alone = np.asarray(function(self.z), float), self._alone_at_boundary
        signs = np.zeros(here.shape)
        for back in [*self.limits.values(), *-np.diag(alone)[alone != 0]]:
            with np.errstate(all="ignore"):
                behind, ahead = here - function(self.z + back), function(self.z - back) - here
            growing = (np.abs(ahead) > _KEPT * np.abs(behind)) & (ahead * here > _GROWING * here**2)
            signs = np.where(growing, np.sign(here), signs)
        return signs * np.isnan(self.errors(function)) if signs.any() else signs

    @cached_property
    def entries(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The site and the index of each number that a table shows, by its label.

        Each correlation is shown once, and in place of an entry of its Cholesky factor.
        """
        rows: dict[str, tuple[str, tuple[int, ...]]] = {}
        for name in self.names:
            site = self.part.sites[name]
            if site.kind == Kind.DETERMINISTIC and prod(site.shape) > _LARGEST_SHOWN:
                continue
            once = site.support == Support.CORRELATION or self._is_correlation_matrix(name)
            elements = zip(self.part.naming.elements(name), np.ndindex(site.shape), strict=True)
            rows |= {label: (name, at) for label, at in elements if not once or at[-2] > at[-1]}
        return rows

    def _is_correlation_matrix(self, name: str) -> bool:
        """Tell whether a site is symmetric with ones on its diagonal, here and elsewhere."""
        shape = self.part.sites[name].shape
        if len(shape) < 2 or not 1 < shape[-1] == shape[-2]:
            return False
        points = (self.z, unremarkable(len(self.z)))
        found = np.array([site_values(self.part, self.space, z, [name])[name] for z in points])
        return np.allclose(found, found.mT) and np.allclose(np.diagonal(found, 0, -2, -1), 1)

    def shown(self, z: np.ndarray) -> np.ndarray:
        """Return the numbers of `entries`."""
        names = list(dict.fromkeys(name for name, _ in self.entries.values()))
        values = site_values(self.part, self.space, z, names)
        for name in names:
            if self.part.sites[name].support == Support.CORRELATION:
                values[name] = values[name] @ values[name].mT
        return np.array([values[name][at] for name, at in self.entries.values()], float)

    def interval(self, function: Function, quantile: float | np.ndarray) -> np.ndarray:
        """Return Wald limits taken on the unconstrained scale, so that they respect any bounds.

        A limit is the function's value `quantile` standard errors up or down its own slope.
        Each value may have a quantile of its own.
        """
        centre, slopes = function(self.z), jacobian(function, self.z, self.root)
        limits, reach = np.full((len(centre), 2), np.nan), np.broadcast_to(quantile, len(centre))
        for i in np.flatnonzero(np.isfinite(self.errors(function))):
            way = self.root @ slopes[i] / max(np.linalg.norm(slopes[i]), TINY)
            ends = [function(self.z + sign * reach[i] * way)[i] for sign in (-1, 1)]
            limits[i] = min(centre[i], *ends), max(centre[i], *ends)
        return limits
