"""A transitional model: time to fall asleep at follow-up, given the time at baseline.

The baseline response is a covariate, scored as 10, 25, 45 or 75 minutes, so there is no random
effect. For j = 0, 1, 2::

    logit P(y <= j) = alpha[j] + beta1 * active + beta2 * baseline

Source: the trial of `remarg_models.insomnia`.
"""

from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist

import remarg

from .insomnia import CELLS, COUNTS, CUTS, PATTERNS, cutpoint_prior

SCORES = np.array([10.0, 25.0, 45.0, 75.0])


def model(active: np.ndarray, baseline: np.ndarray, y: np.ndarray | None = None) -> None:
    """One row per patient; ``baseline`` is in minutes."""
    alpha = numpyro.sample("alpha", cutpoint_prior())
    beta1 = numpyro.sample("beta1", dist.Normal(0, 5))
    beta2 = numpyro.sample("beta2", dist.Normal(0, 0.2))
    with numpyro.plate("subject", len(active)):
        numpyro.sample(
            "y", dist.OrderedLogistic(-(beta1 * active + beta2 * baseline), alpha), obs=y
        )


def data() -> dict[str, np.ndarray]:
    """Return one row for each of the 30 patterns that occurred."""
    arm, first, second = CELLS.T.copy()
    return {"active": 1 - arm, "baseline": SCORES[first], "y": second}


def likelihood(**options: Any) -> remarg.Likelihood:
    """Return the likelihood, in which each row is a subject and nothing is integrated."""
    marginal = remarg.marginalize(
        model,
        [],
        counts=COUNTS,
        subjects={"y": np.arange(len(COUNTS))},
        coords={"subject": PATTERNS, "cut": CUTS},
        dims={"alpha": ["cut"]},
        **options,
    )
    return marginal.bind(**data())
