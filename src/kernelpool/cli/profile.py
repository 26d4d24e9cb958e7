"""`kernelpool profile`: read what rocprofv3 or torch.profiler recorded."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelpool.cli._isa_options import TargetOption
from kernelpool.cli._output import JsonFlag, print_json, print_table
from kernelpool.errors import KernelpoolError

if TYPE_CHECKING:
    from kernelpool.profiles.summary import Summary

app = typer.Typer()


@app.command(epilog="Example: kernelpool profile before_results.db after_results.db")
def profile(
    file: Annotated[Path, typer.Argument(help="A rocprofv3 database or CSV, or a torch.profiler trace.")],
    other: Annotated[Path | None, typer.Argument(help="A later profile to compare it with.")] = None,
    binary: Annotated[Path | None, typer.Option(help="For a thread trace: the code object that ran.")] = None,
    target: TargetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show each kernel's times, compare two profiles, or lay a thread trace's stalls beside the code."""
    from kernelpool.profiles.kinds import kind_of

    if kind_of(file) == "thread trace":
        if other:
            raise KernelpoolError(f"{file}: a thread trace cannot be compared; give its binary by --binary")
        _show_stalls(file, binary, target, as_json)
    elif binary:
        raise KernelpoolError(f"{file}: --binary goes with a thread trace's stats_*.csv, which this is not")
    elif other:
        _show_comparison(_summaries(file), _summaries(other), as_json)
    else:
        _show_times(_summaries(file), as_json)


def _summaries(file: Path) -> list["Summary"]:
    from kernelpool.profiles.dispatches import read_durations
    from kernelpool.profiles.summary import summarize

    return summarize(read_durations(file))


def _show_times(summaries: list["Summary"], as_json: bool) -> None:
    if as_json:
        return print_json([asdict(each) for each in summaries])
    rows = (
        (s.count, s.total_us, f"{s.share:.1%}", s.median_us, s.spread_us, s.min_us, s.max_us, s.kernel)
        for s in summaries
    )
    print_table(("count", "total us", "share", "median us", "spread us", "min us", "max us", "kernel"), rows)


def _show_comparison(before: list["Summary"], after: list["Summary"], as_json: bool) -> None:
    from kernelpool.profiles.summary import compare

    comparisons = compare(before, after)
    if as_json:
        return print_json([asdict(each) for each in comparisons])
    figures = ("count", "total_us", "median_us")
    columns = [f"{when} {name.replace('_', ' ')}" for name in figures for when in ("old", "new")]
    rows = []
    for each in comparisons:
        pairs = [side and getattr(side, name) for name in figures for side in (each.before, each.after)]
        rows.append((*pairs, each.speedup, each.verdict, each.kernel))
    print_table((*columns, "speed-up", "verdict", "kernel"), rows)
    old, new = (sum(each.total_us for each in side) for side in (before, after))
    print(f"All kernels: {old:.2f} us, then {new:.2f} us")


def _show_stalls(file: Path, binary: Path | None, target: str | None, as_json: bool) -> None:
    from kernelpool.isa import codeobject, containers
    from kernelpool.profiles import thread_trace

    samples = thread_trace.read_samples(file)
    if as_json:
        return print_json([asdict(sample) for sample in samples])
    if binary:
        code_object = codeobject.parse(containers.load(binary, target), str(binary))
        return print(thread_trace.annotate(samples, code_object, str(binary)), end="")
    stalled = sum(sample.stall for sample in samples) or 1
    rows = []
    for s in samples:
        share = f"{s.stall / stalled:.1%}"
        rows.append(
            (s.code_object, f"{s.address:#x}", s.hits, s.latency, s.stall, share, s.idle, s.instruction)
        )
    print_table(("object", "address", "hits", "latency", "stall", "of stalls", "idle", "instruction"), rows)
