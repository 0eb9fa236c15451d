"""Tests of remarg.newdata."""
