"""How a model treats rows that it was not fitted to.

It may centre or number them by themselves, or pair them with effects by their position. Each is
found by running the model on the old rows, on the new, and on both.
"""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from remarg.errors import StructureError
from remarg.frontend import edits
from remarg.frontend.call import Call
from remarg.frontend.sites import COORDINATES, Aspect, Kind
from remarg.frontend.tracing import Traced, trace
from remarg.ir.graph import Var
from remarg.newdata import arguments
from remarg.newdata.scenarios import NAME, Scenario
from remarg.proof.walk import Labels, Walk


class _Run:
    """A scenario's site on some rows, with no data to condition on."""

    def __init__(self, scenario: Scenario, call: Call) -> None:
        alone = Scenario(scenario.fitted, scenario.site, call, None, scenario.times)
        self.traced: Traced = trace(alone.call, alone.effects)
        self.shapes = {name: self.traced.sites[name].shape for name in alone.effects}

    def values(self, distinct: Collection[str] = ()) -> np.ndarray:
        """Return the site with the units of some effects distinct, and those of the rest alike."""
        traced = self.traced
        marks = {key: var for key, var in traced.vars.items() if key[0] in COORDINATES}
        given = {key: a for key, a in traced.somewhere(marks).items() if key[1] in distinct}
        return traced.somewhere(traced.select(Aspect.VALUE, [NAME]), alike=True, given=given)[NAME]

    @cached_property
    def units(self) -> dict[str, np.ndarray]:
        """By effect that is used: 1 + the last of its elements behind each of the site's."""
        traced, seeds = self.traced.sparse(), dict[Var, Labels]()
        for name in self.shapes:
            for var in traced.sources(name):
                numbers = 1 + np.arange(traced.graph.size(var), dtype=np.int32)
                seeds[var] = {name: numbers.reshape(traced.graph.shapes[var])}
        labels = Walk(traced.graph, seeds, [traced.vars[Aspect.VALUE, NAME]]).labels(
            traced.vars[Aspect.VALUE, NAME]
        )
        return {str(name): found for name, found in labels.items() if found.any()}


def _run(scenario: Scenario, call: Call) -> _Run:
    if call is not scenario.fitted.traced.call:
        return _Run(scenario, call)
    key = ("fitted rows", scenario.site, None if scenario.times is None else tuple(scenario.times))
    return scenario.fitted.cached(key, lambda: _Run(scenario, call))


def masked_gaps(scenario: Scenario) -> np.ndarray:
    """Return where the site is NaN in rows that the fit masked, such as missed visits."""
    traced = scenario.fitted.traced
    rows = [
        traced.masked(name) for name in traced.named(Kind.OBSERVED) if traced.masked(name).any()
    ]
    if not rows:
        return np.zeros((), bool)
    gaps = np.isnan(_run(scenario, scenario.new).values())
    gaps = gaps[scenario.skipped :] if scenario.skipped else gaps
    masked = np.zeros(gaps.shape, bool)
    for row in rows:
        row = np.asarray(row.all(axis=tuple(range(gaps.ndim, row.ndim))))
        if row.shape == gaps.shape[: row.ndim]:
            masked[row] = True
    return gaps & masked


def _observed(call: Call, scenario: Scenario) -> Mapping[str, np.ndarray]:
    """Return the outcomes that a call supplies."""
    traced = edits.tried(call, scenario.fitted.options.effects)
    known = (
        {}
        if traced is None
        else {n: traced.known(Aspect.VALUE, n) for n in traced.named(Kind.OBSERVED)}
    )
    return {name: a for name, a in known.items() if a is not None and not np.isnan(a).all()}


def _is_same(a: np.ndarray | None, b: np.ndarray | None) -> bool:
    return a is not None and b is not None and a.shape == b.shape and not edits.differ(a, b).any()


def _by_position(scenario: Scenario, given: Call, old: _Run) -> set[str]:
    """Return the effects that stay in their places when the rows are put in another order."""
    moved = _Run(scenario, arguments.reordered(given, scenario.new)).units
    varied = {name: units for name, units in old.units.items() if units.min() < units.max()}
    return {name for name, units in varied.items() if _is_same(units, moved.get(name))}


