"""Tests of remarg.distributions."""
