"""Outcomes that feed other sites, as a lagged response does in a transitional model.

A model usually lags an outcome in numpy, where the graph cannot see it. So the outcome's values are
shuffled wherever the model keeps them, and the distributions are compared. `feedback` takes a
bound model, and returns which outcomes feed which sites.

The search is no proof. A shuffle leaves a symmetric statistic, such as the outcome's mean, as it
was, and a run that fails on the shuffled data shows nothing.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.distributions import Distribution

from remarg.distributions.event_time import EventTime
from remarg.errors import StructureError
from remarg.frontend import edits
from remarg.frontend.call import Call
from remarg.frontend.edits import Variable
from remarg.frontend.sites import Aspect, Kind
from remarg.frontend.wrappers import layers, unwrap
from remarg.ir.types import AnyArray, Values
from remarg.likelihood.bound import BoundModel

# A draw holds the number of trials and ignores censoring, so these may come from the outcomes.
_DESIGN = ("total_count", "censored", "left_censored", "right_censored")
_LAW = "the law of"  # the k-th argument of a site's law is recorded as "the law of k site"
_GENERIC_TIME = 1.7  # not 1, where log(t) would hide a Weibull hazard's shape
_Edits = dict[Variable, np.ndarray]
_BySite = Mapping[str, list[np.ndarray]]


@dataclass(frozen=True)
class Feedback:
    """For each site that is fed, the observed sites that feed it.

    Attributes
    ----------
    laws
        By any route, the value that `sample` returns included.
    from_data
        By reading the observations themselves, which a draw does not replace.
    masks
        By deciding which of its rows count.
    """

    laws: dict[str, list[str]] = field(default_factory=dict)
    from_data: dict[str, list[str]] = field(default_factory=dict)
    masks: dict[str, list[str]] = field(default_factory=dict)


def _arguments_of(fn: Distribution) -> list[AnyArray]:
    """Return the arrays that decide a distribution's draws."""
    base = unwrap(fn)
    if isinstance(base, EventTime):
        return [base.log_hazard(jnp.full(base.batch_shape, _GENERIC_TIME))]
    design = [getattr(layer, name, None) for layer in layers(base) for name in _DESIGN]
    return [a for a in jax.tree.leaves(base) if not any(a is held for held in design)]


def _with_laws(call: Call, names: Sequence[str], held: Values) -> None:
    """Run a model with some outcomes `held`, and record the arguments of some sites' laws."""
    with handlers.trace() as sites, handlers.condition(data=dict(held)):
        call()
    for name in names:
        for k, array in enumerate(_arguments_of(sites[name]["fn"])):
            numpyro.deterministic(f"{_LAW} {k} {name}", jnp.asarray(array))


@dataclass(frozen=True)
class _Run:
    """By site, in one run of the model: its observations, its mask and its law's arguments."""

    values: _BySite
    masks: _BySite
    laws: _BySite


def _changed(old: _BySite, new: _BySite) -> list[str]:
    def alike(a: np.ndarray, b: np.ndarray) -> bool:
        return a.shape == b.shape and not edits.differ(a, b).any()

    return [
        name
        for name in old
        if name not in new or not all(map(alike, old[name], new[name], strict=False))
    ]


def _shuffled(values: np.ndarray, movable: np.ndarray) -> np.ndarray:
    """Permute some entries among themselves or, if they are all equal, change them."""
    chosen, result = values[movable], np.array(values)
    if len(np.unique(chosen)) < 2:
        result[movable] = ~chosen if chosen.dtype == bool else chosen + 1
        return result
    rng = np.random.default_rng(0)
    while np.array_equal(result[movable], chosen):
        result[movable] = rng.permutation(chosen)
    return result


def _places(variable: np.ndarray, value: np.ndarray) -> np.ndarray | None:
    """Return where a variable holds a site's observations, whole or as a column of either."""
    equal = partial(np.array_equal, equal_nan=True)
    if variable.size == value.size and equal(variable.ravel(), value.ravel()):
        return np.ones(variable.shape, bool)
    if (variable.ndim, value.ndim) == (1, 2) and any(equal(variable, c) for c in value.T):
        return np.ones(variable.shape, bool)
    if (variable.ndim, value.ndim) == (2, 1) and any(hits := [equal(c, value) for c in variable.T]):
        return np.broadcast_to(hits, variable.shape)
    return None


