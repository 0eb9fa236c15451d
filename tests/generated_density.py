"""Models made at random from idioms, handlers, argument types and site names.

Each one's complete-data likelihood and its gradient are compared with numpyro's own log density.
"""

import uuid
from dataclasses import dataclass
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
from numpyro import handlers, plate, sample
from numpyro.infer.reparam import LocScaleReparam, TransformReparam
from numpyro.infer.util import compute_log_probs

import remarg

N, ROWS = 5, 13
NAMES = ["b", "age_centered", "s_unobserved", "y_observed", "u_base", "a b", "draw", "marginal"]
NAMES += ["u_decentered", "x[0]", "β", "given b", "value", "w.1", "t_2", "t_3", "t_4"]
LABELS = np.arange(ROWS)[::-1] * 3

HOLDERS = {
    "numpy": np.asarray,
    "float32": lambda x: x.astype(np.float32),  # the values are multiples of 1 / 8
    "jax": jnp.asarray,
    "pandas": lambda x: pd.Series(x, LABELS),
    "nullable": lambda x: pd.Series(x, LABELS, dtype="Float64"),
    "polars": lambda x: pl.Series(x, nan_to_null=True),
    "pandas table": lambda x: pd.DataFrame({"note": "text", "x": x}, LABELS),
    "polars table": lambda x: pl.DataFrame({"note": ["text"] * ROWS, "x": x}, nan_to_null=True),
    "decimal": lambda x: pd.Series([Decimal(v) for v in x]),
}
PREPARATIONS = {
    "none": lambda x: x,
    "centre": lambda x: x - x.mean(),
    "scale": lambda x: x / x.std(),
    "variance": lambda x: (x + 1) * x.var(),
    "range": lambda x: abs(x - x.min()) / (x.max() - x.min()),
}
IDS = {
    "integer": lambda g: 10 * g + 3,
    "text": lambda g: pd.Series(np.array(list("abcde"))[g]),
    "date": lambda g: pd.Series(pd.date_range("2020", periods=N)[g]).dt.date,
    "period": lambda g: pd.Series(pd.period_range("2020-01", periods=N, freq="M")[g]),
    "uuid": lambda g: pd.Series([uuid.UUID(int=int(i)) for i in g]),
}


def in_plate(name, law):
    with plate("subject", N):
        return sample(name, law)


def reparameterised(name, law, how):
    with handlers.reparam(config=lambda site: how if site["name"] == name else None):
        return in_plate(name, law)


def shifted(s):
    return dist.TransformedDistribution(dist.Normal(), dist.transforms.AffineTransform(0.2, s))


EFFECTS = {
    "plate": lambda name, s: in_plate(name, dist.Normal(0.1, s)),
    "expand": lambda name, s: sample(name, dist.StudentT(4, 0, s).expand([N])),
    "sample shape": lambda name, s: sample(name, dist.Logistic(0, s), sample_shape=(N,)),
    "event": lambda name, s: sample(name, dist.Normal(0, s).expand([N]).to_event(1)),
    "by hand": lambda name, s: s * in_plate(name, dist.Normal()),
    "gamma": lambda name, s: jnp.log(in_plate(name, dist.Gamma(2 / s, 2))),
    "laplace": lambda name, s: in_plate(name, dist.Laplace(0, s)),
    "class": lambda name, s: jnp.array([-1, 0, s])[
        in_plate(name, dist.Categorical(jnp.ones(3) / 3))
    ],
    "vector": lambda name, s: in_plate(name, dist.MultivariateNormal(0, s * jnp.eye(2) + 0.2)).sum(
        1
    ),
    "decentred": lambda name, s: reparameterised(name, dist.Normal(0.3, s), LocScaleReparam(0)),
    "learnt centring": lambda name, s: reparameterised(
        name, dist.Normal(0.3, s), LocScaleReparam()
    ),
    "transform": lambda name, s: reparameterised(name, shifted(s), TransformReparam()),
}
ROUTES = {
    "index": lambda u, g: u[g],
    "negative": lambda u, g: u[g - N],
    "take": lambda u, g: jnp.take(u, g),
    "vmap": lambda u, g: jax.vmap(lambda i: u[i])(g),
    "scan": lambda u, g: jax.lax.map(lambda i: u[i], jnp.asarray(g)),
    "one hot": lambda u, g: jax.nn.one_hot(g, N) @ u,
    "where": lambda u, g: jnp.where(g[:, None] == np.arange(N), u, 0).sum(1),
    "sorted": lambda u, g: jax.lax.top_k(jnp.stack([u, -u]), 1, axis=0)[0][0, g],
    "reversed": lambda u, g: u[::-1][N - 1 - g],
    "transposing": lambda u, g: jax.lax.broadcast_in_dim(u[g][None], (ROWS, 1), (1, 0))[:, 0],
}
FAMILIES = {
    "poisson": lambda eta: dist.Poisson(jnp.exp(eta)),
    "binomial": lambda eta: dist.Binomial(5, logits=eta),
    "normal": lambda eta: dist.Normal(eta, 0.7),
    "student": lambda eta: dist.StudentT(3, eta),
    "ordinal": lambda eta: dist.OrderedLogistic(eta, jnp.array([-1.0, 0, 1])),
    "inflated": lambda eta: dist.ZeroInflatedPoisson(0.2, jnp.exp(eta)),
    "geometric": lambda eta: dist.Geometric(logits=eta),
}


