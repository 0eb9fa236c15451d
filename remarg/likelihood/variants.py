"""The likelihoods that are not the marginal one: conditional, complete, plug-in and others.

Each function takes a bound model and checked parameters, and returns one log for each subject.
docs/likelihoods.md defines them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.backend import function
from remarg.backend.devices import on_device
from remarg.backend.hybrid_jit import hybrid_jit
from remarg.errors import AccuracyError, StructureError
from remarg.frontend.sites import COORDINATES, Aspect, Kind, Support
from remarg.integrate.integrand import Integrand
from remarg.integrate.integrator import Integrator
from remarg.ir.pytree import is_traced, record, static
from remarg.ir.types import Values
from remarg.likelihood import effects as posterior
from remarg.likelihood.averages import Average, Moment
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.marginal import Marginal, SubjectSums, evaluate
from remarg.likelihood.projected import settled
from remarg.proof.degree import degrees
from remarg.proof.units import Role

PLUG_IN_POINTS = ("prior_mean", "posterior_mean", "posterior_mode")
# Coordinates at which priors are compared: a real one and a code, with no special values.
_PROBES = ((-0.7, 0), (0.3, 1), (1.1, 2))


def at_values(part: BoundModel, roles: Sequence[Role], names: Sequence[str]) -> SubjectSums:
    """Return each subject's terms as a function of the parameters and of the effects' values."""

    def make() -> SubjectSums:
        table = part.table
        owners = {i: o for i in table.numbers(roles) if (o := table.all_owners(i)).max() >= 0}
        given = part.traced.select(Aspect.VALUE, names)
        return on_device(SubjectSums.of(table, owners, given))

    return part.cached(("values", tuple(roles), tuple(names)), make)


_summed = hybrid_jit(SubjectSums.__call__)


def _attached(part: BoundModel, params: Values) -> np.ndarray:
    """Return the sum of each subject's rows that no effect reaches."""
    sums = part.cached("attached", lambda: SubjectSums.of(part.table, part.table.attached, {}))
    return np.zeros(len(part.subjects)) + np.asarray(_summed(sums, params))


def effect_values(part: BoundModel, effects: Values, sampled: bool) -> dict[str, Any]:
    """Check the values of the effects. Unless `sampled`, an alias may stand for its sample site."""
    aliases, names = part.traced.choices.aliases, list(part.effects)
    if not sampled and isinstance(effects, Mapping):
        shown = {site: alias for alias, site in aliases.items() if site not in effects}
        names = [shown.get(name, name) for name in names]
    return part.values("effects", effects, names, names)


def conditional(part: BoundModel, params: Values, effects: Values, complete: bool = False) -> Array:
    values = effect_values(part, effects, complete)
    roles = [Role.DATA, Role.DENSITY] if complete else [Role.DATA]
    return _summed(at_values(part, roles, list(values)), {**params, **values})


def require_means(part: BoundModel) -> None:
    """Refuse the effects whose mean is not a value that they could be given."""
    for name in part.effects:
        if part.dtype(name).kind != "f" and part.traced.sites[name].family != "Discrete":
            what = (
                "a class label"
                if part.traced.sites[name].support == Support.LABEL
                else "a whole number"
            )
            raise StructureError(
                f"Effect {name!r} is {what}, so its mean cannot be plugged in. Use "
                'at="posterior_mode", or give it numbers with remarg.Discrete(values, probs).'
            )


@record
class PriorMeans:
    """The effects' means, each from the parameters and the means of the effects before it."""

    names: tuple[str, ...] = static()
    means: function.Function

    def __call__(self, params: Values) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name in self.names:
            run = self.means if is_traced(params) else self.means.on_host
            found |= run({**params, **found}, [name])
        return found


def prior_means(part: BoundModel) -> PriorMeans | None:
    """Return the effects' means in closed form, if each law gives one, linear in the others."""
    traced, names = part.traced, tuple(part.traced.named(Kind.EFFECT))
    means, values = traced.select(Aspect.MEAN, names), traced.select(Aspect.VALUE, names)
    degree = degrees(traced.graph, list(values.values()))
    if len(means) < len(names) or any(degree.get(var, 0) > 1 for var in means.values()):
        return None
    return PriorMeans(names, part.function(values, means))


