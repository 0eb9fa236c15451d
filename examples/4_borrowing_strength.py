# %% [markdown]
# # 4. Borrowing strength
#
# A subject with few data is poorly estimated from those data alone. A random effect lets the others
# help: it learns how much subjects really differ, and moves each estimate towards the average, the
# further the less that subject's own data say. Both tables are from Agresti's *An Introduction to
# Categorical Data Analysis*.

# %%
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from remarg_models import free_throws, ulcer

import remarg

FIGURES = Path("figures")
FIGURES.mkdir(exist_ok=True)

# %% [markdown]
# ## Free throws
#
# In one week, 20 basketball centers took between 3 and 49 free throws each. Player $i$ scores with
# probability $p_i$, where $\mathrm{logit}\, p_i = \alpha + u_i$ and $u_i \sim N(0, \sigma^2)$: two
# parameters in place of 20.

# %%
fit = remarg.fit_ml(free_throws.likelihood())
print(fit)
players = pd.DataFrame(free_throws.data(), index=fit.likelihood.subjects)
players["proportion"] = players["made"] / players["attempts"]
players = players.join(remarg.predict(fit, "p", draws=4000).drop(columns="se"))
print(f"\n{players.sort_values('proportion').to_string(float_format='{:.3f}'.format)}")

ax = remarg.plot_shrinkage(fit, "p", players["proportion"])
ax.set_xlabel("probability of scoring")
ax.figure.savefig(FIGURES / "4_free_throws.png")

# %% [markdown]
# The sample proportions run from 0.33 to 1, and the estimates only from about 0.66 to 0.80. Towns
# made 1 of 3, which says little, so he moves most of the way to the average. Whiteside's 11 of 21
# is a better record but stronger evidence, and he ends below Towns.
#
# If `sigma` were 0, all players would have one probability, best estimated by pooling their shots.
# The data do not rule that out: the profile interval for `sigma` reaches 0. The Wald interval above
# cannot, because it is made on the log scale.

# %%
print(f"\nPooled proportion: {players['made'].sum() / players['attempts'].sum():.3f}")
print(remarg.profile(fit, "sigma"))

# %% [markdown]
# ## 41 trials of a surgery for ulcers
#
# Each trial compared a new surgery with an old one, and counted adverse events. Trials differ in
# their risk, $u_i$, and may differ in the surgery's effect, $v_i$:
#
# $$\mathrm{logit}\, p = \alpha + u_i + (\beta + v_i)\, \mathrm{new}.$$
#
# We fit one model with a common effect, and one in which $u_i$ and $v_i$ are bivariate normal.


# %%
def model(study, new, n, events=None, varying=True):
    alpha = numpyro.sample("alpha", dist.Normal(0, 5))
    beta = numpyro.sample("beta", dist.Normal(0, 5))
    sigma_u = numpyro.sample("sigma_u", dist.HalfNormal(3))
    studies = numpyro.plate("study", study.max() + 1)
    with studies:
        u = numpyro.sample("u", dist.Normal(0, sigma_u))
    logits = alpha + u[study] + beta * new
    if varying:
        sigma_v = numpyro.sample("sigma_v", dist.HalfNormal(3))
        rho = numpyro.sample("rho", dist.Uniform(-1, 1))
        with studies:  # a bivariate normal, written as u and then v given u
            mean, sd = rho * sigma_v * u / sigma_u, sigma_v * jnp.sqrt(1 - rho**2)
            v = numpyro.sample("v", dist.Normal(mean, sd))
            numpyro.deterministic("log odds ratio", beta + v)
        logits += v[study] * new
    numpyro.sample("events", dist.Binomial(n, logits=logits), obs=events)


data, coords = ulcer.data(), {"study": np.arange(1, 42)}
common = remarg.fit_ml(remarg.marginalize(model, "u", coords=coords).bind(**data, varying=False))
varying = remarg.fit_ml(remarg.marginalize(model, ["u", "v"], coords=coords).bind(**data))
print(f"\nA common effect\n{common}\n\nA varying effect\n{varying}")
print(f"\nDoes the effect vary? {remarg.lr_test(common, varying)}")

# %% [markdown]
# The effect does vary: its standard deviation between trials, 1.52, exceeds its mean, -1.30.
# Allowing for that more than doubles the standard error of `beta`, from 0.118 to 0.277. The
# correlation is negative, so the new surgery gains most in the trials where the old one did worst.
#
# Nine trials have an arm in which nobody or everybody had an event, so their own log odds ratios
# are infinite or undefined; for the picture we add 0.5 to every cell. The model needs no such
# patch. Trial 40, with 0 of 34 against 34 of 34, stays the most extreme, but is pulled in a long
# way. A few trials move away from the average: through the correlation, their risk speaks about
# their effect.

# %%
events, n = data["events"].reshape(-1, 2), data["n"].reshape(-1, 2)
logits = np.log((events + 0.5) / (n - events + 0.5))
trials = remarg.predict(varying, "log odds ratio").drop(columns="se")
trials.insert(0, "own data", logits[:, 0] - logits[:, 1])
empty = ((events == 0) | (events == n)).any(axis=1)
print(f"\nLog odds ratios of the {empty.sum()} trials with an empty cell")
print(trials[empty].to_string(float_format="{:.2f}".format))

ax = remarg.plot_shrinkage(varying, "log odds ratio", trials["own data"])
ax.figure.savefig(FIGURES / "4_ulcer_shrinkage.png")
ax = remarg.plot_effects(varying, "log odds ratio")
ax.axvline(0, color="grey", linewidth=0.8)
ax.figure.savefig(FIGURES / "4_ulcer_effects.png")
