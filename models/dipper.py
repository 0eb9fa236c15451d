"""Capture-recapture: a marked bird that is not seen may be dead, or alive and missed.

The Cormack-Jolly-Seber model follows bird i from its first capture::

    alive_it ~ Bernoulli(phi * alive_i,t-1)
    seen_it ~ Bernoulli(p * alive_it)

The data are the capture histories of 294 European dippers from 1981 to 1987 (Lebreton et al., 1992,
Ecological Monographs 62). Each subject is one history of one sex, and ``COUNTS`` has its birds.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan

import remarg

from ._files import read_table

_TABLE = read_table("dipper")
COUNTS = _TABLE["birds"].to_numpy()
YEARS = np.arange(1982, 1988)


def model(marked: np.ndarray, seen: np.ndarray | None = None) -> None:
    """Both are tables of years by birds. ``marked`` tells who was caught in an earlier year."""
    phi = numpyro.sample("phi", dist.Uniform(0, 1))
    p = numpyro.sample("p", dist.Uniform(0, 1))

    def year(alive: jax.Array, now: tuple[jax.Array, jax.Array | None]) -> tuple[jax.Array, None]:
        followed, caught = now
        with numpyro.plate("history", marked.shape[1]):
            alive = numpyro.sample("alive", dist.Bernoulli(jnp.where(followed, phi * alive, 1.0)))
            numpyro.sample("seen", dist.Bernoulli(p * alive).mask(followed), obs=caught)
        return alive, None

    scan(year, jnp.ones(marked.shape[1], int), (marked, seen))


def data() -> dict[str, np.ndarray]:
    """Return the captures from the second year on."""
    caught = _TABLE.filter(like="y19").to_numpy().T
    return {"marked": caught.cumsum(axis=0)[:-1] > 0, "seen": caught[1:]}


def likelihood(**options: Any) -> remarg.Likelihood:
    """Sum over the year in which each bird died."""
    dims = {"alive": ["year"], "seen": ["year"]}
    options = {"counts": COUNTS, "dims": dims, "coords": {"year": YEARS}} | options
    return remarg.marginalize(model, "alive", **options).bind(**data())
