"""The options that tell a command which loss to measure: `--task`, `--text` and `--data`."""

import dataclasses
import functools
import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any

import typer

from talweg.errors import InputError, TalwegError

if TYPE_CHECKING:
    from talweg.objective import Objective
    from talweg.tasks import Task


def _create_option(help_text: str, metavar: str, **constraints: Any) -> Any:
    return typer.Option(help=help_text, metavar=metavar, rich_help_panel="Loss", **constraints)


_DATA_ONLY_OPTIONS = ("columns", "max_length", "sample_size", "chat_template")
_MODEL_OPTIONS = ("model", "device", "dtype")


@dataclasses.dataclass(frozen=True)
class TaskOptions:
    data: Annotated[
        Path | None,
        _create_option(
            "JSON Lines, JSON, CSV, TSV, Parquet, plain text, or a directory of images for each "
            "class. The Hugging Face or timm model and the columns decide the loss.",
            "PATH",
        ),
    ] = None
    task: Annotated[
        str | None, _create_option("A function that returns a talweg.Objective.", "FILE.py:FUNC")
    ] = None
    text: Annotated[
        Path | None,
        _create_option("Text for a language model, scored whole in windows of 128 tokens.", "FILE"),
    ] = None
    model: Annotated[
        str | None,
        _create_option(
            "A model directory, Hub name or timm architecture, if the checkpoint lacks its "
            "configuration, tokenizer or base model.",
            "NAME",
        ),
    ] = None
    columns: Annotated[
        str | None, _create_option("The input columns, then the label or target column.", "A,B")
    ] = None
    max_length: Annotated[
        int | None, _create_option("Tokens per example. Default: the model's limit.", "N", min=2)
    ] = None
    sample_size: Annotated[
        int | None, _create_option("Examples to sample from --data. Default: 2000.", "N", min=1)
    ] = None
    chat_template: Annotated[
        Path | None, _create_option("A Jinja template, in place of the tokenizer's.", "FILE")
    ] = None
    device: Annotated[
        str | None, _create_option("Such as cpu or cuda:1. Default: a GPU if there is one.", "NAME")
    ] = None
    dtype: Annotated[
        str | None,
        _create_option("Such as bfloat16. Default: float32 on a CPU, else as stored.", "NAME"),
    ] = None

    def __post_init__(self) -> None:
        if sum(source is not None for source in (self.task, self.text, self.data)) > 1:
            raise InputError("Give only one of --data PATH, --task FILE.py:FUNC and --text FILE.")
        for name in (*_DATA_ONLY_OPTIONS, *(_MODEL_OPTIONS if self.text is None else ())):
            if self.data is None and getattr(self, name) is not None:
                raise InputError(f"--{name.replace('_', '-')} needs --data.")

    @property
    def is_given(self) -> bool:
        return any(source is not None for source in (self.task, self.text, self.data))

    @property
    def input_paths(self) -> list[Path]:
        """The files and directories that an output must not replace."""
        model = None if self.model is None else Path(self.model)
        paths = self.text, self.data, self.chat_template, model
        return [path for path in paths if path is not None and path.exists()]

    @property
    def loads_checkpoint(self) -> bool:
        """Whether the model that `load` returns is certain to hold the checkpoint's weights."""
        return self.task is None and self.model is None

    def load(self, checkpoint: Path | None = None) -> "Task":
        """Build the task, and print to stderr how `--data` was interpreted."""
        if not self.is_given:
            raise InputError("Give --data PATH, --task FILE.py:FUNC or --text FILE.")
        from talweg.tasks import Task

        if self.task is not None:
            return Task(load_objective(self.task))
        from talweg.storage.checkpoints import load_weights
        from talweg.tasks.loading import create_timm_architecture
        from talweg.tasks.models import is_model_directory

        path, placement = self.data or self.text, {"device": self.device, "dtype": self.dtype}
        assert path is not None
        if checkpoint is not None and is_model_directory(checkpoint):
            return self._load_data(checkpoint, path, base_model=self.model, **placement)
        if self.model is not None:
            model = checkpoint and create_timm_architecture(self.model, path, **placement)
            if model is not None:
                return self._load_data(model, path)
            return self._load_data(self.model, path, **placement)
        if checkpoint is None or not (
            checkpoint.is_file() and is_model_directory(checkpoint.parent)
        ):
            raise InputError(
                f"{checkpoint or 'The command'} has no config.json that describes the model. Give "
                "a Hugging Face model's directory, or name the model with --model."
            )
        task = self._load_data(checkpoint.parent, path, **placement)
        load_weights(task.objective.model, checkpoint)
        return task

    def load_other(self, source: str, task: "Task") -> "Objective":
        """Build a second objective from the same kind of source. Data reuses `task`'s model."""
        if self.task is not None:
            return load_objective(source)
        model = task.objective.model
        return self._load_data(model, Path(source), processor=task.processor).objective

    def _load_data(self, model: Any, path: Path, **options: Any) -> "Task":
        from talweg.tasks.loading import load_task, load_text_task
        from talweg.tasks.readers.text import open_text

        if self.data is None:
            return load_text_task(model, path, **options)
        if self.chat_template is not None:
            with open_text(self.chat_template) as file:
                options["chat_template"] = file.read()
        options |= {name: getattr(self, name) for name in ("columns", "max_length", "sample_size")}
        task = load_task(model, path, **options)
        typer.echo(f"{task.summary}\n", err=True)
        return task


def add_task_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `task_options` parameter with an option for each field of TaskOptions."""
    fields = dataclasses.fields(TaskOptions)

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        options = TaskOptions(**{field.name: arguments.pop(field.name) for field in fields})
        command(**arguments, task_options=options)

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [
        *(p for p in inspect.signature(command).parameters.values() if p.name != "task_options"),
        *(inspect.Parameter(f.name, keyword, default=None, annotation=f.type) for f in fields),
    ]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {p.name: p.annotation for p in parameters}
    return run_command


def load_objective(task: str) -> "Objective":
    """Run the function that `task` names as FILE.py:FUNC."""
    file, _, name = task.rpartition(":")
    if not file or not name.isidentifier():
        raise InputError(f"--task is {task!r}. It must be FILE.py:FUNC, such as task.py:held_out.")
    path = Path(file).resolve()
    if not path.is_file():
        raise InputError(f"--task names {file}, which is not a file.")
    from talweg.objective import Objective

    # As when the file is run, it can import modules in its directory.
    sys.path.insert(0, str(path.parent))
    try:
        # Whatever it prints must stay out of the command's JSON.
        with redirect_stdout(sys.stderr):
            function = getattr(_import_file(path), name, None)
            if not callable(function):
                raise InputError(f"{file} has no function named {name}.")
            objective = function()
    except TalwegError:
        raise
    except SystemExit as error:
        raise InputError(
            f"{file} exited with status {error.code} as it ran. If it reads a command line, put "
            'that under `if __name__ == "__main__":`.'
        ) from None
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        location = f"{file}, line {frames[-1].lineno}" if frames else file
        raise InputError(f"--task failed in {location}: {type(error).__name__}: {error}") from error
    if not isinstance(objective, Objective):
        raise InputError(f"{task} returned a {type(objective).__name__}, not a talweg.Objective.")
    return objective


def _import_file(path: Path) -> ModuleType:
    """Register it as a module, so that a loader's workers can unpickle the classes in it."""
    name = path.stem if path.stem not in sys.modules else f"talweg_task_{path.stem}"
    loader = SourceFileLoader(name, str(path))
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    loader.exec_module(module)
    return module
