"""The importer's refusals. Each has a cause, and says what the user can do next."""

from collections.abc import Iterator
from contextlib import contextmanager

from roiserve.core.errors import ModelError

KEEP_OR_RETRAIN = (
    "keep this model on its own framework, or train one on its data with `roiserve train`"
)


class RefusalError(ModelError):
    """Its message is the cause. The next step is its class's, unless it is given its own."""

    next_step = (
        "Check that the checkpoint is whole, and that any configuration is the one that it was "
        f"trained with. If so, {KEEP_OR_RETRAIN}."
    )

    def __init__(self, cause: str, next_step: str = "") -> None:
        super().__init__(cause)
        self.next_step = next_step or self.next_step


class UnsupportedModelError(RefusalError):
    """The checkpoint is of a kind of network that we do not serve."""

    next_step = f"If that is the right file, {KEEP_OR_RETRAIN}."


class UnsupportedBackboneError(RefusalError):
    """We do not build this backbone or neck, though its source may be able to export it."""

    next_step = (
        "Pass --source-python with the interpreter that runs the model today, which will export "
        "its backbone and neck."
    )


class UnsupportedHeadError(RefusalError):
    """A mask head or a keypoint head cannot be imported, though the boxes can."""

    next_step = "Pass --boxes-only to import the boxes alone."


def explain(error: ModelError) -> str:
    """An error's cause, and then the next step."""
    return f"{str(error).rstrip('.')}. {getattr(error, 'next_step', RefusalError.next_step)}"


@contextmanager
def advising(next_step: str) -> Iterator[None]:
    """Gives a next step to the errors in its body that have none."""
    try:
        yield
    except RefusalError:
        raise
    except ModelError as error:
        raise RefusalError(str(error), next_step) from None
