"""The threads that encode masks, and trace their polygons."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from roiserve.core.errors import RequestError
from roiserve.core.images import Size
from roiserve.core.instances import MASKS, Instances
from roiserve.core.masks import MAX_IMAGE_WIDTH, MaskPasteConfig, encode_masks
from roiserve.service.admission import Permit
from roiserve.system.threads import ThreadPool
from roiserve_common.masks import Mask

_THREADS = 2  # more would only wait for the interpreter's lock
_COLUMNS_PER_STEP = 16_000  # a mask's work grows with its box's width
_MIN_COLUMNS_PER_MASK = 100
_CHARACTERS_PER_STEP = 5_000  # the work of tracing grows with the length of `counts`
_MAX_TRACED_CHARACTERS, _MAX_TRACED_CHARACTERS_IN_ALL = 100_000, 1_000_000
_COPIES_IN_A_REPLY = 3  # the text, the message that holds it, and that message's bytes


class MaskEncoders:
    """Encodes masks off the event loop. Callers take turns.

    The work goes in short steps, so that it ends soon after its caller has left.
    """

    def __init__(self) -> None:
        self._threads = ThreadPool(_THREADS, "masks")
        # One mask of a very wide image is more than a step, and cannot be split.
        self._wide_image_thread = ThreadPool(1, "wide masks", low_priority=True)

    async def encode(
        self, instances: Instances, size: Size, rule: MaskPasteConfig, permit: Permit
    ) -> list[str]:
        """Each mask's `counts`. Their bytes count towards the request's `permit`."""
        if size.width > MAX_IMAGE_WIDTH:
            raise RequestError(
                f"masks need an image of at most {MAX_IMAGE_WIDTH:,} pixels across, and this has "
                f"{size.width:,}. Ask for boxes_only."
            )
        widths = [max(x2 - x1, _MIN_COLUMNS_PER_MASK) for x1, _, x2, _ in instances.boxes.tolist()]
        maps, boxes = instances.extras[MASKS], instances.boxes
        steps = _split_into_steps(widths, _COLUMNS_PER_STEP)
        work = (partial(encode_masks, maps[rows], boxes[rows], size, rule) for rows in steps)
        threads = self._wide_image_thread if size.width > _COLUMNS_PER_STEP else self._threads
        return await _run_steps(work, threads, permit)

    async def masks_to_polygons(
        self, masks: Sequence[str], size: Size, permit: Permit
    ) -> list[str]:
        """Each mask's polygons, as JSON. Their bytes count towards the request's `permit`."""
        lengths = list(map(len, masks))
        longest = max(lengths, default=0)
        if longest > _MAX_TRACED_CHARACTERS or sum(lengths) > _MAX_TRACED_CHARACTERS_IN_ALL:
            raise RequestError(
                f"polygons need masks of at most {_MAX_TRACED_CHARACTERS:,} characters each and "
                f"{_MAX_TRACED_CHARACTERS_IN_ALL:,} in all, and these have up to {longest:,} and "
                f"{sum(lengths):,}. Ask for fewer objects, or trace the masks in the client."
            )
        steps = _split_into_steps(lengths, _CHARACTERS_PER_STEP)
        work = (partial(_trace, masks[rows], size) for rows in steps)
        return await _run_steps(work, self._threads, permit)

    def close(self) -> None:
        self._threads.close()
        self._wide_image_thread.close()


async def _run_steps(
    steps: Iterable[Callable[[], list[str]]], threads: ThreadPool, permit: Permit
) -> list[str]:
    texts: list[str] = []
    for step in steps:
        step_texts = await threads.run(step, permit.caller)
        permit.resize(permit.bytes + _COPIES_IN_A_REPLY * sum(map(len, step_texts)))
        texts += step_texts
    return texts


def _split_into_steps(costs: Sequence[float], cost_per_step: float) -> Iterator[slice]:
    start, cost_so_far = 0, 0.0
    for end, cost in enumerate(costs, 1):
        cost_so_far += cost
        if cost_so_far >= cost_per_step or end == len(costs):
            yield slice(start, end)
            start, cost_so_far = end, 0.0


def _trace(masks: Sequence[str], size: Size) -> list[str]:
    return [json.dumps(Mask(size, counts).polygons(), separators=(",", ":")) for counts in masks]
