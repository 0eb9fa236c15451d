"""Draws of the parameters from the marginal posterior."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from remarg.errors import AccuracyError, FitError
from remarg.inference import chains, shape
from remarg.inference.chains import BLOCK
from remarg.inference.fitting import problem, starting_point
from remarg.inference.metric import shortened
from remarg.inference.objective import Point, Total
from remarg.inference.search import Failed
from remarg.inference.space import Space
from remarg.inference.starts import climb
from remarg.inference.target import target_of
from remarg.inference.warmup import Ensemble
from remarg.likelihood.parts import Parts
from remarg.quadrature.task import Effort

# The sd over the posterior of the rule's error in the log likelihood. It bounds the shift of any
# posterior mean, in posterior sds.
_AIMED, _ALLOWED = 0.025, 0.05
_PROBES, _CHECKS = 6, 12
_CAREFUL = 0.97


@dataclass(frozen=True)
class Settings:
    seed: int
    chains: int
    samples: int
    acceptance: float
    max_tree_depth: int
    start: Any


@dataclass(frozen=True)
class Run:
    """Parameters and sampler statistics by chain and draw, and facts about how they were made."""

    params: dict[str, np.ndarray]
    stats: dict[str, np.ndarray]
    facts: dict[str, Any]


def _guess(total: Total, start: Any) -> tuple[Point, np.ndarray, bool]:
    """Return the mode and a root of the inverse Hessian, or failing that a plain start."""
    part, space = total.parts[0], total.space
    task, z = problem(part, space, total), starting_point(part, space, start)
    try:
        search = climb(task, z, shape.starts(part))
    except Failed as failure:
        total.require(failure.point)
        raise FitError(
            "The log posterior or its gradient is not finite at any starting point that was tried. "
            "Give starting values with `start=`."
        ) from None
    first = search.first
    try:
        search.approach(0.1)
        if not search.pinned.any():
            return search.point, shortened(search.metric.basis, task.bounded, 2.0), True
    except (FitError, Failed):
        pass  # a funnel has no mode, and yet can be sampled
    return first, np.eye(len(z)) / np.sqrt(total.size), False


def _rule_for(
    total: Total, points: np.ndarray, near: Point, first: int, bound: float
) -> tuple[int, float]:
    """Return the first rung from `first` whose error hardly varies over the points, and its sd."""
    verified = len(total.efforts) - 1
    if first == verified:
        return first, 0.0
    reference = Effort(max(total.efforts[-1].tol, 1e-4 if total.size < 1e4 else 0))
    truths = [total(z, reference, near, gradient=False) for z in points]
    if 2 * sum(np.isfinite(point.value) for point in truths) < len(truths):
        total.require(min(truths, key=lambda point: point.value))
    truths = [point for point in truths if np.isfinite(point.value)]
    for rung in range(first, verified):
        effort = total.efforts[rung]
        errors = [total(truth.z, effort, near, False).value - truth.value for truth in truths]
        if np.isfinite(errors).all() and (spread := float(np.std(errors, ddof=1))) < bound:
            return rung, spread
        bound = min(bound, _AIMED)
    return verified, 0.0


def sample(parts: Parts, settings: Settings, bar: Any, meanwhile: Any) -> Run:
    """Run NUTS on a cheap rule, and again more carefully if the draws show it was not enough.

    Parameters
    ----------
    meanwhile
        Is called with a few plausible values of the parameters while the sampler compiles.
    """
    space = Space.of(parts[0], parts[0].visible("parameter"))
    if not space.layout:
        raise FitError("The model has no parameters to sample. Use lik.effects() for the effects.")
    total, rng = Total(parts, space, (1, 1)), np.random.default_rng(settings.seed)
    mode, basis, trusted = _guess(total, settings.start)
    half = rng.standard_normal((_PROBES // 2, len(mode.z))) @ basis.T
    probes = mode.z + np.concatenate([1.2 * half, -1.2 * half])
    rung, _ = _rule_for(total, probes, mode, 0, _AIMED)
    mode = total(mode.z, total.efforts[rung], mode)
    target = target_of(total, mode, basis, total.efforts[rung], settings.max_tree_depth)
    acceptance, blocks = settings.acceptance, -(-settings.samples // BLOCK)
    while True:
        target = replace(target, effort=total.efforts[rung])
        ensemble = Ensemble(total, target, mode, settings.chains, rng, bar)
        compiling = chains.compile_ahead(target, ensemble.states[0])
        meanwhile([space.params(mode.z + 2.5 * (z - mode.z)) for z in probes])
        compiling.result()
        bar.total += blocks * BLOCK
        kept = ensemble.warm_up(acceptance, trusted)
        draws = ensemble.run(blocks, stop_if_divergent=acceptance < _CAREFUL)
        draws = jax.tree.map(lambda a: a[:, : settings.samples], draws)
        target = ensemble.target
        if draws["diverging"].any() and acceptance < _CAREFUL:
            acceptance, trusted = _CAREFUL, False
            continue
        z = target.centre + draws.pop("t").reshape(-1, len(mode.z)) @ target.basis.T
        chosen = z[np.linspace(0, len(z) - 1, _CHECKS).astype(int)]
        enough, spread = _rule_for(total, chosen, mode, rung, _ALLOWED)
        if enough == rung:
            break
        rung = enough
    if not np.isfinite(draws["lp"]).all():
        raise AccuracyError("The log posterior is not finite at some of the draws.")
    params = draws.pop("params")
    stats = draws | {"step_size": np.full(draws["lp"].shape, ensemble.step_size)}
    facts = {"adaptation": "inverse Hessian" if kept else "full", "rule_error_sd": spread}
    return Run(params, stats, facts)
