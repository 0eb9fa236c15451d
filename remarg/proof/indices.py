"""Indices that are out of range, which JAX would clamp or drop without a word.

A walk labels each element that such an index spoils, and follows it through the program. The index
is an error if the label reaches a density, and harmless if a mask or a known zero stops it first.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from remarg.errors import StructureError
from remarg.ir import host, jaxprs
from remarg.ir.graph import Graph, Op, Shape, Var
from remarg.proof import propagation
from remarg.proof.gaps import position
from remarg.proof.walk import MOST_UNROLLED, Fact, Walk

Values = Mapping[Var, np.ndarray | None]
_INDEXING = {"gather", "dynamic_slice", "dynamic_update_slice", *propagation.SCATTERS}
_SPOILT = "spoilt"
_INTEGER_FILLERS = (np.iinfo(np.int32).min, np.iinfo(np.int64).min)  # JAX's stand-ins for NaN


@dataclass(frozen=True)
class _Lookup:
    """Indices, with their components on a last axis, and the largest that each may be."""

    index: np.ndarray
    limits: np.ndarray
    sizes: Sequence[int]

    @property
    def bad(self) -> np.ndarray:
        return np.asarray(((self.index < 0) | (self.index > self.limits)).any(axis=-1))

    def describe(self, number: int) -> str:
        used = self.index.reshape(-1, len(self.limits))[number]
        at = np.flatnonzero((used < 0) | (used > self.limits))[0]
        return (
            f"the index {used[at]}, which is out of range for an axis of size {self.sizes[at]}. "
            f"Codes must run from 0 to {self.limits[at]}"
        )


def is_checked(op: Op) -> bool:
    """Tell whether a gather or a scatter has no rule of the user's for a bad index."""
    mode, filler = op.params["mode"], op.params.get("fill_value")
    if mode == GatherScatterMode.CLIP:
        # Under vmap a dynamic slice clips too. Unlike indexing, it keeps the axis that it cuts.
        return not op.params["dimension_numbers"][1]
    return filler is None or not np.isfinite(filler) or filler in _INTEGER_FILLERS


def _with_missing_ids(graph: Graph, var: Var, values: Values, effect: bool) -> np.ndarray:
    """Return an index with -1 where JAX wrapped the code for a missing id round to the end.

    Any other negative index is valid. A -1 is taken for a missing id only among codes from 0 up,
    if they pick an effect or are more numerous than the entries that they pick from.
    """
    op, value = graph.producer.get(var), values[var]
    assert value is not None
    if op is None or any(values[source] is None for source in op.inputs):
        return value
    if op.name == "select_n" and (shifted := graph.made_by(op.inputs[-1], "add")):
        codes, size = values[op.inputs[1]], values[shifted.inputs[1]]
        if codes is None or size is None or shifted.inputs[0] != op.inputs[1] or not codes.size:
            return value
        in_turn = op.inputs[1] not in graph.values and op.inputs[1] not in graph.producer  # by scan
        among_codes = codes.max() >= 0 and (effect or codes.size > size.max())
        return codes if codes.min() == -1 and (in_turn or among_codes) else value
    if op.name in ("broadcast_in_dim", "concatenate", "convert_element_type", "reshape"):
        sources = [_with_missing_ids(graph, source, values, effect) for source in op.inputs]
        if any(new is not values[old] for new, old in zip(sources, op.inputs, strict=True)):
            return host.conform(op.on_host(sources)[0], value.shape, np.dtype(np.int64))
    return value


def _index_inputs(op: Op) -> tuple[Var, ...]:
    return {"dynamic_slice": op.inputs[1:], "dynamic_update_slice": op.inputs[2:]}.get(
        op.name, op.inputs[1:2]
    )


def _lookup(graph: Graph, op: Op, values: Values) -> _Lookup | None:
    """Return what an indexing step looks up, if that is known and is to be checked."""
    shape, sources = graph.shapes[op.inputs[0]], _index_inputs(op)
    if not sources or any(values[var] is None for var in sources):
        return None
    effect = op.inputs[0] in graph.varying
    found = [_with_missing_ids(graph, var, values, effect) for var in sources]
    if op.name in ("dynamic_slice", "dynamic_update_slice"):
        window = op.params.get("slice_sizes") or graph.shapes[op.inputs[1]]
        return _Lookup(np.array(found), np.subtract(shape, window), shape)
    if not is_checked(op):
        return None
    index, params = found[0], op.params
    if op.name != "gather":
        # jnp.repeat, jnp.nonzero and jnp.unique scatter to a running sum, and mean its end to drop.
        if any(step.name == "cumsum" for step in graph.history(sources)):
            return None
        params = host.as_gather(len(shape), graph.shapes[op.inputs[2]], params)
        if op.name == "scatter-add":  # a masked row adds nothing, wherever it is sent
            idle = graph.known_zeros(op.inputs[2])
            if (updates := values[op.inputs[2]]) is not None:
                idle = (updates == 0) | (updates != updates)
            index = np.where(idle.all(params["dimension_numbers"].offset_dims)[..., None], 0, index)
    axes = params["dimension_numbers"].start_index_map
    return _Lookup(index, host.gather_limits(shape, params), [shape[axis] for axis in axes])


