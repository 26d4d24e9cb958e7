"""`kernelpool profile`: read what rocprofv3 or torch.profiler recorded."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kernelpool.cli._output import JsonFlag, print_json, print_table
from kernelpool.errors import KernelpoolError

app = typer.Typer()


@app.command(epilog="Example: kernelpool profile before_results.db after_results.db")
def profile(
    file: Annotated[Path, typer.Argument(help="A rocprofv3 database or CSV, or a torch.profiler trace.")],
    other: Annotated[Path | None, typer.Argument(help="A later profile to compare it with.")] = None,
    binary: Annotated[Path | None, typer.Option(help="For a thread trace: the code object that ran.")] = None,
    target: Annotated[str | None, typer.Option(help="Which code object, if --binary is a bundle.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show each kernel's times, compare two profiles, or lay a thread trace's stalls beside the code."""
    from kernelpool.profiles import summary, thread_trace
    from kernelpool.profiles.dispatches import read_durations

    if thread_trace.is_thread_trace(file):
        if other:
            raise KernelpoolError(
                f"{file}: a thread trace cannot be compared; give its code object by --binary"
            )
        return _show_stalls(file, binary, target, as_json)
    if binary:
        raise KernelpoolError(f"{file}: --binary goes with a thread trace's stats_*.csv, which this is not")
    before = summary.summarize(read_durations(file))
    if other is None:
        if as_json:
            return print_json([asdict(each) for each in before])
        return print_table(
            ("count", "total us", "share", "median us", "spread us", "min us", "max us", "kernel"),
            (
                (
                    s.count,
                    s.total_us,
                    f"{s.share:.1%}",
                    s.median_us,
                    s.spread_us,
                    s.min_us,
                    s.max_us,
                    s.kernel,
                )
                for s in before
            ),
        )
    after = summary.summarize(read_durations(other))
    comparisons = summary.compare(before, after)
    if as_json:
        return print_json([asdict(each) for each in comparisons])
    figures = ("count", "total_us", "median_us")
    print_table(
        (
            *(f"{when} {name}".replace("_", " ") for name in figures for when in ("old", "new")),
            "speed-up",
            "verdict",
            "kernel",
        ),
        (
            (
                *(getattr(side, name, None) for name in figures for side in (c.before, c.after)),
                c.speedup,
                c.verdict,
                c.kernel,
            )
            for c in comparisons
        ),
    )
    print(
        "All kernels: {:.2f} us, then {:.2f} us".format(
            *(sum(s.total_us for s in side) for side in (before, after))
        )
    )


def _show_stalls(file: Path, binary: Path | None, target: str | None, as_json: bool) -> None:
    from kernelpool.isa import codeobject, containers
    from kernelpool.profiles import thread_trace

    samples = thread_trace.read_samples(file)
    if as_json:
        print_json([asdict(sample) for sample in samples])
    elif binary:
        code_object = codeobject.parse(containers.load(binary, target), str(binary))
        print(thread_trace.annotate(samples, code_object, str(binary)), end="")
    else:
        stalled = sum(sample.stall for sample in samples) or 1
        print_table(
            ("object", "address", "hits", "latency", "stall", "of stalls", "idle", "instruction"),
            (
                (
                    s.code_object,
                    f"{s.address:#x}",
                    s.hits,
                    s.latency,
                    s.stall,
                    f"{s.stall / stalled:.1%}",
                    s.idle,
                    s.instruction,
                )
                for s in samples
            ),
        )
