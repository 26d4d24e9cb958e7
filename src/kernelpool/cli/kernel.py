"""`kernelpool kernel`: bring a kernel, describe it, and let it compete."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernelpool.cli._kernels import Device, Shapes, kernels_named
from kernelpool.cli._output import JsonFlag, note, print_json, print_rows, print_table
from kernelpool.errors import KernelpoolError
from kernelpool.files import write_atomically

if TYPE_CHECKING:
    from kernelpool.manifest import Kernel

app = typer.Typer(
    help="Enter kernels from anywhere. A kernel is code: enter only what you would trust to run.",
    epilog="Example: kernelpool kernel add gemv.cu",
    no_args_is_help=True,
)


@app.command(epilog="Example: kernelpool kernel add aiter/hsa/gfx942/bf16gemm")
def add(
    path: Annotated[Path, typer.Argument(help="A kernel, a manifest, or a folder of them.")],
    op: Annotated[str, typer.Option(help="For a draft: the op that the kernel computes.")] = "gemm",
    entry: Annotated[str, typer.Option(help="For a draft: which kernel in the file.")] = "",
    tensile: Annotated[
        Path | None,
        typer.Option("--tensile", "--yaml", help="Write this Tensile test's custom.config into the .s."),
    ] = None,
    origin: Annotated[str, typer.Option(help="Who wrote it.")] = "",
    repository: Annotated[str, typer.Option(help="Where it lives.")] = "",
    version: Annotated[str, typer.Option(help="Its version.")] = "",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would be done, and change nothing.")
    ] = False,
) -> None:
    """Validate and enter described kernels, or draft the manifest of a kernel that has none."""
    from kernelpool.foreign import edit, files
    from kernelpool.foreign.hipblaslt import load
    from kernelpool.foreign.hipblaslt.writer import with_config

    if tensile:
        block, content = with_config(path, tensile, origin or path.resolve().parent.name, repository, version)
        load(path, content)  # what cannot be launched is not written
        if dry_run:
            return print(block, end="")
        write_atomically(path, content.encode(errors="surrogateescape"))
    elif not path.is_dir() and not files.load(path, is_named=True):
        manifest = edit.manifest_beside(path)
        provenance = {"origin": origin, "repository": repository, "version": version}
        if not (manifest.exists() or _draft(path, manifest, op, entry, dry_run, provenance)):
            return None
        path = manifest
    _enter(path, dry_run)


@app.command(epilog="Example: kernelpool kernel remove gemv.kernel.yaml")
def remove(path: Annotated[Path, typer.Argument(help="What was given to `kernel add`.")]) -> None:
    """Take kernels out of the pool. Their files are left as they are."""
    from kernelpool.foreign import edit, links

    manifest = edit.manifest_beside(path) if path.is_file() else path
    links.unlink(manifest if manifest.exists() else path)


@app.command(name="validate", epilog="Example: kernelpool kernel validate --strict kernels/")
def validate_command(
    paths: Annotated[list[Path], typer.Argument(help="Manifests, sources that hold one, or folders.")],
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    target: Annotated[
        list[str] | None, typer.Option(help="Build for this; default: one chip of each vendor.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Build each kernel and check its description against the binary. It needs no GPU."""
    from kernelpool.foreign.validate import validate
    from kernelpool.pack.targets import archs_named

    report = validate(paths, archs_named(target or ()))
    if as_json:
        print_json({part: getattr(report, part) for part in ("sound", "skipped", "errors", "warnings")})
    else:
        for kind, messages in (("error", report.errors), ("warning", report.warnings)):
            for message in messages:
                print(f"{kind}: {message}")
        counts = f"errors: {len(report.errors)}, warnings: {len(report.warnings)}"
        skipped = f", for other targets: {len(report.skipped)}" if report.skipped else ""
        print(f"sound kernels: {len(report.sound)}, {counts}{skipped}")
    raise typer.Exit(bool(report.errors or (strict and report.warnings)))


