"""Draws of the parameters, completed to the groups of an arviz container."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from remarg.analysis.recovery import Recovery
from remarg.analysis.simulation import redraw
from remarg.errors import StructureError
from remarg.likelihood.handler import FACTOR
from remarg.likelihood.part import Part
from remarg.likelihood.parts import Parts
from remarg.report.arviz_versions import container

MOST_BYTES = 8 * 2**30
_OUTCOMES = ("observed", "factor")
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


class Completion:
    """Turns draws of the parameters into a container, having checked that it will fit in memory."""

    def __init__(self, parts: Parts, wanted: Wanted, draws: int) -> None:
        self._parts, self._wanted, self._part = parts, wanted, parts[0]
        arrays = [self._arrays(part) for part in parts]
        sizes = [
            part.traced.graph.size(v)
            for part, a in zip(parts, arrays, strict=True)
            for v in a.values()
        ]
        size: Any = sum(sizes) + parts.subjects.people * wanted.per_subject
        if wanted.rows:
            size += sum(self._repeats(name).sum() for name in self._part.traced.named(*_OUTCOMES))
        if wanted.predictive:
            size += sum(
                np.prod(p.traced.sites[n].shape) for p in parts for n in p.traced.named("observed")
            )
        if 8 * size * draws > MOST_BYTES:
            raise StructureError(
                f"{draws:,} draws of {size:,.0f} values each need {8 * size * draws / 2**30:,.0f} "
                f"GiB, and the limit is {MOST_BYTES / 2**30:.0f} GiB. Pass per_subject=False to "
                "leave out the effects and the subjects' log likelihoods, or take fewer draws."
            )
        self._recoveries = [
            Recovery(part, a, wanted.per_subject) for part, a in zip(parts, arrays, strict=True)
        ]

    def _arrays(self, part: Part) -> dict[tuple[str, str], int]:
        traced, names = part.traced, list(part.visible("deterministic"))
        if self._wanted.per_subject:
            unknown = traced.graph.reached(
                traced.select("value", set(part.optional) & part.hidden).values()
            )
            values = traced.select("value", traced.named("effect", "deterministic"))
            names = [name for name, var in values.items() if var not in unknown]
        keys = [("value", name) for name in names]
        keys += [("data", name) for name in traced.named(*_OUTCOMES) * self._wanted.rows]
        return {key: traced.vars[key] for key in keys}

    def _repeats(self, name: str) -> np.ndarray:
        """Return how often each row of an outcome occurs in the data: never, if it is masked."""
        found = []
        for part in self._parts:
            traced, proved = part.traced, part.proved
            times = np.ones(traced.graph.shapes[traced.vars["data", name]], int)
            for i in proved.numbers(["data"]):
                owner = part.declared.get(name, proved.owners[i])
                if proved.terms[i].site == name and owner.shape == times.shape:
                    times = times * traced.counted(proved.terms[i])
                    if part.subjects.counts is not None:
                        times = times * np.append(part.subjects.counts, 1).astype(int)[owner]
            found.append(times)
        return self._parts.concatenate(name, found)

    def _has_rows(self, part: Part) -> np.ndarray:
        """Tell which subjects have an observation to leave out."""
        proved, found = part.proved, np.zeros(len(part.subjects) + 1, bool)
        for i in proved.numbers(["data"]):
            term, owner = proved.terms[i], proved.owners[i]
            declared = part.declared.get(term.site, owner)
            for some in (owner, declared) if declared.shape == owner.shape else (owner,):
                found[some[part.traced.counted(term)]] = True
        return found[:-1]

    def compile_ahead(self, hard: Sequence[Arrays]) -> None:
        self._recoveries[0].compile_ahead(hard)

    def _joined(self, name: str, arrays: Sequence[Any], leading: int = 1) -> np.ndarray:
        same = name not in self._part.hidden and all(
            np.array_equal(a, arrays[0]) for a in arrays[1:]
        )
        return arrays[0] if same else self._parts.concatenate(name, arrays, leading)

    def _dataset(
        self, arrays: Arrays, lead: tuple[int, ...], dims: Any = None, coords: Any = None
    ) -> Any:
        import xarray

        naming, subjects, variables = self._part.naming, self._parts.subjects, {}
        known = {**naming.coords, subjects.dim: subjects.labels, **(coords or {})}
        sizes = {dim: len(labels) for dim, labels in known.items()}
        for name, values in arrays.items():
            shape = values.shape[bool(lead) :]
            given = (dims or {}).get(name) or naming.dims.get(name, [])
            names = ["chain", "draw"] if lead else []
            for axis, size in enumerate(shape):
                dim = given[axis] if axis < len(given) else None
                usable = (
                    dim
                    and dim not in arrays
                    and dim not in names
                    and sizes.setdefault(dim, size) == size
                )
                names.append(str(dim) if usable else f"{name}_dim_{axis}")
            variables[name] = (names, values.reshape(*lead, *shape))
        dataset = xarray.Dataset(variables, attrs={"inference_library": "numpyro, through remarg"})
        labels = {dim: known.get(str(dim), np.arange(size)) for dim, size in dataset.sizes.items()}
        return dataset.assign_coords(labels)

    def _has_one_block(self) -> bool:
        grouping = self._part.proved.grouping
        if not grouping.crossed or len(self._parts) > 1:
            return False
        units = np.bincount(np.concatenate([factor.subject for factor in grouping.factors]))
        return bool(2 * units.max() > units.sum())

    def _log_likelihood(self, results: Sequence[Any], rows: Arrays, lead: tuple[int, ...]) -> Any:
        subjects, arrays, coords = self._parts.subjects, {}, {}
        if self._has_one_block():
            warnings.warn(
                "Most of this crossed design is one connected block, which cannot be left out, so "
                "the result has no marginal log likelihood for az.loo. Use rows=True to leave out "
                "rows.",
                stacklevel=4,
            )
        else:
            values = np.concatenate([value for value, _, _ in results], axis=1)
            times = np.concatenate([self._has_rows(part) for part in self._parts]).astype(int)
            labels = subjects.labels[times > 0]
            if subjects.counts is not None:
                times = times * subjects.counts.astype(int)
                pairs = zip(subjects.labels, times, strict=True)
                labels = np.array([f"{label} #{k + 1}" for label, n in pairs for k in range(n)])
            arrays[FACTOR] = values if np.all(times == 1) else np.repeat(values, times, axis=1)
            coords[subjects.dim] = labels
        for name in dict.fromkeys(name for _, loose, _ in results for name in loose):
            pieces = [loose[name] for _, loose, _ in results if name in loose]
            arrays[name] = np.concatenate(pieces, axis=1)
        dims = {FACTOR: [subjects.dim]}
        for name, values in rows.items():
            arrays[name], times = values, self._repeats(name).ravel()
            if np.any(times != 1):
                arrays[name] = np.repeat(values.reshape(len(values), -1), times, axis=1)
                dims[name] = [f"{name}_row"]
        return self._dataset(arrays, lead, dims, coords)

    def __call__(
        self, params: Arrays, stats: Arrays, facts: Mapping[str, Any], seed: int, bar: Any
    ) -> Any:
        """Return the container, for parameters and statistics by chain and draw."""
        parts, part, lead = self._parts, self._part, next(iter(params.values())).shape[:2]
        count = lead[0] * lead[1]
        flat, stats = (
            {k: v.reshape(count, *v.shape[2:]) for k, v in a.items()} for a in (params, stats)
        )
        seeds = [[seed, parts.offset, number] for number in range(len(parts))]
        results = [
            recover(flat, count, s, bar) for recover, s in zip(self._recoveries, seeds, strict=True)
        ]
        found = {key: self._joined(key[1], [r[2][key] for r in results]) for key in results[0][2]}
        values, rows = (
            {n: a for (what, n), a in found.items() if what == w} for w in ("value", "data")
        )
        observed = [
            name
            for name in part.traced.named("observed")
            if part.traced.known("value", name) is not None
        ]
        data = {
            name: self._joined(name, [p.traced.known("value", name) for p in parts], 0)
            for name in observed
        }
        groups = {
            "posterior": self._dataset(
                {name: flat[name] for name in part.visible("parameter")} | values, lead
            ),
            "sample_stats": self._dataset(stats, lead, dict.fromkeys(stats, ())).assign_attrs(
                facts
            ),
            "observed_data": self._dataset(
                {name: np.array(value) for name, value in data.items()}, ()
            ),
        }
        if self._wanted.per_subject:
            groups["log_likelihood"] = self._log_likelihood(results, rows, lead)
        if self._wanted.predictive:
            held = self._wanted.predictive == "same"
            drawn = [
                redraw(
                    p, flat | {n: r[2]["value", n] for n in p.proved.units if held}, count, [*s, 1]
                )
                for p, r, s in zip(parts, results, seeds, strict=True)
            ]
            outcomes = {
                n: self._joined(n, [d[n] for d in drawn]) for n in part.traced.named("observed")
            }
            groups["posterior_predictive"] = self._dataset(outcomes, lead)
        return container({name: group for name, group in groups.items() if group.data_vars})
