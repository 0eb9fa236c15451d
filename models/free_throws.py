"""Small-area estimation: the free throws of 20 basketball centers in one week.

Few attempts each, so every player's estimate borrows from the others. For player i::

    made ~ Binomial(attempts, p_i),    logit p_i = alpha + u_i,    u_i ~ Normal(0, sigma)

Source: the first week of an NBA season, as tabulated in
Agresti (2019), *An Introduction to Categorical Data Analysis*, 3rd ed., Wiley.
"""

from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import remarg

# Free throws made and attempted.
SHOTS = {
    "Davis": (32, 39), "Cousins": (38, 49), "Whiteside": (11, 21), "Turner": (10, 13),
    "Gasol": (16, 19), "Valanciunas": (12, 14), "Towns": (1, 3), "Embiid": (10, 12),
    "Nurkic": (12, 19), "Drummond": (8, 16), "Lopez": (12, 13), "Jokic": (2, 3),
    "Dieng": (6, 6), "Adams": (7, 7), "Kanter": (5, 8), "Monroe": (12, 13),
    "Horford": (4, 6), "Vucevic": (5, 8), "Muscala": (8, 10), "Gobert": (11, 14),
}  # fmt: skip


def model(attempts: np.ndarray, made: np.ndarray | None = None) -> None:
    """One row per player; the site ``p`` is the player's probability of scoring."""
    alpha = numpyro.sample("alpha", dist.Normal(0, 5))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2))
    with numpyro.plate("player", len(attempts)):
        u = numpyro.sample("u", dist.Normal(0, sigma))
        numpyro.deterministic("p", jax.nn.sigmoid(alpha + u))
        numpyro.sample("made", dist.Binomial(attempts, logits=alpha + u), obs=made)


def data() -> dict[str, np.ndarray]:
    """Return each player's record."""
    made, attempts = np.array(list(SHOTS.values())).T
    return {"attempts": attempts, "made": made}


def likelihood(**options: Any) -> remarg.Likelihood:
    """Integrate out each player's effect."""
    marginal = remarg.marginalize(model, "u", coords={"player": list(SHOTS)}, **options)
    return marginal.bind(**data())
