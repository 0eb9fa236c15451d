"""Traced programs: flattening, constant folding, hoisting and compiling."""