def under(handler, *site, **options):
    with handler:
        return sample(*site, **options)


def masked_rows(name, law, y, seen):
    with plate("row", ROWS):
        sample(name, law, obs=y, obs_mask=seen)


OUTCOMES = {
    "plain": lambda name, law, y, seen: sample(name, law, obs=y),
    "factor": lambda name, law, y, seen: numpyro.factor(name, law.log_prob(y)),
    "summed": lambda name, law, y, seen: numpyro.factor(name, 0.5 * law.log_prob(y).sum()),
    "event": lambda name, law, y, seen: sample(name, law.to_event(1), obs=y),
    "mask": lambda name, law, y, seen: under(handlers.mask(mask=seen), name, law, obs=y),
    "scale": lambda name, law, y, seen: under(handlers.scale(scale=1.0 + seen), name, law, obs=y),
    "condition": lambda name, law, y, seen: under(handlers.condition(data={name: y}), name, law),
    "obs_mask": masked_rows,
}


def blocked(name):
    with handlers.block(hide=[name]), handlers.seed(rng_seed=3):
        return sample(name, dist.Normal())


SLOPES = {
    "sample": lambda name: sample(name, dist.Normal()),
    "param": lambda name: numpyro.param(name, 0.3),
    "function": lambda name: numpyro.param(name, lambda key: jnp.array(0.3)),
    "constrained": lambda name: numpyro.param(name, 0.3, constraint=dist.constraints.unit_interval),
    "twice": lambda name: numpyro.param(name, 0.3) * numpyro.param(name, 0.3),
    "substitute": lambda name: under(handlers.substitute(data={name: 0.4}), name, dist.Normal()),
    "condition": lambda name: under(handlers.condition(data={name: 0.4}), name, dist.Normal()),
    "do": lambda name: under(handlers.do(data={name: 0.4}), name, dist.Normal()),
    "block": blocked,
}
CHOICES = {
    "holder": HOLDERS,
    "preparation": PREPARATIONS,
    "ids": IDS,
    "effect": EFFECTS,
    "route": ROUTES,
    "family": FAMILIES,
    "outcome": OUTCOMES,
    "slope": SLOPES,
}


