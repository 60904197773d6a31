"""A run's state between two steps, as one safetensors file."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from roiserve.core.errors import DataError
from roiserve_common.files import write_atomically

_FORMAT_VERSION = "1"
# The settings that early checkpoints do not record.
_EARLY_DEFAULTS = {
    "family": "rfcn",
    "backbone": "frozen",
    "size": "default",
    "tile": "0",
    "bands": "()",
    "range": "None",
    "masks": "False",
    "start": "None",
}


class Checkpoint:
    def __init__(self, path: Path, settings: Mapping[str, object]) -> None:
        """A run resumes only from a checkpoint of equal `settings`."""
        self.path = path
        self._settings = {"format_version": _FORMAT_VERSION} | {
            k: str(v) for k, v in settings.items()
        }

    def save(self, state: Mapping[str, Tensor], steps_done: int) -> None:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in state.items()}
        write_atomically(self.path, save(tensors, self._settings | {"steps_done": str(steps_done)}))

    def restore(self, state: Mapping[str, Tensor]) -> int:
        """Fills the tensors of `state`, if there is a checkpoint. Returns the steps done."""
        if not self.path.exists():
            return 0
        try:
            with safe_open(self.path, "pt") as file:
                stored = _EARLY_DEFAULTS | (file.metadata() or {})
                for name, value in self._settings.items():
                    if stored.get(name) != value:
                        raise DataError(
                            f"{self.path} is from a run with {name} {stored.get(name)}, not "
                            f"{value}. Repeat that run's command, or name another --out."
                        )
                for name, tensor in state.items():
                    tensor.copy_(file.get_tensor(name))
        except SafetensorError as error:
            raise DataError(
                f"cannot read {self.path} ({error}). Delete it to start over."
            ) from error
        return int(stored["steps_done"])
