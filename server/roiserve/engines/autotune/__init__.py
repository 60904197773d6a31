"""Checks and times CUDA's fast paths on the user's own GPU, before they serve."""
