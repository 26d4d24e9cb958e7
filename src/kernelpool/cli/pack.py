"""`kernelpool pack`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kernelpool.cli import _shapes as sh
from kernelpool.cli._output import JsonFlag, note, print_json, print_rows, progress
from kernelpool.errors import KernelpoolError
from kernelpool.files import require_room, write_atomically

app = typer.Typer(
    help="Kernels and winners built ahead of time.",
    epilog="Example: kernelpool pack build shapes.csv --target sm_90 -o model.pack",
    no_args_is_help=True,
)
PackArgument = Annotated[Path, typer.Argument(metavar="PACK", show_default=False)]
Targets = Annotated[
    list[str] | None,
    typer.Option("--target", metavar="T", help="Such as sm_90, gfx942 or MI300A. May be repeated."),
]


@app.command(epilog="Example: kernelpool pack build shapes.csv --target sm_90 --target gfx942 -o model.pack")
def build(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="PACK", show_default=False)],
    files: sh.Files = None,
    targets: Targets = None,
    stored: Annotated[
        bool | None,
        typer.Option(
            "--winners/--no-winners",
            help="Take all of the store's winners, or none.  [default: those for the listed shapes]",
            show_default=False,
        ),
    ] = None,
    candidates: Annotated[int, typer.Option(min=1, help="Kernels to pack for a shape with no winner.")] = 3,
    listed_ops: Annotated[
        bool, typer.Option("--listed-ops", help="Leave out the ops that no shape has.")
    ] = False,
    private: Annotated[bool, typer.Option("--private", help="Leave the shapes' sizes out.")] = False,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, help="[default: one for each core]")
    ] = None,
    op: sh.OpOption = None,
    tp: sh.TpOption = 1,
    quant: sh.QuantOption = None,
    tokens: sh.TokensOption = None,
) -> None:
    """Compile a pack: the shapes' winners or defaults, and general kernels. It needs no GPU."""
    from kernelpool.pack import selection, writer
    from kernelpool.pack.targets import wanted_targets
    from kernelpool.problem import problem_types
    from kernelpool.store.archive import INDEX

    wanted, problems = wanted_targets(targets or ()), sh.load(files, op, tp, quant, tokens) if files else []
    require_room(output, "pack", INDEX.encode())
    won = selection.stored_winners(None if stored else problems, wanted) if stored is not False else []
    ops = () if listed_ops else problem_types()
    if not (drafts := selection.select(wanted, problems, won, candidates=candidates, ops=ops, note=note)):
        raise KernelpoolError("--listed-ops leaves nothing to pack: name a shape file, or add --winners")
    builds = writer.compile_all(drafts, jobs, note, lambda items: progress(items, len(items), "Compiling"))
    writer.write(output, drafts, builds, is_private=private)
    winners = sum(row.is_winner for draft in drafts.values() for row in draft.rows.values())
    print(f"{output}: {len(builds)} kernels, {winners} winners, {output.stat().st_size / 1e6:.1f} MB")


@app.command("list", epilog="Example: kernelpool pack list model.pack")
def list_contents(
    pack: PackArgument,
    kernels: Annotated[bool, typer.Option("--kernels", help="Name every kernel.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show the contents by target, op and origin."""
    from kernelpool.pack.contents import groups
    from kernelpool.store.archive import Archive

    archive = Archive(pack)
    if kernels:
        rows = [
            {"target": table.arch, "origin": table.listing(name).origin, "kernel": name}
            for table in archive.tables()
            for name in table.names
        ]
    else:
        rows = list(map(asdict, groups(archive)))
    (print_json if as_json else print_rows)(rows)


@app.command(epilog="Example: kernelpool pack verify model.pack shapes.csv --run")
def verify(
    pack: PackArgument,
    files: sh.Files = None,
    run: Annotated[bool, typer.Option("--run", help="Gate each kernel, on the GPU or the emulator.")] = False,
    targets: Targets = None,
    op: sh.OpOption = None,
    tp: sh.TpOption = 1,
    quant: sh.QuantOption = None,
    tokens: sh.TokensOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Check the checksums and each manifest against its binary, and say which of the shapes are covered."""
    from kernelpool.pack.coverage import coverage
    from kernelpool.pack.targets import targets_in
    from kernelpool.pack.verify import check, gate_all
    from kernelpool.store.archive import Archive

    archive = Archive(pack)
    count, problems = check(archive), sh.load(files, op, tp, quant, tokens) if files else []
    chosen = targets_in(archive, targets or ())
    covers = [cover for target in chosen for cover in coverage(archive, problems, target)]
    gated = list(progress(gate_all(archive, chosen, problems), count, "Gating")) if run else []
    if as_json:
        print_json({"kernels": count, "coverage": [*map(asdict, covers)], "gate": [*map(asdict, gated)]})
    else:
        print(f"{pack}: the checksums and the signatures of {count} kernels are right")
        print_rows([asdict(cover) for cover in covers])
        print_rows([asdict(result) for result in gated if result.verdict != "passed"])
    passed = sum(result.verdict == "passed" for result in gated)
    if run:
        note(f"{passed} of {len(gated)} kernels passed the gate")
    if passed < len(gated):
        raise KernelpoolError(f"{pack}: {len(gated) - passed} kernels failed the gate, or could not be run")
    if missing := sum(cover.cover == "none" for cover in covers):
        raise KernelpoolError(f"{pack}: {missing} of {len(covers)} problems are not covered")


@app.command("export-c", epilog="Example: kernelpool pack export-c model.pack -o generated")
def export_c(
    pack: PackArgument,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER")] = Path(),
    targets: Annotated[
        list[str] | None, typer.Option("--target", metavar="ARCH", help="Of one vendor.  [default: all]")
    ] = None,
    ops: Annotated[list[str] | None, typer.Option("--op", metavar="OP", help="[default: all]")] = None,
) -> None:
    """Write kernelpool.h and kernelpool.c, which need only the CUDA or HIP driver."""
    from kernelpool.pack.c.export import export
    from kernelpool.pack.verify import check
    from kernelpool.store.archive import Archive

    check(archive := Archive(pack))
    files = export(archive, targets or (), ops or (), note)
    output.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        write_atomically(output / name, text.encode())
        print(output / name)
