"""Integrate the random effects out of a numpyro model, to a stated tolerance.

Importing remarg turns on JAX's float64, because float32 gives wrong likelihoods on ordinary data.
"""

import jax

from remarg.distributions.discrete import Discrete
from remarg.distributions.event_time import EventTime
from remarg.errors import AccuracyError, FitError, RemargError, StructureError
from remarg.inference.fit import Fit
from remarg.inference.fitting import fit_map, fit_ml
from remarg.likelihood.handler import marginalize
from remarg.likelihood.likelihood import Likelihood, combine
from remarg.quadrature.rules import GaussHermite, Laplace

jax.config.update("jax_enable_x64", True)
