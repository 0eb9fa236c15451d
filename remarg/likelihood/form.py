"""What a model's program says about the shape of its likelihood.

Each function takes a bound model and evaluates nothing. It tells a fit how many starts to try,
whether REML applies, or that a random effect was left among the parameters.
"""

from collections.abc import Collection, Iterable

from remarg.errors import FitError
from remarg.frontend.sites import FITTED, Aspect, Kind, Support
from remarg.ir.graph import Graph, Var
from remarg.likelihood.bound import BoundModel
from remarg.proof.concavity import is_concave
from remarg.proof.degree import degrees
from remarg.proof.predictors import predictor
from remarg.proof.units import Role

_SUBJECTS = 20  # enough to show the form of a program
_PERIODIC = ("sin", "cos", "tan")
_CURVES = ("exp", "expm1", "logistic", "pow", "tanh")  # what nonlinear means are made of
_EXPONENTIALS, _MOVES = ("exp", "logistic", "logaddexp"), ("neg", "reshape")
_FEW_ELEMENTS = 300_000  # up to this much work in an evaluation, further starts cost little
_MANY_STARTS, _FEW_STARTS = 12, 4  # where an evaluation has few elements, and where it has more
_NODES, _MOST_DIMS = 3, 4  # a cheap rule has about _NODES ** dim nodes, until it is no product


def _terms(part: BoundModel, *roles: Role) -> list[Var]:
    return [term.var for term in part.table.terms if term.role in roles]


def _unconstrained(part: BoundModel, names: Iterable[str]) -> dict[str, Var]:
    """Return the values of those of some sites whose support is the real line."""
    real = [name for name in names if part.sites[name].support == Support.REAL]
    return part.traced.select(Aspect.VALUE, real)


def _predictors(graph: Graph, sources: Collection[Var], terms: list[Var]) -> set[Var]:
    """Return the linear combinations of the sources that go into nonlinear steps of the terms."""
    degree, found = degrees(graph, sources), set()
    for op in graph.needed(terms, sources):
        nonlinear = any(degree.get(var, 0) > 1 for var in op.outputs)
        for var in op.inputs if nonlinear else ():
            # Go back through shifts and scalings, so that x and -x count as one predictor.
            while degree.get(var) == 1 and var not in sources:
                inputs = [v for v in graph.producer[var].inputs if degree.get(v)]
                if len(inputs) > 1:
                    break
                var = inputs[0]
            if degree.get(var) == 1:
                found.add(var)
    return found


def _sees_one_predictor(part: BoundModel) -> bool:
    """Tell whether each row depends on its effects through one linear combination of them."""
    table = part.integrals.subsample(_SUBJECTS)
    effects = list(table.traced.select(Aspect.VALUE, part.effects).values())
    if sum(map(table.graph.size, effects)) <= table.subjects:
        return True
    terms = [term.var for term in table.terms if term.role is Role.DATA and term.units]
    return all(predictor(table.graph, effects, var) is not None for var in terms)


def starts(part: BoundModel) -> int:
    """Return how many starts a search deserves: one, if the model has the form of a GLMM."""
    traced, graph, terms = part.traced, part.traced.graph, _terms(part, Role.DATA)
    parameters = set(traced.select(Aspect.VALUE, part.named(*FITTED)).values())
    sources = set(_unconstrained(part, part.named(*FITTED)).values())
    sources |= set(traced.select(Aspect.VALUE, part.effects).values())
    ops = graph.needed(terms, sources | parameters)
    # A constrained parameter that goes through a curve on a whole column, as a rate of decay does,
    # is no mere scale. A link function is no such curve, since the linear predictor reaches it too.
    outside_predictor = graph.reached(parameters - sources) - graph.reached(sources)
    curves = {op.outputs[0] for op in ops if op.name in _CURVES} & outside_predictor
    integrators = part.integrals.integrators
    is_glmm = (
        len(_predictors(graph, sources, terms)) <= 1
        and all(graph.size(var) <= sum(map(graph.size, parameters)) for var in curves)
        and _sees_one_predictor(part)
        and not any(op.name in _PERIODIC for op in ops)
        and not (integrators and traced.select(Aspect.CODE, part.effects))
    )
    work = sum(graph.size(op.outputs[0]) for op in ops if op.outputs[0] in graph.varying)
    for integrator in integrators:
        work *= _NODES ** min(integrator.dim, _MOST_DIMS)
    return 1 if is_glmm else _MANY_STARTS if work < _FEW_ELEMENTS else _FEW_STARTS


