"""The two-parameter logistic item-response model, on five items of the Law School Admission Test.

For each of 1,000 examinees i, and item j::

    logit P(y = 1) = d[j] + a[j] * u_i,    u_i ~ Normal(0, 1)

The discriminations ``a`` are positive, which fixes the direction of the ability u.

Source: Bock and Lieberman (1970); Thissen (1982), *Psychometrika* 47.
"""

from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist

import remarg

from ._files import read_table

_TABLE = read_table("lsat6")
ITEMS = [1, 2, 3, 4, 5]
COUNTS = _TABLE.groupby("pattern")["count"].first().to_numpy()
PATTERNS = ["".join(map(str, answers)) for _, answers in _TABLE.groupby("pattern")["y"]]


def model(examinee: np.ndarray, item: np.ndarray, y: np.ndarray | None = None) -> None:
    """One row per answer; ``y`` is 1 if it is correct."""
    with numpyro.plate("item", len(ITEMS)):
        d = numpyro.sample("d", dist.Normal(0, 3))
        a = numpyro.sample("a", dist.LogNormal(0, 1))
    with numpyro.plate("examinee", examinee.max() + 1):
        u = numpyro.sample("u", dist.Normal(0, 1))
    numpyro.sample("y", dist.Bernoulli(logits=d[item] + a[item] * u[examinee]), obs=y)


def data() -> dict[str, np.ndarray]:
    """Return the five answers of each of the 30 patterns that occurred."""
    return {
        "examinee": _TABLE["pattern"].to_numpy() - 1,
        "item": _TABLE["item"].to_numpy() - 1,
        "y": _TABLE["y"].to_numpy(),
    }


def likelihood(**options: Any) -> remarg.Likelihood:
    """Integrate out each examinee's ability."""
    coords = {"examinee": PATTERNS, "item": ITEMS}
    marginal = remarg.marginalize(model, "u", counts=COUNTS, coords=coords, **options)
    return marginal.bind(**data())
