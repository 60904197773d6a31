"""The importer's refusals. Each has a reason, and says what the user can do next."""

from collections.abc import Iterator
from contextlib import contextmanager

from roiserve.core.errors import ModelError

KEEP_OR_RETRAIN = (
    "keep this model on its own framework, or train one on its data with `roiserve train`"
)


class RefusalError(ModelError):
    """A reason and a next step, which is its class's unless it is given its own."""

    next_step = (
        "Check that the checkpoint is whole, and that any configuration is the one that it was "
        f"trained with. If so, {KEEP_OR_RETRAIN}."
    )

    def __init__(self, reason: str, next_step: str = "") -> None:
        super().__init__(reason)
        self.reason, self.next_step = reason.rstrip("."), next_step or self.next_step

    def __str__(self) -> str:
        return f"{self.reason}. {self.next_step}"


class UnsupportedModelError(RefusalError):
    """The checkpoint is of a kind of network that we do not serve."""

    next_step = f"If that is the right file, {KEEP_OR_RETRAIN}."


class UnsupportedBackboneError(RefusalError):
    """We do not build this backbone or neck, though its source may be able to export it."""

    next_step = (
        "To have its backbone and neck exported, pass --source-python with the interpreter that "
        "runs the model today."
    )


class UnsupportedHeadError(RefusalError):
    """A mask head or a keypoint head cannot be imported, though the boxes can."""

    next_step = "Pass --boxes-only to import the boxes alone."


def as_refusal(error: ModelError, next_step: str = "") -> RefusalError:
    """The error itself, or else a refusal with it as the reason, and this step or the usual one."""
    return error if isinstance(error, RefusalError) else RefusalError(str(error), next_step)


@contextmanager
def default_next_step(next_step: str) -> Iterator[None]:
    """Gives a next step to the errors in its body that have none."""
    try:
        yield
    except ModelError as error:
        raise as_refusal(error, next_step) from None
