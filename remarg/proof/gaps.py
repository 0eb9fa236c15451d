"""Gaps in the data: refused where they count, and made harmless where they are masked.

`repair` takes a graph with its log densities. It follows each NaN and infinity in the data, and
raises `Gap` or overwrites the value in the graph.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from remarg.errors import StructureError
from remarg.ir import host
from remarg.ir.graph import Graph, Var
from remarg.proof.walk import Labels, Walk


class Gap(StructureError):
    """A NaN in the data reaches a row that counts."""

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return Gap, (self.site, self.where)

    def __init__(self, site: str, where: str) -> None:
        self.site, self.where = site, where
        super().__init__(
            f"Site {site!r}, {where}, is computed from data that hold a NaN. Drop such rows, or "
            "mask them: `with numpyro.handlers.mask(mask=~np.isnan(x)):` around the site, for the "
            "column x that has the gaps."
        )


def position(flat: int, shape: tuple[int, ...]) -> str:
    """Name an element of an array in a message."""
    if len(shape) <= 1:
        return f"row {flat}"
    return f"element {tuple(map(int, np.unravel_index(flat, shape)))}"


def first_of(mask: np.ndarray) -> str:
    """Name the first nonzero element of an array in a message."""
    return position(int(np.flatnonzero(mask)[0]), mask.shape)


def repair(
    graph: Graph, terms: Sequence[tuple[str, Var]], others: Mapping[str, Var]
) -> dict[str, np.ndarray]:
    """Refuse a NaN that reaches a site's term, and overwrite a NaN or an inf that reaches none.

    Zero times a NaN is NaN, so a gap on a masked row would otherwise spoil the gradient. The result
    tells which elements of the `others` now come from a filler, for those that have any.
    """
    outputs = [var for _, var in terms]
    seeds: dict[Var, Labels] = {}
    for var in {var for op in graph.needed(outputs) for var in op.inputs}.union(outputs):
        value = graph.values.get(var)
        if value is not None and graph.is_real(var) and host.compact(value).size > 1:
            for test in (np.isnan, np.isinf):  # one channel for each array and kind of fault
                if (bad := test(value)).any():
                    seeds.setdefault(var, {})[test, var] = bad.astype(np.int32)
    if not seeds:
        return {}
    walk = Walk(graph, seeds, [*outputs, *others.values()])
    nans, live = {(np.isnan, var) for var in seeds}, set()
    for site, var in terms:
        for key, labels in walk.labels(var).items():
            if labels.any():
                if key in nans:
                    raise Gap(site, first_of(labels))
                live.add(key)  # an infinity that counts, such as an open bound, is left as it is
    for var, found in seeds.items():
        for key in found.keys() - live:
            value = graph.values[var]
            filler = value[np.isfinite(value)][:1]
            graph.values[var] = np.where(found[key] > 0, filler[0] if filler.size else 1, value)
    filled: dict[str, np.ndarray] = {}
    for name, var in others.items():
        for key, labels in walk.labels(var).items():
            if key not in live and labels.any():
                filled[name] = filled.get(name, False) | (labels > 0)
    return filled
