"""A point in the unconstrained space with its uncertainty, and functions of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from remarg.frontend.sites import FITTED, Aspect, Kind, Support
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.parameters import Space, site_values, unremarkable

_STEP = 1e-3  # standard errors
_LARGEST_SHOWN = 50  # elements of a deterministic site that a summary still lists
_WEAK = 0.5  # a standard error on the log or logit scale, past which a normal law misleads
_FOLLOWING = 0.1  # a value that moves by more of its standard error goes to the limit too
Function = Callable[[np.ndarray], np.ndarray]


def jacobian(function: Function, z: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return the change in a function per column of a basis, on a last axis."""
    steps = _STEP / np.maximum(1, np.minimum(np.abs(basis).max(axis=0, initial=0), 100))
    changes = [
        (np.asarray(function(z + h * column), float) - function(z - h * column)) / (2 * h)
        for h, column in zip(steps, basis.T, strict=True)
    ]
    return np.stack(changes, axis=-1) if changes else np.zeros((*np.shape(function(z)), 0))


@dataclass(frozen=True)
class Estimates:
    """An estimate `z`, whose covariance is `basis @ basis.T`.

    Attributes
    ----------
    pinned
        For each coordinate, the sign of the edge at which it lies, or 0.
    per_part
        The deterministic sites that have no one value, since it differs from part to part.
    limits
        For each coordinate that is held on its way to infinity, a short move back along that way.
    """

    part: BoundModel
    fitted: tuple[str, ...]
    z: np.ndarray
    basis: np.ndarray
    pinned: np.ndarray
    per_part: tuple[str, ...] = ()
    limits: Mapping[int, np.ndarray] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in self.__dataclass_fields__}

    @cached_property
    def space(self) -> Space:
        return Space.of(self.part, self.fitted)

    @cached_property
    def names(self) -> list[str]:
        """The sites with an estimate: the parameters, then what is computed from them alone."""
        part = self.part
        unfitted = set(part.visible(*FITTED)) - set(self.fitted)
        unknown = part.traced.graph.reached(part.traced.select(Aspect.VALUE, unfitted).values())
        derived = part.traced.select(Aspect.VALUE, part.visible(Kind.DETERMINISTIC))
        known = [name for name, var in derived.items() if var not in unknown]
        return [*self.fitted, *(name for name in known if name not in self.per_part)]

    @cached_property
    def bounded(self) -> np.ndarray:
        return self.space.bounded(self.part)

    @cached_property
    def weak(self) -> np.ndarray:
        """Which of those the data say little about."""
        return self.bounded & (np.linalg.norm(self.basis, axis=1) > _WEAK)

    def _is_small(self, name: str) -> bool:
        return prod(self.part.traced.sites[name].shape) <= _LARGEST_SHOWN

    def values(self, z: np.ndarray) -> dict[str, np.ndarray]:
        return site_values(self.part, self.space, z, self.names)

    def errors(self, function: Function) -> np.ndarray:
        """Return a function's standard errors, NaN where it is held by an estimate at an edge."""
        errors = np.linalg.norm(jacobian(function, self.z, self.basis), axis=-1)
        if (edges := self._edges).any():
            inside = np.where(edges, edges - 0.3, self.z)
            held = np.abs(np.asarray(function(inside), float) - function(self.z))
            errors = np.where(errors < 1e-4 * held, np.nan, errors)
        for back in self.limits.values():
            held = np.abs(np.asarray(function(self.z + back), float) - function(self.z))
            errors = np.where(held > _FOLLOWING * errors, np.nan, errors)
        return errors

    @property
    def _edges(self) -> np.ndarray:
        """`pinned`, for the coordinates that reach the edge of a support by themselves."""
        return np.where(np.isin(np.arange(len(self.z)), list(self.limits)), 0, self.pinned)

    def infinite(self, function: Function) -> np.ndarray:
        """Return the sign of each of a function's values that grows without bound, and else 0."""
        here = np.asarray(function(self.z), float)
        signs = np.zeros(here.shape)
        for back in [*self.limits.values(), *-np.diag(self._edges)[self._edges != 0]]:
            with np.errstate(all="ignore"):
                behind, ahead = here - function(self.z + back), function(self.z - back) - here
            # The steps towards a finite limit shrink.
            growing = (np.abs(ahead) > 0.9 * np.abs(behind)) & (ahead * here > 1e-3 * here**2)
            signs = np.where(growing, np.sign(here), signs)
        return signs * np.isnan(self.errors(function)) if signs.any() else signs

    @cached_property
    def rows(self) -> dict[str, tuple[str, Any]]:
        """Label the numbers that a table shows, with correlations in place of Cholesky entries."""
        rows: dict[str, tuple[str, Any]] = {}
        for name in self.names:
            site = self.part.traced.sites[name]
            if site.kind != Kind.DETERMINISTIC or self._is_small(name):
                once = site.support == Support.CORRELATION or self._is_correlation_matrix(name)
                for label, at in zip(
                    self.part.naming.elements(name), np.ndindex(site.shape), strict=True
                ):
                    if not once or at[-2] > at[-1]:
                        rows[label] = (name, at)
        return rows

    def _is_correlation_matrix(self, name: str) -> bool:
        """Tell whether a site is symmetric with ones on its diagonal, here and elsewhere."""
        shape = self.part.traced.sites[name].shape
        if len(shape) < 2 or not 1 < shape[-1] == shape[-2]:
            return False
        points = (self.z, unremarkable(len(self.z)))
        found = np.array([site_values(self.part, self.space, z, [name])[name] for z in points])
        return np.allclose(found, found.mT) and np.allclose(np.diagonal(found, 0, -2, -1), 1)

    def shown(self, z: np.ndarray) -> np.ndarray:
        """Return the numbers of `rows`."""
        names = list(dict.fromkeys(name for name, _ in self.rows.values()))
        values = site_values(self.part, self.space, z, names)
        for name in names:
            if self.part.traced.sites[name].support == Support.CORRELATION:
                values[name] = values[name] @ np.swapaxes(values[name], -1, -2)
        return np.array([values[name][at] for name, at in self.rows.values()], float)

    def interval(self, function: Function, quantile: float) -> np.ndarray:
        """Return Wald limits taken on the unconstrained scale, so that they respect any bounds."""
        centre, slopes = function(self.z), jacobian(function, self.z, self.basis)
        limits = np.full((len(centre), 2), np.nan)
        for i in np.flatnonzero(np.isfinite(self.errors(function))):
            way = self.basis @ slopes[i] / max(np.linalg.norm(slopes[i]), 1e-300)
            ends = [function(self.z + sign * quantile * way)[i] for sign in (-1, 1)]
            limits[i] = min(centre[i], *ends), max(centre[i], *ends)
        return limits
