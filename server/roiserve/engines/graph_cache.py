"""The cache of the ONNX graphs that are exported at load."""

import hashlib
import logging
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import roiserve_ops
from roiserve import models, spec
from roiserve.convert import export
from roiserve.convert.export import export_in_subprocess, settings_digest
from roiserve.core.errors import ModelError
from roiserve.engines import disk_cache
from roiserve.store.folder import ModelFolder, open_folder, read_with_digest
from roiserve.system.files import source_digest

_log = logging.getLogger(__name__)
_MAX_GRAPHS = 16
_DIGEST_BYTES = 32


def load_or_export_graph(folder: ModelFolder) -> bytes:
    """The folder's model as a graph. A damaged entry is exported again."""
    path = _entry_path(folder)
    with suppress(OSError):
        stored = path.read_bytes()
        digest, graph = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(graph).digest() == digest:
            with suppress(OSError):
                path.touch()
            return graph
    _log.info("Exporting %s to ONNX, to be kept in %s", folder.name, path.parent)
    graph = export_in_subprocess(folder)
    with suppress(OSError, ModelError):
        if _entry_path(open_folder(str(folder.path))) == path:  # or the files changed meanwhile
            disk_cache.write_entry(path, hashlib.sha256(graph).digest() + graph)
            newest_last = sorted(path.parent.glob("[!.]*"), key=lambda file: file.stat().st_mtime)
            for old in newest_last[:-_MAX_GRAPHS]:
                old.unlink()
    return graph


def _entry_path(folder: ModelFolder) -> Path:
    """Its key is all that goes into a graph: the model, our code and the exporter."""
    _, weights = read_with_digest(folder.weights)
    parts = (weights, settings_digest(folder.spec), version("torch"), version("onnxscript"))
    code = source_digest(models, spec, export, roiserve_ops)
    return disk_cache.entry_path("graphs", *parts, code)
