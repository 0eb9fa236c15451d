"""Tests of remarg.prediction."""
