"""Whether a model takes a statistic of its rows, which each part would take for itself.

One row of the data is changed. In a model that can be split into parts, only its subject's terms
change with it.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd

from remarg.frontend import edits
from remarg.frontend.edits import Variable
from remarg.frontend.sites import OUTCOMES, Aspect, Kind
from remarg.frontend.tracing import Traced
from remarg.likelihood.bound import BoundModel
from remarg.proof.addends import summands
from remarg.proof.unreached_rows import by_line

_ENOUGH = 8  # subjects, in the part that is tried; a larger one would only take longer
Edit = Callable[[np.ndarray], np.ndarray | None]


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


def _terms(traced: Traced) -> dict[tuple[str, str, int], np.ndarray]:
    """Return the log densities of the outcomes and the effects, before any final sums."""
    sites = [(Aspect.DATA, name) for name in traced.named(*OUTCOMES)]
    sites += [(Aspect.PRIOR, name) for name in traced.named(Kind.EFFECT)]
    found = {
        (*key, k): var
        for key in sites
        for k, var in enumerate(summands(traced.graph, traced.vars[key]))
    }
    return traced.somewhere(found, alike=True)


def _row_counts(part: BoundModel) -> set[int]:
    """Return the lengths of the axes along which the subject changes."""
    found = {len(part.subjects), *(factor.size for factor in part.table.grouping.factors)}
    for owner in part.rows.owners.values():
        lined = [n for axis, n in enumerate(owner.shape) if by_line(owner, axis) is not None]
        found.update([*(lined or owner.shape), owner.size])
    return found


class _Trial:
    def __init__(self, part: BoundModel) -> None:
        self._part, self._effects = part, part.options.effects
        base = edits.tried(part.traced.call, self._effects)
        self._base = {} if base is None else _terms(base)

    def _owner(self, site: str, shape: tuple[int, ...]) -> np.ndarray | None:
        table, owner = self._part.table, self._part.rows.of_site(site, shape)
        found = (o for t, o in zip(table.terms, table.owners, strict=True) if t.site == site)
        return next((o for o in found if o.shape == shape), None) if owner is None else owner

    def spreads(self, changes: dict[Variable, np.ndarray]) -> str | None:
        """Return a site in which these changes to one row reach other subjects' rows."""
        traced = edits.tried(edits.edited(self._part.traced.call, changes), self._effects)
        terms = {} if traced is None else _terms(traced)
        if {k: a.shape for k, a in terms.items()} != {k: a.shape for k, a in self._base.items()}:
            # The model cannot take one of the changes, so try the others without it.
            pairs = list(changes.items())
            halves = (pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]) if len(pairs) > 1 else ()
            return next(filter(None, (self.spreads(dict(half)) for half in halves)), None)
        # A changed code moves a row from one subject to another.
        allowed = 1 + any(variable.values.dtype.kind != "f" for variable in changes)
        for (_, site, _), old, new in zip(terms, self._base.values(), terms.values(), strict=True):
            if (owner := self._owner(site, old.shape)) is not None:
                reached = np.unique(owner[edits.differ(old, new) & (owner >= 0)])
                if len(reached) > allowed:
                    return site
        return None


def _changes(
    part: BoundModel, others: Sequence[BoundModel]
) -> Iterator[dict[Variable, np.ndarray]]:
    """Yield changes to one row of those variables that differ from part to part."""
    theirs = [edits.variables(other.traced.call) for other in others]
    counts, groups = _row_counts(part), {}  # type: ignore[var-annotated]
    for i, variable in enumerate(edits.variables(part.traced.call)):
        values = variable.values
        twins = [found[i].values for found in theirs if i < len(found)]
        if twins and all(pd.Index(values.ravel()).equals(pd.Index(t.ravel())) for t in twins):
            continue
        axis = next((axis for axis, n in enumerate(values.shape) if n in counts), None)
        for edit in _EDITS if axis is not None else ():
            if (rows := edit(np.moveaxis(values, axis or 0, 0))) is not None:
                key = (edit, len(rows), values.dtype.kind == "f")
                groups.setdefault(key, {})[variable] = np.moveaxis(rows, 0, axis or 0)
    yield from groups.values()


def site_with_statistic(parts: Sequence[BoundModel]) -> str | None:
    """Return a site whose rows are computed from other subjects' data, if one is found."""
    ordered = sorted(parts, key=lambda part: len(part.subjects))
    part = next((part for part in ordered if len(part.subjects) >= _ENOUGH), ordered[-1])
    trial, others = _Trial(part), [other for other in parts if other is not part]
    return next(filter(None, map(trial.spreads, _changes(part, others))), None)
