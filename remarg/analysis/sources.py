"""What is known of the parameters: a fit, posterior draws, or plain values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtri

from remarg.errors import StructureError
from remarg.inference.estimates import Estimates, jacobian
from remarg.inference.fit import Fit, quantile
from remarg.inference.fitting import require_likelihood
from remarg.likelihood.likelihood import Likelihood
from remarg.likelihood.part import Part
from remarg.likelihood.table import Table

Params = dict[str, np.ndarray]


def stacked(part: Part, samples: Mapping[str, Any]) -> tuple[Params, int]:
    """Check draws that have one leading axis, and return the likelihood's inputs and their number."""
    arrays = {name: np.asarray(samples[name]) for name in part.proved.inputs if name in samples}
    first = part.params({name: values[0] for name, values in arrays.items()})
    count = len(next(iter(arrays.values()))) if arrays else 1
    return {
        name: np.asarray(arrays[name], value.dtype)
        if name in arrays
        else np.broadcast_to(value, (count, *value.shape))
        for name, value in first.items()
    }, count


@dataclass(frozen=True)
class Source:
    """A likelihood, with either a `point` (and perhaps its `estimates`) or posterior `samples`."""

    lik: Likelihood
    point: Params | None
    estimates: Estimates | None = None
    samples: Params | None = None

    @classmethod
    def of(cls, source: Fit | Likelihood, params: Any) -> "Source":
        if isinstance(source, Fit):
            if params is not None or source.method not in ("ML", "REML", "MAP"):
                raise StructureError(
                    "Give either a result of fit_ml or fit_map, or a Likelihood and `params`."
                )
            estimates = source.estimates
            return cls(source.likelihood, estimates.space.params(estimates.z), estimates)
        part = require_likelihood(source)
        names = part.visible("parameter", "param")
        if hasattr(params, "posterior"):
            chains = {
                name: params.posterior[name].to_numpy()
                for name in names
                if name in params.posterior
            }
            params = {
                name: values.reshape(-1, *values.shape[2:]) for name, values in chains.items()
            }
        given = [name for name in names if isinstance(params, Mapping) and name in params]
        if given and np.ndim(params[given[0]]) > len(part.traced.sites[given[0]].shape):
            return cls(source, None, samples=stacked(part, params)[0])
        return cls(source, part.params(params))

    def draws(self, count: int, seed: int) -> tuple[Params, int]:
        """Return the posterior draws thinned to `count`, or as many from a fit's normal law."""
        if self.samples is not None:
            size = len(next(iter(self.samples.values())))
            index = np.linspace(0, size - 1, min(count, size)).astype(int)
            return {name: values[index] for name, values in self.samples.items()}, len(index)
        points = [self.point or {}] * count
        if (estimates := self.estimates) is not None:
            # Stratified in each coordinate, which steadies the quantiles of a few hundred draws.
            rng, strata = np.random.default_rng(seed), (np.arange(count) + 0.5) / count
            normals = rng.permuted(np.tile(ndtri(strata), (estimates.basis.shape[1], 1)), axis=1)
            points = [
                estimates.space.params(z) for z in estimates.z + (estimates.basis @ normals).T
            ]
        return {name: np.stack([point[name] for point in points]) for name in points[0]}, count

    def summarise(
        self, function: Callable[[Params], np.ndarray], level: float, count: int, seed: int
    ) -> dict[str, np.ndarray]:
        """Return a function's estimate, standard error and limits.

        For a fit the error is by the delta method. For posterior draws these are the posterior mean
        and sd. The limits are quantiles over the draws.
        """
        if self.point is not None and self.estimates is None:
            value = function(self.point)
            return {"estimate": value, "se": 0 * value, "lower": value, "upper": value}
        draws, count = self.draws(count, seed)
        values = np.stack([function({k: v[i] for k, v in draws.items()}) for i in range(count)])
        columns = spread(values, level)
        if (estimates := self.estimates) is not None:
            slopes = jacobian(
                lambda z: function(estimates.space.params(z)), estimates.z, estimates.basis
            )
            columns.update(estimate=function(self.point or {}), se=np.linalg.norm(slopes, axis=-1))
        return columns


def spread(values: np.ndarray, level: float) -> dict[str, np.ndarray]:
    """Summarise draws, which are on the first axis."""
    quantile(level)
    lower, upper = np.quantile(values, [0.5 - level / 2, 0.5 + level / 2], axis=0, method="hazen")
    return {
        "estimate": values.mean(axis=0),
        "se": values.std(axis=0),
        "lower": lower,
        "upper": upper,
    }


def tabulate(columns: Mapping[str, np.ndarray], index: Any, note: str) -> Table:
    return Table({name: np.ravel(values) for name, values in columns.items()}, index=index).noted(
        [note]
    )
