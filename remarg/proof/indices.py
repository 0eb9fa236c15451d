"""Indices that are out of range, which JAX would clamp or drop without a word.

A walk labels each element that such an index spoils, and follows it through the program. The index
is an error if the label reaches a density, and harmless if a mask or a known zero stops it first.
`check` takes a graph with its log densities, and raises `BadIndex`. Once it has passed, `trust`
removes JAX's own handling of bad indices from the graph.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jax.lax import GatherScatterMode

from remarg.errors import StructureError
from remarg.ir import host, jaxprs
from remarg.ir.graph import Graph, Op, Var
from remarg.ir.types import Params, Shape
from remarg.proof.gaps import first_of
from remarg.proof.propagation import NONE, SCATTERS
from remarg.proof.walk import Fact, Facts, Walk, merge

_INDEXING = {"gather", "dynamic_slice", "dynamic_update_slice", *SCATTERS}
_MAY_INDEX = _INDEXING | {"iota"}  # `one_hot` compares its codes with an iota
_SPOILT = "spoilt"  # the one channel of the walk; a label is 1 + the number of a bad index
_INTEGER_FILLERS = (np.iinfo(np.int32).min, np.iinfo(np.int64).min)  # JAX's stand-ins for NaN


@dataclass(frozen=True)
class _Lookup:
    """Indices, with their components on a last axis, and the largest that each may be.

    Attributes
    ----------
    sizes
        The length of the axis that each component indexes.
    added
        The axes of the step's result that each index spoils whole, or None if one spoils all of it.
    """

    index: np.ndarray
    limits: np.ndarray
    sizes: Sequence[int]
    added: tuple[int, ...] | None = None

    @property
    def bad(self) -> np.ndarray:
        return np.asarray(((self.index < 0) | (self.index > self.limits)).any(axis=-1))

    def labels(self, first: int) -> np.ndarray:
        """Label the step's result with its bad indices, which are numbered from `first`."""
        bad = self.bad
        if self.added is None:
            return np.asarray(first + bad.argmax(), np.int32)
        numbers = np.arange(first, first + bad.size, dtype=np.int32).reshape(bad.shape)
        return np.expand_dims(np.where(bad, numbers, NONE), self.added)

    def describe(self, number: int) -> str:
        used = self.index.reshape(-1, len(self.limits))[number]
        at = int(np.argmax((used < 0) | (used > self.limits)))
        return (
            f"the index {used[at]}, which is out of range for an axis of size {self.sizes[at]}. "
            f"Codes must run from 0 to {self.limits[at]}"
        )


def _is_checked(op: Op) -> bool:
    """Tell whether a gather or a scatter has no rule of the user's for a bad index."""
    mode, filler = op.params["mode"], op.params.get("fill_value")
    if mode == GatherScatterMode.CLIP:
        # Under vmap a dynamic slice clips too. Unlike indexing, it keeps the axis that it cuts.
        _, collapsed, *_ = op.params["dimension_numbers"]
        return not collapsed
    return filler is None or not np.isfinite(filler) or filler in _INTEGER_FILLERS


def _with_missing_ids(facts: Facts, var: Var, effect: bool) -> np.ndarray:
    """Return an index with -1 where JAX wrapped the code for a missing id round to the end.

    Any other negative index is valid. A -1 is taken for a missing id only among codes from 0 up,
    if they pick an effect or are more numerous than the entries that they pick from.
    """
    graph, op, value = facts.graph, facts.graph.producer.get(var), facts[var].value
    assert value is not None
    inputs = [facts[source].value for source in op.inputs] if op else []
    if op is None or any(each is None for each in inputs):
        return value
    # JAX writes the wrapping of negative codes as select(codes < 0, codes, codes + size).
    if op.name == "select_n" and (shifted := graph.made_by(op.inputs[-1], "add")):
        codes, size = inputs[1], facts[shifted.inputs[1]].value
        if codes is None or size is None or shifted.inputs[0] != op.inputs[1] or not codes.size:
            return value
        in_turn = op.inputs[1] not in graph.values and op.inputs[1] not in graph.producer  # by scan
        among_codes = codes.max() >= 0 and (effect or codes.size > size.max())
        return codes if codes.min() == -1 and (in_turn or among_codes) else value
    if op.name in ("broadcast_in_dim", "concatenate", "convert_element_type", "reshape"):
        sources = [_with_missing_ids(facts, source, effect) for source in op.inputs]
        if any(new is not old for new, old in zip(sources, inputs, strict=True)):
            return host.conform(op.on_host(sources)[0], value.shape, np.dtype(np.int64))
    return value