def with_fresh_effects(scenario: Scenario) -> Scenario:
    """Give new rows effects of their own, where only its position ties a row to an effect."""
    given, table = scenario.given, scenario.fitted.table
    if given is None or given is scenario.new:
        return scenario
    old, new = _run(scenario, given), _Run(scenario, scenario.new)
    imputed = {latent for _, latent in table.traced.choices.completions.values()}
    imputed = set(table.units) & (
        imputed | set(table.grouping.factors[0].sites if table.by_row else ())
    )
    positional = _by_position(scenario, given, old) | imputed
    resized = {name for name in old.shapes if old.shapes[name] != new.shapes[name]}
    fresh = resized - new.units.keys()
    scenario = replace(scenario, positional=frozenset(positional))
    if not positional:
        return replace(scenario, fresh=frozenset(fresh))
    indexed = [name for name in old.units if name not in positional]
    was, now = _observed(given, scenario), _observed(scenario.new, scenario)
    regrouped = not all(_is_same(old.units[name], new.units.get(name)) for name in indexed)
    remeasured = not all(_is_same(value, was.get(name)) for name, value in now.items())
    for name in positional:
        by_row = name in imputed or len(np.unique(old.units[name])) == old.units[name].size
        if name in resized or regrouped or (remeasured and by_row):
            fresh.add(name)
    used = fresh & new.units.keys()
    subjects = [name for name in indexed if table.units[name].count > 1]
    if used - imputed and not subjects:
        raise StructureError(
            f"Only its position ties a row to its effect {min(used - imputed)!r}, so new rows "
            "would take the effects of other subjects. For new subjects give their `history`, or "
            "use population=True; for fitted ones, predict all rows and select some."
        )
    informing = set()
    for term in table.terms:
        if term.site in now and term.site != scenario.site and not used.isdisjoint(term.units):
            if not term.units.keys() <= fresh:
                raise StructureError(
                    f"The new rows have outcomes for {term.site!r}, which tell both of their own "
                    "effects and of the fitted ones. Leave them out, or give them as a `history`."
                )
            informing.add(term.site)
    return replace(scenario, fresh=frozenset(fresh), informing=frozenset(informing))


class _Comparison:
    """The site on the old rows, on the new alone, and on the new after the old."""

    def __init__(self, scenario: Scenario, base: Call, new: Call, joined: tuple[Call, int]) -> None:
        self.call, self.rows = joined
        self.old, self.alone, self.both = (_run(scenario, call) for call in (base, new, self.call))

    @classmethod
    def of(cls, scenario: Scenario, base: Call, new: Call) -> "_Comparison | None":
        """Return None unless the arguments are the columns of one table, as the site's rows are."""
        if (joined := arguments.appended(base, new)) is None:
            return None
        try:
            found = cls(scenario, base, new, joined)
        except StructureError:
            return None
        old, alone, both = (
            r.traced.sites[NAME].shape for r in (found.old, found.alone, found.both)
        )
        if old[:1] != (found.rows,) or not alone or both != (found.rows + alone[0], *old[1:]):
            return None
        if not _is_same(found.both.values()[: found.rows], found.old.values()):
            raise StructureError(
                f"The model computes {scenario.site!r} in one row from the other rows too, as when "
                "it centres or scales a column, so new rows would be on another scale. Do that "
                "outside the model, and pass the result as an argument."
            )
        return found

    def agrees(self, distinct: Collection[str] = ()) -> bool:
        return _is_same(self.both.values(distinct)[self.rows :], self.alone.values(distinct))


def _base(scenario: Scenario) -> Call:
    return scenario.given or scenario.fitted.traced.call


def after_old_rows(scenario: Scenario) -> Scenario | None:
    """Return the same prediction, made with the new rows after the old ones, if they can be."""
    found = _Comparison.of(scenario, _base(scenario), scenario.new)
    return None if found is None else replace(scenario, new=found.call, skipped=found.rows)


def _numbers_levels(scenario: Scenario, base: Call, new: Call, found: _Comparison) -> bool:
    """Tell a numbering of levels, the same for each copy of the new rows, from a lag."""
    twice, _ = arguments.appended(base, new, 2) or (found.call, 0)
    first, second = np.array_split(_Run(scenario, twice).values()[found.rows :], 2)
    return _is_same(first, second)


def _require_same_codes(found: _Comparison, effects: Collection[str]) -> None:
    shapes = [
        [run.shapes[name] for run in (found.old, found.alone, found.both)] for name in effects
    ]
    grown = any(np.any(both > np.maximum(old, alone)) for old, alone, both in shapes)
    if grown or not found.agrees(effects):
        raise StructureError(
            "The model numbers the subjects itself, so these rows would get other subjects' "
            "effects. Number them outside the model, or predict all rows and select some."
        )


def coded_as_fitted(scenario: Scenario) -> Scenario:
    """Refuse, or mend, new rows that the model would code or centre unlike the fitted ones."""
    fitted, given = scenario.fitted.traced.call, scenario.given
    cause = f"The model computes {scenario.site!r} in one row from the other rows too"
    if given is not None and (found := _Comparison.of(scenario, fitted, given)) is not None:
        if found.agrees():
            _require_same_codes(found, scenario.shared)
        elif _numbers_levels(scenario, fitted, given, found):
            raise StructureError(
                f"{cause}: it numbers a factor's levels, and would number those of the `history` "
                "otherwise. Number them outside the model."
            )
    base = _base(scenario)
    if (found := _Comparison.of(scenario, base, scenario.new)) is None:
        return scenario
    if found.agrees():
        if given is not None:
            _require_same_codes(found, found.alone.units.keys() - scenario.positional)
        return scenario
    if not _numbers_levels(scenario, base, scenario.new, found):
        return scenario  # a lag or a running sum of a covariate, taken over the rows that are given
    warnings.warn(
        f"{cause}: it numbers a factor's levels. The new rows were numbered with the fitted ones.",
        stacklevel=5,
    )
    return replace(scenario, new=found.call, skipped=found.rows)
