"""The step size that the chains are given."""

import jax
import numpy as np
from numpyro.infer.hmc import hmc

from remarg.sampling.warmup import off_resonance


@jax.jit
def mean_duration(step_size):
    """The mean length in time of a trajectory on a standard normal, whose orbits take 2π."""
    start, sample = hmc(lambda x: 0.5 * x @ x, algo="NUTS")
    fixed = {"adapt_step_size": False, "adapt_mass_matrix": False, "step_size": step_size}
    state = start(np.cos(np.arange(100.0)), 0, rng_key=jax.random.key(0), **fixed)
    steps = jax.lax.scan(lambda s, _: (new := sample(s), new.num_steps), state, length=200)[1]
    return step_size * steps.mean()


def test_no_step_size_lets_trajectories_go_round_and_round():
    wanted = np.geomspace(0.15, 1.1, 150)
    given = np.array([off_resonance(step) for step in wanted])
    assert max(map(mean_duration, wanted)) > 4 * np.pi
    assert max(map(mean_duration, given)) < 2.2 * np.pi
    assert np.all((0.8 * wanted < given) & (given <= wanted))
