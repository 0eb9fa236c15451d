"""Fits of the plug-in and complete-data likelihoods, to show what integrating is worth."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from remarg.errors import FitError, RemargError, StructureError
from remarg.fitting.maximum import fit, fit_ml, problem, require_likelihood
from remarg.fitting.result import Fit
from remarg.frontend.sites import FITTED
from remarg.likelihood.likelihood import Likelihood
from remarg.likelihood.noted_table import NotedTable
from remarg.likelihood.parameters import Space
from remarg.likelihood.parts import Parts
from remarg.likelihood.stand_ins import without_integral
from remarg.likelihood.total import Total

VARIANTS = {"plug_in": "plug-in", "complete": "complete-data"}


def _influential(parts: Parts) -> tuple[str, ...]:
    """Return the sites on which a likelihood depends at all."""
    space = Space.of(parts[0], parts[0].visible(*FITTED))
    total, z = Total(parts, space, None), 1e-3 * np.cos(np.arange(len(space.sites)))
    return tuple(dict.fromkeys(space.sites[total(z, total.rules[-1]).gradient != 0]))


def _require_bounded(parts: Parts, names: tuple[str, ...]) -> None:
    """Refuse a likelihood that grows without limit as a scale shrinks."""
    space = Space.of(parts[0], names)
    total = Total(parts, space, None)
    task = problem(parts[0], space, total)
    for axis in np.eye(len(space.sites))[task.bounded]:
        low, lower, lowest = (total(-far * axis, total.rules[-1]).value for far in (6, 9, 12))
        if lowest - lower > 0.9 * (lower - low) > 1:
            raise FitError(
                f"The complete-data likelihood has no maximum: it grows without bound as "
                f"{task.describe(axis > 0)} goes to 0 and the effects with it."
            )


def fit_variant(lik: Likelihood, variant: str, *, effects: Mapping[str, Any] | None = None) -> Fit:
    """Maximise a likelihood that does not integrate the effects out.

    Parameters
    ----------
    variant
        "plug_in" puts the effects at their prior mean; a parameter that then plays no part is left
        out of the fit. "complete" maximises over the effects too, or holds them at `effects`.

    Raises
    ------
    FitError
        If there is no maximum, as is usual for the complete-data likelihood with a free variance.
    """
    require_likelihood(lik)
    if variant not in list(VARIANTS):
        raise StructureError(f"`variant` must be one of {list(VARIANTS)}, not {variant!r}.")
    part = lik.parts.only("fit_variant")
    if not part.effects:
        raise StructureError("No effect is integrated out, so every variant is the same fit_ml.")
    if variant == "plug_in" and effects is not None:
        raise StructureError('To hold the effects at given values, use the variant "complete".')
    parts = Parts((without_integral(part, variant == "plug_in", effects),))
    names, joint = _influential(parts), variant == "complete" and effects is None
    if joint:
        _require_bounded(parts, names)
    result = fit(Likelihood(parts), VARIANTS[variant], names=names)
    if joint and result.boundary:
        raise FitError(
            f"The complete-data likelihood has no maximum: it rises as "
            f"{', '.join(result.boundary)} runs to the edge of its support."
        )
    return replace(result, likelihood=lik)


def compare_fits(lik: Likelihood, *, effects: Mapping[str, Any] | None = None) -> pd.DataFrame:
    """Tabulate the marginal, plug-in and complete-data estimates, each with its standard errors.

    With the true `effects` of a simulation, the fit that knows them is added. A fit that does not
    exist is left empty, and a note says why.
    """
    fits: dict[str, Any] = {
        "marginal": lambda: fit_ml(lik),
        "plug_in": lambda: fit_variant(lik, "plug_in"),
        "complete": lambda: fit_variant(lik, "complete"),
    }
    if effects is not None:
        fits["known_effects"] = lambda: fit_variant(lik, "complete", effects=effects)
    columns, notes = {}, []
    for name, make in fits.items():
        try:
            columns[name] = make().summary()[["estimate", "se"]]
        except RemargError as error:
            if name == "marginal":
                raise
            columns[name] = columns["marginal"] * np.nan
            notes.append(f"{name}: {error}")
    return NotedTable(pd.concat(columns, axis=1)).noted(notes)
