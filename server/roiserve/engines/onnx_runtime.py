"""The ONNX Runtime engine. PyTorch only resizes the images, and owns the inputs and outputs."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import onnxruntime
import torch

import roiserve_ort
from roiserve.convert.export import INPUT_NAMES, SETTINGS_KEY, WEIGHTS_KEY, settings_digest
from roiserve.core.errors import ModelError
from roiserve.core.images import DecodedImage, Size
from roiserve.core.instances import ExtraOutput
from roiserve.engines.engine import BatchResult, Engine, WaitFn
from roiserve.engines.graph_cache import load_or_export_graph
from roiserve.engines.hardware import gpu_memory_limit
from roiserve.engines.plan import Plan
from roiserve.models.detector import BOX_OUTPUTS, Detections
from roiserve.models.preprocessing.collate import Collator
from roiserve.store.checksums import verify_graph_checksum
from roiserve.store.folder import SPEC_FILE, ModelFolder, read_with_digest

_log = logging.getLogger(__name__)
_CUDA = "CUDAExecutionProvider"
_DTYPES = {torch.float32: np.float32, torch.int64: np.int64, torch.bool: np.bool_}


class OnnxRuntimeEngine(Engine):
    """Runs a model's ONNX graph in float32.

    On CUDA it is there for compatibility. The provider plans its convolutions anew whenever the
    batch's shape changes, and float32 keeps it off the tensor cores.
    """

    def __init__(self, folder: ModelFolder, device: torch.device, plan: Plan) -> None:
        """Exports the model first, if its folder has no graph."""
        super().__init__(folder.name, folder.spec, device, plan)
        if self.on_gpu:
            _require_cuda_provider()
            _log.warning(
                "warning: on a GPU, ONNX Runtime is likely to be slower than --engine torch"
            )
        self._stream = torch.cuda.Stream(self.device) if self.on_gpu else None
        graph, digest = _read_graph(folder)
        self._session = _open_session(folder, graph, self._provider())
        self.digest = _weights_digest(folder, self._session) or digest
        self.extra_outputs = tuple(
            ExtraOutput(port.name, tuple(port.shape[2:]))
            for port in self._session.get_outputs()
            if port.name not in BOX_OUTPUTS
        )
        self._takes_class_mask = bool(self._session.get_overridable_initializers())
        if not self._takes_class_mask:
            _log.warning("Export %s again, to filter by class before the cap on boxes", self.name)
        self._collator = Collator(self.spec.preprocessing, self.device)

    def _canvases_to_prepare(self) -> Sequence[Size]:
        """Only the largest, since ONNX Runtime keeps nothing for each shape."""
        return super()._canvases_to_prepare()[:1]

    def _provider(self) -> tuple[str, dict[str, str]]:
        if self._stream is None:
            return "CPUExecutionProvider", {}
        return _CUDA, {
            "device_id": str(self.device.index),
            "user_compute_stream": str(self._stream.cuda_stream),
            "use_tf32": "0",
            "cudnn_conv_algo_search": "HEURISTIC",  # the default tunes inside a request
            "gpu_mem_limit": str(gpu_memory_limit(self.device)),
        }

    def _start(self, images: Sequence[DecodedImage]) -> WaitFn:
        with self._stream or nullcontext():
            batch = self._collator(images, limit_rows=bool(self.extra_outputs))
            if not self._takes_class_mask:
                batch = batch._replace(class_mask=None)
            named = zip(INPUT_NAMES, batch, strict=True)
            inputs = {name: tensor.contiguous() for name, tensor in named if tensor is not None}
            rows = self.spec.thresholds.max_boxes
            outputs = Detections.zeros(len(images), rows, self.device, self.extra_outputs)
            binding = self._session.io_binding()
            for name, tensor in inputs.items():
                binding.bind_input(name, *_binding_arguments(tensor))
            for name, tensor in outputs.by_name().items():
                binding.bind_output(name, *_binding_arguments(tensor))
            self._session.run_with_iobinding(binding)
            if self.on_gpu:
                outputs = Detections.unpacked(outputs.packed().cpu(), self.extra_outputs)
        return lambda: BatchResult(outputs.instances(images, self.spec.labels), {})


def _binding_arguments(tensor: torch.Tensor) -> tuple[Any, ...]:
    dtype = _DTYPES[tensor.dtype]
    return tensor.device.type, tensor.device.index or 0, dtype, tensor.shape, tensor.data_ptr()


def _require_cuda_provider() -> None:
    if _CUDA not in onnxruntime.get_available_providers():
        raise ModelError(
            "this ONNX Runtime has no CUDA provider. Install onnxruntime-gpu in place of "
            "onnxruntime, or pass --device cpu."
        )


def _read_graph(folder: ModelFolder) -> tuple[bytes, str]:
    """The graph, and its file's digest. A new export needs none, since it names its weights."""
    if folder.graph.exists():
        return read_with_digest(folder.graph)
    return load_or_export_graph(folder), ""


def _weights_digest(folder: ModelFolder, session: Any) -> str | None:
    """The digest of the weights that the graph was exported from, if it records one."""
    digest: str | None = session.get_modelmeta().custom_metadata_map.get(WEIGHTS_KEY)
    if digest and folder.weights.exists() and read_with_digest(folder.weights)[1] != digest:
        raise ModelError(
            f"{folder.graph} was not exported from the weights in {folder.weights.name}. "
            f"Run `roiserve export` again, or pass --engine torch."
        )
    return digest


def _open_session(folder: ModelFolder, graph: bytes, provider: tuple[str, dict[str, str]]) -> Any:
    options = roiserve_ort.register()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # decoders need the cores
    options.enable_mem_pattern = False  # it would keep a plan for every canvas and batch size
    options.log_severity_level = 3
    try:
        verify_graph_checksum(graph)
        session = onnxruntime.InferenceSession(graph, options, [provider], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's error types share no base
        raise ModelError(f"ONNX Runtime cannot load {folder.graph}: {error}") from error
    if session.get_providers()[0] != provider[0]:
        raise ModelError(
            "ONNX Runtime could not start its CUDA provider, and would have used the CPU. Its log "
            "above has the cause. --engine torch or --device cpu avoids it."
        )
    metadata = session.get_modelmeta().custom_metadata_map
    if metadata.get(SETTINGS_KEY) != settings_digest(folder.spec):
        raise ModelError(
            f"{folder.graph} was not exported with the settings that {SPEC_FILE} has now. "
            f"Run `roiserve export` again, or pass --engine torch."
        )
    return session
