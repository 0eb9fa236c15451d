"""The path for an accelerator, run on the CPU."""

import pytest
from remarg_models import environment

import remarg
from remarg.backend import devices, hybrid_jit


@pytest.mark.slow
def test_a_fit_that_is_compiled_whole_is_the_published_one(monkeypatch):
    for module in (devices, hybrid_jit):
        monkeypatch.setattr(module, "is_accelerator", lambda _: True)
    monkeypatch.setattr(hybrid_jit, "_translate", None)  # so that nothing can be interpreted
    fit = remarg.fit_ml(environment.likelihood())
    assert fit.log_likelihood == pytest.approx(-1260.407, abs=1e-3)
    assert (fit.params["beta"], fit.se["beta"]) == pytest.approx((0.210, 0.130), abs=1e-3)
