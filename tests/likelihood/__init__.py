"""Tests of remarg.likelihood."""
