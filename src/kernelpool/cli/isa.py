"""`kernelpool isa`: open a kernel binary, edit it, and put it back."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernelpool.cli._kernels import Device, Shapes
from kernelpool.cli._output import JsonFlag, note, print_json, print_table
from kernelpool.errors import KernelpoolError

if TYPE_CHECKING:
    from kernelpool.isa.check import Finding

app = typer.Typer(
    help="Open a kernel binary, edit its instructions, and put it back.",
    epilog="Example: kernelpool isa disasm gemm.co -o gemm.s",
    no_args_is_help=True,
)
Binary = Annotated[
    str, typer.Argument(help="A code object, bundle, cubin, fatbin, .s or .ptx; or a pool kernel.")
]
TargetOption = Annotated[str | None, typer.Option(help="The architecture, for a bundle or a pool kernel.")]
KernelOption = Annotated[str | None, typer.Option(help="Only the kernel with this in its name.")]


@app.command(epilog="Example: kernelpool isa disasm gemm.co -o gemm.s")
def disasm(
    file: Binary,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: standard output.")] = None,
    target: TargetOption = None,
    kernel: Annotated[
        str | None, typer.Option(help="Which launch of a pool kernel that has several.")
    ] = None,
    ptx: Annotated[
        bool, typer.Option("--ptx", help="A pool kernel's or fatbin's PTX, which can be edited.")
    ] = False,
) -> None:
    """Write a binary as source: editable assembly for AMD, nvdisasm's listing for NVIDIA."""
    from kernelpool.cli import _isa_inputs
    from kernelpool.isa import codeobject, cubin, nvidia
    from kernelpool.isa.disassemble import disassemble
    from kernelpool.isa.errors import naming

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
    checked: Annotated[
        bool, typer.Option("--check/--no-check", help="Refuse what `isa check` faults.")
    ] = True,
) -> None:
    """Assemble a source into a copy of its original, or without --into as a fresh binary."""
    from kernelpool.cli import _isa_inputs
    from kernelpool.isa import bundle, codeobject, containers, nvidia
    from kernelpool.isa.assemble import assemble, assemble_into
    from kernelpool.isa.check import check, with_lines
    from kernelpool.isa.source import declared_target

    text, name = containers.read_text(source), str(source)
    if source.suffix == ".ptx":
        if into:
            raise KernelpoolError(f"{source}: PTX makes a whole cubin; leave out --into")
        return _write(output, nvidia.assemble_ptx(text, target, name), source)
    target = target or declared_target(text)
    original = codeobject.parse(_isa_inputs.one_image(into, target), into) if into else None
    image = assemble_into(text, original, name) if original else assemble(text, target, name)
    built = codeobject.parse(image, name)
    if checked and (findings := with_lines(check(built, original), text, name, built)):
        for finding in findings:
            note(_describe(name, finding))
        raise KernelpoolError(f"{output} was not written; --no-check writes it all the same")
    if (
        into
        and not _isa_inputs.is_pool_name(into)
        and bundle.is_bundle(data := containers.read_file(Path(into)))
    ):
        image = bundle.replace(data, containers.choose(data, target)[0], image)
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
        rows = []
        for arch in sorted({outcome.arch for outcome in outcomes} - {""}):
            own = [outcome for outcome in outcomes if outcome.arch == arch]
            counts = (sum(getattr(each, field) for each in own) for field in ("instructions", "noted", "raw"))
            rows.append((arch, len(own), *counts))
        print_table(("target", "code objects", "instructions", "with xor note", "raw words"), rows)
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
    threads: Annotated[int | None, typer.Option(min=1, help="The block size, for occupancy.")] = None,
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
            "\n".join(
                [f"--- {old}: {each.old or 'absent'}", f"+++ {new}: {each.new or 'absent'}", *each.lines]
            )
        )
        if each.changes:
            print_table(
                ("", "old", "new", "change"), ((k, a, b, f"{b - a:+}") for k, (a, b) in each.changes.items())
            )
    if not differences:
        print("The instructions and descriptors are the same")


@app.command(name="check", epilog="Example: kernelpool isa check gemm.s --original gemm.co")
def check_command(
    file: Binary,
    original: Annotated[str | None, typer.Option(help="Report only what is new since this binary.")] = None,
    target: TargetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Find registers beyond the descriptor, missing waits and missing wait states, in AMD code."""
    from kernelpool.cli import _isa_inputs
    from kernelpool.isa import codeobject, containers
    from kernelpool.isa.check import check, with_lines

    findings = []
    for each in _isa_inputs.inputs(file, target):
        built = codeobject.parse(each.image, file)
        image = original and _isa_inputs.one_image(original, built.target_id, each.entry)
        found = check(built, codeobject.parse(image, str(original)) if image else None)
        is_source = Path(file).suffix in _isa_inputs.AMD_SOURCES
        findings += with_lines(found, containers.read_text(Path(file)), file, built) if is_source else found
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
    as_json: JsonFlag = False,
) -> None:
    """Put an edit and its original through the gate, and say whether the edit is faster."""
    from kernelpool.cli import _isa_race

    rows = _isa_race.race(original, edited, target, shape or [], enter)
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
    if output.exists() and not output.is_file():  # such as /dev/stdout, which must not be replaced
        output.write_bytes(content)
    else:
        write_atomically(output, content)


def _print_statistics(report: dict[str, Any]) -> None:
    print(f"{report['kernel']} ({report['arch']})")
    loops = [
        (f"{'  ' * each['depth']}loop {each['start']:#x}-{each['end']:#x}", each["mix"])
        for each in report["loops"]
    ]
    print_table(
        ("", *report["mix"]), ((name, *mix.values()) for name, mix in [("kernel", report["mix"]), *loops])
    )
    used, allocated = (
        ", ".join(f"{count} {kind}" for kind, count in report[key].items())
        for key in ("registers_used", "registers_allocated")
    )
    occupancy = report["occupancy"]
    print(f"Used: {used}. Allocated: {allocated}.")
    print(
        f"LDS or shared memory: {report['shared_bytes']} bytes, and {report['dynamic_shared_bytes']} dynamic."
    )
    print(f"Scratch: {report['scratch_bytes']} bytes a thread.")
    print(
        f"Occupancy: {occupancy['waves']:g} of {occupancy['most']} waves a SIMD with blocks of "
        f"{occupancy['threads']} threads, limited by {' and '.join(occupancy['limited_by'])}."
    )
    print_table(
        ("argument", "offset", "size", "kind"), (argument.values() for argument in report["arguments"])
    )
    print()
