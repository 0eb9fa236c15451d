"""Draws of the parameters, completed to the groups of an arviz container.

A `Completion` takes the parts of a likelihood and the options of `nuts`. Called on a sampler's
draws, it adds the effects, the log densities, and any replicates and draws from the prior, and
returns the container.
"""

import warnings
from collections.abc import Mapping, Sequence
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from remarg.backend.progress import progress
from remarg.errors import StructureError
from remarg.frontend.sites import OUTCOMES, Aspect, Key, Kind
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.effect_sampler import EffectSampler, Recovered
from remarg.likelihood.expansion import Expansion, blanked, in_rows
from remarg.likelihood.handler import factor_name
from remarg.likelihood.parts import Parts
from remarg.likelihood.priors import log_priors, require_drawable_priors
from remarg.newdata.feedback import require_drawn_in_order
from remarg.newdata.replicates import drawn_outcomes, redraw
from remarg.prediction.sources import joined_chains
from remarg.report.arviz_loo import barred_from_loo_pit
from remarg.report.datasets import container, dataset, people, require_free_names

if TYPE_CHECKING:
    from xarray import Dataset, DataTree

_MOST_GIB = 8  # a larger result is refused before sampling, lest it exhaust the memory after it

type Arrays = Mapping[str, np.ndarray]


def _copies(part: BoundModel) -> int:
    """Return the most people that one subject stands for."""
    return 1 if part.subjects.counts is None else int(part.subjects.counts.max())


def _by_person(part: BoundModel, drawn: Arrays) -> Arrays:
    """Put outcomes in the expanded data's rows, from one draw for each of a subject's copies."""
    found = {}
    for name in drawn_outcomes(part):
        by_copy = blanked(drawn[name], part.masked(name))
        by_copy = by_copy.reshape(-1, _copies(part), *by_copy.shape[1:])
        expansion = Expansion.of(part, name)
        found[name] = by_copy[:, 0] if expansion is None else expansion.picked(by_copy)
    return found


def _replicates(
    part: BoundModel, params: Arrays, effects: Arrays, count: int, seed: list[int]
) -> Arrays:
    """Draw a part's outcomes for each of its people, with new effects unless they are given."""
    copies = _copies(part)
    values = {name: np.repeat(a, copies, axis=0) for name, a in params.items()} | dict(effects)
    batch = copies if copies > 1 else None
    drawn = redraw(part, values, count * copies, [*seed, 1], drawn_outcomes(part), batch)
    return _by_person(part, drawn)


def _own_effects(part: BoundModel, params: Arrays, result: Recovered, seed: list[int]) -> Arrays:
    """Return the effects given the data, for each draw and each of a subject's copies."""
    if (copies := _copies(part)) == 1:
        return {name: result.arrays[Aspect.VALUE, name] for name in part.effects}
    # People with the same data differ in their effects.
    keys = [(Aspect.VALUE, name) for name in part.effects]
    sampler = EffectSampler(part, keys, likelihood=False, copies=copies)
    effects = sampler(params, len(result.log_likelihood), [*seed, 2]).arrays
    return {name: a.reshape(-1, *a.shape[2:]) for (_, name), a in effects.items()}


