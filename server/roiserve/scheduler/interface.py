"""What the service needs of a scheduler. Nothing here imports PyTorch."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from roiserve.core.health import Health
from roiserve.core.instances import ExtraOutput
from roiserve.core.jobs import Job, JobResult
from roiserve.images.size_policy import SizePolicy
from roiserve.spec import ModelSpec


class ModelVersion(NamedTuple):
    """One load of a model, as plain data."""

    name: str
    number: int
    """Counts the model's loads in this server."""
    digest: str
    """The SHA-256 of its weights."""
    model_version: str
    """A digest of its weights, its settings and its precision."""
    plan: str
    """How it runs, in words."""
    spec: ModelSpec
    sizing: SizePolicy
    """How its images are to be decoded."""
    extra_outputs: tuple[ExtraOutput, ...]


class Scheduler(Protocol):
    """Runs jobs in batches on the devices. Only plain data crosses this interface."""

    @property
    def health(self) -> Health: ...

    @property
    def model_names(self) -> Sequence[str]:
        """The served models. `health` tells of changes."""

    @property
    def default_model(self) -> str | None:
        """The model for requests that name none, if the operator chose one. It never changes."""

    @property
    def broken_model_names(self) -> Sequence[str]:
        """The folders that should be served, but of which no version has loaded."""

    def version(self, model: str) -> ModelVersion:
        """The version that a new request would get."""

    def lease_version(self, model: str) -> AbstractContextManager[ModelVersion]:
        """The current version, which takes jobs until the block ends, even across a reload."""

    def expected_seconds(self, model: str, ahead: int) -> float:
        """How long a new request would take behind `ahead` others, or zero if that is unknown."""

    def images_in_engine(self, model: str) -> int:
        """The jobs that have left the model's queue, and have no result yet."""

    async def run(self, job: Job) -> JobResult:
        """Waits for a job's result. Cancelling takes the job out of its queue.

        Raises `TimeoutError` if the job was dropped for its deadline.
        """
