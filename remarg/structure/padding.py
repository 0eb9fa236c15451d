"""The same program on longer arrays, so that data of several sizes can share compiled code.

Every array of the padded graph is the original one with its last entry repeated along each
lengthened axis. A step that might not keep to this is run at its own size, between a cut and a pad.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from remarg.program import host
from remarg.program.build import Builder
from remarg.program.graph import Graph, Op, Shape, Var
from remarg.structure.rules import ELEMENTWISE

Sizes = Mapping[int, int]
_HOLD_SIZES = ("shape", "new_sizes", "limit_indices", "slice_sizes")
_KEEP_AXES = ("broadcast_in_dim", "squeeze", "transpose")
_ALONG_AN_AXIS = ("concatenate", "cumprod", "cumsum", "split")


def lengthened(shape: Iterable[int], sizes: Sizes) -> Shape:
    return tuple(sizes.get(size, size) for size in shape)


def pad(array: np.ndarray, sizes: Sizes, filler: Any = None) -> np.ndarray:
    """Lengthen an array with a filler, or else with its own last entries."""
    shape = lengthened(array.shape, sizes)
    if shape == array.shape:
        return array
    if filler is not None:
        widths = [(0, new - old) for old, new in zip(array.shape, shape, strict=True)]
        return np.pad(array, widths, constant_values=filler)
    array = host.compact(array)
    widths = [(0, new - old if old > 1 else 0) for old, new in zip(array.shape, shape, strict=True)]
    return np.broadcast_to(np.pad(array, widths, mode="edge"), shape)


def _places(shape: Shape, sizes: Sizes) -> list[tuple[int, int]]:
    """Return each lengthened axis's size, and the number of cells before it."""
    return [(size, prod(shape[:axis])) for axis, size in enumerate(shape) if size in sizes]


def _gathers_alike(graph: Graph, op: Op, sizes: Sizes) -> bool:
    (source, index), numbers = op.inputs, op.params["dimension_numbers"]
    shape, known = graph.shapes[source], graph.values.get(index)
    for axis, (size, length) in enumerate(zip(shape, op.params["slice_sizes"], strict=True)):
        whole = length == size and axis not in numbers.start_index_map
        if (size in sizes or length in sizes) and not (whole or length == 1):
            return False
    if op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        limits = host.gather_limits(shape, op.params)
        if known is None or (known > limits).any():
            return False
    return graph.shapes[index][-1] not in sizes


def _commutes(graph: Graph, op: Op, sizes: Sizes) -> bool:
    """Tell whether a step on padded arrays gives its own result, padded."""
    name, params = op.name, op.params
    shapes = [graph.shapes[var] for var in op.inputs + op.outputs]
    first, last = shapes[0], shapes[-1]
    if name in ELEMENTWISE or name in _KEEP_AXES or not hasattr(op.how, "bind"):
        return True
    if name == "gather":
        return _gathers_alike(graph, op, sizes)
    if name == "reshape":
        return params["dimensions"] is None and _places(first, sizes) == _places(last, sizes)
    if name == "slice":
        cuts = zip(first, last, params["limit_indices"], strict=True)
        return all(old == new or sizes.keys().isdisjoint((old, new, end)) for old, new, end in cuts)
    if name in host.REDUCTIONS:
        consumed = [first[axis] for axis in params["axes"]]
    elif name in _ALONG_AN_AXIS:
        along = params["dimension" if name == "concatenate" else "axis"]
        consumed = [shape[along] for shape in shapes]
    elif name in ("stack", "unstack"):
        consumed = [len(shapes) - 1]
    elif name == "dot_general":
        consumed = [first[axis] for axis in params["dimension_numbers"][0][0]]
    elif name == "triangular_solve":
        consumed = [first[-1]]
    else:
        return False
    return sizes.keys().isdisjoint(consumed)


def _extend(x: Any, shape: Shape) -> Any:
    widths = [(0, new - old) for old, new in zip(x.shape, shape, strict=True)]
    return jnp.pad(x, widths, "edge") if widths else x


def pad_graph(graph: Graph, sizes: Sizes, kept: Iterable[Var]) -> Graph:
    """Return a graph with the same variables, in which each of `sizes` becomes its value.

    Of the known arrays, only those that a step uses or that are `kept` are carried over.
    """
    builder = Builder()
    new = builder.graph
    for shape, dtype in zip(graph.shapes, graph.dtypes, strict=True):
        new.variable(lengthened(shape, sizes), dtype)
    new.marks, new.varying = graph.marks, set(graph.varying)
    for var in graph.values.keys() & {*kept, *(var for op in graph.ops for var in op.inputs)}:
        new.values[var] = pad(graph.values[var], sizes)

    def add(op: Op) -> None:
        new.ops.append(op)
        new.producer.update(dict.fromkeys(op.outputs, op))

    def cut(var: Var) -> Var:
        shape = graph.shapes[var]
        if var in graph.values:
            return new.constant(graph.values[var])
        crop = partial(lax.slice, start_indices=(0,) * len(shape), limit_indices=shape)
        return var if shape == new.shapes[var] else builder.inline(crop, var)

    for op in graph.ops:
        if all(graph.shapes[var] == new.shapes[var] for var in op.inputs + op.outputs):
            add(op)
        elif _commutes(graph, op, sizes):
            held = {
                key: lengthened(op.params[key], sizes) for key in op.params.keys() & _HOLD_SIZES
            }
            add(replace(op, params=op.params | held))
        else:
            kinds = [(graph.shapes[var], graph.dtypes[var]) for var in op.outputs]
            results = new.emit(replace(op, inputs=tuple(map(cut, op.inputs))), kinds, fold=False)
            for result, var in zip(results, op.outputs, strict=True):
                whole = builder.inline(partial(_extend, shape=new.shapes[var]), result)
                add(Op("copy", jnp.asarray, {}, (whole,), (var,)))
    return new
