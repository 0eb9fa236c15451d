"""Trace a model, with its data concrete, into a graph of every site's arrays."""

import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from remarg.errors import RemargError, StructureError
from remarg.model import arguments
from remarg.model.recorder import Choices, Recorder, Site
from remarg.program.build import Builder
from remarg.program.graph import Graph, Var
from remarg.program.steered import require_float64
from remarg.structure.units import Term

_REPARAMETERISED = ("_decentered", "_base", "_normal", "_unwrapped")
_ON_TRACERS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)
_NEEDS_VALUES = (*_ON_TRACERS, TypeError)


@dataclass(frozen=True)
class Call:
    """A model and the arguments to run it on."""

    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    eager: bool = False  # whether the model reads the values of `jnp` results
    matrices: bool = False  # whether it computes with a table as a whole, as in `X @ beta`

    def __call__(self) -> Any:
        given = (self.args, dict(self.kwargs))
        args, kwargs = arguments.plain(given, matrices=True) if self.matrices else given
        with jax.ensure_compile_time_eval() if self.eager else nullcontext():
            return self.model(*args, **kwargs)

    def changed(self, changes: Mapping[str, Any] | None) -> "Call":
        """Replace some arguments by name. A number stands for a whole column of it."""
        if changes is None:
            return self
        if not isinstance(changes, Mapping):
            raise StructureError("Give the model's new arguments as a dict, by name.")
        signature = inspect.signature(self.model)
        positional = dict(zip(signature.parameters, self.args, strict=False))
        args, kwargs = list(self.args), dict(self.kwargs)
        open_ended = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        for name, value in arguments.plain(dict(changes)).items():
            if name not in signature.parameters and not open_ended:
                raise unknown_site(name, signature.parameters, "argument")
            old: Any = positional.get(name, kwargs.get(name))
            if np.isscalar(value) and getattr(old, "shape", None):
                value = np.full(np.shape(old), value)
            elif self.matrices and arguments.is_table(old) and arguments.is_table(value):
                if missing := [column for column in old.columns if column not in value.columns]:
                    raise StructureError(f"The new table {name!r} lacks the columns {missing}.")
                value = value[list(old.columns)]
            if name in positional:
                args[list(positional).index(name)] = value
            else:
                kwargs[name] = value
        return replace(self, args=tuple(args), kwargs=kwargs)

    def on(self, function: Callable[..., Any]) -> "Call":
        return replace(self, model=function)


@dataclass(frozen=True)
class Traced:
    """A model's sites and graph. `vars` finds an array by (what, site)."""

    call: Call
    choices: Choices
    sites: Mapping[str, Site]
    graph: Graph
    vars: Mapping[tuple[str, str], Var]
    jaxpr: Any
    keys: tuple[tuple[str, str], ...]

    def named(self, *kinds: str) -> list[str]:
        return [name for name, site in self.sites.items() if site.kind in kinds]

    def select(self, what: str, names: Iterable[str]) -> dict[str, Var]:
        """Return one kind of array for those of the sites that have it."""
        return {name: self.vars[what, name] for name in names if (what, name) in self.vars}

    def known(self, what: str, name: str) -> np.ndarray | None:
        """Return an array if the data alone decide it."""
        return self.graph.values.get(self.vars.get((what, name), -1))

    def varies(self, what: str, name: str) -> bool:
        """Tell whether an effect reaches an array."""
        return self.vars.get((what, name)) in self.graph.varying

    def sources(self, name: str) -> tuple[Var, ...]:
        """Return the variables by which an effect is integrated."""
        return tuple(self.vars[key] for key in [("real", name), ("code", name)] if key in self.vars)

    def counted(self, term: Term) -> np.ndarray:
        """Return which of a term's elements are not known to be masked."""
        mask, shape = self.known("mask", term.site), self.graph.shapes[term.var]
        return mask if mask is not None and mask.shape == shape else np.ones(shape, bool)

    def sparse(self) -> "Traced":
        """Return the same model with the known zeros in its products cut out."""
        graph, variables = _build(self.jaxpr, self.keys, sparse=True)
        return replace(self, graph=graph, vars=variables)


def _build(jaxpr: Any, keys: Iterable[tuple[str, str]], sparse: bool) -> tuple[Graph, Any]:
    builder = Builder(sparse=sparse)
    outputs = builder.add(jaxpr, [builder.graph.constant(0.0)])
    variables: dict[Any, Var] = dict(zip(keys, outputs, strict=True))
    variables.update({tuple(name.split(" ", 1)): var for name, var in builder.graph.marks.items()})
    return builder.graph, variables


