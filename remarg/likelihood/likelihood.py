"""The likelihoods of a model on its data."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from remarg.errors import RemargError, StructureError
from remarg.ir.pytree import is_traced
from remarg.likelihood import check, effects, variants
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.effects import Effect
from remarg.likelihood.hazards import check_hazards, with_hazards_checked
from remarg.likelihood.marginal import Evaluation
from remarg.likelihood.noted_table import NotedTable
from remarg.likelihood.parts import Parts

Values = Mapping[str, Any] | None


class Likelihood:
    """A model bound to its data, made by `marginalize(...).bind` or by `combine`.

    ``params`` maps each latent site that is not integrated out to its constrained value, and
    ``effects`` maps each integrated site to a value of that site's shape. The methods return logs
    with every constant, and without the priors of ``params``. Arrays have one entry per subject,
    before any `counts` or `weights`.
    """

    def __init__(self, parts: Parts) -> None:
        self.parts = parts

    def __repr__(self) -> str:
        return f"Likelihood({'; '.join(self.parts.describe())})"

    @cached_property
    def subjects(self) -> pd.Index:
        """The subjects' labels, in the order of every per-subject result."""
        subjects = self.parts.subjects
        return pd.Index(subjects.labels, name=subjects.dim, tupleize_cols=False)

    def _each(
        self, params: Values, function: Callable[..., Any], *extra: Sequence[Any]
    ) -> list[Any]:
        rest = zip(self.parts, *extra, strict=True)
        return [function(part, part.params(params), *more) for part, *more in rest]

    def _join(self, arrays: Sequence[Any]) -> Any:
        return (jnp if is_traced(arrays) else np).concatenate(arrays)

    def _evaluate(self, params: Values) -> list[tuple[Evaluation, Array]]:
        def checked(part: BoundModel, inputs: dict[str, Any]) -> tuple[Evaluation, Array]:
            result, total = part.integrals.evaluate(inputs)
            part.require(result.ok, result.error)
            if is_traced((inputs, total)):
                return with_hazards_checked(part, inputs, result, total)
            check_hazards(part, inputs, result.centre)
            return result, total

        return self._each(params, checked)

    def marginal(self, params: Values = None) -> Any:
        """Return log ∫ f(data | b) g(b) db for each subject.

        It works under `jit`, `grad` and `vmap`. Where the tolerance is not reached it raises
        `AccuracyError`, or gives NaN under `jit` or `vmap`.
        """
        return self._join([result.value for result, _ in self._evaluate(params)])

    def total(self, params: Values = None) -> Any:
        """Return the sample's log likelihood, with counts, weights and the terms of no subject."""
        first, *others = [total for _, total in self._evaluate(params)]
        return self.parts.add_up(sum(others, first))

    def conditional(self, params: Values = None, effects: Values = None) -> Any:
        """Return log f(data | b) for each subject, at the given effects."""
        return self._join(self._each(params, variants.conditional, self.parts.split(effects)))

    def complete(self, params: Values = None, effects: Values = None) -> Any:
        """Return log f(data | b) + log g(b). Unlike the marginal, it changes with centring."""
        pieces = self.parts.split(effects)
        return self._join(self._each(params, variants.conditional, pieces, [True] * len(pieces)))

    def plug_in(self, params: Values = None, at: str = "prior_mean") -> Any:
        """Return log f(data | b) at the "prior_mean", "posterior_mean" or "posterior_mode"."""

        def plugged(part: BoundModel, inputs: dict[str, Any]) -> Array:
            return variants.conditional(part, inputs, variants.plug_in_values(part, inputs, at))

        return self._join(self._each(params, plugged))

    def expected_log(self, params: Values = None) -> np.ndarray:
        """Return ∫ log f(data | b) g(b) db: the log taken before the integral."""
        return self._join(self._each(params, variants.expected_log))

    def shared(self, params: Values = None) -> float:
        """Return the sample's log likelihood if all subjects had one effect in common."""
        part = self.parts.only("A shared effect")
        return variants.shared(part, part.params(params))

    def effects(self, params: Values = None) -> dict[str, Effect]:
        """Return the law of each integrated site given the data: its mean, sd, mode and probs."""
        found = self._each(params, effects.effects)

        def joined(name: str, summary: str) -> Any:
            arrays = [getattr(effect[name], summary) for effect in found]
            if summary == "probs" and arrays[0] is not None:
                width = max(a.shape[-1] for a in arrays)
                arrays = [
                    np.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, width - a.shape[-1])]) for a in arrays
                ]
            return None if arrays[0] is None else self.parts.concatenate(name, arrays)

        summaries = ("mean", "sd", "mode", "probs")
        return {name: Effect(*(joined(name, s) for s in summaries)) for name in found[0]}

    def compare(
        self, params: Values = None, effects: Values = None, *, columns: Sequence[str] = ()
    ) -> pd.DataFrame:
        """Tabulate every variant, or those named in `columns`, per subject and in total.

        ``complete`` is at the given effects, or else at their posterior modes. A variant that is
        undefined for the model is NaN, and a note below the table says why.
        """
        results = self._evaluate(params)
        unowned = sum(np.sum(terms) for result, _ in results for terms in result.unowned.values())
        if effects is None:
            modes = self._each(params, variants.plug_in_values, ["posterior_mode"] * len(results))
            effects = {
                name: self.parts.concatenate(name, [m[name] for m in modes]) for name in modes[0]
            }
        variant: dict[str, Callable[[], Any]] = {
            "marginal": lambda: self._join([result.value for result, _ in results]),
            "complete": lambda: self.complete(params, effects),
            "plug_in": lambda: self.plug_in(params),
            "plug_in_posterior_mean": lambda: self.plug_in(params, "posterior_mean"),
            "plug_in_posterior_mode": lambda: self.plug_in(params, "posterior_mode"),
            "expected_log": lambda: self.expected_log(params),
            "shared": lambda: self.shared(params),
        }
        names = [columns] if isinstance(columns, str) else list(columns) or list(variant)
        if unknown := [name for name in names if name not in variant]:
            raise StructureError(f"`columns` has {unknown}, but the variants are {list(variant)}.")
        multipliers, table, notes = self.parts.subjects.multipliers, {}, []
        for name in names:
            column = table[name] = np.full(len(multipliers) + 1, np.nan)
            try:
                values = variant[name]()
            except RemargError as error:
                if name == "complete":
                    raise
                notes.append(f"{name} is undefined: {error}")
                continue
            if name == "shared":
                column[-1] = values
            else:
                total = multipliers @ np.where(multipliers > 0, values, 0) + unowned
                column[:] = np.append(values, self.parts.add_up(total))
        index = pd.Index([*self.subjects, "total"], name=self.subjects.name, tupleize_cols=False)
        return NotedTable(table, index=index).noted(notes)

    def check(self, params: Values = None) -> check.Check:
        """Report on the model's assumptions and on each subject's integration error."""
        found = self._each(params, check.examine)
        columns = {name: np.concatenate([part[name] for part in found]) for name in found[0]}
        multipliers, tol = self.parts.subjects.multipliers, self.parts[0].tol
        return check.report(
            NotedTable(columns, index=self.subjects), multipliers, tol, self.parts.describe()
        )


def combine(parts: Sequence[Likelihood]) -> Likelihood:
    """Join likelihoods of one model, each bound to some whole subjects, into one.

    After `jax.distributed.initialize`, every process calls this with its own parts. Totals and fits
    then cover all processes, and per-subject results cover this process's subjects.
    """
    if (
        not isinstance(parts, Sequence)
        or not parts
        or not all(isinstance(p, Likelihood) for p in parts)
    ):
        raise StructureError("`parts` must be a list of likelihoods, each made by `bind`.")
    return Likelihood(Parts.combined([part for lik in parts for part in lik.parts]))
