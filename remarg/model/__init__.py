"""From a numpyro model and its data to a proved, compiled integrand."""
