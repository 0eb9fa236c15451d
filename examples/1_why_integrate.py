# %% [markdown]
# # 1. Why integrate
#
# Subject $i$ has data $O_i$ and an effect $b_i$ that nobody saw. The model gives $f(O_i \mid b)$,
# the likelihood if the effect were $b$, and $g(b)$, how effects vary. The likelihood of what was
# seen averages the first over the second:
#
# $$L_i = \int f(O_i \mid b)\, g(b)\, db.$$
#
# Several other numbers look like $L_i$ and are not. `lik.compare()` lists their logs:
#
# | column | what it is |
# | --- | --- |
# | `marginal` | $L_i$ |
# | `complete` | $f(O_i \mid b)\, g(b)$, as if $b$ had been seen; here at its posterior mode |
# | `plug_in` | $f(O_i \mid b)$ at the prior mean of $b$ |
# | `plug_in_posterior_mean`, `_mode` | $f(O_i \mid b)$ at an estimate of $b$ |
# | `expected_log` | the average of $\log f$, where $L_i$ has the average of $f$ |
# | `shared` | one $b$ for all subjects, integrated once |
#
# The small examples are those of the course text *Marginal Likelihood by Integrating Random
# Effects*. Their data are hypothetical.

# %%
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
from remarg_models import abortion, environment

import remarg

FIGURES = Path("figures")
FIGURES.mkdir(exist_ok=True)


def show(title, lik):
    """Print every variant of the sample's likelihood, with and without the log."""
    table = lik.compare().loc["total"].to_frame("log")
    table.insert(0, "likelihood", np.exp(table["log"]))
    print(f"\n{title}\n{table.to_string(float_format='{:.4f}'.format)}")


# %% [markdown]
# ## A normal effect
#
# Take $Y \mid b \sim N(b, 1.5^2)$ and $b \sim N(6, 2^2)$, and observe $Y = 8$. Variances add, so
# $Y \sim N(6, 2.5^2)$, whose density at 8 is 0.1159. Plugging in $b = 6$ forgets the effect's
# share of the variance and gives 0.1093. Plugging in an estimate of $b$ uses the observation
# twice, and gives more than double the right value.


# %%
def normal(y, mean, sd, noise):
    with numpyro.plate("subject", len(y)):
        b = numpyro.sample("b", dist.Normal(mean, sd))
        numpyro.sample("y", dist.Normal(b, noise), obs=y)


gaussian = remarg.marginalize(normal, "b")
lik = gaussian.bind(np.array([8.0]), mean=6.0, sd=2.0, noise=1.5)
show("One normal observation", lik)
remarg.plot_integrand(lik, 0).figure.savefig(FIGURES / "1_normal.png")

# %% [markdown]
# ## An effect with two values
#
# Now $P(Y = 1 \mid b) = \mathrm{logit}^{-1}(b)$, we observe $Y = 1$, and the integral is a sum.
# If $b$ is $-1$ or $1$ with equal chances, the marginal and the plug-in are both 0.5. That is an
# accident of symmetry: move the values to $-0.5$ and $1.5$, and they are 0.5976 and 0.6225.


# %%
def binary(values, probs, y=1):
    b = numpyro.sample("b", remarg.Discrete(values, probs))
    numpyro.sample("y", dist.Bernoulli(logits=b), obs=y)


logistic = remarg.marginalize(binary, "b")
show("b is -1 or 1", logistic.bind([-1.0, 1.0], [0.5, 0.5]))
lik = logistic.bind([-0.5, 1.5], [0.5, 0.5])
show("b is -0.5 or 1.5", lik)
remarg.plot_integrand(lik, 0).figure.savefig(FIGURES / "1_two_values.png")

# %% [markdown]
# ## Two subjects
#
# Let $Y_i \mid b_i \sim N(b_i, 1)$ with independent $b_i \sim N(0, 1)$, and observe 0 and 1. Each
# subject has its own integral, 0.2821 and 0.2197, and the sample's likelihood is their product,
# 0.0620. One effect shared by both would make the observations correlated. That is another model,
# and its likelihood is 0.0658.

