"""Keeps the ONNX graphs that are exported at load, so that only a model's first start pays."""

import hashlib
import logging
from contextlib import suppress
from importlib.metadata import version

import roiserve_ops
from roiserve import models, spec
from roiserve.convert import export
from roiserve.convert.export import export_apart, settings_digest
from roiserve.core.errors import ModelError
from roiserve.store.folder import ModelFolder, open_folder, read_with_digest
from roiserve.system.files import cache_folder, source_digest
from roiserve_common.files import write_atomically

_log = logging.getLogger(__name__)
_MAX_GRAPHS = 16
_DIGEST_BYTES = 32


def exported_graph(folder: ModelFolder) -> bytes:
    """The folder's model as a graph. A cache that is damaged or read-only costs only time."""
    path = cache_folder() / "graphs" / _key(folder)
    with suppress(OSError):
        stored = path.read_bytes()
        digest, graph = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(graph).digest() == digest:
            with suppress(OSError):
                path.touch()
            return graph
    _log.info("Exporting %s to ONNX, to be kept in %s", folder.name, path.parent)
    graph = export_apart(folder)
    with suppress(OSError, ModelError):
        key_now = _key(open_folder(str(folder.path)))
        if key_now == path.name:  # otherwise the files changed during the export
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, hashlib.sha256(graph).digest() + graph)
            newest_last = sorted(path.parent.glob("[!.]*"), key=lambda one: one.stat().st_mtime)
            for old in newest_last[:-_MAX_GRAPHS]:
                old.unlink()
    return graph


def _key(folder: ModelFolder) -> str:
    """A digest of all that goes into a graph: the model, our code and the exporter."""
    _, weights = read_with_digest(folder.weights)
    parts = (weights, settings_digest(folder.spec), version("torch"), version("onnxscript"))
    code = source_digest(models, spec, export, roiserve_ops)
    return hashlib.sha256(repr((*parts, code)).encode()).hexdigest()
