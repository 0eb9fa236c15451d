"""Leaving out one subject at a time, by importance sampling where that works and else by a refit.

`loo` takes a likelihood and the container of its posterior, and returns arviz's own result.
"""

from __future__ import annotations  # so that `inspect.signature` evaluates no lazy import

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import logsumexp

from remarg.backend.progress import progress
from remarg.errors import RemargError, StructureError
from remarg.fitting.maximum import require_likelihood
from remarg.likelihood.effect_sampler import Draws, one
from remarg.likelihood.handler import factor_name
from remarg.likelihood.likelihood import Likelihood
from remarg.likelihood.parts import Parts
from remarg.likelihood.priors import log_priors
from remarg.likelihood.sampled_factors import as_sampled
from remarg.prediction.sources import Source, require_whole
from remarg.report.arviz_loo import amend_loo, pointwise_loo
from remarg.report.datasets import people, text
from remarg.sampling.left_out import CHAINS, SAMPLES, TOL, Refits, Score
from remarg.sampling.run import ACCEPTANCE, TREE_DEPTH, Settings

if TYPE_CHECKING:
    from arviz import ELPDData
    from xarray import DataArray

_FEWEST_DRAWS = 100  # with fewer, a tail is too short for its Pareto k to mean anything
_SAME = 2 * TOL  # two values of one log likelihood differ by no more than their two errors
_SHORTEST_TAIL = 5  # arviz fits no Pareto tail if so many of the greatest weights are equal


def _stored(parts: Parts, idata: Any) -> DataArray:
    """Return the log likelihood by chain, draw and person, if people can be left out."""
    part, weights = parts[0], parts.subjects.weights
    if parts.distributed:
        raise StructureError(
            "loo cannot leave out subjects that are spread over processes. Combine the parts in "
            "one process, or use az.loo on each process's own subjects."
        )
    if weights is not None and np.any(weights != 1):
        raise StructureError(
            "With `weights`, a subject does not count as one person, so there is no one to leave "
            "out. Use `counts` if they are numbers of people, or compare models without them."
        )
    if len(parts) == 1 and part.is_mostly_one_subject:
        raise StructureError(
            f"The crossed effects {part.effects} join most of the data into one block, so no "
            "subject can be left out. Sample with rows=True, and leave out rows with az.loo."
        )
    name = part.naming.saved(factor_name(part))
    if not hasattr(idata, "posterior") or name not in getattr(idata, "log_likelihood", ()):
        raise StructureError(
            f"`idata` has no posterior with the log likelihood {name!r}. Pass the result of "
            "remarg.nuts or remarg.to_arviz, with per_subject=True."
        )
    stored = idata.log_likelihood[name].transpose("chain", "draw", ...)
    if (count := stored.sizes["chain"] * stored.sizes["draw"]) < _FEWEST_DRAWS:
        raise StructureError(f"loo needs {_FEWEST_DRAWS} draws, and has {count}. Take more.")
    return stored


def _require_same_model(
    parts: Parts, idata: Any, draws: Draws, ours: np.ndarray, theirs: np.ndarray
) -> None:
    """Compare the container's first log likelihoods, and its log priors, with the model's own."""
    same = ours.shape == theirs.shape and np.allclose(ours, theirs, atol=_SAME + 2 * parts[0].tol)
    for name, values in log_priors(parts[0], draws).items():
        if (saved := parts[0].naming.saved(name)) in getattr(idata, "log_prior", ()):
            held = idata.log_prior[saved].transpose("chain", "draw", ...).to_numpy()
            same = same and held.size == values.size and np.allclose(held.ravel(), values.ravel())
    if not same:
        raise StructureError(
            "`idata` was sampled from another model or other data: its log likelihood or its log "
            "prior is not that of `lik`. Pass the likelihood that it was sampled from."
        )


def _in_order(parts: Parts, subject_of: np.ndarray) -> np.ndarray:
    """Return the positions of the people, sorted by their subjects' labels if there are any."""
    labels = parts.subjects.labels[subject_of] if parts[0].naming.coords else subject_of
    try:
        return np.argsort(labels, kind="stable")
    except TypeError:  # labels of several types
        return np.argsort(list(map(text, labels)), kind="stable")


def _settings(idata: Any, seed: int) -> Settings:
    """Return the settings of the full run, where `nuts` has recorded them."""
    facts = idata.sample_stats.attrs if hasattr(idata, "sample_stats") else {}
    acceptance = float(facts.get("target_accept_prob", ACCEPTANCE))
    depth, rule = int(facts.get("max_tree_depth", TREE_DEPTH)), facts.get("rule")
    return Settings(seed, CHAINS, SAMPLES, acceptance, depth, None, rule)


