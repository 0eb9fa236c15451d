# %% [markdown]
# # 5. A joint model of a marker and an event
#
# In the Mayo Clinic's trial in primary biliary cirrhosis, 312 patients had their bilirubin measured
# at 1,945 visits, until death or censoring. The marker is noisy and is seen only at visits.
# Patients in whom it rises die sooner, and so stop being measured. Neither outcome can be analysed
# well alone.
#
# A joint model gives patient $i$ a true marker $m_i(t)$, with a level and a slope of their own,
# which drives both the measurements and the hazard of death:
#
# $$m_i(t) = \beta_0 + u_i + (\beta_1 + v_i)\, t, \qquad
#   \log \mathrm{bilirubin} \sim N(m_i(t), \sigma_e^2), \qquad
#   h_i(t) = k\, t^{k - 1} \exp(\gamma_0 + \gamma_1 \mathrm{drug}_i + \alpha\, m_i(t)).$$
#
# The $f(O_i \mid b)$ of lesson 1 is now the product of a patient's measurements' densities and the
# likelihood of their event time, and $b = (u_i, v_i)$. `remarg.EventTime` takes the log hazard as a
# function of time, and integrates it.

# %%
import inspect
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from remarg_models import pbc

import remarg

FIGURES = Path("figures")
FIGURES.mkdir(exist_ok=True)

print(inspect.getsource(pbc.model))

# %% [markdown]
# ## The fit
#
# `alpha` = 1.24 ties the two outcomes together: at any moment, twice the bilirubin means 2.4 times
# the hazard of death. Given the marker, the drug shows no effect. Patients who start high also rise
# faster (`rho` = 0.43).

# %%
fit = remarg.fit_ml(pbc.likelihood())
print(fit)
print("\nHazard ratios")
print(
    fit.derive(
        lambda params: {
            "twice the bilirubin": 2 ** params["alpha"],
            "drug": np.exp(params["gamma1"]),
        }
    )
)

# %% [markdown]
# ## Who is still being measured
#
# The average of the measurements hardly rises over ten years, because the patients with high values
# have died. The model's average is that of everyone who entered, had they all been followed, and it
# rises by 0.185 a year.

# %%
data = pbc.data()
years = np.arange(11.0)
rows = {"patient": np.zeros(len(years), int), "years": years, "log_bili": None}
trend = remarg.predict(fit, "log_bili", rows, population=True, draws=200).set_axis(years)
seen = pd.Series(data["log_bili"]).groupby(data["years"].round()).agg(["size", "mean"])
trend = seen.set_axis(["visits", "their mean"], axis=1).join(trend, how="inner")
print(f"\nLog bilirubin by year\n{trend.to_string(float_format='{:.2f}'.format)}")

figure, ax = plt.subplots(figsize=(6.8, 4.2), layout="constrained")
ax.plot(data["years"], data["log_bili"], ".", color="lightgrey", markersize=3, label="visits")
ax.plot(years, trend["their mean"], "o-", color="C1", label="mean of the visits")
ax.plot(years, trend["estimate"], color="C0", label="population average under the model")
ax.fill_between(years, trend["lower"], trend["upper"], color="C0", alpha=0.25, zorder=2)
ax.set(xlabel="years since entry", ylabel="log bilirubin", xlim=(-0.2, 10.4))
figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize="small")
figure.savefig(FIGURES / "5_trend.png")

# %% [markdown]
# ## Dynamic prediction
#
# A patient is alive today, with the measurements so far. What are their chances from here on? We
# replay two patients' records as they stood after 1, 3 and 5 years. Each of these six histories is
# a new subject whose time of death is censored at that day. Its effects are conditioned on that
# history alone, and the bands hold the uncertainty of both the effects and the parameters.

# %%
PATIENTS, LANDMARKS, AHEAD = [4, 25], [1.0, 3.0, 5.0], 5.0
cases = pd.MultiIndex.from_product([PATIENTS, LANDMARKS], names=["patient", "today"])
code = fit.likelihood.subjects.get_indexer(cases.get_level_values("patient"))
today = cases.get_level_values("today").to_numpy()
case, visit = np.nonzero((data["patient"] == code[:, None]) & (data["years"] <= today[:, None]))
history = {
    "patient": case,
    "years": data["years"][visit],
    "log_bili": data["log_bili"][visit],
    "drug": data["drug"][code],
    "time": today,
    "death": np.zeros(len(cases), int),
}
times = np.linspace(0, 10, 41)
survival = remarg.predict(fit, "time", history=history, times=times)
rows = {"patient": np.repeat(np.arange(len(cases)), len(times)), "log_bili": None}
rows["years"] = np.tile(times, len(cases))
marker = remarg.predict(fit, "log_bili", rows, history=history).set_axis(survival.index)

table = survival.loc[list(enumerate(today + AHEAD))].set_axis(cases).drop(columns="se")
print(f"\nProbability of living {AHEAD:g} more years")
print(table.to_string(float_format="{:.2f}".format, sparsify=False))
for patient, i in zip(PATIENTS, code[:: len(LANDMARKS)], strict=True):
    outcome = "died" if data["death"][i] else "was last seen alive"
    print(f"Patient {patient} {outcome} at {data['time'][i]:.1f} years.")

# %% [markdown]
# Patient 4's bilirubin triples in five years, and with each update the chance of five more falls:
# 0.72, 0.51, 0.33. Patient 25's stays low, so that chance rises a little and its band narrows. The
# bands are wide while two visits are all that is known of a slope.
#
# Both patients were among the 312 that gave the parameters, so this illustrates the method and does
# not validate it.

# %%
figure, grid = plt.subplots(2, 3, figsize=(11, 6), sharex=True, sharey=True, layout="constrained")
for i, ((patient, now), ax) in enumerate(zip(cases, grid.flat, strict=True)):
    right = ax.twinx()
    for side, curve, colour in (
        (ax, marker.loc[i].loc[:now], "C0"),
        (right, survival.loc[i].loc[now:], "C3"),
    ):
        side.plot(curve["estimate"], color=colour)
        side.fill_between(curve.index, curve["lower"], curve["upper"], color=colour, alpha=0.2)
    ax.plot(history["years"][case == i], history["log_bili"][case == i], "o", color="C0")
    ax.axvline(now, color="grey", linestyle=":")
    ax.set(title=f"patient {patient}, at year {now:g}", xlabel="years since entry")
    ax.set_ylabel("log bilirubin", color="C0")
    right.set_ylabel("probability of being alive", color="C3")
    right.set_ylim(0, 1.02)
    ax.label_outer()
    right.yaxis.set_visible(now == LANDMARKS[-1])
figure.savefig(FIGURES / "5_dynamic_prediction.png")
