"""Chains that start about a guess at the posterior's shape, and correct it together."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from scipy.special import ndtri

from remarg.errors import FitError
from remarg.likelihood.total import Point, Total
from remarg.sampling import chains
from remarg.sampling.chains import BLOCK, State
from remarg.sampling.potential import Potential

_TRIAL, _SETTLE = 2, 2  # blocks
_WINDOWS = (2, 4, 8, 12)


def off_resonance(step_size: float) -> float:
    """Shorten a step with which NUTS would miss its U-turns on a standard normal.

    It looks for one after 3, 7, 15, ... steps, and misses it if the orbit goes from short of half a
    turn to a whole one between two looks. Trajectories are then up to six times too long.
    """
    for steps in (3, 7, 15):
        angles = np.array([0.955 * 2 * np.pi / (2 * steps + 1), np.pi / steps])
        low, high = 2 * np.sin(angles / 2)
        if low < step_size < high:
            return float(low)
    return step_size


class Ensemble:
    """Several chains with one step size and one metric."""

    def __init__(
        self,
        total: Total,
        target: Potential,
        modes: Sequence[Point],
        count: int,
        rng: np.random.Generator,
        bar: Any,
    ) -> None:
        self.target, self._rng, self._bar = target, rng, bar
        self.step_size = min(1.0, 1.1 * len(modes[0].z) ** -0.25)
        # Chains that start in different modes show by R-hat if they fail to move between them.
        self.states = [self._start(total, modes, chain % len(modes)) for chain in range(count)]

    def _start(self, total: Total, modes: Sequence[Point], k: int) -> State:
        """Disperse a chain more widely than the guess, unless the posterior forbids it."""
        target, mode = self.target, modes[k]
        for spread in 1.5 * 0.6 ** np.arange(30):
            t = spread * self._rng.standard_normal(len(mode.z))
            point = total(target.position(k, t), target.rule, mode)
            if point.value > mode.value - 30 - 5 * len(t):
                energy = target.energy(k, point.z, point.value, point.gradient)
                return State(t, np.float64(energy[0]), np.asarray(energy[1]), np.int64(k))
        raise FitError("The posterior density is not finite near its mode, so no chain can start.")

    def run(self, blocks: int, stop_if_divergent: bool = False) -> dict[str, Any]:
        runs = []
        for left in reversed(range(blocks)):
            self.states, draws = chains.advance(self.target, self.states, self.step_size, self._rng)
            self._bar.update(BLOCK)
            runs.append(draws)
            if stop_if_divergent and draws["diverging"].any():
                self._bar.total -= left * BLOCK
                break
        return jax.tree.map(lambda *xs: np.concatenate(xs, axis=1), *runs)

    def _tune(self, blocks: int, acceptance: float, damping: float = 0.0) -> np.ndarray:
        """Run while steering the step size, and return the positions visited."""
        visited = []
        for block in range(blocks):
            draws = self.run(1)
            seen = np.clip(np.nan_to_num(draws["acceptance_rate"]).mean(), 1e-4, 1 - 1e-4)
            # For a Gaussian, the normal quantile of half the acceptance grows as the step squared.
            ratio = np.clip(np.sqrt(ndtri(acceptance / 2) / ndtri(seen / 2)), 0.1, 2)
            change = ratio ** (1 / (1 + damping * (block + 1)))
            self.step_size = off_resonance(self.step_size * change)
            visited.append(draws["t"].reshape(-1, draws["t"].shape[-1]))
        return np.concatenate(visited)

    def _rewhiten(self, visited: np.ndarray) -> None:
        """Make the visited positions' covariance the new metric, trusting it by their number."""
        count, dim = visited.shape
        covariance = np.atleast_2d(np.cov(visited.T))
        trust = count / (count + 5 * dim)
        root = np.linalg.cholesky(
            trust * covariance + np.diag((1 - trust) * np.diag(covariance) + 1e-6)
        )
        self.target = replace(self.target, basis=self.target.basis @ root)
        self.states = [
            State(np.linalg.solve(root, t), u, root.T @ g, k) for t, u, g, k in self.states
        ]
        self.step_size = min(1.0, self.step_size / np.linalg.svd(root)[1][-1])

    def warm_up(self, acceptance: float, trusted: bool) -> bool:
        """Tune the chains. Tell whether the first metric proved good enough to keep."""
        self._bar.total += (_TRIAL + _SETTLE) * BLOCK
        first_step = self.step_size
        visited = self._tune(_TRIAL, acceptance)
        # A covariance from n draws of a standard normal has eigenvalues within (1 ± √(dim / n))².
        noise = np.sqrt(2 * visited.shape[1] / len(visited))
        spread = np.linalg.svd(visited - visited.mean(axis=0))[1] / np.sqrt(len(visited))
        fits = (
            spread[0] < 1.6 + noise and spread[-1] > 0.7 - noise and self.step_size > first_step / 3
        )
        if not (trusted and fits):
            self._bar.total += sum(_WINDOWS) * BLOCK
            for blocks in _WINDOWS:
                self._rewhiten(self._tune(blocks, acceptance, 0.3))
            self._bar.total += 2 * BLOCK
            self._tune(2, acceptance)
        self._tune(_SETTLE, acceptance, 0.7)
        return trusted and bool(fits)
