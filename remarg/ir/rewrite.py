"""Local rewrites that leave a program's value as it is and make it cheaper or safer.

`Builder` shows each step to a `Rewriter`, which returns a variable to use instead, or None.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from remarg.ir import elementary, host, jaxprs, scans
from remarg.ir.graph import Graph, Op, Var
from remarg.ir.types import ArrayType

_SHORT_ROW = 4  # sums over so few entries are written out, which lets XLA fuse them
_MANY_ELEMENTS = 1000  # on fewer, a sum along short rows costs too little to be worth rewriting

# JAX's elementwise functions that have a custom derivative, and what to call in their place.
_LIBRARY: dict[str, Callable[..., jax.Array]] = {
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


@dataclass(frozen=True)
class Rewriter:
    """Offers a replacement for each step as it is added to a graph.

    Attributes
    ----------
    inline
        Traces a function of variables into the graph.
    sparse
        Whether to rewrite products so that 0 * x, for a known 0, does not depend on x.
    """

    graph: Graph
    inline: Callable[..., Var]
    sparse: bool

    def __call__(self, op: Op, wanted: ArrayType) -> Var | None:
        """Return a variable that equals a step's result and has its type, if one is better."""
        if op.name == "custom_jvp_call":
            result = self._library_call(op, wanted.dtype)
        elif all(var in self.graph.values for var in op.inputs):
            return None
        elif op.name == "gather" and scans.is_every_step(self.graph, op):
            result = self.inline(lambda x: x.reshape(wanted.shape), op.inputs[0])
        else:
            result = self._simplify(op)
        return result if result is not None and self.graph.type_of(result) == wanted else None

    def _is(self, var: Var, number: float) -> bool:
        value = self.graph.values.get(var)
        return value is not None and host.compact(value).size == 1 and value.flat[0] == number

    def _simplify(self, op: Op) -> Var | None:
        graph, name, first, last = self.graph, op.name, op.inputs[0], op.inputs[-1]
        if name in ("convert_element_type", "broadcast_in_dim", "copy", "reshard"):
            return first  # the caller keeps this only if the step changes no type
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
        if name == "log" and (exponent := graph.origin(first, "exp")) is not None:
            return exponent
        if name == "log1p" and graph.origin(first, "exp", "neg", "abs") is not None:
            (negative,) = graph.producer[first].inputs
            return graph.elementwise("log1p_exp", elementary.log1p_exp, negative)
        if name in _LOGARITHMS and first in graph.varying:
            return graph.elementwise(name, _LOGARITHMS[name], first)
        if name == "reduce_sum" and first in graph.varying:
            return self._short_sum(first, op.params["axes"])
        if name == "dot_general" and not graph.varying.isdisjoint(op.inputs):
            return self._contract(op)
        return None

    def _library_call(self, op: Op, dtype: np.dtype) -> Var | None:
        """Lift one of JAX's elementwise functions out of its fixed-shape wrapper."""
        graph, name, inputs = self.graph, jaxprs.library_function(op.params), op.inputs
        if name not in _LIBRARY or op.params["num_consts"] or graph.dtypes[inputs[-1]] != dtype:
            return None
        if name == "xlogy" and (excess := self._less_one(inputs[1])) is not None:
            name, inputs = "xlog1py", (inputs[0], excess)
        x_alone_known = inputs[0] in graph.values and inputs[-1] not in graph.values
        if name == "xlogy" and x_alone_known:
            return self._xlogy(*inputs)
        function = elementary.xlog1py if name == "xlog1py" and x_alone_known else _LIBRARY[name]
        return graph.elementwise(name.lstrip("_"), function, *inputs)

    def _less_one(self, var: Var) -> Var | None:
        """Return x if a variable is 1 + x, so that log1p can keep the digits of a small x."""
        if op := self.graph.made_by(var, "add"):
            for one, x in (op.inputs, op.inputs[::-1]):
                if self._is(one, 1) and self.graph.shapes[x] == self.graph.shapes[var]:
                    return x
        return None

    def _xlogy(self, x: Var, y: Var) -> Var:
        """Take the log of an exponential, or of a multiple of one, without forming it."""
        graph = self.graph
        if (exponent := graph.origin(y, "exp")) is not None:
            return graph.elementwise("mul", elementary.product_or_zero, x, exponent)
        product = graph.made_by(y, "mul")
        if product and any(graph.made_by(var, "exp") for var in product.inputs):
            return self.inline(jnp.add, *(self._xlogy(x, var) for var in product.inputs))
        return graph.elementwise("xlogy", elementary.xlogy, x, y)

    def _short_sum(self, var: Var, axes: tuple[int, ...]) -> Var | None:
        """Write out a sum along short rows, as in (z * b[index]).sum(-1)."""
        shape = self.graph.shapes[var]
        short = tuple(axes) == (len(shape) - 1,) and 0 < shape[-1] <= _SHORT_ROW
        if not short or self.graph.size(var) < _MANY_ELEMENTS:
            return None
        return self.inline(lambda x: sum(x[..., k] for k in range(shape[-1])), var)

    def _sparse_product(self, left: Var, right: Var) -> Var | None:
        """Mask the unknown factor of a product wherever the known one is 0."""
        graph = self.graph
        known, x = (left, right) if left in graph.values else (right, left)
        if not self.sparse or known not in graph.values or graph.values[known].all():
            return None
        masked = self.inline(lambda known, x: jnp.where(known == 0, 0.0, x), known, x)
        return graph.elementwise("mul", jnp.multiply, known, masked)

    def _contract(self, op: Op) -> Var | None:
        """Rewrite a matrix product as a sum of elementwise products, whose terms can be split."""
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
        # Each row's nonzero entries are packed to the left, and the rest is padded with zeros.
        place = np.arange(len(rows)) - np.searchsorted(rows, rows)
        width = int(place.max(initial=0)) + 1
        if width == flat.shape[1]:
            return None
        index = np.zeros((len(flat), width), np.int32)
        entries = np.zeros((len(flat), width))
        index[rows, place], entries[rows, place] = columns, flat[rows, columns]
        shape = (*matrix.shape[:-1], width)

        def gathered(x: jax.Array) -> jax.Array:
            x = jnp.moveaxis(x, summed[1 - side][0], -1)
            result = jnp.sum(x[..., index.reshape(shape)] * entries.reshape(shape), axis=-1)
            others = range(x.ndim - 1)
            return jnp.moveaxis(result, others, range(1 - x.ndim, 0)) if side == 0 else result

        return self.inline(gathered, op.inputs[1 - side])
