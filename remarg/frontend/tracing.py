"""Trace a model, with its data concrete, into a graph of every site's arrays.

`trace` takes a call and the names of the effects, and returns a `Traced`. One run of the model can
show that another would be better, for instance that a named site is a reparameterisation of the
real effect, so it runs the model until its `Choices` no longer change.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import product

import jax
import numpy as np
from jax.extend.core import Jaxpr

from remarg.backend.hybrid_jit import require_float64
from remarg.errors import RemargError, StructureError
from remarg.frontend import arguments, states
from remarg.frontend.call import Call, unknown_site
from remarg.frontend.columns import Wrap
from remarg.frontend.recorder import Choices, Recorder
from remarg.frontend.sites import Aspect, Kind
from remarg.frontend.traced import Traced, build

_LATENT = (Kind.PARAMETER, Kind.EFFECT)
_ON_TRACERS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def _forms(call: Call) -> list[Call]:
    """Return the ways to run a model, from numpyro's own to those that help it the most."""
    leaves, wraps = jax.tree.leaves((call.args, call.kwargs)), [Wrap.MASKED_ARRAYS]
    if any(map(arguments.is_column, leaves)):
        wraps += [Wrap.NUMERIC_COLUMNS, Wrap.TABLES]
    elif any(map(arguments.is_table, leaves)):
        wraps += [Wrap.TABLES]
    # A call that has run before is tried first as it ran then.
    forms = sorted(product((False, True), wraps), key=lambda form: form != (call.eager, call.wrap))
    return [replace(call, eager=eager, wrap=wrap) for eager, wrap in forms]


def _run(given: Call, choices: Choices) -> tuple[Call, Jaxpr, Recorder]:
    """Trace the first form of a call that runs, or say why none does."""
    errors = []
    for call in _forms(given):
        recorder = Recorder(choices)
        try:
            return call, jax.make_jaxpr(partial(recorder.run, call))(np.zeros(())), recorder
        except RemargError:
            raise
        except Exception as error:
            errors.append(error)
    leaves, last = jax.tree.leaves((given.args, given.kwargs)), errors[-1]
    if any(0 in getattr(leaf, "shape", ()) for leaf in leaves):
        raise StructureError("The data are empty: an argument has no rows.") from errors[0]
    if recorder.wanted_key:
        raise StructureError(
            "The model draws random numbers of its own, by numpyro.prng_key or at a latent site "
            "under `block`, so its density is not a function of its sites. Leave that site "
            "visible, or fix it with `substitute` or `seed` inside the `block`."
        ) from last
    raise StructureError(f"The model does not run on these data: {_why(last)}") from last


def _why(error: Exception) -> str:
    if not isinstance(error, _ON_TRACERS):
        return f"{type(error).__name__}: {error}"
    return (
        f"{str(error).splitlines()[0].rstrip('.')}. numpy, pandas, `if` and `int` cannot take a "
        "sampled value: use jax.numpy on arrays, and jnp.where to choose."
    )


def _is_completion(traced: Traced, seen: str, latent: str, whole: str) -> bool:
    """Recognise what `obs_mask` makes: a site that takes each element from one of two others."""
    names = (seen, latent, whole)
    kinds = [traced.sites[name].kind for name in names]
    if kinds not in ([Kind.OBSERVED, kind, Kind.DETERMINISTIC] for kind in _LATENT):
        return False
    if (Aspect.MASK, latent) not in traced.vars or len({traced.sites[n].shape for n in names}) > 1:
        return False
    wanted = traced.select(Aspect.VALUE, names)
    if not traced.graph.reached(traced.graph.opaque).isdisjoint(wanted.values()):
        return True  # the data are traced, so only the form can be judged
    values = traced.at_generic_point(wanted)
    agree = [(values[whole] == values[name]) | traced.masked(name) for name in (seen, latent)]
    return bool(np.all(np.logical_and(*agree) | np.isnan(values[whole])))


def _source_of(traced: Traced, name: str, made: list[str]) -> str:
    """Return the sample site behind a deterministic one, if `reparam` or `obs_mask` made it."""
    if len(made) == 1:
        return made[0]
    target = traced.vars[Aspect.VALUE, name]
    latent = traced.values_of(*_LATENT)
    sources = [site for site, var in latent.items() if target in traced.graph.reached([var])]
    sources.sort(key=lambda site: -traced.graph.size(latent[site]))
    raise StructureError(
        f"Site {name!r} is deterministic, so it has no density to integrate over. Name the sample "
        f"site that it is computed from{f': {sources[0]!r}' if sources else ''}."
    )


def _learn(traced: Traced, behind: Mapping[str, list[str]]) -> Choices:
    """Check the named effects, and return the choices that this run shows to be right."""
    choices, aliases, names = traced.choices, dict(traced.choices.aliases), list(traced.sites)
    triples = zip(names, names[1:], names[2:], strict=False)
    found = (triple for triple in triples if _is_completion(traced, *triple))
    completions = {whole: (seen, latent) for seen, latent, whole in found}
    behind = {**behind, **{whole: [latent] for whole, (_, latent) in completions.items()}}
    for name in choices.effects:
        site = traced.sites.get(name)
        if site is None:
            raise unknown_site(name, traced.sites)
        if site.kind == Kind.DETERMINISTIC:
            aliases[name] = _source_of(traced, name, behind[name])
        elif site.kind != Kind.EFFECT:
            what = {Kind.PARAM: "a numpyro.param", Kind.FIXED: "fixed by a handler"}
            raise StructureError(
                f"Site {name!r} is {what.get(site.kind, 'observed')}, so it cannot be integrated "
                f"out. Name a latent sample site: {traced.named(*_LATENT)}."
            )
    effects = tuple(dict.fromkeys(aliases.get(name, name) for name in choices.effects))
    # Standardising by a scale that is itself integrated would bend the integrand into a ridge.
    varying = traced.graph.reached(traced.select(Aspect.REAL, effects).values())
    plain = {name for name, var in traced.select(Aspect.SCALE, effects).items() if var in varying}
    # An effect whose prior is wholly masked has a flat one, with no scale to standardise by.
    latents = {latent for _, latent in completions.values()}
    masked = traced.select(Aspect.MASK, effects).keys() - latents
    stepwise = choices.stepwise | states.masked_in_loops(traced.sites, traced.graph, traced.vars)
    masked -= {*stepwise, *choices.scanned_effects}
    plain |= {name for name in masked if not np.any(traced.known(Aspect.MASK, name))}
    missing = frozenset(name for name in latents - set(effects) if traced.is_leaf(name))
    unstandardised = choices.unstandardised | plain
    learnt = (aliases, choices.scanned, completions, missing, stepwise)
    return Choices(effects, unstandardised, *learnt)


def trace(call: Call, effects: Iterable[str]) -> Traced:
    """Run the model symbolically, again where one run shows a better way."""
    require_float64()
    choices = Choices(tuple(effects))
    while True:
        call, jaxpr, recorder = _run(call, choices)
        if recorder.scanned is not None and choices.scanned is None:
            choices = replace(choices, scanned=recorder.scanned)
            continue
        keys = tuple(recorder.arrays)
        graph, variables = build(jaxpr, keys, choices, sparse=False)
        traced = Traced(call, choices, recorder.sites, graph, variables, jaxpr, keys)
        if (choices := _learn(traced, recorder.behind)) == traced.choices:
            return traced
