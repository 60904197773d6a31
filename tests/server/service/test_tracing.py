"""A request becomes OpenTelemetry spans, which reach a collector."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from huggingface_hub import constants

from roiserve.cli.server_setup import process_hooks
from roiserve.engines.model_sources import named_source
from roiserve.engines.plan import PlanOptions
from roiserve_common.proto import SERVICE, messages
from testing.seeded import encode, photo
from testing.server_process import http_client, wait_until
from testing.server_thread import scene

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"

TRACEPARENT = f"00-{TRACE}-{PARENT}-01"


@contextmanager
def collector(protocol):
    """An OTLP collector on loopback. Yields its endpoint, and the requests that it has got."""
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    exports = []

    def export(data, _=None):
        exports.append(ExportTraceServiceRequest.FromString(data))
        return b""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            export(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    if protocol == "grpc":
        name = "opentelemetry.proto.collector.trace.v1.TraceService"
        methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
        server = grpc.server(
            ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler(name, methods)]
        )
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield f"http://127.0.0.1:{port}", exports
        server.stop(None)
    else:
        with HTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            yield f"http://127.0.0.1:{server.server_port}", exports
            server.shutdown()


@pytest.fixture(scope="module")
def s(model_folder, hub_cache):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_CACHE", str(hub_cache))
        source = named_source(str(model_folder), PlanOptions("torch", "fp32", batch_size=1))
        with scene(source) as s:
            yield s


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_request_becomes_a_span_for_each_stage(s, protocol, monkeypatch):
    data = encode(photo(200, 150))
    monkeypatch.setattr(s.service, "observers", [])
    with collector(protocol) as (endpoint, exports):
        variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "no_proxy": "127.0.0.1"}
        variables |= {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol, "OTEL_BSP_SCHEDULE_DELAY": "10"}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with process_hooks(s.service), http_client(s.server.http_url) as http:
            unsampled = {"traceparent": TRACEPARENT[:-1] + "0"}
            assert http.post("v1/detect", content=data, headers=unsampled).is_success
            request = messages.DetectRequest(image=data).SerializeToString()
            detect = s.channel.unary_unary(f"/{SERVICE}/Detect")
            reply = detect(request, metadata=[("traceparent", TRACEPARENT)])
            http.post("v1/detect", content=b"hello", headers={"traceparent": TRACEPARENT})
            wait_until(lambda: [span.name for span in spans_of(exports)].count("detect") == 2)

    spans, result = spans_of(exports), messages.DetectResponse.FromString(reply)
    assert {span.trace_id.hex() for span in spans} == {TRACE}
    good, bad = (span for span in spans if span.parent_span_id.hex() == PARENT)
    assert attributes(good)["roiserve.request_id"] == result.request_id
    assert attributes(exports[0].resource_spans[0].resource)["service.name"] == "roiserve"
    assert (bad.status.code, bad.status.message) == (2, "INVALID_ARGUMENT")

    stages = {span.name: span for span in spans if span.parent_span_id == good.span_id}
    parts = {span.name: span for span in spans if span.parent_span_id == stages["infer"].span_id}
    assert list(stages) == ["decode", "queue", "infer", "reply"]
    assert list(parts) == ["resize", "backbone", "proposals", "roi_head", "suppression"]
    for stage, seconds in result.timings.items():
        span = (stages | parts)[stage]
        assert (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9 == pytest.approx(
            seconds, abs=1e-5
        )
    starts = [span.start_time_unix_nano for span in (good, *stages.values())]
    assert starts == sorted(starts)


def spans_of(exports):
    groups = (group for export in exports for group in export.resource_spans)
    return [span for group in groups for scope in group.scope_spans for span in scope.spans]


def attributes(thing):
    return {one.key: one.value.string_value for one in thing.attributes}
