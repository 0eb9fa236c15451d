"""Distributions that numpyro lacks: effects on a finite set, and event times."""
