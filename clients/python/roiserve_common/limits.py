"""The API's limits on an image. The client applies them before it sends anything."""

MAX_IMAGE_BYTES = 64 << 20
"""The most that one image, or one batch of them, may have."""
MAX_PIXELS = 128_000_000
