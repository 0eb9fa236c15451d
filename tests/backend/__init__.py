"""Tests of remarg.backend."""
