"""Clips and live cameras, through PyAV. It is imported only once there is a video to read."""

from roiserve_client.cli.video.camera import Camera, is_camera
from roiserve_client.cli.video.decoder import Frame
from roiserve_client.cli.video.probe import is_video
from roiserve_client.cli.video.reader import DamagedClip, read_comment, read_frames
from roiserve_client.cli.video.writer import ClipWriter

__all__ = [
    "Camera",
    "ClipWriter",
    "DamagedClip",
    "Frame",
    "is_camera",
    "is_video",
    "read_comment",
    "read_frames",
]
