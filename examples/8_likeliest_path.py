# %% [markdown]
# # 8. Summing over paths, or taking the likeliest
#
# A patient is in remission or in a flare, and stays so from one week to the next with probability
# `stay`. We see only a noisy marker:
#
# $$y_t \sim N(\text{shift} \cdot z_t, 1), \qquad P(z_t = z_{t-1}) = \text{stay}.$$
#
# It is tempting to decode each patient's likeliest path, and then to treat it as data. The marginal
# likelihood sums over all paths instead. Here the truth is known, so the two can be compared.

# %%
from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.contrib.control_flow import scan

import remarg

FIGURES = Path("figures")
FIGURES.mkdir(exist_ok=True)
WEEKS, PATIENTS, STAY = 30, 200, 0.8


def model(y):
    stay = numpyro.sample("stay", dist.Uniform(0, 1))
    shift = numpyro.sample("shift", dist.HalfNormal(3))

    def week(chance, marker):
        with numpyro.plate("patient", PATIENTS):
            flare = numpyro.sample("flare", dist.Bernoulli(chance))
            numpyro.sample("y", dist.Normal(shift * flare, 1), obs=marker)
        return jnp.where(flare, stay, 1 - stay), None

    scan(week, jnp.full(PATIENTS, 0.5), y)


marginal = remarg.marginalize(model, "flare", dims={"flare": ["week"]})
design = marginal.bind(np.zeros((WEEKS, PATIENTS)))  # simulation takes only the shape of y

# %% [markdown]
# ## Two estimates
#
# For each size of the shift, we fit the marginal likelihood. Then we decode the paths at the *true*
# parameters, which is the best case for decoding, and maximise the complete-data likelihood there.

# %%
rows, fits = {}, {}
for seed, shift in enumerate([1.0, 2.0, 4.0]):
    truth = {"stay": STAY, "shift": shift}
    drawn = remarg.simulate(design, truth, seed=seed)
    lik = marginal.bind(drawn["y"])
    path = lik.effects(truth)["flare"].mode
    fits[shift] = remarg.fit_ml(lik)
    decoded = remarg.fit_variant(lik, "complete", effects={"flare": path})
    rows[f"shift {shift:g}"] = {
        "marginal": fits[shift].params["stay"],
        "se": fits[shift].se["stay"],
        "likeliest path": decoded.params["stay"],
        "its se": decoded.se["stay"],
        "weeks decoded right": np.mean(path == drawn["flare"]),
    }
print(f"Estimates of stay = {STAY}")
print(pd.DataFrame(rows).T.to_string(float_format="{:.3f}".format))

# %% [markdown]
# The marginal estimates are within two standard errors of the truth. The likeliest path leaves out
# the short episodes that the marker cannot prove, so it makes the disease look more persistent than
# it is. Its standard error is also too small, since it counts a guess as an observation. The two
# agree only when the shift is so large that the states are all but observed.
#
# The picture shows what is lost: the path makes a certainty of weeks that could be either.

# %%
ax = remarg.plot_states(fits[1.0], 0)
ax.figure.savefig(FIGURES / "8_one_patient.png")
plt.close(ax.figure)
