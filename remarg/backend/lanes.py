"""Run a function on several inputs at once, side by side along a new last axis.

`jax.vmap` moves its axis to the front at the first gather. Kept last, it turns each element of a
gather or a scatter into one whole vector, and those steps are much of a mixed model's work.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from remarg.ir import elementary, host, jaxprs, primitives

_VECTORISED = {"exp": elementary.exp, "logistic": elementary.logistic}
_Value = tuple[Any, bool]  # an array, and whether it has lanes


def _spread(value: _Value, shape: Sequence[int]) -> Any:
    """Broadcast to a shape whose last axis is the lanes."""
    array, laned = value
    axes = (*range(jnp.ndim(array) - laned), *[len(shape) - 1] * laned)
    return lax.broadcast_in_dim(array, shape, axes)


def _step(eqn: Any, inputs: list[_Value], lanes: int) -> list[Any]:
    """Apply an equation to inputs of which some have lanes."""
    name, params = primitives.name_of(eqn), eqn.params
    arrays, laned = map(list, zip(*inputs, strict=True))
    shape, numbers = (*eqn.outvars[0].aval.shape, lanes), params.get("dimension_numbers")
    if name in _VECTORISED:
        return [_VECTORISED[name](*arrays)]
    if name in host.ELEMENTWISE or name in ("convert_element_type", "integer_pow"):
        for i, array in enumerate(arrays):
            if jnp.shape(array) != shape or not laned[i]:
                arrays[i] = _spread(inputs[i], shape)
    elif name == "gather" and not laned[1]:
        numbers = numbers._replace(offset_dims=(*numbers.offset_dims, len(shape) - 1))
        sizes = (*params["slice_sizes"], lanes)
        params = params | {"dimension_numbers": numbers, "slice_sizes": sizes}
    elif name == "scatter-add" and not laned[1]:
        updates = eqn.invars[2].aval.shape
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


def _run(closed: Any, inputs: Sequence[_Value], lanes: int) -> list[_Value]:
    jaxpr, constvars, constants = jaxprs.parts(closed)
    names = {var: (value, False) for var, value in zip(constvars, constants, strict=True)}
    names.update(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Any) -> _Value:
        return (var.val, False) if isinstance(var, Literal) else names[var]

    for eqn in jaxprs.live(jaxpr)[0]:
        values = list(map(read, eqn.invars))
        if not any(laned for _, laned in values):
            arrays = jaxprs.bind(eqn.primitive, eqn.params, [array for array, _ in values])
            results = [(array, False) for array in arrays]
        elif (body := jaxprs.inlined(eqn)) is not None:
            results = _run(body, values, lanes)
        else:
            results = [(array, True) for array in _step(eqn, values, lanes)]
        names.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def side_by_side(function: Callable[..., Any], *arrays: Any) -> Any:
    """Map a function over the last axis. Custom derivatives are lost, so differentiate first."""
    lanes = arrays[0].shape[-1]
    if lanes == 1:
        return jax.tree.map(lambda a: a[..., None], function(*(a[..., 0] for a in arrays)))
    kinds = [jax.ShapeDtypeStruct(a.shape[:-1], a.dtype) for a in arrays]
    closed, results = jax.make_jaxpr(function, return_shape=True)(*kinds)
    kinds, tree = jax.tree.flatten(results)
    outputs = zip(_run(closed, [(a, True) for a in arrays], lanes), kinds, strict=True)
    return jax.tree.unflatten(tree, [_spread(a, (*kind.shape, lanes)) for a, kind in outputs])
