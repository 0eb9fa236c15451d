"""The likelihoods of a model on its data: the object that users hold.

Each method takes values of the parameters, checks them, evaluates every part, and returns the
results joined in the order of the subjects.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from remarg.errors import RemargError, StructureError
from remarg.ir.pytree import is_traced
from remarg.ir.types import AnyArray, Values
from remarg.likelihood import check, effects, variants
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.effects import Effect
from remarg.likelihood.hazards import check_hazards, with_hazards_checked
from remarg.likelihood.marginal import Evaluation
from remarg.likelihood.noted_table import NotedTable
from remarg.likelihood.parts import Parts

Given = Mapping[str, Any] | None  # values by site, as the user gives them


def _join(arrays: Sequence[AnyArray]) -> AnyArray:
    return (jnp if is_traced(arrays) else np).concatenate(arrays)


def _evaluate(part: BoundModel, inputs: Values) -> tuple[Evaluation, Array]:
    """Return a part's log likelihoods and their total, or raise if an integral is not accurate."""
    result, total = part.integrals.evaluate(inputs)
    part.require(result.ok, result.error)
    if is_traced((inputs, total)):
        return with_hazards_checked(part, inputs, result, total)
    check_hazards(part, inputs, result.centre)
    return result, total


class Likelihood:
    """A model bound to its data, made by `marginalize(...).bind` or by `combine`.

    ``params`` maps each latent site that is not integrated out to its constrained value, and
    ``effects`` maps each integrated site to a value of that site's shape. The methods return logs
    with every constant, and without the priors of ``params``. Arrays have one entry per subject,
    before any `counts` or `weights`.

    Parameters
    ----------
    parts : Parts
        The bound models. Use `marginalize.bind` or `combine`, which make them.

    Attributes
    ----------
    subjects : pandas.Index
        The subjects' labels, in the order of every per-subject result.

    See Also
    --------
    fit_ml, fit_map, nuts : Estimate the parameters.

    Examples
    --------
    >>> from remarg_models import environment
    >>> lik = environment.likelihood()
    >>> lik
    Likelihood(4 subjects for 1,144 people; u integrated out)
    >>> lik.subjects.tolist()
    ['yes/yes', 'yes/no', 'no/yes', 'no/no']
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

    def _each[T](self, params: Given, function: Callable[..., T], *extra: Sequence) -> list[T]:
        """Call a function on each part, with its checked parameters and its item of each extra."""
        rest = zip(self.parts, *extra, strict=True)
        return [function(part, part.params(params), *more) for part, *more in rest]

    def marginal(self, params: Given = None) -> AnyArray:
        """Return log ∫ f(data | b) g(b) db for each subject.

        It works under `jit`, `grad` and `vmap`.

        Parameters
        ----------
        params : dict, optional
            The parameters' values by site, such as ``fit.params``. Omit it if there are none.

        Returns
        -------
        ndarray, shape (subjects,)
            The marginal log likelihoods; a JAX array under a JAX transformation.

        Raises
        ------
        StructureError
            If a value is missing or has the wrong shape, or a parameter is outside its support.
        AccuracyError
            If the tolerance is not reached. Under `jit` or `vmap` the value is NaN instead.

        Examples
        --------
        >>> from remarg_models import environment
        >>> lik, params = environment.likelihood(), {"alpha": -1.8, "beta": 0.2, "sigma": 2.9}
        >>> lik.marginal(params).round(3).tolist()
        [-1.589, -2.169, -2.369, -0.531]
        """
        return _join([result.value for result, _ in self._each(params, _evaluate)])

    def total(self, params: Given = None) -> Any:
        """Return the sample's log likelihood, with counts, weights and the terms of no subject.

        Parameters
        ----------
        params : dict, optional
            The parameters' values by site, such as ``fit.params``. Omit it if there are none.

        Returns
        -------
        scalar array
            The total over all parts and processes. In one process it works under `jit`, `grad`
            and `vmap`.

        Raises
        ------
        StructureError
            If a value is missing or has the wrong shape, or a parameter is outside its support.
        AccuracyError
            If an integral does not reach its tolerance.

        Examples
        --------
        >>> from remarg_models import environment
        >>> lik, params = environment.likelihood(), {"alpha": -1.8, "beta": 0.2, "sigma": 2.9}
        >>> round(float(lik.total(params)), 1)
        -1260.5
        """
        first, *others = [total for _, total in self._each(params, _evaluate)]
        return self.parts.add_up(sum(others, first))

    def conditional(self, params: Given = None, effects: Given = None) -> AnyArray:
        """Return log f(data | b) for each subject, at the given effects.

        Parameters
        ----------
        params : dict, optional
            The parameters' values by site, such as ``fit.params``. Omit it if there are none.
        effects : dict
            The value of each integrated site, in the site's shape.

        Returns
        -------
        ndarray, shape (subjects,)
            The log likelihoods of the data given the effects.

        Raises
        ------
        StructureError
            If a value is missing or has the wrong shape, or a parameter is outside its support.

        Examples
        --------
        >>> from remarg_models import environment
        >>> lik, params = environment.likelihood(), {"alpha": -1.8, "beta": 0.2, "sigma": 2.9}
        >>> effects = {"u": [2.0, 1.0, 1.0, -2.0]}
        >>> lik.conditional(params, effects).round(3).tolist()
        [-1.111, -1.409, -1.609, -0.049]
        """
        return _join(self._each(params, variants.conditional, self.parts.split(effects)))

    def complete(self, params: Given = None, effects: Given = None) -> AnyArray:
        """Return log f(data | b) + log g(b) for each subject, at the given effects.

        Unlike the marginal likelihood, it changes with how the model centres its effects.

        Parameters
        ----------
        params : dict, optional
            The parameters' values by site, such as ``fit.params``. Omit it if there are none.
        effects : dict
            The value of each integrated site, in the site's shape.

        Returns
        -------
        ndarray, shape (subjects,)
            The complete-data log likelihoods.

        Raises
        ------
        StructureError
            If a value is missing or has the wrong shape, or a parameter is outside its support.

        Examples
        --------
        >>> from remarg_models import environment
        >>> lik, params = environment.likelihood(), {"alpha": -1.8, "beta": 0.2, "sigma": 2.9}
        >>> effects = {"u": [2.0, 1.0, 1.0, -2.0]}
        >>> lik.complete(params, effects).round(3).tolist()
        [-3.333, -3.452, -3.652, -2.271]
        """
        complete = partial(variants.conditional, complete=True)
        return _join(self._each(params, complete, self.parts.split(effects)))

    def plug_in(self, params: Given = None, at: str = "prior_mean") -> AnyArray:
        """Return log f(data | b) for each subject, with a point estimate in place of b.

        Parameters
        ----------
        params : dict, optional
            The parameters' values by site, such as ``fit.params``. Omit it if there are none.
        at : {"prior_mean", "posterior_mean", "posterior_mode"}, default "prior_mean"
            The estimate.

        Returns
        -------
        ndarray, shape (subjects,)
            The plug-in log likelihoods.

        Raises
        ------
        StructureError
            If `params` or `at` is invalid, or the mean does not exist or is not a value that the
            effect can be given, as with a class label.
        AccuracyError
            If an integral does not reach its tolerance.

        Examples
        --------
        >>> from remarg_models import environment
        >>> lik, params = environment.likelihood(), {"alpha": -1.8, "beta": 0.2, "sigma": 2.9}
        >>> lik.plug_in(params).round(3).tolist()
        [-3.737, -1.937, -2.137, -0.337]
        """

        def plugged(part: BoundModel, inputs: Values) -> Array:
            return variants.conditional(part, inputs, variants.plug_in_values(part, inputs, at))

        return _join(self._each(params, plugged))

    def expected_log(self, params: Given = None) -> AnyArray:
        """Return ∫ log f(data | b) g(b) db for each subject: the log taken before the integral.

        Parameters
        ----------
        params : dict, optional
            The parameters' values by site, such as ``fit.params``. Omit it if there are none.

        Returns
        -------
        ndarray, shape (subjects,)
            By Jensen's inequality, each is at most the marginal log likelihood.

        Raises
        ------
        StructureError
            If a value is missing or has the wrong shape, or a parameter is outside its support.
        AccuracyError
            If the integral does not settle, as when it is minus infinity.

        Examples
        --------
        >>> from remarg_models import environment
        >>> lik, params = environment.likelihood(), {"alpha": -1.8, "beta": 0.2, "sigma": 2.9}
        >>> lik.expected_log(params).round(2).tolist()
        [-4.75, -2.95, -3.15, -1.35]
        """
        return _join(self._each(params, variants.expected_log))

    def shared(self, params: Given = None) -> float:
        """Return the sample's log likelihood if all subjects had one effect in common.

        Parameters
        ----------
        params : dict, optional
            The parameters' values by site, such as ``fit.params``. Omit it if there are none.

        Returns
        -------
        float
            log ∫ g(b) ∏ f(data | b) db, with the product over all subjects.

        Raises
        ------
        StructureError
            If `params` is invalid, the subjects' effects or priors differ, or the data are in
            several parts.
        AccuracyError
            If an integral does not reach its tolerance.

        Examples
        --------
        >>> from remarg_models import environment
        >>> lik, params = environment.likelihood(), {"alpha": -1.8, "beta": 0.2, "sigma": 2.9}
        >>> round(lik.shared(params), 1)
        -1407.3
        """
        part = self.parts.only("A shared effect")
        return variants.shared(part, part.params(params))

    def effects(self, params: Given = None) -> dict[str, Effect]:
        """Return the law of each integrated site given the data and the parameters.

        Parameters
        ----------
        params : dict, optional
            The parameters' values by site, such as ``fit.params``. Omit it if there are none.

        Returns
        -------
        dict of str to Effect
            By site, the ``mean``, ``sd`` and ``mode`` in the site's shape. A discrete site also
            has ``probs``, with a last axis of states.

        Raises
        ------
        StructureError
            If a value is missing or has the wrong shape, or a parameter is outside its support.
        AccuracyError
            If an integral does not reach its tolerance.

        Examples
        --------
        >>> from remarg_models import environment
        >>> lik, params = environment.likelihood(), {"alpha": -1.8, "beta": 0.2, "sigma": 2.9}
        >>> lik.effects(params)["u"].mean.round(2).tolist()
        [3.63, 1.26, 1.26, -1.71]
        """
        found = self._each(params, effects.effects)

        def joined(name: str, summary: str) -> Any:
            arrays = [getattr(effect[name], summary) for effect in found]
            if arrays[0] is None:
                return None
            if summary == "probs":  # a part may have fewer states than the others
                width = max(a.shape[-1] for a in arrays)
                margins = [(0, 0)] * (arrays[0].ndim - 1)
                arrays = [np.pad(a, [*margins, (0, width - a.shape[-1])]) for a in arrays]
            return self.parts.concatenate(name, arrays)

        summaries = ("mean", "sd", "mode", "probs")
        return {name: Effect(*(joined(name, s) for s in summaries)) for name in found[0]}

    def compare(
        self, params: Given = None, effects: Given = None, *, columns: Sequence[str] = ()
    ) -> pd.DataFrame:
        """Tabulate the variants of the likelihood, per subject and in total.

        Parameters
        ----------
        params : dict, optional
            The parameters' values by site, such as ``fit.params``. Omit it if there are none.
        effects : dict, optional
            The effects' values for the column "complete". By default, their posterior modes.
        columns : str or sequence of str, optional
            Some of "marginal", "complete", "plug_in", "plug_in_posterior_mean",
            "plug_in_posterior_mode", "expected_log" and "shared". By default, all.

        Returns
        -------
        pandas.DataFrame
            A row for each subject, and a last one, "total". A variant that is undefined for the
            model is NaN, and a note below the table says why.

        Raises
        ------
        StructureError
            If `params` or `effects` is invalid, or a column is not one of the variants.
        AccuracyError
            If the marginal likelihood does not reach its tolerance.

        Examples
        --------
        >>> from remarg_models import environment
        >>> lik, params = environment.likelihood(), {"alpha": -1.8, "beta": 0.2, "sigma": 2.9}
        >>> table = lik.compare(params, columns=["marginal", "plug_in"])
        >>> table.loc["total"].round(1).tolist()
        [-1260.5, -1561.0]
        """
        results = self._each(params, _evaluate)
        unowned = sum(np.sum(terms) for result, _ in results for terms in result.unowned.values())
        if effects is None:
            modes = self._each(params, partial(variants.plug_in_values, at="posterior_mode"))
            effects = {n: self.parts.concatenate(n, [m[n] for m in modes]) for n in modes[0]}
        variant: dict[str, Callable[[], AnyArray | float]] = {
            "marginal": lambda: _join([result.value for result, _ in results]),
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

    def check(self, params: Given = None) -> check.Check:
        """Report on the model's assumptions and on each subject's integration error.

        An integral that misses its tolerance is reported, and does not raise an error.

        Parameters
        ----------
        params : dict, optional
            The parameters' values by site, such as ``fit.params``. Omit it if there are none.

        Returns
        -------
        Check
            The findings, which it prints, and a table of the numbers behind them.

        Raises
        ------
        StructureError
            If a value is missing or has the wrong shape, or a parameter is outside its support.

        Examples
        --------
        >>> from remarg_models import environment
        >>> lik, params = environment.likelihood(), {"alpha": -1.8, "beta": 0.2, "sigma": 2.9}
        >>> lik.check(params).ok
        True
        """
        found = self._each(params, check.examine)
        columns = {name: np.concatenate([part[name] for part in found]) for name in found[0]}
        table, parts = NotedTable(columns, index=self.subjects), self.parts
        return check.report(table, parts.subjects.multipliers, parts[0].tol, parts.describe())


def combine(parts: Sequence[Likelihood]) -> Likelihood:
    """Join likelihoods of one model, each bound to some whole subjects, into one.

    After `jax.distributed.initialize`, every process calls this with its own parts. Totals and fits
    then cover all processes, and per-subject results cover this process's subjects.

    Parameters
    ----------
    parts : sequence of Likelihood
        Each made by `bind`, from the same `marginalize`. No subject may be in two of them.

    Returns
    -------
    Likelihood
        That of all the subjects, in the order of the parts.

    Raises
    ------
    StructureError
        If the parts differ in their parameters, priors, effects, `rule` or `tol`, if they share a
        subject's label, or if the model takes a statistic of its rows, such as a column's mean.

    Examples
    --------
    >>> import remarg
    >>> from remarg_models import environment
    >>> marginal = remarg.marginalize(environment.model, "u")
    >>> remarg.combine([marginal.bind(**environment.data()) for _ in range(2)])
    Likelihood(8 subjects; u integrated out; 2 parts)
    """
    listed = isinstance(parts, Sequence) and len(parts) > 0
    if not listed or not all(isinstance(lik, Likelihood) for lik in parts):
        raise StructureError("`parts` must be a list of likelihoods, each made by `bind`.")
    return Likelihood(Parts.combined([part for lik in parts for part in lik.parts]))
