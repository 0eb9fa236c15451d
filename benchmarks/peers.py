"""The specialised fitters, each timed from data in memory to estimates with standard errors."""

import shutil
import subprocess
import tempfile
from functools import cache

import glmm
import pandas as pd

from benchmarks.fresh import timed

_R = """
suppressMessages(library({package}))
d <- read.csv("{path}")
for (factor in intersect(c("g", "h"), names(d))) d[[factor]] <- as.factor(d[[factor]])
seconds <- system.time({{ fit <- {call} }})[["elapsed"]]
cat(seconds, sprintf("%.6f", logLik(fit)))
"""
_CALLS = {
    "lme4": "glmer({formula}, d, {family}, nAGQ = {nodes}); vcov(fit)",
    "glmmTMB": "glmmTMB({formula}, d, {family}); vcov(fit)",
}


def fit_glmm(design, nodes):
    columns = design.columns(design.data())
    options = {"reml": False, "satterthwaite": False} if design.family == "gaussian" else {}
    seconds, fit = timed(
        glmm.fit, columns, design.formula, design.family, nagq=nodes, anova_test="Wald", **options
    )
    return {"s": seconds, "log likelihood": fit.loglik}


@cache
def r_has(package):
    command = ["Rscript", "-e", f"library({package})"]
    return shutil.which("Rscript") and not subprocess.run(command, capture_output=True).returncode


def timed_r(package, call, table):
    """Time a call that fits the data frame `d`."""
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(path := f"{folder}/data.csv", index=False)
        script = _R.format(package=package, path=path, call=call)
        output = subprocess.check_output(["Rscript", "-"], input=script, text=True)
    return dict(zip(["s", "log likelihood"], map(float, output.split()[-2:]), strict=True))


def fit_r(design, package, nodes):
    call = _CALLS[package].format(formula=design.formula, family=design.family, nodes=nodes)
    return timed_r(package, call, pd.DataFrame(design.columns(design.data())))
