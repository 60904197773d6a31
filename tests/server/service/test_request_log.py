"""A request's line in the log."""

import io
import json
import logging
from contextlib import contextmanager

import pytest

from roiserve.system.logs import set_up_logging
from roiserve_common.proto import SERVICE, messages
from testing.fake_engine import BREAKS_THE_MODEL, StandIn
from testing.server_thread import image, scene


@contextmanager
def request_log(as_json):
    """Yields the stream that the server's log goes to."""
    stream, requests = io.StringIO(), logging.getLogger("roiserve.requests")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger(), "handlers", [])
        set_up_logging(as_json, logging.StreamHandler(stream))
        requests.setLevel(logging.DEBUG)
        try:
            yield stream
        finally:
            requests.setLevel(logging.NOTSET)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["json", "text"])
def test_a_requests_line_explains_it(form):
    with request_log(as_json=form == "json") as log, scene(open_gate=True) as s:
        result = s.client.detect(image(130), request_id="slow")
    (line,) = (line for line in log.getvalue().splitlines() if "slow" in line)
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


@pytest.mark.slow
def test_json_logs_carry_the_requests_id():
    def detect(width, given=None):
        request = messages.DetectRequest(image=image(width)).SerializeToString()
        metadata = [("x-request-id", given)] if given else []
        call = s.channel.unary_unary(f"/{SERVICE}/Detect").future(request, metadata=metadata)
        return dict(call.trailing_metadata())["x-request-id"]

    with request_log(as_json=True) as log, scene(StandIn("m"), open_gate=True) as s:
        ids = [detect(130, "mine-1"), detect(130, 'x" level=error'), detect(BREAKS_THE_MODEL)]
    text = log.getvalue()
    lines = [json.loads(line) for line in text.splitlines()]
    assert ids[0] == "mine-1"
    assert len(set(ids)) == 3
    assert "level=error" not in text
    answered = [(one["request_id"], one["model"], one["code"]) for one in lines if "code" in one]
    assert answered == list(zip(ids, "mmm", ["OK", "OK", "INTERNAL"], strict=True))
    (failure,) = (one for one in lines if one["level"] == "error")
    assert failure["request_id"] == ids[2]
    assert "a detail for the log alone" in failure["exception"]
