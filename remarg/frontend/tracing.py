"""Trace a model, with its data concrete, into a graph of every site's arrays."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import jax
import numpy as np

from remarg.backend.function import extract
from remarg.backend.hybrid_jit import require_float64
from remarg.errors import RemargError, StructureError
from remarg.frontend import arguments
from remarg.frontend.call import ONE_AT_A_TIME, Call, unknown_site
from remarg.frontend.recorder import Choices, Recorder
from remarg.frontend.sites import Aspect, Key, Kind, Site
from remarg.ir.build import Builder
from remarg.ir.graph import Graph, Var
from remarg.proof.units import Term

_ON_TRACERS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


@dataclass(frozen=True)
class Traced:
    """A model's sites and graph. `vars` finds an array by (what, site)."""

    call: Call
    choices: Choices
    sites: Mapping[str, Site]
    graph: Graph
    vars: Mapping[Key, Var]
    jaxpr: Any
    keys: tuple[Key, ...]

    def named(self, *kinds: Kind) -> list[str]:
        return [name for name, site in self.sites.items() if site.kind in kinds]

    def select(self, what: Aspect, names: Iterable[str]) -> dict[str, Var]:
        """Return one kind of array for those of the sites that have it."""
        return {name: self.vars[what, name] for name in names if (what, name) in self.vars}

    def known(self, what: Aspect, name: str) -> np.ndarray | None:
        """Return an array if the data alone decide it."""
        return self.graph.values.get(self.vars.get((what, name), -1))

    def varies(self, what: Aspect, name: str) -> bool:
        """Tell whether an effect reaches an array."""
        return self.vars.get((what, name)) in self.graph.varying

    def sources(self, name: str) -> tuple[Var, ...]:
        """Return the variables by which an effect is integrated."""
        return tuple(
            self.vars[key] for key in [(Aspect.REAL, name), (Aspect.CODE, name)] if key in self.vars
        )

    def counted(self, term: Term) -> np.ndarray:
        """Return which of a term's elements are not known to be masked."""
        mask, shape = self.known(Aspect.MASK, term.site), self.graph.shapes[term.var]
        if mask is None and self.sites[term.site].kind == Kind.FACTOR:
            return ~self.graph.known_zeros(term.var)
        fits = mask is not None and mask.ndim <= len(shape)
        if (
            mask is not None
            and fits
            and all(n in (1, m) for n, m in zip(mask.shape[::-1], shape[::-1], strict=False))
        ):
            return np.broadcast_to(mask, shape)
        return np.ones(shape, bool)

    def masked(self, name: str) -> np.ndarray:
        """Return which elements of a site's value are known to be masked."""
        site, mask = self.sites[name], self.known(Aspect.MASK, name)
        rows = np.broadcast_to(False if mask is None else ~mask, site.shape[: site.free])
        return np.broadcast_to(
            np.expand_dims(rows, tuple(range(site.free, len(site.shape)))), site.shape
        )

    def is_leaf(self, name: str) -> bool:
        """Tell whether no other site's density uses a latent site."""
        reached = self.graph.reached([self.vars[Aspect.VALUE, name]])
        densities = [
            key for key in self.vars if key[0] in (Aspect.DATA, Aspect.PRIOR) and key[1] != name
        ]
        return not any(self.vars[key] in reached for key in densities)

    def somewhere(
        self,
        outputs: Mapping[Any, Var],
        alike: bool = False,
        given: Mapping[Any, Any] | None = None,
    ) -> dict[Any, np.ndarray]:
        """Evaluate arrays at a point where no parameter or effect is special, as 0 would be.

        Parameters
        ----------
        alike
            Whether all elements of an effect have one value, so that their order does not matter.
        given
            Other values for some of the marks, by (what, site).
        """
        point: dict[Key, Any] = {}
        for (what, name), var in self.vars.items():
            places = sum(np.indices(self.graph.shapes[var], sparse=True), np.zeros((), int))
            places = places * (what == Aspect.FREE or not alike)
            if what in (Aspect.FREE, Aspect.REAL):
                point[what, name] = 0.3 + np.cos(places + sum(name.encode())) / 5
            elif what == Aspect.CODE:
                point[what, name] = 1 - places % 2
        point |= given or {}
        function = extract(self.graph, {key: self.vars[key] for key in point}, outputs)
        return function.on_host(point)

    def sparse(self) -> "Traced":
        """Return the same model with the known zeros in its products cut out."""
        graph, variables = _build(self.jaxpr, self.keys, sparse=True)
        return replace(self, graph=graph, vars=variables)


def _build(jaxpr: Any, keys: Iterable[Key], sparse: bool) -> tuple[Graph, Any]:
    builder = Builder(sparse=sparse)
    outputs = builder.add(jaxpr, [builder.graph.constant(0.0)])
    variables: dict[Any, Var] = dict(zip(keys, outputs, strict=True))
    for mark, var in builder.graph.marks.items():
        aspect, name = mark.split(" ", 1)
        variables[Aspect(aspect), name] = var
    return builder.graph, variables


def _record(call: Call, choices: Choices, recorders: list[Recorder]) -> Any:
    def run(zero: Any) -> list[Any]:
        recorders.append(Recorder(choices, zero))
        with ONE_AT_A_TIME, recorders[-1]:
            call()
        return list(recorders[-1].arrays.values())

    return jax.make_jaxpr(run)(np.zeros(()))


