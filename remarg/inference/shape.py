"""What a model's program says about the shape of its likelihood."""

from collections.abc import Collection

from remarg.errors import FitError
from remarg.likelihood.part import Part
from remarg.program.graph import Graph, Var
from remarg.quadrature.discrete import Finite
from remarg.structure.concavity import is_concave
from remarg.structure.degree import degrees

_WAVES = ("sin", "cos", "tan")
_CURVES = ("exp", "expm1", "logistic", "pow", "tanh")
_FEW_ELEMENTS = 300_000
_MANY_STARTS, _FEW_STARTS = 12, 4  # where an evaluation has few elements, and where it has more


def _predictors(graph: Graph, sources: Collection[Var], terms: list[Var]) -> set[Var]:
    """Return the linear combinations of the sources that go into nonlinear steps of the terms."""
    degree, found = degrees(graph, sources), set()
    for op in graph.needed(terms, sources):
        nonlinear = any(degree.get(var, 0) > 1 for var in op.outputs)
        for var in op.inputs if nonlinear else ():
            while degree.get(var) == 1 and var not in sources:
                inputs = [v for v in graph.producer[var].inputs if degree.get(v)]
                if len(inputs) > 1:
                    break
                var = inputs[0]
            found |= {var} if degree.get(var) == 1 else set()
    return found


def starts(part: Part) -> int:
    """Return how many starts a search deserves: one, if the model has the form of a GLMM."""
    traced, graph = part.traced, part.traced.graph
    terms = [part.proved.terms[i].var for i in part.proved.numbers(["data"])]
    values = traced.select("value", traced.named("parameter", "param"))
    real = [var for name, var in values.items() if traced.sites[name].support == "real"]
    sources = {*real, *traced.select("value", part.proved.units).values()}
    ops = graph.needed(terms, [*sources, *values.values()])
    # A constrained parameter that bends a whole column, as a rate does, is no mere scale.
    bent = graph.reached(set(values.values()) - sources)
    curves = [op for op in ops if op.name in _CURVES and op.outputs[0] in bent]
    curves = [
        op for op in curves if graph.size(op.outputs[0]) > sum(map(graph.size, values.values()))
    ]
    linear = graph.reached(sources)
    plain = (
        len(_predictors(graph, sources, terms)) <= 1
        and all(op.outputs[0] in linear for op in curves)
        and not any(op.name in _WAVES for op in ops)
        and not any(isinstance(stage, Finite) for stage in part.stages)
    )
    work = sum(graph.size(op.outputs[0]) for op in ops if op.outputs[0] in graph.varying)
    for stage in part.stages:
        work *= 3 ** min(stage.dim, 4)
    return 1 if plain else _MANY_STARTS if work < _FEW_ELEMENTS else _FEW_STARTS


def posterior_starts(part: Part) -> int:
    """Return how many starts the posterior deserves, whose priors may add modes of their own."""
    traced = part.traced
    real = [name for name in part.visible("parameter") if traced.sites[name].support == "real"]
    priors = traced.select("prior", real)
    single = all(is_concave(traced.graph, [traced.vars["value", n]], [priors[n]]) for n in real)
    return max(starts(part), 1 if single else _FEW_STARTS)


def require_integrated(part: Part, names: Collection[str]) -> None:
    """Refuse to maximise over a random effect, whose prior the likelihood would ignore."""
    traced, graph = part.traced, part.traced.graph
    terms = [part.proved.terms[i].var for i in part.proved.numbers(["data", "prior"])]
    values = traced.select("value", names)
    for name, var in values.items():
        reached = graph.reached([var])
        governed = [
            n for n, v in traced.select("prior", names).items() if v in reached and n != name
        ]
        ignored = governed and reached.isdisjoint(terms)
        effect = governed[0] if ignored else _scaled_vector(part, name, values)
        if effect is not None:
            raise FitError(
                f"Site {effect!r} is a random effect governed by {name!r}, but it is not "
                "integrated out, and maximum likelihood would ignore its distribution. Add it to "
                "the effects of marginalize, or use remarg.nuts."
            )


def _scaled_vector(part: Part, scale: str, values: dict[str, Var]) -> str | None:
    """Return a vector that enters only as a multiple of a scale: a non-centred effect."""
    traced, graph = part.traced, part.traced.graph
    if traced.sites[scale].support != "bounded" or graph.size(values[scale]) > 1:
        return None
    terms = [part.proved.terms[i].var for i in part.proved.numbers(["data"])]
    uses = [op for op in graph.needed(terms) if values[scale] in op.inputs]
    if len(uses) != 1 or uses[0].name != "mul":
        return None
    for name, var in values.items():
        if var in uses[0].inputs and graph.size(var) > 1 and traced.sites[name].support == "real":
            return name
    return None


def is_gaussian_in(part: Part, names: Collection[str]) -> bool:
    """Tell whether the log density is quadratic in the effects and these parameters together."""
    traced = part.traced
    sources = [*traced.select("value", names).values()]
    sources += [var for name in part.proved.units for var in traced.sources(name)]
    degree = degrees(traced.graph, sources)
    terms = part.proved.numbers(["data", "prior"])
    return all(degree.get(part.proved.terms[i].var, 0) <= 2 for i in terms)
