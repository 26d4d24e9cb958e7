"""The `kernelpool` command.

Each public module here is one command, named after it, and exposes a `typer.Typer` called `app`.
They import heavy packages inside their functions, so that `--help` starts at once.
"""

import importlib
import pkgutil
import sys
import warnings

import typer

from kernelpool.errors import KernelpoolError


def application() -> typer.Typer:
    root = typer.Typer(
        help="GPU operators for PyTorch: every kernel competes, the fastest one proven right serves.",
        epilog="Example: kernelpool tune shapes.csv",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for module in pkgutil.iter_modules(__path__):
        if module.name.startswith("_"):
            continue
        app = importlib.import_module(f"{__name__}.{module.name}").app
        is_group = len(app.registered_commands) > 1
        root.add_typer(app, name=module.name if is_group else None)
    return root


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"kernelpool: warning: {message}\n"  # type: ignore[assignment]
    try:
        application()(prog_name="kernelpool")
    except (KernelpoolError, OSError) as error:
        sys.exit(f"kernelpool: {error}")
