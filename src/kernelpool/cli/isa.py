"""`kernelpool isa`: open a kernel binary, edit it, and put it back."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernelpool.cli._isa_options import TargetOption
from kernelpool.cli._kernels import Device, Shapes
from kernelpool.cli._output import JsonFlag, note, print_json, print_table
from kernelpool.errors import KernelpoolError

if TYPE_CHECKING:
    from kernelpool.isa.check import Finding
    from kernelpool.isa.roundtrip import Outcome

app = typer.Typer(
    help="Open a kernel binary, edit its instructions, and put it back.",
    epilog="Example: kernelpool isa disasm gemm.co -o gemm.s",
    no_args_is_help=True,
)
Binary = Annotated[
    str, typer.Argument(help="A code object, bundle, cubin, fatbin, .s or .ptx; or a pool kernel.")
]
KernelOption = Annotated[str | None, typer.Option(help="Only the kernel with this in its name.")]
LaunchOption = Annotated[str | None, typer.Option(help="Which launch of a pool kernel, by name or number.")]


@app.command(epilog="Example: kernelpool isa disasm gemm.co -o gemm.s")
def disasm(
    file: Binary,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: standard output.")] = None,
    target: TargetOption = None,
    kernel: LaunchOption = None,
    ptx: Annotated[
        bool, typer.Option("--ptx", help="A pool kernel's or fatbin's PTX, which can be edited.")
    ] = False,
) -> None:
    """Write a binary as source: editable assembly for AMD, nvdisasm's listing for NVIDIA."""
    from kernelpool.cli import _isa_inputs
    from kernelpool.isa import codeobject, cubin, nvidia
    from kernelpool.isa.disassemble import disassemble
    from kernelpool.isa.errors import naming

    if kernel and not _isa_inputs.is_pool_name(file):
        note(f"{file} is written whole; --kernel chooses among the launches of a pool kernel")
    with naming(file):
        if ptx:
            text = _isa_inputs.ptx_of(file, target, kernel)
        elif cubin.is_cubin(image := _isa_inputs.one_image(file, target, kernel)):
            text = nvidia.disassemble(image)
        else:
            text = disassemble(codeobject.parse(image, file)).text
    if output:
        _write(output, text.encode(), Path(file))
    else:
        print(text, end="")


@app.command(epilog="Example: kernelpool isa asm gemm.s --into gemm.co -o edited.co")
def asm(
    source: Annotated[Path, typer.Argument(help="AMD assembly, or PTX.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The new binary.")],
    into: Annotated[
        str | None, typer.Option(help="The binary that the source came from; it is only read.")
    ] = None,
    target: TargetOption = None,
    kernel: LaunchOption = None,
    checked: Annotated[
        bool, typer.Option("--check/--no-check", help="Refuse what `isa check` faults.")
    ] = True,
) -> None:
    """Assemble a source into a copy of its original, or without --into as a fresh binary."""
    from kernelpool.cli import _isa_inputs
    from kernelpool.isa import codeobject, containers, nvidia
    from kernelpool.isa.assemble import assemble, assemble_into
    from kernelpool.isa.check import check, with_lines
    from kernelpool.isa.source import declared_target

    name = str(source)
    if source.suffix == ".ptx":
        if into:
            raise KernelpoolError(f"{source}: PTX makes a whole cubin; leave out --into")
        return _write(output, nvidia.assemble_ptx(containers.read_text(source), target, name), source)
    text = _isa_inputs.amd_source(source)
    target = target or declared_target(text)
    original = _isa_inputs.code_object(into, target, kernel) if into else None
    image = assemble_into(text, original, name) if original else assemble(text, target, name)
    if checked:
        built = codeobject.parse(image, name)
        faults = [_describe(name, each) for each in with_lines(check(built, original), text, name, built)]
        if not (built.kernels or original):
            faults.append(f"{name}: it defines no kernel; each needs an .amdhsa_kernel block")
        if faults:
            note("\n".join(faults))
            raise KernelpoolError(f"{output} was not written; --no-check writes it all the same")
    if into and not _isa_inputs.is_pool_name(into):
        image = containers.replace(containers.read_file(Path(into)), target, image)
    _write(output, image, source, Path(into or source))


