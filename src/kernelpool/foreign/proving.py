"""Where a kernel can be tried: a GPU of this machine, the emulator, or for a callable the CPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from kernelpool.build.languages import language
from kernelpool.emulator import emulated_device
from kernelpool.errors import KernelpoolError
from kernelpool.foreign.conditions import names_in
from kernelpool.foreign.edges import edge_problems
from kernelpool.manifest import Kernel, Launch, Manifest
from kernelpool.manifest.arguments import lay_out, pack_scalars, size_of
from kernelpool.manifest.expression import Facts, evaluate
from kernelpool.manifest.guarantees import Guarantees
from kernelpool.manifest.matcher import first_unmet, refusal
from kernelpool.problem import Problem, parse_problem
from kernelpool.runtime import catalogue
from kernelpool.runtime.device import Device, best_devices
from kernelpool.runtime.site import example_site
from kernelpool.target import Target, vendor_of
from kernelpool.tuner import proof
from kernelpool.tuner.race import Trial
from kernelpool.tuner.racer import LocalRacer

# In order of preference, for a kernel that would run on several.
COMMON_ARCHS = (
    "gfx942",
    "gfx950",
    "gfx90a",
    "gfx1201",
    "sm_90",
    "sm_80",
    "sm_86",
    "sm_89",
    "sm_100",
    "sm_120",
)


class NotTried(KernelpoolError):
    """The kernel does not claim the problem, or there is nothing here to run it on."""


def claims(kernel: Kernel, arch: str) -> bool:
    """Whether the kernel's conditions on the chip alone hold."""
    facts = {"arch": arch, "vendor": vendor_of(arch)}
    if kernel.is_built_in and not catalogue.runs_on(kernel.op, kernel.family, Target(arch, "any", 1)):
        return False
    is_runnable = arch != "cpu" or not isinstance(kernel, Manifest)
    return is_runnable and not first_unmet(
        (text for text in kernel.requires if names_in(text) <= facts.keys()), facts
    )


def usual_archs(kernel: Kernel) -> list[str]:
    """One that the kernel claims of each vendor. Assembly may name none, yet build for only one."""
    claimed = [arch for arch in (*COMMON_ARCHS, "cpu") if claims(kernel, arch)]
    if isinstance(kernel, Manifest) and kernel.launches[0].source.language == "assembly":
        for arch in claimed:
            with contextlib.suppress(KernelpoolError):
                language("assembly").compile_launch(kernel.launches[0], Guarantees(()), arch)
                return [arch]
    return list(reversed({vendor_of(arch): arch for arch in reversed(claimed)}.values()))


def device_for(kernel: Kernel, target: str | None) -> Device:
    for device in best_devices():
        if target == device.target.arch or (not target and claims(kernel, device.target.arch)):
            return device
    arch = target or next(iter(usual_archs(kernel)), "")
    if not arch or vendor_of(arch) == "nvidia":
        wanted = f"an {arch} GPU" if arch else "a GPU that it accepts"
        raise NotTried(f"{kernel.name} needs {wanted}, and only AMD GPUs are emulated; nothing was run")
    return emulated_device(arch)


def problems_for(kernel: Kernel, target: Target, shapes: Sequence[str]) -> list[Problem]:
    """The given ones, such as `m=1 n=64 k=128`, or else those at the edges of what the kernel claims."""
    problems = [parse_problem(kernel.op, shape).native(target) for shape in shapes]
    for problem in problems:
        if cause := refusal(kernel, example_site(problem, target).facts):
            raise NotTried(f"{kernel.name} does not accept {problem} on {target.arch}: it {cause}")
    if not (problems := problems or edge_problems(kernel, target)):
        raise NotTried(
            f"no problem was found that {kernel.name} accepts on {target.arch}; give one by --shape"
        )
    return problems


@contextlib.contextmanager
def gatekeeper(device: Device) -> Iterator[Callable[[Problem, proof.Entrants], dict[str, Trial]]]:
    if device.is_emulated:
        yield functools.partial(proof.on_emulator, device=device)
    else:
        with contextlib.closing(LocalRacer(device)) as racer:
            yield functools.partial(proof.on_racer, racer=racer)


def argument_rows(launch: Launch, facts: Facts) -> list[dict[str, object]]:
    """The argument buffer. An address is named, since it is filled in only at the call."""
    buffer, rows = pack_scalars(launch.args, facts), []
    for arg, offset in zip(launch.args, lay_out(launch.args)[0], strict=True):
        is_patched = arg.is_address and arg.value != "0"
        value = f"&{arg.value}" if is_patched else evaluate(arg.value, facts)
        content = None if is_patched else buffer[offset : offset + size_of(arg)].hex(" ")
        rows.append(
            {
                "offset": offset,
                "name": arg.name,
                "type": arg.type,
                "value": value,
                "bytes": content,
                "padding": arg.padding,
            }
        )
    return rows
