"""The API's limits that the client applies before it sends anything."""

MAX_BYTES = 64 << 20
"""The most that one image, or one batch of them, may have."""
MAX_PIXELS = 128_000_000
