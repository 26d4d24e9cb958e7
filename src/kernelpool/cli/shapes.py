"""`kernelpool shapes`."""

from typing import Annotated

import typer

from kernelpool.cli import _shapes
from kernelpool.cli._output import JsonFlag, print_json
from kernelpool.shapes import bundled, format_problems

app = typer.Typer()


@app.command(epilog="Example: kernelpool shapes server.log qwen3-32b-fp8 --tp 2 > shapes.csv")
def shapes(
    files: _shapes.Files = None,
    op: _shapes.OpOption = None,
    tp: _shapes.TpOption = 1,
    quant: _shapes.QuantOption = None,
    tokens: _shapes.TokensOption = None,
    list_bundled: Annotated[bool, typer.Option("--list", help="Name the bundled lists.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Turn any shape sources into one CSV, with a row for each distinct problem."""
    if list_bundled:
        names = [*bundled.tables(), *bundled.models()]
        if as_json:
            print_json(names)
        else:
            print(*names, sep="\n")
        return
    problems = _shapes.read(files, op, tp, quant, tokens)
    if as_json:
        print_json([{"op": problem.op, "sizes": problem.sizes} for problem in problems])
    else:
        print(format_problems(problems), end="")
