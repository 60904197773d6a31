"""All that the server's package takes from the client, beyond its public names.

The two are released together. Other programs should not import this module, which may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from roiserve_client._bands import (
    Range,
    automatic_range,
    check_sample_type,
    checked_bands,
    checked_range,
    is_transparency,
    pick_bands,
    strips,
    to_eight_bits,
)
from roiserve_client._cli import COMMANDS, as_a_program, run_command
from roiserve_client._cli.help import new_parser, overview
from roiserve_client._cli.options import connect
from roiserve_client._cli.printing import discard_output
from roiserve_client._connection import DEFAULT_SERVER
from roiserve_client._credentials import read_authorities, read_identity, read_tokens
from roiserve_client._drawing import Outlined, draw_boxes
from roiserve_client._errors import REQUEST_ID_HEADER
from roiserve_client._folders import find_images
from roiserve_client._image_ids import ids_by_file_name, ids_from_names
from roiserve_client._images import IMAGE_SUFFIXES
from roiserve_client._local import LocalClient
from roiserve_client._masks import Mask, run_lengths
from roiserve_client._options import OTHER_CLASSES, parse_min_scores
from roiserve_client._pages import page_index
from roiserve_client._pool import CALLER_HEADER
from roiserve_client._progress import with_progress
from roiserve_client._proto import SERVICE, messages
from roiserve_client._results import model_named
from roiserve_client._text import printable
from roiserve_client._tiff_pages import ends_early, is_tiff, tiff_pages
from roiserve_client._tiles import MIN_TILE, tile_shape, tile_starts

if TYPE_CHECKING:
    from roiserve_client._merge import Pieces, iou, merge_pieces, surest_keypoints
else:

    def __getattr__(name: str) -> object:
        """The merge is loaded on first use, so that a command starts without NumPy."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("roiserve_client._merge"), name)


__all__ = [
    "CALLER_HEADER",
    "COMMANDS",
    "DEFAULT_SERVER",
    "IMAGE_SUFFIXES",
    "MIN_TILE",
    "OTHER_CLASSES",
    "REQUEST_ID_HEADER",
    "SERVICE",
    "LocalClient",
    "Mask",
    "Outlined",
    "Pieces",
    "Range",
    "as_a_program",
    "automatic_range",
    "check_sample_type",
    "checked_bands",
    "checked_range",
    "connect",
    "discard_output",
    "draw_boxes",
    "ends_early",
    "find_images",
    "ids_by_file_name",
    "ids_from_names",
    "iou",
    "is_tiff",
    "is_transparency",
    "merge_pieces",
    "messages",
    "model_named",
    "new_parser",
    "overview",
    "page_index",
    "parse_min_scores",
    "pick_bands",
    "printable",
    "read_authorities",
    "read_identity",
    "read_tokens",
    "run_command",
    "run_lengths",
    "strips",
    "surest_keypoints",
    "tiff_pages",
    "tile_shape",
    "tile_starts",
    "to_eight_bits",
    "with_progress",
]
