"""Tests of remarg.terms."""
