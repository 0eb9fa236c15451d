"""A quantity to predict, ready to be averaged over the effects.

An `Estimand` takes a bound model, a site and new arguments. As functions of the parameters, it
gives the site's mean over the effects, its draws, and its value at the effects' prior mean.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from remarg.errors import AccuracyError, StructureError
from remarg.frontend.call import Call, unknown_site
from remarg.frontend.sites import Aspect, Kind
from remarg.likelihood import variants
from remarg.likelihood.bound import BoundModel, Options, bind
from remarg.likelihood.effect_sampler import EffectSampler
from remarg.likelihood.projected import settled
from remarg.newdata import arguments, new_rows
from remarg.newdata.feedback import feedback
from remarg.newdata.histories import shared_effects
from remarg.newdata.scenarios import NAME, TRIALS, Scenario
from remarg.proof.gaps import Gap, position
from remarg.proof.indices import BadIndex
from remarg.proof.units import JOINT, Coupled, Role

_FILL = "Fill or drop the rows with a missing covariate, and give any outcome that it uses."
# The effects are drawn several times for each draw of the parameters, for less noisy limits.
# These bound the terms evaluated, so that it costs less than compiling does, and the repeats.
_SPARE_WORK, _MOST_REPEATS = 30_000_000, 20

Params: TypeAlias = Mapping[str, np.ndarray]


def _checked_site(fitted: BoundModel, site: str) -> str:
    """Return the site to predict: for the result of an `obs_mask`, its observed part."""
    sites, choices = fitted.sites, fitted.traced.choices
    if not isinstance(site, str) or site not in sites or sites[site].kind == Kind.FACTOR:
        raise unknown_site(site, [name for name in sites if sites[name].kind != Kind.FACTOR])
    seen, latent = choices.completions.get(site, (site, None))
    return seen if latent in choices.missing else site


def _checked_times(times: ArrayLike, family: str) -> np.ndarray:
    if family != "EventTime":
        raise StructureError(f"`times` is for a site that is an EventTime, not {family or 'this'}.")
    array = np.atleast_1d(times)
    numbers = array.ndim == 1 and array.size and array.dtype.kind in "iuf"
    if not (numbers and np.all((array >= 0) & (array < np.inf))):
        raise StructureError(f"`times` must be a list of finite times from 0 on, not {times!r}.")
    return array.astype(float)


def _require_one_step(scenario: Scenario) -> None:
    """Refuse a site that earlier outcomes feed, unless they go with the rows and the effects."""
    traced, fed, given = scenario.fitted.traced, feedback(scenario.fitted).laws, scenario.given
    if given is scenario.new or (given and arguments.has_other_rows(given, scenario.new)):
        return
    for name in (scenario.site, *scenario.fitted.effects):
        for source in fed.get(name, ()):
            # An outcome that no effect reaches is held, like any other covariate.
            if source == scenario.site or traced.varies(Aspect.DATA, source):
                raise StructureError(
                    f"Site {scenario.site!r} depends on the observations of {source!r}, as through "
                    "a lag, and they would differ under other effects or arguments. Average the "
                    "draws of remarg.simulate instead or, to hold them as a covariate, pass them "
                    "as an argument of their own."
                )


def _bound(scenario: Scenario) -> BoundModel:
    options = Options(scenario.effects, scenario.fitted.options.tol, scenario.fitted.options.rule)
    scenario = replace(scenario, gaps=new_rows.masked_gaps(scenario))
    return bind(scenario.call, options, [scenario.name])


def _checked_and_bound(scenario: Scenario) -> BoundModel:
    scenario = new_rows.with_fresh_effects(scenario)
    try:
        part = _bound(scenario)
    except BadIndex:
        # A plate may count the ids that it is given, and is then too short for some of them alone.
        if (longer := new_rows.after_old_rows(scenario)) is None:
            raise
        return _bound(longer)
    checked = new_rows.coded_as_fitted(scenario)
    return part if checked is scenario else _bound(checked)


def _explained(error: StructureError, site: str) -> str:
    """Return an error's message, with the remedy for a prediction in place of that for a fit."""
    if isinstance(error, Coupled) and error.site == NAME:
        return (
            f"An element of {site!r} depends on the effects of several subjects, so it has no mean "
            "by subject. Take its draws from remarg.nuts or remarg.simulate."
        )
    if isinstance(error, Gap):
        return f"Site {error.site!r}, {error.where}, is computed from data that hold a NaN. {_FILL}"
    return str(error)


