"""What holds of the package as a whole."""

import subprocess
import sys

import jax
import pytest
import reference_models
from remarg_models import environment

import remarg


def test_importing_loads_neither_arviz_nor_matplotlib():
    code = "import sys, remarg; sys.exit(bool({'matplotlib', 'arviz'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_factor_works_when_arviz_was_imported_first():
    code = "import arviz, numpyro.distributions, remarg; numpyro.factor('marginal', 0.0)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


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
