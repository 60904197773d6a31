"""Builds our network from a `Description`. Nothing here asks which source gave it."""
