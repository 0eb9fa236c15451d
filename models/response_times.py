"""A hidden Markov model: a person switches between fast guesses and slow, careful answers.

For block i and trial t::

    state_i1 ~ Categorical(start)
    state_it ~ Categorical(moves[state_i,t-1])
    log_rt_it ~ Normal(mean[state_it], sd[state_it])

The data are one person's 439 log response times in three blocks (Dutilh et al., 2011, Cognitive
Science 35). The shorter blocks are padded with NaN.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan

import remarg

from ._files import read_table


def model(present: np.ndarray, log_rt: np.ndarray | None = None) -> None:
    """Both are tables of trials by blocks."""
    start = numpyro.sample("start", dist.Dirichlet(np.ones(2)))
    moves = numpyro.sample("moves", dist.Dirichlet(np.ones((2, 2))).to_event(1))
    # An ordered mean makes state 0 the fast one in every fit and every draw.
    order = dist.transforms.OrderedTransform()
    mean = numpyro.sample(
        "mean", dist.TransformedDistribution(dist.Normal(np.array([5, 0]), 1), order)
    )
    sd = numpyro.sample("sd", dist.LogNormal(-1, 1).expand([2]).to_event(1))

    def trial(chances: jax.Array, now: tuple[jax.Array, Any]) -> tuple[jax.Array, None]:
        counts, y = now
        with numpyro.plate("block", present.shape[1]):
            state = numpyro.sample("state", dist.Categorical(chances))
            numpyro.sample("log_rt", dist.Normal(mean[state], sd[state]).mask(counts), obs=y)
        return moves[state], None

    scan(trial, jnp.tile(start, (present.shape[1], 1)), (present, log_rt))


def data() -> dict[str, np.ndarray]:
    """Return the three series side by side."""
    table = read_table("speed")
    table["trial"] = table.groupby("block").cumcount()
    log_rt = table.pivot(index="trial", columns="block", values="log_rt").to_numpy()
    return {"present": ~np.isnan(log_rt), "log_rt": log_rt}


def likelihood(**options: Any) -> remarg.Likelihood:
    """Sum over every path through the two states."""
    dims = {"state": ["trial"], "log_rt": ["trial"]}
    return remarg.marginalize(model, "state", dims=dims, **options).bind(**data())
