"""Hot reload of --model-dir: models that come and go while the server runs."""

import json
import shutil
import signal

import grpc
import pytest

from roiserve.core.errors import ModelError
from roiserve_client import Client
from testing.fake_engine import StandIn
from testing.seeded import encode, photo
from testing.server_process import http_client, running_server, wait_until
from testing.server_thread import fails, health_of, image, in_loop, scene, under_load


def edit_spec(folder, section, **changes):
    spec = json.loads((folder / "model.json").read_text())
    spec[section] |= changes
    (folder / "model.json").write_text(json.dumps(spec))


def names(client):
    return [model.name for model in client.list_models()]


@pytest.mark.slow
def test_a_removed_model_answers_what_it_has_admitted_and_then_leaves_no_trace():
    found = [leaving := StandIn("leaving")]
    with scene(find_sources=lambda: list(found)) as s:
        leaving.batches, leaving.gate = s.model.batches, s.model.gate
        calls = s.queue(130, 131, 132, model="leaving")
        found.clear()
        removing = in_loop(s.scheduler.model_manager.reload())
        wait_until(lambda: names(s.client) == ["gated"])
        assert s.send(133, "leaving").code() is grpc.StatusCode.NOT_FOUND
        s.model.gate.set()
        assert [call.result().width for call in calls] == [130, 131, 132]
        removing.result()
        assert "leaving" not in s.server.scrape()
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            health_of(s.channel, "leaving")

        found.append(leaving)
        in_loop(s.scheduler.model_manager.reload()).result()
        assert s.client.detect(image(134), "leaving").width == 134
        assert health_of(s.channel, "leaving") == "SERVING"
        assert s.value("roiserve_requests_total", model="leaving", code="OK") == 1


@pytest.mark.slow
def test_a_directory_that_cannot_be_read_for_a_while_unloads_nothing(caplog):
    def find():
        if is_away:
            raise ModelError("cannot read --model-dir")
        return [other]

    is_away, other = False, StandIn("other")
    with scene(find_sources=find) as s:
        is_away = True
        in_loop(s.scheduler.model_manager.reload()).result()
        assert names(s.client) == ["gated", "other"]
    assert "The models stay as they were" in caplog.text


@pytest.mark.slow
def test_a_model_dir_under_load(folder_of, tmp_path):
    def index(**asked):
        entries = http.post("v2/repository/index", json=asked).json()
        return {entry["name"]: entry["state"] for entry in entries}

    model_folder = folder_of("yolo")
    directory, log, data = tmp_path / "models", tmp_path / "log", encode(photo(200, 150))
    shutil.copytree(model_folder, directory / "steady")
    (shutil.copytree(model_folder, directory / "broken") / "model.json").write_text("{")
    flags = [f"--model-dir={directory}", "--watch", "--http-port=0", "--max-batch-size=1"]
    with (
        log.open("w") as file,
        running_server(*flags, log=file) as server,
        Client(server.address, retry_for=0) as client,
        http_client(server.http_url) as http,
        under_load(lambda: client.detect(data, "steady"), callers=1) as results,
    ):
        assert index() == {"steady": "READY", "broken": "UNAVAILABLE"}
        assert index(ready=True) == {"steady": "READY"}
        assert "Cannot load broken" in log.read_text()
        assert server.metric("roiserve_model_stale", model="broken") == 1
        assert 'model_ready{model="broken"}' not in server.scrape()

        edit_spec(shutil.copytree(model_folder, tmp_path / "a"), "thresholds", max_boxes=7)
        (tmp_path / "a").rename(directory / "added")
        wait_until(lambda: names(client) == ["steady", "added"])
        steady, added = (client.detect(data, name) for name in names(client))
        assert steady.model_digest == added.model_digest
        assert steady.model_version != added.model_version
        assert server.metric("roiserve_model_version_info", version=added.model_version) == 1

        (directory / "added" / "model.json").unlink()
        wait_until(lambda: "Cannot reload added" in log.read_text())
        assert client.detect(data, "added").model_version == added.model_version

        shutil.rmtree(directory / "added")
        shutil.rmtree(directory / "broken")
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: index() == {"steady": "READY"})
        with fails("NOT_FOUND", "this server has steady$"):
            client.detect(data, "added")
    assert {(one.model, one.model_version) for one in results} == {("steady", steady.model_version)}


def serve_only(s, found, *models):
    """Changes what the directory holds, and waits until callers can see that."""
    found[:] = models
    in_loop(s.scheduler.model_manager.reload()).result()
    wait_until(lambda: names(s.client) == [model.name for model in models])


@pytest.mark.slow
@pytest.mark.parametrize("front_ends", [0, 1])
def test_a_server_is_ready_only_while_it_has_a_model(front_ends):
    def probes():
        own, protocols = s.server.http_status("/readyz"), http.get("v2/health/ready").status_code
        return own, protocols, health_of(s.channel), s.server.http_status("/livez")

    found, not_ready = [], (503, 503, "NOT_SERVING", 200)
    with (
        scene(named=False, find_sources=found.copy, open_gate=True, front_ends=front_ends) as s,
        http_client(s.server.http_url) as http,
    ):
        assert probes() == not_ready
        with fails("NOT_FOUND", "no model yet"):
            s.client.detect(image(130))
        serve_only(s, found, s.model)
        assert probes() == (200, 200, "SERVING", 200)
        assert s.client.detect(image(130), "gated").model == "gated"
        serve_only(s, found)
        assert probes() == not_ready


@pytest.mark.slow
@pytest.mark.parametrize("front_ends", [0, 1])
def test_a_model_that_was_only_found_never_answers_an_unnamed_call(front_ends, tmp_path):
    cars, people = found = [StandIn("cars"), StandIn("people")]
    (tmp_path / "1.png").write_bytes(image(130))
    with scene(
        cars, people, named=False, find_sources=found.copy, open_gate=True, front_ends=front_ends
    ) as s:
        for models, listed in [((cars, people), "cars, people"), ((people,), "people")]:
            serve_only(s, found, *models)
            assert not any(model.is_default for model in s.client.list_models())
            refusal = f"no default model, so name one; this server has {listed}$"
            with fails("NOT_FOUND", refusal):
                s.client.detect(image(130))
            with fails("NOT_FOUND", refusal):
                s.client.detect_folder(tmp_path)
        assert s.client.detect(image(130), "people").model == "people"


@pytest.mark.slow
def test_the_named_model_stays_the_default_whatever_the_directory_holds():
    people, cars = StandIn("people"), StandIn("cars")
    found = [cars, people]
    with scene(people, find_sources=found.copy, open_gate=True) as s:
        defaults = {model.name: model.is_default for model in s.client.list_models()}
        assert defaults == {"people": True, "cars": False}
        found.remove(people)
        in_loop(s.scheduler.model_manager.reload()).result()
        assert s.client.detect(image(130)).model == "people"
