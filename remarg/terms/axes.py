"""How the axes of a step's inputs pass into its results.

An axis passes if the step treats each position along it alike and by itself. Then taking some
positions of the inputs takes the same positions of the results, whatever their number. Given one
step of a graph, `passage` says which axes pass, and `resized` rewrites the step for other lengths.
A step that is not listed here passes none, which is safe.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import prod

from remarg.ir import host
from remarg.ir.graph import Graph, Op, Shape
from remarg.proof.propagation import ELEMENTWISE, REDUCTIONS

# For each axis of one input: the axis of the results that it becomes, or None.
type Targets = list[int | None]

_ALONG_ONE_AXIS = ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "split")


def _except(rank: int, axes: Collection[int]) -> Targets:
    """Pass each axis to its own place, but for some that the step works along."""
    return [None if axis in axes else axis for axis in range(rank)]


def _dropping(rank: int, axes: Collection[int]) -> Targets:
    """Pass the axes that are left when some are removed."""
    kept = [axis for axis in range(rank) if axis not in axes]
    return [kept.index(axis) if axis in kept else None for axis in range(rank)]


def _reshape(old: Shape, new: Shape) -> Targets:
    """Pass an axis to the one that has its length, and as many cells before it."""
    places = {(size, prod(new[:axis])): axis for axis, size in enumerate(new)}
    return [places.get((size, prod(old[:axis]))) for axis, size in enumerate(old)]


def _gather(op: Op, source: Shape, result: Shape) -> list[Targets]:
    numbers = op.params["dimension_numbers"]
    batch = [axis for axis in range(len(result)) if axis not in numbers.offset_dims]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = [axis for axis in range(len(source)) if axis not in dropped]
    targets = dict(zip(windows, numbers.offset_dims, strict=True))
    batched = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    targets |= {axis: batch[of_index] for axis, of_index in batched}
    indexed = numbers.start_index_map
    return [[None if a in indexed else targets.get(a) for a in range(len(source))], [*batch, None]]


def _dot(op: Op, shapes: Sequence[Shape]) -> list[Targets]:
    """Pass the batch axes, then the free ones of the left factor, then those of the right."""
    summed, batch = op.params["dimension_numbers"]
    found, first_free = [], len(batch[0])
    for shape, gone, shared in zip(shapes, summed, batch, strict=True):
        free = [axis for axis in range(len(shape)) if axis not in (*gone, *shared)]
        targets = {axis: k for k, axis in enumerate(shared)}
        targets |= {axis: first_free + k for k, axis in enumerate(free)}
        found.append([targets.get(axis) for axis in range(len(shape))])
        first_free += len(free)
    return found


def passage(graph: Graph, op: Op) -> list[Targets]:
    """Return the targets of each input's axes. An axis whose length changes does not pass."""
    name, params = op.name, op.params
    shapes, result = [graph.shapes[var] for var in op.inputs], graph.shapes[op.outputs[0]]
    rank = len(shapes[0])
    if name in ELEMENTWISE or not hasattr(op.how, "bind"):
        return [list(range(len(result) - len(shape), len(result))) for shape in shapes]
    if name in REDUCTIONS or name in ("squeeze", "unstack"):
        gone = params.get("axes", params.get("dimensions", [params.get("axis")]))
        return [_dropping(rank, gone)]
    if name in _ALONG_ONE_AXIS or name == "concatenate":
        return [_except(rank, [params.get("axis", params.get("dimension", -1))])] * len(shapes)
    match name:
        case "broadcast_in_dim":
            return [list(params["broadcast_dimensions"])]
        case "dot_general":
            return _dot(op, shapes)
        case "gather":
            return _gather(op, shapes[0], result)
        case "pad":
            padded = [axis for axis, widths in enumerate(params["padding_config"]) if any(widths)]
            return [_except(rank, padded), []]
        case "reshape" if params["dimensions"] is None:
            return [_reshape(shapes[0], result)]
        case "rev":
            return [_except(rank, params["dimensions"])]
        case "slice":
            return [_except(rank, ())]
        case "stack":
            return [[axis + (axis >= params["axis"]) for axis in range(rank)]] * len(shapes)
        case "transpose":
            return [[params["permutation"].index(axis) for axis in range(rank)]]
        case "triangular_solve":
            solved = rank - 2 if params["left_side"] else rank - 1
            return [_except(rank, [rank - 2, rank - 1]), _except(rank, [solved])]
    return [[None] * len(shape) for shape in shapes]


def resized(op: Op, before: Shape, after: Shape, result: Shape) -> Op:
    """Return a step for other lengths of the axes that pass.

    Its first input had the shape `before`, and now has the shape `after`.
    """
    changes = {key: result for key in op.params.keys() & {"shape", "new_sizes"}}
    for key in op.params.keys() & {"limit_indices", "slice_sizes"} if op.name in host.MOVES else ():
        lengths = zip(op.params[key], before, after, strict=True)
        changes[key] = tuple(now if extent == was else extent for extent, was, now in lengths)
    # A padded index repeats its last entry, so it is no longer unique.
    hints = dict.fromkeys(op.params.keys() & {"indices_are_sorted", "unique_indices"}, False)
    return replace(op, params=op.params | changes | hints)
