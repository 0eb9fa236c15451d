"""One model bound to one set of data: the object that fits, predictions and plots work from.

`bind` takes a model with its arguments and the options of `marginalize`, proves its structure, and
returns a `BoundModel`. That answers questions about the sites and the subjects, checks the user's
values, and holds the `Integrals` that evaluate it. Its `traced`, `table`, `rows`, `integrals` and
`function` are for `likelihood/` and `newdata/` only.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from remarg.backend import function
from remarg.errors import AccuracyError, StructureError
from remarg.frontend import checks
from remarg.frontend.call import Call, unknown_site
from remarg.frontend.naming import Naming
from remarg.frontend.sites import FITTED, OUTCOMES, Aspect, Key, Kind, Site
from remarg.frontend.traced import Traced
from remarg.frontend.tracing import trace
from remarg.integrate.fixed_rules import GaussHermite
from remarg.ir.graph import Var
from remarg.ir.pytree import is_traced
from remarg.ir.types import AnyArray
from remarg.likelihood.integrals import Integrals
from remarg.likelihood.marginal import Marginal, Unowned
from remarg.proof.units import Role
from remarg.terms import sizes
from remarg.terms.prove import prove
from remarg.terms.rows import Rows, declared_owners
from remarg.terms.subjects import Subjects, identify, per_subject
from remarg.terms.table import TermTable, flag

TINY = 1e-300  # stands in for 0 where that is not allowed, and is too small to change a sum


@dataclass(frozen=True)
class Options:
    """The arguments of `marginalize`, other than the model."""

    effects: tuple[str, ...]
    tol: float | None = None
    rule: GaussHermite | None = None
    counts: object = None
    weights: object = None
    subjects: object = None
    coords: object = None
    dims: Mapping[str, Sequence[str]] | None = None


@dataclass(frozen=True, eq=False)
class BoundModel:
    """A model with its structure proved on some data. `dataclasses.replace` makes variations.

    Attributes
    ----------
    size
        Gives the padded length of an axis in compiled code.
    repeated
        The sites whose terms of no subject are counted by another part of the likelihood.
    stand_in
        A likelihood of the same subjects to evaluate in place of the marginal one.
    """

    call: Call
    options: Options
    naming: Naming
    subjects: Subjects
    table: TermTable
    rows: Rows
    size: sizes.Size = sizes.rounded
    repeated: frozenset[str] = frozenset()
    stand_in: Marginal | None = None
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def __reduce__(self) -> tuple[object, ...]:
        return bind, (self.call, self.options)

    def cached[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what `make` gave when this key was first asked for."""
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    @property
    def traced(self) -> Traced:
        return self.table.traced

    @cached_property
    def integrals(self) -> Integrals:
        unowned, options = Unowned.of(self.table, self.rows, self.repeated), self.options
        multipliers = self.subjects.multipliers
        return Integrals(
            self.table, unowned, multipliers, options.tol, options.rule, self.size, self.stand_in
        )

    @property
    def working_call(self) -> Call:
        """`call` in the form in which the model runs, from which to derive calls on other rows."""
        return self.traced.call

    @property
    def sites(self) -> Mapping[str, Site]:
        return self.traced.sites

    @property
    def effects(self) -> list[str]:
        """The sample sites that are integrated out."""
        return list(self.table.units)

    @property
    def chain_sites(self) -> Mapping[str, range]:
        """The effects that are the states of a chain, each with its steps."""
        return self.table.chain.sites if self.table.chain else {}

    @property
    def aliases(self) -> Mapping[str, str]:
        """The effect behind each named site that a reparameterisation made deterministic."""
        return self.traced.choices.aliases

    @property
    def is_crossed(self) -> bool:
        return self.table.grouping.crossed

    @property
    def has_importance_points(self) -> bool:
        """Whether it has crossed effects that are neither Gaussian nor under a fixed rule."""
        return self.is_crossed and len(self.integrals.marginal.integrators) > 1

    @property
    def is_mostly_one_subject(self) -> bool:
        """Whether crossing joins over half of all the factors' units into a single subject."""
        if not self.is_crossed:
            return False
        units = np.bincount(np.concatenate([f.subject for f in self.table.grouping.factors]))
        return bool(2 * units.max() > units.sum())

    @property
    def tol(self) -> float:
        """The bound on the error of each subject's log likelihood."""
        return self.integrals.rule.tol

    @property
    def optional(self) -> list[str]:
        """The sites to which `params` need give no value."""
        return [*sorted(self.traced.choices.missing), *self.named(Kind.PARAM)]

    def named(self, *kinds: Kind) -> list[str]:
        """Return the sites of some kinds, in the model's order."""
        return self.traced.named(*kinds)

    def masked(self, name: str) -> np.ndarray:
        """Tell which elements of a site are masked."""
        return self.traced.masked(name)

    def fillers(self, name: str) -> np.ndarray:
        """Tell which elements of a deterministic site come from masked gaps, and mean nothing."""
        return self.table.fillers.get(name, np.zeros((), bool))

    def observations(self, name: str) -> np.ndarray | None:
        """Return a site's value, if the data alone decide it."""
        return self.traced.known(Aspect.VALUE, name)

    def shape(self, key: Key) -> tuple[int, ...]:
        """Return the shape of one of a site's arrays."""
        return self.traced.graph.shapes[self.traced.vars[key]]

    def unit_axes(self, name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return a shape in which to see a site, and the axes of it that run over its units.

        For a site that is no effect, that is the subjects' axis or else the first.
        """
        shape, dims = self.sites[name].shape, self.naming.dims[name]
        if name in self.table.units:
            return self.table.units[name].view, self.table.units[name].axes
        if self.subjects.dim in dims:
            return shape, (dims.index(self.subjects.dim),)
        return shape, (0,) if shape else ()

    def owners(self, name: str) -> np.ndarray:
        """Return the subject of each element of an effect."""
        table = self.table
        return next(
            table.owners[i] for i in table.numbers([Role.VALUE]) if table.terms[i].site == name
        )

    def _reached_from(self, names: Collection[str]) -> set[str]:
        reached = self.traced.graph.reached(self.traced.select(Aspect.VALUE, names).values())
        return {name for name in self.sites if self.traced.vars[Aspect.VALUE, name] in reached}

    @cached_property
    def unknown(self) -> set[str]:
        """The sites that depend on missing outcomes which are neither integrated nor sampled."""
        return self._reached_from(self.traced.choices.missing)

    @cached_property
    def hidden(self) -> set[str]:
        """The sites that the marginal stands in for, or that have no one value under it."""
        return self._reached_from(self.effects) | self.unknown | set(self.named(*OUTCOMES))

    @cached_property
    def levels(self) -> int:
        """The most units with observations that any one grouping factor has."""
        factors, data = self.table.grouping.factors, self.table.numbers([Role.DATA])
        if len(factors) < 2:
            return int(self.subjects.present.sum())
        return max(int(factor.used(data).sum()) for factor in factors)

    def visible(self, *kinds: Kind) -> tuple[str, ...]:
        """Return the sites of some kinds that no effect reaches.

        A param that only sets how far `reparam` centres a site is no part of the model.
        """
        sites = (self.sites[name] for name in self.named(*kinds))
        own = (site.name for site in sites if not (site.kind == Kind.PARAM and site.auxiliary))
        return tuple(name for name in own if name not in self.hidden)

    def function(self, inputs: Mapping[Any, Var], outputs: Mapping[Any, Var]) -> function.Function:
        """Return some of the traced arrays as a function of any of the parameters and other inputs.

        One that is not given keeps the value with which the model was traced.
        """
        return function.extract(self.traced.graph, {**self.table.inputs, **inputs}, outputs)

    @cached_property
    def _defaults(self) -> dict[str, np.ndarray]:
        names = [*self.optional, *self.table.flags]
        return self.function({}, {name: self.table.inputs[name] for name in names}).on_host({})

    def params(self, params: object) -> dict[str, Any]:
        """Check the user's parameters, and return the inputs of the compiled functions."""
        names = self.named(*FITTED)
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
        self, argument: str, given: object, names: Collection[str], required: Collection[str]
    ) -> dict[str, Any]:
        """Check a dict of site values, and return those that are named, as arrays."""
        given = {} if given is None else given
        if not isinstance(given, Mapping):
            raise StructureError(
                f"`{argument}` must be a dict of values by site, such as fit.params, not "
                f"{type(given).__name__}."
            )
        for name in given:
            if name not in self.sites:
                raise StructureError(f"In `{argument}`: {unknown_site(name, names)}")
            site, held = self.sites[name], self.observations(name)
            fixed = site.kind == Kind.FIXED or site.conditioned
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
            xp, shape = jnp if is_traced(given[name]) else np, self.sites[name].shape
            value = xp.asarray(given[name], self.dtype(name))
            if value.shape != shape:
                raise StructureError(
                    f"`{argument}[{name!r}]` has shape {value.shape}, but the site has shape "
                    f"{shape}."
                )
            values[name] = value
        return values

    def dtype(self, name: str) -> np.dtype:
        return self.traced.graph.dtypes[self.traced.vars[Aspect.VALUE, name]]

    def _check_supports(self, params: Mapping[str, np.ndarray]) -> None:
        valid = self.cached(
            "valid", lambda: self.function({}, self.traced.select(Aspect.VALID, self.table.inputs))
        )
        # A scale of exactly zero is on the edge of its support, and still has a likelihood.
        nudged = {name: np.where(value == 0, TINY, value) for name, value in params.items()}
        for name, inside in valid.on_host(params).items():
            if name in params and not inside.all() and not valid.on_host(nudged)[name].all():
                raise StructureError(
                    f"`params[{name!r}]` is {params[name]}, which is outside the support of its "
                    "prior. Give values on the constrained scale."
                )

    def require(self, ok: AnyArray, error: AnyArray) -> None:
        """Raise if some subject's integral failed, unless that cannot be known yet."""
        if is_traced(ok) or not (failed := ~np.asarray(ok)).any():
            return
        who, tol = self.subjects.describe(failed), self.tol
        worst = np.nan if is_traced(error) else np.max(np.asarray(error)[failed])
        if worst <= tol:
            raise AccuracyError(
                f"The likelihood of {who} is zero or NaN wherever it was tried. Check that the "
                "parameters are plausible and that the model can produce these rows."
            )
        estimate = f" (estimated error {worst:.1g})" if np.isfinite(worst) else ""
        if self.has_importance_points:
            raise AccuracyError(
                f"The integral over the crossed effects {self.effects} in {who} cannot reach "
                f"tol={tol:g}{estimate}. Few rows for each level with large sds do this, as do "
                "jumps, heavy tails and several modes. Raise `tol`, use remarg.nuts, which samples "
                "the smaller factors, or accept the approximation of rule=remarg.Laplace()."
            )
        raise AccuracyError(
            f"The integral for {who} did not reach tol={tol:g} within the node budget{estimate}. "
            "Jumps, kinks, NaNs, an improper prior or several narrow modes do this. Smooth or "
            "reparameterise the model, raise `tol`, or leave the effect to the sampler."
        )

    def with_model(self, model: Callable[..., object]) -> BoundModel:
        """Return another model, bound to the same arguments with the same options."""
        return bind(self.call.on(model), self.options)

    def with_rule(self, rule: GaussHermite | None, tol: float | None) -> BoundModel:
        """Return the same model as if `marginalize` had been given this `rule` and `tol`."""
        return replace(self, options=replace(self.options, rule=rule, tol=tol))

    def with_fewer(self, subject: int, people: float) -> BoundModel:
        """Return the same model with a subject's count lowered, perhaps by part of a person.

        Counts are arguments of the compiled code and change no shape, so this compiles nothing.
        """
        given = self.subjects.counts
        counts = np.ones(len(self.subjects)) if given is None else np.array(given, float)
        counts[subject] -= people
        return replace(self, subjects=replace(self.subjects, counts=counts))


