"""Foreign pages and host names are refused, and allowed sites get CORS."""

import pytest

from roiserve.api.origins import parse_origin
from roiserve.app import load_port_settings
from roiserve.core.errors import RoiserveError
from roiserve.settings import Settings
from testing.server_process import http_client
from testing.server_thread import image, scene

SITE, STRANGER = "https://app.example", "https://stranger.example"


@pytest.fixture(scope="module", params=[0, 1], ids=["one process", "a front end"])
def s(request):
    settings = Settings(port=0, metrics_port=0, http_port=0, allow_origin=[f"{SITE}/"])
    with (
        scene(
            listening=load_port_settings(settings), front_ends=request.param, open_gate=True
        ) as s,
        http_client(s.server.http_url) as s.http,
    ):
        yield s


@pytest.mark.slow
def test_who_may_post(s):
    refused = [
        {"origin": STRANGER},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1", "sec-fetch-site": "same-site"},
        {"origin": f"{SITE}.stranger.example"},
        {"origin": SITE.replace("https", "http")},
        {"host": "stranger.example:8051"},
        {"host": "localhost.stranger.example"},
        {"host": "a.example", "origin": "http://a.example", "sec-fetch-site": "same-origin"},
    ]
    admitted = [
        {},
        {"origin": s.server.http_url.rstrip("/")},
        {"origin": "https://proxy.example", "sec-fetch-site": "same-origin"},
        {"origin": SITE},
        *({"host": host} for host in ("LocalHost:1", "[::1]:1", "a.localhost", "app.example")),
    ]
    for headers in [*refused, *admitted]:
        response = s.http.post("v1/detect", content=image(130), headers=headers)
        assert response.status_code == (403 if headers in refused else 200), headers
        if headers in refused:
            assert "--allow-origin" in response.json()["error"]
            assert "access-control-allow-origin" not in response.headers
    labels = {"reason": "foreign_origin"}
    assert s.server.metric("roiserve_refusals_total", **labels) >= len(refused)


def test_a_foreign_name_reads_nothing_but_the_probes(s):
    with http_client(s.server.metrics_url.removesuffix("metrics")) as metrics:
        requests = [(s.http, "v1/models"), (s.http, ""), (metrics, "metrics"), (metrics, "livez")]
        replies = [http.get(path, headers={"host": "stranger.example"}) for http, path in requests]
    assert [reply.status_code for reply in replies] == [403, 403, 403, 200]


def test_an_allowed_site_gets_cors_on_preflights_results_and_errors(s):
    preflight_headers = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    preflight = s.http.options("v1/detect", headers={"origin": SITE} | preflight_headers)
    assert preflight.headers["access-control-allow-headers"] == "authorization"
    posts = [s.http.post("v1/detect", content=x, headers={"origin": SITE}) for x in (image(9), b"")]
    for response, status in zip([preflight, *posts], [200, 200, 400], strict=True):
        assert response.status_code == status
        assert response.headers["access-control-allow-origin"] == SITE
    assert "x-request-id" in posts[0].headers["access-control-expose-headers"]
    assert (
        s.http.options("v1/detect", headers={"origin": STRANGER} | preflight_headers).status_code
        == 403
    )


def test_any_name_will_do_off_loopback_or_with_tokens_but_no_foreign_page(tmp_path):
    (tokens := tmp_path / "tokens").write_text("secret")
    for settings in [Settings(host="0.0.0.0"), Settings(token_file=tokens)]:
        origins = load_port_settings(settings).origins
        assert origins.check("roiserve:8051", "http://roiserve:8051", "") is None
        assert origins.check("roiserve:8051", STRANGER, "")


def test_a_server_on_loopback_answers_to_the_name_that_it_was_given(monkeypatch):
    monkeypatch.setattr("roiserve.app.resolve_host", lambda _: "127.0.1.1")
    origins = load_port_settings(Settings(host="MyBox")).origins
    assert origins.check("mybox:8051", "", "") is None
    assert origins.check("other:8051", "", "")


def test_a_site_is_spelt_as_browsers_do_or_refused():
    assert parse_origin("HTTPS://App.Example:443/") == SITE
    assert parse_origin("http://[::1]:3000") == "http://[::1]:3000"
    assert parse_origin("https://bücher.example") == "https://xn--bcher-kva.example"
    for url in ("*", "null", "app.example", "localhost:3000", f"{SITE}/page", "https://*.example"):
        with pytest.raises(RoiserveError, match="--allow-origin takes one site"):
            parse_origin(url)
