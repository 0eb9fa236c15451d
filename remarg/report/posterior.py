"""NUTS on the marginal likelihood, with its results in arviz.

`nuts` takes a likelihood and runs the chains; `to_arviz` takes the user's own run. Both return
arviz's container.
"""

from __future__ import annotations  # so that `inspect.signature` evaluates no lazy import

import warnings
from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING

import jax
import numpy as np
from numpy.typing import ArrayLike
from numpyro.infer import MCMC

from remarg.backend.progress import progress
from remarg.errors import StructureError
from remarg.fitting.maximum import require_likelihood
from remarg.frontend.sites import Kind
from remarg.likelihood.likelihood import Likelihood
from remarg.likelihood.parameters import Space
from remarg.likelihood.sampled_factors import for_sampling
from remarg.likelihood.total import Total
from remarg.prediction.sources import joined_chains, require_whole, stacked
from remarg.report.groups import Completion
from remarg.sampling.run import ACCEPTANCE, TREE_DEPTH, Settings, sample

if TYPE_CHECKING:
    from xarray import DataTree

# Two evaluations of one log posterior may differ by twice `tol` for each subject, and by rounding.
# The subjects' errors partly cancel, so no more than this many are counted.
_MOST_SUBJECTS_COUNTED = 1e3
_ROUNDING, _RELATIVE_ROUNDING = 1e-6, 1e-9

# numpyro's names for the sampler's statistics, and arviz's.
_STATISTICS = {
    "diverging": "diverging",
    "energy": "energy",
    "num_steps": "n_steps",
    "accept_prob": "acceptance_rate",
    "adapt_state.step_size": "step_size",
}


def _with_depths(stats: Mapping[str, np.ndarray], most: int | None) -> dict[str, np.ndarray]:
    """Add each tree's depth, which a tree of n steps has if 2 ** (depth - 1) <= n < 2 ** depth."""
    found = dict(stats)
    if "n_steps" in stats:
        found["tree_depth"] = np.log2(np.maximum(stats["n_steps"], 1)).astype(int) + 1
        if most is not None:
            found["reached_max_treedepth"] = found["tree_depth"] >= most
    return found


