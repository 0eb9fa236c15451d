"""Local rewrites that leave a program's value as it is and make it cheaper or safer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

from remarg.program import elementary, host, jaxprs
from remarg.program.graph import Graph, Op, Var

Inline = Callable[..., Var]
_SHORT = 4  # sums over so few entries are written out, which lets XLA fuse them
_NARROW, _TALL = 16, 500_000  # columns and rows of a matrix that is worth a second copy
_MANY = 1000  # elements; on fewer, short rows cost nothing to speak of

_LIBRARY: dict[str, Callable[..., Any]] = {
    "logaddexp": elementary.logaddexp,
    "_logaddexp": elementary.logaddexp,
    "log_ndtr": special.log_ndtr,
    "logit": special.logit,
    "relu": jax.nn.relu,
    "xlog1py": special.xlog1py,
    "xlogy": special.xlogy,
}
_ONE_SIDED = {"max": elementary.maximum_from_right, "min": elementary.minimum_from_right}
_LOGARITHMS = {"log": elementary.log, "log1p": elementary.log1p}


class Rewriter:
    """Offers a replacement for each step as it is added to a graph.

    Parameters
    ----------
    inline
        Traces a function of variables into the graph.
    sparse
        Whether to cut the dependencies that known zeros in a product make idle.
    """

    def __init__(self, graph: Graph, inline: Inline, sparse: bool) -> None:
        self.graph, self.inline, self.sparse = graph, inline, sparse
        self._addends: dict[Var, tuple[Var | None, Var | None]] = {}

    def __call__(self, op: Op, shape: tuple[int, ...], dtype: Any) -> Var | None:
        graph = self.graph
        if op.name == "custom_jvp_call":
            result = self._library_call(op, dtype)
        elif all(var in graph.values for var in op.inputs):
            return None
        else:
            result = self._simplify(op, shape)
        fits = result is not None and (graph.shapes[result], graph.dtypes[result]) == (shape, dtype)
        return result if fits else None

    def _is(self, var: Var, number: float) -> bool:
        value = self.graph.values.get(var)
        return value is not None and host.compact(value).size == 1 and value.flat[0] == number

    def _simplify(self, op: Op, shape: tuple[int, ...]) -> Var | None:
        graph, name, first, last = self.graph, op.name, op.inputs[0], op.inputs[-1]
        if name in ("convert_element_type", "broadcast_in_dim", "copy", "reshard"):
            return first
        if name == "select_n" and first in graph.values:
            which = host.compact(graph.values[first])
            uniform = which.size and (which == which.flat[0]).all()
            return op.inputs[1 + int(which.flat[0])] if uniform else None
        if not graph.is_real(first):
            return None
        if name in ("mul", "div") and self._is(last, 1):
            return first
        if name == "mul":
            return last if self._is(first, 1) else self._sparse_product(first, last)
        if name in ("add", "sub"):
            return self._regroup(name, first, last, shape)
        if name in _ONE_SIDED and (first in graph.values or last in graph.values):
            x, bound = (last, first) if first in graph.values else (first, last)
            return graph.elementwise(name, _ONE_SIDED[name], x, bound)
        if name == "log" and (exp := graph.made_by(first, "exp")):
            return exp.inputs[0]
        if name == "log1p" and graph.made_through(first, "exp", "neg", "abs"):
            return graph.elementwise(
                "log1p_exp", elementary.log1p_exp, *graph.producer[first].inputs
            )
        if name in _LOGARITHMS and first in graph.varying:
            return graph.elementwise(name, _LOGARITHMS[name], first)
        if name == "gather" and last in graph.values and first in graph.varying:
            return self._column(op)
        if name == "reduce_sum" and first in graph.varying:
            return self._short_sum(first, op.params["axes"])
        if name == "slice" and first in graph.varying and shape[-1:] == (1,):
            return self._column_first(op, shape)
        if name == "dot_general":
            return (
                self._by_columns(op) if graph.varying.isdisjoint(op.inputs) else self._contract(op)
            )
        return None

    def _library_call(self, op: Op, dtype: Any) -> Var | None:
        """Lift one of JAX's elementwise functions out of its fixed-shape wrapper."""
        graph, name = self.graph, jaxprs.library_function(op.params)
        if name not in _LIBRARY or op.params["num_consts"] or graph.dtypes[op.inputs[-1]] != dtype:
            return None
        x, y = op.inputs[0], op.inputs[-1]
        if name == "xlogy" and (excess := self._less_one(y)) is not None:
            name, y, op = "xlog1py", excess, replace(op, inputs=(x, excess))
        if name in ("xlogy", "xlog1py") and x in graph.values and y not in graph.values:
            if name == "xlogy":
                return self._xlogy(x, y)
            return graph.elementwise(name, elementary.xlog1py, x, y)
        return graph.elementwise(name.lstrip("_"), _LIBRARY[name], *op.inputs)

    def _less_one(self, var: Var) -> Var | None:
        """Return x if a variable is 1 + x, which keeps none of a small x's digits for a log."""
        if op := self.graph.made_by(var, "add"):
            for one, x in (op.inputs, op.inputs[::-1]):
                if self._is(one, 1) and self.graph.shapes[x] == self.graph.shapes[var]:
                    return x
        return None

    def _xlogy(self, x: Var, y: Var) -> Var:
        """Take the log of an exponential, or of a multiple of one, without forming it."""
        graph = self.graph
        if exp := graph.made_by(y, "exp"):
            return graph.elementwise("mul", elementary.product_or_zero, x, exp.inputs[0])
        product = graph.made_by(y, "mul")
        if product and any(graph.made_by(var, "exp") for var in product.inputs):
            return self.inline(jnp.add, *(self._xlogy(x, var) for var in product.inputs))
        return graph.elementwise("xlogy", elementary.xlogy, x, y)

    def _regroup(self, name: str, left: Var, right: Var, shape: tuple[int, ...]) -> Var | None:
        """Gather a sum's steady addends into one, which is then computed outside the loops."""
        graph = self.graph
        if self._is(right, 0) and graph.shapes[left] == shape:
            return left
        if name == "add" and self._is(left, 0) and graph.shapes[right] == shape:
            return right
        if left not in graph.varying and right not in graph.varying:
            return None

        def addends(var: Var) -> tuple[Var | None, Var | None]:
            return self._addends.get(var, (var, None) if var in graph.varying else (None, var))

        def combine(how: str, a: Var | None, b: Var | None) -> Var | None:
            if b is None:
                return a
            if a is None:
                return b if how == "add" else graph.elementwise("neg", lax.neg, b)
            return graph.elementwise(how, getattr(lax, how), a, b)

        moving, steady = (
            combine(name, a, b) for a, b in zip(addends(left), addends(right), strict=True)
        )
        total = combine("add", moving, steady)
        if total is not None and steady is not None:
            self._addends[total] = (moving, steady)
        return total

    def _short_sum(self, var: Var, axes: tuple[int, ...]) -> Var | None:
        """Write out a sum along short rows, as in (z * b[index]).sum(-1)."""
        shape = self.graph.shapes[var]
        if tuple(axes) != (len(shape) - 1,) or not 0 < shape[-1] <= _SHORT:
            return None
        if self.graph.size(var) < _MANY:
            return None
        return self.inline(lambda x: sum(x[..., k] for k in range(shape[-1])), var)

    def _column_first(self, op: Op, shape: tuple[int, ...]) -> Var | None:
        """Take a column before arithmetic or a gather of rows, so that no short rows are made."""
        graph, (whole,) = self.graph, op.inputs
        made = graph.made_by(whole, "add", "sub", "mul", "div", "gather")
        if made is None or graph.shapes[whole][:-1] != shape[:-1] or graph.size(whole) < _MANY:
            return None

        def column(var: Var) -> Var:
            if graph.shapes[var][-1:] in ((), (1,)):
                return var
            at = op.params["start_indices"][-1]
            return self.inline(partial(lax.index_in_dim, index=at, axis=-1), var)

        if made.name != "gather":
            made = replace(made, inputs=tuple(map(column, made.inputs)))
        else:
            (source, index), numbers = made.inputs, made.params["dimension_numbers"]
            rows = numbers[:3] == ((len(shape) - 1,), (0,), (0,))
            if not rows or made.params["slice_sizes"] != (1, *graph.shapes[source][1:]):
                return None
            params = made.params | {"slice_sizes": (1, 1)}
            made = replace(made, inputs=(column(source), index), params=params)
        return graph.emit(made, [(shape, graph.dtypes[whole])])[0]

    def _column(self, op: Op) -> Var | None:
        """Write b[index, j] as b[:, j][index], which XLA gathers and scatters much faster."""
        graph, (source, index), numbers = self.graph, op.inputs, op.params["dimension_numbers"]
        shape, joined = graph.shapes[source], graph.made_by(index, "concatenate")
        if numbers[:3] != ((), (0, 1), (0, 1)) or len(shape) != 2 or joined is None:
            return None
        for axis, (fixed, other) in enumerate([joined.inputs, joined.inputs[::-1]]):
            at = host.compact(graph.values[fixed])
            if at.size == 1 and 0 <= at.item() < shape[axis]:
                line = self.inline(
                    partial(lax.index_in_dim, index=at.item(), axis=axis, keepdims=False), source
                )
                single = {
                    "dimension_numbers": lax.GatherDimensionNumbers((), (0,), (0,)),
                    "slice_sizes": (1,),
                }
                gather = Op("gather", op.how, op.params | single, (line, other))
                return graph.emit(gather, [(graph.shapes[index][:-1], graph.dtypes[source])])[0]
        return None

    def _sparse_product(self, left: Var, right: Var) -> Var | None:
        graph = self.graph
        factor, x = (left, right) if left in graph.values else (right, left)
        if not self.sparse or factor not in graph.values or graph.values[factor].all():
            return None
        masked = self.inline(lambda factor, x: jnp.where(factor == 0, 0.0, x), factor, x)
        return graph.elementwise("mul", jnp.multiply, factor, masked)

    def _by_columns(self, op: Op) -> Var | None:
        """Store a tall, narrow design matrix by columns, along which a product is much faster."""
        graph, (matrix, vector) = self.graph, op.inputs
        shape = graph.shapes[matrix]
        if op.params["dimension_numbers"] != (((1,), (0,)), ((), ())) or matrix not in graph.values:
            return None
        if len(shape + graph.shapes[vector]) != 3 or shape[1] > _NARROW:
            return None
        if not _MANY <= shape[0] < _TALL:
            return None
        return self.inline(lambda x, y: y @ x.T, matrix, vector)

    def _contract(self, op: Op) -> Var | None:
        graph = self.graph
        summed, batch = op.params["dimension_numbers"]
        if len(summed[0]) != 1:
            return None
        if all(len(graph.shapes[var]) == 1 for var in op.inputs):
            return self.inline(lambda x, y: jnp.sum(x * y), *op.inputs)
        for side, var in enumerate(op.inputs):
            if self.sparse and var in graph.values and not batch[0]:
                return self._sparse_contract(op, side)
        length = graph.shapes[op.inputs[0]][summed[0][0]]
        if length > _SHORT:
            return None

        def arrange(x: Any, side: int) -> Any:
            front = [*summed[side], *batch[side]]
            return jnp.moveaxis(x, front, range(len(front)))

        def written_out(x: Any, y: Any) -> Any:
            x, y, shared = arrange(x, 0), arrange(y, 1), 1 + len(batch[0])
            x, y = (
                jnp.expand_dims(x, range(x.ndim, x.ndim + y.ndim - shared)),
                jnp.expand_dims(y, range(shared, x.ndim)),
            )
            return sum(x[k] * y[k] for k in range(length))

        return self.inline(written_out, *op.inputs)

    def _sparse_contract(self, op: Op, side: int) -> Var | None:
        """Turn a product with a known sparse matrix into a gather of its nonzero columns."""
        summed = op.params["dimension_numbers"][0]
        matrix = np.moveaxis(self.graph.values[op.inputs[side]], summed[side][0], -1)
        flat = matrix.reshape(-1, matrix.shape[-1])
        rows, columns = np.nonzero(flat)
        place = np.arange(len(rows)) - np.searchsorted(rows, rows)
        width = int(place.max(initial=0)) + 1
        if width == flat.shape[1]:
            return None
        index = np.zeros((len(flat), width), np.int32)
        entries = np.zeros((len(flat), width))
        index[rows, place], entries[rows, place] = columns, flat[rows, columns]
        shape = (*matrix.shape[:-1], width)

        def gathered(x: Any) -> Any:
            x = jnp.moveaxis(x, summed[1 - side][0], -1)
            result = jnp.sum(x[..., index.reshape(shape)] * entries.reshape(shape), axis=-1)
            others = range(x.ndim - 1)
            return jnp.moveaxis(result, others, range(1 - x.ndim, 0)) if side == 0 else result

        return self.inline(gathered, op.inputs[1 - side])
