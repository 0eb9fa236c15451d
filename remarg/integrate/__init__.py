"""The integrators: one module for each method, and the plan that chooses among them."""
