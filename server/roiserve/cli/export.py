"""`roiserve export`"""

from typing import Annotated

from typer import Argument

from roiserve.cli.options import OutOption, announce_folder


def export(
    model: Annotated[str, Argument(metavar="MODEL", help="A built-in name or a model folder.")],
    out: OutOption,
) -> None:
    """Write a model as one ONNX graph, in a folder that either engine can serve."""
    from roiserve.convert.export import export_folder
    from roiserve.convert.importers.pretrained import resolve_pretrained
    from roiserve.store.folder import open_folder

    export_folder(open_folder(resolve_pretrained(model)), out)
    announce_folder(out, "--engine", "onnxruntime")
