"""One model bound to one set of data."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from remarg.errors import AccuracyError, StructureError
from remarg.likelihood.marginal import Marginal, Unreached
from remarg.model import checks, padding, subjects
from remarg.model.call import Call, unknown_site
from remarg.model.layout import Layout
from remarg.model.naming import Naming
from remarg.model.proved import Proved, flag, prove
from remarg.model.rows import Rows, declared_owners
from remarg.model.tracing import Traced, trace
from remarg.program import function
from remarg.program.pytree import is_traced
from remarg.quadrature.rules import GaussHermite
from remarg.quadrature.sobol import Sobol
from remarg.quadrature.task import Effort

JOINT = ("prior", "data")


@dataclass(frozen=True)
class Options:
    """The arguments of `marginalize`, other than the model."""

    effects: tuple[str, ...]
    tol: float | None = None
    rule: GaussHermite | None = None
    counts: Any = None
    weights: Any = None
    subjects: Any = None
    coords: Any = None
    dims: Any = None


class Part:
    """The proved structure of a model on its data, and the functions compiled from it.

    Parameters
    ----------
    targets
        Deterministic sites whose means are wanted. With any, nothing need be observed.
    traced
        The call's trace, if it has been made already.
    """

    def __init__(
        self,
        call: Call,
        options: Options,
        targets: Collection[str] = (),
        traced: Traced | None = None,
    ) -> None:
        self.call, self.options = call, options
        traced = traced or trace(call, options.effects)
        run = traced.call

        def data(option: Any) -> Any:
            return run.on(option)() if callable(option) else option

        if not targets:
            checks.check_outcomes(traced)
        self.naming = Naming(traced.sites, data(options.coords), options.dims)
        given = data(options.subjects)
        named = given if isinstance(given, Mapping) else ()
        self.proved = proved = prove(traced, self.naming, targets, named)
        self.traced: Traced = proved.traced
        self.optional = [*sorted(traced.choices.missing), *traced.named("param")]
        declared, count = declared_owners(self.traced, given, proved.grouping.subjects)
        dim, labels = subjects.identify(proved, self.naming, count)
        self.rows = Rows(proved, self.naming, declared, count)
        self.subjects = subjects.Subjects(
            dim,
            labels,
            self.rows.present,
            subjects.per_subject("counts", data(options.counts), count),
            subjects.per_subject("weights", data(options.weights), count),
        )
        for option in ("counts", "weights"):
            if getattr(self.subjects, option) is not None and self.rows.unplaced:
                raise self.rows.unplaced[0].refusal(f"the use of `{option}`")
        self.repeated: frozenset[str] = frozenset()
        self._sizes = padding.permitted(proved, padding.evened(proved, count))
        self._cache: dict[Any, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Part, (self.call, self.options)

    def _copy(self, **changes: Any) -> "Part":
        other = object.__new__(Part)
        vars(other).update(vars(self), _cache={}, **changes)
        return other

    def among_others(self, sizes: Mapping[int, int], repeated: frozenset[str]) -> "Part":
        """Return a copy to be one part of several.

        Parameters
        ----------
        sizes
            Other lengths for the axes of its compiled functions.
        repeated
            The sites whose terms of no subject another part counts.
        """
        sizes = padding.permitted(self.proved, sizes)
        if (sizes, repeated) == (self._sizes, self.repeated):
            return self
        other = self._copy(_sizes=sizes, repeated=repeated)
        for name in ("frame", "marginal", "unreached", "stages"):
            vars(other).pop(name, None)
        return other

    @cached_property
    def frame(self) -> Proved:
        """The model as it is compiled. Each array may be longer than the model's own."""
        return padding.padded(self.proved, self._sizes)

    def cached(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def layout(self, roles: Sequence[str] = JOINT, averaged: Sequence[int] = ()) -> Layout:
        """Return the stages for the posterior or the prior of the effects.

        A fixed rule places its nodes for the likelihood alone. Means and draws keep it only where
        the automatic rules may be out of reach.
        """
        grouping, rule = self.proved.grouping, self.options.rule
        real = self.traced.select("real", self.proved.units).values()
        wide = sum(map(self.traced.graph.size, real)) > 3 * len(self.subjects)
        kept = rule and rule.n == 1 and "data" in roles and (len(grouping.factors) > 1 or wide)
        return Layout(self.frame, roles, rule if kept else None, self.options.tol, averaged)

    @cached_property
    def marginal(self) -> Marginal:
        options, integrand = self.options, None
        if self.proved.units:
            integrand = Layout(self.frame, JOINT, options.rule, options.tol).integrand()
        multipliers = self.subjects.multipliers
        if idle := self.unreached.size - len(multipliers):
            multipliers = np.append(multipliers, np.zeros(idle))
        return Marginal(integrand, self.unreached, function.on_device(multipliers))

    @cached_property
    def unreached(self) -> Unreached:
        return Unreached.of(self.proved, self.frame, self._sizes, self.rows, self.repeated)

    @cached_property
    def hidden(self) -> set[str]:
        """The sites that the marginal stands in for, or that have no one value under it."""
        traced = self.traced
        sources = traced.select("value", [*self.proved.units, *traced.choices.missing])
        reached = traced.graph.reached(sources.values())
        unsettled = {name for name in traced.sites if traced.vars["value", name] in reached}
        return unsettled | set(traced.named("observed", "factor"))

    @cached_property
    def stages(self) -> Sequence[Any]:
        return self.marginal.stages

    @cached_property
    def levels(self) -> int:
        """The most units with observations that any one grouping factor has."""
        factors, data = self.proved.grouping.factors, self.proved.numbers(["data"])
        if len(factors) < 2:
            return int(self.subjects.present.sum())
        return max(int(factor.used(data).sum()) for factor in factors)

    def visible(self, *kinds: str) -> tuple[str, ...]:
        """Return the sites of some kinds that no effect reaches.

        A param that only sets how far `reparam` centres a site is no part of the model.
        """
        sites = (self.traced.sites[name] for name in self.traced.named(*kinds))
        own = (site.name for site in sites if not (site.kind == "param" and site.auxiliary))
        return tuple(name for name in own if name not in self.hidden)

    def standing_for(self, marginal: Any) -> "Part":
        """Return a copy in which a likelihood that needs no integral replaces the marginal."""
        return self._copy(marginal=marginal, stages=())

    def tolerance(self, stages: Sequence[Any]) -> float:
        many = any(isinstance(stage, Sobol) for stage in stages)
        return self.options.tol or (1e-3 if many else 1e-6)

    @cached_property
    def effort(self) -> Effort:
        return Effort(self.tolerance(self.stages))

    def function(self, inputs: Mapping[Any, int], outputs: Mapping[Any, int]) -> function.Function:
        """Return some of the traced arrays as a function of the parameters and other marks."""
        return function.extract(self.traced.graph, {**self.proved.inputs, **inputs}, outputs)

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        names = [*self.optional, *self.proved.flags]
        return self.function({}, {name: self.proved.inputs[name] for name in names}).on_host({})

    def params(self, params: Mapping[str, Any] | None) -> dict[str, Any]:
        """Check the user's parameters, and return the inputs of the compiled functions."""
        names = self.traced.named("parameter", "param")
        required = [name for name in names if name not in self.optional]
        given = self.values("params", params, names, required)
        if not is_traced(given):
            self._check_supports(given)
        return self.inputs(given)

    def inputs(self, given: dict[str, Any]) -> dict[str, Any]:
        """Complete the parameters with the defaults of those that may be left out."""
        flags = {flag(name): np.array(True) for name in given}
        return self._defaults | given | {k: v for k, v in flags.items() if k in self._defaults}

    def values(
        self, argument: str, given: Any, names: Collection[str], required: Collection[str]
    ) -> dict[str, Any]:
        """Check a dict of site values, and return those that are named, as arrays."""
        given = {} if given is None else given
        if not isinstance(given, Mapping):
            raise StructureError(
                f"`{argument}` must be a dict of values by site, such as fit.params, not "
                f"{type(given).__name__}."
            )
        for name in given:
            if name not in self.traced.sites:
                raise StructureError(f"In `{argument}`: {unknown_site(name, names)}")
            site, held = self.traced.sites[name], self.traced.known("value", name)
            fixed = site.kind == "fixed" or site.conditioned
            if fixed and held is not None and not is_traced(given) and np.any(given[name] != held):
                raise StructureError(
                    f"`{argument}` gives {name!r} a value, but a handler fixes it at another. "
                    "Leave it out."
                )
        if missing := [name for name in required if name not in given]:
            raise StructureError(
                f"`{argument}` has no value for {missing}. Give one for each of {list(required)}; "
                "if one is an outcome, pass its observations to the model."
            )
        values = {}
        for name in filter(given.__contains__, names):
            value: Any = given[name]
            shape, dtype = self.traced.sites[name].shape, self.dtype(name)
            value = (jnp if is_traced(value) else np).asarray(value, dtype)
            if value.shape != shape:
                raise StructureError(
                    f"`{argument}[{name!r}]` has shape {value.shape}, but the site has shape "
                    f"{shape}."
                )
            values[name] = value
        return values

    def dtype(self, name: str) -> Any:
        return self.traced.graph.dtypes[self.traced.vars["value", name]]

    def _check_supports(self, params: dict[str, Any]) -> None:
        valid = self.cached(
            "valid", lambda: self.function({}, self.traced.select("valid", self.proved.inputs))
        )
        # A scale of exactly zero is on the edge of its support, and still has a likelihood.
        nudged = {name: np.where(value == 0, 1e-300, value) for name, value in params.items()}
        for name, inside in valid.on_host(params).items():
            if name in params and not inside.all() and not valid.on_host(nudged)[name].all():
                raise StructureError(
                    f"`params[{name!r}]` is {params[name]}, which is outside the support of its "
                    "prior. Give values on the constrained scale."
                )

    def require(self, ok: Any, error: Any) -> None:
        """Raise if some subject's integral failed, unless that cannot be known yet."""
        if is_traced(ok) or np.all(ok := np.asarray(ok)[: len(self.subjects)]):
            return
        who, tol = self.subjects.describe(~ok), self.effort.tol
        worst = np.nan if is_traced(error) else np.max(np.asarray(error)[: len(ok)][~ok])
        if worst <= tol:
            raise AccuracyError(
                f"The likelihood of {who} is zero or NaN wherever it was tried. Check that the "
                "parameters are plausible and that the model can produce these rows."
            )
        estimate = f" (estimated error {worst:.1g})" if np.isfinite(worst) else ""
        raise AccuracyError(
            f"The integral for {who} did not reach tol={tol:g} within the node budget{estimate}. "
            "Jumps, kinks, NaNs, an improper prior or several narrow modes do this. Smooth or "
            "reparameterise the model, raise `tol`, or leave the effect to the sampler."
        )

    def on(self, device: Any) -> Marginal:
        return self.cached(device, lambda: jax.device_put(self.marginal, device))

    def with_model(self, model: Callable[..., Any], **changes: Any) -> "Part":
        return Part(self.call.on(model), replace(self.options, **changes))