def _refitted(parts: Parts, refits: Refits, subject: int, draws: Draws, full: np.ndarray) -> Score:
    """Score a subject by sampling again, and name it in any error or warning."""
    who = parts.subjects.describe(np.arange(len(parts.subjects)) == subject)
    try:
        score = refits(subject, draws, full)
    except RemargError as error:
        raise type(error)(f"In sampling without {who}: {error}") from error
    if score.doubt:
        warnings.warn(
            f"In sampling without {who}, {score.doubt}. It keeps its high Pareto k. Tighten the "
            "priors, or raise target_accept_prob in remarg.nuts.",
            stacklevel=3,
        )
    return score


def loo(lik: Likelihood, idata: Any, *, seed: int, progress_bar: bool | None = None) -> ELPDData:
    """Leave out one subject at a time, sampling again where importance sampling is unreliable.

    It starts from ``az.loo`` on the marginal log likelihood. Each subject whose Pareto k is too
    high is then scored by sampling the posterior without it, on the code that `nuts` compiled, and
    by bridge sampling between those draws and the full run's. Under `counts`, one person is left
    out at a time.

    Parameters
    ----------
    lik : Likelihood
        The model bound to its data.
    idata : xarray.DataTree
        The result of `nuts` or `to_arviz` for that likelihood. It is not changed.
    seed : int
        The same seed gives the same result.
    progress_bar : bool, optional
        Whether to show progress. By default, only on a terminal or in a notebook.

    Returns
    -------
    arviz.ELPDData
        arviz's pointwise result, on the log scale, which ``az.compare`` takes.
        Labelled subjects are sorted by label, since ``az.compare`` pairs them by position. The
        Pareto k is 0 for a subject that was sampled without, or whose likelihood is constant.

    Raises
    ------
    StructureError
        If `idata` lacks the subjects' log likelihoods, or is of another model or other data; or if
        there is no one to leave out, as with `weights` or one block of crossed effects that
        are all integrated out.
    FitError, AccuracyError
        If the posterior without some subject cannot be sampled.

    Warns
    -----
    UserWarning
        If the chains without some subject diverged or did not mix. It keeps its high Pareto k.

    Examples
    --------
    >>> import numpy as np
    >>> import numpyro
    >>> import numpyro.distributions as dist
    >>> import remarg
    >>> def model(y):
    ...     mu = numpyro.sample("mu", dist.Normal(0, 5))
    ...     with numpyro.plate("school", len(y)):
    ...         u = numpyro.sample("u", dist.Normal(mu, 1))
    ...         numpyro.sample("y", dist.Normal(u, 1), obs=y)
    >>> lik = remarg.marginalize(model, "u").bind(np.array([0.3, -1.1, 0.8]))
    >>> idata = remarg.nuts(lik, seed=0, num_chains=1)
    >>> result = remarg.loo(lik, idata, seed=0)
    >>> result.pareto_k.shape, result.warning
    ((3,), False)
    """
    require_likelihood(lik)
    require_whole(seed=seed)
    lik = as_sampled(lik, idata)
    parts = lik.parts
    stored, draws = _stored(parts, idata), Source.of(lik, idata).samples or {}
    times, _ = people(parts, parts.subjects.present)
    subject_of = np.repeat(np.arange(len(times)), times)
    refits = Refits(parts, _settings(idata, seed))
    ours = refits.log_likelihoods(one(draws, 0))[subject_of]
    _require_same_model(parts, idata, draws, ours, stored.to_numpy()[0, 0])

    order = _in_order(parts, subject_of)
    stored, subject_of = stored[:, :, order], subject_of[order]
    values = stored.to_numpy().reshape(-1, len(order))
    fitted = logsumexp(values, axis=0) - np.log(len(values))
    constant = np.ptp(values, axis=0) < _SAME
    tailless = constant | (np.sum(values == values.min(axis=0), axis=0) >= _SHORTEST_TAIL)
    # arviz fails on these subjects, so it is given other values for them, and its answer replaced.
    filler = np.linspace(0, 1, len(values)).reshape(*stored.shape[:2], 1)
    given = stored.copy(data=np.where(tailless, filler, stored)).to_dataset()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Estimated shape parameter|The point-wise LOO")
        result, elpd = pointwise_loo({"posterior": idata.posterior, "log_likelihood": given})
    k = np.where(tailless, np.inf, result["pareto_k"])
    elpd[constant], k[constant] = fitted[constant], 0

    unreliable = ~(k <= result["good_k"])
    kinds = []  # people with one likelihood have the same data, and share a refit
    left = np.flatnonzero(unreliable)
    while len(left):
        alike = np.isclose(values[:, left], values[:, left[:1]], 0, _SAME, True).all(axis=0)
        kinds.append(left[alike])
        left = left[~alike]
    for kind in progress("leaving out", progress_bar, kinds):
        score = _refitted(parts, refits, subject_of[kind[0]], draws, values[:, kind[0]])
        elpd[kind], k[kind] = score.value, k[kind] if score.doubt else 0
    amend_loo(result, elpd, k, fitted, tailless | unreliable)
    return result