def plug_in_values(part: BoundModel, params: Values, at: str) -> dict[str, Any]:
    if at not in PLUG_IN_POINTS:
        raise StructureError(f"`at` must be one of {PLUG_IN_POINTS}, not {at!r}.")
    if at == "posterior_mode":
        return posterior.modes(part, params)
    require_means(part)
    if at == "posterior_mean":
        means = {name: effect.mean for name, effect in posterior.effects(part, params).items()}
    elif (known := prior_means(part)) is not None:
        means = known(params)
    else:
        numbers = part.table.numbers([Role.VALUE])
        found, _ = Average.of(part, [Role.PRIOR], numbers).settle(params)
        means = {part.table.terms[i].site: found[i, Moment.FIRST] for i in numbers}
    for name, mean in means.items():
        if not np.isfinite(mean).all():
            raise StructureError(
                f"The {at.replace('_', ' ')} of effect {name!r} does not exist. Use "
                'at="posterior_mode", or a prior with a mean, such as remarg.Discrete.'
            )
    return means


def expected_log(part: BoundModel, params: Values) -> np.ndarray:
    table, size = part.table, len(part.subjects)
    numbers = [i for i in table.numbers([Role.DATA]) if table.terms[i].units]
    total = _attached(part, params)
    if numbers:
        means = settled(part, [Role.PRIOR], numbers, params)[1]
        for i in numbers:
            owned = table.owners[i] >= 0
            total += np.bincount(table.owners[i][owned], means[i, Moment.FIRST][owned], size)
    if np.isnan(total).any():
        raise AccuracyError(
            f"The expected log likelihood of {part.subjects.describe(np.isnan(total))} does not "
            "settle as the rule is refined: under this prior it may be minus infinity."
        )
    return total


@record
class _Shared:
    """One unit whose point is every subject's: the first subject's prior, and everyone's data."""

    prior: Integrand
    data: Integrand
    multipliers: Array
    integrators: tuple[Integrator, ...]

    longest_vector = np.inf

    def given(self, params: Values) -> _Shared:
        return replace(self, prior=self.prior.given(params), data=self.data.given(params))

    def log_density(self, points: tuple[Array, ...]) -> Array:
        points = tuple(jnp.broadcast_to(x, (len(x), len(self.multipliers))) for x in points)
        data = jnp.where(self.multipliers > 0, self.data.log_density(points), 0)
        return self.prior.log_density(points)[:1] + jnp.sum(self.multipliers * data)


def _require_one_prior(part: BoundModel, params: Values) -> None:
    """Compare the subjects' priors, and the values that their coordinates give, at a few points."""
    table = part.table
    factors = table.grouping.factors
    if table.chain:
        raise StructureError("A shared effect is not defined for the states of a chain.")
    whole = all(found.count == len(part.subjects) for found in table.units.values())
    if len(factors) != 1 or not whole:
        raise StructureError("A shared effect needs every subject to have the same set of effects.")
    numbers = table.numbers([Role.PRIOR, Role.VALUE])
    marks = {key: var for key, var in part.traced.vars.items() if key[0] in COORDINATES}
    arrays = part.function(marks, {i: table.terms[i].var for i in numbers})
    for real, code in _PROBES:
        point = {key: np.array(real if key[0] == Aspect.REAL else code) for key in marks}
        for i, array in arrays.on_host({**params, **point}).items():
            owner = table.owners[i]
            rows = array[owner >= 0][np.argsort(owner[owner >= 0], kind="stable")]
            rows = rows.reshape(len(part.subjects), -1)
            if not np.allclose(rows, rows[:1], rtol=1e-12, atol=0, equal_nan=True):
                raise StructureError(
                    f"The subjects' priors for {table.terms[i].site!r} differ, so there is no one "
                    "effect for them to share."
                )


def shared(part: BoundModel, params: Values) -> float:
    _require_one_prior(part, params)

    def make() -> Marginal:
        plan, numbers = part.integrals.plan(part.table), part.table.numbers
        integrators = tuple(replace(integrator, size=1) for integrator in plan.integrators)
        pieces = plan.integrand(numbers([Role.PRIOR])), plan.integrand(numbers([Role.DATA]))
        integrand: Any = _Shared(*pieces, multipliers, integrators)
        return Marginal(integrand, np.ones(1), None, part.integrals.unowned)

    multipliers = part.subjects.multipliers
    marginal = part.cached("shared", make)
    result, total = evaluate(marginal, params, part.integrals.verified(marginal.integrators))
    if not result.ok[0]:
        raise AccuracyError("The integral over one shared effect did not reach its tolerance.")
    return float(total) + float(multipliers @ _attached(part, params))
