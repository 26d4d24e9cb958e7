"""`kernelpool winners`."""

import contextlib
import functools
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelpool.cli._output import JsonFlag, note, print_json, print_rows, progress
from kernelpool.errors import KernelpoolError
from kernelpool.problem import Problem, problem_type
from kernelpool.store import table, winners
from kernelpool.store.winners import Winner

app = typer.Typer(
    help="The store of winners.", epilog="Example: kernelpool winners list", no_args_is_help=True
)
OpFilter = Annotated[str | None, typer.Option("--op", help="Only this op.")]
TargetFilter = Annotated[str, typer.Option("--target", help="Only targets whose name holds this text.")]


@app.command("list", epilog="Example: kernelpool winners list --op gemm")
def list_winners(op: OpFilter = None, target: TargetFilter = "", as_json: JsonFlag = False) -> None:
    """Show what is stored."""
    _show([_row(winner) for winner in _selected(op, target)], as_json)


@app.command(epilog="Example: kernelpool winners check")
def check(
    op: OpFilter = None,
    target: TargetFilter = "",
    timing: Annotated[bool, typer.Option(help="Race each winner against the default.")] = True,
    as_json: JsonFlag = False,
) -> None:
    """Fail if a winner is stale, is wrong, or now loses to the default. The store is left as it is."""
    from kernelpool.tuner.audit import audit
    from kernelpool.tuner.racer import local_racers

    stored = _selected(op, target)
    with contextlib.ExitStack() as stack:
        racers = stack.enter_context(local_racers()) if timing and stored else []
        found = {
            finding.winner: finding for finding in progress(audit(stored, racers), len(stored), "Checking")
        }
    now = (found[winner] for winner in stored)
    _show(
        [{**_row(f.winner), "us_now": f.us, "default_us_now": f.default_us, "state": f.state} for f in now],
        as_json,
    )
    if flagged := sum(finding.is_flagged for finding in found.values()):
        raise KernelpoolError(
            f"{flagged} of {len(stored)} winners are stale or no longer win; to race them again, run "
            "`kernelpool winners export -o old.csv`, then `kernelpool tune old.csv --all`"
        )


@app.command(epilog="Example: kernelpool winners export -o winners.csv")
def export(
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Instead of standard output.")] = None,
    op: OpFilter = None,
    target: TargetFilter = "",
) -> None:
    """Write the winners as a sorted CSV table."""
    if output:
        table.export(output, _selected(op, target))
    else:
        print(table.format_winners(_selected(op, target)), end="")


@app.command("import", epilog="Example: kernelpool winners import winners.csv")
def import_winners(files: list[Path]) -> None:
    """Add the winners of exported tables. If any row is bad, nothing is added.

    Where tables overlap, a row whose kernel is unchanged beats a stale one, and then the lowest time wins.
    That row replaces the store's. The files are only read.
    """
    rows = [winner for path in files for winner in table.read_winners(path)]
    # It needs torch, so it is asked only where rows conflict.
    why_stale = functools.cache(_staleness)
    kept = table.merge(rows, lambda winner: bool(why_stale(winner.kernel, winner.digest)))
    winners.record(kept)
    note(f"Imported {len(kept)} winners from {len(rows)} rows.")


def _staleness(kernel: str, digest: str) -> str | None:
    from kernelpool.runtime.choose import staleness

    return staleness(kernel, digest)


def _selected(op: str | None, target: str) -> list[Winner]:
    kind = problem_type(op) if op else Problem
    of_op = (winner for winner in winners.everything() if isinstance(winner.problem, kind))
    return [winner for winner in of_op if target.lower() in str(winner.target).lower()]


def _row(winner: Winner) -> dict[str, Any]:
    where = {"target": str(winner.target), "op": winner.problem.op, "sizes": winner.problem.sizes}
    return {**where, "us": winner.us, "default_us": winner.default_us or None, "kernel": winner.kernel}


def _show(rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json(rows)
    elif rows:
        print_rows(rows)
    elif count := winners.database.count("winners"):
        note(f"None of the {count} stored winners is for that op and target.")
    else:
        note("No winners are stored; `kernelpool tune` finds some.")
