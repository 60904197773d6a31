"""What a front end and the scheduler's process tell each other. Pixels go through an arena."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from roiserve.api.ports import PortSettings
from roiserve.core.errors import DeviceFailure
from roiserve.core.images import DecodedImage, RowLimit, Size
from roiserve.core.instances import Instances
from roiserve.core.jobs import Job, JobResult
from roiserve.scheduler.interface import ModelVersion
from roiserve.service.admission import Limits

# From the scheduler's process.


class Start(NamedTuple):
    """The first message."""

    number: int
    front_ends: int
    limits: Limits
    port_settings: PortSettings
    counters: int
    arena: int
    """This and `counters` are file descriptors that the front end has inherited."""


class State(NamedTuple):
    """What is being served. The scheduler keeps each of these versions until it is released."""

    versions: Sequence[ModelVersion]
    default: str | None
    broken: Sequence[str]
    slots: Mapping[str, int]
    is_listening: bool
    failure: DeviceFailure | None


class NewTokens(NamedTuple):
    digests: list[bytes]


class Open(NamedTuple):
    """Asks it to open its ports."""


class Drain(NamedTuple):
    """Asks it to close its ports, finish its requests, and end."""


class ReportMetrics(NamedTuple):
    """Asks for its metrics. The answer is also its heartbeat."""


class Done(NamedTuple):
    """A `JobResult`, with its arrays as bytes, which pickle several times faster."""

    number: int
    boxes: bytes
    scores: bytes
    class_ids: bytes
    extras: dict[str, bytes]
    batch_size: int
    stage_seconds: dict[str, float]

    @classmethod
    def pack(cls, number: int, result: JobResult) -> "Done":
        instances = result.instances
        boxes, scores = instances.boxes.tobytes(), instances.scores.tobytes()
        class_ids = instances.class_ids.tobytes()
        extras = {name: values.tobytes() for name, values in instances.extras.items()}
        return cls(
            number, boxes, scores, class_ids, extras, result.batch_size, result.stage_seconds
        )

    def unpack(self, version: ModelVersion) -> JobResult:
        extras = {
            name: np.frombuffer(self.extras[name], np.float32).reshape(-1, *shape)
            for name, shape in version.extra_outputs
        }
        instances = Instances(
            np.frombuffer(self.boxes, np.float32).reshape(-1, 4),
            np.frombuffer(self.scores, np.float32),
            np.frombuffer(self.class_ids, np.int64),
            version.spec.labels,
            extras,
        )
        return JobResult(instances, self.batch_size, self.stage_seconds)


class Failed(NamedTuple):
    """A job has ended with no result. Every job gets this or `Done`, even if it is withdrawn."""

    number: int
    error: Exception


# From a front end.


class SubmitJob(NamedTuple):
    """A `Job` whose pixels lie in the arena, where they stay until it is answered."""

    number: int
    model: str
    version: int
    deadline: float
    caller: Hashable
    offset: int
    shape: tuple[int, ...]
    dtype: str
    sides: tuple[int, ...]
    """The heights and widths of the original, the resized image and the canvas."""
    class_mask: bytes | None
    row_limit: tuple[float, ...]

    @classmethod
    def pack(cls, number: int, job: Job, offset: int) -> "SubmitJob":
        image = job.image
        return cls(
            number=number,
            model=job.model,
            version=job.version,
            deadline=job.deadline,
            caller=job.caller,
            offset=offset,
            shape=image.pixels.shape,
            dtype=image.pixels.dtype.char,
            sides=(*image.original, *image.resized, *image.canvas),
            class_mask=None if image.class_mask is None else image.class_mask.tobytes(),
            row_limit=tuple(image.row_limit),
        )

    def unpack(self, arena: Any) -> Job:
        sides, class_mask = self.sides, self.class_mask
        image = DecodedImage(
            np.ndarray(self.shape, self.dtype, arena, self.offset),
            Size(*sides[0:2]),
            Size(*sides[2:4]),
            Size(*sides[4:6]),
            None if class_mask is None else np.frombuffer(bytearray(class_mask), np.bool_),
            RowLimit(*self.row_limit),
        )
        return Job(self.model, self.version, image, self.deadline, self.caller)


class CancelJob(NamedTuple):
    number: int


class ReleaseVersion(NamedTuple):
    """It will send no more jobs for this version."""

    model: str
    version: int


class Opened(NamedTuple):
    outcome: dict[str, str] | Exception
    """Its ports' addresses, or why it cannot open them."""


class Metrics(NamedTuple):
    families: bytes
    """Pickled apart, since only a scrape needs to read them."""
