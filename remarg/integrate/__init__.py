"""Integrals over independent units, in pure JAX: rules, mode search, refinement, gradients."""