def bind(
    call: Call, options: Options, targets: Collection[str] = (), traced: Traced | None = None
) -> BoundModel:
    """Prove a model's structure on its arguments, or raise `StructureError`.

    Parameters
    ----------
    targets
        Deterministic sites whose means are wanted. With any, nothing need be observed.
    traced
        The call's trace, if it has been made already.
    """
    traced = traced or trace(call, options.effects)
    run = traced.call

    def data(option: object) -> Any:
        """Return an option, which may be a function of the model's arguments."""
        return run.on(option)() if callable(option) else option

    if not targets:
        checks.check_outcomes(traced)
    naming, given = Naming(traced.sites, data(options.coords), options.dims), data(options.subjects)
    table = prove(traced, naming, targets, given if isinstance(given, Mapping) else ())
    declared, count = declared_owners(table.traced, given, table.subjects)
    dim, labels = identify(table, naming, count)
    rows = Rows(table, naming, declared, count)
    counts = per_subject("counts", data(options.counts), count)
    weights = per_subject("weights", data(options.weights), count)
    if rows.unplaced and (counts is not None or weights is not None):
        raise rows.unplaced[0].refusal(f"the use of `{'weights' if counts is None else 'counts'}`")
    subjects = Subjects(dim, labels, rows.present, counts, weights)
    return BoundModel(call, options, naming, subjects, rows.completed(), rows)
