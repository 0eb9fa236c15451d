"""Refusals that the sites and the observed values show without any integration.

Each check takes a traced model, and raises `StructureError` with the site and the remedy.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from remarg.errors import StructureError
from remarg.frontend import states
from remarg.frontend.sites import OUTCOMES, Aspect, Kind
from remarg.frontend.traced import Traced
from remarg.proof.gaps import position
from remarg.proof.units import Term, Units
from remarg.proof.walk import Labels, Walk


def check_outcomes(traced: Traced) -> None:
    """Refuse a model with nothing observed for its effects to explain, or a state with no law."""
    observed, effects = traced.named(*OUTCOMES), traced.named(Kind.EFFECT)
    if any(traced.varies(Aspect.DATA, name) for name in observed):
        for name in effects:
            if traced.sites[name].scan and traced.masked(name).all():
                raise StructureError(
                    f"Site {name!r} is a state inside scan whose law is masked at every step. "
                    "Write the law of its moves as its distribution, and not as a factor."
                )
        return
    if any(traced.varies(Aspect.PRIOR, name) for name in traced.named(Kind.FIXED)):
        return
    latent = [name for name in traced.named(Kind.PARAMETER) if traced.is_leaf(name)]
    left = [name for name in latent if traced.varies(Aspect.PRIOR, name) or not effects]
    if left and (effects or not observed):
        raise StructureError(
            f"The outcome {left[-1]!r} is not observed: its `obs` is None. Pass the observations "
            "as the model's argument."
        )
    if not observed:
        raise StructureError("The model has no observed site, so it has no likelihood.")


def check_sites(traced: Traced) -> None:
    """Refuse empty or invalid observations, and priors that cannot be integrated."""
    for name, site in traced.sites.items():
        if site.kind in (Kind.OBSERVED, Kind.EFFECT) and 0 in site.shape:
            raise StructureError(f"The data are empty: site {name!r} has shape {site.shape}.")
        if site.kind == Kind.OBSERVED:
            _check_shape(traced, name)
            _check_observations(traced, name)
        elif site.kind == Kind.EFFECT:
            _check_prior(traced, name)
        elif site.kind == Kind.PARAMETER and traced.varies(Aspect.VALUE, name):
            raise StructureError(
                f"The support of site {name!r} depends on an effect that is integrated out. Name "
                f"{name!r} as an effect too, or give it a fixed support."
            )


def _check_shape(traced: Traced, name: str) -> None:
    """Refuse a column of outcomes that meets a row of means, or the other way about."""
    site, own = traced.sites[name], traced.graph.shapes[traced.vars[Aspect.VALUE, name]]
    given = (1,) * (len(site.shape) - len(own)) + own
    repeated = [axis for axis, size in enumerate(site.shape) if given[axis] < size]
    for axis in repeated:
        twins = [other for other, size in enumerate(given) if size == site.shape[axis]]
        if twins and not {axis, *twins} <= site.plates.keys():
            raise StructureError(
                f"Site {name!r} has observations of shape {own}, which broadcast against its "
                f"distribution to {site.shape}, so each would count {site.shape[axis]} times. Give "
                "the observations and the mean one shape: `.ravel()` turns a column into a vector."
            )


def _check_observations(traced: Traced, name: str) -> None:
    """Refuse an observation that is NaN or outside its support, unless it is masked."""
    site, value = traced.sites[name], traced.known(Aspect.VALUE, name)
    mask = traced.known(Aspect.MASK, name) if (Aspect.MASK, name) in traced.vars else np.array(True)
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
    valid = traced.known(Aspect.VALID, name)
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
    site = traced.sites[name]
    if site.scan and site.is_discrete and traced.known(Aspect.STATES, name) is None:
        raise states.unbounded(name)
    if traced.is_scaled(name):
        raise StructureError(
            f"The prior of effect {name!r} is under a `scale`, so it is no longer a density. Scale "
            "the observed site alone to weight rows, or give marginalize `counts` or `weights` to "
            "weight subjects."
        )
    is_state = (Aspect.NEEDED_PRIOR, name) in traced.vars  # which keeps its law under a mask
    if (Aspect.MASK, name) in traced.vars and not is_state and _uses_masked(traced, name):
        raise StructureError(
            f"The prior of effect {name!r} is partly under a `mask`, which leaves some of its "
            "elements without a density. Mask the observed site alone: a subject with no rows "
            "then adds nothing to the likelihood."
        )


def _uses_masked(traced: Traced, name: str) -> bool:
    """Tell whether some other density uses an element of an effect whose prior is partly masked."""
    mask = traced.known(Aspect.MASK, name)
    if mask is None or mask.any() == mask.all():
        return mask is None
    densities = traced.other_densities(name)
    seed: Labels = {"masked": traced.masked(name).astype(np.int32)}
    walk = Walk(traced.graph, {traced.vars[Aspect.VALUE, name]: seed}, densities)
    return any(labels.any() for var in densities for labels in walk.labels(var).values())


def check_vectorised(traced: Traced, units: Mapping[str, Units], terms: Sequence[Term]) -> None:
    """Refuse a site per subject, made in a Python loop."""
    by_line = defaultdict(list)
    for name, found in units.items():
        if found.count == 1:
            by_line[traced.sites[name].line].append(name)
    for names in by_line.values():
        if len(names) > 2 and not any(len(term.units.keys() & names) > 1 for term in terms):
            raise StructureError(
                f"The effects {names[0]!r} to {names[-1]!r} are one site per subject. Vectorise "
                f"the loop: `with numpyro.plate('subject', {len(names)}): u = "
                "numpyro.sample('u', ...)`, and index it as `u[subject]`."
            )
