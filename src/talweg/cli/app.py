"""The entry point: registers the commands, and prints expected failures without a traceback."""

import os
import pkgutil
import signal
from importlib import import_module
from types import FrameType

import typer

from talweg.cli import commands
from talweg.cli.failures import TRACEBACK_VARIABLE, describe_failure

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _describe_app() -> None:
    """Weight averaging and Hessian curvature for PyTorch networks."""


for _name in [module.name for module in pkgutil.iter_modules(commands.__path__)]:
    app.command()(getattr(import_module(f"{commands.__name__}.{_name}"), _name))


def main() -> None:
    previous_handler = signal.signal(signal.SIGTERM, _exit_on_signal)
    try:
        app()
    except Exception as error:
        if os.environ.get(TRACEBACK_VARIABLE) or (message := describe_failure(error)) is None:
            raise
        typer.echo(f"talweg: {message}", err=True)
        raise SystemExit(1) from None
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _exit_on_signal(signal_number: int, _: FrameType | None) -> None:
    """Unlike the default action, an exception lets staged output be removed."""
    raise SystemExit(128 + signal_number)
