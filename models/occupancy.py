"""Site occupancy: a species may be present at a site and yet missed at every visit.

For site i and visit j::

    z_i ~ Bernoulli(psi_i),          logit psi_i = beta0 + beta1 * forest_i
    y_ij ~ Bernoulli(z_i * p_ij),    logit p_ij = alpha0 + alpha1 * wind_ij

The data are simulated from this model, at ``TRUTH`` and with a fixed seed.
"""

from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import remarg

SITES, VISITS = 200, 4
TRUTH = {"beta0": 0.3, "beta1": 1.0, "alpha0": -0.2, "alpha1": -0.8}


def model(forest: np.ndarray, wind: np.ndarray, y: np.ndarray | None = None) -> None:
    """``forest`` has an entry per site; ``wind`` and ``y`` are tables of sites by visits."""
    beta0 = numpyro.sample("beta0", dist.Normal(0, 2))
    beta1 = numpyro.sample("beta1", dist.Normal(0, 2))
    alpha0 = numpyro.sample("alpha0", dist.Normal(0, 2))
    alpha1 = numpyro.sample("alpha1", dist.Normal(0, 2))
    with numpyro.plate("site", len(forest)):
        z = numpyro.sample("z", dist.Bernoulli(logits=beta0 + beta1 * forest))
    detection = jax.nn.sigmoid(alpha0 + alpha1 * wind)
    numpyro.sample("y", dist.Bernoulli(z[:, None] * detection), obs=y)


def data() -> dict[str, np.ndarray]:
    """Return the simulated survey."""
    # numpy freezes the streams of RandomState, so the survey is the same in every version.
    random = np.random.RandomState(1)
    forest, wind = random.normal(size=SITES), random.normal(size=(SITES, VISITS))
    present = random.logistic(size=SITES) < TRUTH["beta0"] + TRUTH["beta1"] * forest
    noticed = random.logistic(size=wind.shape) < TRUTH["alpha0"] + TRUTH["alpha1"] * wind
    return {"forest": forest, "wind": wind, "y": (present[:, None] & noticed).astype(int)}


def likelihood(**options: Any) -> remarg.Likelihood:
    """Sum over presence and absence at each site."""
    marginal = remarg.marginalize(model, "z", dims={"y": ["site", "visit"]}, **options)
    return marginal.bind(**data())
