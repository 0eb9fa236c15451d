"""The proof that some effects form a chain.

The effects of a scan, or of a Python loop, are numbered by step, and the steps are followed through
the program to every term. `with_chain` takes a table of terms. It returns the table with its
`Chain` or, if a scan's states are not one that can be integrated, with the reason.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from math import exp, log

import numpy as np

from remarg.frontend.sites import Aspect
from remarg.frontend.states import loops
from remarg.ir.graph import Var
from remarg.proof.degree import degrees
from remarg.proof.spans import Span
from remarg.proof.steps import StepWalk
from remarg.proof.units import JOINT, Role
from remarg.proof.unreached_rows import along
from remarg.terms.chain import Chain, Transition, is_own_density
from remarg.terms.table import TermTable

MOST_CELLS = 2**16  # of the table of one step: the joint states of all the steps that a term reads
# The shortest loops that are worth a recursion. Up to three normals are one product rule.
_LEAST_DISCRETE_LOOP, _LEAST_CONTINUOUS_LOOP = 3, 4
_OVERFLOW = 700  # of exp
_NORMAL = ("Normal", "MultivariateNormal")

type Steps = dict[str, range]  # by site


class _NoChain(Exception):
    """Says why some sites are not a chain that can be integrated."""


class _Search:
    """Tries numberings of some effects' steps. They are all discrete, or all continuous."""

    def __init__(self, table: TermTable, discrete: bool) -> None:
        self._table, self._traced, self._graph = table, table.traced, table.graph
        self._discrete, self._factor = discrete, table.grouping.factors[-1]
        self._transitions: dict[str, Transition] = {}

    def suits(self, name: str) -> bool:
        """Tell whether a site could be a step: of the right kind, and with every unit in order."""
        site, index = self._traced.sites[name], self._factor.sites.get(name)
        if index is None or not np.array_equal(index, np.arange(self._factor.size)):
            return False
        if self._discrete:
            return site.is_discrete and self._traced.known(Aspect.STATES, name) is not None
        arrays = self._traced.vars
        return (Aspect.LOCATION, name) in arrays or (
            site.family in _NORMAL and (Aspect.SCALE, name) in arrays
        )

    def _recursion(self, name: str, value: Var, location: Var) -> tuple[Var, Var | None]:
        """Return the carry of which a site is the innovation and its formula, or else the value."""
        graph, found = self._graph, []
        for state, formula in graph.recursions.items():
            inputs = {var for op in graph.needed([formula], graph.recursions) for var in op.inputs}
            if value in inputs and graph.shapes[state] == graph.shapes[value]:
                found.append((state, formula))
        is_innovation = self._traced.sites[name].scan and location not in graph.reached([value])
        return found[0] if is_innovation and len(found) == 1 else (value, None)

    def _transition(self, name: str) -> Transition:
        if name not in self._transitions:
            arrays, is_scanned = self._traced.vars, self._traced.sites[name].scan
            aspects = (Aspect.REAL, Aspect.LOCATION) if is_scanned else (Aspect.VALUE, Aspect.MEAN)
            value, location = (arrays[aspect, name] for aspect in aspects)
            state = self._recursion(name, value, location)
            self._transitions[name] = Transition(
                location, arrays[Aspect.SCALE, name], value, *state
            )
        return self._transitions[name]

    def _state(self, name: str) -> Var:
        codes = self._traced.vars.get((Aspect.CODE, name))
        return self._transition(name).state if codes is None else codes

    def _width(self, name: str, steps: int = 1) -> float:
        """Return a site's number of coordinates at one step, or the log of its number of states."""
        count = self._graph.size(self._state(name)) // self._factor.size // steps
        return (
            count * log(self._traced.known(Aspect.STATES, name) or 1) if self._discrete else count
        )

    def _widest(self, sites: Steps) -> float:
        widths: Counter[int] = Counter()
        for name, steps in sites.items():
            widths.update(dict.fromkeys(steps, self._width(name, len(steps))))
        return max(widths.values())

    def _laws(self, sites: Steps) -> list[Var]:
        return [] if self._discrete else [v for n in sites for v in self._transition(n).arrays]

    def _step(self, name: str, steps: range) -> np.ndarray:
        """Return the step of each element of a site."""
        step, rank = np.array(steps, np.int32), len(self._traced.sites[name].shape)
        return along(step, 0, rank) if len(steps) > 1 else np.asarray(step[0])

    def _walk(self, sites: Steps, watched: Sequence[str] = ()) -> StepWalk:
        seeds = {}
        for name, steps in sites.items():
            state, step = self._state(name), self._step(name, steps)
            if not self._discrete:  # an innovation is a function of two neighbouring states
                seeds[self._transition(name).value] = Span(np.maximum(step - 1, 0), step)
            seeds[state] = Span(step, step)
        outputs = [term.var for term in self._table.terms] + self._laws(sites)
        return StepWalk(self._graph, seeds, list(map(self._state, watched)), outputs)

    def _with_first_states(self, sites: Steps) -> Steps:
        """Put before the first step the other effects that only the first steps read."""
        others = [n for n in self._table.units if n not in sites and self.suits(n)]
        others = [name for name in others if self._traced.sites[name].scan is None]
        if not others:
            return sites
        walk, terms = self._walk(sites, others), self._table.terms
        joint = [terms[i] for i in self._table.numbers(JOINT)]
        joint = [term for term in joint if self._discrete or not is_own_density(term, sites)]
        order = max(1, *(int(walk.lag(term.var).max()) for term in joint))
        first, room = {}, self._widest(sites)
        for name in reversed(others):
            state = self._state(name)
            latest = max(walk.last(t.var)[walk.reads(t.var, state)].max(initial=-1) for t in joint)
            if self._discrete and latest < order:
                first[name] = max(int(latest), 0) - order
            fits = not self._discrete and latest < 0 and self._width(name) <= room
            if fits and self._starts(sites, walk, state):
                first[name], room = -1, room - self._width(name)
        shift = -min(first.values(), default=0)
        sites = {name: range(step, step + 1) for name, step in first.items()} | sites
        return {name: range(s.start + shift, s.stop + shift) for name, s in sites.items()}

    def _starts(self, sites: Steps, walk: StepWalk, state: Var) -> bool:
        """Tell whether the law of the first step reads a variable, and that of no later one."""
        read = set[int]()
        for name, steps in sites.items():
            for var in self._transition(name).arrays:
                readers = walk.reads(var, state)
                if len(steps) > 1 and readers.shape[:1] == (len(steps),):
                    read.update(np.array(steps)[readers.reshape(len(steps), -1).any(axis=1)])
                elif readers.any():
                    read.update(steps)
        return read == {0}

    def _check_transitions(self, sites: Steps, walk: StepWalk, last: np.ndarray) -> bool:
        """Require each state to be normal, about a function of the step before.

        Tell whether that holds after the `last` step of each unit too.
        """
        graph, laws = self._graph, {name: self._transition(name) for name in sites}
        states = {law.state for law in laws.values()}
        if len(states) < len(laws):
            raise _NoChain(f"several of {list(sites)} are innovations of one state")
        degree = degrees(graph, [*states, *(law.value for law in laws.values())])
        terms = [self._table.terms[i] for i in self._table.numbers(JOINT)]
        data = [term.var for term in terms if not is_own_density(term, sites)]
        data += [law.location for law in laws.values()]
        read, forgetful = {v for op in graph.needed(data, states) for v in op.inputs}, True
        for name, law in laws.items():
            if degree.get(law.scale):
                raise _NoChain(f"the scale of {name!r} depends on the states")
            if law.recursion and (degree.get(law.recursion, 0) > 1 or degree.get(law.location)):
                raise _NoChain(f"the carry is not linear in itself and in {name!r}")
            if law.recursion and law.value in {*read, *data}:
                raise _NoChain(f"the model reads {name!r} other than through the carry")
            var, shape = law.recursion or law.location, graph.shapes[law.state]
            latest, own = walk.last(var), self._step(name, sites[name])
            far = (latest >= 0) & ((latest - walk.lag(var) < own - 1) | (latest > own))
            if np.any(far & (own <= self._table.units[name].spread(last, shape))):
                raise _NoChain(f"the law of {name!r} reads more than the step before")
            forgetful &= not far.any()
        return forgetful

    def _check_lags(self, sites: Steps, lags: Mapping[int, int]) -> None:
        widest = self._widest(sites)
        for i, lag in lags.items():
            term = self._table.terms[i]
            if self._discrete:
                fits = round(exp(min((max(lag, 1) + 1) * widest, _OVERFLOW))) <= MOST_CELLS
                fault = f"{lag + 1} steps of {list(sites)}, with over {MOST_CELLS:,} joint values"
            else:
                fits = lag <= (term.role in (Role.VALUE, Role.TARGET))
                fault = f"continuous states that are {lag} step{'s' * (lag > 1)} apart"
            if not fits:
                raise _NoChain(f"an element of {term.site!r} reads {fault}")

    def chain(self, sites: Steps) -> Chain:
        """Return the chain whose steps are these, after any first states."""
        table, sites = self._table, self._with_first_states(sites)
        walk, terms, owners = self._walk(sites), table.terms, table.innermost_owners
        kept = [i for i, t in enumerate(terms) if self._discrete or not is_own_density(t, sites)]
        steps = {i: found for i in kept if (found := walk.last(terms[i].var)).max() >= 0}
        last = np.full(self._factor.size + 1, -1, np.int32)  # the last entry is for no unit
        for i in (i for i in steps if terms[i].role in JOINT):
            if len(sites) == len(table.units):  # nothing else would add up a row that reads no step
                steps[i] = np.where(owners(i) < 0, -1, np.maximum(steps[i], 0))
            if not is_own_density(terms[i], sites):
                np.maximum.at(last, owners(i).ravel(), steps[i].ravel())
        lags, longest = {}, 0
        for i in steps:
            lag = walk.lag(terms[i].var)
            needed = not is_own_density(terms[i], sites) or steps[i] <= last[owners(i)]
            lags[i], longest = int(np.max(lag * needed)), max(longest, int(lag.max()))
        forgetful = longest <= max([1, *lags.values()])
        self._check_lags(sites, lags)
        if self._discrete:
            return Chain(sites, {}, 0, steps, lags, last[:-1], forgetful)
        forgetful = self._check_transitions(sites, walk, last[:-1])
        laws = {name: self._transition(name) for name in sites}
        return Chain(sites, laws, int(self._widest(sites)), steps, lags, last[:-1], forgetful)


