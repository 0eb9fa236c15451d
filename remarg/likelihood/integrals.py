"""The integrals of one bound model: which table they are taken on, and how results map back.

The proof's table goes through the passes of `terms/` here. Identical subjects are merged, the rest
are padded to a size that other data share or, if they are many, dealt into batches. A few hard
subjects get a second table, so that they do not set the number of nodes for all. Whatever leaves
this module has the user's own subjects.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from remarg.backend.devices import devices_for, is_accelerator, on_device
from remarg.backend.processes import in_threads
from remarg.frontend.sites import Aspect
from remarg.integrate.fixed_rules import GaussHermite
from remarg.integrate.integrator import DEFAULT_TOL, Integrator
from remarg.integrate.plan import Plan
from remarg.integrate.rule import Rule, verified
from remarg.ir.graph import Var
from remarg.ir.pytree import is_traced
from remarg.ir.types import Values
from remarg.likelihood.marginal import Evaluation, Marginal, SubjectSums, Unowned, evaluate
from remarg.proof.units import JOINT, Role
from remarg.terms import batches, identical, sizes
from remarg.terms.row_sets import RowSets, row_sets
from remarg.terms.subsets import take
from remarg.terms.table import TermTable

# On fewer rows an evaluation is mostly overhead, and a table whose size depends on the outcomes
# would compile again for each new set of them.
_MANY_ROWS = 10_000
_MOST_KINDS = 1 / 4  # of the subjects; padding may double the merged table
_MOST_HARD = 1 / 32  # of the subjects; the second pass may then take 10 times the nodes


# Takes a likelihood, a start, and whether this call is the one that counts the prior. Returns the
# evaluation, and an array that adds up over the calls.
type Evaluator = Callable[[Marginal, Any, bool], tuple[Evaluation, Any]]


def _sparing(marginal: Marginal) -> Marginal:
    """Let a likelihood give up its few hardest subjects."""
    spare = int(_MOST_HARD * len(marginal.multipliers)) if marginal.integrators else 0
    return replace(marginal, spare=spare)


def unpadded(array: Any, shape: Sequence[int]) -> Any:
    """Return the model's own elements of an array that was computed on a padded table."""
    return array[(*map(slice, shape), ...)]