def _indicated(graph: Graph, var: Var, values: Values) -> tuple[_Lookup, int] | None:
    """Return the codes behind a result of `one_hot`, and the axis that it adds."""
    codes = values[graph.indicators[var]]
    iotas = [op for op in graph.history([var]) if op.name == "iota"]
    if codes is None or not iotas:
        return None
    axis = iotas[-1].params["dimension"]
    size, effects = graph.shapes[var][axis], graph.varying.intersection(graph.marks.values())
    if not any(size in graph.shapes[effect] for effect in effects):
        codes = np.maximum(codes, 0)  # where no effect is picked, -1 codes a reference level
    return _Lookup(codes[..., None], np.array([size - 1]), [size]), axis


class BadIndex(StructureError):
    """An index is out of range on a row that counts."""


class _Known(dict):
    """The values of a graph's variables at one point of a walk, or None."""

    def __init__(self, graph: Graph, facts: Mapping[Var, Fact]) -> None:
        self._graph, self._facts = graph, facts

    def __missing__(self, var: Var) -> np.ndarray | None:
        return self._graph.values.get(var, self._facts.get(var, Fact()).value)


def _spoilt(graph: Graph, op: Op, values: Values) -> tuple[_Lookup, np.ndarray] | None:
    """Return a step's bad lookup, if any, and for each result 1 + the number of its bad index."""
    indicated = (
        _indicated(graph, op.outputs[0], values) if op.outputs[0] in graph.indicators else None
    )
    lookup = _lookup(graph, op, values) if op.name in _INDEXING else indicated and indicated[0]
    if lookup is None or not (bad := lookup.bad).any():
        return None
    numbers = np.where(bad, 1 + np.arange(bad.size).reshape(bad.shape), 0)
    if indicated:
        return lookup, np.expand_dims(numbers, indicated[1])
    if op.name == "gather":
        return lookup, host.along_batch(numbers, op.params)
    return lookup, np.asarray(1 + bad.argmax())


class _IndexWalk(Walk):
    """Follows folded steps too, and numbers each bad index as it meets it.

    Parameters
    ----------
    codes
        The values at which to hold the codes of discrete effects.
    """

    def __init__(self, graph: Graph, outputs: Sequence[Var], codes: Mapping[Var, int]) -> None:
        self._top, self._codes = graph, codes
        self._lookups: list[_Lookup] = []
        self._firsts = [0]
        super().__init__(graph, {}, outputs)

    def describe(self, label: int) -> str:
        which = bisect_right(self._firsts, label - 1) - 1
        return self._lookups[which].describe(label - 1 - self._firsts[which])

    def _steps(self, graph: Graph, outputs: Sequence[Var]) -> Sequence[Op]:
        return graph.history(outputs)

    def _step(self, graph: Graph, op: Op, inputs: list[Fact], facts: dict[Var, Fact]) -> list[Fact]:
        first, shapes = op.outputs[0], [graph.shapes[var] for var in op.outputs]
        if graph is self._top and first in self._codes:
            return [Fact({}, np.full(shapes[0], self._codes[first], graph.dtypes[first]))]
        if op.name == "mark" and op.inputs[0] in graph.varying:
            return inputs
        if jaxprs.uses(op.params, _INDEXING | {"iota"}):
            outputs = self._control_flow(op, inputs, shapes) or [Fact() for _ in shapes]
        elif first in graph.values and not any(fact.labels for fact in inputs):
            outputs = [Fact() for _ in shapes]
        else:
            outputs = super()._step(graph, op, _past_zeros(op, inputs), facts)
        if (found := _spoilt(graph, op, _Known(graph, facts))) is not None:
            lookup, numbers = found
            own = np.where(numbers > 0, numbers + self._firsts[-1], 0).astype(np.int32)
            labels = propagation.join(own, outputs[0].labels.get(_SPOILT, propagation.NONE))
            outputs[0] = Fact({_SPOILT: np.broadcast_to(labels, shapes[0])})
            self._lookups.append(lookup)
            self._firsts.append(self._firsts[-1] + lookup.bad.size)
        pairs = zip(outputs, op.outputs, strict=True)
        return [replace(fact, value=graph.values.get(var, fact.value)) for fact, var in pairs]

    def _scan(self, params: dict[str, Any], inputs: list[Fact], shapes: list[Shape]) -> list[Fact]:
        """Try a scan that is too long to follow at the rounds with the extreme codes."""
        outputs = super()._scan(params, inputs, shapes)
        if params["length"] * len(self._body(params["jaxpr"])[0].ops) <= MOST_UNROLLED:
            return outputs
        fixed, carried = jaxprs.scan_counts(params)
        xs = [x.value for x in inputs[fixed + carried :]]
        codes = [x for x in xs if x is not None and x.dtype.kind in "iu" and x.size]
        extremes = [
            np.unravel_index(at, x.shape)[0] for x in codes for at in (x.argmin(), x.argmax())
        ]
        for t in extremes:
            now = [Fact({}, None if x is None else x[t, ...]) for x in xs]
            results = self._call(params["jaxpr"], [*inputs[:fixed], *[Fact()] * carried, *now])
            for i, (result, shape) in enumerate(zip(results, shapes, strict=True)):
                if _SPOILT in result.labels:
                    labels = np.zeros(shape, np.int32) + outputs[i].labels.get(
                        _SPOILT, propagation.NONE
                    )
                    labels[... if i < carried else t] = result.labels[_SPOILT]
                    outputs[i] = Fact({_SPOILT: labels})
        return outputs


