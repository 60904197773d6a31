"""A request's id, its timings, its line in the log, and its trace."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest

from roiserve_client import Client, Error
from roiserve_common.proto import SERVICE, messages
from testing.seeded import encode, photo
from testing.server_process import STAND_IN, http_client, running_server, wait_until
from testing.server_thread import fails, image, scene

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"


def test_every_kind_of_call_sends_and_reads_an_id(either_client):
    with scene(open_gate=True) as s, either_client(s.server.address) as client:
        assert client.detect(image(130), request_id="mine-1").request_id == "mine-1"
        for detect in (client.detect_batch, client.detect_stream):
            outcomes = detect([image(130)] * 2, request_id="many.2")
            assert [one.request_id for one in outcomes] == ["many.2"] * 2
        first, second = client.detect(image(130)), client.detect(image(130))
        assert len({first.request_id, second.request_id, ""}) == 3
        assert first == second
        with pytest.raises(Error) as failure:
            client.detect(b"hello", request_id="failing")
        assert failure.value.request_id == "failing"
        with fails("INVALID_ARGUMENT", "request_id must be"):
            client.detect(image(130), request_id="two words")


def test_the_timings_are_those_that_the_metrics_count(server, client):
    def seconds_in(stage):
        return server.metric("roiserve_stage_duration_seconds_sum", model="second", stage=stage)

    stages = [
        "decode",
        "queue",
        "infer",
        "backbone",
        "proposals",
        "resize",
        "roi_head",
        "suppression",
    ]
    before = list(map(seconds_in, stages))
    timings = client.detect(encode(photo(200, 150)), "second").timings
    assert list(timings) == stages
    counted = [seconds_in(stage) - earlier for stage, earlier in zip(stages, before, strict=True)]
    assert list(timings.values()) == pytest.approx(counted)


@pytest.mark.parametrize("form", ["json", "text"])
def test_a_requests_line_explains_it(tmp_path, form):
    flags = [f"--log-format={form}", "--log-requests"]
    with (
        (tmp_path / "log").open("w") as log,
        running_server("m", *flags, program=STAND_IN, log=log) as server,
        Client(server.address) as client,
    ):
        result = client.detect(image(130), request_id="slow")
    (line,) = (one for one in (tmp_path / "log").read_text().splitlines() if "slow" in one)
    expected = {"bytes": len(image(130)), "width": 130, "height": 100, "batch_size": 1}
    expected |= {"model_version": result.model_version}
    timings = {stage: round(seconds, 4) for stage, seconds in result.timings.items()}
    if form == "json":
        fields = json.loads(line)
        assert expected.items() <= fields.items()
        assert timings.items() <= fields["timings"].items()
    else:
        words = {f"{name}={value}" for name, value in (expected | timings).items()}
        assert words <= set(line.split())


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


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_request_becomes_a_span_for_each_stage(protocol, seeded_hub, model_folder):
    data = encode(photo(200, 150))
    with collector(protocol) as (endpoint, exports):
        variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "no_proxy": "127.0.0.1"}
        variables |= {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol, "OTEL_BSP_SCHEDULE_DELAY": "10"}
        flags = ["--http-port=0", "--max-batch-size=1"]
        with (
            running_server(model_folder, *flags, **variables) as server,
            grpc.insecure_channel(server.address) as channel,
            http_client(server.http_url) as http,
        ):
            unsampled = {"traceparent": TRACEPARENT[:-1] + "0"}
            assert http.post("v1/detect", content=data, headers=unsampled).is_success
            request = messages.DetectRequest(image=data).SerializeToString()
            detect = channel.unary_unary(f"/{SERVICE}/Detect")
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
