"""The one integral that is not over an effect: an event time's cumulative hazard."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from remarg.errors import AccuracyError
from remarg.likelihood import effects
from remarg.likelihood.averages import unpadded
from remarg.likelihood.part import Part
from remarg.structure.faults import position

_SLACK = 100  # times the tolerance on the effects' integrals


def check_hazards(part: Part, params: Mapping[str, Any], centre: Any = None) -> None:
    """Compare each `EventTime`'s rule with a much finer one, at the modes of the effects."""
    traced = part.traced
    errors = traced.select("error", traced.sites)
    if not errors or (part.proved.units and not part.stages):
        return
    if centre is not None and len(part.stages) == 1 and part.marginal.integrand is not None:
        slots = part.marginal.integrand.placed.slots
        inputs = {slot.key: traced.graph.marks[slot.key] for slot in slots}
        shapes = {key: traced.graph.shapes[var] for key, var in inputs.items()}
        values = {slot.key: unpadded(slot.read((centre,)), shapes[slot.key]) for slot in slots}
    else:
        inputs, values = traced.select("value", part.proved.units), effects.modes(part, params)
    for name, error in part.function(inputs, errors).on_host({**params, **values}).items():
        mask = traced.known("mask", name)
        error = np.nan_to_num(error if mask is None else np.where(mask, error, 0))
        if error.max() > _SLACK * part.effort.tol:
            raise AccuracyError(
                f"The cumulative hazard of site {name!r} is off by {error.max():.1g} at "
                f"{position(int(error.argmax()), error.shape)}. Give EventTime the times at which "
                "the hazard jumps or bends as `breaks`, or more `nodes`."
            )
