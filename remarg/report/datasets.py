"""Arrays by site as xarray datasets, under names and labels that a netCDF file can hold.

`dataset` takes the arrays of one group of an arviz container, and labels them from the model.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from remarg.errors import StructureError
from remarg.likelihood.parts import Parts

if TYPE_CHECKING:
    from xarray import Dataset, DataTree

_RESERVED = ("chain", "draw")


def require_free_names(names: Sequence[str]) -> None:
    """Refuse a site that arviz would take for one of its own dimensions."""
    for name in filter(_RESERVED.__contains__, names):
        raise StructureError(f"arviz reserves the name {name!r}. Give that site another name.")


def text(label: object) -> str:
    return ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def people(parts: Parts, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return how often each of some subjects occurs in the expanded data, and their labels."""
    subjects = parts.subjects
    if subjects.counts is None:
        return which.astype(int), subjects.labels[which]
    times = which * subjects.counts.astype(int)
    pairs = zip(subjects.labels, times, strict=True)
    return times, np.array([f"{text(label)} #{k + 1}" for label, n in pairs for k in range(n)])


def _storable(labels: np.ndarray) -> np.ndarray:
    """Return labels as they are if they are numbers, times or text, and otherwise as text."""
    return np.array(list(map(text, labels))) if labels.dtype == object else labels


def dataset(
    parts: Parts,
    arrays: Mapping[str, np.ndarray],
    lead: tuple[int, ...],
    dims: Mapping[str, Sequence[str | None]] | None = None,
    coords: Mapping[str, np.ndarray] | None = None,
) -> Dataset:
    """Return some arrays as a group of the container.

    Parameters
    ----------
    lead
        The numbers of chains and draws, which share the arrays' first axis; or () for data.
    dims, coords
        These take the place of the model's own.
    """
    import xarray

    naming, subjects, variables = parts[0].naming, parts.subjects, {}
    known = {**naming.coords, subjects.dim: subjects.labels, **(coords or {})}
    sizes, labels = {dim: len(values) for dim, values in known.items()}, {}
    for name, values in arrays.items():
        shape, saved = values.shape[bool(lead) :], naming.saved(name)
        given = (dims or {}).get(name, naming.dims.get(name, []))
        names = list(_RESERVED) if lead else []
        for axis, size in enumerate(shape):
            dim, own = given[axis] if axis < len(given) else None, f"{saved}_dim_{axis}"
            # A dimension keeps its name unless an array has it, or it has another length elsewhere.
            if dim and dim not in arrays and sizes.setdefault(dim, size) == size:
                shown = naming.saved(dim) + "_" * (dim in _RESERVED)
                own = own if shown in names else shown
                if dim in known and own == shown:
                    labels[own] = _storable(known[dim])
            names.append(own)
        variables[saved] = (names, values.reshape((*lead, *shape)))
    found = xarray.Dataset(variables, attrs={"inference_library": "numpyro, through remarg"})
    positions = {dim: np.arange(size) for dim, size in found.sizes.items()}
    return found.assign_coords(positions | labels)


def container(groups: Mapping[str, Dataset]) -> DataTree:
    """Return datasets by group as the tree that arviz takes."""
    import xarray

    return xarray.DataTree.from_dict(dict(groups))
