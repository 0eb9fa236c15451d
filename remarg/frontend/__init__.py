"""From a numpyro model and its data to a graph of the arrays at each of its sites."""
