"""`roiserve detect`: its flags, and the order of its work.

`sources` sorts the arguments by kind. Each kind has a module that turns it into entries, such as
`stills` and `clips`. The `job` prints each entry, and hands it to the outputs.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from roiserve_client._blocking_client import BlockingClient
from roiserve_client.cli.cameras import detect_camera
from roiserve_client.cli.clips import detect_clip
from roiserve_client.cli.entries import Entry
from roiserve_client.cli.job import Job
from roiserve_client.cli.map_files import require_geo
from roiserve_client.cli.options import argument_type, connect_from_args, number_between
from roiserve_client.cli.sources import find_sources
from roiserve_client.cli.stills import detect_stills
from roiserve_common.bands import parse_bands, parse_range
from roiserve_common.errors import Error, invalid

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
    add = parser.add_argument_group("What to find").add_argument
    add(
        "--min-score",
        metavar="[LABEL:]S",
        action="append",
        default=[],
        help="Leave out boxes that score less. By default 0.5. Repeat it for each class.",
    )
    add(
        "--max-boxes",
        metavar="N",
        type=number_between(int, 1, 1e9),
        help="Keep only the best in each image.",
    )
    add(
        "--label",
        dest="labels",
        metavar="NAME",
        action="append",
        help="Look only for this class. Repeatable.",
    )
    add("--boxes-only", action="store_true", help="Leave out masks and keypoints.")
    add(
        "--tile",
        metavar="N",
        type=int,
        help="Cut large images into tiles of N pixels, to find small objects. 0 runs them whole.",
    )
    add = parser.add_argument_group("What to read").add_argument
    add(
        "--page", metavar="N", type=number_between(int, 1, 1e9), help="Read only this page, from 1."
    )
    add(
        "--bands",
        metavar="R,G,B",
        type=argument_type(parse_bands),
        help="The bands to show, from 1, or one for grey. By default, the model's.",
    )
    add(
        "--range",
        metavar="LOW,HIGH",
        type=argument_type(parse_range),
        help="The sample values of black and white. By default, the model's.",
    )
    add = parser.add_argument_group("Output").add_argument
    add("--json", action="store_true", help="Print JSON instead of a table.")
    add("--draw", metavar="DIR", type=Path, help="Save copies here, with their objects drawn on.")
    add("--crops", metavar="DIR", type=Path, help="Save each object's box here, as a PNG.")
    add("--coco-dataset", metavar="FILE", type=Path, help="Write a COCO data set, to train on.")
    add("--geojson", metavar="FILE", type=Path, help="Write maps' objects here, in WGS 84.")
    add("--coco", metavar="FILE", type=Path, help="Write COCO results here.")
    add("--annotations", metavar="FILE", type=Path, help="A COCO file, whose ids --coco will use.")
    parser.set_defaults(local=None)


def add_local_option(parser: ArgumentParser, load: Callable[[str], BlockingClient]) -> None:
    """Adds --local, where the server's package is installed to load a model."""
    parser.add_argument_group("With no server").add_argument(
        "--local",
        metavar="MODEL",
        help="Run this built-in model or folder here. [ROISERVE_DEVICE, ROISERVE_PRECISION]",
    )
    parser.set_defaults(load=load)


def _open_client(args: Namespace) -> BlockingClient:
    if args.local is None:
        return connect_from_args(args)
    if args.model:
        raise invalid("--local names the model, so leave out --model")
    client: BlockingClient = args.load(args.local)
    return client


def _detect_map(job: Job, file: Path) -> None:
    try:
        require_geo()
    except Error as error:
        job.record(Entry(file, error, is_map=True))
    else:
        from roiserve_client.cli.maps import detect_map

        detect_map(job, file)


def run(args: Namespace) -> int:
    """Find the objects in images, documents and videos."""
    sources = find_sources(args)
    with _open_client(args) as client:
        job = Job(client, args, sources)
        with closing(job.printer):
            detect_stills(job, sources)
            for file in sources.maps:
                _detect_map(job, file)
            if sources.camera:
                detect_camera(job, sources.camera)
            else:
                for clip in sources.clips:
                    detect_clip(job, clip)
    job.finish()
    return int(job.has_failed)
