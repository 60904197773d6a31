"""Hot reload: models change while calls go on."""

import logging
import shutil

import pytest
from safetensors.torch import load_file, save_file

from testing.fake_engine import StandIn
from testing.seeded import encode, photo
from testing.server_process import (
    PATIENCE,
    wait_until,
)
from testing.server_thread import in_loop, real_source, scene, skip_time, under_load


@pytest.mark.slow
def test_the_thread_that_loads_a_model_ends_and_so_frees_its_openmp_team():
    with scene() as s:
        wait_until(lambda: not s.model.opened_by.is_alive())


@pytest.mark.slow
def test_a_request_keeps_the_version_that_admitted_it():
    with scene() as s:
        old = s.queue(130, 131, 132)
        s.model.version = 2
        reloading = in_loop(s.scheduler.model_manager.reload())
        s.model.gate.set()
        reloading.result()
        for call, version in [*((call, 1) for call in old), (s.send(133), 2)]:
            assert call.result().model_digest == str(version)
            assert call.result().detections[0].box.y2 == version


@pytest.mark.slow
def test_a_changed_folder_is_reloaded_under_load_and_a_broken_one_is_not(
    folder_of, tmp_path, caplog
):
    folder, data = shutil.copytree(folder_of("yolo"), tmp_path / "live"), encode(photo(200, 150))
    (weights,) = folder.glob("*.safetensors")
    stored = {name: value.clone() for name, value in load_file(weights).items()}
    caplog.set_level(logging.INFO, "roiserve")

    def replace_weights(gain):
        save_file({name: value * gain for name, value in stored.items()}, weights)

    def reloads(outcome):
        return s.value("roiserve_reloads_total", model="live", outcome=outcome)

    def reload():
        in_loop(s.scheduler.model_manager.reload()).result(PATIENCE)

    def detect():
        return s.client.detect(data, min_score=lowest)

    with scene(real_source(folder)) as s:
        lowest = s.client.list_models()[0].min_score
        with under_load(detect, callers=2) as results:
            first = detect()
            replace_weights(0.9)
            reload()
            second = detect()
            assert second.model_digest != first.model_digest
            assert second.detections != first.detections
            wait_until(lambda: results[-1].model_digest == second.model_digest)

            damages = {
                "cannot read": lambda: weights.write_bytes(b"half a file"),
                "holds NaN": lambda: replace_weights(float("nan")),
                "nor a folder": lambda: shutil.rmtree(folder),
            }
            for cause, damage in damages.items():
                damage()
                reload()
                assert cause in caplog.text
                assert detect().model_digest == second.model_digest
            assert f"version {second.model_version[:12]} goes on serving" in caplog.text
            assert f"Reloaded live, version {second.model_version[:12]}" in caplog.text
            assert (reloads("loaded"), reloads("failed")) == (1, 3)
            assert s.value("roiserve_model_stale", model="live") == 1
            assert s.server.http_status("/readyz") == 200

            folder.symlink_to(folder_of("yolo"))  # a rollback
            reload()
            assert (reloads("loaded"), detect().model_digest) == (2, first.model_digest)
            assert s.server.metric("roiserve_model_info") == 1
            assert s.value("roiserve_model_stale", model="live") == 0
    assert {result.model_digest for result in results} == {first.model_digest, second.model_digest}


@pytest.mark.slow
def test_watching_reloads_only_files_that_have_stood_still():
    class BeingCopied(StandIn):
        def fingerprint(self):
            self.version = next(self.versions, self.version)
            return self.version

    model = BeingCopied()
    model.versions = iter(())
    with scene(model, open_gate=True) as s:
        model.versions = iter(range(2, 6))  # each look finds it changed, until the last
        watching = in_loop(s.scheduler.model_manager.watch())
        wait_until(lambda: skip_time(1) or s.scheduler.version("gated").digest == "5")
        watching.cancel()
        assert s.scheduler.version("gated").number == 2
        assert s.value("roiserve_reloads_total", model="gated", outcome="failed") == 0
