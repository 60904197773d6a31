"""Sessions of ONNX Runtime that say which provider has each node."""

import os
import platform

import onnxruntime
import pytest

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_MUST_HAVE_CUDA = bool(os.environ.get("CI")) and platform.machine() == "x86_64"
needs_cuda_provider = pytest.mark.skipif(
    not _MUST_HAVE_CUDA and CUDA not in onnxruntime.get_available_providers(),
    reason="needs onnxruntime-gpu",
)


def open_session(model, library, provider, provider_options=None, threads=1):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(library))
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    providers = [(provider, provider_options or {})]
    return onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)


def nodes_by_provider(session):
    """Each provider's nodes, as a map from a node's name to its operator."""
    nodes = {}
    for part in session.get_provider_graph_assignment_info():
        for node in part.get_nodes():
            nodes.setdefault(part.ep_name, {})[node.name] = node.op_type
    return nodes
