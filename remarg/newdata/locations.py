"""Which parameters move the mean of a Gaussian model's outcomes, and not just their spread.

`moves_location` takes a bound model and a point, runs the model with every effect at the centre of
its law, and sees which coordinates change an outcome's `loc`.
"""

import jax.numpy as jnp
import numpy as np

from remarg.backend.devices import placed
from remarg.frontend.sites import Aspect, Kind
from remarg.frontend.wrappers import layers
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.covariance import effect_coordinates
from remarg.likelihood.parameters import Space, flatten
from remarg.newdata.replicates import latent_values, run_forward

_MOVE = 0.1  # of an unconstrained coordinate; any move that rounding cannot hide would do


def moves_location(part: BoundModel, space: Space, z: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """Tell which of the `asked` coordinates of `z` move the location of some outcome."""
    coordinates = effect_coordinates(part, part.effects)
    effects = part.function(coordinates, part.traced.select(Aspect.VALUE, part.effects))
    centre = {key: np.zeros(part.shape(key)) for key in coordinates}

    @placed
    def locations(z: np.ndarray) -> np.ndarray:
        params = space.params(z)
        held = latent_values(part, params | effects.on_host({**params, **centre}))
        sites = run_forward(part.working_call.__call__, held, jnp.zeros(2, jnp.uint32))
        laws = [law for name in part.named(Kind.OBSERVED) for law in layers(sites[name]["fn"])]
        return flatten(law.loc for law in laws if hasattr(law, "loc"))

    found, here = asked.copy(), locations(z)
    moved = z + _MOVE * np.eye(len(z))[asked]
    found[asked] = [not np.array_equal(locations(each), here, equal_nan=True) for each in moved]
    return found
