"""A study has cases, and runs one trial for each case and seed."""

import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from talweg.errors import InputError, TalwegError
from talweg.storage.atomic import write_atomically

Points = Sequence[Sequence[float]]
Record = dict[str, Any]


class StudyTimeoutError(TalwegError):
    """The study has reached its deadline, and its progress is saved."""


@dataclass(frozen=True)
class Size:
    """How far a study is scaled down. The defaults are the paper's size."""

    length: float = 1.0
    """The fraction of the paper's epochs."""
    max_examples: int | None = None
    """The limit on the training set's size, and on the test set's."""
    width: float = 1.0
    """The fraction of an image network's channels."""
    pretrained: str | None = None
    """A Hugging Face model name or directory that replaces the paper's model."""
    bfloat16: bool = False
    """Whether training steps run under autocast. Weights and evaluation stay float32."""

    def __post_init__(self) -> None:
        options = {"--length": self.length, "--rows": self.max_examples, "--width": self.width}
        for option, value in options.items():
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{option} must be positive and finite, got {value}.")

    def scale_epochs(self, epoch_count: int) -> int:
        return max(round(epoch_count * self.length), 1)

    def scale_channels(self, channel_count: int) -> int:
        return max(round(channel_count * self.width), 2)

    def __str__(self) -> str:
        """Return the command-line options. settings.json stores this text."""
        options = {
            f"--length {self.length}": self.length != 1,
            f"--rows {self.max_examples}": self.max_examples is not None,
            f"--width {self.width}": self.width != 1,
            f"--pretrained {self.pretrained}": self.pretrained is not None,
            "--bfloat16": self.bfloat16,
        }
        return " ".join(option for option, is_set in options.items() if is_set) or "full size"


@dataclass(frozen=True)
class Trial:
    """One case with one seed. It resumes from the files in `directory`."""

    seed: int
    size: Size
    data_directory: Path
    device: str
    directory: Path
    deadline: float = math.inf
    """A value of `time.time()`."""

    @property
    def uses_cuda(self) -> bool:
        return torch.device(self.device).type == "cuda"

    @property
    def is_past_deadline(self) -> bool:
        return time.time() > self.deadline

    def check_deadline(self) -> None:
        if self.is_past_deadline:
            raise StudyTimeoutError("Stopped at --timeout. Run the same command again to resume.")

    def create_model(self, factory: Callable[[], nn.Module], run_index: int = 0) -> nn.Module:
        torch.manual_seed(1000 * self.seed + run_index)
        model = factory().to(self.device)
        if self.uses_cuda:
            model.to(memory_format=torch.channels_last)
        return model

    def load_or_compute[T](self, name: str, compute: Callable[[], T]) -> T:
        """Return the contents of `name`.json, which `compute` fills if the file is missing."""
        path = self.directory / f"{name}.json"
        if not path.exists():
            write_json(path, compute())
            self.check_deadline()
        return _map_leaves(json.loads(path.read_bytes()), lambda x: math.nan if x is None else x)


def write_json(path: Path, content: Any) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(replace_non_finite(content)))


def replace_non_finite(content: Any) -> Any:
    """Return `content` with None for each NaN and infinity, which JSON cannot represent."""
    return _map_leaves(
        content, lambda x: None if isinstance(x, float) and not math.isfinite(x) else x
    )


def _map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: _map_leaves(item, function) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_leaves(item, function) for item in value]
    return function(value)


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    y_label: str
    lines: Mapping[str, Points]


@dataclass(frozen=True)
class Outcome:
    values: Mapping[str, float]
    plots: Sequence[Plot] = ()


@dataclass(frozen=True)
class Sweep:
    """A case that trains one model per configuration. Its runs are cached and independent."""

    configurations: Sequence[Any]
    run: Callable[[Trial, int, Any], Record]
    """Takes the trial, the configuration's index and the configuration."""
    summarize: Callable[[list[Record]], Outcome]

    def get_record(self, trial: Trial, index: int) -> Record:
        configuration = self.configurations[index]
        return trial.load_or_compute(f"run-{index}", lambda: self.run(trial, index, configuration))

    def __call__(self, trial: Trial) -> Outcome:
        return self.summarize([self.get_record(trial, i) for i in range(len(self.configurations))])


@dataclass(frozen=True)
class Study:
    title: str
    cases: Mapping[str, Callable[[Trial], Outcome]]
    published: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """The paper's figures, by case and value name."""
