"""`roiserve detect`: its flags, and the order of its work.

`sources` sorts the arguments by kind. Each kind has a module that turns it into entries, such as
`stills` and `clips`. The `job` prints each entry, and hands it to the outputs.
"""

from argparse import ArgumentParser, Namespace
from contextlib import closing
from pathlib import Path

from roiserve_client.cli.cameras import detect_camera
from roiserve_client.cli.clips import detect_clip
from roiserve_client.cli.entries import Entry
from roiserve_client.cli.job import DetectJob, Job
from roiserve_client.cli.map_files import require_geo
from roiserve_client.cli.options import add_request_options, connect_from_args, load_from_args
from roiserve_client.cli.sources import find_sources
from roiserve_client.cli.stills import detect_stills
from roiserve_common.errors import Error

EXAMPLES = (
    "detect photo.jpg --draw out/",
    "detect clip.mp4 --label person --json",
    "detect rtsp://192.168.1.20/stream",
    "detect report.pdf --label table --crops tables/",
    "detect field.tif --tile 768 --geojson objects.geojson",
)


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        metavar="FILE",
        nargs="+",
        help="An image, a PDF, a video, a camera's rtsp:// URL, a folder, or - for an image or a "
        "PDF on standard input.",
    )
    add_request_options(parser)
    add = parser.add_argument_group("Output").add_argument
    add("--json", action="store_true", help="Print JSON instead of a table.")
    add("--draw", metavar="DIR", type=Path, help="Save copies here, with their objects drawn on.")
    add("--crops", metavar="DIR", type=Path, help="Save each object's box here, as a PNG.")
    add("--coco-dataset", metavar="FILE", type=Path, help="Write a COCO data set, to train on.")
    add("--geojson", metavar="FILE", type=Path, help="Write maps' objects here, in WGS 84.")
    add("--coco", metavar="FILE", type=Path, help="Write COCO results here.")
    add("--annotations", metavar="FILE", type=Path, help="A COCO file, whose ids --coco will use.")


def detect_map(job: Job, file: Path) -> None:
    try:
        require_geo()
    except Error as error:
        job.record(Entry(file, error, is_map=True))
    else:
        from roiserve_client.cli import maps

        maps.detect_map(job, file)


def run(args: Namespace) -> int:
    """Find the objects in images, documents and videos."""
    sources = find_sources(args)
    open_client = connect_from_args if args.local is None else load_from_args
    with open_client(args) as client:
        job = DetectJob(client, args, sources)
        with job.client, closing(job.printer):
            detect_stills(job, sources)
            for file in sources.maps:
                detect_map(job, file)
            if sources.camera:
                detect_camera(job, sources.camera)
            else:
                for clip in sources.clips:
                    detect_clip(job, clip)
    job.finish()
    return int(job.has_failed)