class _Search:
    """Runs a model with each outcome shuffled in turn, and compares it with the run as it is."""

    def __init__(self, part: BoundModel) -> None:
        self._part, self._call = part, part.working_call
        self._variables = [v for v in edits.variables(self._call) if v.is_numeric]
        self._base = self._run(self._call, {}) or _Run({}, {}, {})

    def _run(self, call: Call, held: Values) -> _Run | None:
        observed = self._part.named(Kind.OBSERVED)
        drawn = self._part.named(Kind.OBSERVED, Kind.EFFECT)
        model = Call(partial(_with_laws, call, drawn, held), (), {}, call.eager)
        if (traced := edits.try_trace(model, self._part.options.effects)) is None:
            return None
        wanted = traced.named(Kind.OBSERVED, Kind.DETERMINISTIC)
        arrays = traced.at_generic_point(traced.select(Aspect.VALUE, wanted))
        laws: dict[str, list[np.ndarray]] = {}
        for name in traced.named(Kind.DETERMINISTIC):
            site = name.removeprefix(_LAW).split(" ", 2)[2] if name.startswith(_LAW) else name
            laws.setdefault(site, []).append(arrays[name])
        values = {name: [arrays[name]] for name in observed}
        return _Run(values, {name: [traced.masked(name)] for name in observed}, laws)

    def _edited(self, changes: _Edits, held: Values) -> _Run | None:
        return self._run(edits.edited(self._call, changes), held)

    def _effective(self, name: str, changes: _Edits) -> Iterator[_Edits]:
        """Yield each of these changes that alone changes a site's observations, by bisection."""
        run = self._edited(changes, {}) if changes else self._base
        if run is not None and name not in _changed(self._base.values, run.values):
            return
        pairs = list(changes.items())
        if len(pairs) > 1:
            yield from self._effective(name, dict(pairs[: len(pairs) // 2]))
            yield from self._effective(name, dict(pairs[len(pairs) // 2 :]))
        elif run is not None:
            yield changes

    def _sources(self, name: str) -> list[_Edits]:
        """Return the ways to shuffle a site's observations through the model's data."""
        (value,), (masked,) = self._base.values[name], self._base.masks[name]
        seen = np.unique(np.broadcast_to(value, masked.shape)[~masked])
        copies, others = {}, {}
        for variable in self._variables:
            values, among = variable.values, np.isin(variable.values, seen)
            if (places := _places(values, value)) is not None:
                copies[variable] = _shuffled(values, among & places)
            elif np.isin(seen, values).all():  # a selection of its rows, perhaps
                others[variable] = _shuffled(values, among)
            else:
                others[variable] = _shuffled(values, ~np.isnan(values))
        return [copies] if copies else list(self._effective(name, others))

    def _fed(self, runs: Sequence[_Run | None], what: Callable[[_Run], _BySite]) -> set[str]:
        """Return the sites that change in every run.

        If several variables make up an outcome, as in `y[kept]`, one of them changes nothing else.
        """
        found = [set(_changed(what(self._base), what(run))) for run in runs if run is not None]
        return set.intersection(*found) if found else set()

    def feedback(self) -> Feedback:
        found, held = Feedback(), {name: value for name, (value,) in self._base.values.items()}
        for name, value in held.items():
            sources = self._sources(name)
            runs = [self._edited(changes, {}) for changes in sources]
            if not sources:
                runs = [self._run(self._call, {name: _shuffled(value, ~np.isnan(value))})]
            laws = self._fed(runs, lambda run: run.laws)
            masks = self._fed(runs, lambda run: run.masks)
            # With what `sample` returns held, only a direct read of the data can change a law.
            direct = [self._edited(changes, held) for changes in sources] if laws else []
            read = self._fed(direct, lambda run: run.laws)
            for route, sites in ((found.laws, laws), (found.from_data, read), (found.masks, masks)):
                for site in sites:
                    route.setdefault(site, []).append(name)
        return found


def feedback(part: BoundModel) -> Feedback:
    """Return which outcomes feed which sites. The search is made once for each bound model."""
    return part.cached("feedback", lambda: _Search(part).feedback())


def require_drawn_in_order(part: BoundModel) -> None:
    """Refuse to draw outcomes whose laws would still be those of the observed ones."""
    fed = feedback(part).from_data
    if names := [name for name in part.named(Kind.OBSERVED, Kind.EFFECT) if name in fed]:
        name = names[0]
        raise StructureError(
            f"The law of site {name!r} is computed from the observations of {fed[name][0]!r}, as "
            "for a lag, so its draws would follow the observed values and not the drawn ones. "
            "Take the earlier outcome from what numpyro.sample returns, in a loop or a scan. To "
            "hold it as a covariate instead, pass it as an argument of its own."
        )
