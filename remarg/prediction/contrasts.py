"""Population-averaged effects that a conditional model implies.

Both functions take a fit or draws, average a site over the effects row by row, and return a table:
`contrast` compares two settings, and `average_coefficients` regresses the means on a design.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from remarg.errors import StructureError
from remarg.fitting.result import Fit
from remarg.frontend.sites import Support
from remarg.likelihood.bound import TINY, BoundModel
from remarg.likelihood.likelihood import Likelihood
from remarg.newdata.arguments import Changes, changed
from remarg.newdata.estimand import Estimand
from remarg.prediction.sources import Function, Params, Source, position

_SCALES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "difference": np.subtract,
    "ratio": np.divide,
    "odds_ratio": lambda a, b: a * (1 - b) / (b * (1 - a)),
}
_LINKS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "identity": np.asarray,
    "log": np.log,
    "logit": special.logit,
    "probit": special.ndtri,
    "cloglog": lambda p: np.log(-np.log1p(-p)),
}


class _Rows:
    """A site's population mean on each row, and what each row counts for.

    A categorical outcome gives its cumulative probabilities, and a binomial one, if a `proportion`
    is wanted, its mean per trial.
    """

    def __init__(
        self, part: BoundModel, site: str, data: Changes, proportion: bool, times: ArrayLike | None
    ) -> None:
        new = changed(part, part.working_call, data)
        self.estimand = estimand = Estimand(part, site, new, None, times)
        weights, self._trials = estimand.row_weights(), np.ones(())
        if proportion and not estimand.classes and estimand.trials is not None:
            self._trials, weights = np.maximum(estimand.trials, 1), weights * estimand.trials
        self._weights = weights.ravel()

    def prepare(self, *params: Params) -> tuple[np.ndarray, np.ndarray, Function]:
        """Return which rows count, their weights, and their means as `Estimand.mean` gives them."""
        mean = self.estimand.mean(*params)

        def rows(values: Params) -> np.ndarray:
            means = mean(values) / self._trials
            means = np.cumsum(means, axis=-1)[..., :-1] if self.estimand.classes else means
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
    times: ArrayLike | None = None,
    params: object = None,
    level: float = 0.95,
    draws: int = 500,
    seed: int = 0,
    progress_bar: bool | None = None,
) -> pd.DataFrame:
    """Compare a site's population average under two sets of the model's arguments.

    Each average is over the effects and over the rows, with `counts` and `weights`; the masked rows
    of an outcome are left out. A categorical outcome gives one contrast for each cumulative
    probability.

    Parameters
    ----------
    source : Fit or Likelihood
        The result of `fit_ml` or `fit_map`; or a likelihood, with `params`.
    site : str
        An observed or a deterministic site.
    treated, control : dict or DataFrame
        The arguments to change, by name, such as ``{"drug": 1}`` and ``{"drug": 0}``.
    scale : {"difference", "ratio", "odds_ratio"}, default "difference"
        For the last, a binomial outcome is averaged per trial; otherwise per row.
    times : array_like, optional
        For an `EventTime`, compare the probabilities of surviving to each of these times.
    params : dict or arviz container, optional
        For a likelihood: the parameters' values by site, or posterior draws of them, either in a
        container or in a dict with the draws on each first axis.
    level : float, default 0.95
        The coverage of the intervals.
    draws : int, default 500
        The most draws of the parameters that the intervals rest on.
    seed : int, default 0
        The seed of those draws.
    progress_bar : bool, optional
        Whether to show a progress bar. By default only on a terminal or in a notebook.

    Returns
    -------
    pandas.DataFrame
        The columns "estimate", "se", "lower" and "upper", for the rows "treated", "control" and the
        scale. Times or cut points make a second level of the index.

    Raises
    ------
    StructureError
        If an argument is invalid, or the averages have no ratio or odds ratio.
    AccuracyError
        If a mean over the effects does not settle as the rule is refined.

    Examples
    --------
    >>> import remarg
    >>> from remarg_models import environment
    >>> fit = remarg.fit_ml(environment.likelihood())
    >>> table = remarg.contrast(fit, "y", {"taxes": 1}, {"taxes": 0}, scale="odds_ratio")
    >>> table["estimate"].round(2).to_dict()
    {'treated': 0.31, 'control': 0.29, 'odds_ratio': 1.11}
    """
    known = Source.of(source, params)
    position("scale", scale, _SCALES)
    parts = known.lik.parts
    arms = [
        [_Rows(part, site, changes, scale == "odds_ratio", times) for part in parts]
        for changes in (treated, control)
    ]
    estimand = arms[0][0].estimand
    is_count = parts[0].sites[estimand.site].support == Support.DISCRETE
    if scale == "odds_ratio" and is_count and estimand.trials is None:
        raise StructureError(
            f"An odds ratio needs probabilities, and {site!r} is a count without a known number of "
            "trials. Use the ratio, or make the probability a deterministic site."
        )

    def prepare(*points: Params) -> Function:
        means = [[rows.prepare(*points) for rows in arm] for arm in arms]
        totals = parts.add_up(np.array([sum(w.sum() for _, w, _ in arm) for arm in means]))

        def averages(values: Params) -> np.ndarray:
            sums = [sum(weights @ mean(values) for _, weights, mean in arm) for arm in means]
            return parts.add_up(np.array(sums)) / totals[:, None]

        both = averages(points[0])
        if scale == "odds_ratio" and (bad := both[(both <= 0) | (both >= 1)]).size:
            raise StructureError(
                f"An odds ratio needs probabilities, and {site!r} averages {bad[0]:.3g}."
            )
        if scale == "ratio" and not both[1].all():
            raise StructureError(f"{site!r} averages 0 under `control`, so there is no ratio.")
        return lambda values: np.vstack([pair := averages(values), _SCALES[scale](*pair)])

    summary = known.summarise(prepare, level, draws, seed, progress_bar)
    index = pd.Index(["treated", "control", scale])
    if estimand.times is not None:
        index = pd.MultiIndex.from_product([index, estimand.times], names=["", "time"])
    elif estimand.classes:
        cuts = range(estimand.shape[-1] - 1)
        index = pd.MultiIndex.from_product([index, cuts], names=["", "at most"])
    note = f"Population average of {site}, with {100 * level:g}% intervals."
    return summary.tabulate(index, note)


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
    # Columns of unit length keep the test of rank independent of their units.
    roots, norms = np.sqrt(weights), np.maximum(np.linalg.norm(matrix, axis=0), TINY)
    if np.linalg.matrix_rank(matrix / norms) < len(norms):
        raise StructureError(
            "`design` has a redundant column. Drop it; a categorical outcome needs no intercept."
        )
    return np.linalg.pinv(matrix / norms * roots[:, None]) * roots / norms[:, None]


def average_coefficients(
    source: Fit | Likelihood,
    site: str,
    design: ArrayLike | pd.DataFrame,
    link: str,
    *,
    data: Changes = None,
    params: object = None,
    level: float = 0.95,
    draws: int = 500,
    seed: int = 0,
    progress_bar: bool | None = None,
) -> pd.DataFrame:
    """Return the coefficients of the marginal model that the conditional one implies.

    They are the least-squares fit of the linked population means to the design, and estimate what
    GEE does. A categorical outcome gets a cumulative link, with one intercept per cut point added.

    Parameters
    ----------
    source : Fit or Likelihood
        The result of `fit_ml` or `fit_map`; or a likelihood, with `params`.
    site : str
        An observed or a deterministic site.
    design : array_like or DataFrame
        The marginal model's columns, with a row for each element of the site.
    link : {"identity", "log", "logit", "probit", "cloglog"}
        The marginal model's link. Under the last three a binomial mean is taken per trial.
    data : dict or DataFrame, optional
        Other arguments for the model, by name. By default the rows are the fitted ones.
    params : dict or arviz container, optional
        For a likelihood: the parameters' values by site, or posterior draws of them, either in a
        container or in a dict with the draws on each first axis.
    level : float, default 0.95
        The coverage of the intervals.
    draws : int, default 500
        The most draws of the parameters that the intervals rest on.
    seed : int, default 0
        The seed of those draws.
    progress_bar : bool, optional
        Whether to show a progress bar. By default only on a terminal or in a notebook.

    Returns
    -------
    pandas.DataFrame
        The columns "estimate", "se", "lower" and "upper", with a row for each coefficient.

    Raises
    ------
    StructureError
        If an argument is invalid, the design has a gap or a redundant column, or a mean is outside
        the domain of the link.
    AccuracyError
        If a mean over the effects does not settle as the rule is refined.

    Examples
    --------
    The population's log odds ratio is about half of a person's own:

    >>> import pandas as pd
    >>> import remarg
    >>> from remarg_models import environment
    >>> fit = remarg.fit_ml(environment.likelihood())
    >>> design = pd.DataFrame({"intercept": 1, "taxes": environment.data()["taxes"]})
    >>> table = remarg.average_coefficients(fit, "y", design, "logit")
    >>> round(float(table.loc["taxes", "estimate"]), 2), round(float(fit.params["beta"]), 2)
    (0.1, 0.21)
    """
    known = Source.of(source, params)
    position("link", link, _LINKS)
    part = known.lik.parts.only("average_coefficients") if data is None else known.lik.parts[0]
    rows = _Rows(part, site, data, link not in ("identity", "log"), None)
    table, estimand = _numbers(design), rows.estimand
    size, cuts = np.prod(estimand.row_shape), estimand.shape[-1] - 1 if estimand.classes else 1
    if len(table) != size:
        raise StructureError(f"`design` has {len(table)} rows, but {site!r} has {size:.0f}.")
    matrix, names = np.repeat(table.to_numpy(), cuts, axis=0), list(table.columns)
    if estimand.classes:
        matrix = np.hstack([np.tile(np.eye(cuts), (len(table), 1)), matrix])
        names = [f"at most {k}" for k in range(cuts)] + names

    def prepare(*points: Params) -> Function:
        used, weights, mean = rows.prepare(*points)
        solver = _least_squares(matrix[np.repeat(used, cuts)], np.repeat(weights, cuts))
        with np.errstate(all="ignore"):
            means = mean(points[0])
            if (bad := means[~np.isfinite(_LINKS[link](means))]).size:
                raise StructureError(
                    f"The {link} link cannot take the mean {bad[0]:.3g} of {site!r}. Use another."
                )
        return lambda values: solver @ _LINKS[link](mean(values)).ravel()

    summary = known.summarise(prepare, level, draws, seed, progress_bar)
    note = f"Population-averaged {link} coefficients; {100 * level:g}% intervals."
    return summary.tabulate(names, note)
