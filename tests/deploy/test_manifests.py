"""The chart and the Compose files, as helm and docker-compose render them."""

import json
import subprocess
from pathlib import Path

import pytest
import typer
import yaml

from roiserve.cli.main import app
from testing.server_process import ROOT, find_program

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm" / "roiserve"
EVERYTHING = {
    "gpus": 2,
    "http": True,
    "models": ["/models/mine", "rfcn-voc"],
    "modelVolume": {"persistentVolumeClaim": {"claimName": "models"}},
    "args": ["--max-queue=64"],
    "env": [{"name": "A", "value": "b"}],
    "imagePullSecrets": [{"name": "pull"}],
    "imagePullPolicy": "Always",
    "podAnnotations": {"team": "vision"},
    "serviceAccountName": "reader",
    "podSecurityContext": {"fsGroup": 1000},
    "nodeSelector": {"pool": "gpu"},
    "runtimeClassName": "nvidia",
    "tls": {"secretName": "tls", "mutual": True},
    "tokenSecretName": "tokens",
    "maxUnavailable": "25%",
    "autoscaling": {"enabled": True},
    "monitoring": {"serviceMonitor": True, "rules": True, "dashboard": True, "labels": {"a": "b"}},
}


def helm(command, values):
    command = [find_program("helm"), *command.split(), CHART, "--values=-"]
    values = json.dumps({"image": "roiserve:cuda"} | values)
    return subprocess.run(command, input=values, capture_output=True, text=True)


def render(values):
    """Checked against Kubernetes' own schemas, and keyed by kind."""
    from kubernetes_validate import validate  # which `make gpu-check` does without

    result, kinds = helm("template roiserve", values), {}
    assert result.returncode == 0, result.stderr
    for one in filter(None, yaml.safe_load_all(result.stdout)):
        if not one["apiVersion"].startswith("monitoring.coreos.com"):
            validate(one, "1.33", strict=True)
        kinds["Headless" if one["metadata"]["name"].endswith("headless") else one["kind"]] = one
    return kinds


def container_of(kinds):
    """And its arguments, as the real command parses them."""
    (container,) = kinds["Deployment"]["spec"]["template"]["spec"]["containers"]
    name, *arguments = container["args"]
    return container, typer.main.get_command(app).commands[name].make_context(
        name, arguments
    ).params


def test_the_default_chart():
    assert helm("lint --strict", {}).returncode == 0
    kinds = render({})
    assert kinds.keys() == {"Deployment", "Service", "Headless", "PodDisruptionBudget"}
    (container, flags), pod = container_of(kinds), kinds["Deployment"]["spec"]["template"]
    assert (container["resources"]["limits"]["nvidia.com/gpu"], flags["device"]) == (1, "cuda:0")
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert ports == {"grpc": flags["port"], "metrics": flags["metrics_port"]}
    assert flags["http_port"] is None
    assert 0 < flags["drain_delay"] < pod["spec"]["terminationGracePeriodSeconds"]
    assert pod["spec"]["enableServiceLinks"] is False
    assert kinds["Headless"]["spec"]["clusterIP"] == "None"
    for kind in ("Service", "Headless", "PodDisruptionBudget"):
        selector = kinds[kind]["spec"]["selector"]
        assert selector.get("matchLabels", selector).items() <= pod["metadata"]["labels"].items()


def test_the_chart_on_a_cpu():
    container, flags = container_of(render({"gpus": 0}))
    assert (flags["device"], container["resources"]["limits"].keys()) == ("cpu", {"cpu", "memory"})


