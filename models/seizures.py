"""Counts whose level drifts: a stationary AR(1) series under a Poisson outcome.

For patient i and period t::

    h_i0 ~ Normal(0, sd)
    h_it ~ Normal(rho * h_i,t-1, sd * sqrt(1 - rho²))
    y_it ~ Poisson(exp(b0 + b1 * log(base_i / 4) + b2 * progabide_i + h_it))

The data are the seizures of 59 patients in four periods of two weeks, and in eight weeks before the
trial (Thall and Vail, 1990, Biometrics 46).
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


def model(
    base: np.ndarray, progabide: np.ndarray, periods: int = 4, y: np.ndarray | None = None
) -> None:
    """``base`` and ``progabide`` have an entry per patient; ``y`` has periods by patients."""
    b = numpyro.sample("b", dist.Normal(0, 2).expand([3]).to_event(1))
    sd = numpyro.sample("sd", dist.HalfNormal(1))
    rho = numpyro.sample("rho", dist.Uniform(-1, 1))
    level = b[0] + b[1] * np.log(base / 4) + b[2] * progabide
    patients = numpyro.plate("patient", len(base))

    def period(h: jax.Array, count: jax.Array | None) -> tuple[jax.Array, None]:
        with patients:
            h = numpyro.sample("h", dist.Normal(rho * h, sd * jnp.sqrt(1 - rho**2)))
            numpyro.sample("y", dist.Poisson(jnp.exp(level + h)), obs=count)
        return h, None

    with patients:
        first = numpyro.sample("first", dist.Normal(0, sd))
    scan(period, first, y, length=periods)


def data() -> dict[str, np.ndarray]:
    """Return the trial, with the patients side by side."""
    wide = read_table("epil").pivot(index="period", columns="subject")
    fixed = {name: wide[name].to_numpy()[0] for name in ("base", "progabide")}
    return fixed | {"y": wide["y"].to_numpy()}


def likelihood(**options: Any) -> remarg.Likelihood:
    """Integrate over each patient's series."""
    dims = {"h": ["period"], "y": ["period"], "b": ["term"]}
    coords = {"term": ["intercept", "baseline", "progabide"]}
    marginal = remarg.marginalize(model, ["first", "h"], dims=dims, coords=coords, **options)
    return marginal.bind(**data())
