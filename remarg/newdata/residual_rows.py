"""The randomised quantile residuals of one bound model.

`residual_rows` takes a bound model, an observed site and one value of the parameters. It draws the
effects, runs the model with every outcome as observed, and places each row in its own law.

Effects that are drawn once given the data have, together with the data, the model's joint law. So
the residuals at them are independent and uniform, as they would be at the true effects
(Waagepetersen, 2006). Their mean or their mode would give residuals that vary too little.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from remarg.errors import StructureError
from remarg.frontend.arguments import as_array
from remarg.frontend.call import unknown_site
from remarg.frontend.sites import Aspect, Kind
from remarg.frontend.wrappers import unwrap
from remarg.ir.types import Values
from remarg.likelihood.bound import TINY, BoundModel
from remarg.likelihood.effect_sampler import Draws
from remarg.likelihood.expansion import Expansion
from remarg.newdata.chances import Chances, chances
from remarg.newdata.feedback import feedback
from remarg.newdata.given_data import drawn_effects
from remarg.newdata.replicates import latent_values, run_forward, seed_bits
from remarg.proof.gaps import position
from remarg.proof.unreached_rows import along

_MOST_ELEMENTS = 1_000_000  # rows times people that are worked on at once, to bound the memory


class ResidualRows(NamedTuple):
    """A site's residuals, with an entry for each row of each person.

    Attributes
    ----------
    source, copy
        The position in the flattened site, and which of the people behind a `count` has the row.
    weight
        The sampling weight of the row's subject.
    independent
        Whether the residuals are independent under the model, as well as uniform.
    """

    residual: np.ndarray
    fitted: np.ndarray
    source: np.ndarray
    copy: np.ndarray
    weight: np.ndarray
    independent: bool


def observed_site(part: BoundModel, site: str) -> str:
    """Return the site that holds the observations: for an `obs_mask`, its observed part."""
    if not isinstance(site, str) or site not in part.sites:
        raise unknown_site(site, part.named(Kind.OBSERVED), "observed site")
    name = part.traced.choices.completions.get(site, (site,))[0]
    if part.sites[name].kind != Kind.OBSERVED:
        raise StructureError(
            f"Site {site!r} is not an outcome with a distribution, so it has no residuals. Name "
            f"one of {part.named(Kind.OBSERVED)}, or observe it with numpyro.sample."
        )
    return name


def _require_whole_law(part: BoundModel, name: str) -> None:
    """Refuse a site whose distribution may not be the law of its rows that count."""
    traced, rows, observed = part.traced, part.rows, part.named(Kind.OBSERVED)
    of_subjects = {site for i, site in rows.sites.items() if (rows.owners[i] >= 0).any()}
    of_subjects |= {unplaced.site for unplaced in rows.unplaced}
    if factors := [factor for factor in part.named(Kind.FACTOR) if factor in of_subjects]:
        raise StructureError(
            f"The factor {factors[0]!r} may censor or truncate site {name!r}, whose residuals "
            "would then not be uniform. Write it as a distribution, such as remarg.EventTime or a "
            "censored or truncated one."
        )
    for scaled in observed:
        if traced.is_scaled(scaled):
            raise StructureError(
                f"Site {scaled!r} is under a `scale`, and one residual cannot stand for a weighted "
                "row. Bind the data with one row per observation, or use `counts` or `weights`."
            )
    if (Aspect.MASK, name) in traced.vars and traced.known(Aspect.MASK, name) is None:
        raise StructureError(
            f"A latent site decides which rows of site {name!r} count, so the masked ones have no "
            "law. For residuals, write one distribution for all the rows."
        )
    for other in observed:
        if other != name and _stands_for_masked_rows(part, other, name):
            raise StructureError(
                f"Site {other!r} has one value on the rows that {name!r} masks, as if it censored "
                "them, and the residuals of the rest would not be uniform. Write the two as one "
                "distribution, such as remarg.EventTime or a censored one."
            )


def _stands_for_masked_rows(part: BoundModel, other: str, name: str) -> bool:
    """Tell whether a discrete site is constant, and counts only where another does not."""
    counted, seen = ~part.masked(other), part.observations(other)
    if seen is None or not part.sites[other].is_discrete or counted.shape != part.sites[name].shape:
        return False
    constant = len(np.unique(np.broadcast_to(seen, counted.shape)[counted])) == 1
    return constant and bool(part.masked(name)[counted].all())


def _require_unfed(part: BoundModel, name: str) -> None:
    """Refuse effects drawn afresh for rows that rest on outcomes which tell of the effects."""
    fed = feedback(part)
    for source in (*fed.laws.get(name, ()), *fed.masks.get(name, ())):
        if part.traced.varies(Aspect.DATA, source):
            raise StructureError(
                f"Site {name!r} depends on the observations of {source!r}, as through a lag or a "
                "hurdle, and they tell of the effects. Leave out population=True."
            )


def _people(part: BoundModel, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the `source` and `copy` of `ResidualRows`."""
    shape = part.sites[name].shape
    source = np.arange(prod(shape))
    if (expansion := Expansion.of(part, name)) is None:
        return source, np.zeros_like(source)
    source = expansion.repeated(source.reshape(shape), 0)
    copy = np.broadcast_to(along(expansion.copy, expansion.axis, source.ndim), source.shape)
    return source.ravel(), copy.ravel()


