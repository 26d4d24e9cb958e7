"""The argument and options of every command that reads shapes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from kernelpool.cli._output import note
from kernelpool.errors import KernelpoolError
from kernelpool.problem import Problem, parse_cell
from kernelpool.shapes import read_problems
from kernelpool.target import Target

Files = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="FILE...",
        help="Shape tables, logs, graphs, a config.json, or bundled names (kernelpool shapes --list).",
        show_default=False,
    ),
]
OpOption = Annotated[
    str | None, typer.Option("--op", metavar="OP", help="The op of tables that hold bare M,N,K columns.")
]
TpOption = Annotated[int, typer.Option("--tp", min=1, help="For models: the tensor-parallel size.")]
QuantOption = Annotated[
    str | None,
    typer.Option(
        "--quant",
        metavar="SCHEME",
        help="For models: none, int8, fp8, blockscale, a16w4 or a4w4.  [default: as in the config]",
    ),
]
TokensOption = Annotated[
    str | None, typer.Option("--tokens", metavar="N,N,...", help="For models: the token counts of a step.")
]


def load(
    files: Sequence[Path] | None,
    op: str | None = None,
    tp: int = 1,
    quant: str | None = None,
    tokens: str | None = None,
    *,
    target: Target | None = None,
) -> list[Problem]:
    """The files' distinct problems, never none, in `target`'s fp8 flavour. Says what was skipped."""
    problems = read(files, op, tp, quant, tokens)
    if not problems:
        raise KernelpoolError(f"{', '.join(map(str, files or ()))}: no problem that an op computes")
    return problems if target is None else list(dict.fromkeys(problem.native(target) for problem in problems))


def read(
    files: Sequence[Path] | None, op: str | None, tp: int, quant: str | None, tokens: str | None
) -> list[Problem]:
    if not files:
        raise KernelpoolError("name a shape file, or a bundled list (see kernelpool shapes --list)")
    counts = [parse_cell("--tokens", count, int) for count in (tokens or "").split(",") if count.strip()]
    found = read_problems(files, op=op, tp=tp, quant=quant, tokens=counts)
    for cause, count in found.skipped.items():
        note(f"skipped {count}, the first at {found.first_skipped[cause]}: {cause}")
    return found.problems
