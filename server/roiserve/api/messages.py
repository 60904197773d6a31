"""Converts between `roiserve.v1`'s messages and the core's requests and results."""

from typing import Any

from roiserve.api.options import read_message_options
from roiserve.core.errors import RequestError
from roiserve.core.images import ImageSource, RawImage, Size
from roiserve.core.instances import KEYPOINTS
from roiserve.core.requests import Request
from roiserve.core.results import Failure, Result
from roiserve.service.service import Service
from roiserve_common.proto import messages


def read_request(message: messages.DetectRequest) -> Request:
    return Request(_read_image(message), message.model, read_message_options(message))


def _read_image(message: messages.DetectRequest) -> ImageSource:
    if not message.HasField("raw_image"):
        return message.image
    raw = message.raw_image
    if message.image:
        raise RequestError("set image or raw_image, not both")
    if raw.format not in (messages.PIXEL_FORMAT_RGB, messages.PIXEL_FORMAT_BGR):
        raise RequestError("raw_image.format must be PIXEL_FORMAT_RGB or PIXEL_FORMAT_BGR")
    return RawImage(raw.data, Size(raw.height, raw.width), raw.format == messages.PIXEL_FORMAT_BGR)


def to_detect_response(result: Result) -> messages.DetectResponse:
    response = messages.DetectResponse(
        width=result.size.width,
        height=result.size.height,
        model=result.model,
        batch_size=result.batch_size,
        model_digest=result.digest,
        model_version=result.model_version,
        request_id=result.request_id,
    )
    if result.front_end:
        response.front_end, response.front_ends = result.front_end
    timings = response.timings
    for stage, seconds in result.timings.items():  # the constructor takes twice as long for a map
        timings[stage] = seconds
    # In place, since a constructor copies its parts.
    instances, detections = result.instances, response.detections
    for (label, score, corners), class_id in zip(
        instances, instances.class_ids.tolist(), strict=True
    ):
        box = detections.add(label=label, score=score, class_id=class_id).box
        box.x1, box.y1, box.x2, box.y2 = corners
    if result.masks is not None:
        for detection, counts in zip(detections, result.masks, strict=True):
            mask = detection.mask
            mask.height, mask.width, mask.counts = *result.size, counts
    if KEYPOINTS in instances.extras:
        for detection, points in zip(detections, instances.extras[KEYPOINTS].tolist(), strict=True):
            for x, y, score in points:
                detection.keypoints.add(x=x, y=y, score=score)
    return response


def to_detect_result(reply: messages.DetectResponse | Failure) -> messages.DetectResult:
    """One image's entry in a batch or a stream, where it can fail alone."""
    if isinstance(reply, Failure):
        return messages.DetectResult(error=messages.Status(code=reply.code, message=reply.cause))
    return messages.DetectResult(response=reply)


def describe_models(service: Service) -> list[dict[str, Any]]:
    """The fields of a `Model` message for each model. They are also its JSON form."""
    return [
        {
            "name": version.name,
            "family": version.spec.family,
            "labels": version.spec.labels,
            "min_score": version.spec.thresholds.min_score,
            "max_boxes": version.spec.thresholds.max_boxes,
            "digest": version.digest,
            "version": version.model_version,
            "plan": version.plan,
            "input_width": version.sizing.largest.width,
            "input_height": version.sizing.largest.height,
            "extra_outputs": [output.name for output in version.extra_outputs],
            "category_ids": list(version.spec.coco_ids),
            "tile": version.spec.tile,
            "bands": list(version.spec.bands),
            "range": list(version.spec.range or ()),
            "is_default": version.name == service.scheduler.default_model,
            "is_tuned": version.spec.tuning is not None,
        }
        for version in map(service.version, service.scheduler.model_names)
    ]
