"""Traced programs as graphs: building them, simplifying them and evaluating them in numpy."""
