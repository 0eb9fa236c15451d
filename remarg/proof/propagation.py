"""How labels pass through each straight-line primitive.

A label is a non-negative integer per array element. Zero means none, and where several meet
the largest survives, so that each rule over-approximates what an element can depend on.
A rule in `RULES` takes the labels of a step's inputs, and returns labels that broadcast against
each of its results.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
from numpy.typing import NDArray

from remarg.ir import host
from remarg.ir.graph import Op
from remarg.ir.types import Shape

NONE = np.zeros((), np.int32)

# Elementwise primitives that `host` cannot evaluate.
_COMPILED_ONLY = """acospi asinpi atan2pi atanpi bessel_i0e bessel_i1e clz complex conj cospi eq_to
    erf_inv erfcx exp2m1 fma fmuladd igamma igamma_grad_a igammac imag le_to log2 log2p1 log_ndtr
    logit lt_to mulhi polygamma polynomial population_count real reduce_precision
    regularized_incomplete_beta relu round shift_right_logical sinpi tanpi zeta"""
_WITH_PARAMETERS = ("bitcast_convert_type", "convert_element_type", "integer_pow")
ELEMENTWISE = frozenset([*host.ELEMENTWISE, *_COMPILED_ONLY.split(), *_WITH_PARAMETERS])
MOVES = frozenset(host.MOVES)
# The moves whose every element is one of their first input's.
PICKS = ("broadcast_in_dim", "gather", "reshape", "slice", "squeeze", "transpose")
REDUCTIONS = frozenset(host.REDUCTIONS) | {"argmax", "argmin", "reduce_xor"}
SCATTERS = ("scatter", *(f"scatter-{how}" for how in ("add", "apply", "max", "min", "mul", "sub")))
_CUMULATIVE = frozenset({"cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"})
_MATRIX = frozenset({"cholesky", "eig", "eigh", "lu", "qr", "svd"})


@dataclass(frozen=True)
class Step:
    """A step, as a rule sees it.

    Attributes
    ----------
    labels, values
        Of each input: its labels at full shape, and its value if that is known.
    shapes
        Of the results.
    known_index
        For a gather, each component of its index, or None for one that is not known.
    """

    op: Op
    labels: Sequence[NDArray]
    values: Sequence[NDArray | None]
    shapes: Sequence[Shape]
    known_index: Sequence[NDArray | None]


def join(*labels: NDArray) -> NDArray:
    """Merge labels, broadcasting, and without a copy where there is only one."""
    distinct = {id(a): host.compact(a) for a in labels if host.compact(a).size != 1 or a.flat[0]}
    return reduce(np.maximum, distinct.values()) if distinct else NONE


def across(labels: NDArray, axes: Sequence[int], keepdims: bool = False) -> NDArray:
    """Merge labels along axes."""
    return np.asarray(
        np.maximum.reduce(host.compact(labels), tuple(axes), keepdims=keepdims, initial=0)
    )


def leading(labels: NDArray, shape: Shape) -> NDArray:
    """Line labels up with the leading axes of a shape."""
    return labels.reshape(labels.shape + (1,) * (len(shape) - labels.ndim))


def _all_of(*labels: NDArray) -> NDArray:
    return join(*(across(a, range(a.ndim)) for a in labels))


def mix_everything(step: Step) -> list[NDArray]:
    """The safe rule for an unknown primitive: each result may depend on all of its inputs."""
    return [_all_of(*step.labels)] * len(step.shapes)


def _elementwise(step: Step) -> list[NDArray]:
    which = step.values[0]
    if step.op.name == "select_n" and which is not None:
        chosen = host.evaluate("select_n", {}, [which, *step.labels[1:]])
        return [join(step.labels[0], *(chosen or ()))]
    return [join(*step.labels)]


def _gather(step: Step) -> list[NDArray]:
    """Gather the labels, having merged them along any axis whose index is not known."""
    params, (source, index) = step.op.params, step.labels
    axes = params["dimension_numbers"].start_index_map
    free = [axis for axis, known in zip(axes, step.known_index, strict=True) if known is None]
    reachable = np.broadcast_to(across(source, free, keepdims=True), source.shape)
    own = host.along_batch(across(index, [-1]), params)
    if not host.compact(reachable).any():
        return [own]
    at = [np.broadcast_to(NONE if c is None else c, index.shape[:-1]) for c in step.known_index]
    op = replace(step.op, params={**params, "fill_value": 0})
    return [join(op.on_host([reachable, np.stack(at, axis=-1)])[0], own)]


def _dynamic(step: Step) -> list[NDArray]:
    """Move a window's labels, having merged them along any axis whose start is not known."""
    arrays = 1 if step.op.name == "dynamic_slice" else 2
    starts = step.values[arrays:]
    free = [axis for axis, start in enumerate(starts) if start is None]
    spread = [np.broadcast_to(across(a, free, True), a.shape) for a in step.labels[:arrays]]
    known = [np.asarray(0 if start is None else start, np.int64) for start in starts]
    (moved,) = step.op.on_host([*spread, *known])
    if arrays == 2 and free:
        moved = join(step.labels[0], across(moved, free, keepdims=True))
    return [join(moved, *step.labels[arrays:])]


