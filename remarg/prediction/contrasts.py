"""Population-averaged effects that a conditional model implies."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from remarg.errors import StructureError
from remarg.fitting.result import Fit
from remarg.frontend.sites import Support
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.likelihood import Likelihood
from remarg.newdata.arguments import Changes, changed
from remarg.newdata.estimand import Estimand
from remarg.prediction.sources import Function, Params, Source, tabulate

_SCALES: dict[str, Callable[[Any, Any], Any]] = {
    "difference": np.subtract,
    "ratio": np.divide,
    "odds_ratio": lambda a, b: a * (1 - b) / (b * (1 - a)),
}
_LINKS: dict[str, Callable[[Any], Any]] = {
    "identity": np.asarray,
    "log": np.log,
    "logit": special.logit,
    "probit": special.ndtri,
    "cloglog": lambda p: np.log(-np.log1p(-p)),
}


def _chosen(argument: str, name: str, options: dict[str, Any]) -> Any:
    if not isinstance(name, str) or name not in options:
        raise StructureError(f"`{argument}` must be one of {list(options)}, not {name!r}.")
    return options[name]


def _people(part: BoundModel, target: Estimand, shape: tuple[int, ...]) -> np.ndarray:
    """Return how many people each of a site's fitted rows stands for."""
    owners = [part.rows.of_site(name, shape) for name in (target.site, *part.rows.sites.values())]
    if len(target.part.subjects) == len(part.subjects) and target.shape[: len(shape)] == shape:
        # A site that no effect reaches has the subjects of an outcome of its shape.
        owners.insert(1, target.part.table.owners[target.term].reshape(*shape, -1).max(axis=-1))
    for owner in owners:
        if owner is not None and owner.max() >= 0:
            return np.append(part.subjects.multipliers, 1)[owner]
    return np.ones(shape)


def _row_weights(part: BoundModel, target: Estimand, shape: tuple[int, ...]) -> np.ndarray:
    """Return how many observed rows each prediction stands for, if they are of the fitted rows."""
    whole = part.traced.sites[target.site].shape
    padded = (1,) * (len(whole) - len(shape)) + shape
    if len(padded) != len(whole) or any(
        n not in (1, m) for n, m in zip(padded, whole, strict=True)
    ):
        return np.ones(shape)
    weights = _people(part, target, whole) * ~part.traced.masked(target.site)
    # In a wide table, one mean may serve all of a subject's columns.
    shared = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return weights.sum(axis=shared).reshape(shape)


class _Rows:
    """A site's population mean on each row, and what each row counts for.

    A categorical outcome gives its cumulative probabilities, and a binomial one, if a `proportion`
    is wanted, its mean per trial.
    """

    def __init__(
        self, part: BoundModel, site: str, changes: Changes, proportion: bool, times: Any = None
    ) -> None:
        traced = part.traced
        self.target = target = Estimand(
            part, site, changed(traced, traced.call, changes), None, times
        )
        shape = target.shape[:-1] if target.classes or times is not None else target.shape
        weights, self._trials = _row_weights(part, target, shape), np.ones(())
        if proportion and not target.classes and target.trials is not None:
            self._trials, weights = np.maximum(target.trials, 1), weights * target.trials
        self._weights = weights.ravel()

    def prepare(self, *params: Params) -> tuple[np.ndarray, np.ndarray, Function]:
        """Return which rows count, their weights, and their means as `Estimand.mean` gives them."""
        mean = self.target.mean(*params)

        def rows(values: Params) -> np.ndarray:
            means = mean(values) / self._trials
            means = np.cumsum(means, axis=-1)[..., :-1] if self.target.classes else means
            return means.reshape(len(self._weights), -1)

        used = (self._weights > 0) & ~np.isnan(rows(params[0])).any(axis=1)
        return used, self._weights[used], lambda values: rows(values)[used]


