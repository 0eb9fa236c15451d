# %% [markdown]
# # 3. Conditional and marginal models
#
# A coefficient of a mixed model (GLMM) is *conditional*: it compares a subject with itself, or with
# another that has the same effect. A coefficient of a *marginal* model, usually fitted by
# generalised estimating equations (GEE), compares averages over the population. Under a logit link
# these differ, and the more so the more the subjects vary.
#
# A GLMM implies population averages, so it can answer both questions. We fit three tables from
# Agresti's *An Introduction to Categorical Data Analysis* in three ways: as a GLMM, as the marginal
# model that the GLMM implies, and by GEE with sandwich standard errors.
#
# GEE comes from statsmodels: `pip install ".[examples]"`.

# %%
from pathlib import Path

import numpy as np
import numpyro
import pandas as pd
import statsmodels.api as sm
from remarg_models import abortion, environment, insomnia, insomnia_transitional

import remarg

FIGURES = Path("figures")
FIGURES.mkdir(exist_ok=True)


def expand(design, y, counts):
    """Return the outcomes, design and person of every row, with each pattern once per person."""
    rows = np.repeat(np.arange(len(y)).reshape(len(counts), -1), counts, axis=0)
    person = np.repeat(np.arange(len(rows)), rows.shape[1])
    return y[rows.ravel()], design.iloc[rows.ravel()].reset_index(drop=True), person


def three_ways(title, fit, design, gee, sign=1):
    """Print the coefficients of a design: conditional, averaged over the effect, and by GEE."""
    tables = {
        "GLMM": fit.summary(),
        "its average": remarg.average_coefficients(fit, "y", design, "logit"),
        "GEE": pd.DataFrame({"estimate": sign * gee.params, "se": gee.bse}),
    }
    chosen = {name: t.loc[design.columns, ["estimate", "se"]] for name, t in tables.items()}
    print(f"\n{title}: sigma = {fit.params['sigma']:.2f}")
    print(pd.concat(chosen, axis=1).to_string(float_format="{:.3f}".format))


# %% [markdown]
# ## Matched pairs: the environment
#
# For one person, the odds of accepting higher taxes are exp(0.210) = 1.23 times the odds of
# accepting a lower standard of living. In the population the log odds ratio is half of that, 0.104,
# and the GLMM's own average agrees with GEE. The standard error halves too, so the evidence is the
# same: z is 1.6 either way.

# %%
data = environment.data()
design = pd.DataFrame({"alpha": 1.0, "beta": data["taxes"]})
gee = sm.GEE(*expand(design, data["y"], environment.COUNTS), family=sm.families.Binomial()).fit()
fit = remarg.fit_ml(environment.likelihood())
three_ways("Environment", fit, design, gee)

# %% [markdown]
# To see why, pretend that `taxes` could take any value. Every person's curve would be as steep as
# that of a person with an effect of zero (dashed), but would rise in a different place. The average
# of such curves is flatter. The grey lines are the averages within each pattern of answers.

# %%
ax = remarg.plot_curves(fit, "y", {"taxes": np.linspace(-25, 40, 21)})
ax.set(xlabel="taxes, extended far beyond its values of 0 and 1", ylabel="probability of yes")
ax.figure.savefig(FIGURES / "3_curves.png")

# %% [markdown]
# ## Repeated responses: abortion
#
# People were asked whether abortion should be legal for a family that cannot afford a child
# (`beta1`), for a woman who does not want to marry (`beta2`), and for any reason (the baseline).
# Most gave the same answer three times, so `sigma` is 8.7, and the conditional effects of the
# situations are more than five times the marginal ones. Neither model finds a difference between
# women and men (`gamma`).

# %%
data = abortion.data()
columns = {"beta1": data["situation"] == 0, "beta2": data["situation"] == 1}
design = pd.DataFrame({"alpha": 1, **columns, "gamma": data["female"]}).astype(float)
gee = sm.GEE(
    *expand(design, data["y"], abortion.COUNTS),
    family=sm.families.Binomial(),
    cov_struct=sm.cov_struct.Exchangeable(),
).fit()
three_ways("Abortion", remarg.fit_ml(abortion.likelihood()), design, gee)
print(f"Working correlation: {gee.cov_struct.dep_params:.3f}")

# %% [markdown]
# ## An ordinal outcome: insomnia
#
# Patients on a drug or a placebo reported their time to fall asleep, in four classes, before and
# after two weeks. The model is for $\mathrm{logit}\, P(y \le j)$, so a positive coefficient means
# falling asleep sooner. The arms start alike (`beta1`), as randomisation should make them. The
# placebo arm improves (`beta2`), and the drug arm improves more (`beta3`). With `sigma` = 1.90,
# those two effects are about half as large again in the GLMM as in the population.

# %%
data = insomnia.data()
active, followup = data["active"], data["followup"]
design = pd.DataFrame({"beta1": active, "beta2": followup, "beta3": active * followup})
gee = sm.OrdinalGEE(
    *expand(design, data["y"], insomnia.COUNTS), cov_struct=sm.cov_struct.Independence()
).fit()
fit = remarg.fit_ml(insomnia.likelihood())
three_ways("Insomnia", fit, design, gee, sign=-1)  # statsmodels models P(y > j)

# %% [markdown]
# statsmodels treats a response's three indicators $y > j$ as independent. Agresti's GEE treats them
# as one multinomial, which gives slightly different numbers: 0.034, 1.038 and 0.708. It is the same
# as fitting the model with its effects fixed at zero, with standard errors clustered by patient.

# %%
fixed = numpyro.handlers.block(
    numpyro.handlers.substitute(
        insomnia.model, {"u": np.zeros(len(insomnia.COUNTS)), "sigma": 1.0}
    ),
    hide=["u", "sigma"],
)
clustered = remarg.marginalize(fixed, [], counts=insomnia.COUNTS, subjects={"y": data["patient"]})
print("\nInsomnia, by multinomial GEE")
print(remarg.fit_ml(clustered.bind(**data), robust=True).summary())

# %% [markdown]
# ## A transitional model
#
# A third way to handle two responses is to make the first a covariate of the second, scored as 10,
# 25, 45 or 75 minutes. No random effect is left. Among patients with the same baseline, the drug
# multiplies the odds of falling asleep by any given time by exp(0.885) = 2.4.
#
# The published standard error, 0.246, is from the expected information, which gives 0.2456. remarg
# uses the observed information, which gives 0.2465.

# %%
fit = remarg.fit_ml(insomnia_transitional.likelihood())
print("\nInsomnia, given the baseline")
print(fit.summary())
print(fit.derive(lambda params: {"odds ratio": np.exp(params["beta1"])}))

# %% [markdown]
# ## Which to report
#
# - What would change for this person? That is conditional, and needs the GLMM.
# - What would change in the population? That is marginal. GEE answers it with fewer assumptions;
#   the GLMM answers it too, and also gives a likelihood and each subject's own prediction.
