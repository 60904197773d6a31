"""Bytes to upright RGB pixels, and the canvas that each image is padded to."""