def nuts(
    lik: Likelihood,
    *,
    seed: int,
    num_chains: int = 4,
    num_samples: int = 1000,
    target_accept_prob: float = ACCEPTANCE,
    max_tree_depth: int = TREE_DEPTH,
    start: Mapping[str, ArrayLike] | None = None,
    per_subject: bool = True,
    predictive: str | None = None,
    rows: bool = False,
    prior: bool = False,
    progress_bar: bool | None = None,
) -> DataTree:
    """Sample the parameters' posterior with the effects integrated out, and recover the effects.

    The chains start about the mode, with the Hessian there as their mass matrix, and adapt fully
    only if that proves a poor guide. They run on a coarse quadrature rule, which is checked on the
    kept draws. After a divergence they run once more, with smaller steps. Where the search finds
    several modes that are not relabellings of one another, the chains jump between them.

    With crossed effects that are not Gaussian, the chains sample the smaller factors too, in
    standard units, which is quicker. The subjects are then the levels of the largest factor.

    Parameters
    ----------
    lik : Likelihood
        The model bound to its data. The parameters' priors are the model's own.
    seed : int
        The same seed gives the same draws.
    num_chains : int, default 4
        How many chains to run.
    num_samples : int, default 1000
        How many draws each chain keeps, after its warm-up.
    target_accept_prob : float, default 0.85
        The acceptance rate that the step size is tuned to. A higher one gives smaller steps.
    max_tree_depth : int, default 10
        A draw takes fewer than ``2 ** max_tree_depth`` steps.
    start : dict, optional
        Constrained values, by site, from which to look for the mode. None are needed.
    per_subject : bool, default True
        Whether to keep a draw of the effects, and each subject's log likelihood, for every draw.
    predictive : {None, "same", "new"}, default None
        Add posterior predictive draws, for the same subjects or for new ones. arviz's predictive
        plots, such as the rootogram, need them.
    rows : bool, default False
        Add each observed site's conditional log likelihood, row by row. Masked rows are NaN, and
        `counts` are expanded. ``az.loo_pit`` needs this and ``predictive="same"``. With "new" it
        would be wrong, so the rows then get a last axis of length 1, on which it fails.
    prior : bool, default False
        Add the groups "prior" and "prior_predictive", with as many draws in one chain.
    progress_bar : bool, optional
        Whether to show progress. By default, only on a terminal or in a notebook.

    Returns
    -------
    xarray.DataTree
        The container for arviz. Its log likelihood "marginal" has one entry per subject, so
        `loo` and ``az.loo`` leave one subject out. Subjects with no observations have none. The
        group "log_prior" has each parameter's log prior density.

    Raises
    ------
    StructureError
        If an argument is invalid, if the result would take over 8 GiB, or if `prior` is set and a
        prior cannot be drawn from.
    AccuracyError
        If an integral over the effects does not reach its tolerance.

    Warns
    -----
    UserWarning
        If some draws diverged, or reached the greatest tree depth.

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
    >>> y = np.array([0.3, -1.1, 0.8])
    >>> lik = remarg.marginalize(model, "u").bind(y)
    >>> idata = remarg.nuts(lik, seed=0, num_chains=1, num_samples=20, progress_bar=False)
    >>> idata.posterior["u"].shape
    (1, 20, 3)
    """
    require_likelihood(lik)
    require_whole(
        num_chains=num_chains, num_samples=num_samples, max_tree_depth=max_tree_depth, seed=seed
    )
    if not (isinstance(target_accept_prob, Real) and 0 < target_accept_prob < 1):
        raise StructureError(
            f"`target_accept_prob` must lie between 0 and 1, not {target_accept_prob!r}."
        )
    count, lik = num_chains * num_samples, for_sampling(lik)
    complete = Completion(lik.parts, count, seed, per_subject, predictive, rows, prior)
    settings = Settings(seed, num_chains, num_samples, target_accept_prob, max_tree_depth, start)
    with progress("sampling", progress_bar, total=0) as bar:
        run = sample(lik.parts, settings, bar, complete.compile_ahead)
    if divergences := int(run.stats["diverging"].sum()):
        warnings.warn(
            f"{divergences} of {count} draws diverged. Non-centre any effect that is left to the "
            "sampler, tighten the priors, or raise target_accept_prob.",
            stacklevel=2,
        )
    stats = _with_depths(run.stats, max_tree_depth)
    if deepest := int(stats["reached_max_treedepth"].sum()):
        warnings.warn(
            f"{deepest} of {count} draws reached the greatest tree depth, so the chains may move "
            "slowly. Raise max_tree_depth, or reparameterise the model.",
            stacklevel=2,
        )
    # With these, `loo` samples again as this run did, on the code that was compiled for it.
    how = {
        "rule": run.rule,
        "max_tree_depth": max_tree_depth,
        "target_accept_prob": target_accept_prob,
    }
    return complete(run.params, stats, run.facts | how, progress_bar)


def _require_same_posterior(lik: Likelihood, mcmc: MCMC) -> None:
    """Compare the energy at which each chain stopped with this likelihood's at the same point."""
    part, state = lik.parts[0], mcmc.last_state
    names = part.visible(Kind.PARAMETER)
    if not isinstance(getattr(state, "z", None), Mapping) or set(state.z) != set(names):
        raise StructureError(
            f"The run did not sample the parameters {list(names)}. Run NUTS on the result of "
            "marginalize, with the same effects."
        )
    energy = getattr(state, "potential_energy", None)
    if energy is None:
        raise StructureError("The run's kernel keeps no log posterior to check. Use NUTS or HMC.")
    space, energies = Space.of(part, names), np.ravel(energy)
    total = Total(lik.parts, space, (1, 1))  # with the prior and the Jacobian
    allowed = 2 * min(total.size, _MOST_SUBJECTS_COUNTED) * part.tol + _ROUNDING
    for chain, energy in enumerate(energies):
        z = space.join({n: np.reshape(state.z[n], (len(energies), -1))[chain] for n in names})
        value = np.nan
        if len(z) == len(space.sites):
            value = total(z, total.rules[-1], gradient=False).value - space.log_stand_in(z)
        if not abs(value + energy) < allowed + _RELATIVE_ROUNDING * abs(energy):
            raise StructureError(
                "The run was on another model or other data: its last log posterior is "
                f"{-energy:.4f}, and this likelihood gives {value:.4f} there. Bind the arguments "
                "that mcmc.run was given."
            )