@app.command(name="list", epilog="Example: kernelpool kernel list --op gemm")
def list_command(
    op: Annotated[str | None, typer.Option(help="Only this op's.")] = None,
    foreign: Annotated[bool, typer.Option("--foreign", help="Leave out the built-in families.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show every kernel in the pool, and where it comes from."""
    from kernelpool.foreign.discovery import discover
    from kernelpool.manifest.model import BUILT_IN
    from kernelpool.problem import problem_type, problem_types
    from kernelpool.runtime import catalogue

    found, rows = discover(), []
    for name in [problem_type(op).op] if op else sorted(problem_types()):
        families = () if foreign else catalogue.families(name)
        rows += [(f"{name}.{family}", BUILT_IN, "", "", "") for family in families]
        own = (kernel for kernel in found.kernels.values() if kernel.op == name)
        rows += [
            (each.name, each.origin, each.version, each.repository, found.places[each.name]) for each in own
        ]
    columns = ("kernel", "origin", "version", "repository", "file")
    if as_json:
        print_json([dict(zip(columns, row, strict=True)) for row in rows])
    else:
        print_table(columns, rows)
    for fault in found.faults:
        note(f"left out: {fault}")


@app.command(epilog='Example: kernelpool kernel run gemv.cu --shape "m=1 n=64 k=128" --arguments')
def run(
    kernel: Annotated[
        str, typer.Argument(help="A name in the pool, or a file or folder that describes kernels.")
    ],
    shape: Shapes = None,
    target: Device = None,
    arguments: Annotated[
        bool, typer.Option("--arguments", help="Also print each launch's argument buffer.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Put kernels through the gate, on the GPU or the emulator, at the edges of the sizes that they claim."""
    from kernelpool.foreign.proving import NotTried

    rows = []
    for each in kernels_named(kernel):
        try:
            own = _gated(each, target, shape or [], arguments)
        except NotTried as error:
            note(str(error))
            continue
        rows += own
        if not as_json:
            _print_trials(own)
    if as_json:
        print_json(rows)
    raise typer.Exit(not rows or any(row["verdict"] != "passed" for row in rows))


@app.command(epilog="Example: kernelpool kernel schema > manifest.schema.json")
def schema() -> None:
    """Print the JSON Schema of a manifest, for editors."""
    from kernelpool.foreign.schema import json_schema

    print_json(json_schema())


def _draft(
    path: Path, manifest: Path, op: str, entry: str, dry_run: bool, provenance: dict[str, str]
) -> bool:
    """Whether the draft was written and is complete."""
    from kernelpool.foreign.document import TODO
    from kernelpool.foreign.draft import draft
    from kernelpool.problem import problem_type

    text = draft(path, manifest, problem_type(op).op, entry, provenance)
    if dry_run:
        print(text, end="")
        return False
    write_atomically(manifest, text.encode())
    if TODO in text:
        note(f"{manifest} is a draft. Fill in each {TODO}, and run this command again.")
    return TODO not in text


def _enter(path: Path, dry_run: bool) -> None:
    """A file is entered only if all of it is sound; a folder, if any of it is."""
    from kernelpool.foreign import discovery, links, validate

    report, taken = validate.validate([path]), discovery.discover().places
    clashes = [name for name, place in report.found.places.items() if taken.get(name, place) != place]
    errors = [*report.errors, *(f"{path}: the name {name} is taken by {taken[name]}" for name in clashes)]
    sound = sorted(set(report.sound) - set(clashes))
    if not sound or (errors and not path.is_dir()):
        raise KernelpoolError("\n".join([*errors, "nothing was entered"]))
    for error in errors:
        note(error)
    print(*sound, sep="\n")
    if dry_run:
        note(f"{len(sound)} would be entered.")
    else:
        links.link(path)
        note(f"Entered {len(sound)}; `kernelpool kernel run` tries them.")


def _gated(
    kernel: "Kernel", target: str | None, shapes: list[str], with_arguments: bool
) -> list[dict[str, Any]]:
    from kernelpool.foreign import proving
    from kernelpool.manifest.matcher import grid_of
    from kernelpool.runtime.choose import built_for
    from kernelpool.runtime.site import example_site

    device, rows = proving.device_for(kernel, target), []
    problems, built = proving.problems_for(kernel, device.target, shapes), built_for(kernel, device.target)
    where = f"{'an emulated ' * device.is_emulated}{device.target.arch}"
    with proving.gatekeeper(device) as gate:
        for problem in problems:
            [trial] = gate(problem, {kernel.name: (kernel, built)}).values()
            facts = example_site(problem, device.target).facts
            launches = [
                {
                    "entry": each.source.entry,
                    "grid": grid_of(each, facts),
                    "block": each.block,
                    "arguments": proving.argument_rows(each, facts),
                }
                for each in (built.manifest.launches if built and with_arguments else ())
            ]
            result = {"verdict": trial.verdict, "detail": trial.detail, "launches": launches}
            rows.append({"kernel": kernel.name, "device": where, "problem": str(problem), **result})
    return rows


def _print_trials(rows: list[dict[str, Any]]) -> None:
    print(f"{rows[0]['kernel']} on {rows[0]['device']}")
    for row in rows:
        print(f"  {row['verdict']:<7} {row['problem']}{': ' * bool(row['detail'])}{row['detail']}")
        for launch in row["launches"]:
            print(f"{launch['entry']}: grid {launch['grid']}, block {launch['block']}")
            print_rows(launch["arguments"])
