"""The effects given the data.

For a bound model and its parameters, `modes` returns each effect's mode, and `effects` its whole
summary. Moments are taken about the mode, so that a small sd does not cancel against a large mean.
"""

from dataclasses import dataclass

import numpy as np

from remarg.frontend.sites import Aspect
from remarg.ir.types import Values
from remarg.likelihood.averages import Average, Moment
from remarg.likelihood.bound import BoundModel
from remarg.proof.units import JOINT, Role

# A count has no last value. Its range starts this far past its mode, and grows until it is ample.
_SPARE_COUNTS, _GROWTH = 16, 4
_MOST_BEYOND = 1e-3  # of a count's law, under a tolerance as wide as that of a large crossed design


@dataclass(frozen=True)
class Effect:
    """The law of one site given the data and the parameters, in the site's own shape and scale.

    Attributes
    ----------
    mean, sd
        NaN where the moment does not exist.
    mode
        Of a discrete site, its likeliest value. Of a continuous one, the mode on the
        unconstrained scale, mapped back, given the likeliest discrete values. Of a chain, the
        likeliest path, given the modes of any effects outside it.
    probs
        Of a discrete site, the probability of each value in its support, on a last axis that
        starts at the least value. Otherwise None.
    """

    mean: np.ndarray
    sd: np.ndarray
    mode: np.ndarray
    probs: np.ndarray | None = None


def _average(part: BoundModel) -> Average:
    terms, sites = part.table.terms, part.traced.sites
    codes = [i for i in part.table.numbers([Role.CODE]) if sites[terms[i].site].is_discrete]
    return Average.of(part, JOINT, part.table.numbers([Role.VALUE]) + codes)


def modes(part: BoundModel, params: Values) -> dict[str, np.ndarray]:
    if not part.effects:
        return {}
    found = _average(part).at_mode(params)
    return {part.table.terms[i].site: found[i] for i in part.table.numbers([Role.VALUE])}


def effects(part: BoundModel, params: Values) -> dict[str, Effect]:
    if not part.effects:
        return {}
    average, terms = _average(part), part.table.terms
    mode = average.at_mode(params)
    values = {terms[i].site: i for i in mode if terms[i].role == Role.VALUE}
    codes = {terms[i].site: i for i in mode if terms[i].role == Role.CODE}
    origin = {i: mode[i].astype(float) for i in values.values()}
    classes = {}
    for name, i in codes.items():
        states = part.traced.known(Aspect.STATES, name)
        classes[i] = (
            int(states)
            if states is not None
            else 1 << int(mode[i].max() + _SPARE_COUNTS).bit_length()
        )
    while True:
        means, _ = average.settle(params, origin, tuple(classes.items()))
        least = 1 - min(average.tol, _MOST_BEYOND)
        short = [i for i in classes if np.nanmin(means[i, Moment.FIRST].sum(axis=-1)) < least]
        if not short:
            break
        classes.update({i: _GROWTH * classes[i] for i in short})
    found = {}
    for name, i in values.items():
        probs = means[codes[name], Moment.FIRST] if name in codes else None
        sd = np.sqrt(np.maximum(means[i, Moment.SECOND] - means[i, Moment.FIRST] ** 2, 0))
        is_path = name in part.chain_sites
        likeliest = mode[i] if probs is None or is_path else _likeliest(part, params, name, probs)
        found[name] = Effect(
            np.asarray(origin[i] + means[i, Moment.FIRST]), np.asarray(sd), likeliest, probs
        )
    return found


def _likeliest(part: BoundModel, params: Values, name: str, probs: np.ndarray) -> np.ndarray:
    """Return the value of each element's likeliest code, whatever the other effects are."""
    variables = part.traced.vars
    value = part.function(
        {"code": variables[Aspect.CODE, name]}, {name: variables[Aspect.VALUE, name]}
    )
    return np.array(value.on_host({**params, "code": probs.argmax(axis=-1)})[name])
