"""A study held in parts. As a script, one process of a distributed fit to it."""

import json
import os
import sys

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro import deterministic, plate, sample

import remarg

SIZES = (23, 31, 28, 26)


def model(patient, dose, y, ids):
    beta = sample("beta", dist.Normal(0, 3).expand([2]))
    sigma = sample("sigma", dist.HalfNormal(2))
    with plate("patient", len(ids)):
        u = sample("u", dist.Normal(0, sigma))
    eta = deterministic("eta", beta[0] + beta[1] * dose + u[patient])
    sample("y", dist.Bernoulli(logits=eta), obs=y)


MARGINAL = remarg.marginalize(model, "u", coords=lambda ids, **_: {"patient": ids})


def clinic(number, size=None):
    rng, size = np.random.default_rng(number), size or SIZES[number]
    patient = np.repeat(np.arange(size), rng.integers(3, 9, size))
    dose = rng.normal(size=len(patient))
    y = rng.logistic(dose - 0.4 + rng.normal(0, 1.3, size)[patient]) > 0
    return {"patient": patient, "dose": dose, "y": y, "ids": [f"{number}-{i}" for i in range(size)]}


def in_parts(numbers=(0, 1, 2, 3)):
    return remarg.combine([MARGINAL.bind(**clinic(number)) for number in numbers])


def pooled():
    parts = list(map(clinic, range(len(SIZES))))
    for part, first in zip(parts, np.cumsum([0, *SIZES]), strict=False):
        part["patient"] += first
    return MARGINAL.bind(**{key: np.concatenate([part[key] for part in parts]) for key in parts[0]})


def results(lik, sampled):
    fit = remarg.fit_ml(lik, robust=True)
    found = {
        "estimates": np.hstack([fit.params["beta"], fit.params["sigma"]]),
        "errors": np.hstack([fit.se["beta"], fit.se["sigma"]]),
        "criteria": [fit.log_likelihood, fit.bic, lik.total(fit.params)],
        "marginal": lik.marginal(fit.params),
    }
    if sampled:
        posterior = remarg.nuts(
            lik, seed=0, num_chains=2, num_samples=300, progress_bar=False
        ).posterior
        found["draws"] = np.dstack([posterior["beta"], posterior["sigma"]])
    return {name: np.asarray(value).tolist() for name, value in found.items()}


def work(task, address, rank):
    if task == "devices":
        jax.config.update("jax_num_cpu_devices", 2)
        return results(in_parts(), sampled=False)
    jax.distributed.initialize(
        address,
        2,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=10,
        shutdown_timeout_seconds=10,
    )
    lik = in_parts([0, 1, 2] if rank == 0 else [3])
    if task == f"lose {rank}":
        os._exit(9)
    return results(lik, sampled=True)


if __name__ == "__main__":
    print(json.dumps(work(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
