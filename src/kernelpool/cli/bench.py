"""`kernelpool bench`."""

import statistics
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from kernelpool.cli import _shapes as sh
from kernelpool.cli._output import JsonFlag, note, print_json, print_rows, progress
from kernelpool.files import require_room

app = typer.Typer()


@app.command(epilog="Example: kernelpool bench suite --mode eager")
def bench(
    files: sh.Files = None,
    op: sh.OpOption = None,
    tp: sh.TpOption = 1,
    quant: sh.QuantOption = None,
    tokens: sh.TokensOption = None,
    mode: Annotated[
        Literal["graph", "eager", "compile"], typer.Option(help="How the calls are made.")
    ] = "graph",
    listed: Annotated[
        Path | None, typer.Option(help="A table of the times of peers that cannot run here.")
    ] = None,
    html: Annotated[Path | None, typer.Option(help="Also write a page of charts to this file.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check each op, and time it beside plain torch and the hardware's floor."""
    from kernelpool.bench.html import write_page
    from kernelpool.bench.listed import read_listed
    from kernelpool.bench.measure import measure
    from kernelpool.runtime.device import best_devices

    device = best_devices()[0]
    problems = sh.load(files, op, tp, quant, tokens, target=device.target)
    others, rows, measurements = read_listed(listed) if listed else {}, [], []
    if html:
        require_room(html, "web page", b"<html")
    note(f"Timing on {device.target}, in microseconds.")
    for problem in progress(problems, len(problems), "Timing"):
        measurements.append(found := measure(problem, device, mode))
        row: dict[str, Any] = {
            "op": problem.op,
            "sizes": problem.sizes,
            "us": found.us,
            "floor_us": found.floor_us,
            "peer": found.best_peer,
            "peer_us": min(found.peers.values(), default=None),
            "speed_up": found.speed_up,
        }
        if listed:
            row["over_listed"] = others[problem].best_us(found) / found.us if problem in others else None
        rows.append(row | {"kernel": found.kernel})
    if html:
        write_page(html, measurements, device, mode)
    if as_json:
        for row, found in zip(rows, measurements, strict=True):
            row |= {"peers": found.peers, "peer_failures": found.peer_failures}
        return print_json({"target": str(device.target), "mode": mode, "rows": rows})
    print_rows(rows)
    for column in ("speed_up", "over_listed"):
        if ratios := [row[column] for row in rows if row.get(column)]:
            print(
                f"{column}: geometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x"
            )