def _record(call: Call, choices: Choices) -> tuple[Call, Any, Recorder]:
    recorders = []

    def run(zero: Any) -> list[Any]:
        recorders.append(Recorder(choices, zero))
        with recorders[0]:
            call()
        return list(recorders[0].arrays.values())

    return call, jax.make_jaxpr(run)(np.zeros(())), recorders[0]


def _attempt(given: Call, choices: Choices) -> tuple[Call, Any, Recorder]:
    """Trace on plain arrays; a model may instead need its columns, or jnp results, as they are."""
    args, kwargs = arguments.plain((given.args, dict(given.kwargs)))
    call = Call(given.model, args, kwargs, matrices=given.matrices)
    try:
        return _record(call, choices)
    except _NEEDS_VALUES:
        return _record(replace(call, eager=True), choices)
    except AttributeError:
        return _record(replace(given, eager=True), choices)


def _run(given: Call, choices: Choices) -> tuple[Call, Any, Recorder]:
    """Trace with the tables as they are or else as matrices, or say why neither runs."""
    data, errors = (given.args, dict(given.kwargs)), []
    has_table = any(map(arguments.is_table, jax.tree.leaves(data)))
    for matrices in (False, True)[: 1 + has_table]:
        try:
            return _attempt(replace(given, matrices=matrices), choices)
        except RemargError:
            raise
        except Exception as error:
            errors.append(error)
    if arguments.has_empty(data):
        raise StructureError("The data are empty: an argument has no rows.") from errors[0]
    raise StructureError(f"The model does not run on these data: {_why(errors[0])}") from errors[0]


def _why(error: Exception) -> str:
    if not isinstance(error, _ON_TRACERS):
        return f"{type(error).__name__}: {error}"
    return (
        f"{str(error).splitlines()[0].rstrip('.')}. numpy, pandas, `if` and `int` cannot take a "
        "sampled value: use jax.numpy on arrays, and jnp.where to choose."
    )


def unknown_site(name: str, known: Iterable[str], role: str = "site") -> StructureError:
    """Describe a name that is not in the model, with the nearest that is."""
    known = list(known)
    near = difflib.get_close_matches(str(name), known, 1, 0.5)
    advice = f"Did you mean {near[0]!r}? " if near else ""
    return StructureError(f"The model has no {role} {name!r}. {advice}Its {role}s are {known}.")


def _behind(traced: Traced, name: str) -> str:
    """Return the sample site that a reparameterisation put behind a named one."""
    for suffix in _REPARAMETERISED:
        if name + suffix in traced.named("parameter", "effect"):
            return name + suffix
    target = traced.vars["value", name]
    latent = traced.select("value", traced.named("parameter", "effect"))
    sources = [site for site, var in latent.items() if target in traced.graph.reached([var])]
    sources.sort(key=lambda site: -traced.graph.size(latent[site]))
    raise StructureError(
        f"Site {name!r} is deterministic, so it has no density to integrate over. Name the sample "
        f"site that it is computed from{f': {sources[0]!r}' if sources else ''}."
    )


def _learn(traced: Traced) -> Choices:
    """Check the named effects, and return the choices that this run shows to be right."""
    choices, graph = traced.choices, traced.graph
    aliases = dict(choices.aliases)
    for name in choices.effects:
        site = traced.sites.get(name)
        if site is None:
            raise unknown_site(name, traced.sites)
        if site.kind == "deterministic":
            aliases[name] = _behind(traced, name)
        elif site.kind != "effect":
            what = "a numpyro.param" if site.kind == "param" else "observed"
            raise StructureError(
                f"Site {name!r} is {what}, so it cannot be integrated out. Name a latent sample "
                f"site: {traced.named('parameter', 'effect')}."
            )
    effects = tuple(dict.fromkeys(aliases.get(name, name) for name in choices.effects))
    # Standardising by a scale that is itself integrated would bend the integrand into a ridge.
    moving = graph.reached(traced.select("real", effects).values())
    literal = {name for name, var in traced.select("scale", effects).items() if var in moving}
    literal.update(n for n in traced.select("mask", effects) if not np.all(traced.known("mask", n)))
    return Choices(effects, choices.literal | literal, aliases, choices.scanned)


def trace(call: Call, effects: Iterable[str]) -> Traced:
    """Run the model symbolically, again where one run shows a better way."""
    require_float64()
    choices = Choices(tuple(effects))
    while True:
        ready, jaxpr, recorder = _run(call, choices)
        if recorder.scanned is not None and choices.scanned is None:
            choices = replace(choices, scanned=recorder.scanned)
            continue
        keys = tuple(recorder.arrays)
        graph, variables = _build(jaxpr, keys, sparse=False)
        traced = Traced(ready, choices, recorder.sites, graph, variables, jaxpr, keys)
        choices = _learn(traced)
        if (choices.effects, choices.literal) == (traced.choices.effects, traced.choices.literal):
            return traced