@app.command(epilog="Example: kernelpool isa roundtrip aiter/hsa")
def roundtrip(
    paths: Annotated[list[Path], typer.Argument(help="Code objects and bundles, or folders of them.")],
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, help="Default: one for each core.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Disassemble and reassemble, and fail unless every file comes back byte for byte."""
    from kernelpool.isa.roundtrip import find_files, round_trips

    files = find_files(paths)
    results = list(round_trips(files, jobs or len(os.sched_getaffinity(0))))
    outcomes = [outcome for result in results for outcome in result]
    failed = sum(any(outcome.error for outcome in result) for result in results)
    if as_json:
        print_json([asdict(outcome) for outcome in outcomes])
    else:
        _print_counts(outcomes)
        print(f"{len(files) - failed} of {len(files)} files are identical")
    for outcome in outcomes:
        if outcome.error:
            note(outcome.error)
    raise typer.Exit(bool(failed))


@app.command(epilog="Example: kernelpool isa stats gemm.co")
def stats(
    file: Binary,
    target: TargetOption = None,
    kernel: KernelOption = None,
    threads: Annotated[
        int | None, typer.Option(min=1, max=1024, help="The block size, for occupancy.")
    ] = None,
    shared: Annotated[int | None, typer.Option(min=0, help="Bytes of dynamic LDS, for occupancy.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the instruction mix of each kernel and loop, its registers, occupancy and arguments."""
    from kernelpool.cli import _isa_inputs
    from kernelpool.isa.stats import statistics

    reports = [
        statistics(listing, threads or launch.threads, launch.dynamic_shared if shared is None else shared)
        for listing, launch in _isa_inputs.kernels(file, target, kernel)
    ]
    if as_json:
        return print_json(reports)
    for report in reports:
        _print_statistics(report)


@app.command(epilog="Example: kernelpool isa diff gemm.co edited.co")
def diff(
    old: Binary,
    new: Binary,
    target: TargetOption = None,
    kernel: KernelOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare two binaries by instruction and by mix, blind to shifted addresses."""
    from kernelpool.cli import _isa_inputs
    from kernelpool.isa.diff import compare

    before, after = ([each for each, _ in _isa_inputs.kernels(name, target, kernel)] for name in (old, new))
    differences = [difference for difference in compare(before, after) if difference]
    if as_json:
        return print_json([asdict(difference) for difference in differences])
    for each in differences:
        print(
            f"--- {old}: {each.old or 'absent'}", f"+++ {new}: {each.new or 'absent'}", *each.lines, sep="\n"
        )
        if each.changes:
            rows = ((figure, a, b, f"{b - a:+}") for figure, (a, b) in each.changes.items())
            print_table(("", "old", "new", "change"), rows)
    if not differences:
        print("The instructions and descriptors are the same")


@app.command(name="check", epilog="Example: kernelpool isa check gemm.s --original gemm.co")
def check_command(
    file: Binary,
    original: Annotated[str | None, typer.Option(help="Report only what is new since this binary.")] = None,
    target: TargetOption = None,
    kernel: LaunchOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Find registers beyond the descriptor, missing waits and missing wait states, in AMD code."""
    from kernelpool.cli import _isa_inputs
    from kernelpool.isa import codeobject
    from kernelpool.isa.check import check, with_lines
    from kernelpool.isa.source import declared_target

    findings = []
    if Path(file).suffix in _isa_inputs.AMD_SOURCES:
        text = _isa_inputs.amd_source(Path(file))
        before = (
            _isa_inputs.code_object(original, target or declared_target(text), kernel) if original else None
        )
        built = _isa_inputs.edited(text, file, target, before)
        findings = with_lines(check(built, before), text, file, built)
    else:
        for each in _isa_inputs.launches(file, target, kernel):
            built, launch = codeobject.parse(each.image, file), kernel or each.entry
            before = _isa_inputs.code_object(original, built.target_id, launch) if original else None
            findings += check(built, before)
    if as_json:
        print_json([asdict(finding) for finding in findings])
    else:
        print("\n".join(_describe(file, finding) for finding in findings) or "Nothing found")
    raise typer.Exit(bool(findings))


@app.command(epilog='Example: kernelpool isa race gemm.co edited.s --shape "m=64 n=4096 k=4096"')
def race(
    original: Annotated[
        str, typer.Argument(help="A pool kernel, a manifest, or a binary that one describes.")
    ],
    edited: Annotated[Path, typer.Argument(help="The edit: assembly, PTX or a binary.")],
    shape: Shapes = None,
    target: Device = None,
    enter: Annotated[str | None, typer.Option(help="If it passes, enter the edit under this name.")] = None,
    kernel: Annotated[str | None, typer.Option(help="The launch that was edited, by name or number.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Put an edit and its original through the gate, and say whether the edit is faster."""
    from kernelpool.cli import _isa_race

    rows = _isa_race.race(original, edited, target, shape or [], enter, kernel)
    if as_json:
        print_json(rows)
    else:
        keys = ("problem", "original_us", "edited_us", "verdict")
        print_table([key.replace("_", " ") for key in keys], ([row[key] for key in keys] for row in rows))
    raise typer.Exit(not all(row["passed"] for row in rows))


def _describe(name: str, finding: "Finding") -> str:
    place = f"{name}:{finding.line}" if finding.line else f"{name}: {finding.kernel} at {finding.address:#x}"
    return f"{place}: {finding.message}\n\t{finding.instruction}"


def _write(output: Path, content: bytes, *inputs: Path) -> None:
    from kernelpool.files import write_atomically

    if output.exists() and any(os.access(each, os.F_OK) and output.samefile(each) for each in inputs):
        raise KernelpoolError(f"{output} is an input, and is never overwritten; choose another name")
    if not output.parent.is_dir():
        raise KernelpoolError(f"{output}: there is no folder {output.parent}")
    write_atomically(output, content)


def _print_counts(outcomes: list["Outcome"]) -> None:
    rows = []
    for arch in sorted({outcome.arch for outcome in outcomes} - {""}):
        counts = [(each.instructions, each.noted, each.raw) for each in outcomes if each.arch == arch]
        rows.append((arch, len(counts), *map(sum, zip(*counts, strict=True))))
    if rows:
        print_table(("target", "code objects", "instructions", "with xor note", "raw words"), rows)


def _print_statistics(report: dict[str, Any]) -> None:
    def registers(key: str) -> str:
        return ", ".join(f"{count} {kind}" for kind, count in report[key].items())

    rows = [("kernel", *report["mix"].values())]
    for loop in report["loops"]:
        rows.append(
            (f"{'  ' * loop['depth']}loop {loop['start']:#x}-{loop['end']:#x}", *loop["mix"].values())
        )
    occupancy, static, dynamic = report["occupancy"], report["shared_bytes"], report["dynamic_shared_bytes"]
    print(f"{report['kernel']} ({report['arch']})")
    print_table(("", *report["mix"]), rows)
    print(f"Used: {registers('registers_used')}. Allocated: {registers('registers_allocated')}.")
    print(f"LDS or shared memory: {static} bytes, and {dynamic} dynamic.")
    print(f"Scratch: {report['scratch_bytes']} bytes a thread.")
    print(
        f"Occupancy: {occupancy['waves']:g} of {occupancy['most']} waves a SIMD with blocks of "
        f"{occupancy['threads']} threads, limited by {' and '.join(occupancy['limited_by'])}."
    )
    print_table(("argument", "offset", "size", "kind"), (each.values() for each in report["arguments"]))
    print()
