# %% [markdown]
# # 7. A trial, from raw tables to the paper
#
# A simulated trial compares a drug with a placebo at three sites. Each patient is due at five
# visits, and at each is in remission or not. The data come as they would from a study database: a
# table of patients and a table of visits, with string ids, text for factors, rows in no order, and
# gaps.
#
# Patients who are not in remission are likelier to drop out, and any visit may be missed.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import remarg

FIGURES = Path("figures")
FIGURES.mkdir(exist_ok=True)
WEEKS = [0, 3, 6, 9, 12]
TRUTH = {
    "intercept": -1.5,
    "week": 0.08,
    "week:drug": 0.12,
    "age": -0.3,
    "site:North": 0.5,
    "site:South": -0.4,
    "sigma": 1.8,
}


def simulate_database(size=400):
    # numpy freezes the streams of RandomState, so the trial is the same in every version.
    random = np.random.RandomState(7)
    patients = pd.DataFrame({"id": [f"P{n}" for n in 1000 + random.permutation(size)]})
    patients["arm"] = random.permutation(np.tile(["placebo", "drug"], size // 2))
    patients["site"] = random.choice(["East", "North", "South"], size)
    patients["age"] = random.randint(30, 76, size)
    level = TRUTH["intercept"] + TRUTH["age"] * (patients["age"] - 50) / 10
    level += [TRUTH.get(f"site:{site}", 0) for site in patients["site"]]
    level += random.normal(0, TRUTH["sigma"], size)
    slope = TRUTH["week"] + TRUTH["week:drug"] * (patients["arm"] == "drug")
    staying, visits = np.ones(size, bool), []
    for week in WEEKS:
        well = random.logistic(size=size) < level + slope * week
        came = random.rand(size) > 0.08 * (week > 0)
        remission = np.where(came, np.where(well, "yes", "no"), None)
        table = pd.DataFrame({"id": patients["id"], "week": week, "remission": remission})
        visits.append(table[staying])
        staying = staying & (well | ~came | (random.rand(size) > 0.2))
    return patients, pd.concat(visits).sample(frac=1, random_state=random, ignore_index=True)


patients, visits = simulate_database()
print(f"Simulated patients\n{patients.head(3)}\n\nSimulated visits\n{visits.head(3)}")

# %% [markdown]
# ## From tables to arrays
#
# A missed visit is simply a row that is not there. The likelihood stays valid as long as missing a
# visit depends only on what was observed, as it does here. Each visit needs its patient's row
# number, and the factor needs indicator columns.

# %%
visits = visits.dropna(subset="remission")
baseline = pd.get_dummies(patients["site"], prefix="site", prefix_sep=":", drop_first=True)
baseline.insert(0, "age", (patients["age"] - 50) / 10)
data = {
    "patient": pd.Index(patients["id"]).get_indexer(visits["id"]),
    "week": visits["week"].to_numpy(float),
    "y": (visits["remission"] == "yes").to_numpy(int),
    "drug": (patients["arm"] == "drug").to_numpy(int),
    "baseline": baseline.to_numpy(float),
}
seen = visits.merge(patients, on="id").assign(y=lambda table: table["remission"] == "yes")
observed = seen.pivot_table("y", "week", "arm", ["size", "mean"])
print(f"\nPatients seen, and the share in remission\n{observed.round(2)}")

# %% [markdown]
# ## The model
#
# The arms are randomised, so they start alike, and the drug acts on the slope. `patient`, `week`
# and `y` have an entry per visit; `drug` and `baseline` have one per patient.


# %%
def model(patient, week, drug, baseline, y=None):
    intercept = numpyro.sample("intercept", dist.Normal(0, 5))
    per_week = numpyro.sample("week", dist.Normal(0, 1))
    extra = numpyro.sample("week:drug", dist.Normal(0, 1))
    with numpyro.plate("covariate", baseline.shape[1]):
        beta = numpyro.sample("beta", dist.Normal(0, 2))
    sigma = numpyro.sample("sigma", dist.HalfNormal(3))
    with numpyro.plate("patient", len(drug)):
        u = numpyro.sample("u", dist.Normal(0, sigma))
    level, slope = intercept + baseline @ beta + u, per_week + extra * drug
    numpyro.sample("y", dist.Bernoulli(logits=level[patient] + slope[patient] * week), obs=y)


coords = {"patient": patients["id"], "covariate": baseline.columns}
fit = remarg.fit_ml(remarg.marginalize(model, "u", coords=coords).bind(**data))
print(f"\n{fit.summary().assign(truth=list(TRUTH.values())).round(3)}")

# %% [markdown]
# ## The paper's table
#
# Odds ratios with their intervals. They are conditional: each compares patients with the same `u`.

# %%
TERMS = {
    "week": ("12 weeks on placebo", 12),
    "week:drug": ("Drug against placebo at week 12", 12),
    "beta[age]": ("Age, per 10 years", 1),
    "beta[site:North]": ("North against East", 1),
    "beta[site:South]": ("South against East", 1),
}
print("\nOdds ratios of remission (95% CI)")
for term, (label, units) in TERMS.items():
    ratio, lower, upper = np.exp(units * fit.summary().loc[term, ["estimate", "lower", "upper"]])
    print(f"{label:<32} {ratio:.2f} ({lower:.2f} to {upper:.2f})")
sigma, lower, upper = remarg.profile(fit, "sigma").loc["sigma", ["estimate", "lower", "upper"]]
print(f"{'SD between patients, logit scale':<32} {sigma:.2f} ({lower:.2f} to {upper:.2f})")

# %% [markdown]
# ## The population-averaged treatment effect
#
# What share would be in remission at week 12 if everyone took the drug, and if nobody did? Average
# over the effect, and over all randomised patients, not just those who stayed.
#
# The shares are 65% and 42%, a difference of 24 points; the simulation's true values are 64% and
# 42%. Among the patients still seen they are 71% and 50%, too high in both arms, because those who
# did badly left. The population's odds ratio, 2.6, is smaller than the conditional 4.5, for the
# reason given in lesson 3.

# %%
everyone = {"patient": np.arange(len(patients)), "week": np.full(len(patients), 12.0), "y": None}
treated, control = everyone | {"drug": 1}, everyone | {"drug": 0}
for scale in ("difference", "odds_ratio"):
    print(f"\n{remarg.contrast(fit, 'y', treated, control, scale=scale)}")

truth = {name: TRUTH[name] for name in ("intercept", "week", "week:drug", "sigma")}
truth["beta"] = np.array([TRUTH[name] for name in baseline.columns])
true = remarg.contrast(fit.likelihood, "y", treated, control, params=truth)["estimate"]
print(f"\nAt the simulation's true parameters\n{true.round(4).to_string()}")

# %%
figure, panels = plt.subplots(1, 2, figsize=(10, 4.4), sharey=True, layout="constrained")
for drug, (arm, ax) in enumerate(zip(["placebo", "drug"], panels, strict=True)):
    ax.plot(observed["mean"][arm], "o", color="black", zorder=3, label="share among those seen")
    remarg.plot_curves(fit, "y", {"week": WEEKS}, everyone | {"drug": drug}, ax=ax)
    ax.set(title=f"everyone on {arm}", ylabel="probability of remission", xticks=WEEKS)
figure.savefig(FIGURES / "7_curves.png")
