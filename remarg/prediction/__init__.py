"""What follows a fit: predictions, contrasts, simulation and the bootstrap."""
