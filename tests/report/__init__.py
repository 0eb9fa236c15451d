"""Tests of remarg.report."""
