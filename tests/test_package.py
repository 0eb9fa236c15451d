"""What holds of the package as a whole."""

import inspect
import subprocess
import sys
from pathlib import Path

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import reference_models
from remarg_models import environment, free_throws

import remarg


def test_importing_loads_neither_arviz_nor_matplotlib():
    code = "import sys, remarg; sys.exit(bool({'matplotlib', 'arviz'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_factor_works_when_arviz_was_imported_first():
    code = "import arviz, numpyro.distributions, remarg; numpyro.factor('marginal', 0.0)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_posterior_that_the_first_release_saved_still_serves():
    # The expected values are what that release and arviz 0.23 made of the file.
    idata = az.from_netcdf(Path(__file__).parent / "data" / "posterior_0.1.0.nc")
    assert set(idata.children) == {"posterior", "log_likelihood", "sample_stats", "observed_data"}
    assert az.loo(idata).elpd == pytest.approx(-41.217, abs=0.05)
    table = remarg.predict(free_throws.likelihood(), "p", params=idata)
    assert table["estimate"].iloc[:3].tolist() == pytest.approx([0.79453, 0.77126, 0.65434], 1e-4)


def test_annotations_are_never_evaluated():
    def model(x: OnlyForCheckers, y=None):  # noqa: F821
        u = numpyro.sample("u", dist.Normal().expand([2]))
        numpyro.sample("y", dist.Normal(x + u), obs=y)

    lik = remarg.marginalize(model, "u").bind(np.zeros(2), np.ones(2))
    table = remarg.predict(lik, "y", {"x": np.full(2, 3.0)}, population=True)
    assert table["estimate"].tolist() == pytest.approx([3, 3])
    public = [getattr(remarg, name) for name in remarg.__all__]
    assert all(inspect.signature(each).parameters for each in filter(inspect.isfunction, public))


def test_float32_is_refused():
    lik = environment.likelihood()
    for call in (environment.likelihood, lambda: remarg.fit_ml(lik)):
        with jax.enable_x64(False), pytest.raises(remarg.RemargError, match="float64"):
            call()


def test_new_data_of_the_same_shape_compile_nothing(caplog):
    case = reference_models.cbpp
    marginal, data = remarg.marginalize(case.model, case.effects), case.data()
    first = remarg.fit_ml(marginal.bind(**data))
    with jax.log_compiles():
        second = remarg.fit_ml(marginal.bind(**{name: rows[::-1] for name, rows in data.items()}))
    assert [record for record in caplog.records if "ompil" in record.message] == []
    assert second.log_likelihood == pytest.approx(first.log_likelihood, abs=1e-6)
