"""The `kernelpool` command.

Each public module here is one command, named after it, and exposes a `typer.Typer` called `app`.
They import heavy packages inside their functions, so that `--help` starts at once.
"""

import importlib
import inspect
import pkgutil
import sys
import warnings
from typing import Annotated

import typer

from kernelpool import __version__
from kernelpool.errors import KernelpoolError


def application() -> typer.Typer:
    root = typer.Typer(
        help="GPU operators for PyTorch: every kernel competes, the fastest one proven right serves.",
        epilog="Example: kernelpool tune shapes.csv",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
        callback=_options,
    )
    for module in pkgutil.iter_modules(__path__):
        if module.name.startswith("_"):
            continue
        app = importlib.import_module(f"{__name__}.{module.name}").app
        for command in app.registered_commands:  # or a list of commands would cut their summaries short
            command.short_help = (inspect.getdoc(command.callback) or "").partition("\n")[0]
        is_group = len(app.registered_commands) > 1
        root.add_typer(app, name=module.name if is_group else None)
    return root


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"kernelpool: warning: {message}\n"  # type: ignore[assignment]
    try:
        application()(prog_name="kernelpool")
    except KernelpoolError as error:
        sys.exit(f"kernelpool: {error}")
    except OSError as error:
        sys.exit(
            f"kernelpool: {error.filename}: {error.strerror}" if error.filename else f"kernelpool: {error}"
        )


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"kernelpool {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Those that come before any command."""
