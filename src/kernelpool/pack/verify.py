"""Checks of a pack: its members, each manifest against its binaries, and each kernel through the gate."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cloudpickle

from kernelpool.build import build
from kernelpool.build.signature import parameters_of
from kernelpool.emulator import emulated_device
from kernelpool.errors import KernelpoolError, ManifestError
from kernelpool.isa import codeobject, cubin
from kernelpool.manifest import Prebuilt
from kernelpool.manifest.arguments import check_signature
from kernelpool.manifest.expression import check_syntax
from kernelpool.manifest.matcher import refusal
from kernelpool.ops.general_problems import GENERAL
from kernelpool.pack.selection import general_problems
from kernelpool.problem import Problem, ProblemError, parse_problem, problem_types
from kernelpool.runtime.device import Device, best_devices
from kernelpool.runtime.op import op_named
from kernelpool.runtime.site import example_site
from kernelpool.store.archive import INDEX, Archive, Table
from kernelpool.target import AMD_ARCHS, Target
from kernelpool.tuner.gate import Gate
from kernelpool.tuner.race import Job
from kernelpool.tuner.racer import LocalRacer

# The work, in flops and bytes, that a problem is shrunk to before it is gated.
_EMULATED_WORK, _GPU_WORK = 3e6, 2e10


@dataclass(frozen=True)
class Gated:
    target: str
    kernel: str
    sizes: str
    verdict: str  # "passed", "not run", "not measured", "wrong" or "failed"
    detail: str = ""


def check(archive: Archive) -> int:
    """Raises PackError. Returns the number of kernels."""
    used, count = {INDEX}, 0
    for table in archive.tables():
        used.add(table.member)
        if table.op not in problem_types():
            raise archive.damaged(INDEX, f"there is no op {table.op!r}")
        if wrong := [key for key in table.keys if not re.fullmatch("[0-9a-f]{16}", key)]:
            raise archive.damaged(table.member, f"{wrong[0][:32]!r} is not a key")
        for name in table.names:
            listing = table.listing(name)
            used |= {listing.manifest, *listing.images}
            count += 1
            try:
                _check_kernel(table.kernel(name), table.arch)
            except ManifestError as error:
                raise archive.damaged(listing.manifest, f"{name}: {error}") from None
        try:
            _known_problems(table)
        except ProblemError as error:
            raise archive.damaged(table.member, error) from None
    for member, copies in collections.Counter(archive.members).items():
        if member not in used or copies > 1:
            raise archive.damaged(member, "nothing refers to it")
    return count


def gate_all(
    archive: Archive, targets: Sequence[Target], problems: Sequence[Problem] = ()
) -> Iterator[Gated]:
    """On a GPU of the kernel's architecture, or else on the emulator. `problems` are further ones to try."""
    for target in targets:
        device = _device_for(target)
        with (
            contextlib.closing(LocalRacer(device))
            if device and device.is_gpu
            else contextlib.nullcontext() as racer
        ):
            for table in archive.tables():
                if table.arch == target.arch:
                    yield from _gate_table(table, problems, device, racer)


def _gate_table(
    table: Table, problems: Sequence[Problem], device: Device | None, racer: LocalRacer | None
) -> Iterator[Gated]:
    known, others = _known_problems(table), _other_problems(table.op, problems)
    for name in table.names:
        if device is None:
            yield Gated(table.arch, name, "", "not run", f"there is no {table.arch} GPU here")
        else:
            yield _gated(table.kernel(name), [*known[name], *others], device, racer)


def _check_kernel(kernel: Prebuilt, arch: str) -> None:
    texts = [*kernel.requires, *(space.bytes for space in kernel.workspace)]
    for launch, image in zip(kernel.launches, kernel.images, strict=True):
        try:
            parameters = parameters_of(image, launch.source.entry)
            built = cubin.arch_of(image) if cubin.is_cubin(image) else codeobject.parse(image).arch
        except KernelpoolError as error:
            raise ManifestError(str(error)) from None
        if built != arch:
            raise ManifestError(f"a binary for {built} is filed under {arch}")
        check_signature(launch.args, parameters)
        texts += [*launch.grid, *(arg.value for arg in launch.args)]
    for text in texts:
        check_syntax(text)


def _known_problems(table: Table) -> dict[str, list[Problem]]:
    """For each kernel, the problems that it was packed for."""
    known = collections.defaultdict(list)
    for rule in table.rules:
        known[rule.kernel].append(parse_problem(table.op, rule.example))
    for row in table.every_row():
        for name in row.kernels if row.sizes else ():  # a private row has no sizes
            known[name].append(parse_problem(table.op, row.sizes))
    return known


def _other_problems(op: str, problems: Sequence[Problem]) -> list[Problem]:
    general = GENERAL[op]
    usual = (problem for kind in general.kinds for problem in general_problems(op, general.usual, kind))
    return [*(problem for problem in problems if problem.op == op), *op_named(op).samples, *usual]


def _device_for(target: Target) -> Device | None:
    real = next((device for device in best_devices() if device.target.arch == target.arch), None)
    return real or (emulated_device(target) if target.arch in AMD_ARCHS else None)


def _gated(kernel: Prebuilt, problems: Sequence[Problem], device: Device, racer: LocalRacer | None) -> Gated:
    target = device.target
    spelled = (form for problem in problems for form in (problem, problem.native(target)))
    if not (problem := next((problem for problem in spelled if _accepts(kernel, problem, target)), None)):
        return Gated(target.arch, kernel.name, "", "not run", "it takes no known problem: give a shape list")
    if kernel.is_built_in:  # a foreign kernel's conditions may promise more than it was ever tried on
        problem = _shrunk(kernel, problem, target, _GPU_WORK if racer else _EMULATED_WORK)
    built, result = build(kernel, target.arch), Gated(target.arch, kernel.name, problem.sizes, "passed")
    if racer:
        outcome = racer.race(Job(problem, {kernel.name: cloudpickle.dumps((kernel, built))}, is_timed=False))
        if trial := outcome.trials.get(kernel.name):
            return dataclasses.replace(result, verdict=trial.verdict, detail=trial.detail)
        return dataclasses.replace(result, verdict="not measured", detail=outcome.problem_fault)
    try:
        Gate(problem, device).check(kernel, built)
    except KernelpoolError as error:
        return dataclasses.replace(result, verdict="wrong", detail=str(error))
    return result


def _accepts(kernel: Prebuilt, problem: Problem, target: Target) -> bool:
    return not refusal(kernel, example_site(problem, target).facts)


def _shrunk(kernel: Prebuilt, problem: Problem, target: Target, work: float) -> Problem:
    """Halve the largest size that the kernel allows, with those equal to it, until the work is small."""
    while problem.flops + problem.traffic > work:
        sizes = {name: value for name, value in problem.values.items() if type(value) is int and value > 1}
        for size in sorted(set(sizes.values()), reverse=True):
            # The low bits stay, so that a ragged size stays ragged and an aligned one aligned.
            half = size // 2 if size < 64 else size // 64 * 32 + size % 32
            alike = [name for name in sizes if sizes[name] == size]
            changes = [dict.fromkeys(alike, half), *({name: half} for name in alike)]
            if smaller := _first_accepted(kernel, problem, target, changes):
                problem = smaller
                break
        else:
            break
    return problem


def _first_accepted(
    kernel: Prebuilt, problem: Problem, target: Target, changes: Sequence[dict[str, int]]
) -> Problem | None:
    for change in changes:
        with contextlib.suppress(ProblemError):
            if _accepts(kernel, changed := dataclasses.replace(problem, **change), target):
                return changed
    return None
