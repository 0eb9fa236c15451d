"""Crossed effects: 360 pairings of 60 female and 60 male salamanders from two populations.

For female i and male j, with ``ws`` 1 for a whiteside and 0 for a roughbutt::

    logit P(y = 1) = beta0 + beta1 * female_ws + beta2 * male_ws
                     + beta3 * female_ws * male_ws + u_i + v_j
    u_i ~ Normal(0, sigma_u),    v_j ~ Normal(0, sigma_v)

The design splits into six blocks of 20 animals. `likelihood` takes Laplace's approximation, as
other software does, unless it is given ``rule=None``. At its maximum that is about 1.6 below the
log of the integral.

Source: McCullagh and Nelder (1989), *Generalized Linear Models*.
"""

from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist

import remarg

from ._files import read_table


def model(
    female: np.ndarray,
    male: np.ndarray,
    female_ws: np.ndarray,
    male_ws: np.ndarray,
    y: np.ndarray | None = None,
) -> None:
    """One row per pairing; ``y`` is 1 if they mated."""
    beta0 = numpyro.sample("beta0", dist.Normal(0, 5))
    beta1 = numpyro.sample("beta1", dist.Normal(0, 5))
    beta2 = numpyro.sample("beta2", dist.Normal(0, 5))
    beta3 = numpyro.sample("beta3", dist.Normal(0, 5))
    sigma_u = numpyro.sample("sigma_u", dist.HalfNormal(2))
    sigma_v = numpyro.sample("sigma_v", dist.HalfNormal(2))
    with numpyro.plate("female", female.max() + 1):
        u = numpyro.sample("u", dist.Normal(0, sigma_u))
    with numpyro.plate("male", male.max() + 1):
        v = numpyro.sample("v", dist.Normal(0, sigma_v))
    fixed = beta0 + beta1 * female_ws + beta2 * male_ws + beta3 * female_ws * male_ws
    numpyro.sample("y", dist.Bernoulli(logits=fixed + u[female] + v[male]), obs=y)


def data() -> dict[str, np.ndarray]:
    """Return the pairings."""
    table = read_table("salamander")
    animals = {name: table[name].to_numpy() - 1 for name in ("female", "male")}
    return animals | {name: table[name].to_numpy() for name in ("female_ws", "male_ws", "y")}


def likelihood(**options: Any) -> remarg.Likelihood:
    """Approximate the integral over all 120 effects by Laplace's method."""
    options.setdefault("rule", remarg.Laplace())
    table = read_table("salamander")
    coords = {name: np.unique(table[name]) for name in ("female", "male")}
    marginal = remarg.marginalize(model, ["u", "v"], coords=coords, **options)
    return marginal.bind(**data())
