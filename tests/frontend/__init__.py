"""Tests of remarg.frontend."""