def test_the_chart_with_everything():
    kinds = render(EVERYTHING)
    (container, flags), deployment = container_of(kinds), kinds["Deployment"]["spec"]
    assert (flags["device"], flags["max_queue"], flags["watch"]) == ("cuda:0,cuda:1", 64, True)
    assert {"name": "http", "containerPort": flags["http_port"]} in container["ports"]
    assert "http" in {port["targetPort"] for port in kinds["Service"]["spec"]["ports"]}
    assert list(flags["models"]) == EVERYTHING["models"]
    mounts = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
    assert set(mounts.values()) == {
        one["name"] for one in deployment["template"]["spec"]["volumes"]
    }
    for name in ("tls_cert", "tls_key", "tls_client_ca", "token_file"):
        assert str(Path(flags[name]).parent) in mounts
    assert "replicas" not in deployment
    assert container["imagePullPolicy"] == "Always"
    assert deployment["template"]["metadata"]["annotations"] == {"team": "vision"}
    assert deployment["template"]["spec"]["serviceAccountName"] == "reader"
    assert kinds["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"] == "roiserve"
    monitor, service = kinds["ServiceMonitor"], kinds["Service"]
    assert (
        monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    )
    assert monitor["spec"]["endpoints"][0]["port"] in {p["name"] for p in service["spec"]["ports"]}
    assert monitor["metadata"]["labels"]["a"] == "b"
    rules, dashboard = (
        (DEPLOY / "monitoring" / name).read_text() for name in ("rules.yaml", "dashboard.json")
    )
    assert kinds["PrometheusRule"]["spec"] == yaml.safe_load(rules)
    assert kinds["ConfigMap"]["data"]["roiserve.json"] == dashboard


@pytest.mark.parametrize(("given", "evictions"), [(0, 1), ("0%", 1), (2, 2), ("25%", "25%")])
def test_a_node_can_always_be_drained(given, evictions):
    kinds = render({"maxUnavailable": given})
    assert kinds["Deployment"]["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == given
    assert kinds["PodDisruptionBudget"]["spec"]["maxUnavailable"] == evictions


def test_the_kserve_runtime_has_a_valid_container_that_serves_the_mounted_model():
    from kubernetes_validate import validate

    runtime = yaml.safe_load((DEPLOY / "kserve.yaml").read_text())["spec"]
    pod = {"containers": runtime["containers"]}
    validate(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": pod},
        "1.33",
        strict=True,
    )
    container, flags = container_of({"Deployment": {"spec": {"template": {"spec": pod}}}})
    assert list(flags["models"]) == ["{{.Name}}=/mnt/models"]
    assert container["readinessProbe"]["httpGet"]["port"] == flags["http_port"]
    assert int(runtime["annotations"]["prometheus.kserve.io/port"]) == flags["metrics_port"]


def test_the_documented_kserve_service_selects_the_runtime():
    runtime = yaml.safe_load((DEPLOY / "kserve.yaml").read_text())["spec"]
    section = (DEPLOY.parent / "docs/deployment.md").read_text().partition("### KServe")[2]
    service = yaml.safe_load(section.split("```")[1].removeprefix("yaml"))
    model = service["spec"]["predictor"]["model"]
    selectable = [one["name"] for one in runtime["supportedModelFormats"] if one["autoSelect"]]
    assert model["modelFormat"]["name"] in selectable
    assert model.get("protocolVersion", "v1") in runtime["protocolVersions"]  # KServe's default


@pytest.mark.parametrize(
    ("values", "cause"),
    [({"image": ""}, "set image"), ({"gpu": 2}, "gpu"), ({"tls": {"mutual": True}}, "secretName")],
)
def test_the_chart_refuses_what_cannot_work(values, cause):
    result = helm("template roiserve", values)
    assert result.returncode == 1
    assert cause in result.stderr


@pytest.mark.parametrize("overrides", [[], ["cpu"], ["replicas"], ["cpu", "replicas"]], ids=str)
def test_compose(overrides):
    names = ["compose.yaml", *(f"compose.{name}.yaml" for name in overrides)]
    command = [find_program("docker-compose"), *(f"--file={DEPLOY / name}" for name in names)]
    services = json.loads(subprocess.check_output([*command, "config", "--format=json"]))[
        "services"
    ]
    server, kind = services["roiserve"], "cpu" if "cpu" in overrides else "cuda"
    assert (
        Path(server["build"]["context"], server["build"]["dockerfile"])
        == DEPLOY / f"Dockerfile.{kind}"
    )
    assert ("nvidia" in json.dumps(server["deploy"])) == (kind == "cuda")
    published = {
        port["published"]: name for name, one in services.items() for port in one.get("ports", ())
    }
    front = "nginx" if "replicas" in overrides else "roiserve"
    assert published == {"50051": front, "8051": front, "9090": "prometheus", "3000": "grafana"}
    assert server["environment"]["ROISERVE_HTTP_PORT"] == "8051"
    assert ("ports" in server) == (server["deploy"].get("replicas", 1) == 1)
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        bound = (one for one in service.get("volumes", ()) if one["type"] == "bind")
        assert all(Path(one["source"]).is_file() for one in bound)