def _index_inputs(op: Op) -> tuple[Var, ...]:
    starts = {"dynamic_slice": op.inputs[1:], "dynamic_update_slice": op.inputs[2:]}
    return starts.get(op.name, op.inputs[1:2])


def _lookup(facts: Facts, op: Op) -> _Lookup | None:
    """Return what a step looks up, if that is known and is to be checked."""
    graph, sources = facts.graph, _index_inputs(op)
    if op.outputs[0] in graph.indicators:
        return _one_hot_lookup(facts, op.outputs[0])
    if op.name not in _INDEXING or not sources or any(facts[v].value is None for v in sources):
        return None
    shape, effect = graph.shapes[op.inputs[0]], op.inputs[0] in graph.varying
    found = [_with_missing_ids(facts, var, effect) for var in sources]
    if op.name in ("dynamic_slice", "dynamic_update_slice"):
        window = op.params.get("slice_sizes") or graph.shapes[op.inputs[1]]
        return _Lookup(np.array(found), np.subtract(shape, window), shape)
    if not _is_checked(op):
        return None
    index, params = found[0], op.params
    if op.name != "gather":
        # jnp.repeat, jnp.nonzero and jnp.unique scatter to a running sum, and mean its end to drop.
        if any(step.name == "cumsum" for step in graph.history(sources)):
            return None
        params = host.as_gather(len(shape), graph.shapes[op.inputs[2]], params)
    numbers = params["dimension_numbers"]
    if op.name == "scatter-add":  # a masked row adds nothing, wherever it is sent
        masked = graph.known_zeros(op.inputs[2])
        if (updates := facts[op.inputs[2]].value) is not None:
            masked = (updates == 0) | (updates != updates)
        index = np.where(masked.all(numbers.offset_dims)[..., None], 0, index)
    sizes = [shape[axis] for axis in numbers.start_index_map]
    added = tuple(numbers.offset_dims) if op.name == "gather" else None
    return _Lookup(index, host.gather_limits(shape, params), sizes, added)


def _one_hot_lookup(facts: Facts, var: Var) -> _Lookup | None:
    """Return the codes behind a result of `one_hot`, if they are known."""
    graph, codes = facts.graph, facts[facts.graph.indicators[var]].value
    iotas = [op for op in graph.history([var]) if op.name == "iota"]
    if codes is None or not iotas:
        return None
    axis = iotas[-1].params["dimension"]
    size, effects = graph.shapes[var][axis], graph.varying.intersection(graph.marks.values())
    if not any(size in graph.shapes[effect] for effect in effects):
        codes = np.maximum(codes, 0)  # where no effect is picked, -1 codes a reference level
    return _Lookup(codes[..., None], np.array([size - 1]), [size], (axis,))


class BadIndex(StructureError):
    """An index is out of range on a row that counts."""


