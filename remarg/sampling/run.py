"""Draws of the parameters from the marginal posterior."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from remarg.errors import AccuracyError, FitError
from remarg.fitting.maximum import problem, starting_point
from remarg.fitting.search import Failed
from remarg.fitting.starts import climbs
from remarg.frontend.sites import Kind
from remarg.likelihood import form
from remarg.likelihood.parameters import Space
from remarg.likelihood.parts import Parts
from remarg.likelihood.total import Point, Total
from remarg.sampling import chains, cheap_rule
from remarg.sampling.chains import BLOCK
from remarg.sampling.cheap_rule import AIMED, ALLOWED, tail_points
from remarg.sampling.modes import Mode, along_axes, distinct, finished, mirrored
from remarg.sampling.potential import Potential, target_of
from remarg.sampling.warmup import Ensemble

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


def _guess(total: Total, start: Any) -> tuple[list[Mode], bool]:
    """Return the posterior's modes or, failing that, a plain start; and whether they are modes."""
    part, space = total.parts[0], total.space
    task, z = problem(part, space, total), starting_point(part, space, start)
    try:
        best, *others = climbs(task, z, form.posterior_starts(part))
    except Failed as failure:
        total.require(failure.point)
        raise FitError(
            "The log posterior or its gradient is not finite at any starting point that was tried. "
            "Give starting values with `start=`."
        ) from None
    if (first := finished(best)) is None:
        return [Mode(best.first, np.eye(len(z)) / np.sqrt(total.size))], False
    others += along_axes(best, space) if others else []
    return distinct(space, first, [*others, *mirrored(best, space.sites)]), True


def _beyond(
    total: Total, target: Potential, k: int, t: np.ndarray, mode: Point, rung: int
) -> list[tuple[float, Point]]:
    """Return points in the tails of the draws `t` about mode k, unless the rule is verified."""
    if total.rules[rung].verify or len(t) <= t.shape[1]:
        return []
    values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(t.T)))
    root = target.basis[k] @ vectors * np.sqrt(np.maximum(values, 1e-12))
    return list(tail_points(total, target.position(k, t.mean(axis=0)), root, mode))


def sample(parts: Parts, settings: Settings, bar: Any, meanwhile: Any) -> Run:
    """Run NUTS on a cheap rule, and again more carefully if the draws show it was not enough.

    Parameters
    ----------
    meanwhile
        Is called with a few plausible values of the parameters while the sampler compiles.
    """
    space = Space.of(parts[0], parts[0].visible(Kind.PARAMETER))
    if not space.layout:
        raise FitError("The model has no parameters to sample. Use lik.effects() for the effects.")
    total, rng = Total(parts, space, (1, 1)), np.random.default_rng(settings.seed)
    modes, trusted = _guess(total, settings.start)
    half = rng.standard_normal((_PROBES // 2, len(space.sites)))
    rung, around = 0, []
    for each in modes:
        mode = each.point
        around.append(mode.z + np.concatenate([1.2 * half, -1.2 * half]) @ each.basis.T)
        tails = list(tail_points(total, mode.z, each.basis, mode)) if trusted else []
        rung, _ = cheap_rule.choose(total, around[-1], tails, mode, rung, AIMED)
    modes = [replace(m, point=total(m.point.z, total.rules[rung], m.point)) for m in modes]
    mode, probes, points = modes[0].point, around[0], [each.point for each in modes]
    target = target_of(total, modes, total.rules[rung], settings.max_tree_depth)
    acceptance, blocks = settings.acceptance, -(-settings.samples // BLOCK)
    while True:
        target = replace(target, rule=total.rules[rung])
        ensemble = Ensemble(total, target, points, settings.chains, rng, bar)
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
        t, which = draws.pop("t").reshape(-1, len(mode.z)), draws.pop("mode").ravel()
        picks = np.linspace(0, len(t) - 1, _CHECKS).astype(int)
        chosen = np.array([target.position(which[i], t[i]) for i in picks])
        main = t[which == np.bincount(which).argmax()]
        tails = _beyond(total, target, int(np.bincount(which).argmax()), main, mode, rung)
        enough, spread = cheap_rule.choose(total, chosen, tails, mode, rung, ALLOWED)
        if enough == rung:
            break
        rung = enough
    if not np.isfinite(draws["lp"]).all():
        raise AccuracyError("The log posterior is not finite at some of the draws.")
    params = draws.pop("params")
    stats = draws | {"step_size": np.full(draws["lp"].shape, ensemble.step_size)}
    facts = {
        "adaptation": "inverse Hessian" if kept else "full",
        "rule_error_sd": spread,
        "modes": len(modes),
    }
    return Run(params, stats, facts)
