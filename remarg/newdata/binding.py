"""Binding the model of a prediction, or refusing it with the remedy.

`checked_and_bound` takes a `Scenario` and returns its `BoundModel`. The other functions refuse
scenarios that have no mean to give, and put the errors of a fit in the terms of a prediction.
"""

from dataclasses import replace

from remarg.errors import StructureError
from remarg.frontend.sites import Aspect
from remarg.likelihood.bound import BoundModel, Options, bind
from remarg.newdata import arguments, new_rows
from remarg.newdata.feedback import feedback
from remarg.newdata.scenarios import NAME, Scenario
from remarg.proof.gaps import Gap
from remarg.proof.indices import BadIndex
from remarg.proof.units import Coupled

FILL = "Fill or drop the rows with a missing covariate, and give any outcome that it uses."


def require_one_step(scenario: Scenario) -> None:
    """Refuse a site that earlier outcomes feed, unless they go with the rows and the effects."""
    traced, fed, given = scenario.fitted.traced, feedback(scenario.fitted).laws, scenario.given
    has_own = given is scenario.new or (given and arguments.has_other_rows(given, scenario.new))
    if has_own and not scenario.averaged:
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


def bound(scenario: Scenario) -> BoundModel:
    """Bind a scenario as it stands, with the fitted model's tolerance and rule."""
    options = Options(scenario.effects, scenario.fitted.options.tol, scenario.fitted.options.rule)
    scenario = replace(scenario, gaps=new_rows.masked_gaps(scenario))
    return bind(scenario.call, options, [scenario.name])


def checked_and_bound(scenario: Scenario) -> BoundModel:
    """Bind a scenario whose new rows have their own effects, and are coded as the fitted ones."""
    scenario = new_rows.with_fresh_effects(scenario)
    try:
        part = bound(scenario)
    except BadIndex:
        # A plate may count the ids that it is given, and is then too short for some of them alone.
        if (longer := new_rows.after_old_rows(scenario)) is None:
            raise
        return bound(longer)
    checked = new_rows.coded_as_fitted(scenario)
    return part if checked is scenario else bound(checked)


def explained(error: StructureError, site: str) -> str:
    """Return an error's message, with the remedy for a prediction in place of that for a fit."""
    if isinstance(error, Coupled) and error.site == NAME:
        return (
            f"An element of {site!r} depends on the effects of several subjects, so it has no mean "
            "by subject. For a mean over subjects, such as a poststratified one, predict the site "
            "that has a value for each row, and give `weights` or `by`. For anything else, take "
            "its draws from remarg.nuts."
        )
    if isinstance(error, Gap):
        return f"Site {error.site!r}, {error.where}, is computed from data that hold a NaN. {FILL}"
    return str(error)
