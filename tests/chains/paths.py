"""Sums over every path of a short discrete chain, from numpyro's own densities."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro import handlers
from scipy.special import logsumexp, softmax


def _by_subject(site):
    """Return a site's log density by subject, with no mask on a latent site."""
    fn = site["fn"]
    while not site["is_observed"] and isinstance(
        fn, dist.ExpandedDistribution | dist.MaskedDistribution
    ):
        fn = fn.base_dist
    density = fn.log_prob(site["value"])
    dims = [plate.dim for plate in site["cond_indep_stack"] if plate.name == "subject"]
    if not dims:
        return density.sum()
    return jnp.moveaxis(density, dims[0], 0).reshape(density.shape[dims[0]], -1).sum(axis=1)


class Paths:
    """Every path of a model, which all subjects take together.

    `sites` has, for each effect, its number of states and its shape with 1 for the subjects' axis.
    """

    def __init__(self, model, sites, subjects):
        sizes = [
            states for states, shape in sites.values() for _ in range(np.prod(shape, dtype=int))
        ]
        codes = np.array(list(itertools.product(*map(range, sizes))), np.int32)
        self.values, start = {}, 0
        for name, (_, shape) in sites.items():
            size = np.prod(shape, dtype=int)
            whole = [
                subjects if n == 1 and axis == len(shape) - 1 else n for axis, n in enumerate(shape)
            ]
            self.values[name] = np.broadcast_to(
                codes[:, start : start + size].reshape(-1, *shape), (len(codes), *whole)
            ).astype(int)
            start += size

        def log_joint(params, path):
            trace = handlers.trace(handlers.substitute(model, params | path)).get_trace()
            used = [s for s in trace.values() if s["type"] == "sample" and s["name"] not in params]
            return jnp.atleast_1d(sum(map(_by_subject, used)))

        self._log_joint = jax.jit(jax.vmap(log_joint, (None, 0)))

    def log_joint(self, params):
        return np.asarray(self._log_joint(params, self.values))

    def marginal(self, params):
        return logsumexp(self.log_joint(params), axis=0)

    def mean(self, params, name):
        weights, values = softmax(self.log_joint(params), axis=0), self.values[name]
        if values.ndim == 2 and weights.shape[1] == 1:
            return weights[:, 0] @ values
        return np.einsum("pn,p...n->...n", weights, values)
