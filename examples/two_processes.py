"""Fit one model to simulated data that two processes hold between them.

Run without arguments, this starts both processes on this machine. On several machines, run
``python two_processes.py HOST:PORT RANK`` on each, with the address of the machine of rank 0.
"""

import socket
import subprocess
import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import remarg

PROCESSES, CLINICS = 2, 6


def model(patient, dose, y, ids):
    alpha = numpyro.sample("alpha", dist.Normal(0, 5))
    beta = numpyro.sample("beta", dist.Normal(0, 5))
    sigma = numpyro.sample("sigma", dist.HalfNormal(3))
    with numpyro.plate("patient", len(ids)):
        u = numpyro.sample("u", dist.Normal(0, sigma))
    numpyro.sample("y", dist.Bernoulli(logits=alpha + beta * dose + u[patient]), obs=y)


def load(clinic):
    """Stand in for reading one clinic's file. Its patients are numbered from zero."""
    rng = np.random.default_rng(clinic)
    size = rng.integers(1500, 2500)
    patient = np.repeat(np.arange(size), 1 + rng.poisson(5, size))
    dose = rng.normal(size=len(patient))
    logit = -0.5 + 0.8 * dose + rng.normal(0, 1.2, size)[patient]
    ids = [f"clinic {clinic}, patient {i}" for i in range(size)]
    return {"patient": patient, "dose": dose, "y": rng.logistic(logit) > 0, "ids": ids}


def work(address, rank):
    jax.distributed.initialize(
        address,
        PROCESSES,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=10,
        shutdown_timeout_seconds=10,
    )
    marginal = remarg.marginalize(model, "u", coords=lambda ids, **_: {"patient": ids})
    mine = range(rank, CLINICS, PROCESSES)
    lik = remarg.combine([marginal.bind(**load(clinic)) for clinic in mine])
    fit = remarg.fit_ml(lik)
    print(f"Process {rank} holds {len(lik.subjects):,} patients.\n{fit}\n", flush=True)


def launch():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    commands = [[sys.executable, __file__, address, str(rank)] for rank in range(PROCESSES)]
    return max(abs(process.wait()) for process in list(map(subprocess.Popen, commands)))


if __name__ == "__main__":
    sys.exit(work(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else launch())
