"""Models that do not factorise over subjects, or are out of scope, are refused at `bind`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan

import remarg

N = 12
G = np.arange(2 * N) % N
Y = np.arange(2 * N) % 5
RING = np.roll(np.eye(N), 1, axis=0) + np.roll(np.eye(N), -1, axis=0)
KERNEL = np.exp(-np.abs(np.subtract.outer(np.arange(N), np.arange(N))))
HALF = np.arange(N) < N // 2


def effect(prior=None, size=N):
    with plate("subject", size):
        return sample("ability", prior or dist.Normal(0, 1))


def observe(log_rate):
    sample("score", dist.Poisson(jnp.exp(log_rate)), obs=Y)


def assert_refused(model, match, effects="ability"):
    with pytest.raises(remarg.StructureError, match=match):
        remarg.marginalize(model, effects).bind()


def shared_row():
    design = np.eye(N)[G]
    design[7, 2] = 1e-9
    return design


COUPLINGS = {
    "centred on the mean": lambda b: (b - b.mean())[G],
    "cumulative sum": lambda b: jnp.cumsum(b)[G],
    "autoregression": lambda b: jax.lax.scan(lambda a, e: (0.5 * a + e,) * 2, 0.0, b)[1][G],
    "gaussian process": lambda b: (np.linalg.cholesky(KERNEL) @ b)[G],
    "paired comparisons": lambda b: b[G] - b[(G + 1) % N],
    "a single dyad": lambda b: b[G].at[5].add(b[0]),
    "multiple membership in one row": lambda b: shared_row() @ b,
    "behind a parameter": lambda b: b[G] + sample("spill", dist.Normal(0, 1)) * b[0],
    "behind a threshold": lambda b: b[G] + jnp.where(b[0] > 40, 1.0, 0.0),
    "behind a branch": lambda b: jax.lax.cond(b[0] > 40, lambda: 2 * b, lambda: b)[G],
    "behind a loop's test": lambda b: (
        b[G] + jax.lax.while_loop(lambda k: k < b[0] - 40, lambda k: k + 1, 0.0)
    ),
    "behind a stopped gradient": lambda b: b[G] + jax.lax.stop_gradient(b[0]),
    "index from an effect": lambda b: b[jnp.where(b[G] > 40, 0, G)],
    "sorted": lambda b: jnp.sort(b)[G],
    "softmax over subjects": lambda b: jax.nn.log_softmax(b)[G],
}


@pytest.mark.parametrize("name", COUPLINGS)
def test_row_that_touches_two_subjects(name):
    assert_refused(lambda: observe(COUPLINGS[name](effect())), "score")


def test_coupling_of_order_one_over_n():
    def model():
        b = effect(size=5000)
        sample("score", dist.Normal(b - b.mean(), 1), obs=np.ones(5000))

    assert_refused(model, "score")


def test_coupling_through_a_discrete_effect():
    assert_refused(lambda: observe(effect(dist.Bernoulli(0.5)).cumsum()[G] / N), "score")


JOINT_PRIORS = {
    "zero sum": lambda: dist.ZeroSumNormal(1.0, (N,)),
    "random walk": lambda: dist.GaussianRandomWalk(1.0, N),
    "conditional autoregression": lambda: dist.CAR(jnp.zeros(N), 0.5, 1.0, RING),
}


@pytest.mark.parametrize("name", JOINT_PRIORS)
def test_prior_that_ties_the_subjects_together(name):
    assert_refused(lambda: observe(sample("ability", JOINT_PRIORS[name]())[G]), "ability")


def test_soft_sum_to_zero():
    def model():
        b = effect()
        factor("constraint", dist.Normal(0, 0.01).log_prob(b.sum()))
        observe(b[G])

    assert_refused(model, "constraint")


@pytest.mark.parametrize(
    ("handler", "setting"),
    [(handlers.scale, {"scale": 1.0 + HALF}), (handlers.mask, {"mask": HALF})],
    ids=["scale", "mask"],
)
def test_handler_on_part_of_the_prior(handler, setting):
    assert_refused(lambda: observe(handler(effect, **setting)()[G]), "ability")


def test_latent_site_whose_support_depends_on_the_effect():
    def model():
        b = effect()
        observe(sample("onset", dist.Uniform(0, jnp.exp(b)))[G])

    assert_refused(model, "onset")


def test_state_that_follows_other_subjects():
    def visit(previous, y):
        with plate("subject", N):
            state = sample("ability", dist.Bernoulli(0.2 + 0.6 * previous.mean()))
            sample("score", dist.Poisson(1.0 + state), obs=y)
        return state, None

    assert_refused(lambda: scan(visit, jnp.zeros(N, int), jnp.asarray(Y.reshape(2, N))), "both")


def test_python_loop_over_subjects():
    def model():
        for j in range(N):
            theta = sample(f"theta_{j}", dist.Normal(0, 1))
            sample(f"score_{j}", dist.Poisson(jnp.exp(theta)), obs=Y[j::N])

    assert_refused(model, "theta_", [f"theta_{j}" for j in range(N)])


def test_subsampled_subjects():
    def model():
        with plate("subject", N, subsample_size=4) as i:
            b = sample("ability", dist.Normal(0, 1))
            sample("score", dist.Poisson(jnp.exp(b)), obs=jnp.asarray(Y)[i])

    assert_refused(model, "subsampl")
