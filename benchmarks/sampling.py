"""Effective samples per second: the marginal posterior against sampling the effects."""

from functools import partial

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer import MCMC, NUTS

import remarg
from benchmarks.fresh import timed
from benchmarks.real import REAL, SALAMANDER, Case
from benchmarks.simulated import Design, four_data, four_effects

CHAINS, DRAWS = 4, 1000
_SIMULATED = Design(20_000)
CASES = {name: case for name, case in REAL.items() if name != "cbpp"}
CASES["2,000 simulated subjects"] = Case("u", _SIMULATED.data, _SIMULATED.model)
HARDER = {"salamander": SALAMANDER, "four effects": Case("u", four_data, four_effects)}


def _non_centre(name, fn, obs):
    """Sample a normal or multivariate normal site through standard normals."""
    base = getattr(fn, "base_dist", fn)
    z = numpyro.sample(f"{name}_z", dist.Normal().expand(fn.shape()).to_event(fn.event_dim))
    if isinstance(base, dist.MultivariateNormal):
        return None, base.loc + jnp.einsum("...ij,...j->...i", base.scale_tril, z)
    return None, base.loc + base.scale * z


def _stock(model, data, seed):
    mcmc = MCMC(
        NUTS(model), num_warmup=1000, num_samples=DRAWS, num_chains=CHAINS, progress_bar=False
    )
    mcmc.run(jax.random.key(seed), **data)
    return mcmc.get_samples(group_by_chain=True), mcmc.get_extra_fields()["diverging"]


def _ours(model, data, seed, per_subject=True):
    idata = remarg.nuts(model.bind(**data), seed=seed, per_subject=per_subject, progress_bar=False)
    return idata.posterior, idata.sample_stats["diverging"]


_OURS = {"remarg.nuts": _ours, "unfinished": partial(_ours, per_subject=False)}


def _sample(name, route, seed):
    """Time a route, and summarise each element of the parameters that are not effects."""
    if route not in _OURS:
        jax.config.update("jax_num_cpu_devices", CHAINS)  # so that numpyro's chains use all cores
    case = (CASES | HARDER)[name]
    data, effects = case.data(), np.atleast_1d(case.effects).tolist()
    hidden = effects + ["v"] * (name == "salamander")
    model = case.model
    if route == "non-centred":
        model = handlers.reparam(model, dict.fromkeys(hidden, _non_centre))
    elif route != "centred":
        model = handlers.reparam(model, dict.fromkeys(hidden[len(effects) :], _non_centre))
        model = remarg.marginalize(model, effects)
    seconds, (draws, diverging) = timed(_OURS.get(route, _stock), model, data, seed)
    sites = handlers.trace(handlers.seed(case.model, 0)).get_trace(**data)
    latent = [n for n, s in sites.items() if s["type"] == "sample" and not s["is_observed"]]
    columns = [
        np.reshape(np.asarray(draws[n]), (CHAINS, DRAWS, -1)) for n in latent if n not in hidden
    ]
    columns = [c for c in np.moveaxis(np.concatenate(columns, axis=2), 2, 0) if c.std() > 1e-12]
    result = {"s": seconds, "divergences": int(np.sum(diverging))}
    result["ESS/s"] = min(float(az.ess(column)) for column in columns) / seconds
    for i, column in enumerate(columns):
        result |= {f"mean {i}": column.mean(), f"error {i}": float(az.mcse(column))}
    return result


def _gap(a, b):
    """Return the largest difference of posterior means, in Monte Carlo errors, pooling the runs."""
    means = [runs.filter(like="mean").mean().to_numpy() for runs in (a, b)]
    variances = [(runs.filter(like="error") ** 2).mean().to_numpy() / len(runs) for runs in (a, b)]
    return np.max(np.abs(means[0] - means[1]) / np.sqrt(sum(variances)))


def _row(runner, name, stock):
    def runs(route):
        # An effective sample size varies more with the seed than a time does between runs.
        return runner.runs(lambda seed: runner.once(_sample, name, route, seed))

    def rate(table):
        return table["ESS/s"].median()

    best, ours = max(runs("centred"), runs("non-centred"), key=rate), runs("remarg.nuts")
    row = {"effects sampled ESS/s": rate(best), "remarg.nuts ESS/s": rate(ours)}
    row |= {"ratio": rate(ours) / rate(best), **ours[["s", "GB"]].median()}
    row["share of finishing"] = 1 - runs("unfinished")["s"].median() / row["s"]
    row |= {"divergences": ours["divergences"].sum(), "gap in MC errors": _gap(ours, best)}
    if stock:
        row["stock NUTS ratio"] = rate(runs("stock")) / rate(best)
    return row


def table(runner):
    ratios = []
    for name, _ in runner.chosen(CASES):
        # Verifying the joint model's two effects at every step would take hours.
        row = _row(runner, name, stock=not name.startswith("PBC"))
        ratios.append(row["ratio"])
        yield name, row
    yield "geometric mean", {"ratio": np.exp(np.mean(np.log(ratios)))}


def harder(runner):
    """A crossed design with one factor integrated out, and many effects for each subject."""
    for name, _ in runner.chosen(HARDER):
        yield name, _row(runner, name, stock=False)
