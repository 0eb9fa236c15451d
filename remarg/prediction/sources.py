"""What is known of the parameters: a fit, posterior draws, or plain values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from remarg.errors import StructureError
from remarg.fitting.estimates import jacobian
from remarg.fitting.maximum import require_likelihood
from remarg.fitting.result import Fit, quantile, require_fit
from remarg.frontend.sites import FITTED
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.effect_sampler import extremes, one
from remarg.likelihood.likelihood import Likelihood
from remarg.likelihood.noted_table import NotedTable
from remarg.prediction.plausible import sampling_law, stratified_normals

Params = dict[str, np.ndarray]
Columns = dict[str, np.ndarray]
Function = Callable[[Params], np.ndarray]
# Makes a function of the parameters: an accurate one from typical values alone, and, given extreme
# ones too, a quicker one that is good enough for draws.
Prepare = Callable[..., Function]


def require_whole(**arguments: Any) -> None:
    """Check a seed, or a count of draws."""
    for name, value in arguments.items():
        least = int(name != "seed")
        if not isinstance(value, Integral) or int(value) < least:
            raise StructureError(f"`{name}` must be a whole number from {least} on, not {value!r}.")


def stacked(part: BoundModel, samples: Mapping[str, Any]) -> tuple[Params, int]:
    """Check draws on one leading axis, and return the likelihood's inputs and their number.

    A site without that axis is the same in every draw.
    """
    sites = part.traced.sites
    given = {name: np.asarray(samples[name]) for name in part.table.inputs if name in samples}
    arrays = {name: a for name, a in given.items() if a.ndim > len(sites[name].shape)}
    shapes = {name: a.shape[: a.ndim - len(sites[name].shape)] for name, a in arrays.items()}
    (count, *others), *unequal = set(shapes.values()) or [(1,)]
    if others or unequal or not count:
        raise StructureError(
            f"The draws in `params` must be equally many and on one leading axis, but are {shapes}."
            " Join the chains, as mcmc.get_samples() does."
        )
    for name, values in arrays.items():
        if not np.isfinite(values).all():
            raise StructureError(f"Some draws in `params[{name!r}]` are not finite. Drop them.")
    first, *_ = [part.params(given | draw) for draw in extremes(arrays, 2 * len(arrays) + 1)]
    return {
        name: np.asarray(arrays[name], value.dtype)
        if name in arrays
        else np.broadcast_to(value, (count, *value.shape))
        for name, value in first.items()
    }, count


@dataclass(frozen=True)
class Source:
    """A likelihood, with either a `point` (and perhaps its `fit`) or posterior `samples`."""

    lik: Likelihood
    point: Params | None
    fit: Fit | None = None
    samples: Params | None = None

    @classmethod
    def of(cls, source: Fit | Likelihood, params: Any) -> "Source":
        if isinstance(source, Fit):
            if params is not None:
                raise StructureError("Give either a fit, or a Likelihood and `params`, not both.")
            estimates = require_fit(source).estimates
            return cls(source.likelihood, estimates.space.params(estimates.z), source)
        part = require_likelihood(source)
        names, sites = part.visible(*FITTED), part.traced.sites
        if hasattr(params, "posterior"):
            held = {n: saved for n in names if (saved := part.naming.saved(n)) in params.posterior}
            chains = {n: params.posterior[held[n]].transpose("chain", "draw", ...) for n in held}
            params = {n: a.to_numpy().reshape(-1, *a.shape[2:]) for n, a in chains.items()}
        given = [name for name in names if isinstance(params, Mapping) and name in params]
        if any(np.ndim(params[name]) > len(sites[name].shape) for name in given):
            return cls(source, None, samples=stacked(part, params)[0])
        return cls(source, part.params(params))

    def draws(self, count: int, seed: int) -> tuple[Params, int]:
        """Return the posterior draws thinned to `count`, or as many from a fit's sampling law."""
        require_whole(draws=count, seed=seed)
        if self.samples is not None:
            size = len(next(iter(self.samples.values())))
            index = np.linspace(0, size - 1, min(count, size)).astype(int)
            return {name: values[index] for name, values in self.samples.items()}, len(index)
        points = [self.point or {}] * count
        if self.fit is not None:
            normals = stratified_normals(count, self.fit.estimates.basis.shape[1], seed)
            points = list(map(self.fit.estimates.space.params, sampling_law(self.fit)(normals)))
        return {name: np.stack([point[name] for point in points]) for name in points[0]}, count

    def summarise(self, prepare: Prepare, level: float, count: int, seed: int) -> Columns:
        """Return a function's estimate, standard error and limits.

        For posterior draws these are the mean, sd and quantiles. For a fit the error is by the
        delta method, and a limit is the value where the parameters have gone that many standard
        errors up its slope; or, if there are more slopes than draws, a quantile too.
        """
        root = quantile(level)
        require_whole(draws=count, seed=seed)
        if self.point is None:
            return spread(self.evaluate(prepare, count, seed), level)
        function = prepare(self.point)
        value = function(self.point)
        if self.fit is None or not self.fit.estimates.basis.size:
            return {"estimate": value, "se": 0 * value, "lower": value, "upper": value}
        space, z, basis = self.fit.estimates.space, self.fit.estimates.z, self.fit.estimates.basis
        slopes = jacobian(lambda z: function(space.params(z)), z, basis).reshape(value.size, -1)
        errors = np.linalg.norm(slopes, axis=1)
        ways = np.nan_to_num(slopes / np.maximum(errors, 1e-300)[:, None]).round(3)
        ways, way_of = np.unique(ways, axis=0, return_inverse=True)
        if 2 * len(ways) > count:
            limits = spread(self.evaluate(prepare, count, seed), level)
        else:
            ends = np.tile(value.ravel(), (3, 1))
            normals = root * ways / np.maximum(np.linalg.norm(ways, axis=1, keepdims=True), 0.5)
            points = sampling_law(self.fit)(np.vstack([-normals, normals]))
            for (side, way), point in zip(np.ndindex(2, len(ways)), points, strict=True):
                ends[side, way_of == way] = function(space.params(point)).ravel()[way_of == way]
            limits = {"lower": ends.min(axis=0), "upper": ends.max(axis=0)}
        return {"estimate": value, "se": errors, "lower": limits["lower"], "upper": limits["upper"]}

    def evaluate(self, prepare: Prepare, count: int, seed: int) -> np.ndarray:
        """Return a function's value at each draw."""
        points, count = self.draws(count, seed)
        function = prepare(typical(self), *extremes(points, 4))
        return np.stack([function(one(points, i)) for i in range(count)])


def typical(source: Source) -> Params:
    """Return parameters at which to choose a rule."""
    return source.point if source.point is not None else one(source.samples or {}, 0)


def spread(values: np.ndarray, level: float) -> Columns:
    """Summarise draws, which are on the first axis."""
    lower, upper = np.quantile(values, [0.5 - level / 2, 0.5 + level / 2], axis=0, method="hazen")
    return {
        "estimate": values.mean(axis=0),
        "se": values.std(axis=0),
        "lower": lower,
        "upper": upper,
    }


def tabulate(columns: Mapping[str, np.ndarray], index: Any, note: str) -> NotedTable:
    flat = {name: np.ravel(values) for name, values in columns.items()}
    return NotedTable(flat, index=index).noted([note])
