"""Bivariate effects: a meta-analysis of 41 trials of a new surgery for stomach ulcers.

Both the risk of recurrent bleeding and the effect of the surgery vary between trials. For study i::

    events ~ Binomial(n, p),    logit p = alpha + u_i + (beta + v_i) * new

where b_i = (u_i, v_i) is normal with mean 0, SDs sigma_u and sigma_v, and correlation rho.

Source: Sacks et al. (1990), *JAMA* 264, and Efron (1996), *JASA* 91, as tabulated in
Agresti (2019), *An Introduction to Categorical Data Analysis*, 3rd ed., Wiley.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import remarg

# Events and patients under the new surgery, then under the old.
TRIALS = np.array([
    (7, 15, 11, 13), (8, 19, 8, 16), (5, 34, 4, 39), (7, 36, 4, 31), (3, 12, 0, 12),
    (4, 7, 4, 4), (4, 17, 13, 24), (1, 16, 13, 16), (3, 14, 7, 22), (2, 38, 12, 32),
    (6, 12, 8, 8), (2, 7, 7, 9), (9, 21, 7, 24), (7, 21, 5, 25), (3, 25, 11, 32),
    (4, 11, 6, 10), (2, 10, 8, 10), (1, 31, 4, 27), (4, 28, 15, 31), (7, 43, 16, 43),
    (6, 40, 13, 21), (4, 18, 5, 39), (14, 68, 13, 74), (6, 21, 8, 21), (0, 6, 6, 6),
    (1, 10, 5, 15), (5, 17, 5, 15), (0, 10, 12, 14), (0, 22, 8, 24), (2, 18, 10, 21),
    (1, 15, 7, 13), (8, 24, 15, 27), (6, 12, 7, 9), (0, 20, 5, 23), (4, 17, 2, 16),
    (10, 40, 12, 20), (3, 16, 2, 16), (4, 34, 5, 19), (7, 38, 15, 37), (0, 34, 34, 34),
    (0, 9, 0, 16),
])  # fmt: skip


def model(
    study: np.ndarray, new: np.ndarray, n: np.ndarray, events: np.ndarray | None = None
) -> None:
    """One row per arm of a trial."""
    alpha = numpyro.sample("alpha", dist.Normal(0, 5))
    beta = numpyro.sample("beta", dist.Normal(0, 5))
    sigma_u = numpyro.sample("sigma_u", dist.HalfNormal(3))
    sigma_v = numpyro.sample("sigma_v", dist.HalfNormal(3))
    corr = numpyro.sample("corr", dist.LKJCholesky(2, 2.0))
    numpyro.deterministic("rho", corr[1, 0])
    scale_tril = jnp.array([sigma_u, sigma_v])[:, None] * corr
    with numpyro.plate("study", study.max() + 1):
        b = numpyro.sample("b", dist.MultivariateNormal(jnp.zeros(2), scale_tril=scale_tril))
    logits = alpha + b[study, 0] + (beta + b[study, 1]) * new
    numpyro.sample("events", dist.Binomial(n, logits=logits), obs=events)


def data() -> dict[str, np.ndarray]:
    """Return the two arms of each trial."""
    return {
        "study": np.repeat(np.arange(len(TRIALS)), 2),
        "new": np.tile([1, 0], len(TRIALS)),
        "n": TRIALS[:, 1::2].ravel(),
        "events": TRIALS[:, ::2].ravel(),
    }


def likelihood(**options: Any) -> remarg.Likelihood:
    """Integrate out each study's two effects."""
    coords = {"study": np.arange(1, len(TRIALS) + 1), "effect": ["u", "v"]}
    marginal = remarg.marginalize(
        model, "b", coords=coords, dims={"b": ["study", "effect"]}, **options
    )
    return marginal.bind(**data())
