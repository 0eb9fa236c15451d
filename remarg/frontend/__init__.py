"""From a numpyro model and its data to a table, compiled integrand."""
