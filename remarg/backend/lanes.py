"""Run a function on several inputs at once, side by side along a new last axis.

`jax.vmap` moves its axis to the front at the first gather. Kept last, it turns each element of a
gather or a scatter into one whole vector, and those steps are much of a mixed model's work.
`side_by_side` takes a function and arrays that have such an axis, whose entries are the *lanes*,
and returns the function's results with that axis too.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from remarg.ir import elementary, host, jaxprs, primitives
from remarg.ir.types import AnyArray

_VECTORISED = {"exp": elementary.exp, "logistic": elementary.logistic}


class _Value(NamedTuple):
    array: AnyArray
    has_lanes: bool


def _spread(value: _Value, shape: Sequence[int]) -> jax.Array:
    """Broadcast to a shape whose last axis is the lanes."""
    axes = (*range(jnp.ndim(value.array) - value.has_lanes), *[len(shape) - 1] * value.has_lanes)
    return lax.broadcast_in_dim(value.array, shape, axes)


def _step(eqn: JaxprEqn, inputs: list[_Value], lanes: int) -> list[jax.Array]:
    """Apply an equation to inputs of which some have lanes."""
    name, params = primitives.name_of(eqn), eqn.params
    arrays, laned = map(list, zip(*inputs, strict=True))
    shape = (*jaxprs.type_of(eqn.outvars[0]).shape, lanes)
    if name in _VECTORISED:
        return [_VECTORISED[name](*arrays)]
    if name in host.ELEMENTWISE or name in ("convert_element_type", "integer_pow"):
        for i, array in enumerate(arrays):
            if jnp.shape(array) != shape or not laned[i]:
                arrays[i] = _spread(inputs[i], shape)
    elif name == "gather" and not laned[1]:
        numbers = params["dimension_numbers"]
        numbers = numbers._replace(offset_dims=(*numbers.offset_dims, len(shape) - 1))
        sizes = (*params["slice_sizes"], lanes)
        params = params | {"dimension_numbers": numbers, "slice_sizes": sizes}
    elif name == "scatter-add" and not laned[1]:
        numbers, updates = params["dimension_numbers"], jaxprs.type_of(eqn.invars[2]).shape
        arrays[::2] = _spread(inputs[0], shape), _spread(inputs[2], (*updates, lanes))
        window = (*numbers.update_window_dims, len(updates))
        params = params | {"dimension_numbers": numbers._replace(update_window_dims=window)}
    elif name == "broadcast_in_dim":
        axes = (*params["broadcast_dimensions"], len(shape) - 1)
        return [lax.broadcast_in_dim(arrays[0], shape, axes)]
    elif name == "reshape" and params["dimensions"] is None:
        return [lax.reshape(arrays[0], shape)]
    else:
        axes = tuple(-1 if has else None for has in laned)
        return jax.vmap(lambda *a: jaxprs.bind(eqn.primitive, params, a), axes, -1)(*arrays)
    return jaxprs.bind(eqn.primitive, params, arrays)


def _run(closed: Jaxpr, inputs: list[_Value], lanes: int) -> list[_Value]:
    def equation(eqn: JaxprEqn, values: list[_Value], used: list[int]) -> list[_Value]:
        if not any(value.has_lanes for value in values):
            arrays = jaxprs.bind(eqn.primitive, eqn.params, [value.array for value in values])
            results = [_Value(array, False) for array in arrays]
        elif (body := jaxprs.inlined(eqn)) is not None:
            results = _run(body, values, lanes)
        else:
            results = [_Value(array, True) for array in _step(eqn, values, lanes)]
        return [results[i] for i in used]

    return jaxprs.interpret(closed, inputs, lambda array, _: _Value(array, False), equation)


def side_by_side[T](function: Callable[..., T], *arrays: AnyArray) -> T:
    """Map a function over the last axis. Custom derivatives are lost, so differentiate first."""
    lanes = arrays[0].shape[-1]
    if lanes == 1:
        return jax.tree.map(lambda a: a[..., None], function(*(a[..., 0] for a in arrays)))
    types = [jax.ShapeDtypeStruct(a.shape[:-1], a.dtype) for a in arrays]
    closed, results = jax.make_jaxpr(function, return_shape=True)(*types)
    types, tree = jax.tree.flatten(results)
    outputs = zip(_run(closed, [_Value(a, True) for a in arrays], lanes), types, strict=True)
    return jax.tree.unflatten(tree, [_spread(a, (*each.shape, lanes)) for a, each in outputs])
