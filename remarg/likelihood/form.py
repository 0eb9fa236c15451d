"""What a model's program says about the shape of its likelihood."""

from collections.abc import Collection

from remarg.errors import FitError
from remarg.frontend.sites import FITTED, Aspect, Kind, Support
from remarg.ir.graph import Graph, Var
from remarg.likelihood.bound import BoundModel
from remarg.proof.concavity import is_concave
from remarg.proof.degree import degrees
from remarg.proof.units import Role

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


def starts(part: BoundModel) -> int:
    """Return how many starts a search deserves: one, if the model has the form of a GLMM."""
    traced, graph = part.traced, part.traced.graph
    terms = [part.table.terms[i].var for i in part.table.numbers([Role.DATA])]
    values = traced.select(Aspect.VALUE, traced.named(*FITTED))
    real = [var for name, var in values.items() if traced.sites[name].support == Support.REAL]
    sources = {*real, *traced.select(Aspect.VALUE, part.effects).values()}
    ops = graph.needed(terms, [*sources, *values.values()])
    # A constrained parameter that bends a whole column, as a rate does, is no mere scale.
    bent = graph.reached(set(values.values()) - sources)
    curves = [op for op in ops if op.name in _CURVES and op.outputs[0] in bent]
    curves = [
        op for op in curves if graph.size(op.outputs[0]) > sum(map(graph.size, values.values()))
    ]
    linear, integrators = graph.reached(sources), part.integrals.marginal.integrators
    plain = (
        len(_predictors(graph, sources, terms)) <= 1
        and all(op.outputs[0] in linear for op in curves)
        and not any(op.name in _WAVES for op in ops)
        and not (integrators and traced.select(Aspect.CODE, part.effects))
    )
    work = sum(graph.size(op.outputs[0]) for op in ops if op.outputs[0] in graph.varying)
    for integrator in integrators:
        work *= 3 ** min(integrator.dim, 4)
    return 1 if plain else _MANY_STARTS if work < _FEW_ELEMENTS else _FEW_STARTS


def posterior_starts(part: BoundModel) -> int:
    """Return how many starts the posterior deserves, whose priors may add modes of their own."""
    traced = part.traced
    real = [
        name for name in part.visible(Kind.PARAMETER) if traced.sites[name].support == Support.REAL
    ]
    priors = traced.select(Aspect.PRIOR, real)
    single = all(
        is_concave(traced.graph, [traced.vars[Aspect.VALUE, n]], [priors[n]]) for n in real
    )
    return max(starts(part), 1 if single else _FEW_STARTS)


def require_integrated(part: BoundModel, names: Collection[str]) -> None:
    """Refuse to maximise over a random effect, whose prior the likelihood would ignore."""
    traced, graph = part.traced, part.traced.graph
    terms = [part.table.terms[i].var for i in part.table.numbers([Role.DATA, Role.PRIOR])]
    values = traced.select(Aspect.VALUE, names)
    for name, var in values.items():
        reached = graph.reached([var])
        governed = [
            n for n, v in traced.select(Aspect.PRIOR, names).items() if v in reached and n != name
        ]
        ignored = governed and reached.isdisjoint(terms)
        effect = governed[0] if ignored else _scaled_vector(part, name, values)
        if effect is not None:
            raise FitError(
                f"Site {effect!r} is a random effect governed by {name!r}, but it is not "
                "integrated out, and maximum likelihood would ignore its distribution. Add it to "
                "the effects of marginalize, or use remarg.nuts."
            )


def _scaled_vector(part: BoundModel, scale: str, values: dict[str, Var]) -> str | None:
    """Return a vector that enters only as a multiple of a scale: a non-centred effect."""
    traced, graph = part.traced, part.traced.graph
    if traced.sites[scale].support != Support.BOUNDED or graph.size(values[scale]) > 1:
        return None
    terms = [part.table.terms[i].var for i in part.table.numbers([Role.DATA])]
    uses = [op for op in graph.needed(terms) if values[scale] in op.inputs]
    if len(uses) != 1 or uses[0].name != "mul":
        return None
    for name, var in values.items():
        if (
            var in uses[0].inputs
            and graph.size(var) > 1
            and traced.sites[name].support == Support.REAL
        ):
            return name
    return None


def is_gaussian_in(part: BoundModel, names: Collection[str]) -> bool:
    """Tell whether the log density is quadratic in the effects and these parameters together."""
    traced = part.traced
    sources = [*traced.select(Aspect.VALUE, names).values()]
    sources += [var for name in part.effects for var in traced.sources(name)]
    degree = degrees(traced.graph, sources)
    terms = part.table.numbers([Role.DATA, Role.PRIOR])
    return all(degree.get(part.table.terms[i].var, 0) <= 2 for i in terms)