def log_scales(part: BoundModel) -> list[str]:
    """Return the real parameters that are the log or the logit of a bounded quantity."""
    ops = part.traced.graph.needed(_terms(part, Role.DATA, Role.PRIOR))
    exponentiated = set[Var]()
    for op in reversed(ops):
        if op.name in _EXPONENTIALS or (op.name in _MOVES and op.outputs[0] in exponentiated):
            exponentiated.update(op.inputs)
    values = _unconstrained(part, part.named(*FITTED))
    return [name for name, var in values.items() if var in exponentiated]


def count_parameters(part: BoundModel) -> list[str]:
    """Return the parameters of the laws of unbounded counts, whose sums grow longer with them."""
    traced, coded = part.traced, part.traced.select(Aspect.CODE, part.effects)
    unbounded = coded.keys() - traced.select(Aspect.STATES, coded).keys()
    laws = traced.select(Aspect.PRIOR, unbounded).values()
    values = traced.select(Aspect.VALUE, part.named(*FITTED) if laws else ())
    return [
        name for name, var in values.items() if not traced.graph.reached([var]).isdisjoint(laws)
    ]


def posterior_starts(part: BoundModel) -> int:
    """Return how many starts the posterior deserves, whose priors may add modes of their own."""
    traced, real = part.traced, _unconstrained(part, part.visible(Kind.PARAMETER))
    priors = traced.select(Aspect.PRIOR, real)
    single = all(is_concave(traced.graph, [var], [priors[name]]) for name, var in real.items())
    return max(starts(part), 1 if single else _FEW_STARTS)


def require_integrated(part: BoundModel, names: Collection[str]) -> None:
    """Refuse to maximise over a random effect, whose prior the likelihood would ignore."""
    traced, terms = part.traced, _terms(part, Role.DATA, Role.PRIOR)
    priors = traced.select(Aspect.PRIOR, names)
    for name, var in traced.select(Aspect.VALUE, names).items():
        reached = traced.graph.reached([var])
        governed = [other for other, prior in priors.items() if prior in reached and other != name]
        ignored = governed and reached.isdisjoint(terms)
        for effect in governed if ignored else _scaled_vectors(part, name, names):
            raise FitError(
                f"Site {effect!r} is a random effect governed by {name!r}, but it is not "
                "integrated out, and maximum likelihood would ignore its distribution. Add it to "
                "the effects of marginalize, or use remarg.nuts."
            )


def _scaled_vectors(part: BoundModel, scale: str, names: Collection[str]) -> list[str]:
    """Return the vectors that a scale does nothing but multiply: non-centred effects."""
    graph, value = part.traced.graph, part.traced.vars[Aspect.VALUE, scale]
    if part.sites[scale].support != Support.BOUNDED or graph.size(value) > 1:
        return []
    uses = [op for op in graph.needed(_terms(part, Role.DATA)) if value in op.inputs]
    if len(uses) != 1 or uses[0].name != "mul":
        return []
    real = _unconstrained(part, names)
    return [name for name, var in real.items() if var in uses[0].inputs and graph.size(var) > 1]


def is_gaussian_in(part: BoundModel, names: Collection[str]) -> bool:
    """Tell whether the log density is quadratic in the effects and these parameters together."""
    sources = [*part.traced.select(Aspect.VALUE, names).values()]
    sources += [var for name in part.effects for var in part.traced.sources(name)]
    degree = degrees(part.traced.graph, sources)
    return all(degree.get(var, 0) <= 2 for var in _terms(part, Role.DATA, Role.PRIOR))
