"""Gaps and bad indices in the data: refused where they count, made harmless where masked."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from jax.lax import GatherScatterMode

from remarg.errors import StructureError
from remarg.program import host
from remarg.program.graph import Graph, Op, Var
from remarg.structure.walk import Labels, Walk

MASK_REMEDY = (
    "Drop such rows, or mask them: `with numpyro.handlers.mask(mask=~np.isnan(x)):` "
    "around the site, for the column x that has the gaps."
)


class BadIndex(StructureError):
    """An index is out of range on a row that counts."""


def position(flat: int, shape: tuple[int, ...]) -> str:
    """Name an element of an array in a message."""
    if len(shape) <= 1:
        return f"row {flat}"
    return f"element {tuple(map(int, np.unravel_index(flat, shape)))}"


def repair(graph: Graph, terms: Mapping[str, Var]) -> None:
    """Refuse faults that reach a site's terms, and overwrite those that reach no output.

    Zero times a NaN is NaN, so a gap on a masked row would otherwise spoil the gradient.
    """
    outputs = list(terms.values())
    ops = graph.needed(outputs)
    seeds: dict[Var, Labels] = {}
    for var in {var for op in ops for var in op.inputs}.union(terms.values()):
        value = graph.values.get(var)
        if value is not None and graph.is_real(var) and host.compact(value).size > 1:
            for kind, bad in (("nan", np.isnan(value)), ("inf", np.isinf(value))):
                if bad.any():
                    seeds.setdefault(var, {})[kind, var] = bad.astype(np.int32)
    indices: dict[Var, tuple[np.ndarray, np.ndarray]] = {}
    gathers = [op for op in ops if op.name == "gather" and _is_strict(graph, op)]
    for op in gathers:
        (out,), index = op.outputs, _unwrapped(graph, op.inputs[1])
        limits = host.gather_limits(graph.shapes[op.inputs[0]], op.params)
        bad = ((index < 0) | (index > limits)).any(axis=-1)
        if bad.any():
            indices[out] = (index.reshape(bad.size, -1), limits)
            number = np.where(bad, 1 + np.arange(bad.size).reshape(bad.shape), 0).astype(np.int32)
            spread = np.broadcast_to(host.along_batch(number, op.params), graph.shapes[out])
            seeds[out] = {("index", out): spread}
    if seeds:
        walk = Walk(graph, seeds, outputs)
        for site, var in terms.items():
            _refuse(site, walk.labels(var), indices)
        live = {key for var in outputs for key, labels in walk.labels(var).items() if labels.any()}
        for var, labels in seeds.items():
            for key in labels.keys() - live if var in graph.values else ():
                value, bad = graph.values[var], labels[key] > 0
                filler = value[np.isfinite(value)][:1]
                graph.values[var] = np.where(bad, filler[0] if filler.size else 1, value)
    for op in gathers:
        _trust(graph, op)


def _refuse(site: str, found: Labels, indices: Mapping[Var, tuple[np.ndarray, np.ndarray]]) -> None:
    for (kind, source), labels in found.items():  # type: ignore[misc]
        if kind == "inf" or not labels.any():  # type: ignore[has-type]
            continue
        first = int(np.flatnonzero(labels)[0])
        where = f"Site {site!r}, {position(first, labels.shape)},"
        if kind == "nan":  # type: ignore[has-type]
            raise StructureError(f"{where} is computed from data that hold a NaN. {MASK_REMEDY}")
        index, limits = indices[source]  # type: ignore[has-type]
        used = index[labels.flat[first] - 1]
        component = np.flatnonzero((used < 0) | (used > limits))[0]
        raise BadIndex(
            f"{where} uses the index {used[component]}, which is out of range for an axis of "
            f"size {limits[component] + 1}. Codes must run from 0 to {limits[component]}: subtract "
            "1 from codes that start at 1, and drop or mask rows with a missing id, which "
            "pandas.factorize codes as -1."
        )


def _is_strict(graph: Graph, op: Op) -> bool:
    """Tell whether a gather has a known index and no rule of the user's for a bad one."""
    mode, filler = op.params["mode"], op.params["fill_value"]
    filled = mode == GatherScatterMode.FILL_OR_DROP and np.isfinite(filler)
    return op.inputs[1] in graph.values and not filled and mode != GatherScatterMode.CLIP


def _unwrapped(graph: Graph, var: Var) -> np.ndarray:
    """Return an index array as it was before JAX wrapped its negative entries."""
    op, value = graph.producer.get(var), graph.values[var]
    if op is None:
        return value
    if op.name == "select_n" and (shifted := graph.made_by(op.inputs[-1], "add")):
        negative, original = (graph.values[source] for source in op.inputs[:2])
        wraps = shifted.inputs[0] == op.inputs[1] and np.all(negative == (original < 0))
        return original if wraps and host.compact(original).size > 1 else value
    if op.name in ("broadcast_in_dim", "concatenate", "convert_element_type", "reshape"):
        sources = [_unwrapped(graph, source) for source in op.inputs]
        if any(s is not graph.values[v] for s, v in zip(sources, op.inputs, strict=True)):
            return host.conform(op.on_host(sources)[0], value.shape, np.int64)
    return value


def _trust(graph: Graph, op: Op) -> None:
    """Clip a checked gather's index once, so that it never yields a filler."""
    limits = host.gather_limits(graph.shapes[op.inputs[0]], op.params)
    index = graph.constant(np.clip(graph.values[op.inputs[1]], 0, limits).astype(np.int32))
    params = {**op.params, "mode": GatherScatterMode.PROMISE_IN_BOUNDS, "fill_value": None}
    trusted = replace(op, params=params, inputs=(op.inputs[0], index))
    graph.ops[graph.ops.index(op)] = graph.producer[op.outputs[0]] = trusted
