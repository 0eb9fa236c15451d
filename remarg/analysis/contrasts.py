"""Population-averaged effects that a conditional model implies."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from remarg.analysis.prediction import Changes, typical
from remarg.analysis.sources import Params, Source, tabulate
from remarg.analysis.targets import Target
from remarg.errors import StructureError
from remarg.inference.fit import Fit
from remarg.likelihood.likelihood import Likelihood
from remarg.likelihood.part import Part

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
    if name not in options:
        raise StructureError(f"`{argument}` must be one of {list(options)}, not {name!r}.")
    return options[name]


class _Rows:
    """A site's population mean on each row, and what each row counts for.

    A categorical outcome gives its cumulative probabilities, and a binomial one, if a `proportion`
    is wanted, its mean per trial.
    """

    def __init__(
        self, known: Source, part: Part, site: str, changes: Changes, proportion: bool
    ) -> None:
        target = Target(part, site, part.traced.call.changed(changes), None)
        self._mean, self.classes = target.mean(typical(known)), target.classes
        shape = target.shape[:-1] if target.classes else target.shape
        self.weights, self._trials = np.ones(shape), np.ones(())
        if shape == part.traced.sites[target.site].shape:
            mask, owner = (
                part.traced.known("mask", target.site),
                target.part.proved.owners[target.term],
            )
            owner = part.declared.get(target.site, owner[..., 0] if target.classes else owner)
            if owner.max() < len(part.subjects):
                self.weights = np.append(part.subjects.multipliers, 1)[owner]
            self.weights = self.weights * (1 if mask is None else mask)
        if proportion and not target.classes and target.trials is not None:
            self._trials = np.maximum(target.trials, 1)
            self.weights = self.weights * target.trials
        self.weights = self.weights.ravel()

    def __call__(self, params: Params) -> np.ndarray:
        mean = self._mean(params) / self._trials
        mean = np.cumsum(mean, axis=-1)[..., :-1] if self.classes else mean
        return mean.reshape(len(self.weights), -1)


def contrast(
    source: Fit | Likelihood,
    site: str,
    treated: Changes,
    control: Changes,
    *,
    scale: str = "difference",
    params: Any = None,
    level: float = 0.95,
    draws: int = 500,
    seed: int = 0,
) -> pd.DataFrame:
    """Compare a site's population average under two sets of the model's arguments.

    Each average is over the effects and over the rows, with `counts` and `weights`. A categorical
    outcome gives one contrast for each cumulative probability.

    Parameters
    ----------
    treated, control
        The arguments to change, by name, such as ``{"drug": 1}`` and ``{"drug": 0}``.
    scale
        "difference", "ratio" or "odds_ratio".
    source, params, level, draws, seed
        As for `predict`.
    """
    known, compare = Source.of(source, params), _chosen("scale", scale, _SCALES)
    parts = known.lik.parts
    arms = [
        [_Rows(known, part, site, changes, scale == "odds_ratio") for part in parts]
        for changes in (treated, control)
    ]

    def averages(values: Params) -> np.ndarray:
        sums = [sum(rows.weights @ rows(values) for rows in arm) for arm in arms]
        totals = [sum(rows.weights.sum() for rows in arm) for arm in arms]
        a, b = parts.add_up(np.array(sums)) / parts.add_up(np.array(totals))[:, None]
        if scale == "odds_ratio" and not np.all((0 < a) & (a < 1) & (0 < b) & (b < 1)):
            raise StructureError(
                f"An odds ratio needs probabilities, and {site!r} averages {a[0]:.3g}."
            )
        return np.stack([a, b, compare(a, b)])

    columns = known.summarise(averages, level, draws, seed)
    index: Any = ["treated", "control", scale]
    if arms[0][0].classes:
        index = pd.MultiIndex.from_product(
            [index, range(columns["se"].shape[1])], names=["", "at most"]
        )
    return tabulate(
        columns, index, f"Population average of {site}, with {100 * level:g}% intervals."
    )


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
    rows, design = (
        _Rows(known, part, site, data, link not in ("identity", "log")),
        pd.DataFrame(design),
    )
    if len(design) != len(rows.weights):
        raise StructureError(
            f"`design` has {len(design)} rows, but {site!r} has {len(rows.weights)}."
        )
    used, cuts = rows.weights > 0, rows(typical(known)).shape[1]
    matrix, names = np.repeat(design.to_numpy(float)[used], cuts, axis=0), list(design.columns)
    if rows.classes:
        matrix = np.hstack([np.tile(np.eye(cuts), (used.sum(), 1)), matrix])
        names = [f"at most {k}" for k in range(cuts)] + names
    roots = np.sqrt(np.repeat(rows.weights[used], cuts))
    if not np.isfinite(matrix).all() or np.linalg.matrix_rank(matrix) < len(names):
        raise StructureError("`design` has a NaN or a redundant column. Drop it.")
    solver = np.linalg.pinv(matrix * roots[:, None]) * roots
    columns = known.summarise(
        lambda values: solver @ linked(rows(values)[used]).ravel(), level, draws, seed
    )
    return tabulate(
        columns, names, f"Population-averaged {link} coefficients; {100 * level:g}% intervals."
    )
