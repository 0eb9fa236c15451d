"""Draws of the parameters, completed to the groups of an arviz container.

A `Completion` takes the parts of a likelihood and the options of `nuts`. Called on a sampler's
draws, it adds the effects, the log likelihoods and any replicates, and returns the container.
"""

import warnings
from collections.abc import Mapping, Sequence
from itertools import repeat
from math import prod
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from tqdm.auto import tqdm

from remarg.errors import StructureError
from remarg.frontend.sites import OUTCOMES, Aspect, Key, Kind
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.effect_sampler import EffectSampler, Recovered
from remarg.likelihood.expansion import Expansion, blanked, in_rows
from remarg.likelihood.handler import factor_name
from remarg.likelihood.parts import Parts
from remarg.newdata.feedback import require_drawn_in_order
from remarg.newdata.replicates import drawn_outcomes, redraw
from remarg.prediction.sources import joined_chains
from remarg.report.arviz_versions import container
from remarg.report.datasets import dataset, require_free_names, text

if TYPE_CHECKING:
    from xarray import Dataset

_MOST_GIB = 8  # a larger result is refused before sampling, lest it exhaust the memory after it

Arrays: TypeAlias = Mapping[str, np.ndarray]


def _copies(part: BoundModel) -> int:
    """Return the most people that one subject stands for."""
    return 1 if part.subjects.counts is None else int(part.subjects.counts.max())


