"""A shared gamma frailty: two times to a catheter infection for each of 38 kidney patients.

For patient i, at t days::

    h(t) = z_i * k * t ** (k - 1) * exp(beta0 + beta1 * female + beta2 * age)

where the frailty z_i is gamma distributed with mean 1 and variance theta.

Source: McGilchrist and Aisbett (1991), *Biometrics* 47.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import remarg

from ._files import read_table


def model(
    patient: np.ndarray,
    female: np.ndarray,
    age: np.ndarray,
    event: np.ndarray | bool = True,
    days: np.ndarray | None = None,
) -> None:
    """One row per catheter; ``event`` is 0 if it was removed without an infection."""
    beta0 = numpyro.sample("beta0", dist.Normal(0, 5))
    beta1 = numpyro.sample("beta1", dist.Normal(0, 2))
    beta2 = numpyro.sample("beta2", dist.Normal(0, 0.1))
    k = numpyro.sample("k", dist.LogNormal(0, 0.5))
    theta = numpyro.sample("theta", dist.HalfNormal(1))
    with numpyro.plate("patient", patient.max() + 1):
        z = numpyro.sample("z", dist.Gamma(1 / theta, 1 / theta))
    log_rate = jnp.log(z[patient]) + beta0 + beta1 * female + beta2 * age

    def log_hazard(t: jax.Array) -> jax.Array:
        return jnp.log(k) + (k - 1) * jnp.log(t) + log_rate

    numpyro.sample("days", remarg.EventTime(log_hazard, event=event), obs=days)


def data() -> dict[str, np.ndarray]:
    """Return the 76 catheters."""
    table = read_table("kidney")
    columns = {name: table[name].to_numpy() for name in ("female", "age", "event", "days")}
    return {"patient": table["patient"].to_numpy() - 1, **columns}


def likelihood(**options: Any) -> remarg.Likelihood:
    """Integrate out each patient's frailty."""
    coords = {"patient": read_table("kidney")["patient"].unique()}
    marginal = remarg.marginalize(model, "z", coords=coords, **options)
    return marginal.bind(**data())
