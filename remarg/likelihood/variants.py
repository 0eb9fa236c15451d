"""The likelihoods that are not the marginal one: conditional, complete, plug-in and others."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.errors import AccuracyError, StructureError
from remarg.likelihood import effects as posterior
from remarg.likelihood.averages import Average
from remarg.likelihood.marginal import Marginal, Unreached, evaluate
from remarg.likelihood.part import Part
from remarg.likelihood.projected import settled
from remarg.model.integrand import Integrand
from remarg.model.summation import Summation
from remarg.program import function
from remarg.program.pytree import is_traced, record, static
from remarg.program.steered import steered
from remarg.structure.degree import degrees

PLUG_IN_POINTS = ("prior_mean", "posterior_mean", "posterior_mode")
Params = Mapping[str, Any]


@record
class AtValues:
    """Some terms as a function of the parameters and of the effects' values, summed by subject."""

    terms: function.Function
    summations: dict[int, Summation]
    unreached: Unreached

    @classmethod
    def of(cls, part: Part, roles: Sequence[str], names: Sequence[str]) -> "AtValues":
        def make() -> AtValues:
            proved, size = part.proved, part.unreached.size
            numbers = [i for i in proved.numbers(roles) if proved.terms[i].units]
            outputs = {i: proved.terms[i].var for i in numbers}
            inputs = {**proved.inputs, **part.traced.select("value", names)}
            terms = function.extract(part.traced.graph, inputs, outputs, inputs.values())
            summations = {i: Summation.of(proved.owners[i], size) for i in numbers}
            return function.on_device(cls(terms, summations, part.unreached))

        return part.cached(("values", tuple(roles), tuple(names)), make)

    def __call__(self, values: Params) -> tuple[Array, dict[str, Array]]:
        terms, (attached, loose) = self.terms(values), self.unreached(values)
        reached = sum(summation(terms[i]) for i, summation in self.summations.items())
        return jnp.zeros(self.unreached.size) + reached + attached, loose


_at_values = steered(AtValues.__call__)


def effect_values(part: Part, effects: Params, sampled: bool) -> dict[str, Any]:
    """Check the values of the effects. Unless `sampled`, an alias may stand for its sample site."""
    aliases, names = part.traced.choices.aliases, list(part.proved.units)
    if not sampled and isinstance(effects, Mapping):
        shown = {site: alias for alias, site in aliases.items() if site not in effects}
        names = [shown.get(name, name) for name in names]
    return part.values("effects", effects, names, names)


def conditional(part: Part, params: Params, effects: Params, complete: bool = False) -> Array:
    values = effect_values(part, effects, complete)
    roles = ["data", "density"] if complete else ["data"]
    return _at_values(AtValues.of(part, roles, list(values)), {**params, **values})[0]


