"""The record of a chain: effects that are ordered in steps, of which each term reads only a few.

`find_chain.py` proves one from a table of terms, and the integrators of chains read it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from remarg.ir.graph import Var
from remarg.proof.units import Role, Term

_OWN_DENSITIES = (Role.PRIOR, Role.PEAK, Role.DENSITY)


class Transition(NamedTuple):
    """The law of a continuous site given the steps before: `location` + `scale` * a normal.

    Attributes
    ----------
    value
        The variable that has this law: the site's value or, of a lognormal site, its log.
    state
        That value or, if the site is the innovation of a recursion, the result of the recursion.
    recursion
        In the second case, the state as a function of the one before and of the value.
    """

    location: Var
    scale: Var
    value: Var
    state: Var
    recursion: Var | None

    @property
    def arrays(self) -> list[Var]:
        """The variables that may read earlier states."""
        return [self.location, self.scale, *filter(None, [self.recursion])]


@dataclass(frozen=True)
class Chain:
    """Some sites of the innermost factor, as one chain for each of its units.

    Attributes
    ----------
    sites
        The steps of each site: one for each index of its first axis in a scan, and otherwise one.
    transitions, width
        If the states are continuous: their laws by site, and the most that one step has.
    steps, lags
        For each term that reads a state: the last step that each element reads, or -1, and the
        most steps that any reaches back from there.
    last
        For each unit, the last step that the data tell of, or -1. Later ones integrate to one.
    forgetful
        Whether the laws of those later steps keep to the same lags. They do not if the model holds
        a state through its padding, as in ``jnp.where(present, new, old)``.
    """

    sites: Mapping[str, range]
    transitions: Mapping[str, Transition]
    width: int
    steps: Mapping[int, np.ndarray]
    lags: Mapping[int, int]
    last: np.ndarray
    forgetful: bool

    @property
    def length(self) -> int:
        return max(steps.stop for steps in self.sites.values())

    @property
    def order(self) -> int:
        """How many earlier steps a term may read."""
        return max([1, *self.lags.values()])


def is_own_density(term: Term, sites: Mapping[str, range]) -> bool:
    """Tell whether a term is the law of one of a chain's sites."""
    return term.site in sites and term.role in _OWN_DENSITIES
