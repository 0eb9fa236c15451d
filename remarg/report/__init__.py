"""Results as arviz containers and as figures."""
