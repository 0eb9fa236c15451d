"""Chains that start about a guess at the posterior's covariance, and correct it together.

An `Ensemble` takes a `Potential` and its modes. It tunes the step size and, if the guess proves
poor, the whitening, and then gives draws.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
from scipy.special import ndtri
from tqdm.auto import tqdm

from remarg.errors import FitError
from remarg.likelihood.total import Point, Total
from remarg.sampling.chains import BLOCK, Draws, State, advance
from remarg.sampling.potential import Potential

# In blocks: a short tuning, and the windows after each of which the covariance is estimated again.
# They lengthen because each starts from a better whitening.
_SHORT, _WINDOWS = 2, (2, 4, 8, 12)
_WINDOW_DAMPING, _LAST_DAMPING = 0.3, 0.7  # later blocks count for less, so that the step settles
_FIRST_STEP = 1.1  # times dim ** (-1/4), the rate that keeps the acceptance on a standard normal
_LEAST_RATIO, _MOST_RATIO = 0.1, 2  # of a step size to the last; too long a step is the worse fault
_RATE_MARGIN = 1e-4  # keeps an acceptance rate off 0 and 1, where it says nothing of the step
_FULL_TURN = 0.955 * 2 * np.pi  # with a margin, since no posterior is exactly normal
_DISPERSIONS = 1.5 * 0.6 ** np.arange(30)  # in sds: wider than the guess for R-hat, then narrower
_START_FALL, _START_FALL_EACH = 30, 5  # how far below its mode a chain may start, and by dimension
_PRIOR_DRAWS, _RIDGE = 5, 1e-6  # by dimension, in favour of no correlation; and against singularity
# The guess is kept if the draws' sds lie in this range, give or take their noise, and if the step
# size has shrunk by less than this factor.
_NARROWEST, _WIDEST, _MOST_SHRINKAGE = 0.7, 1.6, 3


def off_resonance(step_size: float) -> float:
    """Shorten a step with which NUTS would miss its U-turns on a standard normal.

    It looks for one after 3, 7, 15, ... steps, and misses it if the orbit goes from short of half a
    turn to a whole one between two looks. Trajectories are then up to six times too long.
    """
    for steps in (3, 7, 15):
        angles = np.array([_FULL_TURN / (2 * steps + 1), np.pi / steps])
        low, high = 2 * np.sin(angles / 2)  # the leapfrog steps that turn by these angles
        if low < step_size < high:
            return float(low)
    return step_size


def dispersed(
    total: Total, potential: Potential, mode: Point, k: int, rng: np.random.Generator
) -> State:
    """Start a chain about mode k, more widely than the guess unless the posterior forbids it."""
    for spread in _DISPERSIONS:
        t = spread * rng.standard_normal(len(mode.z))
        point = total(potential.position(k, t), potential.rule, mode)
        if point.value > mode.value - _START_FALL - _START_FALL_EACH * len(t):
            energy, gradient = potential.energy(k, point.z, point.value, point.gradient)
            return State(t, np.float64(energy), np.asarray(gradient), np.int64(k))
    raise FitError("The posterior density is not finite near its mode, so no chain can start.")


@dataclass
class Ensemble:
    """Several chains with one step size and one whitening."""

    potential: Potential
    states: Sequence[State]
    rng: np.random.Generator
    bar: tqdm
    step_size: float = 1.0

    def run(self, blocks: int, stop_if_divergent: bool = False) -> Draws:
        """Return the draws of some blocks, by chain and draw."""
        runs = []
        for left in reversed(range(blocks)):
            self.states, draws = advance(self.potential, self.states, self.step_size, self.rng)
            self.bar.update(BLOCK)
            runs.append(draws)
            if stop_if_divergent and draws["diverging"].any():
                self.bar.total -= left * BLOCK
                break
        return jax.tree.map(lambda *xs: np.concatenate(xs, axis=1), *runs)

    def _tune(self, blocks: int, acceptance: float, damping: float = 0.0) -> np.ndarray:
        """Run while adapting the step size, and return the positions visited."""
        visited = []
        for block in range(blocks):
            draws = self.run(1)
            rate = np.nan_to_num(draws["acceptance_rate"]).mean()
            rate = np.clip(rate, _RATE_MARGIN, 1 - _RATE_MARGIN)
            # For a Gaussian, the normal quantile of half the acceptance grows as the step squared.
            ratio = np.sqrt(ndtri(acceptance / 2) / ndtri(rate / 2))
            change = np.clip(ratio, _LEAST_RATIO, _MOST_RATIO) ** (1 / (1 + damping * (block + 1)))
            self.step_size = off_resonance(self.step_size * change)
            visited.extend(draws["t"])
        return np.concatenate(visited)

    def _rewhiten(self, visited: np.ndarray) -> None:
        """Whiten by the visited positions' covariance, shrunk to its diagonal if they are few."""
        count, dim = visited.shape
        covariance = np.atleast_2d(np.cov(visited.T))
        trust = count / (count + _PRIOR_DRAWS * dim)
        diagonal = np.diag((1 - trust) * np.diag(covariance) + _RIDGE)
        root = np.linalg.cholesky(trust * covariance + diagonal)
        self.potential = replace(self.potential, roots=self.potential.roots @ root)
        self.states = [
            State(np.linalg.solve(root, t), energy, root.T @ gradient, mode)
            for t, energy, gradient, mode in self.states
        ]
        self.step_size = min(1.0, self.step_size / np.linalg.svd(root).S[-1])

    def warm_up(self, acceptance: float, trusted: bool) -> bool:
        """Tune the chains. Tell whether the guess was `trusted` and proved good enough to keep."""
        self.bar.total += 2 * _SHORT * BLOCK
        dim = len(self.states[0].t)
        self.step_size = first_step = min(1.0, _FIRST_STEP * dim**-0.25)
        visited = self._tune(_SHORT, acceptance)
        # The sds of n draws of a standard normal lie within 1 ± √(dim / n), by Marchenko and
        # Pastur's law. Successive draws are correlated, so each counts for half.
        noise = np.sqrt(2 * dim / len(visited))
        sds = np.linalg.svd(visited - visited.mean(axis=0)).S / np.sqrt(len(visited))
        is_white = sds[0] < _WIDEST + noise and sds[-1] > _NARROWEST - noise
        kept = bool(trusted and is_white and self.step_size > first_step / _MOST_SHRINKAGE)
        if not kept:
            self.bar.total += (sum(_WINDOWS) + _SHORT) * BLOCK
            for blocks in _WINDOWS:
                self._rewhiten(self._tune(blocks, acceptance, _WINDOW_DAMPING))
            self._tune(_SHORT, acceptance)
        self._tune(_SHORT, acceptance, _LAST_DAMPING)
        return kept
