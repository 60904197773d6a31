"""The ONNX Runtime engine. PyTorch only resizes the images, and owns the inputs and outputs."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import onnxruntime
import torch

import roiserve_ort
from roiserve.engines.engine import BatchResult, default_batch_size, warm_up_batches
from roiserve.engines.hardware import choose_device
from roiserve.engines.self_check import check_kernels
from roiserve.errors import ModelError
from roiserve.images.decoding import DecodedImage
from roiserve.models.batch import Batching
from roiserve.models.detector import Detections
from roiserve.models.export import SETTINGS_KEY, export_graph, settings_digest
from roiserve.models.folder import SPEC_FILE, ModelFolder

_log = logging.getLogger(__name__)
_CUDA = "CUDAExecutionProvider"


class OnnxRuntimeEngine:
    def __init__(self, folder: ModelFolder, device: str = "auto", precision: str = "auto") -> None:
        """Exports the model first, if its folder has no graph."""
        if precision not in ("auto", "fp32"):
            raise ModelError(f"the onnxruntime engine runs in fp32 only, not {precision}")
        self.name, self.spec = folder.name, folder.spec
        self._device = choose_device(device)
        self._on_gpu = self._device.type == "cuda"
        self.default_batch_size = default_batch_size(self._on_gpu)
        self._stream = torch.cuda.Stream(self._device) if self._on_gpu else None
        self._session = _open_session(folder, self._provider())
        if self._on_gpu:
            check_kernels(self._device)
        self._batching = Batching(self.spec.preprocessing).to(self._device)
        _log.info("%s runs in ONNX Runtime on %s", self.name, self._device)

    def _provider(self) -> tuple[str, dict[str, str]]:
        if self._stream is None:
            return "CPUExecutionProvider", {}
        return _CUDA, {
            "device_id": str(self._device.index),
            "user_compute_stream": str(self._stream.cuda_stream),
            "use_tf32": "0",
            "cudnn_conv_algo_search": "HEURISTIC",  # the default tunes inside a request
        }

    def warm_up(self, max_batch_size: int) -> None:
        for images in warm_up_batches(self.spec, max_batch_size, self._on_gpu):
            self.run(images)

    @torch.inference_mode()
    def run(self, images: Sequence[DecodedImage]) -> BatchResult:
        with self._stream or nullcontext():
            batch = self._batching(images)
            inputs = {name: tensor.contiguous() for name, tensor in batch._asdict().items()}
            outputs = Detections.empty(len(images), self.spec.thresholds.max_boxes, self._device)
            binding = self._session.io_binding()
            for name, tensor in inputs.items():
                binding.bind_input(name, *_describe(tensor))
            for name, tensor in outputs._asdict().items():
                binding.bind_output(name, *_describe(tensor))
            self._session.run_with_iobinding(binding)
            on_host = Detections(*(tensor.cpu() for tensor in outputs))
        return BatchResult(on_host.found(images, self.spec.labels), {})


def _describe(tensor: torch.Tensor) -> tuple[Any, ...]:
    dtype = np.float32 if tensor.is_floating_point() else np.int64
    return tensor.device.type, tensor.device.index or 0, dtype, tensor.shape, tensor.data_ptr()


def _open_session(folder: ModelFolder, provider: tuple[str, dict[str, str]]) -> Any:
    if provider[0] not in onnxruntime.get_available_providers():
        raise ModelError(
            "this ONNX Runtime has no CUDA provider. Install onnxruntime-gpu in place of "
            "onnxruntime, or pass --device cpu."
        )
    graph: str | bytes = str(folder.graph)
    if not folder.graph.exists():
        _log.info("Exporting %s to ONNX. `roiserve export` does this once for all.", folder.name)
        graph = export_graph(folder.load())

    options = roiserve_ort.register()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # decoders need the cores
    options.enable_mem_pattern = False  # it would keep a plan for every canvas and batch size
    options.log_severity_level = 3
    try:
        session = onnxruntime.InferenceSession(graph, options, [provider], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's error types share no base
        raise ModelError(f"ONNX Runtime cannot load {folder.graph}: {error}") from error
    if session.get_providers()[0] != provider[0]:
        raise ModelError(
            "ONNX Runtime could not start its CUDA provider, and would have used the CPU. Its log "
            "above has the cause. --engine torch or --device cpu avoids it."
        )
    if session.get_modelmeta().custom_metadata_map.get(SETTINGS_KEY) != settings_digest(
        folder.spec
    ):
        raise ModelError(
            f"{folder.graph} was not exported with the settings that {SPEC_FILE} has now. "
            f"Run `roiserve export` again, or pass --engine torch."
        )
    return session
