"""The proof that a likelihood factorises, and the grouping into units that it finds."""
