"""The marginal log likelihood of one set of data, as a pure function of the parameters."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.errors import RemargError
from remarg.model.integrand import Integrand
from remarg.model.proved import Proved
from remarg.model.summation import Summation
from remarg.program import function
from remarg.program.pytree import record, static
from remarg.quadrature.discrete import Finite
from remarg.quadrature.task import Effort, Task, rounding


class Evaluation(NamedTuple):
    """Per subject: the log likelihood, its error, and whether that is acceptable.

    Attributes
    ----------
    loose
        By site, the observed terms of no subject.
    centre
        The first stage's modes, from which a nearby evaluation can start.
    """

    value: Array
    error: Array
    ok: Array
    loose: dict[str, Array]
    centre: Any

    def weighted(self, multipliers: Any) -> Array:
        return multipliers * jnp.where(multipliers > 0, self.value, 0)

    def total(self, multipliers: Any) -> Array:
        return jnp.sum(self.weighted(multipliers)) + sum(jnp.sum(a) for a in self.loose.values())


@record
class Unreached:
    """The observed terms that no effect reaches.

    Attributes
    ----------
    attached
        By term, how to add up the elements that were declared to be some subject's.
    loose
        By site and term, the positions of the other elements, or None for all.
    """

    size: int = static()
    terms: function.Function
    attached: dict[int, Summation]
    loose: dict[str, dict[int, Any]]

    @classmethod
    def of(cls, proved: Proved, declared: Mapping[str, np.ndarray], size: int) -> "Unreached":
        attached: dict[int, Summation] = {}
        loose: dict[str, dict[int, Any]] = {}
        for i in proved.numbers(["data"]):
            site = proved.terms[i].site
            left = (proved.owners[i] < 0) & proved.traced.counted(proved.terms[i])
            if site in declared and declared[site].shape == left.shape and left.any():
                attached[i] = Summation.of(np.where(left, declared[site], -1), size)
            elif left.any():
                loose.setdefault(site, {})[i] = None if left.all() else np.flatnonzero(left)
        used = [*attached, *(i for terms in loose.values() for i in terms)]
        outputs = {i: proved.terms[i].var for i in used}
        inputs = proved.inputs
        terms = function.extract(proved.traced.graph, inputs, outputs, inputs.values())
        return function.on_device(cls(size, terms, attached, loose))

    def __call__(self, params: Mapping[str, Any]) -> tuple[Any, dict[str, Array]]:
        values = self.terms(params)
        attached = sum(summation(values[i]) for i, summation in self.attached.items())
        return attached, {
            site: jnp.concatenate(
                [values[i].ravel()[slice(None) if at is None else at] for i, at in terms.items()]
            )
            for site, terms in self.loose.items()
        }


@record
class Marginal:
    """Everything that compiled code needs to evaluate a likelihood."""

    integrand: Integrand | None
    unreached: Unreached
    multipliers: Array

    def __call__(self, params: Mapping[str, Any], effort: Effort, start: Any = None) -> Evaluation:
        attached, loose = self.unreached(params)
        if self.integrand is None:
            value = attached + jnp.zeros(self.unreached.size)
            return Evaluation(value, jnp.zeros_like(value), value < jnp.inf, loose, None)
        value, error, centre = Task(self.integrand.given(params), effort, (), start).integrate()
        # A sum can be exactly zero. An integral that seems so may have been missed.
        summed = all(type(stage) is Finite for stage in self.integrand.stages)
        ok = (error <= effort.tol + 2 * rounding(value)) & (value < jnp.inf)
        ok &= summed | (value > -jnp.inf)
        return Evaluation(value + attached, error, ok, loose, centre)


@jax.custom_jvp
def _no_derivative(params: Any) -> Any:
    return params


@_no_derivative.defjvp
def _refuse(*_: Any) -> Any:
    raise RemargError(
        "The marginal likelihood has a gradient but no higher derivative. Take differences of the "
        "gradient, or use the covariance matrix of remarg.fit_ml or remarg.fit_map."
    )


@jax.custom_vjp
def _once_differentiable(params: Any) -> Any:
    return params


_once_differentiable.defvjp(lambda params: (_no_derivative(params), None), lambda _, ct: (ct,))


@jax.jit
def evaluate(
    marginal: Marginal, params: Mapping[str, Any], effort: Effort
) -> tuple[Evaluation, Array]:
    """Return the evaluation and its total, with NaN for each subject that is not acceptable."""
    result = marginal(_once_differentiable(params), effort)
    result = result._replace(value=result.value * jnp.where(result.ok, 1, jnp.nan))
    return result, result.total(marginal.multipliers)
