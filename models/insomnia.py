"""An ordinal outcome with a random intercept: time to fall asleep in a trial of a hypnotic drug.

Each of 239 patients reported under 20, 20 to 30, 30 to 60 or over 60 minutes (y = 0 to 3), at
baseline and at follow-up. For patient i and j = 0, 1, 2::

    logit P(y <= j) = alpha[j] + beta1 * active + beta2 * followup
                      + beta3 * active * followup + u_i,    u_i ~ Normal(0, sigma)

A positive coefficient means falling asleep sooner.

Source: Francom, Chuang-Stein and Landis (1989), *Statistics in Medicine* 8, as tabulated in
Agresti (2019), *An Introduction to Categorical Data Analysis*, 3rd ed., Wiley.
"""

from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist

import remarg

MINUTES = ["<20", "20-30", "30-60", ">60"]
CUTS = ["20 min", "30 min", "60 min"]
ARMS = ["active", "placebo"]

# Patients by arm, response at baseline and response at follow-up.
TABLE = np.array(
    [
        [[7, 4, 1, 0], [11, 5, 2, 2], [13, 23, 3, 1], [9, 17, 13, 8]],
        [[7, 4, 2, 1], [14, 5, 1, 0], [6, 9, 18, 2], [4, 11, 14, 22]],
    ]
)
CELLS = np.argwhere(TABLE)
COUNTS = TABLE[TABLE > 0]
PATTERNS = [f"{ARMS[arm]} {MINUTES[first]} to {MINUTES[second]}" for arm, first, second in CELLS]


def cutpoint_prior() -> dist.Distribution:
    """Return a prior on three increasing cutpoints: a normal first one and log-normal gaps."""
    steps = dist.Normal(0, np.array([5.0, 1.0, 1.0])).to_event(1)
    return dist.TransformedDistribution(steps, dist.transforms.OrderedTransform())


def model(
    patient: np.ndarray, active: np.ndarray, followup: np.ndarray, y: np.ndarray | None = None
) -> None:
    """One row per patient and occasion."""
    alpha = numpyro.sample("alpha", cutpoint_prior())
    beta1 = numpyro.sample("beta1", dist.Normal(0, 5))
    beta2 = numpyro.sample("beta2", dist.Normal(0, 5))
    beta3 = numpyro.sample("beta3", dist.Normal(0, 5))
    sigma = numpyro.sample("sigma", dist.HalfNormal(3))
    with numpyro.plate("patient", patient.max() + 1):
        u = numpyro.sample("u", dist.Normal(0, sigma))
    shift = beta1 * active + beta2 * followup + beta3 * active * followup + u[patient]
    # numpyro subtracts its predictor from the cutpoints.
    numpyro.sample("y", dist.OrderedLogistic(-shift, alpha), obs=y)


def data() -> dict[str, np.ndarray]:
    """Return the two responses of each of the 30 patterns that occurred."""
    return {
        "patient": np.repeat(np.arange(len(CELLS)), 2),
        "active": np.repeat(1 - CELLS[:, 0], 2),
        "followup": np.tile([0, 1], len(CELLS)),
        "y": CELLS[:, 1:].ravel(),
    }


def likelihood(**options: Any) -> remarg.Likelihood:
    """Integrate out each patient's effect."""
    marginal = remarg.marginalize(
        model,
        "u",
        counts=COUNTS,
        coords={"patient": PATTERNS, "cut": CUTS},
        dims={"alpha": ["cut"]},
        **options,
    )
    return marginal.bind(**data())
