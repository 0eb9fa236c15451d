# %% [markdown]
# # Quickstart
#
# The General Social Survey asked 1,144 people two questions: to help the environment, would you
# pay higher taxes, and would you accept a lower standard of living? A person's two answers are
# alike, so the model gives each person an effect `u`. It is plain numpyro.

# %%
import arviz as az
import numpy as np
import numpyro
import numpyro.distributions as dist

import remarg


def model(person, taxes, y=None):
    alpha = numpyro.sample("alpha", dist.Normal(0, 5))
    beta = numpyro.sample("beta", dist.Normal(0, 5))
    sigma = numpyro.sample("sigma", dist.HalfNormal(5))
    with numpyro.plate("person", person.max() + 1):
        u = numpyro.sample("u", dist.Normal(0, sigma))
    numpyro.sample("y", dist.Bernoulli(logits=alpha + beta * taxes + u[person]), obs=y)


# Two rows for each of the four ways to answer, and how many people answered that way.
patterns, counts = ["yes/yes", "yes/no", "no/yes", "no/no"], [227, 132, 107, 678]
person = np.array([0, 0, 1, 1, 2, 2, 3, 3])
taxes = np.array([1, 0, 1, 0, 1, 0, 1, 0])
y = np.array([1, 1, 1, 0, 0, 1, 0, 0])

# %% [markdown]
# ## Maximum likelihood
#
# Name the effect to integrate out, bind the data, and fit.

# %%
marginal = remarg.marginalize(model, "u", counts=counts, coords={"person": patterns})
lik = marginal.bind(person, taxes, y=y)
fit = remarg.fit_ml(lik)
print(fit)

# %% [markdown]
# ## The likelihoods side by side
#
# Only `marginal` is the probability of the answers. The others put one value in place of `u`, take
# the log before the integral, or give everyone the same `u`.

# %%
print("\nLog likelihoods, per person and in total")
print(lik.compare(fit.params))

# %% [markdown]
# ## The posterior
#
# NUTS samples three parameters and no effects; those are drawn afterwards. The log likelihood has
# one entry per person, so LOO leaves out a person, with both answers.

# %%
idata = remarg.nuts(lik, seed=0)
print("\nPosterior")
print(az.summary(idata, var_names=["alpha", "beta", "sigma"]).to_string())
print("\nLeave one person out")
print(az.loo(idata))
