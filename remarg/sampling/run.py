"""Draws of the parameters from the marginal posterior: the steps of a run, in order.

`sample` takes the parts of a likelihood and the sampler's `Settings`, and gives a `Run`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import numpy as np
from tqdm.auto import tqdm

from remarg.errors import AccuracyError, FitError
from remarg.frontend.sites import Kind
from remarg.integrate.rule import Rule
from remarg.likelihood.parameters import Space
from remarg.likelihood.parts import Parts
from remarg.likelihood.total import Point, Total
from remarg.sampling.chains import BLOCK, compile_ahead
from remarg.sampling.cheap_rule import AIMED, ALLOWED, choose, tail_points
from remarg.sampling.modes import find_modes
from remarg.sampling.potential import Potential, potential_about
from remarg.sampling.warmup import Ensemble, dispersed

ACCEPTANCE, TREE_DEPTH = 0.85, 10  # the defaults: Stan's depth, and steps a little under Stan's
# The points at which a rule is checked, before a run and after it. Each costs a verified value.
_PROBES, _CHECKS = 6, 12
_PROBE_SPREAD = 1.2  # sds: a little wider than Laplace's approximation, whose tails are too light
_FAR_OUT = 2.5  # times as far as the probes, which covers nearly all of the draws to come
_CAREFUL = 0.97  # the acceptance rate after a divergence, which calls for small steps
_LEAST_VARIANCE = 1e-12  # gives a direction in which the draws did not move a length


@dataclass(frozen=True)
class Settings:
    """The arguments of `nuts` that bear on the chains.

    Attributes
    ----------
    rule
        The number of the rule that an earlier run ended on, and for which the chains are therefore
        compiled. It is kept unless it is not good enough.
    """

    seed: int
    chains: int
    samples: int
    acceptance: float
    max_tree_depth: int
    start: object
    rule: int | None = None


@dataclass(frozen=True)
class Run:
    """Parameters and sampler statistics by chain and draw, and facts about how they were made.

    Attributes
    ----------
    z
        The unconstrained parameters, by chain and draw.
    rule
        The number of the rule that the chains ran on.
    """

    z: np.ndarray
    rule: int
    params: dict[str, np.ndarray]
    stats: dict[str, np.ndarray]
    facts: dict[str, object]


def _rule_for_draws(
    total: Total, potential: Potential, t: np.ndarray, modes: np.ndarray, near: Point
) -> tuple[Rule, float]:
    """Return the rule that draws `t` about some `modes` need, and the sd of its error.

    It is checked at a few of the draws, and in the tails about the mode that has the most.
    """
    picks = np.linspace(0, len(t) - 1, _CHECKS).astype(int)
    points = np.array([potential.position(modes[i], t[i]) for i in picks])
    k = int(np.bincount(modes).argmax())
    main, tails = t[modes == k], []
    if not potential.rule.verify and len(main) > t.shape[1]:
        values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(main.T)))
        root = potential.roots[k] @ vectors * np.sqrt(np.maximum(values, _LEAST_VARIANCE))
        tails = list(tail_points(total, potential.position(k, main.mean(axis=0)), root, near))
    return choose(total, points, tails, near, potential.rule, ALLOWED)


def sample(parts: Parts, settings: Settings, bar: tqdm, meanwhile: Callable[[list], object]) -> Run:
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
    modes, trusted = find_modes(total, settings.start)

    half = _PROBE_SPREAD * rng.standard_normal((_PROBES // 2, len(space.sites)))
    rule, probes = total.rules[settings.rule or 0], np.concatenate([half, -half])
    bound = AIMED if settings.rule is None else ALLOWED
    for point, root in modes:
        tails = list(tail_points(total, point.z, root, point)) if trusted else []
        rule, _ = choose(total, point.z + probes @ root.T, tails, point, rule, bound)
    modes = [mode._replace(point=total(mode.point.z, rule, mode.point)) for mode in modes]
    potential = potential_about(total, modes, rule, settings.max_tree_depth)
    plausible = [space.params(potential.position(0, _FAR_OUT * t)) for t in probes]

    acceptance, blocks = settings.acceptance, -(-settings.samples // BLOCK)
    # Chains that start in different modes show by R-hat if they fail to move between them.
    homes = [chain % len(modes) for chain in range(settings.chains)]
    while True:
        states = [dispersed(total, potential, modes[k].point, k, rng) for k in homes]
        compiling = compile_ahead(potential, states[0])
        meanwhile(plausible)
        compiling.result()
        bar.total += blocks * BLOCK
        ensemble = Ensemble(potential, states, rng, bar)
        kept = ensemble.warm_up(acceptance, trusted)
        draws = ensemble.run(blocks, stop_if_divergent=acceptance < _CAREFUL)
        draws = jax.tree.map(lambda a: a[:, : settings.samples], draws)
        potential = ensemble.potential
        if draws["diverging"].any() and acceptance < _CAREFUL:
            acceptance, trusted = _CAREFUL, False
            continue
        t, which = np.concatenate(draws.pop("t")), draws.pop("mode").ravel()
        rule, error = _rule_for_draws(total, potential, t, which, modes[0].point)
        if rule == potential.rule:
            break
        potential = replace(potential, rule=rule)

    if not np.isfinite(draws["lp"]).all():
        raise AccuracyError("The log posterior is not finite at some of the draws.")
    params = draws.pop("params")
    stats = draws | {"step_size": np.full(draws["lp"].shape, ensemble.step_size)}
    adaptation = "inverse Hessian" if kept else "full"
    facts = {"adaptation": adaptation, "rule_error_sd": error, "modes": len(modes)}
    z = np.array(list(map(potential.position, which, t, strict=True))).reshape(
        *draws["lp"].shape, -1
    )
    return Run(z, total.rules.index(rule), params, stats, facts)
