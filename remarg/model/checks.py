"""Refusals that the sites and the observed values show without any integration."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from remarg.errors import StructureError
from remarg.model.tracing import Traced
from remarg.structure.faults import position
from remarg.structure.units import Term, Units


def is_leaf(traced: Traced, name: str) -> bool:
    """Tell whether no other site's density uses a latent site."""
    reached = traced.graph.reached([traced.vars["value", name]])
    densities = [key for key in traced.vars if key[0] in ("data", "prior") and key[1] != name]
    return not any(traced.vars[key] in reached for key in densities)


def unobserved(traced: Traced) -> list[str]:
    """Return the sites that `obs_mask` makes for missing outcomes, if nothing else uses them."""
    made = [name for name in traced.named("parameter") if name.endswith("_unobserved")]
    return [name for name in made if is_leaf(traced, name)]


def check_outcomes(traced: Traced) -> None:
    """Refuse a model that has nothing observed for its effects to explain."""
    observed, effects = traced.named("observed", "factor"), traced.named("effect")
    if any(traced.varies("data", name) for name in observed):
        return
    latent = [name for name in traced.named("parameter") if is_leaf(traced, name)]
    left = [name for name in latent if traced.varies("prior", name) or not effects]
    if left and (effects or not observed):
        raise StructureError(
            f"The outcome {left[-1]!r} is not observed: its `obs` is None. Pass the observations "
            "as the model's argument."
        )
    if not observed:
        raise StructureError("The model has no observed site, so it has no likelihood.")


def check_sites(traced: Traced) -> None:
    for name, site in traced.sites.items():
        if site.kind in ("observed", "effect") and 0 in site.shape:
            raise StructureError(f"The data are empty: site {name!r} has shape {site.shape}.")
        if site.kind == "observed":
            _check_observations(traced, name)
        elif site.kind == "effect":
            _check_prior(traced, name)
        elif site.kind == "parameter" and traced.varies("value", name):
            raise StructureError(
                f"The support of site {name!r} depends on an effect that is integrated out. Name "
                f"{name!r} as an effect too, or give it a fixed support."
            )


def _check_observations(traced: Traced, name: str) -> None:
    site, value = traced.sites[name], traced.known("value", name)
    mask = traced.known("mask", name) if ("mask", name) in traced.vars else np.array(True)
    if value is None or mask is None:
        return
    value = np.broadcast_to(value, site.shape)
    gaps = np.isnan(value).any(axis=tuple(range(site.free, value.ndim))) & mask
    if gaps.any():
        raise StructureError(
            f"Site {name!r} has a NaN observation at {position(int(gaps.argmax()), gaps.shape)}. "
            f"Drop such rows, or mask them: `with numpyro.handlers.mask(mask=~np.isnan({name})):` "
            "around the site."
        )
    valid = traced.known("valid", name)
    if valid is None:
        return
    inside = valid.all(axis=tuple(range(gaps.ndim, valid.ndim)))
    if (bad := np.broadcast_to(~inside & mask, gaps.shape)).any():
        first = int(bad.argmax())
        raise StructureError(
            f"Site {name!r} has the observation {value[np.unravel_index(first, bad.shape)]} at "
            f"{position(first, bad.shape)}, which is outside the support of {site.family}. "
            "Recode it, or mask the row."
        )


def _check_prior(traced: Traced, name: str) -> None:
    if ("weight", name) in traced.vars and not np.all(traced.known("weight", name) == 1):
        raise StructureError(
            f"The prior of effect {name!r} is under a `scale`, so it is no longer a density. Scale "
            "the observed site alone to weight rows, or give marginalize `counts` or `weights` to "
            "weight subjects."
        )
    mask = traced.known("mask", name)
    if ("mask", name) in traced.vars and (mask is None or mask.any() != mask.all()):
        raise StructureError(
            f"The prior of effect {name!r} is partly under a `mask`, which leaves some of its "
            "elements without a density. Mask the observed site alone: a subject with no rows "
            "then adds nothing to the likelihood."
        )


def check_vectorised(units: Mapping[str, Units], terms: Sequence[Term]) -> None:
    """Refuse a site per subject, made in a Python loop."""
    families = defaultdict(list)
    for name, found in units.items():
        if found.count == 1:
            families[re.sub(r"[_\W]*\d+\W*$", "", name)].append(name)
    for stem, names in families.items():
        if len(names) > 2 and not any(len(term.units.keys() & names) > 1 for term in terms):
            raise StructureError(
                f"The effects {names[0]!r} to {names[-1]!r} are one site per subject. Vectorise "
                f"the loop: `with numpyro.plate('subject', {len(names)}): {stem} = "
                f"numpyro.sample({stem!r}, ...)`, and index it as `{stem}[subject]`."
            )
