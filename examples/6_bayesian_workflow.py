# %% [markdown]
# # 6. A Bayesian workflow in arviz
#
# We return to the free throws of lesson 4, now with priors and with one row for each shot. We keep
# only the first eight players: the fewer the subjects, the less is known of `sigma`, the harder the
# sampling, and the more a posterior has to offer over a standard error.

# %%
from pathlib import Path

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import MCMC, NUTS
from remarg_models import free_throws

import remarg

FIGURES = Path("figures")
FIGURES.mkdir(exist_ok=True)


def model(player, y=None):
    alpha = numpyro.sample("alpha", dist.Normal(0, 2))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    with numpyro.plate("player", player.max() + 1):
        u = numpyro.sample("u", dist.Normal(0, sigma))
    numpyro.sample("y", dist.Bernoulli(logits=alpha + u[player]), obs=y)


names = list(free_throws.SHOTS)[:8]
made, attempts = np.array([free_throws.SHOTS[name] for name in names]).T
player = np.repeat(np.arange(len(made)), attempts)
y = np.concatenate([np.arange(n) < k for k, n in zip(made, attempts, strict=True)]).astype(int)

# %% [markdown]
# ## A model that diverges
#
# When `sigma` is small, all the effects must be small too, so the posterior narrows to a funnel. No
# one step size suits both its mouth and its neck. NUTS reports divergences, and seldom
# enters the neck, which is the part that says whether the players differ at all.

# %%
mcmc = MCMC(
    NUTS(model),
    num_warmup=500,
    num_samples=2000,
    num_chains=4,
    chain_method="vectorized",
    progress_bar=False,
)
mcmc.run(jax.random.key(0), player, y)
sampled = az.from_numpyro(mcmc, log_likelihood=False)

# %% [markdown]
# ## The line that cures it
#
# With `u` integrated out, two parameters are left and there is no funnel. Stock NUTS would take the
# new model as it is; `remarg.nuts` also draws the effects afterwards and fills in arviz's groups.

# %%
marginal = remarg.marginalize(model, "u", coords={"player": names})
lik = marginal.bind(player, y)
integrated = remarg.nuts(lik, seed=0, predictive="new", rows=True)

# %% [markdown]
# ## Diagnostics
#
# Look for no divergences, an R-hat below 1.01, and effective sample sizes of some hundreds at
# least. Here only the divergences give the first run away, yet its answer is wrong: it finds much
# less than the tenth of the posterior that has `sigma` below 0.1.

# %%
runs, rows = {"effects sampled": sampled, "effects integrated": integrated}, {}
figure, panels = plt.subplots(1, 2, figsize=(9, 4), sharex=True, sharey=True, layout="constrained")
for (name, idata), ax in zip(runs.items(), panels, strict=True):
    sigma = idata.posterior["sigma"].to_numpy()
    diverging = idata.sample_stats["diverging"].to_numpy()
    rows[name] = {
        "draws": sigma.size,
        "divergences": diverging.sum(),
        "r_hat": az.rhat(sigma),
        "ess_bulk": az.ess(sigma),
        "P(sigma < 0.1)": np.mean(sigma < 0.1),
    }
    first = idata.posterior["u"].to_numpy()[..., 0]
    ax.plot(first.ravel(), sigma.ravel(), ".", markersize=2, alpha=0.5)
    ax.plot(first[diverging], sigma[diverging], "x", color="C3", label="divergence")
    ax.set(title=name, xlabel=f"u[{names[0]}]", ylabel="sigma", yscale="log")
panels[0].legend(loc="lower right")
figure.savefig(FIGURES / "6_funnel.png")
print("Diagnostics for sigma")
print(pd.DataFrame(rows).T.astype(float).to_string(float_format="{:.4g}".format))
print(f"\n{az.summary(integrated, var_names=['alpha', 'sigma']).to_string()}")

az.plot_trace(integrated, var_names=["alpha", "sigma"])
plt.tight_layout()
plt.savefig(FIGURES / "6_trace.png")
az.plot_energy(integrated)
plt.xlabel("energy, centred")
plt.savefig(FIGURES / "6_energy.png")

# %% [markdown]
# ## A predictive check
#
# The effect is there to explain differences between players, so check those: Pearson's statistic
# measures how far the players' records are from one common rate. We compare it with its values for
# eight new players who take the same numbers of shots, under this model and under one with no
# effect.
#
# The observed value is ordinary under the first model, and high but credible under the second.
#
# `subjects` tells remarg whose shots are whose in the second model, since no effect does.


# %%
def pooled_model(player, y=None):
    alpha = numpyro.sample("alpha", dist.Normal(0, 2))
    numpyro.sample("y", dist.Bernoulli(logits=alpha).expand([len(player)]), obs=y)


def pearson(y):
    scored = y @ (player[:, None] == np.arange(len(attempts)))
    rate = y.mean(axis=-1, keepdims=True)
    return np.sum((scored - attempts * rate) ** 2 / (attempts * rate * (1 - rate)), axis=-1)


no_effect = remarg.marginalize(pooled_model, [], subjects={"y": player}, coords={"subject": names})
pooled = remarg.nuts(no_effect.bind(player, y), seed=0, predictive="new", rows=True)
models = {"random effect": integrated, "no effect": pooled}

print(f"\nPearson's statistic is {pearson(y):.1f}. The chance of a larger one:")
figure, ax = plt.subplots(figsize=(6.8, 4), layout="constrained")
for name, idata in models.items():
    replicated = pearson(idata.posterior_predictive["y"].to_numpy()).ravel()
    print(f"{name:>15} {np.mean(replicated >= pearson(y)):.2f}")
    ax.hist(replicated, np.arange(0, 46), density=True, alpha=0.5, label=name)
ax.axvline(pearson(y), color="black", label="observed")
ax.set(xlabel="Pearson's statistic", ylabel="posterior predictive density")
ax.legend()
figure.savefig(FIGURES / "6_predictive_check.png")

# %% [markdown]
# ## Leave out a player, or a shot?
#
# These ask different things. Leaving out a *shot* asks how well we predict another shot by a player
# whom we have watched; it uses the row's likelihood given the effect, `y`. Leaving out a *player*
# asks how well we predict a newcomer's whole record; it needs the effect integrated out,
# `marginal`. Compare models within one kind, never across them.

# %%
for unit, variable in (("player", "marginal"), ("shot", "y")):
    table = az.compare(models, var_name=variable, round_to="none")
    print(f"\nLeave one {unit} out")
    print(table[["elpd", "p", "elpd_diff", "dse"]].to_string(float_format="{:.1f}".format))

# %% [markdown]
# ## Is the random effect needed?
#
# These data cannot say. By either kind of LOO the two models differ by less than the standard error
# of the difference, `dse`, and the likelihood-ratio test does not reject `sigma` = 0. That value is
# on the edge of what `sigma` can be, which halves the usual p-value; `lr_test` allows for it.
#
# This is not evidence that the players are alike: the posterior also allows a `sigma` of 1. Keeping
# the effect carries that doubt into the predictions, and with `u` integrated out it costs no
# divergences.

# %%
test = remarg.lr_test(remarg.fit_ml(no_effect.bind(player, y)), remarg.fit_ml(lik))
print(f"\nIs sigma zero? {test}")
