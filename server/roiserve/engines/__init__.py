"""Ways to run a detector."""
