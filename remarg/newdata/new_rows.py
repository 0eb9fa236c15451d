"""How a model treats rows that it was not fitted to.

It may centre or number them by themselves, or pair them with effects by their position. Each is
found by running the model on the old rows, on the new, and on both. The functions here take a
`Scenario`, and return one that allows for what was found, or raise `StructureError`.
"""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from remarg.errors import StructureError
from remarg.frontend import edits
from remarg.frontend.call import Call
from remarg.frontend.sites import COORDINATES, Aspect, Kind
from remarg.frontend.traced import Traced
from remarg.frontend.tracing import trace
from remarg.ir.graph import Var
from remarg.newdata import arguments, forecasts
from remarg.newdata.scenarios import NAME, Scenario
from remarg.proof.walk import Labels, Walk


class _Run:
    """A scenario's site on some rows, with no data to condition on."""

    def __init__(self, scenario: Scenario, call: Call) -> None:
        alone = Scenario(scenario.fitted, scenario.site, call, None, scenario.times)
        self.traced: Traced = trace(alone.call, alone.effects)
        self.shape = self.traced.sites[NAME].shape
        self.shapes = {name: self.traced.sites[name].shape for name in alone.effects}

    def values(self, distinct: Collection[str] = ()) -> np.ndarray:
        """Return the site with the units of some effects distinct, and those of the rest alike."""
        traced = self.traced
        marks = {key: var for key, var in traced.vars.items() if key[0] in COORDINATES}
        given = {key: a for key, a in traced.at_generic_point(marks).items() if key[1] in distinct}
        return traced.at_generic_point(
            traced.select(Aspect.VALUE, [NAME]), alike=True, given=given
        )[NAME]

    @cached_property
    def units(self) -> dict[str, np.ndarray]:
        """By effect that is used: which of its elements each of the site's reads, from 1.

        That is the last if it reads several, and 0 if none.
        """
        traced, seeds = self.traced.sparse(), dict[Var, Labels]()
        for name in self.shapes:
            for var in traced.sources(name):
                numbers = 1 + np.arange(traced.graph.size(var), dtype=np.int32)
                seeds[var] = {name: numbers.reshape(traced.graph.shapes[var])}
        site = traced.vars[Aspect.VALUE, NAME]
        labels = Walk(traced.graph, seeds, [site]).labels(site)
        return {str(name): found for name, found in labels.items() if found.any()}


def _run(scenario: Scenario, call: Call) -> _Run:
    """Run a scenario's site on some rows. A run on the fitted ones is kept."""
    if call is not scenario.fitted.working_call:
        return _Run(scenario, call)
    key = ("fitted rows", scenario.site, None if scenario.times is None else tuple(scenario.times))
    return scenario.fitted.cached(key, lambda: _Run(scenario, call))


def masked_gaps(scenario: Scenario) -> np.ndarray:
    """Return where the site is NaN in rows that the fit masked, such as missed visits."""
    masks = map(scenario.fitted.masked, scenario.fitted.named(Kind.OBSERVED))
    rows = [mask for mask in masks if mask.any()]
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
    if (traced := edits.try_trace(call, scenario.fitted.options.effects)) is None:
        return {}
    known = {name: traced.known(Aspect.VALUE, name) for name in traced.named(Kind.OBSERVED)}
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
    if scenario.fitted.chain_sites and not (scenario.shared or scenario.averaged):
        past = trace(given, scenario.fitted.options.effects)
        if forecasts.is_longer(past, new.shapes):
            longer = replace(scenario, past=past)
            forecasts.require_same_past(past, trace(longer.call, longer.effects))
            return longer
    imputed = {latent for _, latent in table.traced.choices.completions.values()}
    if table.by_row:
        imputed.update(table.grouping.factors[0].sites)
    imputed &= table.units.keys()
    positional = _by_position(scenario, given, old) | imputed
    resized = {name for name in old.shapes if old.shapes[name] != new.shapes[name]}
    indexed = [name for name in old.units if name not in positional]
    positional, resized = positional - scenario.averaged, resized - scenario.averaged
    fresh = resized - new.units.keys()
    scenario = replace(scenario, positional=frozenset(positional))
    if not positional:
        return replace(scenario, fresh=frozenset(fresh))
    # Rows in other groups, or with other outcomes, are not the fitted rows under new covariates.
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