def _past_zeros(op: Op, inputs: list[Fact]) -> list[Fact]:
    """Drop the labels of the entries that a product multiplies by nothing but known zeros."""
    if op.name not in ("mul", "dot_general"):
        return inputs
    kept = list(inputs)
    for side, (fact, other) in enumerate([inputs, inputs[::-1]]):
        if fact.labels and other.value is not None and not other.labels:
            used = other.value != 0
            if op.name == "dot_general":
                summed = op.params["dimension_numbers"][0]
                if len(summed[0]) != 1:
                    continue
                used = np.moveaxis(used, summed[1 - side][0], 0)
                after = fact.labels[_SPOILT].ndim - 1 - summed[side][0]
                used = used.reshape(len(used), -1).any(axis=1).reshape(-1, *[1] * after)
            kept[side] = Fact({_SPOILT: np.where(used, fact.labels[_SPOILT], propagation.NONE)})
    return kept


def check(
    graph: Graph,
    terms: Sequence[tuple[str, Var]],
    others: Mapping[str, Var],
    last_codes: Mapping[Var, int],
) -> dict[str, np.ndarray]:
    """Refuse an index out of range that reaches a site's term.

    Parameters
    ----------
    others
        Arrays that may be spoilt. The result tells where, for those that are.
    last_codes
        The largest code of each discrete effect that has one, since an effect can be an index too.
    """
    outputs = [*(var for _, var in terms), *others.values()]
    steps, known = graph.history(outputs), _Known(graph, {})
    nested = any(jaxprs.uses(op.params, _INDEXING | {"iota"}) for op in steps)
    indexing = [op for op in steps if op.name in _INDEXING]
    unknown = any(known[var] is None for op in indexing for var in _index_inputs(op))
    trials: list[Mapping[Var, int]] = [last_codes] if last_codes and (unknown or nested) else []
    if nested or any(_spoilt(graph, op, known) for op in steps):
        trials.insert(0, {})
    spoilt = {}
    for codes in trials:
        walk = _IndexWalk(graph, outputs, codes)
        for site, var in terms:
            if (labels := walk.labels(var).get(_SPOILT, propagation.NONE)).any():
                first = int(np.flatnonzero(labels)[0])
                remedy = (
                    "give the array an entry for each value of the discrete effect"
                    if codes
                    else "subtract 1 from codes that start at 1, and drop or mask rows with a "
                    "missing id, which pandas.factorize codes as -1"
                )
                raise BadIndex(
                    f"Site {site!r}, {position(first, labels.shape)}, uses "
                    f"{walk.describe(labels.flat[first])}: {remedy}."
                )
        for name, var in () if codes else others.items():
            if (labels := walk.labels(var).get(_SPOILT, propagation.NONE)).any():
                spoilt[name] = labels > 0
    return spoilt


def trust(graph: Graph, outputs: Sequence[Var]) -> None:
    """Clip each checked gather's index once, so that it never yields a filler."""
    for op in graph.needed(outputs):
        if op.name == "gather" and op.inputs[1] in graph.values and is_checked(op):
            limits = host.gather_limits(graph.shapes[op.inputs[0]], op.params)
            index = graph.constant(np.clip(graph.values[op.inputs[1]], 0, limits).astype(np.int32))
            params = {**op.params, "mode": GatherScatterMode.PROMISE_IN_BOUNDS, "fill_value": None}
            trusted = replace(op, params=params, inputs=(op.inputs[0], index))
            graph.ops[graph.ops.index(op)] = graph.producer[op.outputs[0]] = trusted