def to_arviz(
    lik: Likelihood,
    mcmc: MCMC,
    *,
    seed: int = 0,
    per_subject: bool = True,
    predictive: str | None = None,
    rows: bool = False,
    prior: bool = False,
    progress_bar: bool | None = None,
) -> DataTree:
    """Return the container of `nuts` from your own ``MCMC`` run on the marginal model.

    It checks that the run was on this model and these data. For ``az.plot_energy``, run with
    ``extra_fields=("energy",)``.

    Parameters
    ----------
    lik : Likelihood
        The marginal model, bound to the arguments that ``mcmc.run`` was given.
    mcmc : numpyro.infer.MCMC
        A finished run of NUTS or HMC on the result of `marginalize`.
    seed : int, default 0
        The seed of the effects and of any predictive draws.
    per_subject : bool, default True
        Whether to keep a draw of the effects, and each subject's log likelihood, for every draw.
    predictive : {None, "same", "new"}, default None
        Add posterior predictive draws, for the same subjects or for new ones. arviz's predictive
        plots, such as the rootogram, need them.
    rows : bool, default False
        Add each observed site's conditional log likelihood, row by row. Masked rows are NaN, and
        `counts` are expanded. ``az.loo_pit`` needs this and ``predictive="same"``. With "new" it
        would be wrong, so the rows then get a last axis of length 1, on which it fails.
    prior : bool, default False
        Add the groups "prior" and "prior_predictive", with as many draws in one chain.
    progress_bar : bool, optional
        Whether to show progress. By default, only on a terminal or in a notebook.

    Returns
    -------
    xarray.DataTree
        The container for arviz, with the groups of `nuts`.

    Raises
    ------
    StructureError
        If the run has no draws, or was on another model or other data; if an argument is invalid;
        if the result would take over 8 GiB; or if `prior` is set and a prior cannot be drawn from.
    AccuracyError
        If an integral over the effects does not reach its tolerance.

    Examples
    --------
    >>> import jax
    >>> from numpyro.infer import MCMC, NUTS
    >>> import numpy as np
    >>> import numpyro
    >>> import numpyro.distributions as dist
    >>> import remarg
    >>> def model(y):
    ...     mu = numpyro.sample("mu", dist.Normal(0, 5))
    ...     with numpyro.plate("school", len(y)):
    ...         u = numpyro.sample("u", dist.Normal(mu, 1))
    ...         numpyro.sample("y", dist.Normal(u, 1), obs=y)
    >>> y = np.array([0.3, -1.1, 0.8])
    >>> marginal = remarg.marginalize(model, "u")
    >>> mcmc = MCMC(NUTS(marginal), num_warmup=20, num_samples=20, progress_bar=False)
    >>> mcmc.run(jax.random.key(0), y)
    >>> idata = remarg.to_arviz(marginal.bind(y), mcmc)
    >>> idata.log_likelihood["marginal"].shape
    (1, 20, 3)
    """
    part = require_likelihood(lik)
    if getattr(mcmc, "last_state", None) is None:
        raise StructureError("to_arviz takes a numpyro MCMC object that has been run.")
    if np.max(getattr(mcmc.last_state, "i", np.inf)) <= mcmc.num_warmup:
        raise StructureError("The run has only warmed up, so it has no draws. Call mcmc.run.")
    require_whole(seed=seed)
    _require_same_posterior(lik, mcmc)
    extra = mcmc.get_extra_fields(group_by_chain=True)
    stats = {ours: np.asarray(extra[key]) for key, ours in _STATISTICS.items() if key in extra}
    if "potential_energy" in extra:
        stats["lp"] = -np.asarray(extra["potential_energy"])
    chains = jax.device_get(mcmc.get_samples(group_by_chain=True))
    lead = next(iter(chains.values())).shape[:2]
    params, count = stacked(part, joined_chains(chains))
    params = {name: values.reshape(*lead, *values.shape[1:]) for name, values in params.items()}
    complete = Completion(lik.parts, count, seed, per_subject, predictive, rows, prior)
    return complete(params, _with_depths(stats, None), {}, progress_bar)
