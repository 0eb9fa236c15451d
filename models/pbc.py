"""A joint model of a marker and an event: bilirubin and death in primary biliary cirrhosis.

The hazard of death depends on the current true value of the marker. For patient i, at t years::

    m_i(t) = beta0 + u_i + (beta1 + v_i) * t
    log_bili ~ Normal(m_i(t), sigma_e)
    h_i(t) = k * t ** (k - 1) * exp(gamma0 + gamma1 * drug + alpha * m_i(t))

where b_i = (u_i, v_i) is normal with mean 0, SDs sigma_u and sigma_v, and correlation rho.
A liver transplant censors the time of death.

Source: the Mayo Clinic trial of 312 patients; Murtaugh et al. (1994), *Hepatology* 20.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import remarg

from ._files import read_table

DAYS_PER_YEAR = 365.25


def model(
    patient: np.ndarray,
    years: np.ndarray,
    drug: np.ndarray,
    death: np.ndarray | bool = True,
    log_bili: np.ndarray | None = None,
    time: np.ndarray | None = None,
) -> None:
    """``patient``, ``years`` and ``log_bili`` have a row per visit; the rest, one per patient."""
    beta0 = numpyro.sample("beta0", dist.Normal(0, 2))
    beta1 = numpyro.sample("beta1", dist.Normal(0, 1))
    sigma_e = numpyro.sample("sigma_e", dist.HalfNormal(1))
    gamma0 = numpyro.sample("gamma0", dist.Normal(0, 5))
    gamma1 = numpyro.sample("gamma1", dist.Normal(0, 2))
    alpha = numpyro.sample("alpha", dist.Normal(0, 2))
    k = numpyro.sample("k", dist.LogNormal(0, 0.5))
    sigma_u = numpyro.sample("sigma_u", dist.HalfNormal(2))
    sigma_v = numpyro.sample("sigma_v", dist.HalfNormal(0.5))
    corr = numpyro.sample("corr", dist.LKJCholesky(2, 2.0))
    numpyro.deterministic("rho", corr[1, 0])
    scale_tril = jnp.array([sigma_u, sigma_v])[:, None] * corr

    with numpyro.plate("patient", len(drug)):
        b = numpyro.sample("b", dist.MultivariateNormal(jnp.zeros(2), scale_tril=scale_tril))
        level, slope = beta0 + b[:, 0], beta1 + b[:, 1]

        def log_hazard(t: jax.Array) -> jax.Array:
            baseline = jnp.log(k) + (k - 1) * jnp.log(t) + gamma0 + gamma1 * drug
            return baseline + alpha * (level + slope * t)

        numpyro.sample("time", remarg.EventTime(log_hazard, event=death), obs=time)

    marker = level[patient] + slope[patient] * years
    numpyro.sample("log_bili", dist.Normal(marker, sigma_e), obs=log_bili)


def data() -> dict[str, np.ndarray]:
    """Return the 1,945 visits and the 312 patients."""
    visits, patients = read_table("pbc_visits"), read_table("pbc_subjects")
    return {
        "patient": visits["id"].to_numpy() - 1,
        "years": visits["day"].to_numpy() / DAYS_PER_YEAR,
        "drug": patients["drug"].to_numpy(),
        "death": patients["death"].to_numpy(),
        "log_bili": np.log(visits["bili"].to_numpy()),
        "time": patients["futime"].to_numpy() / DAYS_PER_YEAR,
    }


def likelihood(**options: Any) -> remarg.Likelihood:
    """Integrate out each patient's level and slope."""
    coords = {"patient": read_table("pbc_subjects")["id"].to_numpy(), "effect": ["u", "v"]}
    marginal = remarg.marginalize(
        model, "b", coords=coords, dims={"b": ["patient", "effect"]}, **options
    )
    return marginal.bind(**data())