class Estimand:
    """One site under new arguments, with the effects given some data or else from their prior.

    Parameters
    ----------
    new
        The call on the rows to predict.
    given
        The call whose observations the effects are conditioned on, or None for the population.
    times
        For an `EventTime`, the times of its survival curve.

    Attributes
    ----------
    shape, row_shape
        The quantity's shape, with and without its last axis of times or classes, if it has one.
    classes
        Whether that axis holds the probability of each class.
    trials
        For a binomial outcome, the number of trials in each row.
    shared
        The effects of a history that are also conditioned on the fitted data.
    owners
        The subject whose effects reach each element, or -1.
    """

    def __init__(
        self,
        fitted: BoundModel,
        site: str,
        new: Call,
        given: Call | None,
        times: ArrayLike | None = None,
    ) -> None:
        self.site = site = _checked_site(fitted, site)
        family = fitted.sites[site].family
        self.times = None if times is None else _checked_times(times, family)
        scenario = Scenario(fitted, site, new, given, self.times)
        _require_one_step(scenario)
        try:
            if given is not None and given is not fitted.working_call:
                scenario = replace(scenario, shared=shared_effects(fitted, given))
            self._part = _checked_and_bound(scenario)
        except StructureError as error:
            advice = arguments.left_behind(scenario.base, new)
            raise StructureError(f"{_explained(error, site)} {advice}".strip()) from error
        self._scenario = cast(Scenario, self._part.call.model)
        self.classes, self.shared = scenario.classes, scenario.shared
        (self._term,) = self._part.table.numbers([Role.TARGET])
        self.shape = self._part.sites[NAME].shape
        self.row_shape = self.shape[:-1] if self.classes or times is not None else self.shape
        self.trials = self._part.observations(TRIALS)
        self.owners = self._part.table.owners[self._term]
        self._roles = [Role.PRIOR] if given is None else JOINT

    def _inputs(self, params: Params, leading: int = 0) -> Params:
        """Return those of the fitted model's inputs that this model takes.

        The values have so many `leading` axes of draws.
        """
        lead = np.shape(next(iter(params.values()), 0))[:leading]
        missing = {
            name: np.broadcast_to(value, (*lead, *value.shape))
            for name, value in self._part.inputs({}).items()
            if name in self._scenario.outcomes
        }
        params = {**params, **missing}
        for name, var in self._part.table.inputs.items():
            shape = self._part.traced.graph.shapes[var]
            if name not in params or np.shape(params[name])[leading:] != shape:
                raise StructureError(
                    f"Site {name!r} differs between the fitted and the new arguments. Give every "
                    "outcome in a `history`, and make the parameters' shapes independent of the "
                    "rows, by passing their sizes as arguments."
                )
        return {name: params[name] for name in self._part.table.inputs}

    def mean(self, typical: Params, *extreme: Params) -> Callable[[Params], np.ndarray]:
        """Return the mean over the effects as a function, on a rule fit for the parameters.

        With `extreme` ones it is meant for many draws, and is accurate to a part in 10,000.
        """
        part, term, point = self._part, self._term, self._inputs(typical)
        if not part.table.terms[term].units:
            value = part.function({}, {NAME: part.table.terms[term].var})
            self._require_numbers(value.on_host(point)[NAME])
            return lambda params: self._with_gaps(value.on_host(self._inputs(params))[NAME])
        average, means, rule = settled(part, self._roles, [term], point)
        if not np.isfinite(means[term, 1]).all():
            self._require_numbers(average.at_mode(point)[term])
            raise AccuracyError(
                f"The mean of {self.site!r} over the effects does not settle as the rule is "
                "refined. It may not exist under their prior, or the site may jump; for the chance "
                "of passing a threshold, use remarg.simulate or the draws of remarg.nuts."
            )
        if extreme:
            rule = average.quickest([self._inputs(params) for params in (typical, *extreme)])

        def at(params: Params) -> np.ndarray:
            found = means if params is typical else average.once(self._inputs(params), rule)
            return self._with_gaps(found[term, 1])

        return at

    def draw(self, draws: Params, count: int, seed: int) -> np.ndarray:
        """Return the quantity at one or more draws of the effects for each of the parameters."""
        key = (Aspect.VALUE, NAME)
        sampler = EffectSampler(self._part, [key], likelihood=False)
        repeats = int(np.clip(_SPARE_WORK // (count * sampler.work), 1, _MOST_REPEATS))
        inputs = {name: np.repeat(a, repeats, axis=0) for name, a in self._inputs(draws, 1).items()}
        return self._with_gaps(sampler(inputs, count * repeats, seed).arrays[key])

    def at_prior_mean(self, params: Params) -> np.ndarray:
        """Return the quantity at the effects' prior mean, or raise `StructureError` if none."""
        part, inputs = self._part, self._inputs(params)
        effects = part.traced.select(Aspect.VALUE, part.effects)
        value = part.function(effects, part.traced.select(Aspect.VALUE, [NAME]))
        means = variants.plug_in_values(part, inputs, "prior_mean")
        return value.on_host({**inputs, **means})[NAME]

    def row_weights(self) -> np.ndarray:
        """Return how many observed rows each row stands for; 1 unless they are the fitted rows."""
        fitted, shape = self._scenario.fitted, self.row_shape
        whole = fitted.sites[self.site].shape
        padded = (1,) * (len(whole) - len(shape)) + shape
        fits = all(n in (1, m) for n, m in zip(padded, whole, strict=False))
        if len(padded) != len(whole) or not fits:
            return np.ones(shape)
        weights = self._people(fitted, whole) * ~fitted.masked(self.site)
        # In a wide table, one mean may serve all of a subject's columns.
        shared = tuple(axis for axis, size in enumerate(padded) if size == 1)
        return weights.sum(axis=shared).reshape(shape)

    def _people(self, fitted: BoundModel, shape: tuple[int, ...]) -> np.ndarray:
        """Return how many people each of the site's fitted rows stands for."""
        # A site that no effect reaches has the subjects of an outcome of its shape.
        rows = fitted.rows
        owners = [rows.of_site(name, shape) for name in (self.site, *rows.sites.values())]
        if len(self._part.subjects) == len(fitted.subjects) and self.shape[: len(shape)] == shape:
            owners.insert(1, self.owners.reshape(*shape, -1).max(axis=-1))
        for owner in owners:
            if owner is not None and owner.max() >= 0:
                return np.append(fitted.subjects.multipliers, 1)[owner]
        return np.ones(shape)

    def _with_gaps(self, values: np.ndarray) -> np.ndarray:
        """Put NaN in the masked rows that lack a covariate."""
        return np.where(self._scenario.gaps, np.nan, values)

    def _require_numbers(self, values: np.ndarray) -> None:
        if (bad := np.isnan(values)).any():
            where = position(int(bad.argmax()), bad.shape)
            raise StructureError(f"Site {self.site!r} is NaN at {where}. {_FILL}")
