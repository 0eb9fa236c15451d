# %% [markdown]
# # 2. What plugging in costs
#
# Lesson 1 showed that the likelihoods differ. Here we maximise each of them on simulated data,
# where the truth is known. There are 150 subjects with four binary outcomes each, two of them
# treated:
#
# $$\mathrm{logit}\, P(y = 1) = \alpha + \beta x + u_i, \qquad u_i \sim N(0, \sigma^2).$$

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


def model(subject, x, y=None):
    alpha = numpyro.sample("alpha", dist.Normal(0, 5))
    beta = numpyro.sample("beta", dist.Normal(0, 5))
    sigma = numpyro.sample("sigma", dist.HalfNormal(5))
    with numpyro.plate("subject", subject.max() + 1):
        u = numpyro.sample("u", dist.Normal(0, sigma))
    numpyro.sample("y", dist.Bernoulli(logits=alpha + beta * x + u[subject]), obs=y)


ALPHA, BETA, SIGMAS, REPLICATES = -0.5, 1.0, [0.5, 1.0, 2.0, 3.0], 30
subject, x = np.repeat(np.arange(150), 4), np.tile([0, 1], 300)
marginal = remarg.marginalize(model, "u")
design = marginal.bind(subject, x, y=np.zeros_like(x))  # simulation takes only the shape of y

# %% [markdown]
# ## One simulated data set
#
# - `marginal` integrates the effects out.
# - `plug_in` sets them all to zero. That is ordinary logistic regression, and has no `sigma`.
# - `complete` treats them as more parameters, and has no maximum: with every effect at zero, their
#   density grows without bound as `sigma` shrinks.
# - `known_effects` is the complete-data likelihood at the true effects. Only a simulation can have
#   it, and it shows what not seeing them costs: the standard error of `sigma` more than doubles.

# %%
drawn = remarg.simulate(design, {"alpha": ALPHA, "beta": BETA, "sigma": 2.0}, seed=0)
lik = marginal.bind(subject, x, y=drawn["y"])
print(f"One simulated data set, with alpha = {ALPHA}, beta = {BETA} and sigma = 2")
print(remarg.compare_fits(lik, effects={"u": drawn["u"]}))

# %% [markdown]
# ## Many simulated data sets
#
# For each `sigma`, we record every estimate of `beta` and whether its 95% interval holds the truth.
# New data of the same shape compile nothing, so the 360 fits are quick.

# %%
records = []
for seed, sigma in enumerate(SIGMAS):
    truth = {"alpha": ALPHA, "beta": BETA, "sigma": sigma}
    drawn = remarg.simulate(design, truth, seed=seed, draws=REPLICATES)
    for y, u in zip(drawn["y"], drawn["u"], strict=True):
        lik = marginal.bind(subject, x, y=y)
        fits = {
            "marginal": remarg.fit_ml(lik),
            "plug_in": remarg.fit_variant(lik, "plug_in"),
            "known_effects": remarg.fit_variant(lik, "complete", effects={"u": u}),
        }
        for name, fit in fits.items():
            beta = fit.summary().loc["beta"]
            covered = beta["lower"] < BETA < beta["upper"]
            records.append((name, sigma, beta["estimate"] - BETA, covered))

runs = pd.DataFrame(records, columns=["likelihood", "sigma", "error", "covered"])
results = runs.groupby(["likelihood", "sigma"], sort=False).agg(
    bias=("error", "mean"), bias_se=("error", "sem"), coverage=("covered", "mean")
)
results = results.loc[list(fits)]
print(f"\nEstimates of beta = {BETA} in {REPLICATES} simulated data sets for each sigma")
print(results.to_string(float_format="{:.3f}".format, sparsify=False))

# %% [markdown]
# The marginal fit stays close to unbiased, and its intervals cover about as often as they claim;
# with 30 replicates, a coverage of 95% is measured to about 4 points either way. Its small bias
# at `sigma` = 0.5 and low coverage at 3 are the luck of these data sets: the fit that knows the
# effects has them too.
#
# The plug-in estimate shrinks towards zero as `sigma` grows. At `sigma` = 3 half of the effect is
# gone, and few of its intervals hold the truth. More data would only narrow them about the wrong
# value. That value has a meaning of its own, the population-averaged effect of lesson 3, which is
# close to $\beta / \sqrt{1 + 0.346 \sigma^2}$.

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
for name, rows in results.groupby("likelihood", sort=False):
    left.errorbar(SIGMAS, rows["bias"], 2 * rows["bias_se"], marker="o", capsize=3, label=name)
    right.plot(SIGMAS, rows["coverage"], marker="o")
grid = np.linspace(min(SIGMAS), max(SIGMAS))
attenuated = BETA / np.sqrt(1 + 0.346 * grid**2)
left.plot(grid, attenuated - BETA, ":", color="black", label="population-averaged effect")
left.axhline(0, color="grey", linewidth=0.8)
right.axhline(0.95, color="grey", linewidth=0.8)
left.set(xlabel="sigma", ylabel="bias of beta, ± 2 simulation SEs")
right.set(xlabel="sigma", ylabel="coverage of 95% intervals", ylim=(0, 1.03))
figure.legend(loc="outside lower center", ncols=4, frameon=False)
figure.savefig(FIGURES / "2_bias_and_coverage.png")
