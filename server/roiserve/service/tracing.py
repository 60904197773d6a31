"""Turns each request into OpenTelemetry spans. Importing this needs the `otel` extra.

The spans are made when the request has ended, from its record. So the path of a request has no
tracing in it, and costs nothing more when this is off.
"""

import os
import threading
import time
from importlib.metadata import entry_points, version

from opentelemetry import propagate, trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from roiserve.core.requests import Call
from roiserve.core.results import Failure, Result
from roiserve.service.request_log import describe_request

_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_TOP_LEVEL_STAGES = ("decode", "queue", "infer", "reply")  # any other is a part of `infer`
_FLUSH_SECONDS = 3


class Tracer:
    """Exports requests as the standard `OTEL_*` variables say, from a thread of the SDK's."""

    def __init__(self) -> None:
        defaults = Resource({"service.name": "roiserve", "service.version": version("roiserve")})
        configured = Resource.create()
        is_named = not str(configured.attributes["service.name"]).startswith("unknown_service")
        resource = defaults.merge(configured) if is_named else configured.merge(defaults)
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for name in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").split(","):
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(name.strip())))
        self._tracer = self._provider.get_tracer("roiserve")

    def observe(self, call: Call, outcome: Result | Failure) -> None:
        """Records a span for the request, under its caller's, and one inside it for each stage."""
        now, epoch_offset = time.monotonic(), time.time() - time.monotonic()

        def nanoseconds(moment: float) -> int:
            return round(1e9 * (moment + epoch_offset))

        request = self._tracer.start_span(
            "detect",
            propagate.extract(call.headers),
            trace.SpanKind.SERVER,
            start_time=nanoseconds(call.arrived),
        )
        if not request.is_recording():
            return
        fields = {"request_id": call.id, **describe_request(call, outcome)}
        request.set_attributes({f"roiserve.{name}": value for name, value in fields.items()})
        if isinstance(outcome, Failure):
            request.set_status(trace.StatusCode.ERROR, outcome.code.name)

        spans: dict[str, trace.Span] = {}
        next_start = call.arrived
        for stage, seconds in call.spans.items():
            parent = request if stage in _TOP_LEVEL_STAGES else spans["infer"]
            start = call.span_starts.get(stage, next_start)
            context = trace.set_span_in_context(parent)
            spans[stage] = self._tracer.start_span(stage, context, start_time=nanoseconds(start))
            spans[stage].end(nanoseconds(start + seconds))
            next_start = start if stage == "infer" else start + seconds
        request.end(nanoseconds(now))

    def close(self) -> None:
        """Sends the last spans, but does not wait long for a collector that is down."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def _exporter(name: str) -> SpanExporter:
    """The installed exporter of this name. Raises `LookupError` if there is none."""
    if name == "otlp":
        variables = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
        protocol = next(filter(None, map(os.environ.get, variables)), "http/protobuf")
        name = _OTLP_EXPORTERS.get(protocol, protocol)
    for entry_point in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry_point.load()()
        return exporter
    raise LookupError(f"there is no exporter for {name!r}")