# %%
lik = gaussian.bind(np.array([0.0, 1.0]), mean=0.0, sd=1.0, noise=1.0)
show("Two subjects", lik)
print("Each subject's likelihood:", np.exp(lik.marginal()).round(4))

# %% [markdown]
# ## Checks
#
# A marginal likelihood is a distribution for the data, so it sums to one over all that could have
# been seen. `lik.check()` reports on the assumptions, and on the error of each integral.

# %%
chances = [np.exp(logistic.bind([-0.5, 1.5], [0.5, 0.5], y).total()) for y in (0, 1)]
print(f"\nP(Y = 0) + P(Y = 1) = {chances[0]:.4f} + {chances[1]:.4f} = {sum(chances):.4f}\n")
print(lik.check())

# %% [markdown]
# ## Exercises
#
# 1. Write down one subject's contribution. *It is the formula at the top.*
# 2. In the binary model, let $b$ be $-1$, 0 or 2 with probabilities 1/4, 1/2 and 1/4. What is the
#    contribution of $Y = 1$? *0.5374, below.*
# 3. Two subjects contribute 0.2 and 0.3. What do they give together? *0.06, whose log is -2.813.
#    Below, each effect is a chance of success, with mean 0.2 or 0.3.*
# 4. Why not integrate once, over an effect common to everyone? *It ties the subjects together:
#    see `shared` against `marginal` for the two subjects above.*


# %%
def coins(values):
    with numpyro.plate("subject", len(values)):
        b = numpyro.sample("b", remarg.Discrete(values, [0.5, 0.5]))
        numpyro.sample("y", dist.Bernoulli(b), obs=np.ones(len(values)))


show("Exercise 2", logistic.bind([-1.0, 0.0, 2.0], [0.25, 0.5, 0.25]))
lik = remarg.marginalize(coins, "b").bind(np.array([[0.1, 0.3], [0.2, 0.4]]))
print(f"\nExercise 3: {np.exp(lik.marginal())} give {np.exp(lik.total()):.4f}", end="")
print(f", whose log is {lik.total():.3f}")

# %% [markdown]
# ## On real data
#
# In the survey of the quickstart, a fifth of the people said yes to both questions. The marginal
# likelihood of that pattern is 0.20, as it should be. At an effect of zero it is 0.02: the average
# person hardly ever says yes twice, but plenty of people are far from average.
#
# Along `sigma`, only the marginal likelihood has a maximum to find. The plug-in does not involve
# `sigma` at all, and the complete-data likelihood keeps rising as `sigma` shrinks.

# %%
fit = remarg.fit_ml(environment.likelihood())
print("\nEnvironment survey, at the maximum")
print(fit.likelihood.compare(fit.params))
ax = remarg.plot_integrand(fit, "yes/yes")
ax.set_title("One person who said yes to both questions")
ax.figure.savefig(FIGURES / "1_integrand.png")
ax = remarg.plot_variants(fit, "sigma", np.linspace(0.2, 4.6, 23))
ax.figure.savefig(FIGURES / "1_variants.png")

# %% [markdown]
# ## The integral must also be accurate
#
# With a large `sigma` the integrand is far from a normal curve, and the usual rules converge slowly
# and erratically. In the abortion survey of lesson 3, `sigma` is 8.7. Laplace's method misses the
# log likelihood by 220, and 21 Gauss-Hermite nodes do worse than 15. The default rule refines
# itself until it meets its tolerance.

# %%
fit = remarg.fit_ml(abortion.likelihood())
print(f"\nAbortion survey: log likelihood {fit.log_likelihood:.3f}")
for rule in (remarg.Laplace(), remarg.GaussHermite(15), remarg.GaussHermite(21)):
    error = abortion.likelihood(rule=rule).total(fit.params) - fit.log_likelihood
    print(f"{rule} is off by {error:.1f}")
ax = remarg.plot_error(fit, [3, 5, 9, 15, 21, 31, 51, 100])
ax.figure.savefig(FIGURES / "1_error.png")