@dataclass(frozen=True)
class _Comparison:
    """The site on the old rows, on the new `alone`, and on `both`.

    The last is the run of `call`, which has the new rows after the first `rows` old ones.
    """

    call: Call
    rows: int
    old: _Run
    alone: _Run
    both: _Run

    @classmethod
    def of(cls, scenario: Scenario, base: Call, new: Call) -> _Comparison | None:
        """Return None unless the arguments are the columns of one table, as the site's rows are."""
        if (joined := arguments.appended(base, new)) is None:
            return None
        try:
            old, alone, both = (_run(scenario, call) for call in (base, new, joined.call))
        except StructureError:
            return None
        rows = joined.old_rows
        if old.shape[:1] != (rows,) or not alone.shape:
            return None
        if both.shape != (rows + alone.shape[0], *old.shape[1:]):
            return None
        if not _is_same(both.values()[:rows], old.values()):
            raise StructureError(
                f"The model computes {scenario.site!r} in one row from the other rows too, as when "
                "it centres or scales a column, so new rows would be on another scale. Do that "
                "outside the model, and pass the result as an argument."
            )
        scanned = [name for name in old.shapes if old.traced.sites[name].scan]
        if any(both.shapes[name][0] > old.shapes[name][0] for name in scanned):
            return None  # the rows are the steps of a chain, and each follows on from the last
        return cls(joined.call, rows, old, alone, both)

    def agrees(self, distinct: Collection[str] = ()) -> bool:
        """Tell whether the new rows have the same values alone as after the old."""
        return _is_same(self.both.values(distinct)[self.rows :], self.alone.values(distinct))


def after_old_rows(scenario: Scenario) -> Scenario | None:
    """Return the same prediction, made with the new rows after the old ones, if they can be."""
    found = _Comparison.of(scenario, scenario.base, scenario.new)
    return None if found is None else replace(scenario, new=found.call, skipped=found.rows)


def _numbers_levels(scenario: Scenario, base: Call, new: Call, found: _Comparison) -> bool:
    """Tell a numbering of levels, the same for each copy of the new rows, from a lag."""
    twice, _ = arguments.appended(base, new, 2) or (found.call, 0)
    first, second = np.array_split(_Run(scenario, twice).values()[found.rows :], 2)
    return _is_same(first, second)


def _require_same_codes(found: _Comparison, effects: Collection[str]) -> None:
    old, alone, both = found.old.shapes, found.alone.shapes, found.both.shapes
    grown = any(np.any(both[name] > np.maximum(old[name], alone[name])) for name in effects)
    if grown or not found.agrees(effects):
        raise StructureError(
            "The model numbers the subjects itself, so these rows would get other subjects' "
            "effects. Number them outside the model, or predict all rows and select some."
        )


def coded_as_fitted(scenario: Scenario) -> Scenario:
    """Refuse, or mend, new rows that the model would code or centre unlike the fitted ones."""
    fitted, given = scenario.fitted.working_call, scenario.given
    cause = f"The model computes {scenario.site!r} in one row from the other rows too"
    if given is not None and (found := _Comparison.of(scenario, fitted, given)) is not None:
        if found.agrees():
            _require_same_codes(found, scenario.shared)
        elif _numbers_levels(scenario, fitted, given, found):
            raise StructureError(
                f"{cause}: it numbers a factor's levels, and would number those of the `history` "
                "otherwise. Number them outside the model."
            )
    if (found := _Comparison.of(scenario, scenario.base, scenario.new)) is None:
        return scenario
    if found.agrees():
        if given is not None:
            uncoded = scenario.positional | scenario.averaged
            _require_same_codes(found, found.alone.units.keys() - uncoded)
        return scenario
    if not _numbers_levels(scenario, scenario.base, scenario.new, found):
        return scenario  # a lag or a running sum of a covariate, taken over the rows that are given
    warnings.warn(
        f"{cause}: it numbers a factor's levels. The new rows were numbered with the fitted ones.",
        stacklevel=5,
    )
    return replace(scenario, new=found.call, skipped=found.rows)
