"""The threads that encode masks."""

from collections.abc import Iterator
from functools import partial

from roiserve.core.errors import RequestError
from roiserve.core.images import Size
from roiserve.core.instances import MASKS, Instances
from roiserve.core.masks import MAX_IMAGE_WIDTH, MaskRule, encode_masks
from roiserve.service.admission import Place
from roiserve.system.threads import Threads

_THREADS = 2  # more would only wait for the interpreter's lock
_COLUMNS_PER_STEP = 16_000  # a mask's work grows with its box's width
_MIN_COLUMNS_PER_MASK = 100
_COPIES_IN_A_REPLY = 3  # the text, the message that holds it, and that message's bytes


class MaskEncoders:
    """Encodes masks off the event loop. Callers take turns.

    The work goes in short steps, so that it ends soon after its caller has left.
    """

    def __init__(self) -> None:
        self._threads = Threads(_THREADS, "masks")

    async def encode(
        self, instances: Instances, size: Size, rule: MaskRule, place: Place
    ) -> list[str]:
        """Each mask's `counts`. Their bytes count towards the request's `place`."""
        if size.width > MAX_IMAGE_WIDTH:
            raise RequestError(
                f"masks need an image of at most {MAX_IMAGE_WIDTH:,} pixels across, and this has "
                f"{size.width:,}. Ask for boxes_only."
            )
        masks: list[str] = []
        for step in _steps(instances):
            work = partial(encode_masks, step.extras[MASKS], step.boxes, size, rule)
            encoded = await self._threads.run(work, place.caller)
            place.resize(place.bytes + _COPIES_IN_A_REPLY * sum(map(len, encoded)))
            masks += encoded
        return masks

    def close(self) -> None:
        self._threads.close()


def _steps(instances: Instances) -> Iterator[Instances]:
    start, columns = 0, 0.0
    for end, (x1, _, x2, _) in enumerate(instances.boxes.tolist(), 1):
        columns += max(x2 - x1, _MIN_COLUMNS_PER_MASK)
        if columns >= _COLUMNS_PER_STEP or end == len(instances):
            yield instances[start:end]
            start, columns = end, 0.0
