"""What differs between arviz 0.23 and arviz 1: the container, `az.loo` and `az.loo_pit`."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from arviz import ELPDData
    from xarray import Dataset

_LOO_PIT_BLOCKER = "loo_pit_needs_predictive_same"  # arviz 1 shows this name in its error


def _is_old() -> bool:
    return version("arviz").startswith("0.")


def container(groups: Mapping[str, Any]) -> Any:
    """Return datasets by group as the installed arviz's own container."""
    if _is_old():
        import arviz

        return arviz.InferenceData(**groups)
    import xarray

    return xarray.DataTree.from_dict(dict(groups))


def barred_from_loo_pit(groups: Mapping[str, "Dataset"]) -> dict[str, "Dataset"]:
    """Return `log_likelihood` and `observed_data` in a form that `az.loo` takes, not `az.loo_pit`.

    `az.loo_pit` weights the predictive draws by the rows' log likelihoods, which are given the
    fitted effects, so for new subjects' draws it would be wrong. arviz 0.23 refuses rows with a
    further axis, and arviz 1 refuses an unlabelled axis that the observed data have as a scalar.
    """
    rows, observed = groups["log_likelihood"], groups["observed_data"]
    names = [name for name in groups["posterior_predictive"] if name in rows]
    longer = {name: rows[name].expand_dims(_LOO_PIT_BLOCKER, axis=-1) for name in names}
    marked = observed.assign_coords({_LOO_PIT_BLOCKER: 0})
    return {"log_likelihood": rows.assign(longer), "observed_data": marked}


def pointwise_loo(groups: Mapping[str, Any]) -> tuple["ELPDData", np.ndarray]:
    """Return `az.loo`'s result for some groups, and a copy of its pointwise log densities."""
    import arviz

    result = arviz.loo(container(groups), pointwise=True, **({"scale": "log"} if _is_old() else {}))
    return result, np.array(result["loo_i" if _is_old() else "elpd_i"])


def amend_loo(
    result: "ELPDData", elpd: np.ndarray, k: np.ndarray, fitted: np.ndarray, changed: np.ndarray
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
    pointwise, total, p = ("loo_i", "elpd_loo", "p_loo") if _is_old() else ("elpd_i", "elpd", "p")
    result[pointwise].values[:], result["pareto_k"].values[:] = elpd, k
    result[total], result[p] = elpd.sum(), np.sum(fitted - elpd)
    # arviz 1 takes the sample variance, and 0.23 divides by n.
    result["se"] = np.sqrt(len(elpd) * elpd.var(ddof=int(not _is_old() and len(elpd) > 1)))
    result["warning"] = bool(np.any(k > result["good_k"]))
    if not _is_old():
        kept = result["pareto_k"].copy(data=~changed)
        result["log_weights"] = result["log_weights"].where(kept)  # NaN, as after az.reloo
