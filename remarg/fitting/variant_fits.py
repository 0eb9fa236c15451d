"""Fits of the plug-in and complete-data likelihoods, to show what integrating is worth.

They take a `Likelihood`, and give a `Fit` or a table of several.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from jax.typing import ArrayLike

from remarg.errors import FitError, RemargError, StructureError
from remarg.fitting.maximum import fit, fit_ml, require_likelihood
from remarg.fitting.objective import Objective
from remarg.fitting.result import Fit, Method
from remarg.frontend.sites import FITTED
from remarg.likelihood.likelihood import Likelihood
from remarg.likelihood.noted_table import NotedTable
from remarg.likelihood.parameters import Space
from remarg.likelihood.parts import Parts
from remarg.likelihood.stand_ins import without_integral
from remarg.likelihood.total import Total

_METHODS: dict[str, Method] = {"plug_in": "plug-in", "complete": "complete-data"}
_OFF_ZERO = 1e-3  # a move from the origin, where a gradient may vanish by symmetry alone
_LOG_SCALES = (-6, -9, -12)  # evenly spaced, and so small that only the effects' density changes
_UNSHRINKING = 0.9  # a second rise of this share of the first shows growth like -log(scale)


def _influential(parts: Parts) -> tuple[str, ...]:
    """Return the sites on which a likelihood depends at all."""
    space = Space.of(parts[0], parts[0].visible(*FITTED))
    total, z = Total(parts, space, None), _OFF_ZERO * np.cos(np.arange(len(space.sites)))
    return tuple(dict.fromkeys(space.sites[total(z, total.rules[-1]).gradient != 0]))


def _require_bounded(parts: Parts, names: tuple[str, ...]) -> None:
    """Refuse a likelihood that grows without limit as a scale shrinks."""
    objective = Objective(Total(parts, Space.of(parts[0], names), None))
    for axis in np.eye(len(objective.bounded))[objective.bounded]:
        values = [objective(log * axis, objective.rules[-1]).value for log in _LOG_SCALES]
        if values[2] - values[1] > _UNSHRINKING * (values[1] - values[0]) > 1:
            raise FitError(
                f"The complete-data likelihood has no maximum: it grows without bound as "
                f"{objective.describe(axis > 0)} goes to 0 and the effects with it."
            )


def fit_variant(
    lik: Likelihood,
    variant: str,
    *,
    effects: Mapping[str, ArrayLike] | None = None,
    progress_bar: bool | None = None,
) -> Fit:
    """Maximise a likelihood that does not integrate the effects out.

    Parameters
    ----------
    lik : Likelihood
        A marginal model, bound to all of its data at once.
    variant : {"plug_in", "complete"}
        "plug_in" puts the effects at their prior mean; a parameter that then plays no part is left
        out of the fit. "complete" maximises over the effects too, or holds them at `effects`.
    effects : dict of str to array_like, optional
        The effects' values by site, such as the true ones of a simulation. Only for "complete".
    progress_bar : bool, optional
        Whether to show one. By default, only on a terminal or in a notebook.

    Returns
    -------
    Fit
        Its `method` is "plug-in" or "complete-data".

    Raises
    ------
    FitError
        If there is no maximum, as is usual for the complete-data likelihood with a free variance.
    StructureError
        If `variant` is unknown or does not take `effects`, or if `lik` is in parts or has no effect
        that is integrated out.

    Examples
    --------
    >>> import remarg
    >>> from remarg_models import environment
    >>> fit = remarg.fit_variant(environment.likelihood(), "plug_in")
    >>> fit.summary()["estimate"].round(2).to_dict()
    {'alpha': -0.89, 'beta': 0.1}
    """
    require_likelihood(lik)
    if variant not in list(_METHODS):
        raise StructureError(f"`variant` must be one of {list(_METHODS)}, not {variant!r}.")
    part = lik.parts.only("fit_variant")
    if not part.effects:
        raise StructureError("No effect is integrated out, so every variant is the same fit_ml.")
    if variant == "plug_in" and effects is not None:
        raise StructureError('To hold the effects at given values, use the variant "complete".')
    parts = Parts((without_integral(part, variant == "plug_in", effects),))
    names, joint = _influential(parts), variant == "complete" and effects is None
    if joint:
        _require_bounded(parts, names)
    result = fit(Likelihood(parts), _METHODS[variant], names=names, progress_bar=progress_bar)
    if joint and result.boundary:
        raise FitError(
            f"The complete-data likelihood has no maximum: it rises as "
            f"{', '.join(result.boundary)} runs to the edge of its support."
        )
    return replace(result, likelihood=lik)


def compare_fits(
    lik: Likelihood,
    *,
    effects: Mapping[str, ArrayLike] | None = None,
    progress_bar: bool | None = None,
) -> pd.DataFrame:
    """Tabulate the marginal, plug-in and complete-data estimates, each with its standard errors.

    Parameters
    ----------
    lik : Likelihood
        A marginal model, bound to its data.
    effects : dict of str to array_like, optional
        The true effects of a simulation, by site. The fit that knows them is then added.
    progress_bar : bool, optional
        Whether to show one. By default, only on a terminal or in a notebook.

    Returns
    -------
    pandas.DataFrame
        The columns "estimate" and "se" under each of "marginal", "plug_in", "complete" and perhaps
        "known_effects". A variant's fit that does not exist is left empty, and a note says why.

    Raises
    ------
    FitError, AccuracyError, StructureError
        If the marginal fit fails, as in `fit_ml`.

    Examples
    --------
    >>> import remarg
    >>> from remarg_models import environment
    >>> table = remarg.compare_fits(environment.likelihood())
    >>> table.xs("estimate", axis=1, level=1).loc["beta"].round(2).to_dict()
    {'marginal': 0.21, 'plug_in': 0.1, 'complete': nan}
    """
    marginal = fit_ml(lik, progress_bar=progress_bar)
    columns, notes = {"marginal": marginal.summary()[["estimate", "se"]]}, []
    variants = [("plug_in", "plug_in", None), ("complete", "complete", None)]
    known = [] if effects is None else [("known_effects", "complete", effects)]
    for name, variant, held in [*variants, *known]:
        try:
            other = fit_variant(lik, variant, effects=held, progress_bar=progress_bar)
            columns[name] = other.summary()[["estimate", "se"]]
        except RemargError as error:
            columns[name] = columns["marginal"] * np.nan
            notes.append(f"{name}: {error}")
    return NotedTable(pd.concat(columns, axis=1)).noted(notes)
