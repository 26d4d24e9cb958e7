"""`kernelpool tune`. The flags with underscores are spelt as AITER's tuners spell them."""

import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelpool.cli import _shapes as sh
from kernelpool.cli._output import JsonFlag, note, progress
from kernelpool.cli._tuned import print_results
from kernelpool.cli.bench import bench
from kernelpool.errors import KernelpoolError
from kernelpool.problem import Problem
from kernelpool.shapes.sources import MISSED
from kernelpool.store import misses, table, winners

if TYPE_CHECKING:
    from kernelpool.tuner.entry import Result, Rules
    from kernelpool.tuner.racer import Racer

app = typer.Typer()
_FINE = ("tuned", "already tuned", "out of time")


@app.command(epilog="Example: kernelpool tune shapes.csv --budget 600")
def tune(
    files: sh.Files = None,
    op: sh.OpOption = None,
    tp: sh.TpOption = 1,
    quant: sh.QuantOption = None,
    tokens: sh.TokensOption = None,
    missed: Annotated[bool, typer.Option("--missed", help="Tune what calls found no winner for.")] = False,
    budget: Annotated[float, typer.Option(min=0, help="Start no race after this many seconds.")] = math.inf,
    retune: Annotated[bool, typer.Option("--all", help="Race tuned problems again.")] = False,
    only: Annotated[list[str] | None, typer.Option(help="Let only this family or kernel challenge.")] = None,
    atomics: Annotated[
        bool, typer.Option("--atomics", help="Admit kernels whose bits vary between runs.")
    ] = False,
    time_limit: Annotated[
        float, typer.Option(min=0.1, help="Seconds before a candidate counts as hung.")
    ] = 60,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Race on this Ray cluster's GPUs.")
    ] = None,
    most_gpus: Annotated[int | None, typer.Option("--mp", min=1, help="Use at most this many GPUs.")] = None,
    inputs: Annotated[list[Path] | None, typer.Option("--untune_file", "-i", help="One more FILE.")] = None,
    output: Annotated[
        Path | None, typer.Option("--tune_file", "-o", help="Also put these problems' winners in this table.")
    ] = None,
    compare: Annotated[
        bool,
        typer.Option("--compare", help="Race again, show the time before and after, and record nothing."),
    ] = False,
    update_improved: Annotated[
        bool, typer.Option("--update_improved", help="With --compare, record what improved.")
    ] = False,
    least_gain: Annotated[
        float,
        typer.Option("--min_improvement_pct", min=0, max=100, help="By how much a challenger must win."),
    ] = 3.0,
    run_config: Annotated[bool, typer.Option("--run_config", help="Tune nothing, and run bench.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check, race and record the best kernel for each problem. A stopped run resumes where it was."""
    started, files = time.monotonic(), [*(files or ()), *(inputs or ())]
    if update_improved and not compare:
        raise KernelpoolError("--update_improved needs --compare")
    if run_config:
        if ray is not None or compare:
            raise KernelpoolError("--run_config times this machine as it is: it takes no --ray or --compare")
        return bench([*files, *[Path(MISSED)] * missed], op, tp, quant, tokens, as_json=as_json)
    listed = sh.load(files, op, tp, quant, tokens) if files or not missed else []
    called = misses.everything() if missed else []
    if not (listed or called):
        note("No call has missed a winner, so there is nothing to tune.")
        return print_results([], 0, compare=compare, as_json=True) if as_json else None
    # A store or a table that cannot be written is found out before any work is done.
    if is_recording := update_improved or not compare:
        winners.record([])
        if output:
            table.update(output, [])
    with _racers(ray, most_gpus, time_limit) as racers:
        rules = _rules(retune or compare, least_gain, atomics, only)
        results = _race(listed, called, racers, rules, budget, compare=compare, is_recording=is_recording)
    print_results(results, time.monotonic() - started, compare=compare, as_json=as_json)
    if not is_recording:
        note("Nothing was recorded; --update_improved does that.")
    elif output:
        stored = (winners.lookup(result.target, result.problem) for result in results)
        table.update(output, filter(None, stored))
    if failed := [result for result in results if result.status not in _FINE]:
        raise KernelpoolError(
            f"{len(failed)} not tuned; the first is {failed[0].problem}: {failed[0].status}"
        )


@contextlib.contextmanager
def _racers(ray: str | None, most: int | None, time_limit: float) -> Iterator[list["Racer"]]:
    from kernelpool.tuner.worker import start_nursery

    start_nursery()  # it imports torch while this process does
    if ray is None:
        from kernelpool.tuner.racer import local_racers

        opened = local_racers(most, time_limit)
    else:
        from kernelpool.tuner.cluster import ray_racers

        opened = ray_racers(ray, most, time_limit)
    with opened as racers:
        if racers[0].target.vendor == "cpu":
            note("No GPU was found, so the CPU's candidates are raced.")
        yield racers


def _rules(retune: bool, least_gain: float, atomics: bool, only: list[str] | None) -> "Rules":
    from kernelpool.runtime import catalogue
    from kernelpool.tuner.entry import Rules

    if unknown := [name for name in only or () if not catalogue.ops_with(name)]:
        raise KernelpoolError(f"--only: no op has a kernel or family called {unknown[0]}")
    return Rules(retune=retune, margin=least_gain / 100, atomics=atomics, only=only or None)


def _race(
    listed: list[Problem],
    called: list[Problem],
    racers: list["Racer"],
    rules: "Rules",
    budget: float,
    *,
    compare: bool,
    is_recording: bool,
) -> list["Result"]:
    """The results in the order of the problems. A missed call keeps its own fp8 flavour."""
    from kernelpool.tuner import session

    work = list(dict.fromkeys([*session.work_of(listed, racers), *session.work_of(called, racers, False)]))

    def save(result: "Result") -> None:
        if result.winner and is_recording and (not compare or result.winner.kernel != result.incumbent):
            winners.record([result.winner])

    coming = session.run(work, racers, rules, budget_seconds=budget, save=save)
    results = {(result.problem, result.target): result for result in progress(coming, len(work), "Tuning")}
    return [results[pair] for pair in work]
