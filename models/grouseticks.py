"""Nested effects: ticks on 403 red grouse chicks, in 118 broods at 63 locations.

For a chick of brood j, at location i and a height in metres::

    ticks ~ Poisson(mu)
    log mu = beta0 + beta1 * [year = 1996] + beta2 * [year = 1997]
             + beta3 * (height - 460) / 100 + u_i + v_j
    u_i ~ Normal(0, sigma_u),    v_j ~ Normal(0, sigma_v)

Source: R. Moss; Elston et al. (2001), *Parasitology* 122.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import remarg

from ._files import read_table


def model(
    location: np.ndarray,
    brood: np.ndarray,
    year: np.ndarray,
    height: np.ndarray,
    ticks: np.ndarray | None = None,
) -> None:
    """One row per chick."""
    beta0 = numpyro.sample("beta0", dist.Normal(0, 3))
    beta1 = numpyro.sample("beta1", dist.Normal(0, 3))
    beta2 = numpyro.sample("beta2", dist.Normal(0, 3))
    beta3 = numpyro.sample("beta3", dist.Normal(0, 3))
    sigma_u = numpyro.sample("sigma_u", dist.HalfNormal(2))
    sigma_v = numpyro.sample("sigma_v", dist.HalfNormal(2))
    with numpyro.plate("location", location.max() + 1):
        u = numpyro.sample("u", dist.Normal(0, sigma_u))
    with numpyro.plate("brood", brood.max() + 1):
        v = numpyro.sample("v", dist.Normal(0, sigma_v))
    fixed = beta0 + beta1 * (year == 1996) + beta2 * (year == 1997) + beta3 * (height - 460) / 100
    numpyro.sample("ticks", dist.Poisson(jnp.exp(fixed + u[location] + v[brood])), obs=ticks)


def data() -> dict[str, np.ndarray]:
    """Return the chicks, with locations and broods numbered from 0 in the order of their ids."""
    table = read_table("grouseticks")
    groups = {
        name: np.unique(table[name], return_inverse=True)[1] for name in ("location", "brood")
    }
    return groups | {name: table[name].to_numpy() for name in ("year", "height", "ticks")}


def likelihood(**options: Any) -> remarg.Likelihood:
    """Integrate out the broods within each location, and then the location."""
    table = read_table("grouseticks")
    coords = {name: np.unique(table[name]) for name in ("location", "brood")}
    marginal = remarg.marginalize(model, ["u", "v"], coords=coords, **options)
    return marginal.bind(**data())
