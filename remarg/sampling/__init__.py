"""NUTS on the marginal posterior."""