def contrast(
    source: Fit | Likelihood,
    site: str,
    treated: Changes,
    control: Changes,
    *,
    scale: str = "difference",
    times: Any = None,
    params: Any = None,
    level: float = 0.95,
    draws: int = 500,
    seed: int = 0,
) -> pd.DataFrame:
    """Compare a site's population average under two sets of the model's arguments.

    Each average is over the effects and over the rows, with `counts` and `weights`; the masked rows
    of an outcome are left out. A categorical outcome gives one contrast for each cumulative
    probability.

    Parameters
    ----------
    treated, control
        The arguments to change, by name, such as ``{"drug": 1}`` and ``{"drug": 0}``.
    scale
        "difference", "ratio" or "odds_ratio". For the last, a binomial outcome is averaged per
        trial; otherwise per row.
    times
        For an `EventTime`, compare the probabilities of surviving to each of these times.
    source, params, level, draws, seed
        As for `predict`.
    """
    known, compare = Source.of(source, params), _chosen("scale", scale, _SCALES)
    parts = known.lik.parts
    arms = [
        [_Rows(part, site, changes, scale == "odds_ratio", times) for part in parts]
        for changes in (treated, control)
    ]

    target = arms[0][0].target
    if (
        scale == "odds_ratio"
        and parts[0].traced.sites[target.site].support == Support.DISCRETE
        and target.trials is None
    ):
        raise StructureError(
            f"An odds ratio needs probabilities, and {site!r} is a count without a known number of "
            "trials. Use the ratio, or make the probability a deterministic site."
        )

    def prepare(*points: Params) -> Function:
        means = [[rows.prepare(*points)[1:] for rows in arm] for arm in arms]
        totals = parts.add_up(np.array([sum(weights.sum() for weights, _ in arm) for arm in means]))

        def averages(values: Params) -> np.ndarray:
            sums = [sum(weights @ mean(values) for weights, mean in arm) for arm in means]
            return parts.add_up(np.array(sums)) / totals[:, None]

        both = averages(points[0])
        if scale == "odds_ratio" and (bad := both[(both <= 0) | (both >= 1)]).size:
            raise StructureError(
                f"An odds ratio needs probabilities, and {site!r} averages {bad[0]:.3g}."
            )
        if scale == "ratio" and not both[1].all():
            raise StructureError(f"{site!r} averages 0 under `control`, so there is no ratio.")
        return lambda values: np.vstack([pair := averages(values), compare(*pair)])

    columns = known.summarise(prepare, level, draws, seed)
    index: Any = ["treated", "control", scale]
    if target.times is not None:
        index = pd.MultiIndex.from_product([index, target.times], names=["", "time"])
    elif target.classes:
        cuts = range(target.shape[-1] - 1)
        index = pd.MultiIndex.from_product([index, cuts], names=["", "at most"])
    return tabulate(
        columns, index, f"Population average of {site}, with {100 * level:g}% intervals."
    )


def _numbers(design: Any) -> pd.DataFrame:
    try:
        if hasattr(design, "columns"):
            design = {name: np.asarray(design[name]) for name in design.columns}
        return pd.DataFrame(design if isinstance(design, dict) else np.asarray(design), dtype=float)
    except (TypeError, ValueError) as error:
        raise StructureError(
            f"`design` must be a table of numbers ({error}). pandas.get_dummies codes a factor."
        ) from None


def _least_squares(matrix: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the matrix that takes outcomes to their weighted regression's coefficients."""
    if not np.isfinite(matrix).all():
        raise StructureError("`design` has a missing value in a row that counts. Fill it in.")
    roots, norms = np.sqrt(weights), np.maximum(np.linalg.norm(matrix, axis=0), 1e-300)
    if np.linalg.matrix_rank(matrix / norms) < len(norms):
        raise StructureError(
            "`design` has a redundant column. Drop it; a categorical outcome needs no intercept."
        )
    return np.linalg.pinv(matrix / norms * roots[:, None]) * roots / norms[:, None]


def average_coefficients(
    source: Fit | Likelihood,
    site: str,
    design: Any,
    link: str,
    *,
    data: Changes = None,
    params: Any = None,
    level: float = 0.95,
    draws: int = 500,
    seed: int = 0,
) -> pd.DataFrame:
    """Return the coefficients of the marginal model that the conditional one implies.

    They are the least-squares fit of the linked population means to the design, and estimate what
    GEE does. A categorical outcome gets a cumulative link, with one intercept per cut point added.

    Parameters
    ----------
    design
        An array or DataFrame with a row for each element of the site.
    link
        "identity", "log", "logit", "probit" or "cloglog".
    source, data, params, level, draws, seed
        As for `predict`.
    """
    known, linked = Source.of(source, params), _chosen("link", link, _LINKS)
    part = known.lik.parts.only("average_coefficients") if data is None else known.lik.parts[0]
    rows = _Rows(part, site, data, link not in ("identity", "log"))
    table, shape = _numbers(design), rows.target.shape
    size, cuts = (
        (np.prod(shape[:-1]), shape[-1] - 1) if rows.target.classes else (np.prod(shape), 1)
    )
    if len(table) != size:
        raise StructureError(f"`design` has {len(table)} rows, but {site!r} has {size:.0f}.")
    matrix, names = np.repeat(table.to_numpy(), cuts, axis=0), list(table.columns)
    if rows.target.classes:
        matrix = np.hstack([np.tile(np.eye(cuts), (len(table), 1)), matrix])
        names = [f"at most {k}" for k in range(cuts)] + names

    def prepare(*points: Params) -> Function:
        used, weights, mean = rows.prepare(*points)
        solver = _least_squares(matrix[np.repeat(used, cuts)], np.repeat(weights, cuts))
        with np.errstate(all="ignore"):
            means = mean(points[0])
            if (bad := means[~np.isfinite(linked(means))]).size:
                raise StructureError(
                    f"The {link} link cannot take the mean {bad[0]:.3g} of {site!r}. Use another."
                )
        return lambda values: solver @ linked(mean(values)).ravel()

    columns = known.summarise(prepare, level, draws, seed)
    return tabulate(
        columns, names, f"Population-averaged {link} coefficients; {100 * level:g}% intervals."
    )