def require_means(part: Part) -> None:
    """Refuse the effects whose mean is not a value that they could be given."""
    for name in part.proved.units:
        if part.dtype(name).kind != "f" and part.traced.sites[name].family != "Discrete":
            what = (
                "a class label" if part.traced.sites[name].support == "label" else "a whole number"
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

    def __call__(self, params: Params) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name in self.names:
            run = self.means if is_traced(params) else self.means.on_host
            found |= run({**params, **found}, [name])
        return found


def prior_means(part: Part) -> PriorMeans | None:
    """Return the effects' means in closed form, if each law gives one, linear in the others."""
    traced, names = part.traced, tuple(part.traced.named("effect"))
    means, values = traced.select("mean", names), traced.select("value", names)
    degree = degrees(traced.graph, list(values.values()))
    if len(means) < len(names) or any(degree.get(var, 0) > 1 for var in means.values()):
        return None
    return PriorMeans(names, part.function(values, means))


def plug_in_values(part: Part, params: Params, at: str) -> dict[str, Any]:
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
        numbers = part.proved.numbers(["value"])
        found, _ = Average.of(part, ["prior"], numbers).settle(params)
        means = {part.proved.terms[i].site: found[i, 1] for i in numbers}
    for name, mean in means.items():
        if not np.isfinite(mean).all():
            raise StructureError(
                f"The {at.replace('_', ' ')} of effect {name!r} does not exist. Use "
                'at="posterior_mode", or a prior with a mean, such as remarg.Discrete.'
            )
    return means


def expected_log(part: Part, params: Params) -> np.ndarray:
    proved, size = part.proved, part.unreached.size
    numbers = [i for i in proved.numbers(["data"]) if proved.terms[i].units]
    total = np.zeros(size) + np.asarray(_unreached(part.unreached, params)[0])
    if numbers:
        means = settled(part, ["prior"], numbers, params)[1]
        for i in numbers:
            owned = proved.owners[i] >= 0
            total += np.bincount(proved.owners[i][owned], means[i, 1][owned], size)
    if np.isnan(total).any():
        raise AccuracyError(
            f"The expected log likelihood of {part.subjects.describe(np.isnan(total))} does not "
            "settle as the rule is refined: under this prior it may be minus infinity."
        )
    return total


_unreached = steered(Unreached.__call__)


@record
class _Shared:
    """One unit whose point is every subject's: the first subject's prior, and everyone's data."""

    prior: Integrand
    data: Integrand
    multipliers: Array
    stages: tuple[Any, ...]

    bulk = np.inf

    def given(self, params: Params) -> "_Shared":
        return replace(self, prior=self.prior.given(params), data=self.data.given(params))

    def log_density(self, points: tuple[Array, ...]) -> Array:
        points = tuple(jnp.broadcast_to(x, (len(x), len(self.multipliers))) for x in points)
        data = jnp.where(self.multipliers > 0, self.data.log_density(points), 0)
        return self.prior.log_density(points)[:1] + jnp.sum(self.multipliers * data)


def _require_one_prior(part: Part, params: Params) -> None:
    """Compare the subjects' priors, and the values that their coordinates give, at a few points."""
    proved = part.proved
    factors = proved.grouping.factors
    whole = all(found.count == len(part.subjects) for found in proved.units.values())
    if len(factors) != 1 or not whole:
        raise StructureError("A shared effect needs every subject to have the same set of effects.")
    numbers = proved.numbers(["prior", "value"])
    marks = {key: var for key, var in part.traced.vars.items() if key[0] in ("real", "code")}
    arrays = part.function(marks, {i: proved.terms[i].var for i in numbers})
    for real, code in ((-0.7, 0), (0.3, 1), (1.1, 2)):
        point = {key: np.array(real if key[0] == "real" else code) for key in marks}
        for i, array in arrays.on_host({**params, **point}).items():
            owner = proved.owners[i]
            rows = array[owner >= 0][np.argsort(owner[owner >= 0], kind="stable")]
            rows = rows.reshape(len(part.subjects), -1)
            if not np.allclose(rows, rows[:1], rtol=1e-12, atol=0, equal_nan=True):
                raise StructureError(
                    f"The subjects' priors for {proved.terms[i].site!r} differ, so there is no one "
                    "effect for them to share."
                )


def shared(part: Part, params: Params) -> float:
    _require_one_prior(part, params)

    def make() -> Marginal:
        layout, numbers = part.layout(), part.proved.numbers
        stages = tuple(replace(stage, size=1) for stage in layout.stages)
        pieces = layout.integrand(numbers(["prior"])), layout.integrand(numbers(["data"]))
        integrand: Any = _Shared(*pieces, part.marginal.multipliers, stages)
        return Marginal(integrand, replace(part.unreached, attached={}), jnp.ones(1))

    result, total = evaluate(part.cached("shared", make), params, part.effort)
    if not result.ok[0]:
        raise AccuracyError("The integral over one shared effect did not reach its tolerance.")
    attached = np.asarray(_unreached(part.unreached, params)[0])
    return float(total) + float(np.sum(np.asarray(part.marginal.multipliers) * attached))
