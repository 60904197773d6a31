"""The process-wide settings that our commands make, and that the library must not."""

from roiserve.system.allocator import keep_freed_memory


def tune_process() -> None:
    """Sets up the allocator and the image codecs, for a command that runs a model."""
    from roiserve.images.loader import configure_codecs  # slow to import

    keep_freed_memory()
    configure_codecs()