@dataclass(frozen=True, eq=False)
class Integrals:
    """A table of terms with all that decides how it is integrated.

    Attributes
    ----------
    multipliers
        What each subject counts for in the total.
    tol, fixed_rule
        As the user gave them, or None.
    size
        Gives the padded length of an axis.
    stand_in
        A likelihood of the same subjects to evaluate in place of the table's own.
    """

    table: TermTable
    unowned: Unowned
    multipliers: Any
    tol: float | None
    fixed_rule: GaussHermite | None
    size: sizes.Size
    stand_in: Marginal | None = None
    _on_device: dict[Any, Any] = field(default_factory=dict, init=False)

    def padded(self, terms: Sequence[int], arrays: Collection[Var] = ()) -> TermTable:
        """Return a table for some terms and other arrays, with every row in its place."""
        sets = row_sets(self.table, terms, arrays)
        return self.table if sets is None else take(sets, None, self.size)

    def plan(
        self, table: TermTable, roles: Sequence[Role] = JOINT, averaged: Sequence[Var] = ()
    ) -> Plan:
        """Return the integrators for means and draws, under the effects' posterior or prior.

        A fixed rule places its nodes for the likelihood alone. Laplace's method is kept only where
        the automatic rules may be out of reach: with several factors, or over three effects.
        """
        real = self.table.traced.select(Aspect.REAL, self.table.units).values()
        wide = sum(map(self.table.graph.size, real)) > 3 * self.table.subjects
        laplace = self.fixed_rule and self.fixed_rule.n == 1 and Role.DATA in roles
        kept = laplace and (len(self.table.grouping.factors) > 1 or wide)
        return Plan(table, roles, self.fixed_rule if kept else None, self.tol, averaged)

    def tolerance(self, integrators: Sequence[Integrator]) -> float:
        return self.tol or max((each.default_tol for each in integrators), default=DEFAULT_TOL)

    def verified(self, integrators: Sequence[Integrator]) -> Rule:
        return verified(integrators, self.tolerance(integrators))

    @cached_property
    def terms(self) -> list[int]:
        """The numbers of the terms that make up the subjects' likelihoods."""
        table = self.table
        return [i for i in table.numbers(JOINT) if table.terms[i].units or i in table.attached]

    def marginal_on(self, table: TermTable, multipliers: Any) -> Marginal:
        """Return the likelihood of a table that was taken from this one."""
        integrand = (
            Plan(table, JOINT, self.fixed_rule, self.tol).integrand() if table.units else None
        )
        xp = jnp if is_traced(multipliers) else np
        multipliers = xp.pad(multipliers, (0, table.subjects - len(multipliers)))
        direct = SubjectSums.of(table, table.attached, {}) if table.attached else None
        return on_device(Marginal(integrand, multipliers, direct, self.unowned))

    @cached_property
    def _sets(self) -> RowSets | None:
        return None if self.stand_in else row_sets(self.table, self.terms)

    def subsample(self, count: int) -> TermTable:
        """Return the table of about `count` subjects, evenly spaced, if it can be cut."""
        step = self.table.subjects // count
        if self._sets is None or step < 2:
            return self.table
        return take(self._sets, np.arange(0, self.table.subjects, step), int)

    @cached_property
    def _is_long(self) -> bool:
        return self._sets is not None and max(map(len, self._sets.subjects.values())) >= _MANY_ROWS

    @cached_property
    def _kinds(self) -> np.ndarray | None:
        """Each subject's kind, if identical subjects are worth merging."""
        if self._sets is None or not self._is_long or is_traced(self.multipliers):
            return None
        kinds = identical.kinds(self._sets)
        return kinds if kinds is not None and kinds.max() < _MOST_KINDS * len(kinds) else None

    @cached_property
    def _integrated(self) -> np.ndarray:
        """The subjects that are integrated: the first of each kind."""
        if self._kinds is None:
            return np.arange(self.table.subjects)
        return np.unique(self._kinds, return_index=True)[1]

    @property
    def _multipliers(self) -> np.ndarray:
        """What each integrated subject counts for."""
        kinds = self._kinds
        return self.multipliers if kinds is None else np.bincount(kinds, self.multipliers)

    @property
    def lengths(self) -> list[int]:
        """The lengths of the axes that `size` pads."""
        if self._sets is None or self._kinds is not None:
            return []
        units = [factor.size for factor in self.table.grouping.factors]
        return [self.table.subjects, *units, *map(len, self._sets.subjects.values())]

    @cached_property
    def marginal(self) -> Marginal:
        """The likelihood as it is compiled, on the merged and padded table."""
        if self._sets is None:
            return self.stand_in or self.marginal_on(self.table, self.multipliers)
        if self._kinds is None:
            return self.marginal_on(take(self._sets, None, self.size), self.multipliers)
        merged = take(self._sets, self._integrated, sizes.doubled)
        return self.marginal_on(merged, self._multipliers)

    @cached_property
    def batches(self) -> list[tuple[np.ndarray, Integrals]]:
        """The subjects of each batch with their integrals, or nothing if they are taken whole."""
        if self._sets is None or not self._is_long or self._kinds is not None:
            return []
        if len(self.table.grouping.factors) != 1:
            return []
        values = self.table.graph.values
        if is_traced((self.multipliers, values)) or is_accelerator(devices_for(values)[0]):
            return []
        found: list[tuple[np.ndarray, Integrals]] = []
        chain = Plan(self.table, JOINT, self.fixed_rule, self.tol).integrators
        for subjects, table in batches.dealt(self._sets, prod(each.cost for each in chain)):
            marginal = _sparing(self.marginal_on(table, self.multipliers[subjects]))
            # The terms of no subject count once.
            if found and self.unowned.positions:
                marginal = replace(marginal, unowned=None)
            own = replace(self, table=table, multipliers=np.asarray(marginal.multipliers))
            found.append((subjects, replace(own, stand_in=marginal)))
        return found

    @property
    def integrators(self) -> Sequence[Integrator]:
        return (self.batches[0][1] if self.batches else self).marginal.integrators

    @cached_property
    def rule(self) -> Rule:
        """The verified rule of `marginal`."""
        return self.verified(self.integrators)

    def by_subject(self, array: Any) -> Any:
        """Map the last axis of an array from the subjects of `marginal` to the user's."""
        array = array if is_traced(array) else np.asarray(array)
        return array[..., slice(self.table.subjects) if self._kinds is None else self._kinds]

    def _placed(self, device: Any) -> tuple[Marginal, Any]:
        """Return the likelihood of the first pass, and its cold start, on a device."""
        if device not in self._on_device:
            marginal = _sparing(self.marginal) if self._is_long else self.marginal
            start = marginal.integrators[0].start() if marginal.integrators else None
            with jax.core.eval_context():
                self._on_device[device] = jax.device_put((marginal, start), device)
        return self._on_device[device]

    def _first_pass(self, function: Evaluator, start: Any, device: Any) -> tuple[Evaluation, Any]:
        """Evaluate all subjects, whole or batch by batch."""
        if not self.batches:
            marginal, cold = self._placed(device)
            return function(marginal, cold if start is None or cold is None else start, True)

        def one(number: int) -> tuple[Evaluation, Any]:
            subjects, batch = self.batches[number]
            marginal, cold = batch._placed(device)
            padded = np.resize(subjects, len(batch.multipliers))
            own = cold if start is None or cold is None else start[..., padded]
            return jax.device_get(function(marginal, own, number == 0))

        # The first evaluation compiles, which threads would do once each.
        first = [one(0)] if start is None else []
        found = first + in_threads(one, range(len(first), len(self.batches)))
        results, sums = zip(*found, strict=True)

        def joined(*arrays: np.ndarray) -> np.ndarray:
            shape = (*arrays[0].shape[:-1], self.size(len(self.multipliers)))
            whole = np.zeros(shape, arrays[0].dtype)
            for (subjects, _), array in zip(self.batches, arrays, strict=True):
                whole[..., subjects] = array[..., : len(subjects)]
            return whole

        by_batch = [result._replace(unowned={}) for result in results]
        whole = jax.tree.map(joined, *by_batch)._replace(unowned=results[0].unowned)
        return whole, np.sum(sums, axis=0)

    def run(
        self, function: Evaluator, verify: bool, start: Any = None, device: Any = None
    ) -> tuple[Evaluation, Any]:
        """Evaluate all subjects at concrete parameters, and then any hard ones by themselves.

        Parameters
        ----------
        verify
            Whether the function's rule is verified. No other gives a subject up.
        start
            The `centre` of an evaluation nearby, if there is one.
        """
        result, sums = self._first_pass(function, start, device)
        arrays = list(map(np.asarray, result[:3]))
        hard = np.flatnonzero(~arrays[2][: len(self._integrated)])
        # Subjects are given up before the first sum and after the last, and a few before either.
        most = 3 * _MOST_HARD * len(arrays[2]) if self._is_long and self.integrators else 0
        if verify and self._sets is not None and 0 < len(hard) <= most:
            table = take(self._sets, self._integrated[hard], sizes.doubled)
            alone = self.marginal_on(table, self._multipliers[hard])
            second, more = function(replace(alone, unowned=None), None, False)
            arrays, sums = list(map(np.copy, arrays)), np.add(sums, more)
            for array, own in zip(arrays, second, strict=False):
                array[hard] = np.asarray(own)[: len(hard)]
        return Evaluation(*map(self.by_subject, arrays), *result[3:]), sums  # type: ignore

    def evaluate(self, params: Values, rule: Rule | None = None) -> tuple[Evaluation, Any]:
        """Return each subject's log likelihood, NaN where it is not acceptable, and the total.

        Under a JAX transformation no result can be read, so all subjects are refined together.
        """
        rule = rule or self.rule
        if not is_traced(params) and (self.batches or not is_traced(self.marginal)):
            return self.run(lambda marginal, *_: evaluate(marginal, params, rule), True)
        result, total = evaluate(self.marginal, params, rule)
        return Evaluation(*map(self.by_subject, result[:3]), *result[3:]), total  # type: ignore
