"""The first call of every other public function, on a small and a large model."""

import subprocess
import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import initialize_model

import remarg
from benchmarks.fresh import timed
from benchmarks.simulated import Design

SIZES = {"500 rows": Design(500, "poisson"), "100,000 rows": Design(100_000, "poisson")}
_IMPORT = "import time; t = time.perf_counter(); import remarg; print(time.perf_counter() - t)"


def _drawn(plot, *args, **kwargs):
    return lambda: plot(*args, ax=plt.subplots()[1], **kwargs).figure.canvas.draw()


def _calls(design):
    data, marginal = design.data(seed=1), design.marginal()
    seconds = {"import remarg": float(subprocess.check_output([sys.executable, "-c", _IMPORT]))}
    seconds["bind"], lik = timed(marginal.bind, **data)
    seconds["fit_ml"], fit = timed(remarg.fit_ml, lik)
    raised = {"x": data["x"] + np.eye(5)[1]}
    calls = {
        "effects": lambda: lik.effects(fit.params),
        "compare": lambda: lik.compare(fit.params),
        "check": lambda: lik.check(fit.params),
        "fit_ml with sandwich SEs": lambda: remarg.fit_ml(lik, robust=True),
        "profile of one parameter": lambda: remarg.profile(fit, "sd"),
        "predict, population": lambda: remarg.predict(fit, "y", population=True),
        "predict, fitted subjects": lambda: remarg.predict(fit, "y"),
        "contrast": lambda: remarg.contrast(fit, "y", raised, {}),
        "simulate": lambda: remarg.simulate(fit, seed=0),
        "bootstrap of 10": lambda: remarg.bootstrap(fit, 10, seed=0),
        "plot_integrand": _drawn(remarg.plot_integrand, fit, 0),
        "plot_variants": _drawn(remarg.plot_variants, fit, "sd"),
        "plot_effects": _drawn(remarg.plot_effects, fit),
        "plot_shrinkage": _drawn(remarg.plot_shrinkage, fit, "u", np.zeros(len(lik.subjects))),
        "plot_curves": _drawn(remarg.plot_curves, fit, "y", {"x": np.linspace(-1, 1, 5)}),
        "plot_error": _drawn(remarg.plot_error, fit),
    }
    seconds |= {name: timed(call)[0] for name, call in calls.items()}
    mcmc = MCMC(
        NUTS(marginal, step_size=0.1 * design.rows**-0.5, max_tree_depth=2),
        num_warmup=0,
        num_samples=100,
        progress_bar=False,
    )
    mcmc.run(
        jax.random.key(0),
        init_params={"beta": fit.params["beta"], "sd": np.log(fit.params["sd"])},
        **data,
    )
    jax.block_until_ready(mcmc.get_samples())
    seconds["to_arviz, 100 draws"] = timed(remarg.to_arviz, lik, mcmc)[0]
    return seconds | {"s": sum(seconds.values())}


def table(runner):
    columns = {name: runner.median(_calls, design) for name, design in runner.chosen(SIZES)}
    for call in next(iter(columns.values())):
        yield call, {name: column[call] for name, column in columns.items()}


def _classes(y):
    share = numpyro.sample("share", dist.Dirichlet(np.ones(4)))
    logits = numpyro.sample("logits", dist.Normal().expand([4, y.shape[1]]).to_event(2))
    with numpyro.plate("subject", len(y)):
        kind = numpyro.sample("kind", dist.Categorical(share), infer={"enumerate": "parallel"})
        numpyro.sample("y", dist.Bernoulli(logits=logits[kind]).to_event(1), obs=y)


def _enumerate(subjects, ours):
    y = np.random.default_rng(0).integers(2, size=(subjects, 10))
    model = remarg.marginalize(_classes, "kind") if ours else _classes

    def first():
        found = initialize_model(jax.random.key(0), model, model_args=(y,))
        evaluate = jax.jit(jax.value_and_grad(found.potential_fn))
        return evaluate(found.param_info.z), lambda: evaluate(found.param_info.z)

    seconds, (_, again) = timed(first)
    return {"first s": seconds, "later ms": 1e3 * np.median([timed(again)[0] for _ in range(20)])}


def enumeration(runner):
    """The log posterior and gradient of a model with four latent classes."""
    for subjects in (1000, 100_000):
        for name, ours in (("remarg", True), ("numpyro with funsor", False)):
            yield f"{subjects:,} subjects, {name}", runner.median(_enumerate, subjects, ours)
