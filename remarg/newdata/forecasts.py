"""Steps of a chain that lie beyond its data.

New arguments with more steps than the data describe the same subjects for longer. The model is run
once, on those arguments, and `Past` puts the data's outcomes at the first steps and masks the rest.
The states of the later steps then have their law given the data.
"""

from collections.abc import Mapping

import numpy as np
from numpyro.primitives import Messenger

from remarg.errors import StructureError
from remarg.frontend import edits
from remarg.frontend.origins import Message
from remarg.frontend.sites import OUTCOMES, Aspect, Kind
from remarg.frontend.traced import Traced
from remarg.frontend.wrappers import unwrap


def is_longer(past: Traced, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Tell whether the effects have these shapes because a scan has more steps, and only so."""
    sites = [past.sites[name] for name in shapes if past.sites[name].shape != shapes[name]]
    return bool(sites) and all(
        site.scan
        and shapes[site.name][0] > site.shape[0]
        and shapes[site.name][1:] == site.shape[1:]
        for site in sites
    )


class Past(Messenger):
    """Gives each outcome of a longer run the observations of a shorter one, and no others."""

    def __init__(self, past: Traced) -> None:
        super().__init__()
        self._past = past

    def process_message(self, msg: Message) -> None:
        past, site = self._past, self._past.sites.get(msg.get("name", ""))
        if msg["type"] != "sample" or site is None or site.kind not in OUTCOMES:
            return
        later = len(msg["value"]) - site.shape[0] if site.scan else 0

        def padded(array: np.ndarray) -> np.ndarray:
            return np.pad(array, [(0, later)] + [(0, 0)] * (array.ndim - 1)) if later else array

        mask = past.known(Aspect.MASK, site.name)
        mask = padded(np.broadcast_to(True if mask is None else mask, site.shape[: site.free]))
        msg.update(fn=unwrap(msg["fn"]).expand(mask.shape).mask(mask), is_observed=True)
        if (
            site.kind == Kind.OBSERVED
            and (value := past.known(Aspect.VALUE, site.name)) is not None
        ):
            msg["value"] = padded(np.broadcast_to(value, site.shape))


def require_same_past(past: Traced, whole: Traced) -> None:
    """Refuse a longer run whose first steps have other laws than those of the data."""
    wanted = [(Aspect.DATA, name) for name in past.named(*OUTCOMES)]
    wanted += [(Aspect.PRIOR, name) for name in past.named(Kind.EFFECT)]
    old, new = (t.at_generic_point({key: t.vars[key] for key in wanted}) for t in (past, whole))
    for what, name in wanted:
        before, now = old[what, name], new[what, name]
        if past.sites[name].scan:
            now = now[: len(before)].reshape(*before.shape, -1).sum(axis=-1)
        else:
            before, now = before.sum(), now.sum()
        if np.any(edits.differ(before, now) & ~np.isnan(before)):
            raise StructureError(
                f"The new arguments have more steps than the data, so they must begin with the "
                f"same ones, but they give site {name!r} another law there. Repeat the covariates "
                "of the steps that have data, and put those of the steps to forecast after them."
            )
