"""What is known of the parameters: a fit, posterior draws, or plain values.

`Source.of` takes the `source` and `params` arguments of a public function. The `Source` then gives
draws of the parameters, and a `Summary` of any function of them. The checks of other arguments
that several public functions share are here too.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from remarg.backend.progress import progress
from remarg.errors import StructureError
from remarg.fitting.estimates import jacobian
from remarg.fitting.maximum import require_likelihood
from remarg.fitting.result import Fit, df_along_root, quantile, require_fit, t_quantile
from remarg.frontend.sites import FITTED
from remarg.likelihood.bound import TINY, BoundModel
from remarg.likelihood.effect_sampler import extremes, one
from remarg.likelihood.likelihood import Likelihood
from remarg.likelihood.noted_table import NotedTable
from remarg.prediction.plausible import sampling_law, stratified_normals

_MOST_LISTED = 8  # labels in a message, so that it stays short
_EXTREMES = 4  # the draws at which the rule for a mean is checked
_DECIMALS = 3  # gradients whose directions agree to so many places share their two limits

type Params = Mapping[str, np.ndarray]
type Function = Callable[[Params], np.ndarray]
# Makes a function of the parameters: an accurate one from typical values alone, and, given extreme
# ones too, a quicker one that is good enough for draws.
type Prepare = Callable[..., Function]


class Summary(NamedTuple):
    """A quantity's estimate, standard error and limits, which are the columns of its table."""

    estimate: np.ndarray
    se: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def of(cls, draws: np.ndarray, level: float, attained: bool = False) -> Summary:
        """Summarise draws, which are on the first axis.

        Limits that are `attained` are among the draws, so that those of a count are whole numbers.
        """
        tails = [0.5 - level / 2, 0.5 + level / 2]
        limits = np.quantile(draws, tails, axis=0, method="inverted_cdf" if attained else "hazen")
        return cls(draws.mean(axis=0), draws.std(axis=0), *limits)

    def tabulate(self, index: pd.Index | list[str], note: str) -> NotedTable:
        columns = {name: np.ravel(values) for name, values in self._asdict().items()}
        return NotedTable(columns, index=index).noted([note])


def require_whole(**arguments: object) -> None:
    """Check a seed, or a count of draws."""
    for name, value in arguments.items():
        least = int(name != "seed")
        if not isinstance(value, Integral) or int(value) < least:
            raise StructureError(f"`{name}` must be a whole number from {least} on, not {value!r}.")


def position(argument: str, wanted: object, labels: Iterable[object]) -> int:
    """Find a label; a number and its text are the same."""
    names = [str(label) for label in labels]
    if str(wanted) not in names:
        listed, rest = names[:_MOST_LISTED], len(names[_MOST_LISTED:])
        more = f" and {rest:,} more" if rest else ""
        raise StructureError(f"`{argument}` must be one of {listed}{more}, not {wanted!r}.")
    return names.index(str(wanted))


def axis_name(axis: int, dim: str | None = None) -> str:
    """Return the name of a site's axis in a table: its dimension's, if it has one."""
    return dim or (f"axis {axis}" if axis else "row")


def joined_chains(chains: Params) -> dict[str, np.ndarray]:
    """Make the axes of chains and of draws one."""
    return {name: a.reshape(len(a) * a.shape[1], *a.shape[2:]) for name, a in chains.items()}


def stacked(part: BoundModel, samples: Mapping[str, ArrayLike]) -> tuple[Params, int]:
    """Check draws on one leading axis, and return the likelihood's inputs and their number.

    A site without that axis is the same in every draw.
    """
    sites = part.sites
    given = {name: np.asarray(samples[name]) for name in part.named(*FITTED) if name in samples}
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
    # If the least and the greatest draws are in the supports, the rest very likely are.
    first, *_ = [part.params(given | draw) for draw in extremes(arrays, 2 * len(arrays) + 1)]
    repeated = {name: np.broadcast_to(a, (count, *a.shape)) for name, a in first.items()}
    return repeated | {name: np.asarray(a, first[name].dtype) for name, a in arrays.items()}, count


