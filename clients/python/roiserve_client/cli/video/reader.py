"""Reads a clip's frames from a file."""

from collections.abc import Iterator
from pathlib import Path

import grpc

from roiserve_client.cli.video.decoder import Decoder, Frame
from roiserve_client.cli.video.integrity import CheckedPackets
from roiserve_client.cli.video.probe import is_playlist
from roiserve_client.cli.video.pyav import open_file
from roiserve_client.cli.video.renderer import Renderer
from roiserve_common.errors import Error, invalid


class DamagedClip(Error):
    """A clip was read to its end, but some of its frames were left out."""


def read_frames(path: Path) -> Iterator[Frame]:
    """Yields every frame that can be decoded, and then raises `DamagedClip` if any was lost."""
    if is_playlist(path):
        raise invalid("cannot read the video: it is a playlist; name the clips themselves")
    with open_file(path) as container:
        decoder, renderer, count = Decoder(container), Renderer(), 0
        packets = CheckedPackets(path, container, decoder.stream)
        for raw in decoder.decode(packets):
            yield renderer.render(raw)
            count += 1
        were_complete = packets.were_complete()
    if not were_complete:
        message = f"the video is cut short or damaged, and only {count} of its frames could be read"
        raise DamagedClip(grpc.StatusCode.INVALID_ARGUMENT, message)
    if decoder.damaged:
        message = f"the video is damaged, so at least {decoder.damaged} of its frames were left out"
        raise DamagedClip(grpc.StatusCode.INVALID_ARGUMENT, message)
    if not count:
        raise invalid("the video has no frames")


def read_comment(path: Path) -> str:
    try:
        with open_file(path) as container:
            return str(container.metadata.get("comment", ""))
    except Error:
        return ""