class _IndexWalk(Walk):
    """Follows the steps that constant folding removed too, and numbers each bad index it meets.

    Parameters
    ----------
    codes
        The values at which to hold the codes of discrete effects.
    """

    def __init__(self, graph: Graph, outputs: Sequence[Var], codes: Mapping[Var, int]) -> None:
        self._top, self._codes = graph, codes
        self._lookups: dict[int, _Lookup] = {}  # by the label of the first index of each
        self._next = 1
        super().__init__(graph, {}, outputs)

    def describe(self, label: int) -> str:
        first = max(first for first in self._lookups if first <= label)
        return self._lookups[first].describe(label - first)

    def _steps(self, graph: Graph, outputs: Sequence[Var]) -> Sequence[Op]:
        return graph.history(outputs)

    def _step(self, op: Op, inputs: list[Fact], facts: Facts) -> list[Fact]:
        graph, first = facts.graph, op.outputs[0]
        shapes, outputs = [graph.shapes[var] for var in op.outputs], [Fact() for _ in op.outputs]
        if graph is self._top and first in self._codes:
            return [Fact({}, np.full(shapes[0], self._codes[first], graph.dtypes[first]))]
        if op.name == "mark" and op.inputs[0] in graph.varying:
            return inputs
        if jaxprs.uses(op.params, _MAY_INDEX):
            outputs = self._control_flow(op, inputs, shapes) or outputs
        elif first not in graph.values or any(fact.labels for fact in inputs):
            outputs = super()._step(op, _past_zeros(op, inputs), facts)
        if (lookup := _lookup(facts, op)) and lookup.bad.any():
            outputs[0] = merge([Fact({_SPOILT: lookup.labels(self._next)}), outputs[0]], shapes[0])
            self._lookups[self._next] = lookup
            self._next += lookup.bad.size
        pairs = zip(outputs, op.outputs, strict=True)
        return [replace(fact, value=graph.values.get(var, fact.value)) for fact, var in pairs]

    def _long_scan(self, params: Params, inputs: list[Fact], shapes: list[Shape]) -> list[Fact]:
        """Also try the rounds at which each integer input is least and greatest."""
        outputs = super()._long_scan(params, inputs, shapes)
        constants, carry, xs = jaxprs.scan_inputs(params, inputs)
        codes = [x.value for x in xs if x.value is not None and x.value.dtype.kind in "iu"]
        ends = [(x, at) for x in codes if x.size for at in (x.argmin(), x.argmax())]
        for t in [int(np.unravel_index(at, x.shape)[0]) for x, at in ends]:
            now = [Fact({}, x.at(t).value) for x in xs]
            results = self._call(params["jaxpr"], constants + [Fact() for _ in carry] + now)
            for i, (result, shape) in enumerate(zip(results, shapes, strict=True)):
                if _SPOILT in result.labels:
                    labels = np.full(shape, outputs[i].labels.get(_SPOILT, NONE))
                    labels[... if i < len(carry) else t] = result.labels[_SPOILT]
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
            kept[side] = Fact({_SPOILT: np.where(used, fact.labels[_SPOILT], NONE)})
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
    steps, known = graph.history(outputs), Facts(graph, {})
    nested = any(jaxprs.uses(op.params, _MAY_INDEX) for op in steps)
    indexing = [op for op in steps if op.name in _INDEXING]
    unknown = any(known[var].value is None for op in indexing for var in _index_inputs(op))
    # A walk is dear, so there is one only if an index is seen to be bad or cannot be seen.
    trials: list[Mapping[Var, int]] = [last_codes] if last_codes and (unknown or nested) else []
    if nested or any((found := _lookup(known, op)) and found.bad.any() for op in steps):
        trials.insert(0, {})
    spoilt = {}
    for codes in trials:
        walk = _IndexWalk(graph, outputs, codes)
        for site, var in terms:
            if (labels := walk.labels(var).get(_SPOILT, NONE)).any():
                remedy = (
                    "give the array an entry for each value of the discrete effect"
                    if codes
                    else "subtract 1 from codes that start at 1, and drop or mask rows with a "
                    "missing id, which pandas.factorize codes as -1"
                )
                raise BadIndex(
                    f"Site {site!r}, {first_of(labels)}, uses "
                    f"{walk.describe(labels[labels > 0][0])}: {remedy}."
                )
        for name, var in () if codes else others.items():
            if (labels := walk.labels(var).get(_SPOILT, NONE)).any():
                spoilt[name] = labels > 0
    return spoilt


def trust(graph: Graph, outputs: Sequence[Var]) -> None:
    """Clip each checked gather's index once, so that it never yields a filler."""
    for op in graph.needed(outputs):
        if op.name == "gather" and op.inputs[1] in graph.values and _is_checked(op):
            limits = host.gather_limits(graph.shapes[op.inputs[0]], op.params)
            index = graph.constant(np.clip(graph.values[op.inputs[1]], 0, limits).astype(np.int32))
            params = {**op.params, "mode": GatherScatterMode.PROMISE_IN_BOUNDS, "fill_value": None}
            trusted = replace(op, params=params, inputs=(op.inputs[0], index))
            graph.ops[graph.ops.index(op)] = graph.producer[op.outputs[0]] = trusted