@dataclass(frozen=True)
class Case:
    holder: str
    preparation: str
    ids: str
    effect: str
    route: str
    family: str
    outcome: str
    slope: str
    names: tuple[str, ...]
    prefix: str
    direct: bool  # whether a column multiplies the slope as it is, which numpyro cannot do

    def model(self, direct=False):
        slope, spread, effect, outcome, baseline = self.names

        def model(ids, x, y, seen):
            g, x = np.unique(ids, return_inverse=True)[1], x["x"] if "table" in self.holder else x
            x = x if self.holder == "decimal" else PREPARATIONS[self.preparation](x)
            bent = jnp.linspace(0, 2, ROWS).at[np.arange(4)].apply(jnp.tanh)
            b, s = SLOPES[self.slope](slope), sample(spread, dist.HalfNormal())
            u = EFFECTS[self.effect](effect, s)
            eta = b * (x if direct else np.asarray(x, float)) + ROUTES[self.route](u, g) - bent
            OUTCOMES[self.outcome](outcome, FAMILIES[self.family](eta / 2), y, seen)
            if self.effect not in ("expand", "sample shape", "event"):  # they have no plate
                with (
                    handlers.block(hide_fn=lambda site: site["type"] == "plate"),
                    plate("subject", N),
                ):
                    sample(baseline, dist.Normal(b, s), obs=np.linspace(-1, 1, N))

        return handlers.scope(model, self.prefix) if self.prefix else model

    def site(self, name):
        return f"{self.prefix}/{name}" if self.prefix else name


def generate(seed):
    rng = np.random.default_rng(seed)
    chosen = {name: str(rng.choice(list(options))) for name, options in CHOICES.items()}
    names = tuple(map(str, rng.choice(NAMES, 5, replace=False)))
    case = Case(
        **chosen, names=names, prefix="arm" * (rng.random() < 0.3), direct=rng.random() < 0.6
    )
    made = [f"{names[2]}_{end}" for end in ("base", "centered", "decentered")]
    if set(names) & {*made, f"{names[3]}_observed"}:  # numpyro would make a second of that name
        return generate(rng.integers(2**32))
    g, seen = rng.permutation(np.arange(ROWS) % N), rng.random(ROWS) < 0.7
    x = rng.integers(-12, 13, ROWS) / 8
    skips_gaps = case.holder.split()[0] in ("pandas", "polars")
    if case.outcome == "mask" and skips_gaps:
        x[~seen] = np.nan
    y = rng.integers(0, 4, ROWS)
    return case, (IDS[case.ids](g), HOLDERS[case.holder](x), y, seen)


def differences(seed):
    """Return the gaps in the value and in each derivative, as multiples of what is allowed."""
    case, data = generate(seed)
    lik = remarg.marginalize(case.model(case.direct), case.site(case.names[2])).bind(*data)
    model = case.model()
    if case.holder == "float32":  # remarg widens the data first, as the manual says
        data = (data[0], data[1].astype(float), *data[2:])
    with numpyro.validation_enabled(False):  # it would refuse the masked gaps
        sites = handlers.trace(handlers.seed(model, seed)).get_trace(*data)
    held = {case.site(case.names[0])} if case.slope in ("substitute", "condition") else set()
    latent = {
        name: jnp.asarray(site["value"]) * (0.9 if site["type"] == "param" else 1)
        for name, site in sites.items()
        if site["type"] in ("sample", "param") and not site.get("is_observed") and name not in held
    }
    priors = {case.site(name) for name in case.names[:2]}
    effects = [n for n in latent if n.startswith(case.site(case.names[2])) and n not in priors]
    effects = [
        n for n in effects if sites[n]["type"] == "sample" and np.shape(latent[n])[:1] == (N,)
    ]
    counts = [n for n in latent if sites[n]["type"] == "sample" and sites[n]["fn"].is_discrete]
    reals = {name: value for name, value in latent.items() if name not in counts}

    def ours(reals):
        values = latent | reals
        params = {name: value for name, value in values.items() if name not in effects}
        return lik.complete(params, {name: values[name] for name in effects}).sum()

    def theirs(reals):
        terms = compute_log_probs(model, data, {}, latent | reals)[0]
        return sum(term for name, term in terms.items() if name not in priors)

    compiled = (lambda f: f) if case.holder == "jax" else jax.jit  # numpy must read that column
    value, slopes = jax.value_and_grad(ours)(reals)
    right, gradient = compiled(jax.value_and_grad(theirs))(reals)
    gaps = {"value": abs(value - right) / (1e-10 * (1 + abs(right)))}
    if np.isnan(np.hstack([np.ravel(g) for g in gradient.values()])).any():
        return case, gaps  # numpyro's own gradient is NaN under a masked gap
    for name, slope in gradient.items():
        gaps[name] = np.max(np.abs(slopes[name] - slope) / (1e-9 * (1 + np.abs(slope))))
    return case, gaps
