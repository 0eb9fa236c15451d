"""Tests of remarg.integrate."""
