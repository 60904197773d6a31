"""A real Prometheus scrapes a real server under load."""

import json
import math
import re
import subprocess
import time
from bisect import bisect_left
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml

from roiserve.service.metrics import _SECONDS
from roiserve_client import Client, Error
from testing.seeded import encode, photo
from testing.server_process import ROOT, find_program, free_port, running, wait_until

pytestmark = pytest.mark.slow
MONITORING = ROOT / "deploy" / "monitoring"
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
GROUPS = yaml.safe_load((MONITORING / "rules.yaml").read_text())["groups"]
RULES = [rule for group in GROUPS for rule in group["rules"]]
REQUESTS = 110  # 95% of it is not a whole number, so rounding cannot move the percentile


@pytest.fixture(scope="module")
def query(server, tmp_path_factory):
    """Asks a Prometheus with the shipped configuration, but quicker, and with the server's address.

    A scrape that times out hides every series until the next, so a query waits for an answer.
    """
    folder, port = tmp_path_factory.mktemp("prometheus"), free_port()
    settings = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
    settings["global"] = {"scrape_interval": "1s", "evaluation_interval": "500ms"}
    settings["rule_files"] = [str(MONITORING / name) for name in settings["rule_files"]]
    (job,) = settings["scrape_configs"]
    del job["dns_sd_configs"]
    job["static_configs"] = [{"targets": [server.metrics_url.split("/")[2]]}]
    (folder / "settings.yaml").write_text(yaml.safe_dump(settings))

    def ask(expression):
        url = f"http://127.0.0.1:{port}/api/v1/query?{urlencode({'query': expression})}"
        with build_opener(ProxyHandler({})).open(url) as response:
            values = (float(one["value"][1]) for one in json.load(response)["data"]["result"])
        return [value for value in values if math.isfinite(value)]

    def is_scraped():
        try:
            return ask("roiserve_build_info") == [1]
        except OSError:
            return time.sleep(0.1)

    flags = [f"--config.file={folder}/settings.yaml", f"--storage.tsdb.path={folder}/data"]
    with running(
        find_program("prometheus"), *flags, f"--web.listen-address=127.0.0.1:{port}", port=port
    ):
        wait_until(is_scraped)
        yield lambda expression: wait_until(lambda: ask(expression))


@pytest.fixture(scope="module")
def p95_buckets(server, query):
    """The 95th percentile's bucket, by the callers' clocks and in the server's own histogram."""

    def timed(seed):
        data, sent = encode(photo(200, 130, seed % 5)), time.perf_counter()
        client.detect(data, "second")
        seconds = time.perf_counter() - sent
        if seed % 10 == 0:
            with pytest.raises(Error):
                client.detect(b"hello", "second")
        return seconds

    def histogram():
        name = "roiserve_request_duration_seconds_bucket"
        return [server.metric(name, model="second", le=str(float(edge))) for edge in _SECONDS]

    count = 'roiserve_request_duration_seconds_count{model="second"}'
    (before,), histogram_before = query(count), histogram()
    with Client(server.address) as client, ThreadPoolExecutor(6) as callers:
        seconds = sorted(callers.map(timed, range(REQUESTS)))
    wait_until(lambda: query(count) == [before + REQUESTS])
    rank = math.ceil(0.95 * REQUESTS)
    cumulative = [now - then for now, then in zip(histogram(), histogram_before, strict=True)]
    return bisect_left(_SECONDS, seconds[rank - 1]), bisect_left(cumulative, rank)


def test_every_dashboard_query_but_the_gpus_has_data(query, p95_buckets):
    every_model = DASHBOARD["templating"]["list"][-1]["allValue"]
    variables = {"$job": "roiserve", "$model": every_model, "$__rate_interval": "5m"}
    expressions = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    assert len(expressions) > 15
    for expression in expressions:
        for name, value in variables.items():
            expression = expression.replace(name, value)
        assert "roiserve_gpu_memory_bytes" in expression or query(expression)


def test_every_recording_rule_has_data_and_every_alert_names_real_series(query, p95_buckets):
    for rule in RULES:
        if "record" in rule:
            assert query(rule["record"])
        else:
            assert query(re.search(r"[\w:]*roiserve_[\w:]+", rule["expr"])[0])
            assert rule["annotations"]["action"].endswith(".")


def test_p95_is_the_servers_own_and_no_more_than_the_callers(query, p95_buckets):
    (rule,) = (rule for rule in RULES if "p95" in rule.get("record", ""))
    (p95,) = query(rule["expr"].replace("[5m]", '{model="second"}[5m]'))
    by_callers, by_server = p95_buckets
    assert abs(bisect_left(_SECONDS, p95) - by_server) <= 1
    assert by_server <= by_callers  # a caller's time also holds any wait for a core


def test_promtool_passes_the_configuration_the_alerts_and_the_metrics(server, p95_buckets):
    promtool, tests = find_program("promtool"), Path(__file__).with_name("alerts.yaml")
    subprocess.run([promtool, "check", "config", MONITORING / "prometheus.yaml"], check=True)
    subprocess.run([promtool, "test", "rules", tests], check=True)
    with build_opener(ProxyHandler({})).open(server.metrics_url) as response:
        subprocess.run([promtool, "check", "metrics"], input=response.read(), check=True)
    cases = (
        case
        for test in yaml.safe_load(tests.read_text())["tests"]
        for case in test["alert_rule_test"]
    )
    fired = {case["alertname"] for case in cases if case.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in RULES if "alert" in rule}
