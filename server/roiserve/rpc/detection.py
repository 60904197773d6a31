"""`roiserve.v1.DetectionService`: messages in, messages out, and errors as status codes."""

import asyncio
import logging
from typing import Any

import grpc

from roiserve.errors import CapacityError, ImageError, RequestError, UnknownModelError
from roiserve.serving.pipeline import Answer, Pipeline, Request
from roiserve_client._proto import SERVICE, messages

_log = logging.getLogger(__name__)
_Context = grpc.aio.ServicerContext[Any, Any]

_CODES: dict[type[BaseException], grpc.StatusCode] = {
    ImageError: grpc.StatusCode.INVALID_ARGUMENT,
    RequestError: grpc.StatusCode.INVALID_ARGUMENT,
    UnknownModelError: grpc.StatusCode.NOT_FOUND,
    CapacityError: grpc.StatusCode.RESOURCE_EXHAUSTED,
}


class DetectionService:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Detect": grpc.unary_unary_rpc_method_handler(
                self._detect,
                messages.DetectRequest.FromString,
                messages.DetectResponse.SerializeToString,
            ),
            "ListModels": grpc.unary_unary_rpc_method_handler(
                self._list_models,
                messages.ListModelsRequest.FromString,
                messages.ListModelsResponse.SerializeToString,
            ),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    async def _detect(
        self, message: messages.DetectRequest, context: _Context
    ) -> messages.DetectResponse:
        request = Request(
            message.image,
            message.model,
            message.min_score if message.HasField("min_score") else None,
            message.max_boxes if message.HasField("max_boxes") else None,
        )
        model, code = "", grpc.StatusCode.OK  # an unknown name must not become a metric's label
        try:
            model = self._pipeline.resolve(request.model)
            return await self._pipeline.detect(request, _response)
        except asyncio.CancelledError:
            code = grpc.StatusCode.CANCELLED
            raise
        except Exception as error:
            code = _CODES.get(type(error), grpc.StatusCode.INTERNAL)
            details = str(error)
            if code is grpc.StatusCode.INTERNAL:
                _log.exception("A request to %s failed", model)
                details = "the model failed; the server's log has the cause"
            # `context.abort` would hold the image in a reference cycle, beyond admission's count.
            context.set_code(code)
            context.set_details(details)
            return messages.DetectResponse()
        finally:
            self._pipeline.metrics.requests.labels(model, code.name).inc()

    async def _list_models(
        self, message: messages.ListModelsRequest, context: _Context
    ) -> messages.ListModelsResponse:
        return messages.ListModelsResponse(
            models=[
                messages.Model(
                    name=engine.name,
                    family=engine.spec.family,
                    labels=engine.spec.labels,
                    min_score=engine.spec.thresholds.min_score,
                    max_boxes=engine.spec.thresholds.max_boxes,
                )
                for engine in self._pipeline.engines
            ]
        )


def _response(answer: Answer) -> messages.DetectResponse:
    return messages.DetectResponse(
        detections=[
            messages.Detection(
                label=label, score=score, box=messages.Box(x1=x1, y1=y1, x2=x2, y2=y2)
            )
            for label, score, (x1, y1, x2, y2) in answer.found
        ],
        width=answer.size.width,
        height=answer.size.height,
        model=answer.model,
        batch_size=answer.batch_size,
    )
