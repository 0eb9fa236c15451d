"""Matched pairs: willingness to pay higher taxes, or to live on less, for the environment.

Each of 1,144 people answered both questions. For person i::

    logit P(y = 1) = alpha + beta * taxes + u_i,    u_i ~ Normal(0, sigma)

Source: the General Social Survey, as tabulated in
Agresti (2019), *An Introduction to Categorical Data Analysis*, 3rd ed., Wiley.
"""

from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist

import remarg

# The answer on taxes, then the answer on living standards.
PATTERNS = ["yes/yes", "yes/no", "no/yes", "no/no"]
COUNTS = np.array([227, 132, 107, 678])


def model(person: np.ndarray, taxes: np.ndarray, y: np.ndarray | None = None) -> None:
    """One row per answer; ``taxes`` is 1 for the question on taxes, and ``y`` is 1 for yes."""
    alpha = numpyro.sample("alpha", dist.Normal(0, 5))
    beta = numpyro.sample("beta", dist.Normal(0, 5))
    sigma = numpyro.sample("sigma", dist.HalfNormal(5))
    with numpyro.plate("person", person.max() + 1):
        u = numpyro.sample("u", dist.Normal(0, sigma))
    numpyro.sample("y", dist.Bernoulli(logits=alpha + beta * taxes + u[person]), obs=y)


def data() -> dict[str, np.ndarray]:
    """Return the two answers of each of the four patterns."""
    return {
        "person": np.repeat(np.arange(4), 2),
        "taxes": np.tile([1, 0], 4),
        "y": np.array([1, 1, 1, 0, 0, 1, 0, 0]),
    }


def likelihood(**options: Any) -> remarg.Likelihood:
    """Integrate out each person's effect."""
    marginal = remarg.marginalize(model, "u", counts=COUNTS, coords={"person": PATTERNS}, **options)
    return marginal.bind(**data())
