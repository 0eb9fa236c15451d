"""Tests of remarg.fitting."""
