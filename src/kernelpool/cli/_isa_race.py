"""The body of `kernelpool isa race`, apart from the other `isa` commands because it needs torch."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kernelpool.build import Built, build
from kernelpool.cli import _isa_inputs
from kernelpool.cli._isa_options import architecture
from kernelpool.cli._kernels import kernels_named
from kernelpool.cli._output import note
from kernelpool.errors import KernelpoolError
from kernelpool.files import write_atomically
from kernelpool.foreign import edit, links, proving, sources
from kernelpool.foreign.edit import EDITED, ORIGINAL
from kernelpool.isa import containers
from kernelpool.manifest import Manifest, Source
from kernelpool.problem import Problem
from kernelpool.runtime import catalogue
from kernelpool.runtime.device import Device
from kernelpool.tuner import proof
from kernelpool.tuner.race import Job, Trial
from kernelpool.tuner.racer import LocalRacer

_Entrants = dict[str, tuple[Manifest, Built]]


def race(
    original: str,
    edited: Path,
    target: str | None,
    shapes: Sequence[str],
    enter_as: str | None,
    launch: str | None,
) -> list[dict[str, Any]]:
    """A row for each problem. The edit is entered only if both kernels pass on every one."""
    containers.require_file(edited)
    manifest_path = edited.parent / f"{enter_as}.kernel.yaml"
    if enter_as and (not re.fullmatch(r"[\w+-]+", enter_as, re.ASCII) or manifest_path.exists()):
        raise KernelpoolError(f"--enter needs a plain name that is new, and {manifest_path} will not do")
    own = sources.targets_of(sources.resolve(Source("", edited.name, ""), edited, {}, has_grid=True))
    target = target or next((name for name in own if name.startswith("gfx") and len(own) == 1), None)
    kernel = _original(original, architecture(target))
    device = proving.device_for(kernel, target)
    built, problems = build(kernel, device.target.arch), proving.problems_for(kernel, device.target, shapes)
    entries = [each.source.entry for each in built.manifest.launches]
    among = _isa_inputs.chosen_launches(original, entries, launch)
    rival = edit.with_edit(built, kernel, edited, device.target.arch, enter_as or EDITED, among)
    if cause := catalogue.clash(rival):
        raise KernelpoolError(cause)
    entrants = {ORIGINAL: (kernel, built), EDITED: (rival, build(rival, device.target.arch))}
    rows = list((_emulated if device.is_emulated else _timed)(problems, entrants, device))
    if device.is_emulated:
        note(f"There is no {device.target.arch} GPU here, so both ran on the emulator and nothing was timed.")
    if enter_as and all(row["passed"] for row in rows):
        write_atomically(manifest_path, edit.document_of(rival, manifest_path.parent).encode())
        links.link(manifest_path)
        note(f"{rival.name} is in the pool, described by {manifest_path}; `kernelpool tune` lets it compete.")
    return rows


def _original(name: str, target: str | None) -> Manifest:
    op, _, family = name.partition(".")
    if _isa_inputs.is_pool_name(name) and family in catalogue.families(op):
        return _isa_inputs.pool_manifest(name, target)[0]
    found = [kernel for kernel in kernels_named(name) if not target or proving.claims(kernel, target)]
    if len(found) != 1 or not isinstance(found[0], Manifest):
        names = ", ".join(kernel.name for kernel in found) or f"none for {target}"
        raise KernelpoolError(f"{name} must stand for one kernel that has a binary, and stands for {names}")
    return found[0]


def _row(problem: Problem, trials: dict[str, Trial]) -> dict[str, Any]:
    faults = [
        f"the {name} kernel is {'wrong' if each.verdict == 'wrong' else 'not proven'}: {each.detail}"
        for name, each in trials.items()
        if each.verdict != "passed"
    ]
    times = {f"{name}_us": trials[name].us for name in (ORIGINAL, EDITED)}
    return {"problem": str(problem), "passed": not faults, **times, "verdict": "; ".join(faults)}


def _emulated(problems: Sequence[Problem], entrants: _Entrants, device: Device) -> Iterator[dict[str, Any]]:
    for problem in problems:
        row = _row(problem, proof.on_emulator(problem, entrants, device))
        if row["passed"]:
            is_same = edit.give_same_bits(problem, entrants, device)
            row["verdict"] = f"{'the same bits' if is_same else 'right, but rounded differently'}; not timed"
        yield row


def _timed(problems: Sequence[Problem], entrants: _Entrants, device: Device) -> Iterator[dict[str, Any]]:
    with contextlib.closing(LocalRacer(device)) as racer:
        for problem in problems:
            # As the incumbent and the default, both reach the finals however far apart they are.
            outcome = racer.race(Job(problem, proof.pickled(entrants), ORIGINAL, EDITED))
            missing = Trial("not measured", detail=outcome.problem_fault)
            row = _row(problem, {name: outcome.trials.get(name, missing) for name in entrants})
            yield row | {"verdict": row["verdict"] or edit.verdict(outcome.finals)}
