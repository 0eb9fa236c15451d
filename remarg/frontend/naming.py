"""The names of dimensions, and the labels along them.

Takes the sites and the user's `coords` and `dims`. Gives a name or None to every axis of every
site, and the labels that results and messages show.
"""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np

from remarg.errors import StructureError
from remarg.frontend.call import unknown_site
from remarg.frontend.sites import Site


def _vector(labels: object) -> np.ndarray:
    """Return a copy of some labels as an array, in which a tuple is one label."""
    if isinstance(labels, list | tuple) and any(isinstance(label, tuple) for label in labels):
        return np.fromiter(labels, object)
    return np.array(labels)


class Naming:
    """The user's `coords` and `dims`, completed from the plates and checked against the sites."""

    def __init__(
        self,
        sites: Mapping[str, Site],
        coords: Mapping[str, object] | None,
        dims: Mapping[str, Sequence[str]] | None,
    ) -> None:
        for argument, given in (("coords", coords), ("dims", dims)):
            if not isinstance(given, Mapping | None):
                raise StructureError(f"`{argument}` must be a dict, not {type(given).__name__}.")
        self.coords = {dim: _vector(labels) for dim, labels in (coords or {}).items()}
        self.dims = {
            name: [site.plates.get(axis) for axis in range(len(site.shape))]
            for name, site in sites.items()
        }
        self._shapes = {name: site.shape for name, site in sites.items()}
        for name, chosen in (dims or {}).items():
            if name not in sites:
                raise StructureError(f"In `dims`: {unknown_site(name, sites)}")
            chosen = [chosen] if isinstance(chosen, str) else list(chosen)
            if len(chosen) > len(self.dims[name]):
                raise StructureError(
                    f"`dims` gives site {name!r} the dimensions {chosen}, but its shape is "
                    f"{sites[name].shape}."
                )
            self.dims[name][: len(chosen)] = chosen
        for name, names in self.dims.items():
            for dim, size in zip(names, sites[name].shape, strict=True):
                self.check(dim, size, f"site {name!r}")

    def check(self, dim: str | None, size: int, owner: str) -> None:
        """Refuse labels for a dimension unless there are `size` of them."""
        if dim in self.coords and self.coords[dim].shape != (size,):
            raise StructureError(
                f"`coords` has {self.coords[dim].size} labels for {dim!r}, but {owner} has {size} "
                "entries along it. Give one label for each."
            )

    def saved(self, name: str) -> str:
        """Return the name of a site or a dimension in arviz, where "/" would separate groups."""
        other = name.replace("/", ".")
        while other != name and (other in self.dims or other in self.coords):
            other += "_"
        return other

    def labels(self, name: str, axis: int) -> np.ndarray:
        """Return the labels along one axis of a site; by default, the positions."""
        dim = self.dims[name][axis]
        return self.coords[dim] if dim in self.coords else np.arange(self._shapes[name][axis])

    def elements(self, name: str) -> list[str]:
        """Name every element of a site, as in ``beta[age]``."""
        axes = [self.labels(name, axis) for axis in range(len(self._shapes[name]))]
        return [f"{name}[{', '.join(map(str, at))}]" if at else name for at in product(*axes)]
