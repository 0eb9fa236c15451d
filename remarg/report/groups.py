"""Draws of the parameters, completed to the groups of an arviz container."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from remarg.errors import StructureError
from remarg.frontend.sites import OUTCOMES, Aspect, Kind
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.effect_sampler import EffectSampler
from remarg.likelihood.handler import factor_name
from remarg.likelihood.parts import Parts
from remarg.newdata.feedback import require_drawn_in_order
from remarg.prediction.simulation import drawn_outcomes, redraw
from remarg.report.arviz_versions import container
from remarg.report.datasets import dataset, require_free_names, text
from remarg.report.expansion import Expansion

MOST_BYTES = 8 * 2**30
Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Wanted:
    """What the container should hold beside the parameters."""

    per_subject: bool
    predictive: str | None
    rows: bool

    def __post_init__(self) -> None:
        if self.predictive not in (None, "same", "new"):
            raise StructureError(
                f'`predictive` must be "same", "new" or None, not {self.predictive!r}.'
            )
        if not self.per_subject and (self.rows or self.predictive == "same"):
            raise StructureError('`rows` and predictive="same" need per_subject=True.')


def _blanked(values: np.ndarray, where: Any) -> np.ndarray:
    return np.where(where, np.nan, values) if np.any(where) else values


def _copies(part: BoundModel) -> int:
    """Return the most people that one subject stands for."""
    return 1 if part.subjects.counts is None else int(part.subjects.counts.max())


def _in_rows(part: BoundModel, name: str, values: np.ndarray, leading: int) -> np.ndarray:
    """Return an array by an outcome's rows with NaN where masked, and `counts` expanded."""
    site, masked = part.traced.sites[name], part.traced.masked(name)
    own = values.ndim - leading  # a log density lacks the axes of an event
    if values.shape[leading:] != site.shape[:own]:
        return values
    if masked.size:
        values = _blanked(values, masked.all(axis=tuple(range(own, masked.ndim))))
    expansion = Expansion.of(part, name)
    if expansion is not None and own < expansion.axis + expansion.merged:
        raise StructureError(
            f"Site {name!r} has one log likelihood for several subjects, so `counts` cannot be "
            "expanded in it. Declare its rows without `to_event`, or leave `rows` out."
        )
    return values if expansion is None else expansion.repeated(values, leading)


