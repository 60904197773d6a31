"""Our operators and ONNX Runtime's built-in ones, each in a session of one node."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import onnxruntime
import torch
from onnx import TensorProto, helper
from torch import Tensor

import roiserve_ort
from benchmarks.operator_cases import Case, Run, boxes_in_image, convolution_scenes, scene

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


def one_node(
    device: torch.device, node: str, tensors: Sequence[Tensor], outputs: int = 1, **attributes: Any
) -> Run:
    """The inputs are bound on the device, and the first output stays there."""
    domain, _, name = node.rpartition(".")
    arrays = {f"in{i}": tensor.cpu().numpy() for i, tensor in enumerate(tensors)}
    inputs = [
        helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for key, a in arrays.items()
    ]
    kind = TensorProto.INT64 if name in ("nms", "NonMaxSuppression") else TensorProto.FLOAT
    nodes = [
        helper.make_node(
            name, list(arrays), ["out", *map(str, range(1, outputs))], domain=domain, **attributes
        )
    ]
    graph = helper.make_graph(
        nodes, name, inputs, [helper.make_tensor_value_info("out", kind, None)]
    )
    opsets = [
        helper.make_opsetid("", 19 if name == "DeformConv" else 18),
        helper.make_opsetid("roiserve", 1),
    ]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()

    options = roiserve_ort.register()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or one session's idle threads would spin through its rival's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, [PROVIDERS[device.type]])
    if session.get_providers()[0] != PROVIDERS[device.type]:
        raise RuntimeError(f"ONNX Runtime cannot use {device}")
    ort_device, binding = (device.type, device.index or 0), session.io_binding()
    for key, array in arrays.items():
        binding.bind_ortvalue_input(
            key, onnxruntime.OrtValue.ortvalue_from_numpy(array, *ort_device)
        )
    binding.bind_output("out", *ort_device)
    return partial(session.run_with_iobinding, binding)


def in_onnx_runtime(device: torch.device) -> Iterator[Case]:
    session = partial(one_node, device)
    for title, maps, shared in (scene(1000, 256, 8), scene(300, 512, 16)):
        rois, scale = shared["boxes"], {"spatial_scale": shared["spatial_scale"]}
        traffic = maps.nbytes + 4 * len(rois) * maps.shape[1] * 49
        ours = partial(session, tensors=(maps, rois), output_size=[7, 7], **scale)
        theirs = partial(session, "RoiAlign", (maps, rois[:, 1:], rois[:, 0].long()), **scale)
        for samples in (2, 0):
            yield Case(
                f"`roi_align`, {title}{'' if samples else ', adaptive'}",
                traffic,
                theirs(output_height=7, output_width=7, sampling_ratio=samples),
                ours("roiserve.roi_align", sampling_ratio=samples, aligned=1),
            )
        max_roi_pool = session("MaxRoiPool", (maps, rois), pooled_shape=[7, 7], **scale)
        yield Case(f"`roi_pool`, {title}", traffic, max_roi_pool, ours("roiserve.roi_pool"))

    for title, settings in convolution_scenes():
        maps, offset, weight, bias, mask = (
            settings.pop(name) for name in ("input", "offset", "weight", "bias", "mask")
        )
        if settings["stride"] != [1, 1]:
            continue
        standard = {"pads": [1] * 4, "group": maps.shape[1] // weight.shape[1]}
        yield Case(
            title,
            sum(tensor.nbytes for tensor in (maps, offset, weight, mask, maps)),
            session("DeformConv", (maps, weight, offset, bias, mask), **standard),
            session("roiserve.deform_conv2d", (maps, offset, weight, bias, mask), **settings),
        )

    boxes, scores = boxes_in_image(6000), torch.rand(6000)
    limits = (torch.tensor([6000]), torch.tensor([0.7]))
    yield Case(
        "`nms`, 6,000",
        boxes.nbytes + scores.nbytes,
        session("NonMaxSuppression", (boxes[None], scores[None, None], *limits)),
        session("roiserve.nms", (boxes, scores), iou_threshold=0.7),
    )