class Completion:
    """Turns draws of the parameters into a container, having checked that it can be made.

    Parameters
    ----------
    draws
        How many there will be, over all chains.
    per_subject, predictive, rows
        As for `nuts`.
    """

    def __init__(
        self, parts: Parts, draws: int, per_subject: bool, predictive: str | None, rows: bool
    ) -> None:
        if predictive not in (None, "same", "new"):
            raise StructureError(f'`predictive` must be "same", "new" or None, not {predictive!r}.')
        if not per_subject and (rows or predictive == "same"):
            raise StructureError('`rows` and predictive="same" need per_subject=True.')
        self._parts, self._part = parts, parts[0]
        self._per_subject, self._predictive, self._rows = per_subject, predictive, rows
        require_free_names(list(self._part.sites))
        for site in parts.unplaced if per_subject else ():
            if site.likely:
                raise site.refusal("each subject's log likelihood", ", or pass per_subject=False")
        for part in parts if predictive else ():
            require_drawn_in_order(part)
        size = sum(map(self._size, parts))
        if (gib := 8 * size * draws / 2**30) > _MOST_GIB:
            raise StructureError(
                f"{draws:,} draws of {size:,.0f} values each need {gib:,.0f} GiB, and the limit is "
                f"{_MOST_GIB} GiB. Pass per_subject=False to leave out the effects and the "
                "subjects' log likelihoods, or take fewer draws."
            )
        self._samplers = [EffectSampler(p, self._keys(p), per_subject) for p in parts]

    def _keys(self, part: BoundModel) -> list[Key]:
        """Return the arrays to evaluate at each draw."""
        names = part.visible(Kind.DETERMINISTIC)
        if self._per_subject:
            sites = part.named(Kind.EFFECT, Kind.DETERMINISTIC)
            names = tuple(name for name in sites if name not in part.unknown)
        rows = part.named(*OUTCOMES) if self._rows else []
        return [(Aspect.VALUE, name) for name in names] + [(Aspect.DATA, name) for name in rows]

    def _size(self, part: BoundModel) -> int:
        """Count the values that one draw takes in a part."""
        size = sum(prod(part.shape(key)) for key in self._keys(part))
        size += part.subjects.people * self._per_subject
        for name in part.named(*OUTCOMES) if self._rows else []:
            rows = np.broadcast_to(False, part.shape((Aspect.DATA, name)))
            size += in_rows(part, name, rows, 0).size
        drawn = part.named(Kind.OBSERVED, Kind.EFFECT) if self._predictive else ()
        return size + _copies(part) * sum(prod(part.sites[name].shape) for name in drawn)

    def compile_ahead(self, hard: Sequence[Arrays]) -> None:
        """Start compiling for parameters like these, while the sampler runs."""
        self._samplers[0].compile_ahead(hard)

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
    ) -> tuple[dict[str, np.ndarray], dict[str, list[str | None]], dict[str, np.ndarray]]:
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

    def _posterior(self, params: Arrays, results: Sequence[Recovered]) -> Arrays:
        found = {name: params[name] for name in self._part.visible(Kind.PARAMETER)}
        pairs = list(zip(self._parts, results, strict=True))
        for aspect, name in results[0].arrays:
            if aspect == Aspect.VALUE:
                pieces = [blanked(r.arrays[aspect, name], part.fillers(name)) for part, r in pairs]
                found[name] = self._parts.joined(name, pieces, 1)
        return found

    def _observed(self) -> "Dataset":
        def rows(part: BoundModel, name: str) -> np.ndarray:
            value = np.broadcast_to(np.asarray(part.observations(name)), part.sites[name].shape)
            return in_rows(part, name, value.copy(), 0)

        observed = self._part.named(Kind.OBSERVED)
        names = [name for name in observed if self._part.observations(name) is not None]
        found = {name: [rows(part, name) for part in self._parts] for name in names}
        arrays, dims, coords = self._by_rows(found, 0)
        return dataset(self._parts, arrays, (), dims, coords)

    def _log_likelihood(self, results: Sequence[Recovered], lead: tuple[int, ...]) -> "Dataset":
        parts, subjects = self._parts, self._parts.subjects
        rows: dict[str, list[np.ndarray]] = {}
        for part, result in zip(parts, results, strict=True):
            for (aspect, name), values in result.arrays.items():
                if aspect == Aspect.DATA:
                    rows.setdefault(name, []).append(in_rows(part, name, values, 1))
        arrays, dims, coords = self._by_rows(rows, 1)
        for name in dict.fromkeys(name for result in results for name in result.unowned):
            values = np.concatenate([r.unowned[name] for r in results if name in r.unowned], 1)
            if name not in arrays and np.any(values != values[0]):  # a constant tells nothing
                arrays[name], dims[name] = values, []
        if len(parts) == 1 and self._part.is_mostly_one_subject:
            warnings.warn(
                "Most of this crossed design is one connected block, which cannot be left out, so "
                "the result has no marginal log likelihood for az.loo. Use rows=True to leave out "
                "rows.",
                stacklevel=4,
            )
            return dataset(parts, arrays, lead, dims, coords)
        values = np.concatenate([result.log_likelihood for result in results], axis=1)
        times, labels = self._people(subjects.present)
        name, dim = factor_name(self._part), subjects.dim
        # An outcome's rows keep the subjects with no observations, which this has no entry for.
        if not subjects.present.all() and any(dim in self._part.naming.dims[n] for n in rows):
            dim = f"{dim}_observed"
        arrays = {name: values if np.all(times == 1) else np.repeat(values, times, axis=1)} | arrays
        return dataset(parts, arrays, lead, dims | {name: [dim]}, coords | {dim: labels})

    def _replicates(
        self, part: BoundModel, params: Arrays, result: Recovered, seed: list[int]
    ) -> Arrays:
        """Draw a part's outcomes again, for each of its people."""
        count, copies, names = len(result.log_likelihood), _copies(part), drawn_outcomes(part)
        values = {name: np.repeat(a, copies, axis=0) for name, a in params.items()}
        if self._predictive == "same" and copies == 1:
            values |= {name: result.arrays[Aspect.VALUE, name] for name in part.effects}
        elif self._predictive == "same":  # people with the same data differ in their effects
            keys = [(Aspect.VALUE, name) for name in part.effects]
            sampler = EffectSampler(part, keys, likelihood=False, copies=copies)
            effects = sampler(params, count, [*seed, 2]).arrays
            values |= {name: a.reshape(-1, *a.shape[2:]) for (_, name), a in effects.items()}
        batch = copies if copies > 1 else None
        drawn = redraw(part, values, count * copies, [*seed, 1], names, batch)
        for name in names:
            by_copy = blanked(drawn[name], part.masked(name))
            by_copy = by_copy.reshape(count, copies, *by_copy.shape[1:])
            expansion = Expansion.of(part, name)
            drawn[name] = by_copy[:, 0] if expansion is None else expansion.picked(by_copy)
        return drawn

    def __call__(
        self, params: Arrays, stats: Arrays, facts: Mapping[str, Any], seed: int, bar: tqdm | None
    ) -> Any:
        """Return the container, for parameters and statistics by chain and draw."""
        parts, lead = self._parts, next(iter(params.values())).shape[:2]
        count = lead[0] * lead[1]
        flat, stats = joined_chains(params), joined_chains(stats)
        seeds = [[seed, parts.offset, number] for number in range(len(parts))]
        results = [draw(flat, count, s, bar) for draw, s in zip(self._samplers, seeds, strict=True)]
        statistics = dataset(parts, stats, lead, dict.fromkeys(stats, ()))
        groups = {
            "posterior": dataset(parts, self._posterior(flat, results), lead),
            "sample_stats": statistics.assign_attrs(facts),
            "observed_data": self._observed(),
        }
        if self._per_subject:
            groups["log_likelihood"] = self._log_likelihood(results, lead)
        if self._predictive:
            drawn = list(map(self._replicates, parts, repeat(flat), results, seeds))
            arrays, dims, coords = self._by_rows({n: [d[n] for d in drawn] for n in drawn[0]}, 1)
            groups["posterior_predictive"] = dataset(parts, arrays, lead, dims, coords)
        return container({name: group for name, group in groups.items() if group.data_vars})
