"""What follows a fit: the effects per draw, predictions, contrasts and simulation."""
