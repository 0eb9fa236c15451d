"""The handler, and the likelihoods of a model on its data."""
