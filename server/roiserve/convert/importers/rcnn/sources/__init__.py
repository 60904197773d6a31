"""Reads each framework's checkpoints. All that is particular to one is in its `Source`."""