def _scatter(step: Step) -> list[NDArray]:
    (target, index, updates), known = step.labels, step.values[1]
    if known is None:
        return [join(target, _all_of(index, updates))]
    params = step.op.params
    if step.op.name == "scatter":
        target = host.scatter(None, target, known, np.zeros_like(updates), **params)
    # An index that the data decide has labels only when a fault in the data is being followed.
    return [join(host.scatter(np.maximum, target, known, updates, **params), _all_of(index))]


def _dot(step: Step) -> list[NDArray]:
    """Merge each factor's labels along the summed axes, and join them as an outer product."""
    summed, batch = step.op.params["dimension_numbers"]
    sides = []
    for labels, gone, shared in zip(step.labels, summed, batch, strict=True):
        free = [axis for axis in range(labels.ndim) if axis not in (*gone, *shared)]
        ordered = labels.transpose([*shared, *free, *gone])
        sides.append(across(ordered, range(labels.ndim - len(gone), labels.ndim)))
    (left, right), count = sides, len(batch[0])
    right = np.expand_dims(right, tuple(range(count, left.ndim)))
    return [join(leading(left, step.shapes[0]), right)]


def _cumulative(step: Step) -> list[NDArray]:
    return [host.accumulate(np.maximum, step.labels[0], **step.op.params)]


def _triangular_solve(step: Step) -> list[NDArray]:
    matrix, right = step.labels
    solved_along = -2 if step.op.params["left_side"] else -1
    return [join(across(matrix, [-2, -1], True), across(right, [solved_along], True))]


def _per_batch(trailing: int, step: Step) -> list[NDArray]:
    """Merge the labels within each matrix or vector of a batch."""
    merged = across(step.labels[0], range(-trailing, 0))
    return [leading(merged, shape) for shape in step.shapes]


def _sort(step: Step) -> list[NDArray]:
    axis = step.op.params["axis" if step.op.name == "top_k" else "dimension"]
    merged = join(*(across(a, [axis], True) for a in step.labels))
    return [merged] * len(step.shapes)


RULES: dict[str, Callable[[Step], list[NDArray]]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(MOVES, lambda step: step.op.on_host(step.labels)),
    **dict.fromkeys(REDUCTIONS, lambda step: [across(step.labels[0], step.op.params["axes"])]),
    **dict.fromkeys(_CUMULATIVE, _cumulative),
    **dict.fromkeys(_MATRIX, partial(_per_batch, 2)),
    **dict.fromkeys(SCATTERS, _scatter),
    "dot_general": _dot,
    "dynamic_slice": _dynamic,
    "dynamic_update_slice": _dynamic,
    "gather": _gather,
    "lu_pivots_to_permutation": partial(_per_batch, 1),
    "optimization_barrier": lambda step: list(step.labels),
    "sort": _sort,
    "top_k": _sort,
    "triangular_solve": _triangular_solve,
}
