"""Maximum likelihood, posterior modes and NUTS on a likelihood."""
