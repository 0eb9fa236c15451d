"""Compute once what is the same along an axis.

When every subject is put in the same state, a transition matrix that they share gives them all the
same term. `narrowed` takes a graph and shorter shapes for some of its inputs, and returns a graph
in which each array has length 1 along every axis on which it is sure to be constant.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from jax import lax

from remarg.ir import host
from remarg.ir.build import Builder
from remarg.ir.graph import Graph, Op, Shape, Var
from remarg.terms.axes import passage, resized


def uniform(array: np.ndarray, first: int = 0) -> np.ndarray:
    """Keep one entry along each axis, from the `first` on, whose entries are all equal."""
    array = host.compact(array) if not first else array
    for axis in range(first, array.ndim):
        lines = np.moveaxis(array, axis, 0)
        if len(lines) > 1 and np.all(lines[1] == lines[0]) and np.all(lines == lines[0]):
            array = array.take([0], axis)
    return array


def _shapes(old: Graph, new: Graph, op: Op) -> tuple[list[list[int]], set[int]]:
    """Return the shapes that a step needs of its inputs, and its results' axes that shrink."""
    result, passing = old.shapes[op.outputs[0]], []
    for k, (var, targets) in enumerate(zip(op.inputs, passage(old, op), strict=True)):
        for axis, target in enumerate(targets):
            length = old.shapes[var][axis]
            if target is not None and all(old.shapes[v][target] == length for v in op.outputs):
                passing.append((k, axis, target))
    short = set(range(len(result))) if op.name == "broadcast_in_dim" else {t for *_, t in passing}
    short -= {target for k, axis, target in passing if new.shapes[op.inputs[k]][axis] > 1}
    needed = [list(old.shapes[var]) for var in op.inputs]
    for k, axis, target in passing:
        needed[k][axis] = 1 if target in short else needed[k][axis]
    return needed, short


def narrowed(
    old: Graph, given: Mapping[Var, Shape], whole: Collection[Var], outputs: Sequence[Var]
) -> Graph:
    """Return a graph with the same variables, and only the steps that lead to the outputs.

    Parameters
    ----------
    given
        The shapes in which some inputs will be given. They broadcast to the old ones.
    whole
        The other inputs, which keep their shapes.
    """
    new, ops = old.without_steps(), old.needed(outputs, [*given, *whole])
    builder = Builder(new)
    for var in {*outputs, *(var for op in ops for var in op.inputs)} & old.values.keys():
        new.values[var] = uniform(old.values[var])
        new.shapes[var] = new.values[var].shape
    for var, shape in given.items():
        new.shapes[var] = shape

    def widened(var: Var, shape: Sequence[int]) -> Var:
        spread = partial(lax.broadcast_in_dim, shape=shape, broadcast_dimensions=range(len(shape)))
        return var if tuple(shape) == new.shapes[var] else builder.inline(spread, var)

    for op in ops:
        needed, short = _shapes(old, new, op)
        for var in op.outputs:
            new.shapes[var] = tuple(1 if a in short else n for a, n in enumerate(old.shapes[var]))
        inputs = tuple(map(widened, op.inputs, needed, strict=True))
        shapes = (old.shapes[op.inputs[0]], new.shapes[inputs[0]]) if inputs else ((), ())
        new.append(replace(resized(op, *shapes, new.shapes[op.outputs[0]]), inputs=inputs))
    return new
