"""Maximum-likelihood fits, large and small, and the cost of one gradient."""

from unittest.mock import patch

import jax
import numpy as np

import remarg
from benchmarks import peers
from benchmarks.fresh import timed
from benchmarks.real import REAL
from benchmarks.simulated import DESIGNS, Design
from remarg.likelihood.integrals import Integrals


def _fit(marginal, data):
    fit = remarg.fit_ml(marginal.bind(**data))
    fit.summary()
    return fit


def timed_fit(marginal, data):
    """Time a fit, and count its passes: the integrations of every subject, a subsample apart."""
    with patch.object(Integrals, "run", autospec=True, side_effect=Integrals.run) as run:
        seconds, fit = timed(_fit, marginal, data)
    passes = sum(call.args[0] is fit.likelihood.parts[0].integrals for call in run.call_args_list)
    return {"s": seconds, "log likelihood": fit.log_likelihood, "passes": passes}


def _fit_design(design):
    data = design.data()
    size = sum(column.nbytes for column in data.values()) / 2**30
    return timed_fit(design.marginal(), data) | {"data GB": size}


def _truth(design):
    """Return the log likelihood at the optimum, and the fewest nodes that come within 1e-3."""
    data = design.data()
    params = _fit(design.marginal(), data).params

    def total(**options):
        return float(design.marginal(**options).bind(**data).total(params))

    truth, nodes = total(tol=1e-8), 1
    while (
        not design.second
        and nodes < 25
        and abs(total(rule=remarg.GaussHermite(nodes)) - truth) > 1e-3
    ):
        nodes += 2
    return {"truth": truth, "nodes": nodes}


def large(runner):
    for name, design in runner.chosen(DESIGNS):
        # Not in this process, whose peak memory its children would inherit.
        reference = runner.once(_truth, design)
        truth, nodes = reference["truth"], reference["nodes"]
        found = {"remarg": runner.median(_fit_design, design)}
        found["glmm"] = runner.median(peers.fit_glmm, design, nodes)
        if runner.with_r and design.r_peer and peers.r_has(design.r_peer):
            found[design.r_peer] = runner.median(peers.fit_r, design, design.r_peer, nodes)
        row = {"nodes": nodes, "passes": found["remarg"]["passes"]}
        for fitter, result in found.items():
            row |= {f"{fitter} s": result["s"], f"{fitter} GB": result["GB"]}
            row[f"{fitter} error"] = abs(result["log likelihood"] - truth)
            if fitter != "remarg":
                row[f"{fitter} ratio"] = result["s"] / found["remarg"]["s"]
        yield name, row


def _first_and_later(name):
    case = REAL[name]
    marginal, data = remarg.marginalize(case.model, case.effects), case.data()
    first, fit = timed(_fit, marginal, data)
    if name.startswith("PBC"):
        return {"first fit s": first}
    drawn = remarg.simulate(fit, seed=0)
    again, _ = timed(_fit, marginal, data | {key: drawn[key] for key in drawn.keys() & data.keys()})
    remarg.bootstrap(fit, 2, seed=0)
    refit = timed(remarg.bootstrap, fit, 40, seed=1)[0] / 40
    return {"first fit s": first, "new data s": again, "bootstrap refit s": refit}


def small(runner):
    for name, _ in runner.chosen(REAL):
        yield name, runner.median(_first_and_later, name)


def _per_row_and_node(rows):
    design, nodes = Design(rows), 25
    lik = design.marginal(rule=remarg.GaussHermite(nodes)).bind(**design.data())
    params = {"beta": np.full(5, 0.1), "sd": np.array(1.0)}
    evaluate = jax.jit(jax.value_and_grad(lik.total))
    seconds = np.median([timed(evaluate, params)[0] for _ in range(8)][1:])
    return {"ns per row and node": 1e9 * seconds / rows / nodes}


def gradient(runner):
    for rows in (200_000, 200_001):
        yield f"{rows:,} rows", runner.median(_per_row_and_node, rows)


def _bind_and_fit(rows):
    design = Design(rows)
    result = _fit_design(design)
    del result["log likelihood"]
    return result | {"bind s": timed(design.marginal().bind, **design.data())[0]}


def growth(runner):
    for rows in (1_000_000, 10_000_000):
        yield f"{rows:,} rows", runner.median(_bind_and_fit, rows)
