"""What remarg needs to know of the inside of `az.loo` and `az.loo_pit`.

The functions take groups of a container, or a result of `az.loo`, and return or amend their like.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from remarg.report.datasets import container

if TYPE_CHECKING:
    from arviz import ELPDData
    from xarray import Dataset

_LOO_PIT_BLOCKER = "loo_pit_needs_predictive_same"  # arviz shows this name in its error


def barred_from_loo_pit(groups: Mapping[str, Dataset]) -> dict[str, Dataset]:
    """Return `log_likelihood` and `observed_data` in a form that `az.loo` takes, not `az.loo_pit`.

    `az.loo_pit` weights the predictive draws by the rows' log likelihoods, which are given the
    fitted effects, so for new subjects' draws it would be wrong. It refuses rows with an unlabelled
    axis that the observed data have as a scalar.
    """
    rows, observed = groups["log_likelihood"], groups["observed_data"]
    names = [name for name in groups["posterior_predictive"] if name in rows]
    longer = {name: rows[name].expand_dims(_LOO_PIT_BLOCKER, axis=-1) for name in names}
    marked = observed.assign_coords({_LOO_PIT_BLOCKER: 0})
    return {"log_likelihood": rows.assign(longer), "observed_data": marked}


def pointwise_loo(groups: Mapping[str, Dataset]) -> tuple[ELPDData, np.ndarray]:
    """Return `az.loo`'s result for some groups, and a copy of its pointwise log densities."""
    import arviz

    result = arviz.loo(container(groups), pointwise=True)
    return result, np.array(result.elpd_i)


def amend_loo(
    result: ELPDData, elpd: np.ndarray, k: np.ndarray, fitted: np.ndarray, changed: np.ndarray
) -> None:
    """Give a result other pointwise log densities and Pareto k's, and add it up again.

    Parameters
    ----------
    fitted
        The log densities under the full posterior, which exceed `elpd` by the effective number of
        parameters.
    changed
        The entries that the importance weights no longer stand for.
    """
    result.elpd_i.values[:], result.pareto_k.values[:] = elpd, k
    result.elpd, result.p = elpd.sum(), np.sum(fitted - elpd)
    result.se = np.sqrt(len(elpd) * elpd.var(ddof=int(len(elpd) > 1)))
    result.warning = bool(np.any(k > result.good_k))
    kept = result.pareto_k.copy(data=~changed)
    result.log_weights = result.log_weights.where(kept)  # NaN, as after az.reloo
