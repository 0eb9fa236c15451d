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
seconds <- system.time({{ fit <- {call}; vcov(fit) }})[["elapsed"]]
cat(seconds, sprintf("%.6f", logLik(fit)))
"""
_CALLS = {
    "lme4": "glmer({formula}, d, {family}, nAGQ = {nodes})",
    "glmmTMB": "glmmTMB({formula}, d, {family})",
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


def fit_r(design, package, nodes):
    call = _CALLS[package].format(formula=design.formula, family=design.family, nodes=nodes)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/data.csv"
        pd.DataFrame(design.columns(design.data())).to_csv(path, index=False)
        script = _R.format(package=package, path=path, call=call)
        output = subprocess.check_output(["Rscript", "-"], input=script, text=True)
    return dict(zip(["s", "log likelihood"], map(float, output.split()[-2:]), strict=True))