def _evaluator(part: BoundModel, name: str, afresh: bool) -> Callable[..., Chances]:
    """Compile the site's chances, as a function of the parameters, some effects and their keys."""
    shape, counted, seen = part.sites[name].shape, ~part.masked(name), part.observations(name)
    largest = 0 if seen is None else np.broadcast_to(seen, shape)[counted].max(initial=0)

    def once(params: Values, effects: Values, bits: jax.Array) -> Chances:
        site = run_forward(part.working_call.__call__, {**params, **effects}, bits[0])[name]
        y = jnp.broadcast_to(as_array(site["value"]), shape)
        y = y.astype(int) if y.dtype == bool else y
        key = jax.random.wrap_key_data(bits[1], impl="threefry2x32")
        law = unwrap(site["fn"])
        found = chances(name, law, y, jnp.asarray(counted), float(largest), key, afresh)
        below, up_to, fitted = (jnp.broadcast_to(array, shape).ravel() for array in found[:3])
        return found._replace(below=below, up_to=up_to, fitted=fitted)

    return part.cached(("chances", name, afresh), lambda: jax.jit(jax.vmap(once, (None, 0, 0))))


def residual_rows(
    part: BoundModel,
    name: str,
    params: Draws,
    population: bool,
    draws: int,
    seed: Sequence[int],
    bar: tqdm,
) -> ResidualRows:
    """Return the residuals of an observed site. The arguments are those of `remarg.residuals`."""
    _require_whole_law(part, name)
    if afresh := population and part.traced.varies(Aspect.DATA, name):
        _require_unfed(part, name)
    shape, masked = part.sites[name].shape, part.masked(name).ravel()
    source, copy = _people(part, name)
    # People with the same data differ in their effects, so each gets a draw of their own.
    turn = np.zeros_like(copy) if afresh else copy
    turns = int(turn.max(initial=0)) + 1
    copies = int(np.clip(_MOST_ELEMENTS // max(masked.size, 1), 1, turns))
    draw = drawn_effects(part, params, copies) if part.effects and not afresh else None
    evaluate, held = _evaluator(part, name, afresh), latent_values(part, params)
    # The sites share their effects, as they do in the model, and nothing else that is random.
    rng = np.random.default_rng([*seed, 1, list(part.sites).index(name)])
    means = np.zeros((3, len(source)))

    for first in range(0, turns, copies):
        effects = {} if draw is None else draw([*seed, 2, first])
        found = evaluate(held, effects, seed_bits(rng, copies, 2))
        repeats = draws if afresh or np.any(found.drawn) else 1
        if not first:  # only now is the amount of work known
            bar.total = bar.n + repeats * len(range(0, turns, copies))
        rows = np.flatnonzero((turn >= first) & (turn < first + copies))
        for repeat in range(repeats):
            found = evaluate(held, effects, seed_bits(rng, copies, 2)) if repeat else found
            means[:, rows] += np.array(found[:3])[:, turn[rows] - first, source[rows]] / repeats
            bar.update()

    below, up_to, fitted = means
    if afresh or np.any(found.drawn):  # the observation is one more draw, so its rank is uniform
        below, up_to = draws * below / (draws + 1), (draws * up_to + 1) / (draws + 1)
    residual = below + rng.random(len(source)) * (up_to - below)
    if (failed := np.isnan(residual) & ~masked[source]).any():
        raise StructureError(
            f"The distribution function of site {name!r} is NaN at "
            f"{position(int(source[failed][0]), shape)}. Check its distribution's `cdf`."
        )
    residual = residual.clip(TINY, np.nextafter(1, 0))  # so that its normal score is finite
    residual[masked[source]] = fitted[masked[source]] = np.nan
    weight, owner = np.ones(len(source)), part.rows.of_site(name, shape)
    if part.subjects.weights is not None and owner is not None:
        weight = np.append(part.subjects.weights, 1)[owner.ravel()[source]]
    independent = bool(np.all(found.independent)) and not afresh
    return ResidualRows(residual, fitted, source, copy, weight, independent)
