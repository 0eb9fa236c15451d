"""Tests of remarg.ir."""
