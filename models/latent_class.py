"""Two latent classes of examinees, on five items of the Law School Admission Test.

For examinee i and item j::

    P(y = 1) = p[c_i, j],    P(c_i = 0) = pi1,    P(c_i = 1) = 1 - pi1

Class 1 closes a fraction ``gain`` of the gap between class 0 and certainty. It is therefore the
stronger class on every item, and the labels cannot switch.

Source: the answers of `remarg_models.item_response`.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import remarg

from .item_response import COUNTS, ITEMS, PATTERNS, data


def model(examinee: np.ndarray, item: np.ndarray, y: np.ndarray | None = None) -> None:
    """One row per answer; ``y`` is 1 if it is correct."""
    pi1 = numpyro.sample("pi1", dist.Beta(2, 2))
    with numpyro.plate("item", len(ITEMS)):
        weak = numpyro.sample("weak", dist.Beta(1, 1))
        gain = numpyro.sample("gain", dist.Beta(1, 1))
    p = numpyro.deterministic("p", jnp.stack([weak, weak + gain * (1 - weak)]))
    with numpyro.plate("examinee", examinee.max() + 1):
        c = numpyro.sample("c", dist.Categorical(jnp.array([pi1, 1 - pi1])))
    numpyro.sample("y", dist.Bernoulli(p[c[examinee], item]), obs=y)


def likelihood(**options: Any) -> remarg.Likelihood:
    """Sum over each examinee's class."""
    coords = {"examinee": PATTERNS, "item": ITEMS, "class": ["weak", "strong"]}
    marginal = remarg.marginalize(
        model, "c", counts=COUNTS, coords=coords, dims={"p": ["class", "item"]}, **options
    )
    return marginal.bind(**data())