def _numberings(runs: Sequence[Steps]) -> Iterator[Steps]:
    """Yield the steps of some scans or loops that run side by side, and then one after another."""
    yield {name: steps for run in runs for name, steps in run.items()}
    start, joined = 0, dict[str, range]()
    for run in runs if len(runs) > 1 else ():
        joined |= {name: range(start + s.start, start + s.stop) for name, s in run.items()}
        start = max(steps.stop for steps in joined.values())
    if joined:
        yield joined


def _best(search: _Search, runs: Sequence[Steps]) -> Chain:
    chains, failure = [], _NoChain()
    for sites in _numberings(runs):
        try:
            chains.append(search.chain(sites))
        except _NoChain as error:
            failure = error
    if not chains:
        raise failure
    return min(chains, key=lambda chain: chain.order)


def _of_scans(table: TermTable, names: Sequence[str]) -> Chain:
    sites, innermost = table.traced.sites, table.grouping.factors[-1].sites
    if table.grouping.crossed:
        raise _NoChain("they are crossed with another effect")
    if not (names := [name for name in names if name in innermost]):
        raise _NoChain(f"the effects {list(innermost)} are nested inside them")
    search = _Search(table, sites[names[0]].is_discrete)
    for name in names:
        if sites[name].is_discrete != sites[names[0]].is_discrete:
            raise _NoChain("some are discrete and some continuous")
        if not search.suits(name):
            normal = sites[name].is_discrete or sites[name].family in _NORMAL
            fault = "lacks some subjects" if normal else f"is a {sites[name].family}, not a Normal"
            raise _NoChain(f"{name!r} {fault}")
    scans = groupby(names, lambda name: sites[name].scan)
    return _best(search, [{n: range(sites[n].shape[0]) for n in run} for _, run in scans])


def _of_loops(table: TermTable) -> Chain | None:
    for discrete, least in ((True, _LEAST_DISCRETE_LOOP), (False, _LEAST_CONTINUOUS_LOOP)):
        search = _Search(table, discrete)
        found = [n for n in loops(table.traced.sites) if all(map(search.suits, n))]
        runs: list[Mapping[str, int]] = [{n: t for t, n in enumerate(names)} for names in found]
        if max(map(len, runs), default=0) >= least and not table.grouping.crossed:
            try:
                chain = _best(search, [{n: range(t, t + 1) for n, t in r.items()} for r in runs])
            except _NoChain:
                continue
            if chain.length > chain.order + 1:
                return chain
    return None


def with_chain(table: TermTable) -> TermTable:
    """Look for a chain among a table's effects."""
    sites, units = table.traced.sites, table.units
    scanned = [n for n in units if sites[n].scan is not None and 0 not in units[n].axes]
    if not scanned:
        return replace(table, chain=_of_loops(table)) if units else table
    try:
        return replace(table, chain=_of_scans(table, scanned))
    except _NoChain as error:
        return replace(table, unchained=str(error))
