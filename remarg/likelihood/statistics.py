"""Whether a model takes a statistic of its rows, which each part would take for itself.

One row of the data is changed. In a model that can be split into parts, only its subject's terms
change with it. `site_with_statistic` takes the parts, and returns a site where others change too.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd

from remarg.frontend import edits
from remarg.frontend.call import Call
from remarg.frontend.edits import Variable
from remarg.frontend.sites import Aspect, Kind
from remarg.ir.graph import Shape
from remarg.likelihood.bound import BoundModel
from remarg.proof.addends import summands
from remarg.proof.unreached_rows import by_line

_ENOUGH = 8  # subjects, in the part that is tried; a larger one would only take longer
Edit = Callable[[np.ndarray], np.ndarray | None]
Changes = dict[Variable, np.ndarray]
Terms = dict[tuple[str, int], np.ndarray]  # each summand of each site's log density


def _beyond(values: np.ndarray, side: int) -> np.ndarray | None:
    """Move the first row below all others, or the last one above them."""
    if values.dtype.kind not in "ifM" or not (known := values[~pd.isna(values)]).size:
        return None
    low, high, rows = known.min(), known.max(), values.copy()
    step = (high - low) + np.ones_like(high - low)  # a day or a second, for a date
    rows[0 if side < 0 else -1] = low - step if side < 0 else high + step
    return rows


def _recoded(values: np.ndarray) -> np.ndarray | None:
    """Give the first row the level that appears last, which is in range for any code."""
    if values.dtype.kind == "f" or len(levels := pd.unique(values.ravel())) < 2:
        return None
    rows = values.copy()
    rows[0] = levels[-1]
    return rows


_EDITS: tuple[Edit, ...] = (lambda x: _beyond(x, -1), lambda x: _beyond(x, 1), _recoded)


def _terms(part: BoundModel, call: Call) -> Terms:
    """Evaluate the densities of a call's outcomes and effects, or nothing if it does not run."""
    if (traced := edits.try_trace(call, part.options.effects)) is None:
        return {}
    densities = traced.select(Aspect.DATA, traced.sites)
    densities |= traced.select(Aspect.PRIOR, traced.named(Kind.EFFECT))
    found = {
        (site, k): var
        for site, density in densities.items()
        for k, var in enumerate(summands(traced.graph, density))
    }
    return traced.at_generic_point(found, alike=True)


def _row_counts(part: BoundModel) -> set[int]:
    """Return the lengths of the axes along which the subject changes."""
    found = {len(part.subjects), *(factor.size for factor in part.table.grouping.factors)}
    for owner in part.rows.owners.values():
        lined = [n for axis, n in enumerate(owner.shape) if by_line(owner, axis) is not None]
        found.update([*(lined or owner.shape), owner.size])
    return found


def _owner(part: BoundModel, site: str, shape: Shape) -> np.ndarray | None:
    """Return the subject of each element of a summand of a site's density, if that is known."""
    table, owner = part.table, part.rows.of_site(site, shape)
    found = (o for t, o in zip(table.terms, table.owners, strict=True) if t.site == site)
    return next((o for o in found if o.shape == shape), None) if owner is None else owner


def _spreads(part: BoundModel, before: Terms, changes: Changes) -> str | None:
    """Return a site in which these changes to one row reach other subjects' rows."""
    after = _terms(part, edits.edited(part.traced.call, changes))
    if {k: a.shape for k, a in after.items()} != {k: a.shape for k, a in before.items()}:
        # The model cannot take one of the changes, so try the others without it.
        pairs = list(changes.items())
        halves = (pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]) if len(pairs) > 1 else ()
        return next(filter(None, (_spreads(part, before, dict(half)) for half in halves)), None)
    # A changed code moves a row from one subject to another.
    allowed = 1 + any(variable.values.dtype.kind != "f" for variable in changes)
    for (site, k), new in after.items():
        if (owner := _owner(part, site, new.shape)) is not None:
            reached = np.unique(owner[edits.differ(before[site, k], new) & (owner >= 0)])
            if len(reached) > allowed:
                return site
    return None


def _changes(part: BoundModel, others: Sequence[BoundModel]) -> Iterator[Changes]:
    """Yield changes to one row of those variables that differ from part to part."""
    theirs = [edits.variables(other.traced.call) for other in others]
    counts = _row_counts(part)
    # Like changes are tried together, since each trial traces the model again.
    groups: dict[tuple[Edit, int, bool], Changes] = {}
    for i, variable in enumerate(edits.variables(part.traced.call)):
        values = variable.values
        twins = [found[i].values for found in theirs if i < len(found)]
        common = twins and all(pd.Index(values.ravel()).equals(pd.Index(t.ravel())) for t in twins)
        axis = next((axis for axis, n in enumerate(values.shape) if n in counts), None)
        if common or axis is None:
            continue
        for edit in _EDITS:
            if (rows := edit(np.moveaxis(values, axis, 0))) is not None:
                key = (edit, len(rows), values.dtype.kind == "f")
                groups.setdefault(key, {})[variable] = np.moveaxis(rows, 0, axis)
    yield from groups.values()


def site_with_statistic(parts: Sequence[BoundModel]) -> str | None:
    """Return a site whose rows are computed from other subjects' data, if one is found."""
    ordered = sorted(parts, key=lambda part: len(part.subjects))
    part = next((part for part in ordered if len(part.subjects) >= _ENOUGH), ordered[-1])
    before, others = _terms(part, part.traced.call), [other for other in parts if other is not part]
    return next(filter(None, (_spreads(part, before, c) for c in _changes(part, others))), None)
