"""The Hessian of one table's log likelihood or log posterior, by Louis's identity.

`has_hessian` tells whether a likelihood allows it. `evaluate` takes a point and a root of the
covariance, and gives the Hessian along the root's columns, where it is near minus the identity.
"""

from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array

from remarg.backend.function import Function
from remarg.backend.hybrid_jit import hybrid_jit
from remarg.integrate import louis
from remarg.integrate.integrator import Integrable, Task
from remarg.integrate.node_sums import GridIntegrator, Summed
from remarg.integrate.rule import Rule
from remarg.likelihood.marginal import Evaluation, Marginal
from remarg.likelihood.parameters import Space

_MOST_ELEMENTS = 30_000_000  # of an array's derivatives by all the parameters: a quarter of a GB


def has_hessian(marginal: Marginal, space: Space) -> bool:
    """Tell whether it is one sum over a grid, which can be differentiated twice within memory."""
    leaves = jax.tree.leaves(marginal, is_leaf=lambda leaf: isinstance(leaf, Function))
    functions = [leaf for leaf in leaves if isinstance(leaf, Function)]
    integrators = marginal.integrators
    if len(integrators) != 1 or not isinstance(integrators[0], GridIntegrator):
        return False
    largest = max(function.largest_varying for function in functions)
    fits = largest * len(space.sites) <= _MOST_ELEMENTS
    return fits and not any(function.reverse_only for function in functions)


def _hessian(
    marginal: Marginal,
    space: Space,
    z: Array,
    root: Array,
    rule: Rule,
    summed: Summed,
    weights: Any,
) -> Array:
    integrand, size = cast(Integrable, marginal.integrand), root.shape[1]

    def task_at(t: Array) -> Task:
        return Task(integrand.given(space.params(z + root @ t)), rule)

    def rest(t: Array) -> Array:
        direct, unowned = marginal.without_integral(space.params(z + root @ t))
        total = marginal.total(Evaluation(direct, None, True, unowned, None))
        return total + space.weighted_prior(z + root @ t, weights)

    integrals = louis.hessian(task_at, size, summed, jnp.asarray(marginal.multipliers))
    return integrals + jax.hessian(rest)(jnp.zeros(size))


@hybrid_jit
def evaluate(
    marginal: Marginal, space: Space, z: Any, root: Any, rule: Rule, start: Any, weights: Any
) -> tuple[Evaluation, Array]:
    """Return the integrals alone, and the Hessian. `weights` are those of `Total`."""
    integrand = cast(Integrable, marginal.integrand).given(space.params(z))
    task = Task(integrand, rule, (), start, marginal.spare)
    summed = cast(GridIntegrator, task.integrator).adapt(task)
    found = _hessian(marginal, space, z, root, rule, summed, weights)
    return Evaluation(summed.value, summed.error, summed.error < jnp.inf, {}, None), found
