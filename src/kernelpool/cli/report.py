"""`kernelpool report`."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelpool.cli import _shapes as sh
from kernelpool.cli._output import note
from kernelpool.errors import KernelpoolError
from kernelpool.files import require_room, write_atomically

app = typer.Typer()

VERSION = 1
_KEPT_CHARACTERS = 200_000  # of a step's text, from its end
_CHECKOUT_TESTS = Path(__file__).parents[3] / "tests"


@app.command(epilog="Example: kernelpool report -o mi300x.json")
def report(
    files: sh.Files = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("report.json"),
    tests: Annotated[
        Path | None, typer.Option(help="The folder of tests, if kernelpool does not run from a checkout.")
    ] = None,
) -> None:
    """Run the GPU tests, tune and time the suite or FILES, and write one file to send in. Nothing is sent."""
    require_room(output, "report", b'"steps"')
    if tests and not tests.is_dir():
        raise KernelpoolError(f"--tests: {tests} is not a folder")
    sources = files or [Path("suite")]
    sh.load(sources, None, 1, None, None)  # a bad list is refused now, and not after the tests
    tests = tests or (_CHECKOUT_TESTS if (_CHECKOUT_TESTS / "emulator").is_dir() else None)
    if not tests:
        note("The GPU tests are left out: they come with a checkout, which --tests names.")
    commands = {
        "info": ["kernelpool", "info", "--json"],
        **({"tests": ["pytest", "-m", "gpu", "-q", "-ra", "--tb=short", str(tests)]} if tests else {}),
        "tune": ["kernelpool", "tune", "--json", "--", *map(str, sources)],
        "bench": ["kernelpool", "bench", "--json", "--", *map(str, sources)],
        "winners": ["kernelpool", "winners", "export"],
    }
    steps: dict[str, dict[str, Any]] = {}
    for name, command in commands.items():
        note(f"Running {' '.join(command)}")
        steps[name] = _run(command)
        write_atomically(output, json.dumps({"version": VERSION, "steps": steps}, indent=1).encode())
    if failed := [name for name, step in steps.items() if step["status"]]:
        raise KernelpoolError(
            f"{' and '.join(failed)} failed; {output} has the details, and is worth sending"
        )
    note(f"Every step passed. Read {output} before you send it.")


def _run(command: list[str]) -> dict[str, Any]:
    """In a process of its own, so that a GPU fault costs one step and not the report."""
    started = time.monotonic()
    done = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True, errors="replace")
    printed = _without_home(done.stdout)
    step = {
        "command": _without_home(" ".join(command)),
        "status": done.returncode,
        "seconds": round(time.monotonic() - started, 1),
        "output": printed[-_KEPT_CHARACTERS:],
        "messages": _without_home(done.stderr)[-_KEPT_CHARACTERS:],
    }
    with contextlib.suppress(ValueError):
        step["output"] = json.loads(printed)
    return step


def _without_home(text: str) -> str:
    """The home folder's path usually has the user's name in it."""
    return text.replace(f"{Path.home()}/", "~/")
