"""Integrate the random effects out of a numpyro model, to a stated tolerance.

Importing remarg turns on JAX's float64, because float32 gives wrong likelihoods on ordinary data.
"""

import jax

from remarg.distributions.discrete import Discrete
from remarg.distributions.event_time import EventTime
from remarg.errors import AccuracyError, FitError, RemargError, StructureError
from remarg.fitting.maximum import fit_map, fit_ml
from remarg.fitting.profile import profile
from remarg.fitting.ratio_test import lr_test
from remarg.fitting.result import Fit
from remarg.fitting.variant_fits import compare_fits, fit_variant
from remarg.fitting.wald import wald_test
from remarg.integrate.fixed_rules import GaussHermite, Laplace
from remarg.likelihood.handler import marginalize
from remarg.likelihood.likelihood import Likelihood, combine
from remarg.prediction.contrasts import average_coefficients, contrast
from remarg.prediction.predict import predict
from remarg.prediction.residuals import residuals
from remarg.prediction.simulation import bootstrap, simulate
from remarg.report.cross_validation import loo
from remarg.report.integrand_plot import plot_integrand
from remarg.report.likelihood_plots import plot_error, plot_variants
from remarg.report.posterior import nuts, to_arviz
from remarg.report.residual_plots import plot_residuals
from remarg.report.state_plot import plot_states
from remarg.report.subject_plots import plot_curves, plot_effects, plot_shrinkage

jax.config.update("jax_enable_x64", True)

__all__ = [
    "AccuracyError",
    "Discrete",
    "EventTime",
    "Fit",
    "FitError",
    "GaussHermite",
    "Laplace",
    "Likelihood",
    "RemargError",
    "StructureError",
    "average_coefficients",
    "bootstrap",
    "combine",
    "compare_fits",
    "contrast",
    "fit_map",
    "fit_ml",
    "fit_variant",
    "loo",
    "lr_test",
    "marginalize",
    "nuts",
    "plot_curves",
    "plot_effects",
    "plot_error",
    "plot_integrand",
    "plot_residuals",
    "plot_shrinkage",
    "plot_states",
    "plot_variants",
    "predict",
    "profile",
    "residuals",
    "simulate",
    "to_arviz",
    "wald_test",
]
