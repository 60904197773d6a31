"""The settings that weights cannot reveal, each with a record of where its value came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from roiserve.core.errors import ModelError

DELTA_WEIGHTS = ((10, 10, 5, 5), (20, 20, 10, 10), (30, 30, 15, 15))
"""The usual ones for each stage of a cascade. A single box head has the first."""
_UNRESIZED_LIMITS = {"short_side": 2048, "long_side": 2560}  # room for a page at 200 dpi


@dataclass(frozen=True)
class ImportOptions:
    """What the user gave as flags. None leaves a setting to be read or guessed."""

    labels: Sequence[str] | None = None
    short_side: int | None = None
    long_side: int | None = None
    anchor_sizes: Sequence[float] | None = None
    anchor_ratios: Sequence[float] | None = None
    proposals: int | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    epsilon: float | None = None
    caffe_style: bool | None = None
    """Strides in a bottleneck's first convolution, and as a rule unscaled BGR input."""
    weights: str | None = None
    """Which copy of the weights to take, if the file has several."""
    boxes_only: bool = False
    """Leaves out any mask head and keypoint head."""


FLAGS = {
    "preprocessing.short_side": "short_side",
    "preprocessing.long_side": "long_side",
    "preprocessing.mean": "mean",
    "preprocessing.std": "std",
    "proposals.anchor_sizes": "anchor_sizes",
    "proposals.anchor_ratios": "anchor_ratios",
    "proposals.pre_nms_top_n": "proposals",
    "proposals.post_nms_top_n": "proposals",
    "backbone.stride_in_1x1": "caffe_style",
    "epsilon": "epsilon",
}
"""The field of `ImportOptions` that gives each setting."""


def octave_sizes(bases: Sequence[int] = (32, 64, 128, 256, 512)) -> list[list[float]]:
    """RetinaNet's anchor sizes: three for each level's base, a third of an octave apart."""
    return [[base * 2 ** (third / 3) for third in range(3)] for base in bases]


def flag_for(name: str) -> str:
    """The flag that gives a setting, as it is typed."""
    return f"--{FLAGS[name].replace('_', '-')}"


class Setting(NamedTuple):
    value: Any
    basis: Literal["given", "read", "guessed"]


class ImportSettings:
    """One import's settings, named by their paths in `model.json` where they have one.

    The first value of a setting stands. So flags come first, then what is read, and then guesses.
    """

    def __init__(self, options: ImportOptions, exports_backbone: bool = False) -> None:
        self._known = {
            name: Setting(value, "given")
            for name, field in FLAGS.items()
            if (value := getattr(options, field)) is not None
        }
        self.boxes_only = options.boxes_only
        self.exports_backbone = exports_backbone
        """Whether the source exports the backbone and neck, so that only the heads are read."""
        self.used: dict[str, Setting] = {}
        """Those that the import has asked for."""
        self.expected: dict[str, tuple[Any, str]] = {}
        """What a configuration says that the weights are, each with its key there."""
        self.disabled_heads: dict[str, str] = {}
        """The instance heads that the source does not run, each with the cause."""
        self.unsupported: dict[str, str] = {}
        """The instance heads that we cannot run, each with the cause."""
        self.unreadable: dict[str, ModelError] = {}
        """The settings that a configuration hides in code, each with the error for using it."""
        self.class_names: dict[str, Sequence[str]] = {}
        """A configuration's class names, under the words for where they came from."""
        self.layer_epsilons: dict[str, float] = {}
        """A live model's epsilon for each normalisation, by the key of its weight."""
        self.hints: list[str] = []
        """Advice on the guesses."""
        self.warnings: list[str] = []

    def read(self, values: Mapping[str, Any], section: str = "") -> None:
        """Records values from a file or a live model."""
        for name, value in values.items():
            self._known.setdefault(f"{section}.{name}" if section else name, Setting(value, "read"))

    def guess(self, values: Mapping[str, Any]) -> None:
        """Records a source's usual values."""
        for name, value in values.items():
            self._known.setdefault(name, Setting(value, "guessed"))

    def keep_image_size(self, key: str) -> None:
        """Records that the source does not resize, as its `key` says, unless a flag asks for it."""
        if self.is_given("preprocessing.short_side"):
            self.warnings.append(f"{key} is set aside for {flag_for('preprocessing.short_side')}")
        else:
            self.read({"resizes": False} | _UNRESIZED_LIMITS, "preprocessing")

    def override(self, name: str, value: Any) -> None:
        """Sets a value as a flag would."""
        self._known[name] = Setting(value, "given")

    def is_given(self, name: str) -> bool:
        return name in self._known and self._known[name].basis == "given"

    def peek(self, name: str) -> Any:
        """A setting's value so far, or None."""
        return self._known[name].value if name in self._known else None

    def use(self, name: str, guess: Any) -> Any:
        """A setting's value, or else `guess`. The import's report lists it."""
        if name in self.unreadable:
            raise self.unreadable[name]
        self.used[name] = self._known.setdefault(name, Setting(guess, "guessed"))
        return self.used[name].value

    def get_if_set(self, name: str, default: Any) -> Any:
        """The same for a setting that only some sources have. The others take `default`."""
        return self.use(name, default) if name in self._known else default

    def get_section(self, section: str, **guesses: Any) -> dict[str, Any]:
        """`use` for several fields of one section."""
        return {name: self.use(f"{section}.{name}", guess) for name, guess in guesses.items()}
