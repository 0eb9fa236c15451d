"""Which effects the new subjects in a history have in common with the fitted ones.

`shared_effects` takes a bound model and a call on new subjects' rows, and returns the names of the
effects that keep their fitted law, such as those of items.
"""

import numpy as np

from remarg.errors import StructureError
from remarg.frontend.call import Call
from remarg.frontend.sites import Kind
from remarg.likelihood.bound import BoundModel, Options, bind
from remarg.proof.grouping import Factor, is_within
from remarg.proof.units import Role
from remarg.terms.table import TermTable


def _levels_used(table: TermTable, site: str) -> np.ndarray:
    """Return the units of an effect that have observed rows."""
    observed = [term for term in table.terms if term.role == Role.DATA]
    units = [term.units[site] for term in observed if site in term.units]
    found = np.unique(np.concatenate([np.zeros(0, int), *map(np.ravel, units)]))
    return found[found >= 0]


def _new_factor(fitted: BoundModel, history: Call, factors: list[Factor]) -> Factor:
    """Tell which of some crossed factors a history brings new levels of."""
    options, units = fitted.options, fitted.table.units
    other = bind(history, Options(options.effects, options.tol, options.rule)).table
    found = {next(iter(factor.sites)): factor for factor in factors}
    used = {site: _levels_used(other, site) for site in found}
    found = {site: factor for site, factor in found.items() if len(used[site])}
    # Signs of new levels, the surest first. Each narrows the choice, unless no factor shows it.
    signs = (
        lambda used, size: used[-1] >= size,  # it has codes that the fit has not
        lambda used, size: used[-1] == len(used) - 1,  # they run from 0 without a gap
        lambda used, size: len(used) != size,  # they are not just all the fitted levels
        lambda used, size: len(used) == 1,
    )
    for sign in signs:
        found = {s: f for s, f in found.items() if sign(used[s], units[s].count)} or found
    for factor in found.values():
        if all(is_within(inner, factor) for inner in found.values()):
            return factor
    raise StructureError(
        f"The effects {list(found)} are crossed, and the `history` does not tell which has the "
        "new subjects. Number them after the fitted ones, so that only the other codes are known."
    )


def shared_effects(fitted: BoundModel, history: Call) -> frozenset[str]:
    """Return the effects that are not the new subjects' own: those of items, or of a spline."""
    grouping = fitted.table.grouping
    own = [factor for factor in grouping.factors if factor.size > 1] or grouping.factors
    if grouping.crossed:
        new = _new_factor(fitted, history, own)
        own = [factor for factor in own if is_within(factor, new)]
    plates = {plate for factor in own for plate in factor.plates}
    for name in fitted.named(Kind.PARAMETER):
        inside = plates.intersection(fitted.sites[name].plates.values())
        if inside and name not in fitted.optional:
            raise StructureError(
                f"Site {name!r} has an entry for each {inside.pop()!r} but is not integrated out, "
                "so new subjects have no value for it. Name it as an effect too."
            )
    return frozenset(fitted.effects) - {name for factor in own for name in factor.sites}