def _forms(call: Call) -> list[Call]:
    """Return the ways to run a model, from numpyro's own to those that help it the most."""
    leaves = jax.tree.leaves((call.args, dict(call.kwargs)))
    has_column, has_table = (
        any(map(is_one, leaves)) for is_one in (arguments.is_column, arguments.is_table)
    )
    helped = (
        [(False, False)] + [(True, False)] * has_column + [(True, True)] * (has_column or has_table)
    )
    forms = [
        replace(call, eager=eager, columns=columns, tables=tables)
        for eager, (columns, tables) in product((False, True), helped)
    ]
    # A call that has run before is tried first as it ran then.
    return sorted(
        forms,
        key=lambda f: (f.eager, f.columns, f.tables) != (call.eager, call.columns, call.tables),
    )


def _run(given: Call, choices: Choices) -> tuple[Call, Any, Recorder]:
    """Trace the first form of a call that runs, or say why none does."""
    errors = []
    recorders: list[Recorder] = []
    for call in _forms(given):
        try:
            return call, _record(call, choices, recorders), recorders[-1]
        except RemargError:
            raise
        except Exception as error:
            errors.append(error)
    if arguments.has_empty((given.args, dict(given.kwargs))):
        raise StructureError("The data are empty: an argument has no rows.") from errors[0]
    if recorders[-1].wanted_key:
        raise StructureError(
            "The model draws random numbers of its own, by numpyro.prng_key or at a latent site "
            "under `block`, so its density is not a function of its sites. Leave that site "
            "visible, or fix it with `substitute` or `seed` inside the `block`."
        ) from errors[-1]
    raise StructureError(f"The model does not run on these data: {_why(errors[-1])}") from errors[
        -1
    ]


def _why(error: Exception) -> str:
    if not isinstance(error, _ON_TRACERS):
        return f"{type(error).__name__}: {error}"
    return (
        f"{str(error).splitlines()[0].rstrip('.')}. numpy, pandas, `if` and `int` cannot take a "
        "sampled value: use jax.numpy on arrays, and jnp.where to choose."
    )


def _completions(traced: Traced) -> dict[str, tuple[str, str]]:
    """Find what `obs_mask` makes: a site that takes each element from one of the two before it."""
    found, names = {}, list(traced.sites)
    for seen, latent, whole in zip(names, names[1:], names[2:], strict=False):
        kinds = [traced.sites[name].kind for name in (seen, latent, whole)]
        if kinds not in (
            [Kind.OBSERVED, k, Kind.DETERMINISTIC] for k in (Kind.PARAMETER, Kind.EFFECT)
        ):
            continue
        shapes = {traced.sites[name].shape for name in (seen, latent, whole)}
        if (Aspect.MASK, latent) not in traced.vars or len(shapes) > 1:
            continue
        wanted = traced.select(Aspect.VALUE, (seen, latent, whole))
        if not traced.graph.reached(traced.graph.foreign).isdisjoint(wanted.values()):
            found[whole] = (seen, latent)  # the data are traced, so only the form can be judged
            continue
        values = traced.somewhere(wanted)
        taken = [(values[whole] == values[part]) | traced.masked(part) for part in (seen, latent)]
        if np.all(taken[0] & taken[1] | np.isnan(values[whole])):
            found[whole] = (seen, latent)
    return found


def _source_of(traced: Traced, name: str, made: list[str]) -> str:
    """Return the sample site behind a deterministic one, if `reparam` or `obs_mask` made it."""
    if len(made) == 1:
        return made[0]
    target = traced.vars[Aspect.VALUE, name]
    latent = traced.select(Aspect.VALUE, traced.named(Kind.PARAMETER, Kind.EFFECT))
    sources = [site for site, var in latent.items() if target in traced.graph.reached([var])]
    sources.sort(key=lambda site: -traced.graph.size(latent[site]))
    raise StructureError(
        f"Site {name!r} is deterministic, so it has no density to integrate over. Name the sample "
        f"site that it is computed from{f': {sources[0]!r}' if sources else ''}."
    )


def _learn(traced: Traced, behind: Mapping[str, list[str]]) -> Choices:
    """Check the named effects, and return the choices that this run shows to be right."""
    choices, graph = traced.choices, traced.graph
    aliases, completions = dict(choices.aliases), _completions(traced)
    for name in choices.effects:
        site = traced.sites.get(name)
        if site is None:
            raise unknown_site(name, traced.sites)
        if site.kind == Kind.DETERMINISTIC:
            made = [completions[name][1]] if name in completions else behind[name]
            aliases[name] = _source_of(traced, name, made)
        elif site.kind != Kind.EFFECT:
            what = {Kind.PARAM: "a numpyro.param", Kind.FIXED: "fixed by a handler"}
            raise StructureError(
                f"Site {name!r} is {what.get(site.kind, 'observed')}, so it cannot be integrated "
                f"out. Name a latent sample site: {traced.named(Kind.PARAMETER, Kind.EFFECT)}."
            )
    effects = tuple(dict.fromkeys(aliases.get(name, name) for name in choices.effects))
    # Standardising by a scale that is itself integrated would bend the integrand into a ridge.
    moving = graph.reached(traced.select(Aspect.REAL, effects).values())
    literal = {name for name, var in traced.select(Aspect.SCALE, effects).items() if var in moving}
    latents = {latent for _, latent in completions.values()}
    flat = set(traced.select(Aspect.MASK, effects)) - latents
    literal.update(name for name in flat if not np.any(traced.known(Aspect.MASK, name)))
    missing = frozenset(name for name in latents - set(effects) if traced.is_leaf(name))
    return Choices(
        effects, choices.literal | literal, aliases, choices.scanned, completions, missing
    )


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
        graph, variables = _build(jaxpr, keys, sparse=False)
        traced = Traced(call, choices, recorder.sites, graph, variables, jaxpr, keys)
        if (choices := _learn(traced, recorder.behind)) == traced.choices:
            return traced
