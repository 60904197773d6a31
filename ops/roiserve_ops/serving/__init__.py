"""Kernels that only the roiserve server uses. They are not public, and change with it."""
