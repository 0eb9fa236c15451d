"""The marginal log likelihood of one table of terms, as a pure function of the parameters.

Its results have an entry for each of the table's subjects, padding included. `Integrals` maps them
back to the user's subjects.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.backend.function import Function
from remarg.backend.hybrid_jit import hybrid_jit, kernel
from remarg.errors import RemargError
from remarg.integrate.integrator import Coordinates, Integrable, Integrator, Task, rounding
from remarg.integrate.rule import Rule
from remarg.ir.graph import Var
from remarg.ir.pytree import is_traced, record, static
from remarg.ir.types import AnyArray, Scalar, Values
from remarg.terms.rows import Rows
from remarg.terms.summation import Summation
from remarg.terms.table import TermTable


class Evaluation(NamedTuple):
    """Per subject: the log likelihood, its error, and whether that is acceptable.

    Attributes
    ----------
    unowned
        By site, the observed terms of no subject.
    centre
        The first integrator's modes, from which a nearby evaluation can start.
    """

    value: Any
    error: Any
    ok: Any
    unowned: dict[str, Array]
    centre: Coordinates

    def weighted(self, multipliers: AnyArray) -> Array:
        return jnp.where(multipliers > 0, self.value, 0) * multipliers


@record
class SubjectSums:
    """Some terms that need no integral, added up by subject."""

    terms: Function
    summations: dict[int, Summation]

    @classmethod
    def of(
        cls, table: TermTable, owners: Mapping[int, np.ndarray], given: Mapping[str, Var]
    ) -> SubjectSums:
        """Sum the terms that have these `owners`, with the `given` variables as further inputs."""
        terms = table.function(given, {i: table.terms[i].var for i in owners})
        return cls(terms, {i: Summation.of(owner, table.subjects) for i, owner in owners.items()})

    def __call__(self, values: Values) -> Scalar:
        terms = kernel(self.terms)(values)
        return sum(summation(terms[i]) for i, summation in self.summations.items())


@record
class Unowned:
    """The observed terms of no subject, such as a penalty.

    Attributes
    ----------
    positions
        By site and term, the flat positions of those elements, or None for all.
    """

    terms: Function
    positions: dict[str, dict[int, np.ndarray | None]]

    @classmethod
    def of(cls, table: TermTable, rows: Rows, left_out: Collection[str]) -> Unowned:
        """Collect them, but for the sites that are `left_out` because another part counts them."""
        positions: dict[str, dict[int, np.ndarray | None]] = {}
        for i, site in rows.sites.items():
            if site not in left_out and (left := rows.unowned(i)).any():
                positions.setdefault(site, {})[i] = None if left.all() else np.flatnonzero(left)
        outputs = {i: table.terms[i].var for terms in positions.values() for i in terms}
        return cls(table.function({}, outputs), positions)

    def __call__(self, params: Values) -> dict[str, Array]:
        values = kernel(self.terms)(params)
        return {
            site: jnp.concatenate(
                [values[i].ravel()[slice(None) if at is None else at] for i, at in terms.items()]
            )
            for site, terms in self.positions.items()
        }


@record
class Marginal:
    """Everything that compiled code needs to evaluate a likelihood.

    Attributes
    ----------
    multipliers
        What each subject counts for in the total.
    direct
        Gives each subject's terms that need no integral.
    spare
        How many hard subjects may be given up. They are then left out of the total.
    """

    integrand: Integrable | None
    multipliers: AnyArray
    direct: Callable[[Values], Scalar] | None = None
    unowned: Unowned | None = None
    spare: int = static(default=0)

    @property
    def integrators(self) -> Sequence[Integrator]:
        return self.integrand.integrators if self.integrand else ()

    def without_integral(self, params: Values) -> tuple[Array, dict[str, Array]]:
        """Return each subject's direct terms, and the terms of no subject."""
        direct = jnp.zeros(len(self.multipliers)) + (self.direct(params) if self.direct else 0)
        return direct, self.unowned(params) if self.unowned else {}

    def __call__(self, params: Values, rule: Rule, start: Coordinates = None) -> Evaluation:
        direct, unowned = self.without_integral(params)
        if self.integrand is None:
            return Evaluation(direct, jnp.zeros_like(direct), direct < jnp.inf, unowned, None)
        task = Task(self.integrand.given(params), rule, (), start, self.spare)
        value, error, centre = task.integrate()
        ok = (error <= rule.tol + 2 * rounding(value)) & (value < jnp.inf)
        # A sum can be exactly zero. An integral that seems so may have been missed.
        ok &= all(integrator.enumerates for integrator in self.integrators) | (value > -jnp.inf)
        return Evaluation(value + direct, error, ok, unowned, centre)

    def total(self, result: Evaluation) -> Array:
        multipliers = self.multipliers * result.ok if self.spare else self.multipliers
        return jnp.sum(result.weighted(multipliers)) + sum(map(jnp.sum, result.unowned.values()))


@jax.custom_jvp
def _no_derivative(params: Values) -> Values:
    return params


@_no_derivative.defjvp
def _refuse(*_: object) -> NoReturn:
    raise RemargError(
        "The marginal likelihood has a gradient but no higher derivative. Take differences of the "
        "gradient, or use the covariance matrix of remarg.fit_ml or remarg.fit_map."
    )


@jax.custom_vjp
def _once_differentiable(params: Values) -> Values:
    return params


_once_differentiable.defvjp(lambda params: (_no_derivative(params), None), lambda _, ct: (ct,))


@hybrid_jit
def _evaluate(marginal: Marginal, params: Values, rule: Rule) -> tuple[Evaluation, Array]:
    result = marginal(_once_differentiable(params), rule)
    result = result._replace(value=result.value * jnp.where(result.ok, 1, jnp.nan))
    return result, marginal.total(result)


def _linearised(marginal: Marginal, params: Values, rule: Rule) -> tuple[Any, Any, Evaluation]:
    def differentiable(params: Values) -> tuple[Any, Evaluation]:
        result, total = _evaluate(marginal, params, rule)
        return (result.value, result.unowned, total), result

    return jax.vjp(differentiable, params, has_aux=True)


@hybrid_jit
def _gradient(marginal: Marginal, params: Values, rule: Rule, cotangents: Any) -> Any:
    return _linearised(marginal, params, rule)[1](cotangents)


def evaluate(marginal: Marginal, params: Values, rule: Rule) -> tuple[Evaluation, Array]:
    """Return the evaluation and its total, with NaN for each subject that is not acceptable."""
    real = all(jnp.issubdtype(value.dtype, jnp.floating) for value in params.values())
    if is_traced(marginal) or not (is_traced(params) and real):
        return _evaluate(marginal, params, rule)

    # Under a bare `grad` the values are concrete, and then nothing large need be compiled.
    @jax.custom_vjp
    def at(params: Values) -> tuple[Evaluation, Array]:
        return _evaluate(marginal, params, rule)

    def forward(params: Values) -> tuple[Any, Any]:
        if not is_traced(params):
            return jax.tree.map(jnp.asarray, _evaluate(marginal, params, rule)), params
        (*_, total), pull, result = _linearised(marginal, params, rule)
        return (result, total), pull

    def backward(saved: Any, cotangents: tuple[Evaluation, Array]) -> Any:
        used = (cotangents[0].value, cotangents[0].unowned, cotangents[1])
        return saved(used) if callable(saved) else _gradient(marginal, saved, rule, used)

    at.defvjp(forward, backward)
    return at(params)
