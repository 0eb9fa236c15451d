"""The density of one person's data given everybody else's, by sampling again without them.

Let Z(s) be the evidence when a share s of the person's log likelihood l is kept. The density is
Z(1) / Z(0), which is the mean of exp(l) over the posterior without them. For a person who matters
that mean rests on a few draws, as its mirror image over the full posterior does. So draws from both
are joined by bridge sampling and, if they hardly overlap, by further runs at shares between.

`Refits` takes the parts of a likelihood. Called on a subject and the full run's draws, it gives a
`Score`.
"""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpyro.diagnostics import split_gelman_rubin
from scipy.optimize import brentq
from scipy.special import expit, logsumexp
from scipy.stats import rankdata

from remarg.backend.progress import progress
from remarg.frontend.sites import Kind
from remarg.likelihood.bound import TINY
from remarg.likelihood.effect_sampler import Draws, one
from remarg.likelihood.parameters import Space, starting_point
from remarg.likelihood.parts import Parts
from remarg.likelihood.total import Total
from remarg.sampling.run import Settings, sample

# Every fourth draw is scored, which leaves them nearly independent. Each costs a verified value.
CHAINS, SAMPLES, _THINNING = 4, 500, 4
TOL = 1e-3  # of a subject's log likelihood, as in the container of `nuts`
# The Monte Carlo sd of a log density, beside the 4 under which models' differences count as small.
_AIMED_ERROR, _ALLOWED_ERROR = 0.1, 0.5
_MOST_RUNS = 8  # for one subject; once the runs overlap, another lowers the error only a little
_MOST_R_HAT = 1.05  # over it, the chains have not mixed (Vehtari et al., 2021, Bayesian Analysis)
_NEGLIGIBLE = 30.0  # a log likelihood this far below all of the full run's needs no accuracy
_LEANING = 0.05  # the search starts at the full run's draw with this quantile of the likelihood
_FLOOR = -1e12  # stands for a log likelihood of -inf, so that a root can be bracketed


class Score(NamedTuple):
    """A log predictive density, and the reason to doubt it, if there is one."""

    value: float
    doubt: str | None


def bridge(lower: np.ndarray, upper: np.ndarray) -> tuple[float, float]:
    """Return log(Z1 / Z0) and its variance, from log(q1 / q0) at draws of q0 and at draws of q1.

    This is the optimal bridge of Meng and Wong (1996, Statistica Sinica), in the form of a logistic
    regression with only an intercept, which tells from which density each draw came.
    """
    logs, odds = np.concatenate([lower, upper]), np.log(len(upper) / len(lower))

    def excess(ratio: float) -> float:
        # The chances of being taken for the other kind balance. In logs they do not underflow.
        wrong = -np.logaddexp(0, ratio - odds - lower), -np.logaddexp(0, upper + odds - ratio)
        return logsumexp(wrong[0]) - logsumexp(wrong[1])

    ratio = brentq(excess, logs.min() - 1, logs.max() + 1, maxiter=1000)
    chances = expit(logs + odds - ratio)
    information = max(chances @ (1 - chances), TINY)
    return ratio, max(1 / information - 1 / len(lower) - 1 / len(upper), 0)


class Refits:
    """Samples the posterior without one person at a time, on the code of the full run."""

    def __init__(self, parts: Parts, settings: Settings) -> None:
        self._parts, self._settings = parts, settings
        self._space = Space.of(parts[0], parts[0].visible(Kind.PARAMETER))
        self._total = Total(parts, self._space, (1, 1))
        self._firsts = np.cumsum([0, *(len(part.subjects) for part in parts)])
        self._rng = np.random.default_rng(settings.seed)

    def log_likelihoods(self, params: Draws) -> np.ndarray:
        """Return every subject's log likelihood at one draw."""
        z = starting_point(self._parts[0], self._space, self._sampled(params))
        numbers = range(len(self._parts))
        return np.concatenate([self._total.of_part(number, z, TOL).value for number in numbers])

    def _sampled(self, params: Draws) -> Draws:
        return {name: params[name] for name in self._space.names}

    def _run(
        self, subject: int, share: float, start: Draws, least: float
    ) -> tuple[np.ndarray, str | None]:
        """Return a person's log likelihood over the posterior that keeps a share of it.

        With it comes any reason to doubt the chains. Values below `least` need not be accurate.
        """
        number = int(np.searchsorted(self._firsts, subject, "right")) - 1
        local, index = list(self._parts), subject - self._firsts[number]
        local[number] = local[number].with_fewer(index, 1 - share)
        settings = replace(self._settings, seed=int(self._rng.integers(2**32)), start=start)
        with progress("sampling", False, total=0) as bar:
            run = sample(replace(self._parts, local=tuple(local)), settings, bar, lambda _: None)
        self._settings = replace(self._settings, rule=run.rule)

        values = []
        for z in np.concatenate(run.z[:, ::_THINNING]):
            result = self._total.of_part(number, z, TOL)
            if not (result.ok[index] or result.value[index] < least):
                others = np.arange(len(result.ok)) != index
                self._parts[number].require(others, result.error)
            values.append(max(result.value[index], _FLOOR))

        doubt = None
        ranks = rankdata(np.concatenate(run.z), axis=0).reshape(run.z.shape)
        if not np.max(split_gelman_rubin(ranks)) < _MOST_R_HAT:
            doubt = "the chains did not mix, as when a parameter with a flat prior rests on it"
        elif divergences := int(run.stats["diverging"].sum()):
            doubt = f"{divergences} of {CHAINS * SAMPLES} draws diverged"
        return np.array(values), doubt

    def __call__(self, subject: int, draws: Draws, full: np.ndarray) -> Score:
        """Score one of a subject's people, given its log likelihood at the full run's draws."""
        start = self._sampled(one(draws, np.argsort(full)[int(_LEANING * len(full))]))
        by_share, share, doubts = {1.0: full}, 0.0, []
        for _ in range(_MOST_RUNS):
            by_share[share], doubt = self._run(subject, share, start, full.min() - _NEGLIGIBLE)
            doubts.append(doubt)
            spans = list(pairwise(sorted(by_share)))
            links = [bridge((b - a) * by_share[a], (b - a) * by_share[b]) for a, b in spans]
            ratios, variances = np.array(links).T
            # Neighbouring links share a run, which can double the variance of their sum.
            error = np.sqrt(min(len(links), 2) * variances.sum())
            if error < _AIMED_ERROR:
                break
            # The posterior changes fastest near a share of 0, so split on the scale of its root.
            share = float(np.mean(np.sqrt(spans[variances.argmax()])) ** 2)
        if not error < _ALLOWED_ERROR:
            doubts.append(f"the Monte Carlo error is still {error:.2g}")
        return Score(float(ratios.sum()), next(filter(None, doubts), None))