class Completion:
    """Turns draws of the parameters into a container, having checked that it can be made."""

    def __init__(self, parts: Parts, wanted: Wanted, draws: int) -> None:
        self._parts, self._wanted, self._part = parts, wanted, parts[0]
        require_free_names(list(self._part.traced.sites))
        for site in parts.unplaced if wanted.per_subject else ():
            if site.likely:
                raise site.refusal("each subject's log likelihood", ", or pass per_subject=False")
        for part in parts if wanted.predictive else ():
            require_drawn_in_order(part)
        arrays = [self._arrays(part) for part in parts]
        size = sum(map(self._size, parts, arrays))
        if 8 * size * draws > MOST_BYTES:
            raise StructureError(
                f"{draws:,} draws of {size:,.0f} values each need {8 * size * draws / 2**30:,.0f} "
                f"GiB, and the limit is {MOST_BYTES / 2**30:.0f} GiB. Pass per_subject=False to "
                "leave out the effects and the subjects' log likelihoods, or take fewer draws."
            )
        self._recoveries = [
            EffectSampler(part, a, wanted.per_subject)
            for part, a in zip(parts, arrays, strict=True)
        ]

    def _size(self, part: BoundModel, arrays: Mapping[Any, int]) -> int:
        """Count the values that one draw takes in a part."""
        traced, wanted = part.traced, self._wanted
        size = sum(map(traced.graph.size, arrays.values()))
        size += part.subjects.people * wanted.per_subject
        for name in traced.named(*OUTCOMES) * wanted.rows:
            rows = traced.graph.shapes[traced.vars[Aspect.DATA, name]]
            size += _in_rows(part, name, np.broadcast_to(False, rows), 0).size
        drawn = traced.named(Kind.OBSERVED, Kind.EFFECT) if wanted.predictive else ()
        return size + _copies(part) * sum(prod(traced.sites[name].shape) for name in drawn)

    def _arrays(self, part: BoundModel) -> dict[tuple[str, str], int]:
        traced, names = part.traced, list(part.visible(Kind.DETERMINISTIC))
        if self._wanted.per_subject:
            unknown = traced.graph.reached(
                traced.select(Aspect.VALUE, traced.choices.missing).values()
            )
            values = traced.select(Aspect.VALUE, traced.named(Kind.EFFECT, Kind.DETERMINISTIC))
            names = [name for name, var in values.items() if var not in unknown]
        keys = [(Aspect.VALUE, name) for name in names]
        keys += [(Aspect.DATA, name) for name in traced.named(*OUTCOMES) * self._wanted.rows]
        return {key: traced.vars[key] for key in keys}

    def compile_ahead(self, hard: Sequence[Arrays]) -> None:
        self._recoveries[0].compile_ahead(hard)

    def _people(self, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return how often each of some subjects occurs in the expanded data, and their labels."""
        subjects = self._parts.subjects
        if subjects.counts is None:
            return which.astype(int), subjects.labels[which]
        times = which * subjects.counts.astype(int)
        pairs = zip(subjects.labels, times, strict=True)
        return times, np.array([f"{text(label)} #{k + 1}" for label, n in pairs for k in range(n)])

    def _by_rows(
        self, found: Mapping[str, Sequence[np.ndarray]], leading: int
    ) -> tuple[Any, Any, Any]:
        """Join the parts' arrays by an outcome's rows, and return them with `dims` and `coords`."""
        parts, dims, coords = self._parts, {}, {}
        arrays = {name: parts.joined(name, pieces, leading) for name, pieces in found.items()}
        for name in arrays:
            expansion = next(filter(None, (Expansion.of(part, name) for part in parts)), None)
            if expansion is not None:
                own = self._part.naming.dims[name]
                own = own if expansion.merged == 1 else [None, *own[expansion.merged :]]
                dims[name] = own = list(own)
                if own[expansion.axis] == parts.subjects.dim:
                    coords[parts.subjects.dim] = self._people(np.ones(len(parts.subjects), bool))[1]
                else:
                    own[expansion.axis] = f"{name}_row"
        return arrays, dims, coords

    def _posterior(self, params: Arrays, results: Sequence[Any]) -> dict[str, np.ndarray]:
        found = {name: params[name] for name in self._part.visible(Kind.PARAMETER)}
        for what, name in results[0][2]:
            if what == Aspect.VALUE:
                pieces = [
                    _blanked(arrays[what, name], part.table.fillers.get(name, False))
                    for part, (_, _, arrays) in zip(self._parts, results, strict=True)
                ]
                found[name] = self._parts.joined(name, pieces, 1)
        return found

    def _observed(self) -> Any:
        def rows(part: BoundModel, name: str) -> np.ndarray:
            traced = part.traced
            value = traced.graph.values[traced.vars[Aspect.VALUE, name]]
            return _in_rows(part, name, np.broadcast_to(value, traced.sites[name].shape).copy(), 0)

        traced = self._part.traced
        names = [
            n for n in traced.named(Kind.OBSERVED) if traced.known(Aspect.VALUE, n) is not None
        ]
        found = {name: [rows(part, name) for part in self._parts] for name in names}
        arrays, dims, coords = self._by_rows(found, 0)
        return dataset(self._parts, arrays, (), dims, coords)

    def _has_one_block(self) -> bool:
        grouping = self._part.table.grouping
        if not grouping.crossed or len(self._parts) > 1:
            return False
        units = np.bincount(np.concatenate([factor.subject for factor in grouping.factors]))
        return bool(2 * units.max() > units.sum())

    def _log_likelihood(self, results: Sequence[Any], lead: tuple[int, ...]) -> Any:
        parts, subjects = self._parts, self._parts.subjects
        rows = {
            name: [
                _in_rows(p, name, r[2][what, name], 1) for p, r in zip(parts, results, strict=True)
            ]
            for what, name in results[0][2]
            if what == Aspect.DATA
        }
        arrays, dims, coords = self._by_rows(rows, 1)
        for name in dict.fromkeys(name for _, unowned, _ in results for name in unowned):
            values = np.concatenate(
                [unowned[name] for _, unowned, _ in results if name in unowned], 1
            )
            if name not in arrays and np.any(values != values[0]):  # a constant tells nothing
                arrays[name], dims[name] = values, []
        if self._has_one_block():
            warnings.warn(
                "Most of this crossed design is one connected block, which cannot be left out, so "
                "the result has no marginal log likelihood for az.loo. Use rows=True to leave out "
                "rows.",
                stacklevel=4,
            )
            return dataset(parts, arrays, lead, dims, coords)
        name, values = factor_name(self._part), np.concatenate([r[0] for r in results], axis=1)
        times, labels = self._people(subjects.present)
        # An outcome's rows keep the subjects with no observations, which this has no entry for.
        shared = subjects.present.all() or not any(
            subjects.dim in parts[0].naming.dims[n] for n in rows
        )
        dim = subjects.dim if shared else f"{subjects.dim}_observed"
        marginal = values if np.all(times == 1) else np.repeat(values, times, axis=1)
        return dataset(
            parts, {name: marginal} | arrays, lead, dims | {name: [dim]}, coords | {dim: labels}
        )

    def _replicates(self, part: BoundModel, params: Arrays, result: Any, seed: list[int]) -> Arrays:
        """Draw a part's outcomes again, for each of its people."""
        count, copies, names = len(result[0]), _copies(part), drawn_outcomes(part)
        values = {name: np.repeat(a, copies, axis=0) for name, a in params.items()}
        if self._wanted.predictive == "same" and copies == 1:
            values |= {name: result[2][Aspect.VALUE, name] for name in part.effects}
        elif self._wanted.predictive == "same":
            effects = part.traced.select(Aspect.VALUE, part.effects)
            found = EffectSampler(part, effects, likelihood=False, copies=copies)(
                params, count, [*seed, 2]
            )
            values |= {name: a.reshape(-1, *a.shape[2:]) for name, a in found[2].items()}
        drawn = redraw(
            part, values, count * copies, [*seed, 1], names, copies if copies > 1 else None
        )
        for name in names:
            by_copy = _blanked(drawn[name], part.traced.masked(name))
            by_copy = by_copy.reshape(count, copies, *by_copy.shape[1:])
            expansion = Expansion.of(part, name)
            drawn[name] = by_copy[:, 0] if expansion is None else expansion.picked(by_copy)
        return drawn

    def __call__(
        self, params: Arrays, stats: Arrays, facts: Mapping[str, Any], seed: int, bar: Any
    ) -> Any:
        """Return the container, for parameters and statistics by chain and draw."""
        parts, lead = self._parts, next(iter(params.values())).shape[:2]
        count = lead[0] * lead[1]
        flat, stats = (
            {k: v.reshape(count, *v.shape[2:]) for k, v in a.items()} for a in (params, stats)
        )
        seeds = [[seed, parts.offset, number] for number in range(len(parts))]
        results = [
            recover(flat, count, s, bar) for recover, s in zip(self._recoveries, seeds, strict=True)
        ]
        groups = {
            "posterior": dataset(parts, self._posterior(flat, results), lead),
            "sample_stats": dataset(parts, stats, lead, dict.fromkeys(stats, ())).assign_attrs(
                facts
            ),
            "observed_data": self._observed(),
        }
        if self._wanted.per_subject:
            groups["log_likelihood"] = self._log_likelihood(results, lead)
        if self._wanted.predictive:
            drawn = [
                self._replicates(p, flat, r, s)
                for p, r, s in zip(parts, results, seeds, strict=True)
            ]
            arrays, dims, coords = self._by_rows({n: [d[n] for d in drawn] for n in drawn[0]}, 1)
            groups["posterior_predictive"] = dataset(parts, arrays, lead, dims, coords)
        return container({name: group for name, group in groups.items() if group.data_vars})
