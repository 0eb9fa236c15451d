"""How labels pass through each straight-line primitive.

A label is a non-negative integer per array element. Zero means none, and where several meet
the largest survives, so that each rule over-approximates what an element can depend on.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from remarg.ir import host
from remarg.ir.graph import Op, Shape

Array = np.ndarray
NONE = np.zeros((), np.int32)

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
    """One step's inputs: their labels at full shape, and their values where known."""

    op: Op
    labels: Sequence[Array]
    values: Sequence[Array | None]
    shapes: Sequence[Shape]
    known_index: Sequence[Array | None] = ()


def join(*labels: Array) -> Array:
    """Merge labels, broadcasting, and without a copy where there is only one."""
    distinct = {id(a): host.compact(a) for a in labels if host.compact(a).size != 1 or a.flat[0]}
    return reduce(np.maximum, distinct.values()) if distinct else NONE


def across(labels: Array, axes: Sequence[int], keepdims: bool = False) -> Array:
    """Merge labels along axes."""
    return np.asarray(host.compact(labels).max(tuple(axes), keepdims=keepdims, initial=0))


def everything(labels: Sequence[Array]) -> Array:
    return join(*(across(a, range(a.ndim)) for a in labels))


def _elementwise(step: Step) -> list[Array]:
    which = step.values[0]
    if step.op.name == "select_n" and which is not None:
        chosen = host.evaluate("select_n", {}, [which, *step.labels[1:]])
        return [join(step.labels[0], *(chosen or ()))]
    return [join(*step.labels)]


def _move(step: Step) -> list[Array]:
    return step.op.on_host(step.labels)


def _gather(step: Step) -> list[Array]:
    params, (source, index) = step.op.params, step.labels
    axes = params["dimension_numbers"].start_index_map
    free = [axis for axis, known in zip(axes, step.known_index, strict=True) if known is None]
    reachable = np.broadcast_to(across(source, free, keepdims=True), source.shape)
    own = host.along_batch(across(index, [-1]), params)
    if not host.compact(reachable).any():
        return [own]
    parts = [np.broadcast_to(NONE if c is None else c, index.shape[:-1]) for c in step.known_index]
    op = replace(step.op, params={**params, "fill_value": 0})
    return [join(op.on_host([reachable, np.stack(parts, axis=-1)])[0], own)]


def _dynamic(step: Step) -> list[Array]:
    arrays = 1 if step.op.name == "dynamic_slice" else 2
    starts = step.values[arrays:]
    free = [axis for axis, start in enumerate(starts) if start is None]
    spread = [np.broadcast_to(across(a, free, True), a.shape) for a in step.labels[:arrays]]
    known = [np.asarray(0 if start is None else start, np.int64) for start in starts]
    (moved,) = step.op.on_host([*spread, *known])
    if arrays == 2 and free:
        moved = join(step.labels[0], across(moved, free, keepdims=True))
    return [join(moved, *step.labels[arrays:])]


def _scatter(step: Step) -> list[Array]:
    (target, index, updates), known = step.labels, step.values[1]
    if known is None:
        return [join(target, everything([index, updates]))]
    params = step.op.params
    if step.op.name == "scatter":
        target = host.scatter(None, target, known, np.zeros_like(updates), **params)
    # An index that the data decide has labels only when a fault in the data is being followed.
    return [join(host.scatter(np.maximum, target, known, updates, **params), everything([index]))]


def _dot(step: Step) -> list[Array]:
    summed, batch = step.op.params["dimension_numbers"]
    sides = []
    for labels, gone, shared in zip(step.labels, summed, batch, strict=True):
        free = [axis for axis in range(labels.ndim) if axis not in (*gone, *shared)]
        ordered = labels.transpose([*shared, *free, *gone])
        sides.append(across(ordered, range(labels.ndim - len(gone), labels.ndim)))
    (left, right), count = sides, len(batch[0])
    return [
        join(
            np.expand_dims(left, tuple(range(left.ndim, left.ndim + right.ndim - count))),
            np.expand_dims(right, tuple(range(count, left.ndim))),
        )
    ]


def _cumulative(step: Step) -> list[Array]:
    return [host.accumulate(np.maximum, step.labels[0], **step.op.params)]


def _triangular_solve(step: Step) -> list[Array]:
    matrix, right = step.labels
    solved_along = -2 if step.op.params["left_side"] else -1
    return [join(across(matrix, [-2, -1], True), across(right, [solved_along], True))]


def _per_batch(trailing: int) -> Callable[[Step], list[Array]]:
    def rule(step: Step) -> list[Array]:
        merged = across(step.labels[0], range(-trailing, 0))
        extra = [len(shape) - merged.ndim for shape in step.shapes]
        return [merged.reshape(merged.shape + (1,) * count) for count in extra]

    return rule


def _sort(step: Step) -> list[Array]:
    axis = step.op.params["axis" if step.op.name == "top_k" else "dimension"]
    merged = join(*(across(a, [axis], True) for a in step.labels))
    return [merged] * len(step.shapes)


RULES: dict[str, Callable[[Step], list[Array]]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(MOVES, _move),
    **dict.fromkeys(REDUCTIONS, lambda step: [across(step.labels[0], step.op.params["axes"])]),
    **dict.fromkeys(_CUMULATIVE, _cumulative),
    **dict.fromkeys(_MATRIX, _per_batch(2)),
    **dict.fromkeys(SCATTERS, _scatter),
    "dot_general": _dot,
    "dynamic_slice": _dynamic,
    "dynamic_update_slice": _dynamic,
    "gather": _gather,
    "lu_pivots_to_permutation": _per_batch(1),
    "optimization_barrier": lambda step: list(step.labels),
    "sort": _sort,
    "top_k": _sort,
    "triangular_solve": _triangular_solve,
}