class Completion:
    """Turns draws of the parameters into a container, having checked that it can be made.

    Parameters
    ----------
    draws
        How many there will be, over all chains.
    seed, per_subject, predictive, rows, prior
        As for `nuts`.
    """

    def __init__(
        self,
        parts: Parts,
        draws: int,
        seed: int,
        per_subject: bool,
        predictive: str | None,
        rows: bool,
        prior: bool,
    ) -> None:
        if predictive not in (None, "same", "new"):
            raise StructureError(f'`predictive` must be "same", "new" or None, not {predictive!r}.')
        if not per_subject and (rows or predictive == "same"):
            raise StructureError('`rows` and predictive="same" need per_subject=True.')
        self._parts, self._part = parts, parts[0]
        self._per_subject, self._predictive, self._rows = per_subject, predictive, rows
        self._seeds = [[seed, parts.offset, number] for number in range(len(parts))]
        require_free_names(list(self._part.sites))
        for site in parts.unplaced if per_subject else ():
            if site.likely:
                raise site.refusal("each subject's log likelihood", ", or pass per_subject=False")
        for part in parts if predictive or prior else ():
            require_drawn_in_order(part)
        size = sum(self._size(part, prior) for part in parts)
        if (gib := 8 * size * draws / 2**30) > _MOST_GIB:
            raise StructureError(
                f"{draws:,} draws of {size:,.0f} values each need {gib:,.0f} GiB, and the limit is "
                f"{_MOST_GIB} GiB. Pass per_subject=False to leave out the effects and the "
                "subjects' log likelihoods, or take fewer draws."
            )
        self._samplers = [EffectSampler(p, self._keys(p), per_subject) for p in parts]
        # The prior is drawn now, so that one which cannot be is refused before the chains run.
        self._prior = self._from_prior(draws) if prior else {}

    def _keys(self, part: BoundModel) -> list[Key]:
        """Return the arrays to evaluate at each draw."""
        names = part.visible(Kind.DETERMINISTIC)
        if self._per_subject:
            sites = part.named(Kind.EFFECT, Kind.DETERMINISTIC)
            names = tuple(name for name in sites if name not in part.unknown)
        rows = part.named(*OUTCOMES) if self._rows else []
        return [(Aspect.VALUE, name) for name in names] + [(Aspect.DATA, name) for name in rows]

    def _size(self, part: BoundModel, prior: bool) -> int:
        """Count the values that one draw takes in a part."""
        size = sum(prod(part.shape(key)) for key in self._keys(part)) * (1 + prior)
        size += part.subjects.people * self._per_subject
        for name in part.named(*OUTCOMES) if self._rows else []:
            rows = np.broadcast_to(False, part.shape((Aspect.DATA, name)))
            size += in_rows(part, name, rows, 0).size
        drawn = sum(prod(part.sites[name].shape) for name in part.named(Kind.OBSERVED, Kind.EFFECT))
        return size + _copies(part) * drawn * (bool(self._predictive) + prior)

    def compile_ahead(self, hard: Sequence[Arrays]) -> None:
        """Start compiling for parameters like these, while the sampler runs."""
        self._samplers[0].compile_ahead(hard)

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
                    _, labels = people(parts, np.ones(len(parts.subjects), bool))
                    coords[parts.subjects.dim] = labels
                else:
                    own[expansion.axis] = f"{name}_row"
        return arrays, dims, coords

    def _latent(self, params: Arrays, by_part: Sequence[Mapping[Key, np.ndarray]]) -> Arrays:
        """Return draws of the parameters, with those of the effects and deterministic sites."""
        found = {name: params[name] for name in self._part.visible(Kind.PARAMETER)}
        pairs = list(zip(self._parts, by_part, strict=True))
        for aspect, name in by_part[0]:
            if aspect == Aspect.VALUE:
                pieces = [blanked(own[aspect, name], part.fillers(name)) for part, own in pairs]
                found[name] = self._parts.joined(name, pieces, 1)
        return found

    def _outcomes(self, by_part: Sequence[Arrays], lead: tuple[int, ...]) -> Dataset:
        """Return observed or drawn outcomes as a group."""
        found = {name: [own[name] for own in by_part] for name in by_part[0]}
        arrays, dims, coords = self._by_rows(found, len(lead[:1]))
        for name, values in arrays.items():
            # arviz knows a count by its type, and refuses a rootogram of floats.
            if self._part.sites[name].is_discrete and np.isfinite(values).all():
                whole = values.astype(int, copy=False)
                arrays[name] = whole if np.array_equal(whole, values) else values
        return dataset(self._parts, arrays, lead, dims, coords)

    def _observed(self) -> Dataset:
        def rows(part: BoundModel, name: str) -> np.ndarray:
            value = np.broadcast_to(np.asarray(part.observations(name)), part.sites[name].shape)
            return in_rows(part, name, value.copy(), 0)

        observed = self._part.named(Kind.OBSERVED)
        names = [name for name in observed if self._part.observations(name) is not None]
        return self._outcomes([{n: rows(part, n) for n in names} for part in self._parts], ())

    def _log_likelihood(self, results: Sequence[Recovered], lead: tuple[int, ...]) -> Dataset:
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
        times, labels = people(parts, subjects.present)
        name, dim = factor_name(self._part), subjects.dim
        # An outcome's rows keep the subjects with no observations, which this has no entry for.
        if not subjects.present.all() and any(dim in self._part.naming.dims[n] for n in rows):
            dim = f"{dim}_observed"
        arrays = {name: values if np.all(times == 1) else np.repeat(values, times, axis=1)} | arrays
        return dataset(parts, arrays, lead, dims | {name: [dim]}, coords | {dim: labels})

    def _from_prior(self, count: int) -> dict[str, Dataset]:
        """Run the model forward from its priors. All parts take the parameters of the first."""
        parts, names = self._parts, self._part.visible(Kind.PARAMETER)
        require_drawable_priors(self._part)
        params: Arrays = {}
        latent: list[dict[Key, np.ndarray]] = []
        outcomes = []
        for part, (seed, *place) in zip(parts, self._seeds, strict=True):
            keys = [(aspect, name) for aspect, name in self._keys(part) if aspect == Aspect.VALUE]
            wanted = [*names, *(name for _, name in keys), *drawn_outcomes(part)]
            # The parameters must be the same in all processes, and the rest must differ.
            if parts.distributed and not params:
                params = redraw(part, {}, count, [seed, 0, 0, 4], names)
            drawn = redraw(part, params, count, own := [seed, *place, 3], wanted)
            params = {name: drawn[name] for name in names}
            latent.append({key: drawn[key[1]] for key in keys})
            if _copies(part) > 1:
                outcomes.append(_replicates(part, params, {}, count, own))
            else:
                outcomes.append(_by_person(part, drawn))
        return {
            "prior": dataset(parts, self._latent(params, latent), (1, count)),
            "prior_predictive": self._outcomes(outcomes, (1, count)),
        }

    def __call__(
        self, params: Arrays, stats: Arrays, facts: Mapping[str, object], progress_bar: bool | None
    ) -> DataTree:
        """Return the container, for parameters and statistics by chain and draw."""
        parts, seeds, lead = self._parts, self._seeds, next(iter(params.values())).shape[:2]
        count = lead[0] * lead[1]
        flat, stats = joined_chains(params), joined_chains(stats)
        with progress("effects", progress_bar, total=count * len(parts)) as bar:
            pairs = zip(self._samplers, seeds, strict=True)
            results = [draw(flat, count, seed, bar) for draw, seed in pairs]
        statistics = dataset(parts, stats, lead, dict.fromkeys(stats, ()))
        groups = {
            "posterior": dataset(parts, self._latent(flat, [r.arrays for r in results]), lead),
            "sample_stats": statistics.assign_attrs(facts),
            "observed_data": self._observed(),
            "log_prior": dataset(parts, log_priors(self._part, flat), lead),
            **self._prior,
        }
        if self._per_subject:
            groups["log_likelihood"] = self._log_likelihood(results, lead)
        if self._predictive:
            same, drawn = self._predictive == "same", []
            for part, result, seed in zip(parts, results, seeds, strict=True):
                effects = _own_effects(part, flat, result, seed) if same else {}
                drawn.append(_replicates(part, flat, effects, count, seed))
            groups["posterior_predictive"] = self._outcomes(drawn, lead)
            if self._rows and not same and self._part.effects:
                groups |= barred_from_loo_pit(groups)
        return container({name: group for name, group in groups.items() if group.data_vars})
