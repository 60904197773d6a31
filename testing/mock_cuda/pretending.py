"""What lets a whole server run over the mock, on which every download reads as zeros."""

from contextlib import suppress
from functools import wraps
from types import ModuleType

OBJECTS_PER_IMAGE = 5


def find_some_objects(cuda_engine: ModuleType) -> None:
    """Gives each image a few objects, so that the instance heads have rows to run on."""

    class WithObjects(cuda_engine.Detections):
        @classmethod
        def unpacked(cls, packed):
            found = super().unpacked(packed)
            found.boxes[:, :OBJECTS_PER_IMAGE, 2:] = 10
            found.scores[:, :OBJECTS_PER_IMAGE] = 0.9
            found.counts[:] = OBJECTS_PER_IMAGE
            return found

    cuda_engine.Detections = WithObjects


def trust_the_kernels(self_check: ModuleType) -> None:
    """The checks still run, as far as their first comparison of values."""
    for name in ("check_kernels", "check_fusion"):
        setattr(self_check, name, _ignoring(self_check.ModelError, getattr(self_check, name)))


def trust_the_answers(search: ModuleType) -> None:
    """Times are the host's alone, so they say nothing either."""
    search.find_mismatch = lambda expected, found: None
    search._require_no_slower = lambda candidate, best: None


def _ignoring(error, function):
    @wraps(function)
    def call(*arguments):
        with suppress(error):
            function(*arguments)

    return call
