"""`kernelpool tune`."""

import collections
import contextlib
import dataclasses
import math
import statistics
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernelpool.cli import _shapes as sh
from kernelpool.cli._output import JsonFlag, note, print_json, print_table, progress
from kernelpool.errors import KernelpoolError

if TYPE_CHECKING:
    from kernelpool.tuner.entry import Result

app = typer.Typer()
_FINE = ("tuned", "already tuned", "out of time")


@app.command(epilog="Example: kernelpool tune shapes.csv --budget 600")
def tune(
    files: sh.Files = None,
    op: sh.OpOption = None,
    tp: sh.TpOption = 1,
    quant: sh.QuantOption = None,
    tokens: sh.TokensOption = None,
    budget: Annotated[float, typer.Option(min=0, help="Start no race after this many seconds.")] = math.inf,
    retune: Annotated[bool, typer.Option("--all", help="Race tuned problems again.")] = False,
    only: Annotated[list[str] | None, typer.Option(help="Let only this family or kernel challenge.")] = None,
    atomics: Annotated[
        bool, typer.Option("--atomics", help="Admit kernels whose bits vary between runs.")
    ] = False,
    time_limit: Annotated[
        float, typer.Option(min=0.1, help="Seconds before a candidate counts as hung.")
    ] = 60,
    as_json: JsonFlag = False,
) -> None:
    """Check, race and record the best kernel for each problem. A stopped run resumes where it was."""
    from kernelpool.tuner.worker import start_nursery

    started = time.monotonic()
    problems = sh.load(files, op, tp, quant, tokens)
    start_nursery()  # it imports torch while this process does

    from kernelpool.runtime import catalogue
    from kernelpool.runtime.device import best_devices
    from kernelpool.store import winners
    from kernelpool.tuner import session
    from kernelpool.tuner.entry import Rules
    from kernelpool.tuner.racer import LocalRacer

    if unknown := [name for name in only or () if not catalogue.ops_with(name)]:
        raise KernelpoolError(f"--only: no op has a kernel or family called {unknown[0]}")
    winners.record([])  # a store that cannot be written is found out before any work is done
    devices = best_devices()
    if not devices[0].is_gpu:
        note("No GPU was found, so the CPU's candidates are raced.")
    rules = Rules(retune=retune, atomics=atomics, only=only or None)
    with contextlib.ExitStack() as stack:
        racers = [
            stack.enter_context(contextlib.closing(LocalRacer(device, time_limit))) for device in devices
        ]
        order = {work: index for index, work in enumerate(session.work_of(problems, racers))}
        coming = session.tune(problems, racers, rules, budget_seconds=budget)
        results = sorted(progress(coming, len(order), "Tuning"), key=lambda r: order[r.problem, r.target])
    if as_json:
        print_json(
            [{**_row(r), "trials": {n: dataclasses.asdict(t) for n, t in r.trials.items()}} for r in results]
        )
    else:
        _print_summary(results, time.monotonic() - started)
    if failed := [result for result in results if result.status not in _FINE]:
        raise KernelpoolError(
            f"{len(failed)} not tuned; the first is {failed[0].problem}: {failed[0].status}"
        )


def _row(result: "Result") -> dict[str, Any]:
    winner = result.winner
    default_us = winner.default_us or None if winner else None
    return {
        "target": str(result.target),
        "op": result.problem.op,
        "sizes": result.problem.sizes,
        "status": result.status,
        "default": result.default or None,
        "default_us": default_us,
        "us": winner and winner.us,
        "speed_up": default_us / winner.us if winner and default_us and winner.us else None,
        "winner": winner and winner.kernel,
    }


def _print_summary(results: list["Result"], seconds: float) -> None:
    rows = [_row(result) for result in results]
    targets = list(dict.fromkeys(row["target"] for row in rows))
    columns = ["target"] * (len(targets) > 1) + [
        "op",
        "sizes",
        "default",
        "default_us",
        "us",
        "speed_up",
        "winner",
    ]
    shown = (
        {**r, "default": (r["default"] or "-").partition(":")[0], "winner": r["winner"] or r["status"]}
        for r in rows
    )
    print_table(columns, ([row[column] for column in columns] for row in shown))
    faults = {name: (r.problem, t) for r in results for name, t in r.trials.items() if t.verdict != "passed"}
    for name, (problem, trial) in faults.items():
        note(f"{name} on {problem}: {trial.verdict}: {trial.detail.partition(chr(10))[0]}")
    counts = collections.Counter(row["status"] for row in rows)
    summary = f"{', '.join(f'{n} {status}' for status, n in counts.items())} on {', '.join(targets)} in {seconds:.1f} s"
    if gains := [row["speed_up"] for row in rows if row["speed_up"]]:
        summary += f"; {statistics.geometric_mean(gains):.2f}x the default on geometric mean"
    print(summary)
