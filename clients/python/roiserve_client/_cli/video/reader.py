"""Reads a clip's frames from a file."""

from collections.abc import Iterator
from pathlib import Path

import grpc

from roiserve_client._cli.video.decoder import Decoder, Frame
from roiserve_client._cli.video.probe import is_playlist
from roiserve_client._cli.video.pyav import open_file
from roiserve_client._cli.video.renderer import Renderer
from roiserve_client._errors import Error, invalid


class DamagedClip(Error):
    """A clip was read to its end, but some of its frames were left out."""


def frames_of(path: Path) -> Iterator[Frame]:
    """Yields every frame that can be decoded, and then raises `DamagedClip` if any could not."""
    if is_playlist(path):
        raise invalid("cannot read the video: it is a playlist; name the clips themselves")
    with open_file(path) as container:
        decoder, renderer, is_empty = Decoder(container), Renderer(), True
        for raw in decoder.decode(container.demux(decoder.stream)):
            yield renderer.render(raw)
            is_empty = False
    if decoder.damaged:
        message = f"the video is damaged, so at least {decoder.damaged} of its frames were left out"
        raise DamagedClip(grpc.StatusCode.INVALID_ARGUMENT, message)
    if is_empty:
        raise invalid("the video has no frames")


def comment_in(path: Path) -> str:
    try:
        with open_file(path) as container:
            return str(container.metadata.get("comment", ""))
    except Error:
        return ""
