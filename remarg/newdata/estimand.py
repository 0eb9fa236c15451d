"""A quantity to predict, ready to be averaged over the effects."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from remarg.errors import AccuracyError, StructureError
from remarg.frontend.call import Call, unknown_site
from remarg.frontend.sites import Aspect, Kind
from remarg.likelihood.bound import BoundModel, Options, bind
from remarg.likelihood.projected import settled
from remarg.newdata import arguments, new_rows
from remarg.newdata.feedback import feedback
from remarg.newdata.histories import shared_effects
from remarg.newdata.scenarios import NAME, TRIALS, Scenario
from remarg.proof.gaps import Gap, position
from remarg.proof.indices import BadIndex
from remarg.proof.units import JOINT, Coupled, Role

_FILL = "Fill or drop the rows with a missing covariate, and give any outcome that it uses."
Params = Mapping[str, Any]


def _checked_site(fitted: BoundModel, site: Any) -> str:
    sites, choices = fitted.traced.sites, fitted.traced.choices
    if not isinstance(site, str) or site not in sites or sites[site].kind == Kind.FACTOR:
        raise unknown_site(site, [name for name in sites if sites[name].kind != Kind.FACTOR])
    seen, latent = choices.completions.get(site, (site, None))
    return seen if latent in choices.missing else site


def _checked_times(times: Any, family: str) -> np.ndarray:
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
    for name in (scenario.site, *scenario.fitted.table.units):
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
    options = scenario.fitted.options
    scenario = replace(scenario, gaps=new_rows.masked_gaps(scenario))
    return bind(scenario.call, Options(scenario.effects, options.tol, options.rule), [NAME])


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


def _reworded(error: StructureError, site: str) -> str:
    """Return an error's message in the terms of the user's own model."""
    if isinstance(error, Coupled) and error.site == NAME:
        return (
            f"An element of {site!r} depends on the effects of several subjects, so it has no mean "
            "by subject. Take its draws from remarg.nuts or remarg.simulate."
        )
    message = str(error)
    if isinstance(error, Gap):
        message = (
            f"Site {error.site!r}, {error.where}, is computed from data that hold a NaN. {_FILL}"
        )
    return message.replace(repr(NAME), repr(site))


class Estimand:
    """One site under new arguments, with the effects given some data or else from their prior.

    Parameters
    ----------
    given
        The call whose observations the effects are conditioned on, or None for the population.
    """

    def __init__(
        self, fitted: BoundModel, site: str, new: Call, given: Call | None, times: Any = None
    ) -> None:
        self.site = site = _checked_site(fitted, site)
        family = fitted.traced.sites[site].family
        self.times = None if times is None else _checked_times(times, family)
        scenario = Scenario(fitted, site, new, given, self.times)
        _require_one_step(scenario)
        try:
            if given is not None and given is not fitted.traced.call:
                scenario = replace(scenario, shared=shared_effects(fitted, given))
            self.part = _checked_and_bound(scenario)
        except StructureError as error:
            advice = arguments.left_behind(given or fitted.traced.call, new)
            raise StructureError(f"{_reworded(error, site)} {advice}".strip()) from error
        self.scenario = cast(Scenario, self.part.call.model)
        self.classes = scenario.classes
        (self.term,) = self.part.table.numbers([Role.TARGET])
        self.shape = self.part.traced.sites[NAME].shape
        self.trials = self.part.traced.known(Aspect.VALUE, TRIALS)
        self._roles = [Role.PRIOR] if given is None else JOINT

    def inputs(self, params: Params, leading: int = 0) -> dict[str, Any]:
        """Return those of the fitted model's inputs that this model takes."""
        lead = np.shape(next(iter(params.values()), 0))[:leading]
        missing = {
            name: np.broadcast_to(value, (*lead, *value.shape))
            for name, value in self.part.inputs({}).items()
            if name in self.scenario.outcomes
        }
        params = {**params, **missing}
        for name, var in self.part.table.inputs.items():
            shape = self.part.traced.graph.shapes[var]
            if name not in params or np.shape(params[name])[leading:] != shape:
                raise StructureError(
                    f"Site {name!r} differs between the fitted and the new arguments. Give every "
                    "outcome in a `history`, and make the parameters' shapes independent of the "
                    "rows, by passing their sizes as arguments."
                )
        return {name: params[name] for name in self.part.table.inputs}

    def mean(self, typical: Params, *extreme: Params) -> Callable[[Params], np.ndarray]:
        """Return the mean over the effects as a function, on a rule fit for the parameters.

        With `extreme` ones it is meant for many draws, and is accurate to a part in 10,000.
        """
        part, term, point = self.part, self.term, self.inputs(typical)
        if not part.table.terms[term].units:
            value = part.function({}, {NAME: part.table.terms[term].var})
            self._require_numbers(value.on_host(point)[NAME])
            return lambda params: self.gapped(value.on_host(self.inputs(params))[NAME])
        average, means, rule = settled(part, self._roles, [term], point)
        if not np.isfinite(means[term, 1]).all():
            self._require_numbers(average.at_mode(point)[term])
            raise AccuracyError(
                f"The mean of {self.site!r} over the effects does not settle as the rule is "
                "refined. It may not exist under their prior, or the site may jump; for the chance "
                "of passing a threshold, use remarg.simulate or the draws of remarg.nuts."
            )
        if extreme:
            rule = average.quickest([self.inputs(params) for params in (typical, *extreme)])

        def at(params: Params) -> np.ndarray:
            found = means if params is typical else average.once(self.inputs(params), rule)
            return self.gapped(found[term, 1])

        return at

    def gapped(self, values: np.ndarray) -> np.ndarray:
        """Put NaN in the masked rows that lack a covariate."""
        return np.where(self.scenario.gaps, np.nan, values)

    def _require_numbers(self, values: np.ndarray) -> None:
        if (bad := np.isnan(values)).any():
            where = position(int(bad.argmax()), bad.shape)
            raise StructureError(f"Site {self.site!r} is NaN at {where}. {_FILL}")