@dataclass(frozen=True)
class Source:
    """A likelihood, with either a `point` (and perhaps its `fit`) or posterior `samples`."""

    lik: Likelihood
    point: Params | None
    fit: Fit | None = None
    samples: Params | None = None

    @classmethod
    def of(cls, source: Fit | Likelihood, params: Any) -> Source:
        """Check the user's arguments. `params` may be an arviz container."""
        if isinstance(source, Fit):
            if params is not None:
                raise StructureError("Give either a fit, or a Likelihood and `params`, not both.")
            estimates = require_fit(source).estimates
            return cls(source.likelihood, estimates.space.params(estimates.z), source)
        part = require_likelihood(source)
        names, sites = part.visible(*FITTED), part.sites
        if hasattr(params, "posterior"):
            held = {n: saved for n in names if (saved := part.naming.saved(n)) in params.posterior}
            chains = {n: params.posterior[held[n]].transpose("chain", "draw", ...) for n in held}
            params = joined_chains({name: a.to_numpy() for name, a in chains.items()})
        given = [name for name in names if isinstance(params, Mapping) and name in params]
        if any(np.ndim(params[name]) > len(sites[name].shape) for name in given):
            return cls(source, None, samples=stacked(part, params)[0])
        return cls(source, part.params(params))

    @property
    def typical(self) -> Params:
        """Parameters at which to choose a rule."""
        return self.point if self.point is not None else one(self.samples or {}, 0)

    def draws(self, count: int, seed: int) -> tuple[Params, int]:
        """Return the posterior draws thinned to `count`, or as many from a fit's sampling law."""
        require_whole(draws=count, seed=seed)
        if self.samples is not None:
            size = len(next(iter(self.samples.values())))
            index = np.linspace(0, size - 1, min(count, size)).astype(int)
            return {name: values[index] for name, values in self.samples.items()}, len(index)
        points = [self.point or {}] * count
        if self.fit is not None:
            normals = stratified_normals(count, self.fit.estimates.root.shape[1], seed)
            points = list(map(self.fit.estimates.space.params, sampling_law(self.fit)(normals)))
        return {name: np.stack([point[name] for point in points]) for name in points[0]}, count

    def summarise(
        self, prepare: Prepare, level: float, count: int, seed: int, bar: bool | None = None
    ) -> Summary:
        """Return a function's estimate, standard error and limits.

        For posterior draws these are the mean, sd and quantiles. For a fit the error is by the
        delta method, and a limit is the value where the parameters have gone that many standard
        errors along its gradient, which keeps it in the function's range. If the gradients have so
        many directions that draws are cheaper, the limits are quantiles of those. Under REML the
        number of standard errors is Student's, with Satterthwaite's degrees of freedom.
        """
        deviate = quantile(level)
        require_whole(draws=count, seed=seed)
        if self.point is None:
            return Summary.of(self.evaluate(prepare, count, seed, bar), level)
        function = prepare(self.point)
        value = function(self.point)
        if self.fit is None or not self.fit.estimates.root.size:
            return Summary(value, 0 * value, value, value)
        space, z, basis = self.fit.estimates.space, self.fit.estimates.z, self.fit.estimates.root
        slopes = jacobian(lambda z: function(space.params(z)), z, basis).reshape(value.size, -1)
        errors = np.linalg.norm(slopes, axis=1)
        directions = np.nan_to_num(slopes / np.maximum(errors, TINY)[:, None]).round(_DECIMALS)
        directions, which = np.unique(directions, axis=0, return_inverse=True)
        deviates = t_quantile(level, df_along_root(self.fit, directions))
        if 2 * len(directions) > count:
            drawn = Summary.of(self.evaluate(prepare, count, seed, bar), level)
            wider = (deviates / deviate - 1)[which].reshape(value.shape)
            lower, upper = (end + wider * (end - value) for end in (drawn.lower, drawn.upper))
            return Summary(value, errors, lower, upper)
        ends = np.tile(value.ravel(), (3, 1))  # the third row keeps the estimate within its limits
        # After rounding a length is near 1, or else 0 for a gradient of zero.
        lengths = np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 0.5)
        normals = deviates[:, None] * directions / lengths
        points = sampling_law(self.fit)(np.vstack([-normals, normals]))
        places = np.ndindex(2, len(directions))
        for point, (side, k) in zip(progress("limits", bar, points), places, strict=True):
            ends[side, which == k] = function(space.params(point)).ravel()[which == k]
        return Summary(value, errors, ends.min(axis=0), ends.max(axis=0))

    def evaluate(
        self, prepare: Prepare, count: int, seed: int, bar: bool | None = None
    ) -> np.ndarray:
        """Return a function's value at each draw. `bar` is the user's `progress_bar`."""
        points, count = self.draws(count, seed)
        function = prepare(self.typical, *extremes(points, _EXTREMES))
        return np.stack([function(one(points, i)) for i in progress("draws", bar, range(count))])
