"""A file that a copy has left with zeros in it is refused."""

import shutil

import onnx
import pytest
from safetensors.torch import load_file, save_file

from roiserve.core.errors import ModelError
from roiserve.store.checksums import append_graph_checksum, verify_graph_checksum
from roiserve.store.folder import load_model, open_folder

pytestmark = pytest.mark.usefixtures("seeded_hub")


@pytest.fixture
def weights(model_folder, tmp_path):
    return open_folder(str(shutil.copytree(model_folder, tmp_path / "copy"))).weights


@pytest.mark.parametrize("share", [(0.5, 1), (0.999, 1), (0.5, 0.501)])
def test_weights_with_a_run_of_zeros_are_refused(weights, share):
    data = bytearray(weights.read_bytes())
    start, end = (int(len(data) * one) for one in share)
    data[start:end] = bytes(end - start)
    weights.write_bytes(data)
    with pytest.raises(ModelError, match=rf"{weights.name}.*was not copied whole"):
        load_model(str(weights.parent))


def test_weights_that_another_program_saved_still_load(weights):
    tensors = {name: 2 * value for name, value in load_file(weights).items()}
    save_file(tensors, weights, {"format": "pt"})
    name = next(iter(tensors))
    assert load_model(str(weights.parent)).detector.state_dict()[name].equal(tensors[name].float())


def test_a_graphs_checksum_is_ordinary_metadata():
    model = onnx.helper.make_model(onnx.helper.make_graph([], "a graph with a long name", [], []))
    file = append_graph_checksum(model.SerializeToString())
    assert [entry.key for entry in onnx.load_from_string(file).metadata_props] == [
        "roiserve.sha256"
    ]
    verify_graph_checksum(file)
    verify_graph_checksum(model.SerializeToString())
    with pytest.raises(ModelError, match="checksum"):
        verify_graph_checksum(file.replace(b"long", bytes(4)))
