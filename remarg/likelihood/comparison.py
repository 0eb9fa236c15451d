"""What a likelihood-ratio test must know of a model, beside its maximum.

Each function takes a bound model, and gives a summary that two models can be compared by.
"""

import numpy as np

from remarg.frontend.sites import Aspect, Kind
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.covariance import effect_coordinates

_UNMOVED = 1e-4  # of a row's log density by one sd of an effect; users write 1e-6 for an sd of 0


def discrete_states(part: BoundModel) -> int:
    """Count the states of a unit's discrete effects, over all grouping factors."""
    discrete = [name for name in part.named(Kind.EFFECT) if part.sites[name].is_discrete]
    return sum(int(part.traced.known(Aspect.STATES, name) or 1) for name in discrete)


def active_effects(part: BoundModel) -> int:
    """Count a unit's continuous effects that move the data: not one whose sd is fixed at 0."""
    traced, terms = part.traced, {i: part.table.terms[i].var for i in part.rows.owners}
    point = traced.at_generic_point(effect_coordinates(part, part.effects))
    before, count = traced.at_generic_point(terms), 0
    for step in part.table.unit_steps(part.effects):
        after = traced.at_generic_point(terms, given={key: point[key] + step[key] for key in point})
        count += not all(np.allclose(after[i], before[i], _UNMOVED, _UNMOVED, True) for i in terms)
    return count


def outcome_moments(part: BoundModel) -> np.ndarray:
    """Return the number, sum and sum of squares of the outcomes that count; NaN if unknown."""
    sums, rows = np.zeros(3), part.rows
    for i, site in rows.sites.items():
        values, owner = part.traced.known(Aspect.VALUE, site), rows.owners[i]
        if part.sites[site].kind != Kind.OBSERVED or values is None or values.shape != owner.shape:
            return np.full(3, np.nan)
        # An unowned row has the owner -1, and counts once unless another part counts it.
        times = np.append(part.subjects.multipliers, site not in part.repeated)[owner]
        times = times * rows.counted[i]
        sums += [np.sum(times * np.where(times > 0, values, 0.0) ** k) for k in range(3)]
    return sums
