"""The numpy interpreter and the proof read every parameter of a primitive, or leave it to JAX."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

from remarg.backend.function import extract
from remarg.backend.hybrid_jit import hybrid_jit
from remarg.ir import primitives
from remarg.ir.build import Builder
from remarg.proof.walk import Walk

TABLE = np.random.default_rng(0).normal(size=(3, 3))
ROWS = np.array([2, 0, 2])
STEPS = {
    "apply": lambda x: x.at[ROWS[:2]].apply(jnp.tanh),
    "set": lambda x: x.at[ROWS[:2], 1].set(x[0, :2]),
    "multiply": lambda x: x.at[ROWS[:2]].multiply(x[:2], unique_indices=True),
    "top_k down": lambda x: lax.top_k(x, 2, axis=0)[0],
    "top_k across": lambda x: lax.top_k(x, 2)[0],
    "sort": lambda x: jnp.sort(x, axis=0, descending=True),
    "transposing broadcast": lambda x: lax.broadcast_in_dim(x, (3, 2, 3), (2, 0)),
    "square broadcast": lambda x: lax.broadcast_in_dim(x, (3, 3), (1, 0)),
    "transposing reshape": lambda x: lax.reshape(x, (9,), (1, 0)),
    "reverse sum": lambda x: lax.cumsum(x, 1, reverse=True),
    "strides": lambda x: lax.slice(x, (0, 0), (3, 3), (2, 2)),
    "padding": lambda x: lax.pad(x, 0.5, [(-1, 2, 1), (1, -1, 0)]),
    "filler": lambda x: x.at[ROWS + 1].get(mode="fill", fill_value=7.0),
    "saturation": lambda x: (1e12 * x).astype(jnp.int32) / 1e9,
    "narrow bits": lambda x: lax.bitcast_convert_type(x, jnp.int32) / 1e9,
    "wide product": lambda x: lax.dot(
        *[(50 * x).astype(jnp.int8)] * 2, preferred_element_type=jnp.int32
    ),
    "solve": lambda x: lax.linalg.triangular_solve(x, x[::-1], left_side=True, transpose_a=True),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_has_jaxs_value_and_no_dependence_is_missed(name):
    step, builder = STEPS[name], Builder()
    graph, right = builder.graph, np.asarray(jax.jit(step)(TABLE))
    x = graph.variable(TABLE.shape, TABLE.dtype)
    y = builder.inline(step, x)
    assert_allclose(extract(graph, {"x": x}, {"y": y}).on_host({"x": TABLE})["y"], right)
    assert_allclose(hybrid_jit(step)(TABLE), right)
    for change in np.eye(9).reshape(9, 3, 3):
        reached = Walk(graph, {x: {"entry": change.astype(np.int32)}}, [y]).labels(y)["entry"] > 0
        for size in (-9, 0.01, 9):
            assert np.all(reached | (jax.jit(step)(TABLE + size * change) == right))


def test_a_parameter_that_is_not_known_hides_a_step_from_the_rules():
    (eqn,) = jax.make_jaxpr(lambda x: lax.rev(x, (0,)))(TABLE).eqns
    newer = SimpleNamespace(primitive=eqn.primitive, params=eqn.params | {"stride": 2})
    assert (primitives.name_of(eqn), primitives.name_of(newer)) == ("rev", "rev with stride")
