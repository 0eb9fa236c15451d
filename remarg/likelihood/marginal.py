"""The marginal log likelihood of one set of data, as a pure function of the parameters."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.errors import RemargError
from remarg.model.integrand import Integrand
from remarg.model.proved import Proved
from remarg.model.rows import Rows
from remarg.model.summation import Summation
from remarg.program import function
from remarg.program.pytree import is_traced, record, static
from remarg.program.steered import kernel, steered
from remarg.quadrature.discrete import Finite
from remarg.quadrature.task import Effort, Task, rounding
from remarg.structure.padding import Sizes, pad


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
        By term, how to add up the elements that are some subject's.
    loose
        By site and term, the positions of the other elements, or None for all.
    """

    size: int = static()
    terms: function.Function
    attached: dict[int, Summation]
    loose: dict[str, dict[int, Any]]

    @classmethod
    def of(
        cls, proved: Proved, frame: Proved, sizes: Sizes, rows: Rows, left_out: Collection[str]
    ) -> "Unreached":
        """Return the terms of a model, as computed in its `frame`: the model padded to `sizes`.

        Parameters
        ----------
        left_out
            Sites whose terms of no subject are counted elsewhere.
        """
        attached: dict[int, Summation] = {}
        loose: dict[str, dict[int, Any]] = {}
        size = sizes.get(len(rows.present), len(rows.present))
        for i, site in rows.sites.items():
            placed = (proved.owners[i] < 0) & rows.counted[i] & (rows.owners[i] >= 0)
            if placed.any():
                owner = pad(np.where(placed, rows.owners[i], -1), sizes, -1)
                attached[i] = Summation.of(owner, size)
            if site not in left_out and (left := pad(rows.loose(i), sizes, False)).any():
                loose.setdefault(site, {})[i] = None if left.all() else np.flatnonzero(left)
        used = [*attached, *(i for terms in loose.values() for i in terms)]
        outputs = {i: proved.terms[i].var for i in used}
        inputs = proved.inputs
        terms = function.extract(frame.traced.graph, inputs, outputs, inputs.values())
        return function.on_device(cls(size, terms, attached, loose))

    def __call__(self, params: Mapping[str, Any]) -> tuple[Any, dict[str, Array]]:
        values = kernel(self.terms)(params)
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

    @property
    def stages(self) -> tuple[Any, ...]:
        return self.integrand.stages if self.integrand else ()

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


@steered
def _evaluate(marginal: Marginal, params: Any, effort: Effort) -> tuple[Evaluation, Array]:
    result = marginal(_once_differentiable(params), effort)
    result = result._replace(value=result.value * jnp.where(result.ok, 1, jnp.nan))
    return result, result.total(marginal.multipliers)


def _linearised(marginal: Marginal, params: Any, effort: Effort) -> tuple[Any, Any, Evaluation]:
    def differentiable(params: Any) -> tuple[Any, Evaluation]:
        result, total = _evaluate(marginal, params, effort)
        return (result.value, result.loose, total), result

    return jax.vjp(differentiable, params, has_aux=True)


@steered
def _gradient(marginal: Marginal, params: Any, effort: Effort, cotangents: Any) -> Any:
    return _linearised(marginal, params, effort)[1](cotangents)


def evaluate(marginal: Marginal, params: Any, effort: Effort) -> tuple[Evaluation, Array]:
    """Return the evaluation and its total, with NaN for each subject that is not acceptable."""
    real = all(jnp.issubdtype(value.dtype, jnp.floating) for value in params.values())
    if is_traced(marginal) or not (is_traced(params) and real):
        return _evaluate(marginal, params, effort)

    # Under a bare `grad` the values are concrete, and then nothing large need be compiled.
    @jax.custom_vjp
    def at(params: Any) -> tuple[Evaluation, Array]:
        return _evaluate(marginal, params, effort)

    def forward(params: Any) -> tuple[Any, Any]:
        if not is_traced(params):
            return jax.tree.map(jnp.asarray, _evaluate(marginal, params, effort)), params
        (*_, total), pull, result = _linearised(marginal, params, effort)
        return (result, total), pull

    def backward(saved: Any, cotangents: tuple[Evaluation, Array]) -> Any:
        used = (cotangents[0].value, cotangents[0].loose, cotangents[1])
        return saved(used) if callable(saved) else _gradient(marginal, saved, effort, used)

    at.defvjp(forward, backward)
    return at(params)
