"""A quantity to predict, ready to be averaged over the effects.

An `Estimand` takes a bound model, a site and new arguments. As functions of the parameters, it
gives the site's mean over the effects, draws of it or of new outcomes, and its value at the
effects' prior mean.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from math import prod
from typing import cast

import jax
import numpy as np
from numpy.typing import ArrayLike
from tqdm.auto import tqdm

from remarg.errors import AccuracyError, StructureError
from remarg.frontend.call import Call, unknown_site
from remarg.frontend.sites import FITTED, Aspect, Kind
from remarg.integrate.rule import Rule
from remarg.ir.types import Values
from remarg.likelihood import variants
from remarg.likelihood.averages import Average, Moment
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.effect_sampler import EffectSampler, extremes, one
from remarg.likelihood.integrals import unpadded
from remarg.likelihood.projected import settled
from remarg.newdata import arguments, binding
from remarg.newdata.histories import shared_effects
from remarg.newdata.replicates import run_forward, seed_bits
from remarg.newdata.scenarios import NAME, TRIALS, Scenario
from remarg.proof.gaps import position
from remarg.proof.units import JOINT, Role

# The effects are drawn several times for each draw of the parameters, for less noisy limits.
# These bound the terms evaluated, so that it costs less than compiling does, and the repeats.
_SPARE_WORK, _MOST_REPEATS = 30_000_000, 20
# The same for runs of the model from the prior: an element costs about ten terms, and a range is
# wide, so that the noise in its limits shows more. With 50,000 draws that is 0.012 of its sd.
_RUN_WORK, _MOST_RUNS = 10, 100

type Params = Mapping[str, np.ndarray]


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


def _checked_effects(fitted: BoundModel, names: Collection[str]) -> frozenset[str]:
    """Return the sample sites of the effects to average over."""
    averaged = frozenset(fitted.aliases.get(name, name) for name in names)
    if unknown := averaged.difference(fitted.effects):
        error = unknown_site(min(unknown), fitted.effects, "effect")
        raise StructureError(f"In `population`: {error}")
    traced = fitted.traced
    reached = traced.graph.reached(traced.select(Aspect.VALUE, averaged).values())
    for name, density in traced.select(Aspect.DENSITY, fitted.effects).items():
        if name not in averaged and density in reached:
            raise StructureError(
                f"The prior of effect {name!r} depends on {sorted(averaged)}, so it cannot keep "
                "its fitted law while they are new. Name it in `population` too."
            )
    return averaged


def _repeats(work: int, most: int) -> int:
    return int(np.clip(_SPARE_WORK // max(work, 1), 1, most))


def _repeated(draws: Params, times: int) -> Params:
    return {name: np.repeat(values, times, axis=0) for name, values in draws.items()}


def _mapped[B](function: Callable[..., B], blocks: Sequence[object], bar: tqdm, size: int) -> B:
    """Apply a function to each draw in some blocks of one `size`, and stack the results."""
    run, found = jax.jit(partial(jax.lax.map, function)), []
    bar.reset(len(blocks) * size)
    for block in blocks:
        found.append(jax.device_get(run(block)))
        bar.update(size)
    return jax.tree.map(lambda *pieces: np.concatenate(pieces), *found)


def _sampled(
    part: BoundModel,
    names: Collection[str],
    draws: Params,
    count: int,
    seed: int,
    bar: tqdm,
    most: int,
) -> tuple[Params, int]:
    """Return some sites at draws of the effects given the data, and the repeats of each draw."""
    sampler = EffectSampler(part, [(Aspect.VALUE, name) for name in names], likelihood=False)
    repeats = _repeats(count * sampler.work, most)
    bar.reset(count * repeats)
    found = sampler(_repeated(draws, repeats), count * repeats, seed, bar)
    return {name: array for (_, name), array in found.arrays.items()}, repeats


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
    averaged
        The effects that are taken from their prior all the same, though data are `given`.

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
    gaps
        The elements that are NaN, because their row is masked and lacks a covariate.
    is_population
        Whether every effect is taken from its prior.
    """

    def __init__(
        self,
        fitted: BoundModel,
        site: str,
        new: Call,
        given: Call | None,
        times: ArrayLike | None = None,
        averaged: Collection[str] = (),
    ) -> None:
        self.site = site = _checked_site(fitted, site)
        family = fitted.sites[site].family
        self.times = None if times is None else _checked_times(times, family)
        self.averaged = _checked_effects(fitted, averaged)
        if self.averaged.issuperset(fitted.effects) and averaged:
            given, self.averaged = None, frozenset()
        scenario = Scenario(fitted, site, new, given, self.times, averaged=self.averaged)
        binding.require_one_step(scenario)
        try:
            if given is not None and given is not fitted.working_call:
                scenario = replace(scenario, shared=shared_effects(fitted, given))
            self._use(binding.checked_and_bound(scenario))
        except StructureError as error:
            advice = arguments.left_behind(scenario.base, new)
            raise StructureError(f"{binding.explained(error, site)} {advice}".strip()) from error
        self.classes, self.shared = scenario.classes, scenario.shared
        self.shape = self._part.sites[NAME].shape
        self.row_shape = self.shape[:-1] if self.classes or times is not None else self.shape
        self.trials = self._part.observations(TRIALS)
        self.gaps, self.is_population = self._scenario.gaps, given is None

    def _use(self, part: BoundModel) -> None:
        self._part, self._scenario = part, cast(Scenario, part.call.model)
        (self._term,) = part.table.numbers([Role.TARGET])
        self.owners = part.table.owners[self._term]
        self._roles = [Role.PRIOR] if self._scenario.given is None else JOINT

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

    def _settled(self, point: Params) -> tuple[Average, dict[tuple[int, Moment], np.ndarray], Rule]:
        """Return what `settled` does, or say why there is no mean."""
        part, term = self._part, self._term
        average, means, rule = settled(part, self._roles, [term], point)
        if not np.isfinite(means[term, Moment.FIRST]).all():
            self._require_numbers(average.at_mode(point)[term])
            raise AccuracyError(
                f"The mean of {self.site!r} over the effects does not settle as the rule is "
                "refined. It may not exist under their prior, or the site may jump; for the chance "
                "of passing a threshold, use remarg.simulate or the draws of remarg.nuts."
            )
        return average, means, rule

    def mean(self, typical: Params, *extreme: Params) -> Callable[[Params], np.ndarray]:
        """Return the mean over the effects as a function, on a rule fit for the parameters.

        With `extreme` ones it is meant for many draws, and is accurate to a part in 10,000.
        """
        part, term, point = self._part, self._term, self._inputs(typical)
        if not part.table.terms[term].units:
            value = part.function({}, {NAME: part.table.terms[term].var})
            self._require_numbers(value.on_host(point)[NAME])
            return lambda params: self._with_gaps(value.on_host(self._inputs(params))[NAME])
        average, means, rule = self._settled(point)
        if extreme:
            rule = average.quickest([self._inputs(params) for params in (typical, *extreme)])

        def at(params: Params) -> np.ndarray:
            found = means if params is typical else average.once(self._inputs(params), rule)
            return self._with_gaps(found[term, Moment.FIRST])

        return at

    def _kept(
        self, draws: Params, count: int, seed: int, bar: tqdm, most: int
    ) -> tuple[Params, int]:
        """Add draws of the effects that the data tell of, and return how many there now are."""
        if self.is_population:
            return draws, count
        scenario, part = self._scenario, self._part
        if (
            not (scenario.fresh or scenario.shared or scenario.past)
            and scenario.given is scenario.fitted.working_call
        ):
            part = scenario.fitted  # it has no new effects to integrate, and so is quicker
        new = self.averaged.union(map(scenario.name_of, self.averaged))
        if not (kept := [name for name in part.effects if name not in new]):
            return draws, count
        inputs = draws if part is scenario.fitted else self._inputs(draws, 1)
        effects, repeats = _sampled(part, kept, inputs, count, seed, bar, most)
        return {**_repeated(draws, repeats), **effects}, count * repeats

    def draw_means(self, draws: Params, count: int, seed: int, bar: tqdm) -> np.ndarray:
        """Return the mean over the `averaged` effects, at draws of the parameters and the others.

        There are one or more of those for each of the `count` draws of the parameters.
        """
        scenario = self._scenario
        units = self._part.table.terms[self._term].units
        if units.keys().isdisjoint(map(scenario.name_of, self.averaged)):
            inputs = self._inputs(draws, 1)
            found, _ = _sampled(self._part, [NAME], inputs, count, seed, bar, _MOST_REPEATS)
            return self._with_gaps(found[NAME])
        values, many = self._kept(draws, count, seed, bar, _MOST_REPEATS)
        inner = copy(self)  # in which the other effects are parameters
        inner._use(binding.bound(replace(scenario, given=None)))
        values = dict(values)
        for name in set(scenario.fitted.effects) - self.averaged:
            shape = (many, *inner._part.sites[name].shape)
            values[name] = unpadded(values[scenario.name_of(name)], shape)
        return inner._means_at(inner._inputs(values, 1), many, count, bar)

    def _means_at(self, draws: Params, count: int, block: int, bar: tqdm) -> np.ndarray:
        """Return the mean at each draw. They are so many that it pays to compile it whole."""
        average, _, _ = self._settled(one(draws, 0))
        rule, subjects = average.quickest(extremes(draws)), len(self._part.subjects)

        def once(params: Params) -> tuple[jax.Array, jax.Array, jax.Array]:
            ok, error, means = average.on_rule(params, rule, {}, ())
            return (
                ok[:subjects],
                error[:subjects],
                unpadded(means[self._term, Moment.FIRST], self.shape),
            )

        firsts = range(0, count, block)
        blocks = [{name: a[i : i + block] for name, a in draws.items()} for i in firsts]
        ok, error, means = _mapped(once, blocks, bar, block)
        self._part.require(ok.all(axis=0), error.max(axis=0))
        return self._with_gaps(np.asarray(means))

    def draw_new(
        self, draws: Params, count: int, seed: int, bar: tqdm, outcome: bool
    ) -> np.ndarray:
        """Return the quantity, or else a new `outcome`, at draws of the parameters and all effects.

        The model is run forward, so the effects that no data tell of have exactly their prior.
        """
        scenario, fitted = self._scenario, self._scenario.fitted
        call = self._part.working_call.on(replace(scenario, drawn=outcome))
        values, many = self._kept(draws, count, seed, bar, _MOST_REPEATS)
        names = values.keys() & {*fitted.named(*FITTED), *self._part.effects}
        names -= set(scenario.outcomes)

        def once(pair: tuple[Values, jax.Array]) -> jax.Array:
            return run_forward(call.__call__, *pair)[NAME]["value"]

        repeats = _repeats(many * prod(self.shape) * _RUN_WORK, _MOST_RUNS * count // many)
        keys = seed_bits(np.random.default_rng([seed, 1]), repeats, many)
        held = {name: values[name] for name in names}
        found = _mapped(once, [(held, block) for block in keys], bar, many)
        return self._with_gaps(np.asarray(found))

    def at_prior_mean(self, params: Params) -> np.ndarray:
        """Return the quantity at the effects' prior mean, or raise `StructureError` if none."""
        part, inputs = self._part, self._inputs(params)
        effects = part.traced.select(Aspect.VALUE, part.effects)
        value = part.function(effects, part.traced.select(Aspect.VALUE, [NAME]))
        means = variants.plug_in_values(part, inputs, "prior_mean")
        return value.on_host({**inputs, **means})[NAME]

    def people(self) -> np.ndarray:
        """Return how many people each row stands for, if they are the fitted rows."""
        return self._people(self._scenario.fitted, self.row_shape)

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
            raise StructureError(f"Site {self.site!r} is NaN at {where}. {binding.FILL}")
