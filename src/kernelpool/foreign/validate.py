"""Everything that can be found wrong with a kernel's description without running it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelpool.errors import KernelpoolError
from kernelpool.foreign import sources
from kernelpool.foreign.discovery import Findings
from kernelpool.foreign.edges import first_problem
from kernelpool.foreign.expand import UNKNOWN_ORIGIN
from kernelpool.foreign.proving import COMMON_ARCHS, claims, usual_archs
from kernelpool.manifest import Kernel, Manifest
from kernelpool.runtime.choose import built_for
from kernelpool.target import Target, vendor_of

_TYPICAL_CUS = 128


@dataclass
class Report:
    found: Findings
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    sound: list[str] = field(default_factory=list)  # the kernels with no error
    skipped: list[str] = field(default_factory=list)  # those that claim none of the targets asked for


def validate(paths: Sequence[Path], targets: Sequence[str] = ()) -> Report:
    found = Findings()
    for path in paths:
        if not found.search(path):
            found.faults.append(f"{path}: it describes no kernel; `kernelpool kernel add` drafts a manifest")
    report = Report(found, list(found.faults))
    for name, kernel in found.kernels.items():
        if targets and not any(claims(kernel, arch) for arch in targets):
            report.skipped.append(name)
            continue
        place = found.places[name]
        faults = [f"{place}: {name}: {fault}" for fault in dict.fromkeys(_faults(kernel, targets))]
        report.errors += faults
        report.sound += [] if faults else [name]
        provenance = {
            "origin": kernel.origin != UNKNOWN_ORIGIN,
            "version": kernel.version or kernel.repository,
        }
        missing = [field for field, is_given in provenance.items() if not is_given]
        report.warnings += [f"{place}: it gives no {' and no '.join(missing)}"] if missing else []
    if report.skipped and len(report.skipped) == len(found.kernels):
        report.errors.append(f"nothing was checked, since no kernel is for {' or '.join(targets)}")
    report.warnings = list(dict.fromkeys(report.warnings))
    return report


def _archs(kernel: Kernel) -> list[str]:
    """A built binary's own, or else the first that the kernel claims of each vendor."""
    source = kernel.launches[0].source if isinstance(kernel, Manifest) else None
    own = sources.targets_of(source) if source and source.language == "binary" else []
    return [arch for arch in own if vendor_of(arch) != "cpu" and claims(kernel, arch)] or usual_archs(kernel)


def _faults(kernel: Kernel, targets: Sequence[str]) -> Iterator[str]:
    archs = [arch for arch in targets if claims(kernel, arch)] if targets else _archs(kernel)
    if not archs:
        yield f"it runs on none of {', '.join(COMMON_ARCHS)}; name its chip by --target"
    chips = [Target(arch, "any", _TYPICAL_CUS) for arch in archs]
    for chip in chips:
        try:
            built_for(kernel, chip)
        except KernelpoolError as error:
            yield str(error)
    if chips and not any(first_problem(kernel, chip) for chip in chips):
        yield "no problem was found that meets its conditions; `kernelpool kernel run --shape` says why"
