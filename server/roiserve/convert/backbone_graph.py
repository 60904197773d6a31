"""Edits the ONNX graph of an exported backbone, and joins it to the graph of our heads."""

from collections.abc import Iterator, Sequence

import onnx
from onnx import helper

OPSET = 20
_PREFIX = "backbone/"
_MMCV_CONVOLUTIONS = {
    "MMCVDeformConv2d": ("input", "offset", "weight"),
    "MMCVModulatedDeformConv2d": ("input", "offset", "mask", "weight", "bias"),
}


def standardise(data: bytes) -> onnx.ModelProto:
    """A backbone's graph in our opset, with ONNX's deformable convolution in place of MMCV's."""
    model = onnx.load_from_string(data)
    _forget_shapes(model.graph)
    model = onnx.version_converter.convert_version(model, OPSET)
    _forget_shapes(model.graph)
    for node in _all_nodes(model.graph):
        node.ClearField("doc_string")  # these two hold stack traces, with the user's paths
        node.ClearField("metadata_props")
        if node.domain == "mmcv" and node.op_type in _MMCV_CONVOLUTIONS:
            node.CopyFrom(_deform_conv(node))
    del model.opset_import[:]
    model.opset_import.append(helper.make_opsetid("", OPSET))
    return model


def foreign_operators(model: onnx.ModelProto) -> list[str]:
    """The operators that are not ONNX's own, such as those that would call the user's code."""
    names = {
        f"{node.domain}::{node.op_type}".removeprefix("::")
        for node in _all_nodes(model.graph)
        if node.domain or not onnx.defs.has(node.op_type)
    }
    return sorted(names)


def prepend_backbone(
    heads: onnx.ModelProto, backbone: onnx.ModelProto, maps: Sequence[str]
) -> None:
    """Has `backbone` compute the inputs of `heads` that are named `maps`, from its `pixels`."""
    graph, lower = heads.graph, onnx.compose.add_prefix_graph(backbone.graph, _PREFIX)
    nodes = [helper.make_node("Identity", ["pixels"], [lower.input[0].name]), *lower.node]
    for port, name in zip(lower.output, maps, strict=True):
        nodes.append(helper.make_node("Identity", [port.name], [name]))
    for place, node in enumerate(nodes):
        graph.node.insert(place, node)
    graph.initializer.extend(lower.initializer)
    for port in [port for port in graph.input if port.name in maps]:
        graph.input.remove(port)


def _forget_shapes(graph: onnx.GraphProto) -> None:
    """A trace notes the sizes that it saw, and ONNX Runtime would rely on them."""
    graph.ClearField("value_info")
    for port in graph.output:
        port.type.tensor_type.ClearField("shape")


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g)


def _deform_conv(node: onnx.NodeProto) -> onnx.NodeProto:
    inputs = dict(zip(_MMCV_CONVOLUTIONS[node.op_type], node.input, strict=False))
    settings = {one.name: helper.get_attribute_value(one) for one in node.attribute}

    def pair(name: str) -> list[int]:
        return settings[name] if isinstance(settings[name], list) else [settings[name]] * 2

    return helper.make_node(
        "DeformConv",
        [inputs.get(name, "") for name in ("input", "weight", "offset", "bias", "mask")],
        node.output,
        strides=pair("stride"),
        pads=pair("padding") * 2,
        dilations=pair("dilation"),
        group=settings["groups"],
        offset_group=settings["deform_groups"],
    )
