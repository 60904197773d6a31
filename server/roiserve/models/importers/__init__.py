"""Other frameworks' checkpoints to our models."""
