"""Repeated binary responses: support for legal abortion in three situations.

Each of 1,850 people was asked about a family that cannot afford a child (situation 0), a woman
who does not want to marry (1), and any reason at all (2). For person i::

    logit P(y = 1) = alpha + beta1 * [situation = 0] + beta2 * [situation = 1]
                     + gamma * female + u_i,    u_i ~ Normal(0, sigma)

Most people give one answer three times, so sigma is near 9 and the integral is a hard one.

Source: the General Social Survey, as tabulated in
Agresti (2019), *An Introduction to Categorical Data Analysis*, 3rd ed., Wiley.
"""

from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist

import remarg

# The three answers (1 is support), with the numbers of women and then of men who gave them.
ANSWERS = ["111", "110", "011", "010", "101", "100", "001", "000"]
COUNTS = np.ravel([[440, 25, 14, 18, 14, 47, 22, 457], [342, 26, 6, 21, 11, 32, 19, 356]])
PATTERNS = [f"{sex} {answers}" for sex in ("female", "male") for answers in ANSWERS]


def model(
    person: np.ndarray, situation: np.ndarray, female: np.ndarray, y: np.ndarray | None = None
) -> None:
    """One row per answer."""
    alpha = numpyro.sample("alpha", dist.Normal(0, 5))
    beta1 = numpyro.sample("beta1", dist.Normal(0, 5))
    beta2 = numpyro.sample("beta2", dist.Normal(0, 5))
    gamma = numpyro.sample("gamma", dist.Normal(0, 5))
    sigma = numpyro.sample("sigma", dist.HalfNormal(10))
    with numpyro.plate("person", person.max() + 1):
        u = numpyro.sample("u", dist.Normal(0, sigma))
    fixed = alpha + beta1 * (situation == 0) + beta2 * (situation == 1) + gamma * female
    numpyro.sample("y", dist.Bernoulli(logits=fixed + u[person]), obs=y)


def data() -> dict[str, np.ndarray]:
    """Return the three answers of each of the 16 patterns."""
    return {
        "person": np.repeat(np.arange(16), 3),
        "situation": np.tile(np.arange(3), 16),
        "female": np.repeat([1, 0], 24),
        "y": np.tile([int(answer) for answer in "".join(ANSWERS)], 2),
    }


def likelihood(**options: Any) -> remarg.Likelihood:
    """Integrate out each person's effect."""
    marginal = remarg.marginalize(model, "u", counts=COUNTS, coords={"person": PATTERNS}, **options)
    return marginal.bind(**data())
