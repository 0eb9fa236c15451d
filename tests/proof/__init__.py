"""Tests of remarg.proof."""
