"""Keeps an earlier run's file where a new one must not replace it."""

import logging
from itertools import count
from pathlib import Path

from roiserve_common.image_files import SPARE_SUFFIX
from roiserve_common.terminal import printable

_log = logging.getLogger("roiserve_client")


def path_for_results(path: Path, answered: int, total: int) -> Path:
    """Where to write a run's results. Only a run with no failure replaces an earlier file."""
    if answered < total and has_content(path):
        return path_beside(path, f"{total - answered} of {total} images failed")
    return path


def path_beside(path: Path, cause: str) -> Path:
    """An unused path next to one that is kept. A warning names both."""
    names = (f"{path.name}{f'.{copy}' if copy > 1 else ''}{SPARE_SUFFIX}" for copy in count(1))
    spare = next(candidate for candidate in map(path.with_name, names) if not candidate.exists())
    _log.warning("%s", printable(f"warning: kept {path}, since {cause}; this run goes to {spare}"))
    return spare


def has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0
