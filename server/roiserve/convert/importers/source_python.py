"""Runs our stand-alone scripts in the environment that a model came from."""

import json
import logging
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from roiserve.convert.importers import backbone_exporter, recorder
from roiserve.core.errors import ModelError
from roiserve_common.terminal import printable

_log = logging.getLogger(__name__)
_STDERR_TAIL_LINES = 20
_ERROR_LINE = re.compile(r"(error|[\w.]*(Error|Exception)): ")


class SourcePython(NamedTuple):
    """The source's interpreter. It runs any code in the files, so it is never a default."""

    path: Path
    modules: Sequence[str] = ()
    """The user's own, which register parts with the framework as they are imported."""

    def record(
        self, framework: str, checkpoint: Path, config: Path | None, images: Sequence[Path]
    ) -> dict[str, Any]:
        """The framework's answers for these image files, as `recorder.py` writes them."""
        with _scripts() as folder:
            out = folder / "answers.json"
            flags = [f"--out={out}", *(f"--module={name}" for name in self.modules)]
            if config:
                flags.append(f"--config={config}")
            arguments = [framework, checkpoint.absolute(), *images, *flags]
            self._run([folder / "recorder.py", *arguments], out, f"run {framework}")
            recording: dict[str, Any] = json.loads(out.read_text())
            return recording

    @contextmanager
    def export_backbone(self, **job: Any) -> Iterator[Path]:
        """A folder with what `backbone_exporter.py` writes for this job."""
        with _scripts() as folder:
            job_file = folder / "job.json"
            job_file.write_text(json.dumps(job | {"modules": self.modules}, default=str))
            arguments = [folder / "backbone_exporter.py", job_file, folder]
            self._run(arguments, folder / "report.json", "export its backbone")
            yield folder

    def _run(self, arguments: Sequence[Any], result: Path, purpose: str) -> None:
        try:
            run = subprocess.run(
                [self.path, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise ModelError(f"cannot run --source-python {self.path}: {error.strerror}") from None
        if run.returncode or not result.is_file():
            lines = run.stderr.strip().splitlines() or [f"status {run.returncode}"]
            # Warnings may follow the error, as the interpreter ends.
            cause = next(filter(_ERROR_LINE.match, reversed(lines)), lines[-1])
            for line in lines[-_STDERR_TAIL_LINES:]:
                if line != cause:
                    _log.warning("%s", printable(line))
            raise ModelError(f"{self.path} could not {purpose}: {cause.removeprefix('error: ')}")


@contextmanager
def _scripts() -> Iterator[Path]:
    """A folder with copies of the scripts, which keep their neighbours from being imported."""
    with TemporaryDirectory() as scratch:
        for script in (recorder, backbone_exporter):
            shutil.copy(str(script.__file__), scratch)
        yield Path(scratch)
