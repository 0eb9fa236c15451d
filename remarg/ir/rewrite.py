"""Local rewrites that leave a program's value as it is and make it cheaper or safer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from remarg.ir import elementary, host, jaxprs
from remarg.ir.graph import Graph, Op, Var

Inline = Callable[..., Var]
_SHORT = 4  # sums over so few entries are written out, which lets XLA fuse them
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

    def __call__(self, op: Op, shape: tuple[int, ...], dtype: Any) -> Var | None:
        graph = self.graph
        if op.name == "custom_jvp_call":
            result = self._library_call(op, dtype)
        elif all(var in graph.values for var in op.inputs):
            return None
        else:
            result = self._simplify(op)
        fits = result is not None and (graph.shapes[result], graph.dtypes[result]) == (shape, dtype)
        return result if fits else None

    def _is(self, var: Var, number: float) -> bool:
        value = self.graph.values.get(var)
        return value is not None and host.compact(value).size == 1 and value.flat[0] == number

    def _simplify(self, op: Op) -> Var | None:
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
        if name in ("add", "sub") and self._is(last, 0):
            return first
        if name == "add" and self._is(first, 0):
            return last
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
        if name == "reduce_sum" and first in graph.varying:
            return self._short_sum(first, op.params["axes"])
        if name == "dot_general" and not graph.varying.isdisjoint(op.inputs):
            return self._contract(op)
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

    def _short_sum(self, var: Var, axes: tuple[int, ...]) -> Var | None:
        """Write out a sum along short rows, as in (z * b[index]).sum(-1)."""
        shape = self.graph.shapes[var]
        if tuple(axes) != (len(shape) - 1,) or not 0 < shape[-1] <= _SHORT:
            return None
        if self.graph.size(var) < _MANY:
            return None
        return self.inline(lambda x: sum(x[..., k] for k in range(shape[-1])), var)

    def _sparse_product(self, left: Var, right: Var) -> Var | None:
        graph = self.graph
        factor, x = (left, right) if left in graph.values else (right, left)
        if not self.sparse or factor not in graph.values or graph.values[factor].all():
            return None
        masked = self.inline(lambda factor, x: jnp.where(factor == 0, 0.0, x), factor, x)
        return graph.elementwise("mul", jnp.multiply, factor, masked)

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
        return None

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
