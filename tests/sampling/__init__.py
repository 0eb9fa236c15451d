"""Tests of remarg.sampling."""
